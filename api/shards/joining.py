"""Joins what each rank says of its own shards into the layout of the whole tensor."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from typing import NamedTuple

from ..executor import agreed
from ..ir.caches import cached
from ..ir.errors import ShardplanError
from ..ir.layout.boxes import Box
from ..ir.layout.layout import (
    Layout,
    Shape,
    layout_on,
    nesting_of,
    placements_of,
    shard_table,
    tiles,
)
from ..ir.layout.mesh import Mesh
from ..ir.layout.notation.nvmath import Distribution
from ..ir.layout.placements import Replicate
from ..ir.limits import MAX_RUNS, at_most
from . import InBoxes, InDistribution, InLayout, InSlab, LocalShards, Part, parts_of

Described = Mapping[int, LocalShards]
"""The shards of some ranks of a group."""


class Joined(NamedTuple):
    """The layout of all ranks' shards.

    If ranks give different layouts, it is made of boxes, and `parts` says where each rank has them.
    """

    layout: Layout
    parts: dict[int, list[Part]] | None = None


def whole_shape(described: Described, group_size: int, side: str) -> Shape | None:
    """Return the tensor's shape as the ranks' layouts state it, or as their shards span it."""
    agreed({rank: one.kind for rank, one in described.items()}, f"kind of {side}")
    first = next(iter(described.values()))
    if isinstance(first, InLayout):
        stated = {r: one.layout.shape for r, one in described.items() if isinstance(one, InLayout)}
        return agreed(stated, "shape")
    if isinstance(first, InBoxes):
        return _span({r: one.boxes for r, one in described.items() if isinstance(one, InBoxes)})
    splits = [(r, one) for r, one in described.items() if isinstance(one, InSlab | InDistribution)]
    forms = {r: one.dim if isinstance(one, InSlab) else astuple(one)[:3] for r, one in splits}
    agreed(forms, first.kind)
    shapes = {rank: shape for rank, one in splits for shape in one.shapes}
    if not shapes:
        return None
    if isinstance(first, InDistribution):
        return _distribution(first, group_size).whole_shape(shapes)
    dim = first.dim
    rests = {rank: shape[:dim] + shape[dim + 1 :] for rank, shape in shapes.items()}
    rest = agreed(rests, f"shape outside dim {dim}") or ()
    return (*rest[:dim], sum(shape[dim] for shape in shapes.values()), *rest[dim:])


def _span(boxes: Mapping[int, Sequence[Box]]) -> Shape | None:
    agreed({rank: len(own[0][1]) for rank, own in boxes.items() if own}, "number of dims")
    every = [box for own in boxes.values() for box in own]
    filled = [box for box in every if not _is_empty(box)] or every
    return tuple(map(max, zip(*(upper for _, upper in filled), strict=False))) if every else None


def _distribution(own: InDistribution, group_size: int) -> Distribution:
    if not own.ranks:
        return Distribution([group_size], list(range(group_size)), None)
    found = Distribution(list(own.grid), list(own.ranks), list(own.blocks or ()) or None)
    found.check_size(group_size)
    return found


def _is_empty(box: Box) -> bool:
    return any(low == high for low, high in zip(*box, strict=False))


def _within(box: Box, shape: Shape) -> Box:
    """Move an empty box inside the tensor, as ceiling division leaves some past its end."""
    if not _is_empty(box) or {len(corner) for corner in box} != {len(shape)}:
        return box
    edges = (
        (min(low, end), min(high, end)) if low == high else (low, high)
        for low, high, end in zip(*box, shape, strict=True)
    )
    lower, upper = zip(*edges, strict=True)
    return lower, upper


def layout_of(own: LocalShards, shape: Shape, rank: int, group_size: int) -> Layout:
    """Return a layout of the given shape in which a rank has just the shards that it describes."""
    if isinstance(own, InLayout):
        if own.layout.shape != shape:
            raise ShardplanError(f"The layout has shape {own.layout.shape}, not {shape}; mend one.")
        return _without_names(own.layout)
    if isinstance(own, InBoxes):
        boxes = [_within(box, shape) for box in own.boxes or [((0,) * len(shape),) * 2]]
        return Layout.from_boxes(shape, {rank: boxes}, strict=False)
    if isinstance(own, InSlab):
        if own.ndim not in (None, len(shape)):
            raise ShardplanError(f"The slab's ndim does not fit shape {shape}; leave it out.")
        layout = Layout(shape, Mesh([group_size]), f"B({own.dim})")
        what, remedy = "a slab", "split as evenly as can be, or give boxes"
    else:
        layout = Layout(shape, *_distribution(own, group_size).on(shape, range(group_size)))
        what, remedy = "that distribution", "pass a shard of that shape"
    if own.shapes not in ((), (expected := layout.local_shape(rank) or (),)):
        raise ShardplanError(
            f"Rank {rank} holds shape {own.shapes[0]}, but {what} of {shape} gives it {expected}; "
            f"{remedy}."
        )
    return layout


@cached(256)
def _without_names(layout: Layout) -> Layout:
    mesh = layout.mesh
    if mesh is None or mesh.names is None:
        return layout
    return layout_on(
        layout.shape, Mesh(mesh.shape, ranks=mesh.ranks), placements_of(layout), nesting_of(layout)
    )


def join(
    described: Described,
    shape: Shape,
    group_size: int,
    *,
    must_tile: bool = True,
    may_cut: bool = False,
) -> Joined:
    """Return the layout of all the described shards. Replicas that no rank has are left out.

    If `must_tile`, as a source must, the shards cover the tensor and overlap only as replicas.
    With `may_cut`, boxes of different ranks that overlap otherwise are cut until they do so.
    """
    boxes = {rank: one.boxes for rank, one in described.items() if isinstance(one, InBoxes)}
    if len(boxes) == len(described):
        inside = {rank: [_within(box, shape) for box in own] for rank, own in boxes.items()}
        layout = Layout.from_boxes(shape, inside, must_tile and not may_cut)
        if not may_cut or tiles(layout):
            return Joined(layout)
        alone = {layout_of(one, shape, rank, group_size): {rank} for rank, one in described.items()}
        return _in_boxes(shape, alone, must_tile)
    listing: dict[Layout, set[int]] = {}
    for rank, one in described.items():
        listing.setdefault(layout_of(one, shape, rank, group_size), set()).add(rank)
    first = next(iter(listing))
    if not math.prod(shape):
        return Joined(first, {})
    # A rank that is outside a layout may still list the tensor.
    holders = {layout: own & set(layout.ranks) for layout, own in listing.items()}
    holders = {layout: own for layout, own in holders.items() if own} or {first: set()}
    absent = {layout: sorted(ranks_with_elements(layout) - own) for layout, own in holders.items()}
    if not any(absent.values()) and (stacked := _stacked(list(holders))):
        return Joined(stacked)
    for layout, missing in absent.items():
        is_partial = shard_table(layout).op
        if missing and (is_partial or not holders[layout]):
            raise absent_rank(missing[0], layout)
        if must_tile and not (may_cut or tiles(layout)):
            raise ShardplanError(
                f"Ranks give different layouts, and {layout!r} overlaps or leaves gaps; "
                "give every rank the same one."
            )
        if is_partial:
            raise ShardplanError(
                f"It is partial, as {layout!r}, but other ranks lay it out otherwise; "
                "give every submesh the same shape, placements and dtype."
            )
    return _in_boxes(shape, holders, must_tile)


def ranks_with_elements(layout: Layout) -> set[int]:
    table = shard_table(layout)
    return set(table.rank[table.live].tolist())


def absent_rank(rank: int, layout: Layout) -> ShardplanError:
    """Return the error for a rank that has elements in a layout, and has not listed them."""
    return ShardplanError(
        f"Rank {rank} does not pass its shard of {layout!r}; pass it there, in that layout, or "
        "give a layout without that rank."
    )


def _stacked(layouts: Sequence[Layout]) -> Layout | None:
    """Stack layouts that differ only in their ranks into one, replicated along a further axis."""
    first, ranks = layouts[0], [rank for layout in layouts for rank in layout.ranks]
    if len(layouts) == 1:
        return first
    forms = {(layout.mesh and layout.mesh.shape, str(layout)) for layout in layouts}
    if first.mesh is None or len(forms) > 1 or len(set(ranks)) < len(ranks):
        return None
    mesh = Mesh((len(layouts), *first.mesh.shape), ranks=ranks)
    nesting = tuple(tuple(axis + 1 for axis in axes) for axes in nesting_of(first))
    return layout_on(first.shape, mesh, (Replicate(), *placements_of(first)), nesting)


def _in_boxes(shape: Shape, holders: Mapping[Layout, set[int]], must_tile: bool) -> Joined:
    """Merge the layouts that different ranks hold into one layout of explicit boxes.

    With `must_tile`, boxes are split at each other's edges, so any two are equal or disjoint.
    """
    parts = {rank: parts_of(layout, rank) for layout, ranks in holders.items() for rank in ranks}
    uncut = {rank: [part.box for part in own] for rank, own in parts.items() if own}
    if (
        must_tile
        and len(holders) > 1
        and uncut
        and not tiles(Layout.from_boxes(shape, uncut, False))
    ):
        corners = [corner for own in parts.values() for part in own for corner in part.box]
        edges = [sorted(set(along)) for along in zip(*corners, strict=True)]
        count = 0
        for rank, own in parts.items():
            pieces = (piece for part in own for piece in _cut(part, edges))
            parts[rank] = list(itertools.islice(pieces, MAX_RUNS + 1))
            count += len(parts[rank])
            at_most(count, MAX_RUNS, "The number of boxes", "use one layout on all ranks")
    boxes = {rank: [part.box for part in own] for rank, own in parts.items() if own}
    if not boxes:
        raise ShardplanError("No rank holds any of it; pass its shards on the ranks of its layout.")
    return Joined(Layout.from_boxes(shape, boxes, must_tile), parts)


def _cut(part: Part, edges: Sequence[Sequence[int]]) -> Iterator[Part]:
    """Cut a part at the sorted edges of each dim, among which are its own."""
    intervals = (
        itertools.pairwise(own[bisect.bisect_left(own, low) : bisect.bisect_right(own, high)])
        for own, low, high in zip(edges, *part.box, strict=True)
    )
    for cell in itertools.product(*intervals):
        yield part.narrowed((tuple(low for low, _ in cell), tuple(high for _, high in cell)))
