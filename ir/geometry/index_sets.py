"""Sets of indices along one dim, kept as strided runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..limits import MAX_RUNS, at_most


class StridedRange(NamedTuple):
    """`blocks` stretches of `length` indices each, `stride` apart."""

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
    """A run of the whole tensor, and the run of the same form where a shard keeps it."""

    whole: StridedRange
    local: StridedRange


IndexSet = tuple[MappedRange, ...]


def strided(start: int, length: int, blocks: int, stride: int) -> list[StridedRange]:
    """A run in its simplest form, or nothing if it is empty."""
    if stride == length:
        length, blocks = length * max(blocks, 0), 1
    return _in_blocks(start, length, blocks, stride)


def _in_blocks(start: int, length: int, blocks: int, stride: int) -> list[StridedRange]:
    """Blocks that touch stay apart: in a shard they may, though in the whole tensor they do not."""
    if length <= 0 or blocks <= 0:
        return []
    return [StridedRange(start, length, blocks, stride if blocks > 1 else length)]


def interval(start: int, stop: int) -> list[StridedRange]:
    return [StridedRange(start, stop - start, 1, stop - start)] if stop > start else []


def size_of(indices: IndexSet) -> int:
    return sum(span.whole.size for span in indices)


def packed(runs: Iterable[StridedRange]) -> IndexSet:
    """The index set that keeps these runs one after another."""
    spans: list[MappedRange] = []
    position = 0
    for run in runs:
        last = spans[-1].whole if spans else None
        if last and last.blocks == run.blocks == 1 and last.stop == run.start:
            position -= spans.pop().whole.size
            (run,) = interval(last.start, run.stop)
        spans.append(MappedRange(run, StridedRange(position, run.length, run.blocks, run.length)))
        position += run.length * run.blocks
    return tuple(spans)


def clip(run: StridedRange, start: int, stop: int) -> list[StridedRange]:
    """The part of a run inside an interval: a cut block, whole blocks, a cut block."""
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
    whole = _in_blocks(head + len(before) * run.stride, run.length, blocks, run.stride)
    return before + whole + after


def intersect(a: StridedRange, b: StridedRange) -> list[StridedRange]:
    """The indices in both, as runs that each lie evenly in `a` and in `b`."""
    if a.blocks == 1:
        return clip(b, a.start, a.stop)
    if b.blocks == 1:
        return clip(a, b.start, b.stop)
    coarse, fine = (a, b) if a.stride >= b.stride else (b, a)
    return [run for part in clip(coarse, fine.start, fine.stop) for run in _meet(part, fine)]


def _meet(coarse: StridedRange, fine: StridedRange) -> Iterator[StridedRange]:
    """Intersect where `coarse` lies within the extent of `fine`, so the pattern repeats."""
    period = math.lcm(coarse.stride, fine.stride)
    phases = period // coarse.stride
    runs_if_repeated = phases * (coarse.length // fine.stride + 1)
    at_most(
        min(coarse.blocks, runs_if_repeated),
        MAX_RUNS,
        "The number of runs in which two strided layouts meet",
        "use block sizes or split factors with a common divisor",
    )
    repeats = runs_if_repeated < coarse.blocks
    for block in range(phases if repeats else coarse.blocks):
        start = coarse.start + block * coarse.stride
        for run in clip(fine, start, start + coarse.length):
            if not repeats:
                yield run
                continue
            times = -((block - coarse.blocks) // phases)
            for index in range(run.blocks):
                yield from _in_blocks(run.start + index * run.stride, run.length, times, period)


def project(piece: StridedRange, frame: StridedRange, image: StridedRange) -> StridedRange:
    """Where `piece`, a result of intersecting with `frame`, lies once `frame` is at `image`."""
    block, within = divmod(piece.start - frame.start, frame.stride)
    start = image.start + block * image.stride + within
    if within + piece.stop - piece.start <= frame.length:
        return piece._replace(start=start)
    return StridedRange(
        start, piece.length, piece.blocks, piece.stride // frame.stride * image.stride
    )


def select(indices: IndexSet, positions: Iterable[StridedRange]) -> IndexSet:
    """The members of a set that it keeps at `positions`, in that order."""
    if len(indices) == 1 and indices[0].whole.blocks == 1:
        shift = indices[0].whole.start - indices[0].local.start
        return packed(
            [StridedRange(run[0] + shift, *run[1:]) for run in positions] if shift else positions
        )
    return tuple(
        MappedRange(
            project(piece, span.local, span.whole), project(piece, chosen.whole, chosen.local)
        )
        for chosen in packed(positions)
        for span in indices
        for piece in intersect(chosen.whole, span.local)
    )


def common(a: IndexSet, b: IndexSet) -> IndexSet:
    return packed(run for x in a for y in b for run in intersect(x.whole, y.whole))


def within(indices: IndexSet, runs: Sequence[StridedRange]) -> IndexSet:
    """The members of a set that lie in `runs`, each where the set keeps it."""
    return tuple(
        MappedRange(piece, project(piece, span.whole, span.local))
        for span in indices
        for run in runs
        for piece in intersect(span.whole, run)
    )


def shared_ranges(a: IndexSet, b: IndexSet) -> list[tuple[StridedRange, StridedRange]]:
    """Where `a` keeps, and where `b` keeps, each run that they share."""
    if len(a) == len(b) == 1 and a[0].whole.blocks == b[0].whole.blocks == 1:
        # Two intervals, as for nearly every peer of an all-to-all.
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


def even_share(extent: int, parts: int, index: int) -> tuple[int, int]:
    """Start and stop of one of `parts` stretches whose sizes differ by at most one."""
    size, larger = divmod(extent, parts)
    return index * size + min(index, larger), (index + 1) * size + min(index + 1, larger)


def dim_to_split(extents: Iterable[int], parts: int) -> int:
    """The first dim, as its shares are contiguous, unless a later one splits far more evenly."""
    excess = [-(-extent // parts) * parts / extent if extent else math.inf for extent in extents]
    return next(dim for dim, value in enumerate(excess) if value <= 1.05 * min(excess))
