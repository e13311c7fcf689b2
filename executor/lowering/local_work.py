"""Builds the instructions for a rank's local work: copies, scaling and reductions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, product

from ...ir.dtypes import Reduction
from ...ir.geometry.index_sets import StridedRange
from .memory_plan import Temporary
from .program import Combine, Copies, Copy, IndexedCopy, Instruction, Scale, View

Pair = tuple[View, View]
"""A copy's target and source."""


def copy_instructions(copies: Sequence[Pair]) -> Iterator[Copies | IndexedCopy]:
    """Yield instructions for these copies: one for all strided views, and one per indexed view."""
    if plain := [pair for pair in copies if not (pair[0].ranges or pair[1].ranges)]:
        yield Copies(*zip(*_coalesced(plain), strict=True))
    for target, source in copies:
        if target.ranges or source.ranges:
            yield IndexedCopy(_with_ranges(target, source), _with_ranges(source, target))


def _with_ranges(view: View, other: View) -> View:
    """Give a plain view index ranges that match those of `other` in length and block count."""
    if view.ranges:
        return view
    by_dim = []
    for ranges in other.ranges:
        pairs = zip(accumulate((span.size for span in ranges), initial=0), ranges, strict=False)
        by_dim.append(tuple(StridedRange(at, r.length, r.blocks, r.length) for at, r in pairs))
    return view._replace(ranges=tuple(by_dim))


def as_strided_copies(copy: IndexedCopy) -> Copies:
    """Return an indexed copy as a strided copy for each piece. The result is cached."""
    if Copies not in copy.prepared:
        sides = (map(view.at, product(*view.ranges)) for view in (copy.target, copy.source))
        copy.prepared[Copies] = Copies(*zip(*_coalesced(zip(*sides, strict=True)), strict=True))
    copies: Copies = copy.prepared[Copies]
    return copies


def _coalesced(copies: Iterable[Pair]) -> Iterator[Pair]:
    """Merge evenly spaced strided copies of one shape, such as those that pack for many peers.

    Contiguous copies are merged only where they adjoin, so that the array library can batch them.
    """
    by_shape: dict[object, list[Pair]] = defaultdict(list)
    flat: list[Pair] = []
    for target, source in copies:
        if not (target.is_contiguous and source.is_contiguous):
            by_shape[target._replace(offset=0), source._replace(offset=0)].append((target, source))
        elif flat and _adjoins(flat[-1][0], target) and _adjoins(flat[-1][1], source):
            shape = (flat[-1][0].size + target.size,)
            flat[-1] = flat[-1][0].reshaped(shape), flat[-1][1].reshaped(shape)
        else:
            flat.append((target, source))
    yield from flat
    for pairs in map(sorted, by_shape.values()):
        row = pairs[:1]
        for pair in pairs[1:]:
            steps = _steps(row[-1], pair)
            if min(steps) < 0 or (len(row) > 1 and steps != _steps(*row[:2])):
                yield _merged(row)
                row = []
            row.append(pair)
        yield _merged(row)


def _adjoins(first: View, second: View) -> bool:
    return first.memory == second.memory and first.offset + first.size == second.offset


def _steps(first: Pair, second: Pair) -> tuple[int, int]:
    return second[0].offset - first[0].offset, second[1].offset - first[1].offset


def _merged(row: Sequence[Pair]) -> Pair:
    if len(row) == 1:
        return row[0]
    target, source = (
        view._replace(shape=(len(row), *view.shape), strides=(step, *view.strides))
        for view, step in zip(row[0], _steps(*row[:2]), strict=True)
    )
    return target, source


def reduce_terms(
    target: View,
    terms: Sequence[View],
    factors: Sequence[float],
    op: Reduction | None,
    accumulator: Temporary,
    *,
    narrow: bool,
    casts: bool,
) -> list[Instruction]:
    """Return instructions that scale and reduce `terms` into `target`.

    Terms are combined strictly in order, with one rounding per instruction, so that replicas agree
    bit for bit. `narrow` says that the terms' dtype is narrower than the accumulator's. `casts`
    says that the target has another dtype than the terms, so it receives only the final value.
    """
    uneven = len(set(factors)) > 1
    roundings = (len(terms) - 1) * (op in ("sum", "product")) + (set(factors) != {1})
    widen = narrow and (roundings > 1 or casts)
    aside = widen or casts
    result = accumulator.borrow(target.shape) if aside else target

    instructions: list[Instruction] = []
    so_far: View | None = None
    for term, factor in zip(terms, factors, strict=True):
        if widen or uneven:
            place = (
                result if so_far is None else accumulator.borrow(target.shape, target.size * aside)
            )
            if widen:
                instructions.append(Copy(place, term))
            if uneven:
                instructions.append(scaled(place, place if widen else term, factor))
            term = place
        if so_far is not None:
            assert op is not None
            instructions.append(Combine(result, so_far, term, op))
        so_far = term if so_far is None else result
    assert so_far is not None
    instructions.append(scaled(result, so_far, 1 if uneven else factors[0]))
    instructions.append(Copy(target, result))
    return [i for i in instructions if not (isinstance(i, Copy) and i.target == i.source)]


def scaled(target: View, source: View, factor: float) -> Instruction:
    """Return the instruction that multiplies by a factor."""
    if factor == 1:
        return Copy(target, source)
    return Scale(target, source, *scaling(factor))


def scaling(factor: float) -> tuple[float, bool]:
    """Return (number, divides): how to apply a factor by one multiplication or division."""
    # Dividing by 3 is exact where multiplying by a third is not.
    divisor = round(1 / factor)
    return (divisor, True) if abs(divisor * factor - 1) < 1e-14 else (factor, False)
