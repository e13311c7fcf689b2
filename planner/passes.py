"""Passes: each takes the steps of a plan and returns steps that do the same."""

from collections.abc import Sequence

from ..ir.kinds import fitting_kinds
from ..ir.steps import Step, route
from .pricing import in_sequence


def merge_all_reduce(steps: Sequence[Step]) -> list[Step]:
    """Reducing and then gathering in the same groups is an all_reduce, which backends may have."""
    merged: list[Step] = []
    for step in steps:
        both = _as_all_reduce(merged[-1], step) if merged else None
        if both:
            merged[-1] = both
        else:
            merged.append(step)
    return merged


def _as_all_reduce(reduction: Step, gathering: Step) -> Step | None:
    if (
        reduction.kind not in ("reduce", "reduce_scatter")
        or gathering.kind not in ("broadcast", "all_gather")
        or reduction.groups != gathering.groups
    ):
        return None
    moves = tuple(
        first.model_copy(update={"via": first.output.layout, "output": second.output})
        for first, second in zip(reduction.moves, gathering.moves, strict=True)
    )
    if any("all_reduce" not in fitting_kinds(route(reduction, m.input, m.output)) for m in moves):
        return None
    cost = in_sequence([reduction.cost, gathering.cost])
    return Step(kind="all_reduce", groups=reduction.groups, moves=moves, cost=cost)


PASSES = (merge_all_reduce,)
