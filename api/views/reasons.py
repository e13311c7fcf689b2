"""The routes that the planner prices for a plan's problem, and why each one loses."""

from typing import NamedTuple

from ..ir.plan import Plan
from ..ir.steps import Cost
from ..planner import find_alternatives
from .units import BOTTLENECKS, counted, ratio, size


class Rejected(NamedTuple):
    route: str
    cost: Cost
    reason: str


def rejected_routes(plan: Plan) -> list[Rejected]:
    """List the routes that lose to a plan, the nearest first."""
    rejected: dict[str, Rejected] = {}
    for cost, through, phase_bytes, all_direct in find_alternatives(plan):
        if phase_bytes == 0:
            name = "one tensor after another, one axis at a time"
        elif phase_bytes is not None:
            name = "each tensor directly" if all_direct else "each tensor's own best route"
            name += f", in buckets of {size(phase_bytes)}"
        else:
            name = f"by {' > '.join(map(str, through))}" if through else "directly"
        if cost != plan.cost:
            rejected.setdefault(name, Rejected(name, cost, _reason(plan, cost)))
    return list(rejected.values())


def _reason(plan: Plan, cost: Cost) -> str:
    ours = plan.cost
    if plan.memory_limit is not None and cost.scratch_bytes > plan.memory_limit:
        return "cannot keep to the memory limit"
    more = cost.total_bytes - ours.total_bytes
    if more > 0 and (plan.objective == "bytes" or cost.seconds <= ours.seconds):
        return f"sends {counted(more, 'byte')} more"
    if abs(cost.seconds - ours.seconds) <= 0.005 * ours.seconds:
        return "no faster"
    slower = f"{ratio(cost.seconds, ours.seconds)} the time"
    return f"{slower}, bound by {BOTTLENECKS[cost.bottleneck]}" if cost.bottleneck else slower
