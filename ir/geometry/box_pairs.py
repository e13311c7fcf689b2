"""Finds the pairs of boxes that meet, by cutting space in two until few are left in each cell."""

import numpy as np

from ..limits import MAX_PAIRS, at_most
from .columns import Flags, Ints, in_order, join, key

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
