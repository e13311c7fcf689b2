"""Group-by and join on columns of integers, so that per-rank work runs in NumPy.

Keys must not be negative. Small keys index a lookup table, and large ones are sorted.
"""

import numpy as np
from numpy.typing import NDArray

from ..limits import MAX_PAIRS, at_most

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]


def ints(values: object) -> Ints:
    return np.asarray(values, dtype=np.int64)


def largest(column: Ints) -> int:
    """Return the largest value, or 0 if there is none."""
    # On short columns argmax takes a fraction of the time of max.
    return column.item(column.argmax()) if len(column) else 0


def equal(left: NDArray[np.generic], right: object) -> bool:
    """Tell whether two arrays are equal. On short columns this is quicker than `all`."""
    return not np.count_nonzero(left != right)


def key(*columns: Ints) -> Ints:
    """Combine non-negative columns into one integer key per row, which sorts as the rows do."""
    keys = columns[0]
    bound = largest(keys) + 1
    for column in columns[1:]:
        width = largest(column) + 1
        if bound * width >= 2**62:
            keys, bound = label(keys), len(keys)
        if bound == 1:
            keys, bound = column, width
        elif width > 1:
            keys, bound = keys * width + column, bound * width
    return keys


def _fits_a_table(bound: int, rows: int) -> bool:
    """Tell whether a table with an entry for each key below `bound` is quicker than a sort."""
    return bound <= 4 * rows + 1024


def in_order(keys: Ints) -> Ints:
    """Return the row indices sorted by key (a stable argsort)."""
    return keys.argsort(kind="stable")


def _runs(keys: Ints) -> tuple[Ints, Flags]:
    """Return the rows sorted by key, and flags where the key changes. np.unique is far slower."""
    order = in_order(keys)
    ordered = keys[order]
    is_new = np.empty(len(keys), bool)
    is_new[:1] = True
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    return order, is_new


def _present(keys: Ints, bound: int) -> Ints:
    seen = np.zeros(bound, bool)
    seen[keys] = True
    return seen.nonzero()[0]


def label(keys: Ints) -> Ints:
    """Renumber keys as 0, 1, 2 and so on, keeping their order."""
    bound = largest(keys) + 1
    if _fits_a_table(bound, len(keys)):
        present = _present(keys, bound)
        if len(present) == bound:
            return keys
        labels = np.empty(bound, np.int64)
        labels[present] = np.arange(len(present))
        return labels[keys]
    order, is_new = _runs(keys)
    labels = np.empty(len(keys), np.int64)
    labels[order] = is_new.cumsum() - 1
    return labels


def _as_indices(keys: Ints) -> tuple[Ints, int]:
    """Renumber keys, if they are too large to index a table. Return them and the table's size."""
    bound = largest(keys) + 1
    return (keys, bound) if _fits_a_table(bound, len(keys)) else (label(keys), len(keys))


def _as_shared_indices(left: Ints, right: Ints) -> tuple[Ints, Ints, int]:
    keys, bound = _as_indices(np.concatenate([left, right]))
    return keys[: len(left)], keys[len(left) :], bound


def distinct(*columns: Ints) -> Ints:
    """Return the distinct values of all the columns, ascending."""
    values = np.concatenate(columns)
    bound = largest(values) + 1
    return _present(values, bound) if _fits_a_table(bound, len(values)) else values[firsts(values)]


def shared_keys(left: list[Ints], right: list[Ints]) -> tuple[Ints, Ints]:
    """Compute `key` for two tables together, so that equal rows get equal keys in both."""
    keys = key(*map(np.concatenate, zip(left, right, strict=True)))
    return keys[: len(left[0])], keys[len(left[0]) :]


def firsts(keys: Ints) -> Ints:
    """Return the index of the first row with each distinct key, sorted by key."""
    bound, rows = largest(keys) + 1, len(keys)
    if _fits_a_table(bound, rows):
        first = np.empty(bound, np.int64)
        first.fill(rows)
        np.minimum.at(first, keys, np.arange(rows))
        return first[first < rows]
    order, is_new = _runs(keys)
    return order[is_new]


def places(keys: Ints) -> Ints:
    """Return each row's position among the rows with the same key: 0, 1, 2 and so on."""
    return places_in(in_order(keys), keys)


def places_in(order: Ints, keys: Ints) -> Ints:
    """Do as `places` does, but count rows in the given `order`, which must sort the keys."""
    keys, _ = _as_indices(keys)
    counts = np.bincount(keys)
    position = np.empty(len(keys), np.int64)
    position[order] = np.arange(len(keys))
    return ints(position - (counts.cumsum() - counts)[keys])


def total(index: Ints, values: Ints | Flags | int, size: int) -> Ints:
    """Scatter-add `values` at `index` into `size` zeros, in exact integer arithmetic."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, index, ints(values))
    return sums


def total_by_key(keys: Ints, values: Ints | Flags | int) -> Ints:
    """Return, for each row, the sum of `values` over all rows with the same key."""
    keys, bound = _as_indices(keys)
    return total(keys, values, bound)[keys]


def total_matches(left: Ints, right: Ints, *columns: Ints | Flags) -> list[Ints]:
    """Return, for each column and left key, the sum over the right rows with that key."""
    left, right, bound = _as_shared_indices(left, right)
    return [total(right, values, bound)[left] for values in columns]


def spread(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Expand each row's range into pairs (row, index), for starts[row] <= index < stops[row]."""
    counts = stops - starts
    ends = counts.cumsum()
    at_most(
        largest(ends),
        MAX_PAIRS,
        "The number of overlaps between the two layouts",
        "use fewer boxes, or coarser strides",
    )
    rows = np.arange(len(starts)).repeat(counts)
    return rows, np.arange(len(rows)) + (stops - ends)[rows]


def count_matches(left: Ints, right: Ints) -> Ints:
    """Count, for each left key, how often it occurs in `right`."""
    left, right, bound = _as_shared_indices(left, right)
    return np.bincount(right, minlength=bound)[left]


def join(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """Return the index pairs (i, j) with left[i] == right[j], as two columns."""
    left, right, bound = _as_shared_indices(left, right)
    counts = np.bincount(right, minlength=bound)
    if largest(counts) <= 1:
        row_of = np.empty(bound, np.int64)
        row_of[right] = np.arange(len(right))
        rows = counts[left].nonzero()[0]
        return rows, row_of[left[rows]]
    stops = counts.cumsum()[left]
    rows, found = spread(stops - counts[left], stops)
    return rows, in_order(right)[found]


def look_up(sorted_keys: Ints, values: Ints, wanted: Ints) -> Ints:
    """Return the value at each wanted key, or 0 where there is none."""
    if not len(sorted_keys):
        return np.zeros(len(wanted), np.int64)
    found = np.minimum(sorted_keys.searchsorted(wanted), len(sorted_keys) - 1)
    return ints(values[found] * (sorted_keys[found] == wanted))


def components(a: Ints, b: Ints, nodes: int) -> Ints:
    """Find the connected components of a graph with edges (a[i], b[i]).

    Returns, for each node, the lowest node of its component.
    """
    root = np.arange(nodes)
    while np.count_nonzero((left := root[a]) != (right := root[b])):
        np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
        while np.count_nonzero((above := root[root]) != root):
            root = above
    return root
