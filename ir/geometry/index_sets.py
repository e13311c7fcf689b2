"""Sets of indices along one dim, stored as strided ranges."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..limits import MAX_RUNS, at_most


class StridedRange(NamedTuple):
    """`blocks` intervals of `length` indices each, whose starts are `stride` apart."""

    start: int
    length: int
    blocks: int
    stride: int

    @property
    def size(self) -> int:
        return self.length * self.blocks

    @property
    def stop(self) -> int:
        return self.start + (self.blocks - 1) * self.stride + self.length


class MappedRange(NamedTuple):
    """A range of the whole tensor, and the range of the same form where a shard stores it."""

    whole: StridedRange
    local: StridedRange


IndexSet = tuple[MappedRange, ...]


def strided(start: int, length: int, blocks: int, stride: int) -> list[StridedRange]:
    """Return a range in its simplest form, or nothing if it is empty."""
    if stride == length:
        length, blocks = length * max(blocks, 0), 1
    return _in_blocks(start, length, blocks, stride)


def _in_blocks(start: int, length: int, blocks: int, stride: int) -> list[StridedRange]:
    """Return a range without merging its blocks, which may touch locally but not globally."""
    if length <= 0 or blocks <= 0:
        return []
    return [StridedRange(start, length, blocks, stride if blocks > 1 else length)]


def interval(start: int, stop: int) -> list[StridedRange]:
    return [StridedRange(start, stop - start, 1, stop - start)] if stop > start else []


def size_of(indices: IndexSet) -> int:
    return sum(mapped.whole.size for mapped in indices)


def packed(ranges: Iterable[StridedRange]) -> IndexSet:
    """Return the index set that stores these ranges one after another."""
    stored: list[MappedRange] = []
    position = 0
    for one in ranges:
        last = stored[-1].whole if stored else None
        if last and last.blocks == one.blocks == 1 and last.stop == one.start:
            position -= stored.pop().whole.size
            (one,) = interval(last.start, one.stop)
        stored.append(MappedRange(one, StridedRange(position, one.length, one.blocks, one.length)))
        position += one.length * one.blocks
    return tuple(stored)


def clip(one: StridedRange, start: int, stop: int) -> list[StridedRange]:
    """Return the part of a range inside an interval: a cut block, whole blocks, a cut block."""
    first = max(0, (start - one.start - one.length) // one.stride + 1)
    last = min(one.blocks - 1, (stop - 1 - one.start) // one.stride)
    if first > last:
        return []
    head, tail = one.start + first * one.stride, one.start + last * one.stride
    if first == last:
        return interval(max(head, start), min(head + one.length, stop))
    before = interval(start, head + one.length) if head < start else []
    after = interval(tail, stop) if tail + one.length > stop else []
    blocks = last - first + 1 - len(before) - len(after)
    whole = _in_blocks(head + len(before) * one.stride, one.length, blocks, one.stride)
    return before + whole + after


def intersect(a: StridedRange, b: StridedRange) -> list[StridedRange]:
    """Return the indices in both, as ranges that each lie evenly in `a` and in `b`."""
    if a.blocks == 1:
        return clip(b, a.start, a.stop)
    if b.blocks == 1:
        return clip(a, b.start, b.stop)
    coarse, fine = (a, b) if a.stride >= b.stride else (b, a)
    return [one for part in clip(coarse, fine.start, fine.stop) for one in _meet(part, fine)]


def _meet(coarse: StridedRange, fine: StridedRange) -> Iterator[StridedRange]:
    """Intersect two strided ranges, where `coarse` lies within the extent of `fine`.

    The pattern repeats with the lcm of the strides, so one period gives the whole result.
    """
    period = math.lcm(coarse.stride, fine.stride)
    cycle = period // coarse.stride
    ranges_if_repeated = cycle * (coarse.length // fine.stride + 1)
    at_most(
        min(coarse.blocks, ranges_if_repeated),
        MAX_RUNS,
        "The number of runs in which two strided layouts meet",
        "use block sizes or split factors with a common divisor",
    )
    repeats = ranges_if_repeated < coarse.blocks
    for block in range(cycle if repeats else coarse.blocks):
        start = coarse.start + block * coarse.stride
        for one in clip(fine, start, start + coarse.length):
            if not repeats:
                yield one
                continue
            times = -((block - coarse.blocks) // cycle)
            for index in range(one.blocks):
                yield from _in_blocks(one.start + index * one.stride, one.length, times, period)


def project(piece: StridedRange, outer: StridedRange, image: StridedRange) -> StridedRange:
    """Return where `piece`, a part of `outer`, lies once `outer` is mapped to `image`."""
    block, within = divmod(piece.start - outer.start, outer.stride)
    start = image.start + block * image.stride + within
    if within + piece.stop - piece.start <= outer.length:
        return piece._replace(start=start)
    return StridedRange(
        start, piece.length, piece.blocks, piece.stride // outer.stride * image.stride
    )


def select(indices: IndexSet, positions: Iterable[StridedRange]) -> IndexSet:
    """Return the members of a set that it stores at `positions`, in that order."""
    if len(indices) == 1 and indices[0].whole.blocks == 1:
        shift = indices[0].whole.start - indices[0].local.start
        return packed(
            [StridedRange(one[0] + shift, *one[1:]) for one in positions] if shift else positions
        )
    return tuple(
        MappedRange(
            project(piece, mapped.local, mapped.whole), project(piece, chosen.whole, chosen.local)
        )
        for chosen in packed(positions)
        for mapped in indices
        for piece in intersect(chosen.whole, mapped.local)
    )


def common(a: IndexSet, b: IndexSet) -> IndexSet:
    """Return the indices in both sets, stored one after another."""
    return packed(one for x in a for y in b for one in intersect(x.whole, y.whole))


def within(indices: IndexSet, ranges: Sequence[StridedRange]) -> IndexSet:
    """Return the members of a set that lie in `ranges`, each where the set stores it."""
    return tuple(
        MappedRange(piece, project(piece, mapped.whole, mapped.local))
        for mapped in indices
        for one in ranges
        for piece in intersect(mapped.whole, one)
    )


def shared_ranges(a: IndexSet, b: IndexSet) -> list[tuple[StridedRange, StridedRange]]:
    """Return where `a` stores, and where `b` stores, each range that they share."""
    if len(a) == len(b) == 1 and a[0].whole.blocks == b[0].whole.blocks == 1:
        # Two intervals, as for nearly every peer of an all-to-all.
        ((x, x_local),), ((y, y_local),) = a, b
        start = max(x.start, y.start)
        length = min(x.start + x.length, y.start + y.length) - start
        in_a = StridedRange(x_local.start + start - x.start, length, 1, length)
        in_b = StridedRange(y_local.start + start - y.start, length, 1, length)
        return [(in_a, in_b)] if length > 0 else []
    return [
        (project(one, x.whole, x.local), project(one, y.whole, y.local))
        for x in a
        for y in b
        for one in intersect(x.whole, y.whole)
    ]


def runs_of(indices: IndexSet) -> list[tuple[int, int]]:
    """List the start and stop of each interval of a set, in the order that it stores them."""
    blocks = sorted(
        (local.start + n * local.stride, whole.start + n * whole.stride, whole.length)
        for whole, local in indices
        for n in range(whole.blocks)
    )
    return [(start, start + length) for _, start, length in blocks]


def even_share(extent: int, parts: int, index: int) -> tuple[int, int]:
    """Return the start and stop of one of `parts` intervals that differ by at most one."""
    size, larger = divmod(extent, parts)
    return index * size + min(index, larger), (index + 1) * size + min(index + 1, larger)
