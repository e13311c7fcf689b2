"""Cuts overlapping boxes into cells that are identical or disjoint, as a shard table needs.

The rule is part of the plan format. Changing it needs a new format version.
"""

from collections.abc import Sequence

from ..limits import MAX_RUNS, at_most

Box = tuple[tuple[int, ...], tuple[int, ...]]


def is_filled(box: Box) -> bool:
    """Tell whether a box has at least one element."""
    return all(low < high for low, high in zip(*box, strict=True))


def cells_of(boxes: Sequence[Box]) -> list[list[Box]]:
    """Cut overlapping boxes into smaller boxes (cells), any two of them identical or disjoint.

    Returns each box's cells, sorted by lower corner. An empty box is returned whole. Space is
    bisected until the boxes in each part are identical. Each cut is at the median box edge inside
    the part, on the first dim that has the most such edges. This rule is part of the plan format,
    so changing it needs a new format version.
    """
    cells: list[list[Box]] = [[] if is_filled(box) else [box] for box in boxes]
    stack, count = [[(box, n) for n, box in enumerate(boxes) if is_filled(box)]], 0
    while stack:
        part = stack.pop()
        if len(distinct := {box for box, _ in part}) < 2:
            for box, number in part:
                cells[number].append(box)
            count += len(part)
            at_most(count, MAX_RUNS, "The number of cells where boxes overlap", "use fewer boxes")
            continue
        lowers, uppers = (zip(*corners, strict=True) for corners in zip(*distinct, strict=True))
        inner = [sorted({*low, *high})[1:-1] for low, high in zip(lowers, uppers, strict=True)]
        dim = max(range(len(inner)), key=lambda dim: len(inner[dim]))
        cut = inner[dim][len(inner[dim]) // 2]
        below, above = [], []
        for (lower, upper), number in part:
            if lower[dim] < cut:
                below.append(((lower, _with(upper, dim, min(upper[dim], cut))), number))
            if upper[dim] > cut:
                above.append(((_with(lower, dim, max(lower[dim], cut)), upper), number))
        stack += below, above
    return list(map(sorted, cells))


def _with(corner: tuple[int, ...], dim: int, index: int) -> tuple[int, ...]:
    return (*corner[:dim], index, *corner[dim + 1 :])
