"""A plan beside other routes for the same move."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..extras import require
from ..ir.assumed_groups import calls_on_nccl
from ..ir.calls import StepCall
from ..ir.errors import LimitError
from ..ir.layout.layout import shard_table
from ..ir.plan import Plan
from ..ir.steps import Cost
from ..planner import Problem, by_problem, one_after_another, plan_baselines, problems_of
from .units import duration, ratio, size

if TYPE_CHECKING:
    import pandas as pd

OURS, PLAIN = "shardplan", "one axis at a time"
HEADER = ("route", "steps", "bytes", "off node", "scratch", "predicted", "/ floor")
Baselines = Callable[[Problem], Mapping[str, Plan | None]]


class Priced(NamedTuple):
    steps: int
    cost: Cost


@dataclass(frozen=True, repr=False)
class Comparison:
    """`routes` starts with the plan itself. One that cannot join the layouts is None."""

    plan: Plan
    routes: dict[str, Priced | None]

    def to_frame(self) -> "pd.DataFrame":
        """A row for each route that applies. Seconds are predicted."""
        rows = {n: {"steps": r.steps, **r.cost.model_dump()} for n, r in self.routes.items() if r}
        pandas = require("pandas", "notebook", "A frame")
        frame: pd.DataFrame = pandas.DataFrame.from_dict(rows, orient="index").rename_axis("route")
        return frame


def compare(plan: Plan, more: Sequence[Baselines] = ()) -> Comparison:
    """The other routes take many tensors one at a time, as hand-written loops do."""
    found: dict[str, list[tuple[Plan | None, int]]] = {}
    alike = by_problem(problems_of(plan))
    for problem, names in alike.items():
        for planner in (plan_baselines, *more):
            try:
                others = planner(problem)
            except LimitError:
                continue
            for route, other in others.items():
                found.setdefault(route, []).append((other, len(names)))
    routes: dict[str, Priced | None] = {OURS: Priced(len(plan.steps), plan.cost)}
    for route, parts in found.items():
        plans = [(other, count) for other, count in parts if other]
        steps = sum(len(other.steps) * count for other, count in plans)
        routes[route] = (
            Priced(steps, one_after_another(plans)) if len(plans) == len(alike) else None
        )
    return Comparison(plan, routes)


def rows_of(comparison: Comparison) -> list[list[str]]:
    floor, rows = comparison.plan.floor, []
    for name, route in comparison.routes.items():
        if route is None:
            rows.append([name, "n/a"])
            continue
        cost = route.cost
        sizes = map(size, (cost.total_bytes, cost.inter_node_bytes, cost.scratch_bytes))
        times = duration(cost.seconds), ratio(cost.seconds, floor.seconds)
        rows.append([name, f"{route.steps:,}", *sizes, *times])
    least = ["floor", "", size(floor.total_bytes), "", "", duration(floor.seconds)]
    return rows + [least] * has_floor(comparison.plan)


def notes_on(comparison: Comparison) -> list[str]:
    plan = comparison.plan
    notes = ["n/a: that route cannot join these layouts."] * (None in comparison.routes.values())
    if len(plan.tensors) > 1:
        notes.append("The other routes move one tensor at a time.")
    if plan.memory_limit is not None:
        notes.append(f"The memory limit of {size(plan.memory_limit)} applies only to shardplan.")
    return notes


def has_floor(plan: Plan) -> bool:
    return not any(shard_table(tensor.target.layout).op for tensor in plan.tensors)


def verdict(comparison: Comparison) -> list[str]:
    """How the plan stands against the floor, and against each other route."""
    plan, cost = comparison.plan, comparison.plan.cost
    if not cost.total_bytes:
        return ["Verified. Nothing is sent."]
    first = f"Verified. Sends {size(cost.total_bytes)}"
    if not has_floor(plan):
        first += "; a pending target has no floor."
    elif cost.total_bytes == plan.floor.total_bytes:
        first += ", the least possible."
    else:
        first += f", {ratio(cost.total_bytes, plan.floor.total_bytes)} the least possible."
    others = ((name, route) for name, route in comparison.routes.items() if name != OURS)
    standings = [_standing(plan, name, route.cost) for name, route in others if route]
    return [first, *_against_nccl(comparison), *standings]


def _against_nccl(comparison: Comparison) -> list[str]:
    """Say so where the plan gains nothing that can be trusted over NCCL's own collectives."""
    plan, plain = comparison.plan, comparison.routes.get(PLAIN)
    nccl = plan.topology.nccl
    if not (nccl and plain) or plain.cost.seconds > plan.cost.seconds * (1 + nccl.error):
        return []
    calls = [call for call in calls_on_nccl(plan) if call != StepCall(None)]
    if _is_level(plain.cost.seconds / plan.cost.seconds) and all(c.collective for c in calls):
        own = f"own {calls[0].collective}" if len(calls) == 1 else "own collectives"
        return [f"No gain here: this only equals NCCL's {own}."]
    if plain.cost.seconds < plan.cost.seconds:
        return []
    return ["No gain to count on: the plain route is within the model's error of this."]


def _is_level(gain: float) -> bool:
    return abs(gain - 1) < 0.005


def _standing(plan: Plan, name: str, other: Cost) -> str:
    gain = other.seconds / (plan.cost.seconds or 1)
    if _is_level(gain):
        return f"Predicted: as fast as '{name}'."
    if gain > 1:
        return f"Predicted: {gain:,.2f}x as fast as '{name}'."
    nccl, excuse = plan.topology.nccl, ""
    if plan.memory_limit is not None and other.scratch_bytes > plan.memory_limit:
        excuse = ", which needs more memory"
    elif nccl and plan.objective == "time" and gain * (1 + nccl.error) >= 1:
        excuse = ", within the model's error"
    elif other.total_bytes > plan.cost.total_bytes:
        excuse = ", which sends more"
    return f"Predicted: {gain:.2f}x the speed of '{name}'{excuse}."
