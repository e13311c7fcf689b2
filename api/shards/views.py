"""Works out the layout of a view of a sharded tensor, and the views of its shards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..executor import dtype_name, library_of
from ..ir.caches import cached
from ..ir.geometry.columns import Ints, ints
from ..ir.geometry.strided_copies import (
    Copy,
    StridedView,
    bounds_of,
    from_box,
    index_of,
    position_of,
    row_major,
    source_boxes,
    split_shape,
    without_carries,
)
from ..ir.layout.boxes import Box
from ..ir.layout.layout import Layout, Shape, layout_on, nesting_of, placements_of, shard_table
from ..ir.layout.placements import Shard, Split
from . import parts_of, size_of


class ShardView(NamedTuple):
    """A view of one of a rank's shards, as it would be if that shard were contiguous."""

    shard: int
    view: StridedView


StoredBoxes = Sequence[tuple[Box, ShardView]]


def stored_boxes(layout: Layout, rank: int) -> StoredBoxes:
    """Return the boxes that a layout gives a rank, each with its place in that rank's shards."""
    shapes, found = shard_table(layout).shapes_of(rank), []
    for box, shard, slices in parts_of(layout, rank):
        strides = row_major(shapes[shard])
        offset = 0 if slices is ... else position_of([own.start for own in slices], strides)
        found.append((box, ShardView(shard, StridedView(size_of(box), strides, offset))))
    return found


def local_copies(copy: Copy, shape: Shape, stored: StoredBoxes) -> Iterator[tuple[int, Copy]]:
    """Yield the parts of a copy from a whole tensor that some shards hold, as copies from those."""
    for piece in without_carries(copy, shape):
        for box, (shard, view) in stored:
            yield from ((shard, part) for part in from_box(piece, shape, box, view))


def split_for(shape: Shape, copies: Sequence[tuple[Shape, Copy]]) -> Shape:
    """Split a target's dims so that each copy, from a tensor of the given shape, is few boxes."""
    parts = (part.reversed() for own, copy in copies for part in without_carries(copy, own))
    return split_shape(shape, parts) if copies else shape


def target_boxes(copies: Iterable[tuple[int, Copy]], shape: Shape) -> StoredBoxes:
    """Cut copies from shards into boxes of their target, which has this shape."""
    return [
        (box, ShardView(shard, view))
        for shard, copy in copies
        for box, view in source_boxes(copy.reversed(), shape)
    ]


@cached(64)
def all_stored_boxes(layout: Layout) -> tuple[list[tuple[int, tuple[Box, ShardView]]], Ints]:
    """Return each box of a layout with its rank, and their lower and upper corners as arrays."""
    stored = [(rank, own) for rank in layout.ranks for own in stored_boxes(layout, rank)]
    corners = ints([box for _, (box, _) in stored]).reshape(len(stored), 2, len(layout.shape))
    return stored, corners.swapaxes(0, 1)


def copies_by_rank(copy: Copy, layout: Layout) -> dict[int, list[tuple[int, Copy]]]:
    """Return `local_copies` for each rank that holds some of what a copy reads."""
    stored, (lowers, uppers) = all_stored_boxes(layout)
    copies: dict[int, list[tuple[int, Copy]]] = defaultdict(list)
    for piece in without_carries(copy, layout.shape):
        lower, upper = bounds_of(piece, layout.shape)
        for number in np.flatnonzero(((lowers < upper) & (uppers > lower)).all(axis=1)).tolist():
            rank, own = stored[number]
            copies[rank] += local_copies(piece, layout.shape, [own])
    return {rank: own for rank, own in copies.items() if own}


def boxes_by_rank(copy: Copy, layout: Layout, shape: Shape) -> dict[int, StoredBoxes]:
    """Return the boxes that each rank holds of a copy's target, which has this shape."""
    return {rank: target_boxes(own, shape) for rank, own in copies_by_rank(copy, layout).items()}


def on_the_mesh(
    layout: Layout, copy: Copy, shape: Shape
) -> tuple[Layout, Callable[[int], list[ShardView]]] | None:
    """Return the mesh layout of a view if it has one, and a function that gives a rank's shard.

    `copy` takes all of the view, which has this `shape`, from the tensor. Each sharded dim must be
    kept whole, or be split into dims of which the first divides evenly.
    """
    boxes = list(islice(source_boxes(copy.reversed(), shape), 2))
    if layout.mesh is None or len(boxes) > 1 or (view := boxes[0][1]).shape != shape:
        return None
    forwards = Copy.between(view, StridedView.whole(shape))
    if without_carries(forwards, layout.shape) != [forwards]:
        return None
    steps = {new: index_of(view.strides[new], layout.shape) for new, n in enumerate(shape) if n > 1}
    placements, nesting = list(placements_of(layout)), [tuple[int, ...]()] * len(shape)
    for dim, axes in ((dim, axes) for dim, axes in enumerate(nesting_of(layout)) if axes):
        new_dims = sorted((n for n in steps if steps[n][dim]), key=lambda n: -steps[n][dim])
        sizes = [shape[new] for new in new_dims]
        is_whole = math.prod(sizes) == layout.shape[dim] and all(
            sum(steps[new]) == steps[new][dim] == step
            for new, step in zip(new_dims, row_major(sizes), strict=True)
        )
        is_plain = all(placements[axis] == Shard(dim) for axis in axes)
        ranks = math.prod(layout.mesh.shape[axis] for axis in axes)
        if not (sizes and is_whole and (len(sizes) == 1 or (is_plain and not sizes[0] % ranks))):
            return None
        nesting[new_dims[0]] = axes
        for axis in axes:
            split = placements[axis]
            assert isinstance(split, Split)
            placements[axis] = replace(split, dim=new_dims[0])
    result = layout_on(shape, layout.mesh, placements, tuple(nesting))

    @cache
    def shards_of(rank: int) -> list[ShardView]:
        pairs = zip(*(shard_table(one).shapes_of(rank) for one in (layout, result)), strict=True)
        return [
            ShardView(0, view._replace(shape=new).within(StridedView(layout.shape, row_major(old))))
            for old, new in pairs
        ]

    return result, shards_of


@cached(256)
def with_split_dims(
    layout: Layout, shape: Shape
) -> tuple[Layout, Callable[[int], Sequence[ShardView]]]:
    """Return a layout reshaped by splitting dims, and a function that gives a rank's new shards."""

    @cache
    def as_they_are(rank: int) -> list[ShardView]:
        shapes = shard_table(layout).shapes_of(rank)
        return [ShardView(shard, StridedView.whole(own)) for shard, own in enumerate(shapes)]

    # Callers take a shard for each row of the table, so cells become boxes of their own.
    if shape == layout.shape and not (shard_table(layout).cells and math.prod(shape)):
        return layout, as_they_are
    copy = Copy.of_all(math.prod(shape))
    if found := on_the_mesh(layout, copy, shape):
        return found
    stored = boxes_by_rank(copy, layout, shape)
    boxes = {rank: [box for box, _ in own] for rank, own in stored.items()}
    views = {rank: [view for _, view in own] for rank, own in stored.items()}
    return Layout.from_boxes(shape, boxes, strict=False), lambda rank: views.get(rank, [])


def contiguous(shard: Any) -> Any:
    """Return a plain torch tensor or NumPy array if it is contiguous, and otherwise a copy."""
    return np.asarray(shard, order="C") if isinstance(shard, np.ndarray) else shard.contiguous()


def cast(shard: Any, dtype: str) -> Any:
    """Return a plain torch tensor or NumPy array in a dtype."""
    if dtype_name(shard.dtype) == dtype:
        return shard
    result = library_of(shard, "A shard").empty(tuple(shard.shape), dtype, shard.device)
    result[...] = shard
    return result


def viewed(shard: Any, view: StridedView) -> Any:
    """Return a view of a plain torch tensor or NumPy array.

    A view that merges dims needs a contiguous shard. A NumPy array is copied if it is not.
    """
    offset = 0 if 0 in view.shape else view.offset
    if isinstance(shard, np.ndarray):
        strides = [stride * shard.itemsize for stride in view.strides]
        return as_strided(contiguous(shard).reshape(-1)[offset:], view.shape, strides)
    if not shard.is_contiguous():
        view = view.within(StridedView(shard.shape, shard.stride()))
        offset = view.offset
    return shard.as_strided(view.shape, view.strides, shard.storage_offset() + offset)
