"""Counts the elements that the shards of two layouts share, dim by dim."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .columns import (
    Ints,
    components,
    count_matches,
    equal,
    firsts,
    ints,
    join,
    key,
    label,
    largest,
    look_up,
    shared_keys,
    spread,
    total,
    total_matches,
)
from .index_sets import StridedRange, intersect
from .shard_table import Intervals, Partition, ShardTable

_MOST_BLOCKS_TO_UNROLL = 2**21
# Up to this many pairs a row, listing them is cheaper than summing dim by dim.
_FEW_PAIRS_PER_ROW = 4
# A table of up to this many cells is quicker to fill than to search.
_SMALL = 4096


class DimOverlap:
    """The sparse matrix of indices shared by the sets of `a` and those of `b`.

    Its nonzero cells are in row-major order: sets `a[n]` and `b[n]` share `counts[n]` indices.
    """

    def __init__(self, a: Partition, b: Partition) -> None:
        self.height, self.width = len(a.sizes), len(b.sizes)
        self._sizes = a.sizes, b.sizes
        if a is b and isinstance(a, Intervals):
            self.a = self.b = a.sizes.nonzero()[0]
            self.counts = a.sizes[self.a]
        elif isinstance(a, Intervals) and isinstance(b, Intervals):
            self.a, self.b, self.counts = _between_consecutive(a, b)
        elif self.height * self.width <= _SMALL and not (a.is_strided or b.is_strided):
            self.a, self.b, self.counts = _between_intervals(a, b)
        else:
            self.a, self.b, self.counts = _between_ranges(a, b)

    def between(self, a: Ints, b: Ints) -> Ints:
        if self.height * self.width <= max(_SMALL, 4 * len(self.counts)):
            return self._dense[a, b]
        return look_up(self.a * self.width + self.b, self.counts, a * self.width + b)

    @cached_property
    def _dense(self) -> Ints:
        dense = np.zeros((self.height, self.width), np.int64)
        dense[self.a, self.b] = self.counts
        return dense

    @cached_property
    def splits_a(self) -> bool:
        """Whether a set of `b` meets only part of a set of `a`."""
        return not equal(self.counts, self._sizes[0][self.a])

    @cached_property
    def splits_b(self) -> bool:
        """Whether a set of `a` meets only part of a set of `b`."""
        return not equal(self.counts, self._sizes[1][self.b])

    @property
    def is_diagonal(self) -> bool:
        return equal(self.a, self.b)

    @cached_property
    def a_nests(self) -> bool:
        """Whether each set of `a` meets at most one set of `b`."""
        return largest(np.bincount(self.a)) <= 1

    @cached_property
    def b_nests(self) -> bool:
        """Whether each set of `b` meets at most one set of `a`."""
        return largest(np.bincount(self.b)) <= 1

    @cached_property
    def components(self) -> tuple[Ints, Ints]:
        """A number for each set of `a`, and of `b`, that overlapping sets share.

        A set that meets no other may have any number.
        """
        if self.a_nests:
            return total(self.a, self.b, self.height), np.arange(self.width)
        if self.b_nests:
            return np.arange(self.height), total(self.b, self.a, self.width)
        root = components(self.a, self.height + self.b, self.height + self.width)
        return root[: self.height], root[self.height :]


dim_overlap = lru_cache(maxsize=256)(DimOverlap)


def _between_consecutive(a: Intervals, b: Intervals) -> tuple[Ints, Ints, Ints]:
    """Return the nonzero cells. Each is a stretch between two stops of either partition."""
    stops = np.concatenate([[0], a.stops, b.stops])
    stops.sort(kind="stable")
    lengths = stops[1:] - stops[:-1]
    cells = lengths.nonzero()[0]
    starts = stops[cells]
    in_a, in_b = a.stops.searchsorted(starts, "right"), b.stops.searchsorted(starts, "right")
    return in_a, in_b, lengths[cells]


def _between_intervals(a: Partition, b: Partition) -> tuple[Ints, Ints, Ints]:
    """Return the nonzero cells, where each set is at most one interval."""
    left, right = a.ranges.T[:, :, None], b.ranges.T
    shared = np.minimum(left[1] + left[2], right[1] + right[2]) - np.maximum(left[1], right[1])
    rows, columns = (shared > 0).nonzero()
    return a.ranges[rows, 0], b.ranges[columns, 0], shared[rows, columns]


def _between_ranges(a: Partition, b: Partition) -> tuple[Ints, Ints, Ints]:
    """Return the nonzero cells, for any sets."""
    all_pairs = len(a.ranges) * len(b.ranges)
    left, right = _unrolled(a.ranges, all_pairs), _unrolled(b.ranges, all_pairs)
    left_rows, right_rows = _extents_that_meet(left, right)
    left, right = left[left_rows], right[right_rows]
    shared = _shared(left, right)
    in_a, in_b = left[shared > 0, 0], right[shared > 0, 0]
    cell = label(key(in_a, in_b))
    once = firsts(cell)
    return in_a[once], in_b[once], total(cell, shared[shared > 0], len(once))


def _unrolled(ranges: Ints, all_pairs: int) -> Ints:
    """Expand strided ranges into intervals, if those are few.

    Strided ranges span each other, so all pairs must be tried. Of intervals, only neighbours meet.
    """
    blocks = ranges[:, 3]
    if not len(ranges) < blocks.sum() <= min(_MOST_BLOCKS_TO_UNROLL, 64 * all_pairs):
        return ranges
    rows, block = spread(np.zeros_like(blocks), blocks)
    owner, start, length, _, stride = ranges[rows].T
    return np.stack([owner, start + block * stride, length, np.ones_like(owner), length], axis=1)


def _stops(ranges: Ints) -> Ints:
    return ranges[:, 1] + (ranges[:, 3] - 1) * ranges[:, 4] + ranges[:, 2]


def _extents_that_meet(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """Return the pairs of rows whose ranges overlap between their first and last indices."""

    def starting_within(outer: Ints, inner: Ints, skip: int) -> tuple[Ints, Ints]:
        order = np.argsort(inner[:, 1])
        starts = inner[order, 1]
        rows, found = spread(
            np.searchsorted(starts, outer[:, 1] + skip), np.searchsorted(starts, _stops(outer))
        )
        return rows, order[found]

    a_outer, b_inner = starting_within(a, b, 0)
    b_outer, a_inner = starting_within(b, a, 1)
    return np.concatenate([a_outer, a_inner]), np.concatenate([b_inner, b_outer])


def _shared(a: Ints, b: Ints) -> Ints:
    """Return the size of the intersection of two ranges, row by row."""

    def below(ranges: Ints, bound: Ints) -> Ints:
        _, start, length, blocks, stride = ranges.T
        whole, rest = np.divmod(np.maximum(bound - start, 0), stride)
        return ints(np.minimum(whole * length + np.minimum(rest, length), blocks * length))

    a_is_plain = (a[:, 3] == 1)[:, None]
    plain, other = np.where(a_is_plain, a, b), np.where(a_is_plain, b, a)
    shared = below(other, _stops(plain)) - below(other, plain[:, 1])
    for row in np.flatnonzero(plain[:, 3] > 1):
        pieces = intersect(StridedRange(*a[row, 1:].tolist()), StridedRange(*b[row, 1:].tolist()))
        shared[row] = sum(piece.size for piece in pieces)
    return shared


class _Factors(NamedTuple):
    """What two tables share on the dims where the sets of one lie within those of the other.

    There, two rows meet only if they have the same `outer` sets, and then share the product of
    their `inner` sizes. So these dims are matched by key, and no pairs are listed for them.
    """

    a_outer: Ints
    a_inner: Ints
    b_outer: Ints
    b_inner: Ints
    other_dims: list[int]


@lru_cache(maxsize=16)
def _asked_first(tables: frozenset[ShardTable]) -> list[ShardTable]:
    """Return the list in which `_is_reversed` notes which of two tables came first."""
    return []


def _is_reversed(a: ShardTable, b: ShardTable) -> bool:
    """Tell whether the two were first asked for as (b, a), so that its work can be used again."""
    first = _asked_first(frozenset((a, b)))
    if not first:
        first.append(a)
    return first[0] is not a


@lru_cache(maxsize=16)
def _factors(a: ShardTable, b: ShardTable) -> _Factors:
    if _is_reversed(a, b):
        back = _factors(b, a)
        return _Factors(back.b_outer, back.b_inner, back.a_outer, back.a_inner, back.other_dims)
    a_outer, b_outer = [np.zeros_like(a.rank)], [np.zeros_like(b.rank)]
    a_inner, b_inner, other_dims = [], [], []
    for dim, matrix in enumerate(map(dim_overlap, a.partitions, b.partitions)):
        of_a, of_b = np.ones(matrix.height, np.int64), np.ones(matrix.width, np.int64)
        if matrix.a_nests:
            of_a = total(matrix.a, matrix.counts, matrix.height)
        elif matrix.b_nests:
            of_b = total(matrix.b, matrix.counts, matrix.width)
        else:
            other_dims.append(dim)
        a_inner.append(of_a)
        b_inner.append(of_b)
        if dim not in other_dims and min(matrix.height, matrix.width) > 1:
            a_outer.append(matrix.components[0][a.sets[:, dim]])
            b_outer.append(matrix.components[1][b.sets[:, dim]])
    outer = label(np.concatenate(shared_keys(a_outer, b_outer)))
    rows = len(a.rank)
    return _Factors(outer[:rows], a.product(a_inner), outer[rows:], b.product(b_inner), other_dims)


def _are_small(a: ShardTable, b: ShardTable) -> bool:
    return len(a.rank) * len(b.rank) <= _SMALL


@lru_cache(maxsize=64)
def _every_overlap(a: ShardTable, b: ShardTable) -> Ints:
    if _is_reversed(a, b):
        return _every_overlap(b, a).T
    shared = np.ones((len(a.rank), len(b.rank)), np.int64)
    for dim, matrix in enumerate(map(dim_overlap, a.partitions, b.partitions)):
        shared *= matrix.between(a.sets[:, dim, None], b.sets[:, dim])
    return shared


def overlap(a: ShardTable, a_rows: Ints, b: ShardTable, b_rows: Ints) -> Ints:
    """Return the number of elements that each listed pair of rows shares."""
    if _are_small(a, b):
        return _every_overlap(a, b)[a_rows, b_rows]
    a_outer, a_inner, b_outer, b_inner, other_dims = _factors(a, b)
    shared: Ints = a_inner[a_rows] * b_inner[b_rows] * (a_outer[a_rows] == b_outer[b_rows])
    for dim in other_dims:
        matrix = dim_overlap(a.partitions[dim], b.partitions[dim])
        shared *= matrix.between(a.sets[:, dim][a_rows], b.sets[:, dim][b_rows])
    return shared


def overlapping_pairs(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> tuple[Ints, Ints, Ints]:
    """List the pairs of listed rows that have equal keys and meet, with the elements shared.

    A row is given as its place in `a_rows` or `b_rows`.
    """
    if _are_small(a, b):
        shared = _overlaps_by_key(a, a_rows, a_keys, b, b_rows, b_keys)
        left, right = shared.nonzero()
        return left, right, shared[left, right]
    if largest(b_keys) >= b.rank_bound or largest(np.bincount(b_keys)) > 1:
        # Unless a key already picks one row, narrow it to the rows that can meet.
        a_outer, _, b_outer, _, _ = _factors(a, b)
        a_keys, b_keys = shared_keys([a_keys, a_outer[a_rows]], [b_keys, b_outer[b_rows]])
    left, right = join(a_keys, b_keys)
    shared = overlap(a, a_rows[left], b, b_rows[right])
    meet = shared.nonzero()
    return left[meet], right[meet], shared[meet]


def _overlaps_by_key(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> Ints:
    shared: Ints = _every_overlap(a, b).take(a_rows, 0).take(b_rows, 1)
    shared[a_keys[:, None] != b_keys] = 0
    return shared


def overlap_totals(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> tuple[Ints, Ints]:
    """Count, for each listed row of `a`, its overlap with the listed rows of `b` of equal key.

    Returns the elements shared, and the number of rows met. Rows that are alike in the dims still
    to come are merged after each dim, so an all-to-all takes time in proportion to its ranks, not
    to its pairs.
    """
    if _are_small(a, b):
        shared = _overlaps_by_key(a, a_rows, a_keys, b, b_rows, b_keys)
        return np.add.reduce(shared, 1), np.add.reduce(np.sign(shared), 1)
    a_outer, a_inner, b_outer, b_inner, dims = _factors(a, b)
    a_keys, b_keys = shared_keys([a_keys, a_outer[a_rows]], [b_keys, b_outer[b_rows]])
    size, elements = len(a_rows), b_inner[b_rows]
    if dims and count_matches(a_keys, b_keys).sum() <= _FEW_PAIRS_PER_ROW * (size + len(b_rows)):
        left, right = join(a_keys, b_keys)
        shared = overlap(a, a_rows[left], b, b_rows[right])
        return total(left, shared, size), total(left, shared > 0, size)

    matrices = {dim: dim_overlap(a.partitions[dim], b.partitions[dim]) for dim in dims}
    to_come = sorted(dims, key=lambda dim: len(matrices[dim].a) / matrices[dim].width)
    meetings = np.sign(elements)
    while to_come:
        alike = label(key(b_keys, *(b.sets[:, dim][b_rows] for dim in to_come)))
        once = firsts(alike)
        elements, meetings = total(alike, elements, len(once)), total(alike, meetings, len(once))
        b_keys, b_rows = b_keys[once], b_rows[once]

        dim = to_come.pop(0)
        matrix = matrices[dim]
        rows, cells = join(b.sets[:, dim][b_rows], matrix.b)
        a_keys, b_keys = shared_keys(
            [a_keys, a.sets[:, dim][a_rows]], [b_keys[rows], matrix.a[cells]]
        )
        useful = count_matches(b_keys, a_keys) > 0
        b_keys, rows, cells = b_keys[useful], rows[useful], cells[useful]
        b_rows, meetings = b_rows[rows], meetings[rows]
        elements = elements[rows] * matrix.counts[cells]
    elements, meetings = total_matches(a_keys, b_keys, elements, meetings)
    inner = a_inner[a_rows]
    return elements * inner, meetings * np.sign(inner)
