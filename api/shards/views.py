"""Works out the layout of a view of a sharded tensor, and the views of its shards."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..executor import dtype_name, library_of
from ..ir.caches import cached
from ..ir.geometry.strided_copies import (
    Copy,
    StridedView,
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
from ..ir.layout.mesh import Mesh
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


def on_the_mesh(
    layout: Layout, rank: int, copy: Copy, shape: Shape
) -> tuple[Layout, ShardView] | None:
    """Return the mesh layout of a view, and a rank's shard of it, if the view has such a layout.

    `copy` takes all of the view, which has this `shape`, from the tensor. Each sharded dim must be
    kept whole, split into dims of which the first divides evenly, or fixed at an index that the
    rank holds.
    """
    boxes = list(zip(range(2), source_boxes(copy.reversed(), shape), strict=False))
    if layout.mesh is None or rank not in layout.ranks or len(boxes) > 1:
        return None
    view = boxes[0][1][1]
    parts = without_carries(Copy.between(view, StridedView.whole(shape)), layout.shape)
    if view.shape != shape or len(parts) > 1 or len(parts[0].axes) > sum(n > 1 for n in shape):
        return None
    corner = list(index_of(view.offset, layout.shape))
    steps = {new: index_of(view.strides[new], layout.shape) for new, n in enumerate(shape) if n > 1}
    placements, nested = list(placements_of(layout)), [tuple[int, ...]()] * len(shape)
    fixed_axes: list[int] = []
    for dim, axes in ((dim, axes) for dim, axes in enumerate(nesting_of(layout)) if axes):
        parts_of_dim = sorted((n for n in steps if steps[n][dim]), key=lambda n: -steps[n][dim])
        if not parts_of_dim:
            if (index := _local_index(layout, rank, dim, corner[dim])) is None:
                return None
            corner[dim] = index
            fixed_axes += axes
            continue
        sizes, first = [shape[new] for new in parts_of_dim], parts_of_dim[0]
        is_whole = math.prod(sizes) == layout.shape[dim] and all(
            sum(steps[new]) == steps[new][dim] == step
            for new, step in zip(parts_of_dim, row_major(sizes), strict=True)
        )
        is_even = all(placements[axis] == Shard(dim) for axis in axes) and not sizes[0] % math.prod(
            layout.mesh.shape[axis] for axis in axes
        )
        if not (is_whole and (len(sizes) == 1 or is_even)):
            return None
        nested[first] = axes
        for axis in axes:
            split = placements[axis]
            assert isinstance(split, Split)
            placements[axis] = replace(split, dim=first)
    kept = [axis for axis in range(len(placements)) if axis not in fixed_axes]
    if not kept:
        return None
    mesh = _submesh(layout.mesh, rank, tuple(kept))
    renumbered = tuple(tuple(map(kept.index, axes)) for axes in nested)
    result = _layout_on(shape, mesh, tuple(placements[axis] for axis in kept), renumbered)
    strides = row_major(shard_table(layout).shapes_of(rank)[0])
    local = StridedView(
        shard_table(result).shapes_of(rank)[0],
        tuple(position_of(steps[new], strides) if new in steps else 1 for new in range(len(shape))),
        position_of(corner, strides),
    )
    return result, ShardView(0, local)


_layout_on = cached(256)(layout_on)


def _local_index(layout: Layout, rank: int, dim: int, index: int) -> int | None:
    """Return where a rank's shard has an index of the whole tensor, or None if it lacks it."""
    for (lower, upper), _, slices in parts_of(layout, rank):
        if lower[dim] <= index < upper[dim]:
            return index - lower[dim] + (0 if slices is ... else slices[dim].start)
    return None


def _submesh(mesh: Mesh, rank: int, axes: tuple[int, ...]) -> Mesh:
    """Return the slice of a mesh along some axes that has a rank."""
    if len(axes) == len(mesh.shape):
        return mesh
    place = index_of(mesh.ranks.index(rank), mesh.shape)
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(place))
    ranks = np.reshape(mesh.ranks, mesh.shape)[index]
    return Mesh(ranks.shape, ranks=ranks.ravel().tolist())


@cached(256)
def with_split_dims(
    layout: Layout, shape: Shape
) -> tuple[Layout, Callable[[int], Sequence[ShardView]]]:
    """Return a layout reshaped by splitting dims, and a function that gives a rank's new shards."""
    copy, table = Copy.of_all(math.prod(shape)), shard_table(layout)

    def as_they_are(rank: int) -> list[ShardView]:
        shapes = table.shapes_of(rank)
        return [ShardView(shard, StridedView.whole(own)) for shard, own in enumerate(shapes)]

    def on_its_mesh(rank: int) -> list[ShardView]:
        found = on_the_mesh(layout, rank, copy, shape)
        return [found[1]] if found else []

    if shape == layout.shape:
        return layout, cache(as_they_are)
    found = on_the_mesh(layout, layout.ranks[0], copy, shape)
    if found and found[0].ranks == layout.ranks:
        return found[0], cache(on_its_mesh)
    stored = {
        rank: target_boxes(local_copies(copy, layout.shape, stored_boxes(layout, rank)), shape)
        for rank in layout.ranks
    }
    boxes = {rank: [box for box, _ in own] for rank, own in stored.items()}
    views = {rank: [view for _, view in own] for rank, own in stored.items()}
    return Layout.from_boxes(shape, boxes), lambda rank: views.get(rank, [])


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
