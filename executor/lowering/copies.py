"""Turns pairs of views into instructions that copy them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product

from ...ir.geometry.index_sets import StridedRange
from .program import Copies, IndexedCopy, View

Pair = tuple[View, View]
"""A copy's target and source."""


def copy_instructions(copies: Sequence[Pair]) -> Iterator[Copies | IndexedCopy]:
    if plain := [pair for pair in copies if not (pair[0].ranges or pair[1].ranges)]:
        yield Copies(*zip(*_coalesced(plain), strict=True))
    for target, source in copies:
        if target.ranges or source.ranges:
            yield IndexedCopy(_with_ranges(target, source), _with_ranges(source, target))


def _with_ranges(view: View, other: View) -> View:
    """Cut a whole view into ranges of the same form as the other's."""
    if view.ranges:
        return view
    by_dim = []
    for ranges in other.ranges:
        pairs = zip(accumulate((one.size for one in ranges), initial=0), ranges, strict=False)
        by_dim.append(tuple(StridedRange(at, r.length, r.blocks, r.length) for at, r in pairs))
    return view._replace(ranges=tuple(by_dim))


def as_strided_copies(copy: IndexedCopy) -> Copies:
    if Copies not in copy.prepared:
        sides = (map(view.at, product(*view.ranges)) for view in (copy.target, copy.source))
        copy.prepared[Copies] = Copies(*zip(*_coalesced(zip(*sides, strict=True)), strict=True))
    copies: Copies = copy.prepared[Copies]
    return copies


def _coalesced(copies: Iterable[Pair]) -> Iterator[Pair]:
    """Join strided copies that follow each other at even steps, as those for many peers do.

    Contiguous ones stay apart, for a library to batch as it can.
    """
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
