"""The routes that the optimizer priced, and why each one lost."""

from typing import NamedTuple

from ..ir.plan import Plan
from ..ir.steps import Cost
from ..planner.chunking import chunk
from ..planner.many import Search, by_geometry
from ..planner.planning import Optimizer
from ..planner.pricing import Pricer
from .comparison import problems_of
from .units import BOTTLENECKS, counted, ratio, size

_MOST_TO_LIST = 8


class Loser(NamedTuple):
    route: str
    cost: Cost
    reason: str


def losers(plan: Plan, has_many: bool) -> list[Loser]:
    """The nearest first. The search runs again, as a plan keeps no record of it."""
    problems, priced = problems_of(plan), []
    if has_many:
        for candidate in Search(by_geometry(problems)).candidates():
            name = "each tensor directly" if candidate.direct else "each tensor's own best route"
            priced.append((f"{name}, in buckets of {size(candidate.budget)}", candidate.cost))
    else:
        (problem,) = problems.values()
        optimizer = Optimizer(problem)
        chosen = optimizer.run().route
        for route in (route for route in optimizer.routes if route is not chosen):
            schedule = chunk(problem, route)
            cost = Pricer([edge.load for edge in route], plan.topology).cost(
                schedule.slices if schedule else ()
            )
            stops = " > ".join(str(edge.target) for edge in route[:-1])
            priced.append((f"by {stops}" if stops else "directly", cost))
    weight = next(iter(problems.values())).weight
    priced.sort(key=lambda entry: weight(entry[1].seconds, entry[1].total_bytes))
    lost = [Loser(name, cost, _reason(plan, cost)) for name, cost in priced if cost != plan.cost]
    return list({one.route: one for one in reversed(lost)}.values())[::-1][:_MOST_TO_LIST]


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
