"""Cuts overlapping boxes into cells that are identical or disjoint, as a shard table needs.

The rule is part of the plan format. Changing it needs a new format version.
"""

from collections.abc import Sequence

from ..limits import MAX_RUNS, at_most

Box = tuple[tuple[int, ...], tuple[int, ...]]


def is_filled(box: Box) -> bool:
    return all(low < high for low, high in zip(*box, strict=True))


def cells_of(boxes: Sequence[Box]) -> list[list[Box]]:
    """Return the cells of each box, in order of their lower corners. An empty box is its own.

    Space is cut in two until all that lies in a part is one box. Each cut is at the median of the
    edges inside that part, on the first dim that has the most of them.
    """
    cells: list[list[Box]] = [[] if is_filled(box) else [box] for box in boxes]
    pending, count = [[(box, n) for n, box in enumerate(boxes) if is_filled(box)]], 0
    while pending:
        part = pending.pop()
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
        pending += below, above
    return list(map(sorted, cells))


def _with(corner: tuple[int, ...], dim: int, index: int) -> tuple[int, ...]:
    return (*corner[:dim], index, *corner[dim + 1 :])
