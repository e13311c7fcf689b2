"""Each rank says where its own shards of a tensor lie. Together, those make a layout."""

import bisect
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .executor import Report, agreed, dtype_name, library_of, listed, order_of
from .ir.errors import ShardplanError, about, brief
from .ir.geometry.index_sets import IndexSet
from .ir.layout.boxes import read_corners
from .ir.layout.distributions import Distribution, read_distribution
from .ir.layout.layout import (
    Layout,
    Shape,
    layout_on,
    nesting_of,
    placements_of,
    shard_table,
    tiles,
)
from .ir.layout.mesh import Mesh
from .ir.layout.placements import Replicate
from .ir.limits import MAX_RUNS, at_most
from .ir.serialize import layout_from_data, layout_to_data
from .ir.steps import Order

LocalShards = dict[str, Any]
"""JSON: a whole layout, a rank's own boxes, or its part of a slab or of another distribution."""


class Part(NamedTuple):
    """A box of the layout, as a view of one of a rank's shards."""

    shard: int
    slices: tuple[slice, ...]


class GlobalLayout(NamedTuple):
    """A layout made of all ranks' shards. `parts` is None where those are the layout's own."""

    layout: Layout
    parts: dict[int, list[Part]] | None = None


def tensor_metadata(local: Any, what: str) -> Report:
    """Describe what must agree among the shards of one tensor, and the shapes of this rank's."""
    given = listed(local)
    shards = [library_of(shard, what).accept_input(shard, what) for shard in given]
    report: Report = {"shapes": [list(shard.shape) for shard in shards]}
    for field, values in {
        "dtype": {dtype_name(shard.dtype) for shard in shards},
        "device type": {getattr(shard.device, "type", "cpu") for shard in shards},
        "requires_grad": {getattr(shard, "requires_grad", False) for shard in given},
    }.items():
        if len(values) > 1:
            raise ShardplanError(f"{what} has shards that differ in {field}; make it the same.")
        report[field] = next(iter(values), None)
    return report


def order_of_shards(tensors: Iterable[Any]) -> Order | None:
    """Return the order in which most elements of some tensors' shards lie, if either leads."""
    arrays = (_plain(shard) for local in tensors for shard in listed(local))
    return order_of(library_of(array, "A shard").metadata(array) for array in arrays)


def device_of(shard: Any) -> Any:
    return _plain(shard).device


def _plain(shard: Any) -> Any:
    """Return a shard as NumPy's or torch's, which say their strides and devices alike."""
    if hasattr(shard, "__torch_function__"):
        return shard
    return library_of(shard, "A shard").accept_input(shard, "A shard")


def describe_shards(where: Any, local: Any, rank: int) -> LocalShards:
    """Describe a Layout, a distribution of nvmath, or one or more boxes. `local` may be None."""
    if isinstance(where, Layout):
        return {"layout": layout_to_data(where), "shape": where.shape}
    nvmath = sys.modules.get("nvmath.distributed.distribution")
    if nvmath and isinstance(where, nvmath.Slab):
        shapes = [list(getattr(shard, "shape", ())) for shard in listed(local)]
        if any(len(shape) <= where.partition_dim for shape in shapes):
            raise ShardplanError(
                f"The slab splits dim {where.partition_dim}, which shape {tuple(shapes[0])} lacks; "
                "name another."
            )
        return {"slab": where.partition_dim, "ndim": where.ndim, "shapes": shapes}
    if distribution := read_distribution(where, 0):
        shapes = [list(getattr(shard, "shape", ())) for shard in listed(local)]
        # Only the group knows over how many ranks it is fully replicated.
        return {"distribution": list(distribution), "shapes": shapes}
    if isinstance(where, str | Mapping):
        raise ShardplanError(f"{brief(where)} is no Layout, box or Slab; build one with Layout().")
    return {"boxes": read_corners(rank, _as_boxes(where))}


def _as_boxes(where: Any) -> Any:
    """Put a box that stands alone in a list. A box is a pair of corners, which hold numbers."""
    where = list(where) if isinstance(where, Iterator) else where
    try:
        lower, _ = where
        return [where] if all(np.ndim(index) == 0 for index in lower) else where
    except (TypeError, ValueError):
        return [] if where is None else where


def join_shards(
    source: Mapping[int, LocalShards],
    target: Mapping[int, LocalShards],
    ranks: int,
    shape: Shape | None = None,
) -> tuple[GlobalLayout, GlobalLayout]:
    """Build both sides of one tensor from what some of a group's `ranks` have described."""
    sides = {"source": source, "target": target}
    for side, described in sides.items():
        kinds = {rank: {f"kind of {side}": next(iter(own))} for rank, own in described.items()}
        agreed(kinds, f"kind of {side}")
    if shape is None:
        shape = _shape_of_both(source, target, ranks)
    joined = []
    for side, described in sides.items():
        with about(f"In the {side}"):
            joined.append(_join(described, shape, ranks, is_target=side == "target"))
    return joined[0], joined[1]


def join_source(described: Mapping[int, LocalShards], ranks: int) -> GlobalLayout:
    """Build a source whose target is not known."""
    agreed(
        {rank: {"kind of source": next(iter(own))} for rank, own in described.items()},
        "kind of source",
    )
    return _join(described, _shape_of_both(described, described, ranks), ranks, is_target=False)


def _shape_of_both(
    source: Mapping[int, LocalShards], target: Mapping[int, LocalShards], ranks: int
) -> Shape:
    """Return the tensor's shape. Boxes give only a least size, so the other side may say more."""
    shapes = [(_shape_in(described, ranks), described) for described in (source, target)]
    known = [shape for shape, _ in shapes if shape is not None]
    exact = [
        s
        for s, described in shapes
        if s is not None and "boxes" not in next(iter(described.values()))
    ]
    if not known:
        raise ShardplanError(
            "No rank's boxes or slab give the shape of the whole tensor; pass shape=."
        )
    if len(set(exact)) > 1 or len(set(map(len, known))) > 1:
        raise ShardplanError(
            f"The source has shape {known[0]} and the target {known[1]}, but a redistribution "
            "keeps the shape; give both the shape of the whole tensor."
        )
    return exact[0] if exact else tuple(map(max, zip(*known, strict=True)))


def _shape_in(described: Mapping[int, LocalShards], ranks: int) -> Shape | None:
    """Return the whole tensor's shape: as layouts state it, or as boxes or slabs span it."""
    if (stated := agreed(described, "shape")) is not None:
        return tuple(stated)
    shapes = {rank: one for rank, shards in described.items() for one in shards.get("shapes", ())}
    if distribution := _distribution(described, ranks):
        return distribution.whole_shape(shapes) if shapes else None
    if (dim := agreed(described, "slab")) is not None:
        if not shapes:
            return None
        field = f"shape outside dim {dim}"
        rest = agreed({r: {field: s[:dim] + s[dim + 1 :]} for r, s in shapes.items()}, field)
        return (*rest[:dim], sum(shape[dim] for shape in shapes.values()), *rest[dim:])
    boxes = {rank: shards["boxes"] for rank, shards in described.items() if shards["boxes"]}
    agreed({r: {"number of dims": len(own[0][1])} for r, own in boxes.items()}, "number of dims")
    every = [box for own in boxes.values() for box in own]
    filled = [box for box in every if not _is_empty(box)] or every
    return tuple(map(max, zip(*(upper for _, upper in filled), strict=False))) if every else None


def _distribution(described: Mapping[int, LocalShards], ranks: int) -> Distribution | None:
    if (fields := agreed(described, "distribution")) is None:
        return None
    found = Distribution(*fields)
    if not found.ranks:
        return Distribution([ranks], list(range(ranks)), None)
    found.check_size(ranks)
    return found


def _is_empty(box: Any) -> bool:
    return any(low == high for low, high in zip(*box, strict=False))


def _within(box: Any, shape: Shape) -> Any:
    """Move an empty box inside the tensor, as ceiling division leaves some past its end."""
    if not _is_empty(box) or {len(corner) for corner in box} != {len(shape)}:
        return box
    moved = [low == high for low, high in zip(*box, strict=True)]
    return [
        [min(n, end) if m else n for n, end, m in zip(c, shape, moved, strict=True)] for c in box
    ]


def _join(
    described: Mapping[int, LocalShards], shape: Shape, ranks: int, *, is_target: bool
) -> GlobalLayout:
    """Build one side. A source may lack replicas; a target may not, as they would go stale."""
    if (dim := agreed(described, "slab")) is not None:
        if agreed(described, "ndim") not in (None, len(shape)):
            raise ShardplanError(f"The slab's ndim does not fit shape {shape}; leave it out.")
        whole = Layout(shape, Mesh([ranks]), f"B({dim})")
        _check_shapes(described, whole, "a slab", "split as evenly as can be, or give boxes")
        return _union({whole: set(described)}, is_target)
    if distribution := _distribution(described, ranks):
        whole = Layout(shape, *distribution.on(shape, range(ranks)))
        _check_shapes(described, whole, "that distribution", "pass a shard of that shape")
        return _union({whole: set(described)}, is_target)
    if any("boxes" in shards for shards in described.values()):
        boxes = {rank: [_within(box, shape) for box in c["boxes"]] for rank, c in described.items()}
        strict = all(shards.get("strict", True) for shards in described.values())
        return GlobalLayout(Layout.from_boxes(shape, boxes, strict))
    built: dict[int, Layout] = {}
    by_layout: dict[Layout, set[int]] = {}
    for rank, shards in described.items():
        if id(shards) not in built:
            built[id(shards)] = _without_names(layout_from_data(shards["layout"]))
        by_layout.setdefault(built[id(shards)], set()).add(rank)
    if (stated := agreed(described, "shape")) != list(shape):
        raise ShardplanError(f"The layout has shape {tuple(stated)}, not {shape}; mend one.")
    return _union(by_layout, is_target)


def _check_shapes(
    described: Mapping[int, LocalShards], whole: Layout, what: str, remedy: str
) -> None:
    for rank, shards in described.items():
        if shards["shapes"] not in ([], [list(due := whole.local_shape(rank) or ())]):
            raise ShardplanError(
                f"Rank {rank} holds shape {tuple(shards['shapes'][0])}, but {what} of "
                f"{whole.shape} gives it {due}; {remedy}."
            )


def _without_names(layout: Layout) -> Layout:
    mesh = layout.mesh
    if mesh is None or mesh.names is None:
        return layout
    return layout_on(
        layout.shape, Mesh(mesh.shape, ranks=mesh.ranks), placements_of(layout), nesting_of(layout)
    )


def _union(by_layout: Mapping[Layout, set[int]], is_target: bool) -> GlobalLayout:
    """Merge the layouts that ranks give, each with the ranks that gave it."""
    first = next(iter(by_layout))
    if not math.prod(first.shape):
        return GlobalLayout(first, {})
    # A rank outside a layout only tells of it.
    holders = {layout: own & set(layout.ranks) for layout, own in by_layout.items()}
    holders = {layout: own for layout, own in holders.items() if own} or {first: set()}
    absent = {layout: sorted(_live_ranks(layout) - own) for layout, own in holders.items()}
    if not any(absent.values()) and (stacked := _stacked(list(holders))):
        return GlobalLayout(stacked)
    for layout, missing in absent.items():
        pending = shard_table(layout).op
        if missing and (is_target or pending or not holders[layout]):
            raise ShardplanError(
                f"Rank {missing[0]} does not pass its shard of {layout!r}; pass it there, in that "
                "layout, or give a layout without that rank."
            )
        if not tiles(layout):
            raise ShardplanError(
                f"Ranks give different layouts, and {layout!r} overlaps or leaves gaps; "
                "give every rank the same one."
            )
        if pending:
            raise ShardplanError(
                f"It is pending, as {layout!r}, but other ranks lay it out otherwise; "
                "give every submesh the same shape and placements."
            )
    return _in_boxes(first.shape, holders)


def _live_ranks(layout: Layout) -> set[int]:
    table = shard_table(layout)
    return set(table.rank[table.live].tolist())


def _stacked(layouts: Sequence[Layout]) -> Layout | None:
    """Stack alike layouts on separate submeshes into one, replicated along a further axis."""
    first, ranks = layouts[0], [rank for layout in layouts for rank in layout.ranks]
    if len(layouts) == 1:
        return first
    forms = {(layout.mesh and layout.mesh.shape, str(layout)) for layout in layouts}
    if first.mesh is None or len(forms) > 1 or len(set(ranks)) < len(ranks):
        return None
    mesh = Mesh((len(layouts), *first.mesh.shape), ranks=ranks)
    nesting = tuple(tuple(axis + 1 for axis in axes) for axes in nesting_of(first))
    return layout_on(first.shape, mesh, (Replicate(), *placements_of(first)), nesting)


def _in_boxes(shape: Shape, holders: Mapping[Layout, set[int]]) -> GlobalLayout:
    """Cut several layouts at all their edges, since boxes must be identical or apart."""
    edges = [
        sorted(
            {
                edge
                for layout in holders
                for indices in shard_table(layout).partitions[dim].sets
                for start, stop, _ in _stretches(indices, [])
                for edge in (start, stop)
            }
        )
        if len(holders) > 1
        else []
        for dim in range(len(shape))
    ]
    boxes: dict[int, list[Any]] = {}
    parts: dict[int, list[Part]] = {}
    count = 0
    for layout, ranks in holders.items():
        table = shard_table(layout)
        for rank in ranks:
            for shard, row in enumerate(table.rows_of(rank)):
                dims = [list(found) for found in map(_stretches, table.region(row), edges)]
                count += math.prod(map(len, dims))
                at_most(count, MAX_RUNS, "The number of boxes", "use one layout on all ranks")
                for box in itertools.product(*dims):
                    corners = [[stretch[end] for stretch in box] for end in (0, 1)]
                    slices = tuple(slice(at, at + stop - start) for start, stop, at in box)
                    boxes.setdefault(rank, []).append(corners)
                    parts.setdefault(rank, []).append(Part(shard, slices))
    if not boxes:
        raise ShardplanError("No rank holds any of it; pass its shards on the ranks of its layout.")
    return GlobalLayout(Layout.from_boxes(shape, boxes), parts)


def _stretches(indices: IndexSet, edges: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the start and stop of each interval between edges, and where its shard stores it."""
    for whole, local in indices:
        at_most(whole.blocks, MAX_RUNS, "The number of boxes", "use one layout on all ranks")
        for block in range(whole.blocks):
            start, at = whole.start + block * whole.stride, local.start + block * local.stride
            stop = start + whole.length
            inside = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]
            for low, high in itertools.pairwise([start, *inside, stop]):
                yield low, high, at + low - start
