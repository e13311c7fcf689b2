"""Strided copies between row-major arrays, and how to cut them into boxes.

Any view, and so any reshape, transpose or slice, is an offset and some strides into the flat
elements of an array. A copy pairs two such views. Nothing here lists elements.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product
from operator import add, mul
from typing import NamedTuple

from ..limits import MAX_DIMS, MAX_RUNS, at_most

Numbers = tuple[int, ...]
Corners = tuple[Numbers, Numbers]


def row_major(shape: Sequence[int]) -> Numbers:
    """Return the strides of a contiguous array in C order."""
    return tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def index_of(position: int, shape: Sequence[int]) -> Numbers:
    """Return the index on each dim of the element at a flat position."""
    index = []
    for extent in reversed(shape):
        position, own = divmod(position, extent)
        index.append(own)
    return tuple(reversed(index))


def position_of(index: Iterable[int], strides: Iterable[int]) -> int:
    return sum(map(mul, index, strides))


class StridedView(NamedTuple):
    """A view of a flat array, in elements."""

    shape: Numbers
    strides: Numbers
    offset: int = 0

    @classmethod
    def whole(cls, shape: Numbers) -> "StridedView":
        return cls(shape, row_major(shape))

    def within(self, array: "StridedView") -> "StridedView":
        """Return where this view of a row-major array lies, if that array is itself a view.

        No dim of this view may carry from one of the array's dims into the next.
        """
        if 0 in self.shape:
            return StridedView(self.shape, self.strides, array.offset)
        offset, *strides = (
            position_of(index_of(flat, array.shape), array.strides)
            for flat in (self.offset, *self.strides)
        )
        return StridedView(self.shape, tuple(strides), array.offset + offset)


class Axis(NamedTuple):
    """One loop of a copy, and its stride on each side."""

    size: int
    source: int
    target: int


class Copy(NamedTuple):
    """A copy of at least one element from one flat array to another: two offsets, and its loops."""

    source: int
    target: int
    axes: tuple[Axis, ...]

    @classmethod
    def between(cls, source: StridedView, target: StridedView) -> "Copy":
        """Return the copy from one view to another of the same shape."""
        axes = map(Axis, source.shape, source.strides, target.strides)
        return cls(source.offset, target.offset, tuple([axis for axis in axes if axis.size > 1]))

    @classmethod
    def of_all(cls, size: int) -> "Copy":
        return cls(0, 0, (Axis(size, 1, 1),) if size > 1 else ())

    @property
    def size(self) -> int:
        return math.prod([axis.size for axis in self.axes])

    @property
    def views(self) -> tuple[StridedView, StridedView]:
        """The view of the source, and that of the target."""
        shape, reads, writes = (tuple([axis[n] for axis in self.axes]) for n in range(3))
        return StridedView(shape, reads, self.source), StridedView(shape, writes, self.target)

    def reversed(self) -> "Copy":
        """Return the copy from the target to the source."""
        axes = tuple([Axis(size, target, source) for size, source, target in self.axes])
        return Copy(self.target, self.source, axes)

    def merged(self) -> "Copy":
        """Return the same copy with as few loops as can be, in the order of the target's memory."""
        axes: list[Axis] = []
        for axis in sorted(self.axes, key=lambda axis: (-axis.target, -axis.source)):
            size, source, target = axis
            if axes and axes[-1][1:] == (size * source, size * target):
                axis = Axis(axes.pop().size * size, source, target)
            axes.append(axis)
        return Copy(self.source, self.target, tuple(axes))

    def part(self, number: int, start: int, stop: int) -> "Copy":
        """Return the part of the copy in which one loop runs from `start` to `stop`."""
        _, source, target = self.axes[number]
        loop = (Axis(stop - start, source, target),) if stop - start > 1 else ()
        axes = self.axes[:number] + loop + self.axes[number + 1 :]
        return Copy(self.source + start * source, self.target + start * target, axes)


def without_carries(copy: Copy, shape: Numbers) -> list[Copy]:
    """Cut a copy into parts in which the index on each dim of the source is linear in the loops."""
    parts = [copy]
    for row in sorted(set(row_major(shape)) - {1}):
        parts = [part for one in parts for part in _within_rows(one, row)]
    return parts


def _within_rows(copy: Copy, row: int) -> Iterator[Copy]:
    """Cut a copy wherever a loop would run past a multiple of `row` in the source."""
    pending, count = [(copy, False)], 0
    while pending:
        copy, is_a_rest = pending.pop()
        steps = [axis.source % row for axis in copy.axes]
        reach = copy.source % row + position_of([axis.size - 1 for axis in copy.axes], steps)
        if reach < row:
            check_box_count(count := count + 1)
            yield copy
            continue
        number = steps.index(step := max(steps))
        size, source, target = copy.axes[number]
        fitting, period = size - (reach - row) // step - 1, row // math.gcd(step, row)
        if size >= 2 * period and (fitting >= period or is_a_rest):
            # The loop comes back to the same place in a row, so its turns become another loop.
            done, head = size - size % period, copy.part(number, 0, period)
            turns = Axis(size // period, source * period, target * period)
            head = head._replace(axes=(turns, *head.axes))
        else:
            done = max(fitting, 1)
            head = copy.part(number, 0, done)
        if done < size:
            pending.append((copy.part(number, done, size), True))
        pending.append((head, False))


def bounds_of(copy: Copy, shape: Numbers) -> Corners:
    """Return the smallest box around the source of a copy that has no carries."""
    last = copy.source + sum([(size - 1) * stride for size, stride, _ in copy.axes])
    return index_of(copy.source, shape), tuple([at + 1 for at in index_of(last, shape)])


def from_box(copy: Copy, shape: Numbers, box: Corners, stored: StridedView) -> list[Copy]:
    """Return the parts of a copy that read from a box, as copies from where that box is stored.

    The copy's source has this `shape`, and the copy must have no carries in it.
    """
    parts = [copy]
    for unit, extent, low, high in zip(row_major(shape), shape, *box, strict=True):
        if high - low < extent:
            parts = [part for one in parts for part in _clipped(one, unit, extent, low, high)]
    origin = stored.offset - position_of(box[0], stored.strides)
    array = StridedView(shape, stored.strides, origin)
    return [Copy.between(part.views[0].within(array), part.views[1]) for part in parts]


def _clipped(copy: Copy, unit: int, extent: int, low: int, high: int) -> Iterator[Copy]:
    """Yield the parts of a copy whose index on one dim of the source is from `low` to `high`."""
    steps = [axis.source // unit % extent for axis in copy.axes]
    first = copy.source // unit % extent
    last = first + position_of([axis.size - 1 for axis in copy.axes], steps)
    if low <= first and last < high:
        yield copy
    elif low <= last and first < high:
        number = steps.index(step := max(steps))
        size = copy.axes[number].size
        inner = last - first - (size - 1) * step

        def turns_below(index: int) -> int:
            return min(max(-((first - index) // step), 0), size)

        start, stop = turns_below(low), turns_below(high - inner)
        stop = max(start, stop)
        for turn in range(turns_below(low - inner), start):
            yield from _clipped(copy.part(number, turn, turn + 1), unit, extent, low, high)
        if start < stop:
            yield copy.part(number, start, stop)
        for turn in range(stop, turns_below(high)):
            yield from _clipped(copy.part(number, turn, turn + 1), unit, extent, low, high)


def source_boxes(copy: Copy, shape: Numbers) -> Iterator[tuple[Corners, StridedView]]:
    """Cut a copy into boxes of its source, each with the view of the target that it goes into."""
    dim_of = {stride: dim for dim, stride in enumerate(row_major(shape)) if shape[dim] > 1}
    count = 0
    for part in without_carries(copy.merged(), shape):
        size, strides, others = [1] * len(shape), [1] * len(shape), []
        for axis in sorted(part.axes, reverse=True):
            dim = dim_of.get(axis.source)
            if dim is None or size[dim] > 1:  # it skips indices, so each turn is a box
                others.append(axis)
            else:
                size[dim], strides[dim] = axis.size, axis.target
        check_box_count(count := count + math.prod([axis.size for axis in others]))
        for turn in product(*(range(axis.size) for axis in others)):
            lower = index_of(part.source + position_of(turn, [a.source for a in others]), shape)
            upper = tuple([low + n for low, n in zip(lower, size, strict=True)])
            offset = part.target + position_of(turn, [axis.target for axis in others])
            yield (lower, upper), StridedView(tuple(size), tuple(strides), offset)


def split_shape(shape: Numbers, copies: Iterable[Copy]) -> Numbers:
    """Split a source's dims so that the strides of some copies become dims of their own.

    Every other row of a matrix is then a single box. A split that would not be even is left out.
    """
    sizes: Counter[int] = Counter()
    for copy in copies:
        for part in without_carries(copy, shape):
            for size, stride, _ in part.axes:
                sizes[stride] += size
    cuts = {math.prod(shape), *row_major(shape)}
    most = len(cuts) + MAX_DIMS - len(shape)
    for stride, _ in sizes.most_common():
        if stride and len(cuts) < most and not any(max(c, stride) % min(c, stride) for c in cuts):
            cuts.add(stride)
    split = []
    for extent, unit in zip(shape, row_major(shape), strict=True):
        inside = sorted((cut for cut in cuts if unit <= cut <= unit * extent), reverse=True)
        split += [outer // inner for outer, inner in pairwise(inside)] or [extent]
    return tuple(split)


def check_box_count(count: int) -> None:
    at_most(count, MAX_RUNS, "The number of boxes of a tensor", "move it in larger pieces")


def small_boxes(box: Corners, most: int) -> Iterator[Corners]:
    """Cut a box along its leading dims into boxes of at most so many elements."""
    lower, upper = box
    sizes = [high - low for low, high in zip(*box, strict=True)]
    steps = [max(most // math.prod(sizes[dim + 1 :]), 1) for dim in range(len(sizes))]
    for corner in product(*map(range, lower, upper, steps)):
        yield corner, tuple(map(min, map(add, corner, steps), upper))
