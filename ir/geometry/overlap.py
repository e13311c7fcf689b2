"""Counts the elements that the shards of two layouts share, dim by dim."""

from functools import cached_property, lru_cache

import numpy as np

from .columns import (
    Ints,
    components,
    count_matches,
    distinct,
    firsts,
    ints,
    join,
    key,
    label,
    look_up,
    shared_keys,
    spread,
    total,
)
from .index_sets import StridedRange, intersect
from .shard_table import Partition, ShardTable

_MOST_BLOCKS_TO_UNROLL = 2**21
# Up to this many pairs a row, listing them is cheaper than summing dim by dim.
_FEW_PAIRS_PER_ROW = 4
# A table of up to this many cells is quicker to fill than to search.
_SMALL = 4096


class DimOverlap:
    """The sparse matrix of indices shared by the sets of `a` and those of `b`."""

    def __init__(self, a: Partition, b: Partition) -> None:
        self.height, self.width = len(a.sets), len(b.sets)
        all_pairs = len(a.ranges) * len(b.ranges)
        if self.height * self.width <= _SMALL and not (a.is_strided or b.is_strided):
            self._cells, self.counts = _between_intervals(a, b)
        else:
            left, right = _unrolled(a.ranges, all_pairs), _unrolled(b.ranges, all_pairs)
            left_rows, right_rows = _extents_that_meet(left, right)
            left, right = left[left_rows], right[right_rows]
            shared = _shared(left, right)
            cells = (left[:, 0] * self.width + right[:, 0])[shared > 0]
            self._cells = distinct(cells)
            self.counts = total(label(cells), shared[shared > 0], len(self._cells))
        self.a, self.b = np.divmod(self._cells, max(self.width, 1))
        self._sizes = a.sizes
        self._dense = None
        if self.height * self.width <= max(_SMALL, 4 * len(self._cells)):
            self._dense = total(self._cells, self.counts, self.height * self.width)

    def between(self, a: Ints, b: Ints) -> Ints:
        cells = a * self.width + b
        return (
            look_up(self._cells, self.counts, cells) if self._dense is None else self._dense[cells]
        )

    @cached_property
    def splits_a(self) -> bool:
        """Whether a set of `b` meets only part of a set of `a`."""
        return bool((self.counts < self._sizes[self.a]).any())

    @property
    def is_diagonal(self) -> bool:
        return bool((self.a == self.b).all())

    @cached_property
    def components(self) -> tuple[Ints, Ints]:
        """A number for each set of `a`, and of `b`, that overlapping sets share."""
        root = components(self.a, self.height + self.b, self.height + self.width)
        return root[: self.height], root[self.height :]


dim_overlap = lru_cache(maxsize=256)(DimOverlap)


def _between_intervals(a: Partition, b: Partition) -> tuple[Ints, Ints]:
    """Return the nonzero cells and their counts, where each set is at most one interval."""
    left, right = a.ranges.T[:, :, None], b.ranges.T
    shared = np.minimum(left[1] + left[2], right[1] + right[2]) - np.maximum(left[1], right[1])
    meet = shared > 0
    return (left[0] * len(b.sets) + right[0])[meet], shared[meet]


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


def overlap(a: ShardTable, a_rows: Ints, b: ShardTable, b_rows: Ints) -> Ints:
    """Return the number of elements that each listed pair of rows shares."""
    if len(a.rank) * len(b.rank) <= _SMALL:
        return _every_overlap(a, b)[a_rows, b_rows]
    return _overlap(a, a_rows, b, b_rows)


@lru_cache(maxsize=64)
def _every_overlap(a: ShardTable, b: ShardTable) -> Ints:
    return _overlap(a, np.arange(len(a.rank))[:, None], b, np.arange(len(b.rank)))


def _overlap(a: ShardTable, a_rows: Ints, b: ShardTable, b_rows: Ints) -> Ints:
    shared = np.ones(np.broadcast(a_rows, b_rows).shape, np.int64)
    for dim, pair in enumerate(zip(a.partitions, b.partitions, strict=True)):
        shared *= dim_overlap(*pair).between(a.sets[:, dim][a_rows], b.sets[:, dim][b_rows])
    return shared


def overlap_totals(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> tuple[Ints, Ints]:
    """Count, for each listed row of `a`, its overlap with the listed rows of `b` of equal key.

    Returns the elements shared, and the number of rows met. Rows that are alike in the dims still
    to come are merged after each dim, so an all-to-all takes time in proportion to its ranks, not
    to its pairs.
    """
    size = len(a_rows)
    if len(a.rank) * len(b.rank) <= _SMALL:
        shared = _every_overlap(a, b)[a_rows[:, None], b_rows] * (a_keys[:, None] == b_keys)
        return shared.sum(axis=1), (shared > 0).sum(axis=1)
    if count_matches(a_keys, b_keys).sum() <= _FEW_PAIRS_PER_ROW * (size + len(b_rows)):
        left, right = join(a_keys, b_keys)
        shared = overlap(a, a_rows[left], b, b_rows[right])
        return total(left, shared, size), total(left, shared > 0, size)

    matrices = [dim_overlap(*pair) for pair in zip(a.partitions, b.partitions, strict=True)]
    wanted = np.column_stack([a_keys, a.sets[a_rows]])
    table = np.column_stack([b_keys, b.sets[b_rows]])
    elements = meetings = np.ones(len(b_rows), np.int64)
    done = [0]
    for dim in sorted(range(len(matrices)), key=lambda d: len(matrices[d].a) / matrices[d].width):
        matrix = matrices[dim]
        rows, cells = join(table[:, dim + 1], matrix.b)
        table = table[rows]
        table[:, dim + 1] = matrix.a[cells]
        done.append(dim + 1)
        useful = count_matches(*shared_keys(list(table.T[done]), list(wanted.T[done]))) > 0
        table, rows, cells = table[useful], rows[useful], cells[useful]
        alike = label(key(*table.T))
        table = table[firsts(alike)]
        elements = total(alike, elements[rows] * matrix.counts[cells], len(table))
        meetings = total(alike, meetings[rows], len(table))
    left, right = join(*shared_keys(list(wanted.T), list(table.T)))
    return total(left, elements[right], size), total(left, meetings[right], size)
