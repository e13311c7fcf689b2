"""Layouts from the shapes and boxes that ranks hold."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from .compiling import never_compiled
from .executor import Report, agreed, handshake, member_of
from .ir.errors import ShardplanError, brief, whole_numbers
from .ir.layout.layout import Layout, layout_on, nesting_of, placements_of, shard_table
from .ir.layout.mesh import Mesh
from .ir.layout.notation import parse
from .ir.layout.placements import Partial, Shard, Split
from .local_shards import describe_shards, join_shards, tensor_metadata


@never_compiled
def layout_from_local(
    local: Any,
    placements: str | Iterable[Any] | None = None,
    mesh: Mesh | None = None,
    *,
    offsets: Any = None,
    shape: Iterable[int] | None = None,
    group: Any = None,
) -> Layout:
    """Return the layout that the ranks' local tensors make up. Every rank of `group` calls this.

    Give either `placements` on `mesh` (by default the whole group in a row), where each S takes
    the sizes that ranks hold, or `offsets`: the lower corner of `local`, or one for each shard in
    a list. A rank that holds nothing passes None. `shape` defaults to what the shards span.
    """
    members = member_of(group)
    grid = Mesh((members.size,)) if mesh is None else mesh

    def describe() -> Report:
        what = f"Rank {members.rank}'s tensor"
        report = tensor_metadata(local, what)
        report["shape"] = None if shape is None else whole_numbers(shape, "The shape")
        if placements is not None and offsets is None:
            if not isinstance(grid, Mesh):
                raise ShardplanError(f"The mesh {brief(mesh)} is no Mesh; build one with Mesh().")
            text = ",".join(f"{p}{'' if n is None else [n]}" for p, n in parse(placements))
            return report | {
                "placements": text,
                "mesh": [grid.shape, grid.ranks],
                "form": "placements",
            }
        if placements is not None or (offsets is None and report["shapes"]):
            raise ShardplanError(f"{what} needs either placements or offsets; give just one.")
        corners = (
            [offsets]
            if hasattr(local, "shape") or not isinstance(offsets, Iterable | None)
            else list(() if offsets is None else offsets)
        )
        report["corners"] = [whole_numbers(corner, "The offset") for corner in corners]
        if list(map(len, corners)) != list(map(len, report["shapes"])):
            raise ShardplanError(
                f"{what} has shapes {report['shapes']} but offsets {brief(offsets)}; "
                "give each shard one index for each dim."
            )
        return report | {"form": "offsets"}

    reports = handshake(describe, range(members.size), members)
    for field in ("form", "dtype", "device type", "requires_grad", "placements", "mesh"):
        agreed(reports, field)
    stated, shapes = agreed(reports, "shape"), {r: one["shapes"] for r, one in reports.items()}
    agreed(
        {r: {"number of dims": len(own[0])} for r, own in shapes.items() if own}, "number of dims"
    )
    if placements is None:
        return _in_boxes(stated, {r: one["corners"] for r, one in reports.items()}, shapes)
    for rank in sorted({*grid.ranks, *shapes}):
        if len(shapes.get(rank, ())) != (rank in grid.ranks):
            raise ShardplanError(
                f"Rank {rank} passes {len(shapes.get(rank, ()))} tensors for {grid}; "
                "pass one on each rank of the mesh, and None elsewhere."
            )
    return layout_of_shapes(
        grid, reports[0]["placements"], [shapes[r][0] for r in grid.ranks], stated
    )


@never_compiled
def layouts_from_boxes(
    input_box: Any,
    output_box: Any,
    group: Any = None,
    *,
    shape: Iterable[int] | None = None,
    local: Any = None,
    strict: bool = True,
) -> tuple[Layout, Layout]:
    """The source and target that the ranks' own boxes make up. Every rank of `group` calls this.

    A box is (lower, upper) or nvmath's Box. A rank may also give a list of boxes, or None, or all
    may give another of nvmath's distributions. `shape` defaults to what the boxes span. Where
    neither side has boxes, pass it, or else this rank's input as `local`. Unless `strict`, the
    output boxes may overlap or leave gaps, as halos do.
    """
    members = member_of(group)
    rank, ranks = members.rank, members.size

    def describe() -> Report:
        return {
            "source": describe_shards(input_box, local, rank),
            "target": describe_shards(output_box, None, rank) | {"strict": bool(strict)},
            "shape": None if shape is None else whole_numbers(shape, "The shape"),
        }

    reports = handshake(describe, range(ranks), members)
    stated = agreed(reports, "shape")
    described = ({r: one[side] for r, one in reports.items()} for side in ("source", "target"))
    source, target = join_shards(
        next(described), next(described), ranks, None if stated is None else tuple(stated)
    )
    if source.parts or target.parts:
        raise ShardplanError("Ranks give different layouts; give each its own boxes instead.")
    return source.layout, target.layout


def _in_boxes(shape: Any, corners: Mapping[int, Any], shapes: Mapping[int, Any]) -> Layout:
    boxes = {
        rank: [
            (lower, np.add(lower, size).astype(int).tolist())
            for lower, size in zip(own, shapes[rank], strict=True)
        ]
        for rank, own in corners.items()
    }
    uppers = [upper for own in boxes.values() for _, upper in own]
    return Layout.from_boxes(map(max, zip(*uppers, strict=True)) if shape is None else shape, boxes)


def layout_of_shapes(
    mesh: Mesh, placements: Any, shapes: Sequence[Sequence[int]], shape: Sequence[int] | None
) -> Layout:
    """Build a layout from each mesh rank's shape: by placements if they can say it, else boxes."""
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
    """Tell whether several axes split the tensor, none is partial, and replicas look alike."""
    placed = placements_of(layout)
    alike = not any(
        np.ptp(sizes, axis=a).any() for a, p in enumerate(placed) if not isinstance(p, Split)
    )
    several = sum(isinstance(p, Split) for p in placed) > 1
    return several and alike and not any(isinstance(p, Partial) for p in placed)
