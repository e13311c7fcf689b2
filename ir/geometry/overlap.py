"""Counts the elements that the shards of two layouts share, dim by dim."""

from typing import NamedTuple

import numpy as np

from ..caches import cached
from ..limits import MAX_PAIRS, at_most
from .columns import (
    Flags,
    Ints,
    count_matches,
    firsts,
    in_order,
    join,
    key,
    label,
    largest,
    shared_keys,
    total,
    total_matches,
)
from .dim_overlap import SMALL, dim_overlap
from .shard_table import ShardTable

# A k-d tree cell is a leaf once it has at most this many candidate pairs for each of its boxes.
_TRIES_PER_BOX = 8
_CELLS_AT_ONCE = 2**10


def meeting_boxes(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """Return the index pairs of the boxes in `a` and `b` that intersect, each pair once.

    Both arrays are indexed by (lower or upper corner, dim, box), and no box is empty. It builds a
    k-d tree one level at a time. A box that straddles a cut goes to both sides.
    """
    lower, upper = np.concatenate([a, b], axis=2)
    box, cell = np.arange(lower.shape[1]), np.zeros(lower.shape[1], np.int64)
    corner = np.zeros((len(lower), 1), np.int64)
    found, count = [np.zeros((2, 0), np.int64)], 0
    while len(box):
        cells, of_a = corner.shape[1], box < a.shape[2]
        in_a, in_b = (np.bincount(cell[side], minlength=cells) for side in (of_a, ~of_a))
        inside = lower[:, box] > corner[:, cell]
        edges = np.array([np.bincount(cell[flags], minlength=cells) for flags in inside])
        is_leaf = (in_a * in_b <= _TRIES_PER_BOX * (in_a + in_b)) | ~edges.any(axis=0)

        done = np.flatnonzero(is_leaf[cell])
        done = done[in_order(cell[done])]
        stops = cell[done].searchsorted(np.arange(_CELLS_AT_ONCE, cells, _CELLS_AT_ONCE))
        for some in np.split(done, stops):
            found.append(_pairs_in(box[some], cell[some], of_a[some], lower, upper, corner))
            count += found[-1].shape[1]
            at_most(count, MAX_PAIRS, "The number of boxes that meet", "use fewer boxes")

        # Cut the other cells at their median lower box edge, on the dim with the most such edges.
        rest, kept = np.flatnonzero(~is_leaf[cell]), np.flatnonzero(~is_leaf)
        dims, edges = edges.argmax(axis=0)[kept], edges.max(axis=0)[kept]
        box, cell = box[rest], kept.searchsorted(cell[rest])
        dim = dims[cell]
        start, stop, counts = lower[dim, box], upper[dim, box], inside[dim, rest]
        ordered = start[counts][key(cell[counts], start[counts]).argsort()]
        cut = ordered[edges.cumsum() - edges + edges // 2]
        corner = corner[:, kept].repeat(2, axis=1)
        corner[dims, 2 * np.arange(len(kept)) + 1] = cut
        low, high = start < cut[cell], stop > cut[cell]
        box = np.concatenate([box[low], box[high]])
        cell = np.concatenate([2 * cell[low], 2 * cell[high] + 1])
        at_most(len(box), MAX_PAIRS, "The number of boxes that meet", "use fewer boxes")
    left, right = np.concatenate(found, axis=1)
    return left, right - a.shape[2]


def _pairs_in(box: Ints, cell: Ints, of_a: Flags, lower: Ints, upper: Ints, corner: Ints) -> Ints:
    """Test all pairs of boxes in each leaf cell.

    To avoid duplicates, a pair is reported only by the cell with its overlap's lower corner.
    """
    places, others = join(cell[of_a], cell[~of_a])
    left, right, cell = box[of_a][places], box[~of_a][others], cell[of_a][places]
    for starts, stops, edge in zip(lower, upper, corner, strict=True):
        begins = np.maximum(starts[left], starts[right])
        meet = (begins < np.minimum(stops[left], stops[right])) & (begins >= edge[cell])
        left, right, cell = left[meet], right[meet], cell[meet]
    return np.array([left, right])


# Up to this many pairs per row, listing the pairs is cheaper than summing dim by dim.
_FEW_PAIRS_PER_ROW = 4


class _Factors(NamedTuple):
    """The overlap of two tables on the dims where one table's sets nest inside the other's.

    On those dims two rows overlap only if their `outer` keys are equal, and then they share the
    product of their `inner` sizes. So no pairs need listing, except on the `other_dims`.
    """

    a_outer: Ints
    a_inner: Ints
    b_outer: Ints
    b_inner: Ints
    other_dims: list[int]


@cached(16)
def _asked_first(tables: frozenset[ShardTable]) -> list[ShardTable]:
    """Return a cached list, in which `_is_reversed` records the order first seen for a pair."""
    return []


def _is_reversed(a: ShardTable, b: ShardTable) -> bool:
    """Tell whether the pair was first seen as (b, a), whose cached results can be transposed."""
    first = _asked_first(frozenset((a, b)))
    if not first:
        first.append(a)
    return first[0] is not a


@cached(16)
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
    return len(a.rank) * len(b.rank) <= SMALL


@cached(64)
def _every_overlap(a: ShardTable, b: ShardTable) -> Ints:
    """Return the dense matrix of the elements that each row of `a` shares with each of `b`."""
    if _is_reversed(a, b):
        return _every_overlap(b, a).T
    shared = np.ones((len(a.rank), len(b.rank)), np.int64)
    for dim, matrix in enumerate(map(dim_overlap, a.partitions, b.partitions)):
        if matrix.height == matrix.width == 1:
            shared *= matrix.longest
        else:
            shared *= matrix.between(a.sets[:, dim, None], b.sets[:, dim])
    return shared


def overlap(a: ShardTable, a_rows: Ints, b: ShardTable, b_rows: Ints) -> Ints:
    """Return the number of elements that each pair of rows (a_rows[i], b_rows[i]) shares."""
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
    """Find the pairs of rows that have equal keys and overlap.

    Returns three columns: an index into `a_rows`, one into `b_rows`, and the elements shared.
    """
    if _are_small(a, b):
        shared = _overlaps_by_key(a, a_rows, a_keys, b, b_rows, b_keys)
        left, right = shared.nonzero()
        return left, right, shared[left, right]
    if largest(b_keys) >= b.rank_bound or largest(np.bincount(b_keys)) > 1:
        # A key may match many rows, so refine the keys to match only rows that can overlap.
        a_outer, _, b_outer, _, _ = _factors(a, b)
        a_keys, b_keys = shared_keys([a_keys, a_outer[a_rows]], [b_keys, b_outer[b_rows]])
        left, right = _likely_pairs(a, a_rows, a_keys, b, b_rows, b_keys)
    else:
        left, right = join(a_keys, b_keys)
    shared = overlap(a, a_rows[left], b, b_rows[right])
    meet = shared.nonzero()
    return left[meet], right[meet], shared[meet]


def _likely_pairs(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> tuple[Ints, Ints]:
    """List candidate pairs with equal keys: all that overlap, and few that do not."""
    dims = _factors(a, b).other_dims
    matches = int(count_matches(a_keys, b_keys).sum()) if dims else 0
    if matches <= _FEW_PAIRS_PER_ROW * (len(a_rows) + len(b_rows)):
        return join(a_keys, b_keys)
    # On a large grid of cells, a join on one dim would leave too many pairs.
    if _has_many_intervals(a, b) or (matches > MAX_PAIRS and (a.cells or b.cells)):
        a_ids, b_ids, (of_a, of_b) = a.region_id[a_rows], b.region_id[b_rows], _near_regions(a, b)
    else:
        dim = max(dims, key=lambda dim: len(b.partitions[dim].sizes))
        matrix = dim_overlap(a.partitions[dim], b.partitions[dim])
        a_ids, b_ids, of_a, of_b = a.sets[a_rows, dim], b.sets[b_rows, dim], matrix.a, matrix.b
    if count_matches(a_ids, of_a).sum() > matches:
        return join(a_keys, b_keys)
    left, near = join(a_ids, of_a)
    found, right = join(*shared_keys([a_keys[left], of_b[near]], [b_keys, b_ids]))
    return left[found], right


def _has_many_intervals(a: ShardTable, b: ShardTable) -> bool:
    return not all(matrix.is_listed for matrix in map(dim_overlap, a.partitions, b.partitions))


@cached(4)
def _near_regions(a: ShardTable, b: ShardTable) -> tuple[Ints, Ints]:
    """List the pairs of region ids whose bounding boxes intersect."""
    if a is not b and _is_reversed(a, b):
        of_b, of_a = _near_regions(b, a)
        return of_a, of_b
    regions, corners = [], []
    for table in (a, b):
        filled = np.flatnonzero(table.size)
        rows = filled[firsts(table.region_id[filled])]
        by_dim = (p.extents[:, table.sets[rows, dim]] for dim, p in enumerate(table.partitions))
        regions.append(table.region_id[rows])
        corners.append(np.stack(list(by_dim), axis=1))
    left, right = meeting_boxes(*corners)
    return regions[0][left], regions[1][right]


def _overlaps_by_key(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> Ints:
    shared: Ints = _every_overlap(a, b).take(a_rows, 0).take(b_rows, 1)
    shared[a_keys[:, None] != b_keys] = 0
    return shared


def overlap_totals(
    a: ShardTable, a_rows: Ints, a_keys: Ints, b: ShardTable, b_rows: Ints, b_keys: Ints
) -> tuple[Ints, Ints]:
    """Sum, for each of `a_rows`, its overlap with those of `b_rows` that have the same key.

    Returns the number of elements shared, and the number of rows overlapped. It sums out one dim at
    a time, merging rows that agree on the remaining dims. So an all-to-all takes time linear in its
    ranks, not in its pairs of ranks.
    """
    if _are_small(a, b):
        shared = _overlaps_by_key(a, a_rows, a_keys, b, b_rows, b_keys)
        return np.add.reduce(shared, 1), np.add.reduce(np.sign(shared), 1)
    a_outer, a_inner, b_outer, b_inner, dims = _factors(a, b)
    a_keys, b_keys = shared_keys([a_keys, a_outer[a_rows]], [b_keys, b_outer[b_rows]])
    size, elements = len(a_rows), b_inner[b_rows]
    few = _FEW_PAIRS_PER_ROW * (size + len(b_rows))
    if dims and (_has_many_intervals(a, b) or count_matches(a_keys, b_keys).sum() <= few):
        left, right = _likely_pairs(a, a_rows, a_keys, b, b_rows, b_keys)
        shared = overlap(a, a_rows[left], b, b_rows[right])
        return total(left, shared, size), total(left, shared > 0, size)

    matrices = {dim: dim_overlap(a.partitions[dim], b.partitions[dim]) for dim in dims}
    dims_left = sorted(dims, key=lambda dim: len(matrices[dim].a) / matrices[dim].width)
    overlaps = np.sign(elements)
    while dims_left:
        group = label(key(b_keys, *(b.sets[:, dim][b_rows] for dim in dims_left)))
        first = firsts(group)
        elements, overlaps = total(group, elements, len(first)), total(group, overlaps, len(first))
        b_keys, b_rows = b_keys[first], b_rows[first]

        dim = dims_left.pop(0)
        matrix = matrices[dim]
        rows, cells = join(b.sets[:, dim][b_rows], matrix.b)
        a_keys, b_keys = shared_keys(
            [a_keys, a.sets[:, dim][a_rows]], [b_keys[rows], matrix.a[cells]]
        )
        useful = count_matches(b_keys, a_keys) > 0
        b_keys, rows, cells = b_keys[useful], rows[useful], cells[useful]
        b_rows, overlaps = b_rows[rows], overlaps[rows]
        elements = elements[rows] * matrix.counts[cells]
    elements, overlaps = total_matches(a_keys, b_keys, elements, overlaps)
    inner = a_inner[a_rows]
    return elements * inner, overlaps * np.sign(inner)
