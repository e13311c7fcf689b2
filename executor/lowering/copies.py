"""Coalesces strided copies that follow each other at even steps, as those for many peers do."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from .program import View

Pair = tuple[View, View]
"""A copy's target and source."""


def coalesced(copies: Iterable[Pair]) -> Iterator[Pair]:
    """Join such copies into one. Contiguous ones stay apart, for a library to batch as it can."""
    alike: dict[object, list[Pair]] = defaultdict(list)
    for target, source in copies:
        if target.is_contiguous and source.is_contiguous:
            yield target, source
        else:
            alike[target._replace(offset=0), source._replace(offset=0)].append((target, source))
    for pairs in map(sorted, alike.values()):
        row = pairs[:1]
        for pair in pairs[1:]:
            steps = _steps(row[-1], pair)
            if min(steps) < 0 or (len(row) > 1 and steps != _steps(*row[:2])):
                yield _as_one(row)
                row = []
            row.append(pair)
        yield _as_one(row)


def _steps(first: Pair, second: Pair) -> tuple[int, int]:
    return second[0].offset - first[0].offset, second[1].offset - first[1].offset


def _as_one(row: Sequence[Pair]) -> Pair:
    if len(row) == 1:
        return row[0]
    target, source = (
        view._replace(shape=(len(row), *view.shape), strides=(step, *view.strides))
        for view, step in zip(row[0], _steps(*row[:2]), strict=True)
    )
    return target, source
