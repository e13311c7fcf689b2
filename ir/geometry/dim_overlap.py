"""Counts the indices that two partitions of one dim share, for each pair of their sets."""

from functools import cached_property

import numpy as np

from ..caches import cached
from ..limits import MAX_PAIRS, at_most
from .columns import (
    Ints,
    components,
    equal,
    firsts,
    ints,
    key,
    label,
    largest,
    look_up,
    spread,
    total,
)
from .shard_table import Intervals, Partition

# Pairs of ranges are processed in batches of this size, to bound temporary memory.
_PAIRS_AT_ONCE = 2**18
# Below this, the product of two remainders fits in 64 bits.
_SHORT_CYCLE = 2**31


def stops_of(ranges: Ints) -> Ints:
    return ranges[:, 1] + (ranges[:, 3] - 1) * ranges[:, 4] + ranges[:, 2]


def shared_indices(a: Ints, a_rows: Ints, b: Ints, b_rows: Ints) -> Ints:
    """Return the size of the intersection of each pair of ranges (a[a_rows[i]], b[b_rows[i]]).

    A range is a row (set, start, length, blocks, stride), as in `Partition.ranges`.
    """
    shared, work = np.zeros(len(a_rows), np.int64), 0
    for start in range(0, len(a_rows), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        left, right = a[a_rows[some]], b[b_rows[some]]
        swaps = (left[:, 3] > right[:, 3])[:, None]
        few, many = np.where(swaps, right, left), np.where(swaps, left, right)
        divisor = np.gcd(few[:, 4], many[:, 4])
        offsets = (few[:, 2] + many[:, 2]) // divisor + 1
        by_offset = (offsets < few[:, 3]) & (many[:, 4] // divisor < _SHORT_CYCLE)
        work += int(np.where(by_offset, offsets, few[:, 3] - 1).sum())
        what = "The number of runs in which two strided layouts meet"
        at_most(work, MAX_PAIRS, what, "use block sizes or split factors with a common divisor")
        for chosen, count in ((by_offset, _offset_by_offset), (~by_offset, _block_by_block)):
            if chosen.any():
                shared[some][chosen] = count(few[chosen], many[chosen])
    return shared


def _block_by_block(few: Ints, many: Ints) -> Ints:
    """Count the shared indices by visiting each block of the range with fewer blocks."""
    pairs, block = spread(np.zeros(len(few), np.int64), few[:, 3])
    _, first, length, blocks, stride = many[pairs].T

    def below(bound: Ints) -> Ints:
        whole, rest = np.divmod(np.maximum(bound - first, 0), stride)
        return ints(np.minimum(whole * length + np.minimum(rest, length), blocks * length))

    start = few[pairs, 1] + block * few[pairs, 4]
    return total(pairs, below(start + few[pairs, 2]) - below(start), len(few))


def _offset_by_offset(a: Ints, b: Ints) -> Ints:
    """Count the shared indices without visiting blocks, by the Chinese remainder theorem.

    A block of `a` can overlap a block of `b` at only a few offsets. For each offset, the blocks k
    of `a` that do so have a single remainder modulo `cycle`, so they can be counted directly.
    """
    divisor, apart = np.gcd(a[:, 4], b[:, 4]), a[:, 1] - b[:, 1]
    step, cycle = a[:, 4] // divisor, b[:, 4] // divisor
    group = label(key(step, cycle))
    first_of = firsts(group)
    inverse = ints(
        list(map(pow, step[first_of].tolist(), [-1] * len(first_of), cycle[first_of].tolist()))
    )

    # The offset is apart + shift * divisor, and lies between the two blocks' lengths.
    pairs, shift = spread((-a[:, 2] - apart) // divisor + 1, -((apart - b[:, 2]) // divisor))
    offset, step, cycle = apart[pairs] + shift * divisor[pairs], step[pairs], cycle[pairs]
    remainder = shift % cycle * inverse[group[pairs]] % cycle
    # The block of `b` is (k * step - shift) / cycle, and must be one that `b` has.
    first = np.maximum(-(-shift // step), 0)
    last = np.minimum(((b[pairs, 3] - 1) * cycle + shift) // step, a[pairs, 3] - 1)
    blocks = np.maximum((last - remainder) // cycle - (first - 1 - remainder) // cycle, 0)
    length = np.minimum(offset + a[pairs, 2], b[pairs, 2]) - np.maximum(offset, 0)
    return total(pairs, blocks * length, len(a))


_MOST_BLOCKS_TO_UNROLL = 2**21
# Up to this many entries, computing a dense matrix is quicker than finding its nonzeros.
SMALL = 4096
# Overlapping intervals are listed pair by pair only up to this many per set, plus _FEW_CELLS.
_FEW_CELLS_PER_SET = 8
_FEW_CELLS = 2**15


class DimOverlap:
    """A sparse matrix that counts the indices shared by each set of `a` and each set of `b`.

    Its nonzero entries are in row-major order: sets `a[n]` and `b[n]` share `counts[n]` indices.
    """

    is_listed = True
    """Whether the nonzero entries are few enough to list."""

    def __init__(self, a: Partition, b: Partition) -> None:
        self.height, self.width = len(a.sizes), len(b.sizes)
        self._a, self._b = a, b

    @cached_property
    def _cells(self) -> tuple[Ints, Ints, Ints]:
        a, b = self._a, self._b
        if a is b and isinstance(a, Intervals):
            filled = a.sizes.nonzero()[0]
            return filled, filled, a.sizes[filled]
        if isinstance(a, Intervals) and isinstance(b, Intervals):
            return _between_consecutive(a, b)
        if self.height * self.width <= SMALL and not (a.is_strided or b.is_strided):
            return _between_intervals(a, b)
        return _between_ranges(a, b)

    @property
    def a(self) -> Ints:
        return self._cells[0]

    @property
    def b(self) -> Ints:
        return self._cells[1]

    @property
    def counts(self) -> Ints:
        return self._cells[2]

    def between(self, a: Ints, b: Ints) -> Ints:
        """Return the number of indices that each pair of sets (a[i], b[i]) shares."""
        if self.height * self.width <= max(SMALL, 4 * len(self.counts)):
            return self._dense[a, b]
        return look_up(self.a * self.width + self.b, self.counts, a * self.width + b)

    @cached_property
    def _dense(self) -> Ints:
        dense = np.zeros((self.height, self.width), np.int64)
        dense[self.a, self.b] = self.counts
        return dense

    @cached_property
    def longest(self) -> int:
        """An upper bound on the number of indices that any two sets share."""
        return largest(self.counts)

    @cached_property
    def splits_a(self) -> bool:
        """Whether some set of `b` covers part, but not all, of a set of `a`."""
        return not equal(self.counts, self._a.sizes[self.a])

    @cached_property
    def splits_b(self) -> bool:
        """Whether some set of `a` covers part, but not all, of a set of `b`."""
        return not equal(self.counts, self._b.sizes[self.b])

    @property
    def is_diagonal(self) -> bool:
        return equal(self.a, self.b)

    @cached_property
    def a_nests(self) -> bool:
        """Whether each set of `a` overlaps at most one set of `b`."""
        return largest(np.bincount(self.a)) <= 1

    @cached_property
    def b_nests(self) -> bool:
        """Whether each set of `b` overlaps at most one set of `a`."""
        return largest(np.bincount(self.b)) <= 1

    @cached_property
    def components(self) -> tuple[Ints, Ints]:
        """A label for each set of `a` and of `b`, such that overlapping sets have equal labels.

        A set that overlaps no other may have any label.
        """
        if self.a_nests:
            return total(self.a, self.b, self.height), np.arange(self.width)
        if self.b_nests:
            return np.arange(self.height), total(self.b, self.a, self.width)
        root = components(self.a, self.height + self.b, self.height + self.width)
        return root[: self.height], root[self.height :]


class _ManyIntervals(DimOverlap):
    """A DimOverlap computed on demand, for intervals with too many overlapping pairs to list."""

    is_listed = a_nests = b_nests = is_diagonal = False

    def between(self, a: Ints, b: Ints) -> Ints:
        (a_start, a_stop), (b_start, b_stop) = self._a.extents, self._b.extents
        shared: Ints = np.minimum(a_stop[a], b_stop[b]) - np.maximum(a_start[a], b_start[b])
        return np.maximum(shared, 0)

    @cached_property
    def longest(self) -> int:
        return min(self._a.largest, self._b.largest)

    @cached_property
    def splits_a(self) -> bool:
        return _has_edge_inside(self._a, self._b)

    @cached_property
    def splits_b(self) -> bool:
        return _has_edge_inside(self._b, self._a)

    @cached_property
    def components(self) -> tuple[Ints, Ints]:
        """Labels as in the base class, but overlapping sets of one partition also share one."""
        starts, stops = np.concatenate([self._a.extents, self._b.extents], axis=1)
        order = starts.argsort()
        after_a_gap = starts[order][1:] >= np.maximum.accumulate(stops[order])[:-1]
        number = np.zeros(len(order), np.int64)
        number[order[1:]] = after_a_gap.cumsum()
        return number[: self.height], number[self.height :]


def _has_edge_inside(sets: Partition, other: Partition) -> bool:
    starts, stops = sets.extents
    edges = np.sort(other.extents[:, other.sizes > 0], axis=None)
    return bool((edges.searchsorted(stops) > edges.searchsorted(starts, "right")).any())


@cached(256)
def dim_overlap(a: Partition, b: Partition) -> DimOverlap:
    few = _FEW_CELLS + _FEW_CELLS_PER_SET * (len(a.sizes) + len(b.sizes))
    are_consecutive = isinstance(a, Intervals) and isinstance(b, Intervals)
    if len(a.sizes) * len(b.sizes) > few and not (are_consecutive or a.is_strided or b.is_strided):
        (a_start, a_stop), (b_start, b_stop) = (side.extents[:, side.sizes > 0] for side in (a, b))
        begun = np.sort(b_start).searchsorted(a_stop)
        if (begun - np.sort(b_stop).searchsorted(a_start, "right")).sum() > few:
            return _ManyIntervals(a, b)
    return DimOverlap(a, b)


def _between_consecutive(a: Intervals, b: Intervals) -> tuple[Ints, Ints, Ints]:
    """Return the nonzero entries for consecutive intervals, by merging their boundaries."""
    stops = np.concatenate([[0], a.stops, b.stops])
    stops.sort(kind="stable")
    lengths = stops[1:] - stops[:-1]
    cells = lengths.nonzero()[0]
    starts = stops[cells]
    in_a, in_b = a.stops.searchsorted(starts, "right"), b.stops.searchsorted(starts, "right")
    return in_a, in_b, lengths[cells]


def _between_intervals(a: Partition, b: Partition) -> tuple[Ints, Ints, Ints]:
    """Return the nonzero entries when each set is at most one interval, by trying all pairs."""
    left, right = a.ranges.T[:, :, None], b.ranges.T
    shared = np.minimum(left[1] + left[2], right[1] + right[2]) - np.maximum(left[1], right[1])
    rows, columns = (shared > 0).nonzero()
    return a.ranges[rows, 0], b.ranges[columns, 0], shared[rows, columns]


def _between_ranges(a: Partition, b: Partition) -> tuple[Ints, Ints, Ints]:
    """Count the indices that each set of `a` shares with each set of `b`, for any strided ranges.

    Return three arrays, with an entry for each overlapping pair: its set in `a`, its set in `b`,
    and the count.
    """
    all_pairs = len(a.ranges) * len(b.ranges)
    left, right = _unrolled(a.ranges, all_pairs), _unrolled(b.ranges, all_pairs)
    left_rows, right_rows = _extents_that_meet(left, right)
    shared = shared_indices(left, left_rows, right, right_rows)
    in_a, in_b = left[left_rows[shared > 0], 0], right[right_rows[shared > 0], 0]
    del left_rows, right_rows
    cell = label(key(in_a, in_b))
    once = firsts(cell)
    return in_a[once], in_b[once], total(cell, shared[shared > 0], len(once))


def _unrolled(ranges: Ints, all_pairs: int) -> Ints:
    """Expand strided ranges into their intervals, unless there would be too many.

    Strided ranges interleave, so every pair must be tried. Intervals only overlap their neighbours.
    """
    blocks = ranges[:, 3]
    if not len(ranges) < blocks.sum() <= min(_MOST_BLOCKS_TO_UNROLL, 64 * all_pairs):
        return ranges
    rows, block = spread(np.zeros_like(blocks), blocks)
    owner, start, length, _, stride = ranges[rows].T
    return np.stack([owner, start + block * stride, length, np.ones_like(owner), length], axis=1)


def _extents_that_meet(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """Return the pairs of ranges whose spans, from first to last index, overlap."""

    def starting_within(outer: Ints, inner: Ints, skip: int) -> tuple[Ints, Ints]:
        order = np.argsort(inner[:, 1])
        starts = inner[order, 1]
        rows, found = spread(
            np.searchsorted(starts, outer[:, 1] + skip), np.searchsorted(starts, stops_of(outer))
        )
        return rows, order[found]

    a_outer, b_inner = starting_within(a, b, 0)
    b_outer, a_inner = starting_within(b, a, 1)
    return np.concatenate([a_outer, a_inner]), np.concatenate([b_inner, b_outer])
