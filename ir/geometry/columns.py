"""Group-by and join on integer columns, so that work per rank stays inside NumPy."""

import numpy as np
from numpy.typing import NDArray

from ..limits import MAX_PAIRS, at_most

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]


def ints(values: object) -> Ints:
    return np.asarray(values, dtype=np.int64)


def key(*columns: Ints) -> Ints:
    """Return one number per row that compares as the rows do. No column may be negative."""
    keys = columns[0]
    bound = _bound(keys)
    for column in columns[1:]:
        width = _bound(column)
        if bound * width >= 2**62:
            keys, bound = label(keys), len(keys)
        if width > 1:
            keys, bound = keys * width + column, bound * width
    return keys


def _bound(column: Ints) -> int:
    # On short columns argmax takes a fraction of the time of max.
    return int(column[column.argmax()]) + 1 if len(column) else 1


def _in_order(keys: Ints) -> tuple[Ints, Flags]:
    """Return the rows in order of key, and which start a new key. np.unique is far slower."""
    order = keys.argsort(kind="stable")
    ordered = keys[order]
    is_new = np.empty(len(keys), bool)
    is_new[:1] = True
    np.not_equal(ordered[1:], ordered[:-1], out=is_new[1:])
    return order, is_new


def label(keys: Ints) -> Ints:
    """Renumber keys as 0, 1, 2 and so on, keeping their order."""
    order, is_new = _in_order(keys)
    labels = np.empty(len(keys), np.int64)
    labels[order] = is_new.cumsum() - 1
    return labels


def distinct(*columns: Ints) -> Ints:
    """Return the values in any of the columns, ascending."""
    values = np.concatenate(columns)
    return values[firsts(values)]


def shared_keys(left: list[Ints], right: list[Ints]) -> tuple[Ints, Ints]:
    """Return keys for two tables that are equal where their rows are."""
    keys = key(*(np.concatenate(pair) for pair in zip(left, right, strict=True)))
    return keys[: len(left[0])], keys[len(left[0]) :]


def firsts(keys: Ints) -> Ints:
    """Return the first row with each key."""
    order, is_new = _in_order(keys)
    return order[is_new]


def places(keys: Ints) -> Ints:
    """Count, for each row, the earlier rows with the same key."""
    order = keys.argsort(kind="stable")
    result = np.empty(len(keys), np.int64)
    result[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return result


def total(index: Ints, values: Ints | Flags | int, size: int) -> Ints:
    """Sum the values at each index, exactly."""
    sums = np.zeros(size, np.int64)
    np.add.at(sums, index, ints(values))
    return sums


def total_alike(keys: Ints, values: Ints | Flags | int) -> Ints:
    """Sum, for each row, the values of all rows with its key."""
    labels = label(keys)
    return total(labels, values, len(keys))[labels]


def spread(starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """List every (row, index) with starts[row] <= index < stops[row]."""
    counts = stops - starts
    at_most(
        int(counts.sum()),
        MAX_PAIRS,
        "The number of overlaps between the two layouts",
        "use fewer boxes, or coarser strides",
    )
    rows = np.arange(len(starts)).repeat(counts)
    return rows, np.arange(len(rows)) - (counts.cumsum() - counts - starts)[rows]


def count_matches(left: Ints, right: Ints) -> Ints:
    """Count, for each left row, the right rows with its key."""
    ordered = np.sort(right)
    return ints(ordered.searchsorted(left, "right") - ordered.searchsorted(left))


def join(left: Ints, right: Ints) -> tuple[Ints, Ints]:
    """List every pair of rows with equal keys."""
    order = right.argsort(kind="stable")
    ordered = right[order]
    rows, found = spread(ordered.searchsorted(left), ordered.searchsorted(left, "right"))
    return rows, order[found]


def look_up(sorted_keys: Ints, values: Ints, wanted: Ints) -> Ints:
    """Return the value at each wanted key, or 0 where there is none."""
    if not len(sorted_keys):
        return np.zeros(len(wanted), np.int64)
    found = np.minimum(sorted_keys.searchsorted(wanted), len(sorted_keys) - 1)
    return ints(values[found] * (sorted_keys[found] == wanted))


def components(a: Ints, b: Ints, nodes: int) -> Ints:
    """Return, for each node, the least node that the edges (a, b) connect it to."""
    root = np.arange(nodes)
    while np.count_nonzero((left := root[a]) != (right := root[b])):
        np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
        while np.count_nonzero((above := root[root]) != root):
            root = above
    return root
