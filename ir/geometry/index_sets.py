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
    """A range of indices in the whole tensor, and the positions where a shard stores them."""

    whole: StridedRange
    local: StridedRange


IndexSet = tuple[MappedRange, ...]
"""The indices that a shard holds along one dim, and where it stores each."""


def strided(start: int, length: int, blocks: int, stride: int) -> list[StridedRange]:
    """Return a list of one strided range, with touching blocks merged, or [] if it is empty."""
    if stride == length:
        length, blocks = length * max(blocks, 0), 1
    return _in_blocks(start, length, blocks, stride)


def _in_blocks(start: int, length: int, blocks: int, stride: int) -> list[StridedRange]:
    """Do as `strided` does, but do not merge touching blocks, which may map to separate ones."""
    if length <= 0 or blocks <= 0:
        return []
    return [StridedRange(start, length, blocks, stride if blocks > 1 else length)]


def interval(start: int, stop: int) -> list[StridedRange]:
    return [StridedRange(start, stop - start, 1, stop - start)] if stop > start else []


def size_of(indices: IndexSet) -> int:
    return sum(mapped.whole.size for mapped in indices)


def packed(ranges: Iterable[StridedRange]) -> IndexSet:
    """Build an index set that stores the ranges contiguously, in the given order."""
    stored: list[MappedRange] = []
    position = 0
    for run in ranges:
        last = stored[-1].whole if stored else None
        if last and last.blocks == run.blocks == 1 and last.stop == run.start:
            position -= stored.pop().whole.size
            (run,) = interval(last.start, run.stop)
        stored.append(MappedRange(run, StridedRange(position, run.length, run.blocks, run.length)))
        position += run.length * run.blocks
    return tuple(stored)


def clip(run: StridedRange, start: int, stop: int) -> list[StridedRange]:
    """Clip a strided range to [start, stop). The first and last block may be cut short."""
    first = max(0, (start - run.start - run.length) // run.stride + 1)
    last = min(run.blocks - 1, (stop - 1 - run.start) // run.stride)
    if first > last:
        return []
    head, tail = run.start + first * run.stride, run.start + last * run.stride
    if first == last:
        return interval(max(head, start), min(head + run.length, stop))
    before = interval(start, head + run.length) if head < start else []
    after = interval(tail, stop) if tail + run.length > stop else []
    blocks = last - first + 1 - len(before) - len(after)
    middle = _in_blocks(head + len(before) * run.stride, run.length, blocks, run.stride)
    return before + middle + after


def intersect(a: StridedRange, b: StridedRange) -> list[StridedRange]:
    """Return the indices in both ranges, as ranges that `project` can map from `a` or `b`."""
    if a.blocks == 1:
        return clip(b, a.start, a.stop)
    if b.blocks == 1:
        return clip(a, b.start, b.stop)
    coarse, fine = (a, b) if a.stride >= b.stride else (b, a)
    return [
        run
        for part in clip(coarse, fine.start, fine.stop)
        for run in _intersect_strided(part, fine)
    ]


def _intersect_strided(coarse: StridedRange, fine: StridedRange) -> Iterator[StridedRange]:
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
        for run in clip(fine, start, start + coarse.length):
            if not repeats:
                yield run
                continue
            times = -((block - coarse.blocks) // cycle)
            for index in range(run.blocks):
                yield from _in_blocks(run.start + index * run.stride, run.length, times, period)


def project(piece: StridedRange, outer: StridedRange, image: StridedRange) -> StridedRange:
    """Map `piece`, a part of `outer`, through the mapping that takes `outer` to `image`."""
    block, within = divmod(piece.start - outer.start, outer.stride)
    start = image.start + block * image.stride + within
    if within + piece.stop - piece.start <= outer.length:
        return piece._replace(start=start)
    return StridedRange(
        start, piece.length, piece.blocks, piece.stride // outer.stride * image.stride
    )


def select(indices: IndexSet, positions: Iterable[StridedRange]) -> IndexSet:
    """Return the subset that an index set stores at the local `positions`, in that order."""
    if len(indices) == 1 and indices[0].whole.blocks == 1:
        shift = indices[0].whole.start - indices[0].local.start
        return packed(
            [StridedRange(run[0] + shift, *run[1:]) for run in positions] if shift else positions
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
    """Return the intersection of two index sets, stored contiguously."""
    return packed(run for x in a for y in b for run in intersect(x.whole, y.whole))


def within(indices: IndexSet, ranges: Sequence[StridedRange]) -> IndexSet:
    """Return the part of an index set that lies in `ranges`, keeping its local positions."""
    return tuple(
        MappedRange(piece, project(piece, mapped.whole, mapped.local))
        for mapped in indices
        for run in ranges
        for piece in intersect(mapped.whole, run)
    )


def shared_ranges(a: IndexSet, b: IndexSet) -> list[tuple[StridedRange, StridedRange]]:
    """Return (local positions in `a`, local positions in `b`) for each range that they share."""
    if len(a) == len(b) == 1 and a[0].whole.blocks == b[0].whole.blocks == 1:
        # Fast path for two intervals, the usual case in an all-to-all.
        ((x, x_local),), ((y, y_local),) = a, b
        start = max(x.start, y.start)
        length = min(x.start + x.length, y.start + y.length) - start
        in_a = StridedRange(x_local.start + start - x.start, length, 1, length)
        in_b = StridedRange(y_local.start + start - y.start, length, 1, length)
        return [(in_a, in_b)] if length > 0 else []
    return [
        (project(run, x.whole, x.local), project(run, y.whole, y.local))
        for x in a
        for y in b
        for run in intersect(x.whole, y.whole)
    ]


def runs_of(indices: IndexSet) -> list[tuple[int, int]]:
    """List the (start, stop) of each interval of an index set, in storage order."""
    count = sum(mapped.whole.blocks for mapped in indices)
    at_most(count, MAX_RUNS, "The number of boxes", "use coarser strides")
    blocks = sorted(
        (local.start + n * local.stride, whole.start + n * whole.stride, whole.length)
        for whole, local in indices
        for n in range(whole.blocks)
    )
    return [(start, start + length) for _, start, length in blocks]


def even_share(extent: int, parts: int, index: int) -> tuple[int, int]:
    """Split `range(extent)` into `parts` near-equal intervals, and return the `index`-th."""
    size, larger = divmod(extent, parts)
    return index * size + min(index, larger), (index + 1) * size + min(index + 1, larger)
