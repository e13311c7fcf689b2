"""Says where a plan saves its time over another route."""

from collections.abc import Sequence

import numpy as np

from ..ir.geometry.columns import Floats
from ..ir.plan import Plan
from ..ir.steps import Cost
from ..planner import PricedPlan
from .units import counted, duration, size

# A figure is the reason for a gain only if it is below this share of the other route's.
_NOTABLY_LESS = 0.95
# Fewer steps are the reason only if the other route's each take at most so many times as long.
_ALIKE = 1.5


def _seconds(plan: Plan) -> Floats:
    """Return the time spent on starting calls and messages, on the links, and on copies."""
    latency, messages, intra, inter, copies = PricedPlan(plan).estimate.parts
    return np.array([latency + messages, intra + inter, copies])


def reason_for_gain(plan: Plan, others: Sequence[tuple[Plan, int]], theirs: Cost) -> str:
    """Explain the part of the cost model in which the plan saves the most."""
    before = np.sum([_seconds(other) * count for other, count in others], axis=0)
    after, ours = _seconds(plan), plan.cost
    part = int((before - after).argmax())
    times = f"{duration(after[part])}, not {duration(before[part])}"
    steps = sum(len(other.steps) * count for other, count in others)
    if part == 2:
        return f"its local copies take {times}"
    if part == 0:
        if len(plan.tensors) > 1:
            return f"its tensors share calls and messages, whose latency is then {times}"
        if len(plan.steps) < steps and before[0] / steps <= _ALIKE * after[0] / len(plan.steps):
            return f"it takes {counted(len(plan.steps), 'step')}, not {steps:,}"
        return f"its hops and messages take {times}"
    for figure, words in (
        ("inter_node_bytes", "it sends {} between nodes, not {}"),
        ("total_bytes", "it sends {}, not {}"),
        ("busiest_rank_bytes", "its busiest rank moves {}, not {}"),
    ):
        if getattr(ours, figure) < _NOTABLY_LESS * getattr(theirs, figure):
            return words.format(size(getattr(ours, figure)), size(getattr(theirs, figure)))
    if len(plan.tensors) == 1 and len(plan.steps) > 1 and plan.steps[0].rounds > 1:
        return f"its steps overlap in {plan.steps[0].rounds:,} rounds, so the links take {times}"
    return f"it keeps more links busy at once, so they take {times}"
