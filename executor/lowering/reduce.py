"""Instructions that turn the summands of one piece into its value."""

from collections.abc import Sequence

from ...ir.dtypes import Reduction
from .memory_plan import Temporary
from .program import Combine, Copy, Instruction, Scale, View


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
    """Combine terms strictly in order, one rounding an instruction, so replicas agree bit for bit.

    The accumulator's dtype is wider than that of the terms if `narrow`.
    If `casts`, the target has another dtype, and takes only the finished value.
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
    """Return the number that applies a factor, and whether to divide by it."""
    # Dividing by 3 is exact where multiplying by a third is not.
    divisor = round(1 / factor)
    return (divisor, True) if abs(divisor * factor - 1) < 1e-14 else (factor, False)
