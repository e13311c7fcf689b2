"""Layouts from the shapes and boxes that ranks hold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ..compiling import never_compiled
from ..executor import Reports, agreed, handshake, member_of
from ..ir.errors import ShardplanError, about, brief, whole_numbers
from ..ir.layout.layout import Layout, Shape, layout_on, nesting_of, placements_of, shard_table
from ..ir.layout.mesh import Mesh
from ..ir.layout.notation.placements import parse
from ..ir.layout.placements import Partial, Shard, Split
from ..types import Group, Shards, Where
from . import InBoxes, LocalShards, ShardMetadata, describe_shards, shard_metadata
from .joining import Described, join, whole_shape


class _Local(NamedTuple):
    """One rank's arguments of `layout_from_local`."""

    metadata: ShardMetadata
    shape: Shape | None
    placements: str | None = None
    mesh: tuple[Shape, tuple[int, ...]] | None = None
    corners: tuple[Shape, ...] = ()


class _Boxes(NamedTuple):
    """One rank's arguments of `layouts_from_boxes`."""

    source: LocalShards
    target: LocalShards
    shape: Shape | None
    strict: bool


@never_compiled
def layout_from_local(
    local: Shards,
    placements: str | Iterable[object] | None = None,
    mesh: Mesh | None = None,
    *,
    offsets: Iterable[int] | Iterable[Iterable[int]] | None = None,
    shape: Iterable[int] | None = None,
    group: Group = None,
) -> Layout:
    """Return the layout that the ranks' local tensors make up. Every rank of `group` calls this.

    Give either `placements` on `mesh` (by default the whole group in a row), where each S takes
    the sizes that ranks hold, or `offsets`: the lower corner of `local`, or one for each shard in
    a list. A rank that holds nothing passes None. `shape` defaults to what the shards span.
    """
    members = member_of(group)
    grid = Mesh((members.size,)) if mesh is None else mesh

    def describe_local() -> _Local:
        what = f"Rank {members.rank}'s tensor"
        found = _Local(shard_metadata(local, what), _checked_shape(shape))
        if placements is not None and offsets is None:
            if not isinstance(grid, Mesh):
                raise ShardplanError(f"The mesh {brief(mesh)} is not a Mesh; use Mesh().")
            text = ",".join(f"{p}{'' if n is None else [n]}" for p, n in parse(placements))
            return found._replace(placements=text, mesh=(grid.shape, grid.ranks))
        if placements is not None or (offsets is None and found.metadata.shapes):
            raise ShardplanError(f"{what} needs either placements or offsets; give just one.")
        return found._replace(corners=_corners(local, offsets, found.metadata.shapes, what))

    reports = handshake(_Local, describe_local, range(members.size), members)
    reports.agreed(lambda one: "offsets" if one.placements is None else "placements", "form")
    metadata = Reports({rank: one.metadata for rank, one in reports.items()})
    metadata.check_same("dtype", "device_type", "requires_grad")
    reports.check_same("placements", "mesh")
    stated = reports.agreed(lambda one: one.shape, "shape")
    shapes = {rank: one.shapes for rank, one in metadata.items()}
    agreed({rank: len(own[0]) for rank, own in shapes.items() if own}, "number of dims")
    if placements is None:
        return _in_boxes(stated, {rank: one.corners for rank, one in reports.items()}, shapes)
    for rank in sorted({*grid.ranks, *shapes}):
        if len(shapes.get(rank, ())) != (rank in grid.ranks):
            raise ShardplanError(
                f"Rank {rank} passes {len(shapes.get(rank, ()))} tensors for {grid}; "
                "pass one on each rank of the mesh, and None elsewhere."
            )
    return layout_of_shapes(grid, reports[0].placements, [shapes[r][0] for r in grid.ranks], stated)


def _checked_shape(shape: Iterable[int] | None) -> Shape | None:
    return None if shape is None else whole_numbers(shape, "The shape")


def _corners(local: Any, offsets: Any, shapes: Sequence[Shape], what: str) -> tuple[Shape, ...]:
    """Return the lower corner of each of a rank's shards."""
    is_single = hasattr(local, "shape") or not isinstance(offsets, Iterable | None)
    given = [offsets] if is_single else list(() if offsets is None else offsets)
    corners = tuple(whole_numbers(corner, "The offset") for corner in given)
    if list(map(len, corners)) != list(map(len, shapes)):
        raise ShardplanError(
            f"{what} has shapes {list(shapes)} but offsets {brief(offsets)}; "
            "give each shard one index for each dim."
        )
    return corners


@never_compiled
def layouts_from_boxes(
    input_box: Where,
    output_box: Where,
    group: Group = None,
    *,
    shape: Iterable[int] | None = None,
    local: Shards = None,
    strict: bool = True,
) -> tuple[Layout, Layout]:
    """Return the source and target that the ranks' own boxes make up. Every rank calls this.

    A box is (lower, upper) or nvmath's Box. A rank may also give a list of boxes, or None, or all
    may give another of nvmath's distributions. `shape` defaults to what the boxes span. Where
    neither side has boxes, pass it, or else this rank's input as `local`. Unless `strict`, the
    output boxes may overlap or leave gaps, as halos do.
    """
    members = member_of(group)
    rank, ranks = members.rank, members.size

    def describe_boxes() -> _Boxes:
        source, target = (
            describe_shards(input_box, local, rank),
            describe_shards(output_box, None, rank),
        )
        return _Boxes(source, target, _checked_shape(shape), bool(strict))

    reports = handshake(_Boxes, describe_boxes, range(ranks), members)
    sources = {rank: one.source for rank, one in reports.items()}
    targets = {rank: one.target for rank, one in reports.items()}
    whole = _shape_of_both(sources, targets, ranks, reports.agreed(lambda one: one.shape, "shape"))
    with about("In the source"):
        source = join(sources, whole, ranks)
    with about("In the target"):
        target = join(targets, whole, ranks, must_tile=all(one.strict for one in reports.values()))
    if source.parts or target.parts:
        raise ShardplanError("Ranks give different layouts; give each its own boxes instead.")
    return source.layout, target.layout


def _shape_of_both(source: Described, target: Described, ranks: int, stated: Shape | None) -> Shape:
    """Return the tensor's shape. Boxes give only a least size, so the other side may say more."""
    sides = {"source": source, "target": target}
    shapes = {side: whole_shape(described, ranks, side) for side, described in sides.items()}
    if stated is not None:
        return stated
    known = {side: shape for side, shape in shapes.items() if shape is not None}
    if not known:
        raise ShardplanError(
            "No rank's boxes or slab give the shape of the whole tensor; pass shape=."
        )
    exact = {shape for side, shape in known.items() if not isinstance(sides[side][0], InBoxes)}
    if len(exact) > 1 or len(set(map(len, known.values()))) > 1:
        raise ShardplanError(
            f"The source has shape {known['source']} and the target {known['target']}, but a "
            "redistribution keeps the shape; give both the shape of the whole tensor."
        )
    return exact.pop() if exact else tuple(map(max, zip(*known.values(), strict=True)))


def _in_boxes(shape: Any, corners: Mapping[int, Any], shapes: Mapping[int, Any]) -> Layout:
    """Return the layout of shards with these lower corners and shapes, on each rank."""
    described = {}
    for rank, own in corners.items():
        pairs = zip(own, shapes[rank], strict=True)
        described[rank] = InBoxes(
            tuple((tuple(at), tuple(map(add, at, size))) for at, size in pairs)
        )
    shape = whole_shape(described, len(described), "layout") if shape is None else shape
    return join(described, tuple(shape or ()), len(described)).layout


def layout_of_shapes(
    mesh: Mesh, placements: Any, shapes: Sequence[Sequence[int]], shape: Sequence[int] | None
) -> Layout:
    """Return the layout in which the mesh's ranks have these local shapes.

    It has the given placements, with explicit sizes if need be, or else boxes.
    """
    ndim, written = len(shapes[0]), parse(placements)
    sizes = np.array(shapes, np.int64).reshape(*mesh.shape, ndim)
    if shape is None:
        shape = []
        for dim in range(ndim):
            splits = [isinstance(p, Split) and p.dim % ndim == dim for p, _ in written]
            along = sizes[
                tuple(
                    slice(None) if s else 0
                    for s in (splits + [False] * sizes.ndim)[: sizes.ndim - 1]
                )
            ]
            shape.append(int(along[..., dim].sum()))
    layout = Layout(shape, mesh, placements)
    if len(layout.shape) != ndim:
        raise ShardplanError(
            f"The shape {layout.shape} does not fit shards of {ndim} dims; mend it."
        )
    placed, nesting = list(placements_of(layout)), nesting_of(layout)

    def misfit(candidate: Layout) -> int | None:
        table = shard_table(candidate)
        return next((row for row, own in enumerate(shapes) if table.shape(row) != tuple(own)), None)

    if (row := misfit(layout)) is None:
        return layout
    if all(p == Shard(p.dim) for p in placed if isinstance(p, Split)):
        for dim, (axis, *inner) in ((d, axes) for d, axes in enumerate(nesting) if axes):
            line = np.moveaxis(sizes[..., dim], axis, 0).reshape(mesh.shape[axis], -1)[:, 0]
            if not inner and line.sum() == layout.shape[dim]:
                placed[axis] = Shard(dim, tuple(line.tolist()))
        layout = layout_on(layout.shape, mesh, placed, nesting)
        if (row := misfit(layout)) is None:
            return layout
        if _is_ragged(layout, sizes):
            corners = np.zeros_like(sizes)
            for dim, axes in enumerate(nesting):
                front = range(len(axes))
                lines = np.moveaxis(sizes[..., dim], axes, front)
                flat = lines.reshape(math.prod(lines.shape[: len(axes)]), -1)
                starts = (flat.cumsum(axis=0) - flat).reshape(lines.shape)
                corners[..., dim] = np.moveaxis(starts, front, axes)
            rows = corners.reshape(len(shapes), 1, ndim).tolist()
            held = {rank: [own] for rank, own in zip(mesh.ranks, shapes, strict=True)}
            return _in_boxes(shape, dict(zip(mesh.ranks, rows, strict=True)), held)
    raise ShardplanError(
        f"Rank {mesh.ranks[row]} holds shape {tuple(shapes[row])}, but beside rank "
        f"{mesh.ranks[0]}'s {tuple(shapes[0])}, {brief(str(layout))} of {layout.shape} gives it "
        f"{shard_table(layout).shape(row)}; make the shards tile the tensor."
    )


def _is_ragged(layout: Layout, sizes: Any) -> bool:
    """Tell whether several axes split the tensor, none is partial, and replicas match in size."""
    placed = placements_of(layout)
    replicas_match = not any(
        np.ptp(sizes, axis=a).any() for a, p in enumerate(placed) if not isinstance(p, Split)
    )
    several = sum(isinstance(p, Split) for p in placed) > 1
    return several and replicas_match and not any(isinstance(p, Partial) for p in placed)
