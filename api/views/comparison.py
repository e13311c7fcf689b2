"""A plan beside other routes for the same move."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ..extras import require
from ..ir.assumed_groups import calls_on_nccl
from ..ir.errors import LimitError
from ..ir.layout.layout import shard_table
from ..ir.plan import Plan
from ..ir.steps import Cost
from ..planner import (
    Problem,
    by_problem,
    one_after_another,
    plan_baselines,
    plan_natively,
    problems_of,
)
from .gains import reason_for_gain
from .units import duration, ratio, size

if TYPE_CHECKING:
    import pandas as pd

OURS, PLAIN, PADDED = "shardplan", "one axis at a time", "NCCL's own calls"
_DIRECT = "direct exchange"
_ON_PADDING = f"{PADDED} pad uneven shards, and their max and min lose NaN."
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
    _plans: dict[str, list[tuple[Plan, int]]] = field(default_factory=dict, compare=False)
    """For each other route, its plans and how many tensors take each."""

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
        for planner in (plan_baselines, _padded, *more):
            try:
                others = planner(problem)
            except LimitError:
                continue
            for route, other in others.items():
                found.setdefault(route, []).append((other, len(names)))
    routes: dict[str, Priced | None] = {OURS: Priced(len(plan.steps), plan.cost)}
    made = {route: [(one, n) for one, n in parts if one] for route, parts in found.items()}
    for route, plans in made.items():
        steps = sum(len(other.steps) * count for other, count in plans)
        routes[route] = (
            Priced(steps, one_after_another(plans)) if len(plans) == len(alike) else None
        )
    plain, padded = routes.get(PLAIN), routes.get(PADDED)
    if not (plain and padded) or padded.cost.seconds >= plain.cost.seconds:
        routes.pop(PADDED, None)
    return Comparison(plan, routes, made)


def _padded(problem: Problem) -> dict[str, Plan | None]:
    return {PADDED: plan_natively(problem)} if problem.topology.nccl else {}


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
    if PADDED in comparison.routes:
        notes.append(_ON_PADDING)
    if len(plan.tensors) > 1:
        notes.append("The other routes move one tensor at a time.")
    if plan.memory_limit is not None:
        notes.append(f"The memory limit of {size(plan.memory_limit)} applies only to shardplan.")
    return notes


def has_floor(plan: Plan) -> bool:
    return not any(shard_table(tensor.target.layout).op for tensor in plan.tensors)


def verdict(comparison: Comparison) -> list[str]:
    """Say how the plan stands against the plain route, then the floor, then each other route."""
    plan, cost = comparison.plan, comparison.plan.cost
    if not cost.total_bytes:
        return ["No rank needs anything from another.", "Verified. Nothing is sent."]
    sends = f"Verified. Sends {size(cost.total_bytes)}"
    if not has_floor(plan):
        sends += "; a pending target has no floor."
    elif above := cost.total_bytes - plan.floor.total_bytes:
        sends += f", which is {size(above)} above the floor."
    else:
        sends += ", the least possible."
    others = ((name, route) for name, route in comparison.routes.items() if name != OURS)
    standings = [_standing(plan, name, route.cost) for name, route in others if route]
    first, *_ = _against_nccl(comparison) or [_against_the_plain_route(comparison)]
    return [first, sends, *standings]


def _against_the_plain_route(comparison: Comparison) -> str:
    """Compare with one collective for each mesh axis, or between meshes with a direct exchange."""
    plan, routes = comparison.plan, comparison.routes
    found = ((name, own) for name in (PADDED, PLAIN, _DIRECT) if (own := routes.get(name)))
    name, plain = next(found, (None, None))
    if name is None or plain is None:
        return "No plain route could be priced for these layouts."
    theirs = f"the plain route ({name}{', tensor by tensor' * (len(plan.tensors) > 1)})"
    gain = plain.cost.seconds / (plan.cost.seconds or 1)
    if _is_level(gain):
        return f"No gain here: this only equals {theirs}."
    if gain < 1:
        excuse = _excuse(plan, plain.cost)
        return f"No gain in time: this has {gain:.2f}x the speed of {theirs}{excuse}."
    reason = reason_for_gain(plan, comparison._plans[name], plain.cost)
    return f"{gain:,.2f}x as fast as {theirs}, because {reason}."


def _against_nccl(comparison: Comparison) -> list[str]:
    """Say so where the plan gains nothing that can be trusted over NCCL's own collectives."""
    plan, routes = comparison.plan, comparison.routes
    plain, nccl = routes.get(PADDED) or routes.get(PLAIN), plan.topology.nccl
    if not nccl:
        return []
    calls = [pair for pair in zip(plan.steps, calls_on_nccl(plan), strict=True) if pair[0].groups]
    is_native = all(call.collective == step.kind for step, call in calls)
    gain = plain.cost.seconds / plan.cost.seconds if plain else math.inf
    if is_native and len(calls) == 1 and calls[0][0].rounds == len(plan.tensors) == 1:
        kind = calls[0][0].kind
        # People write an all_to_all along one axis, but not the packing for one across several.
        if _is_level(gain) or (kind != "all_to_all" and len(plan.steps) == 1):
            return [f"No gain here: this only equals NCCL's own {kind}."]
    if is_native and _is_level(gain):
        return ["No gain here: this only equals NCCL's own collectives."]
    if gain < 1 and PADDED in routes:
        return [f"No gain here: {PADDED} are faster, but they pad shards or lose NaN."]
    if 1 <= gain <= 1 + nccl.error:
        return ["No gain to count on: the plain route is within the model's error of this."]
    return []


def _is_level(gain: float) -> bool:
    return abs(gain - 1) < 0.005


def _standing(plan: Plan, name: str, other: Cost) -> str:
    gain = other.seconds / (plan.cost.seconds or 1)
    if _is_level(gain):
        return f"Predicted: as fast as '{name}'."
    if gain > 1:
        return f"Predicted: {gain:,.2f}x as fast as '{name}'."
    return f"Predicted: {gain:.2f}x the speed of '{name}'{_excuse(plan, other)}."


def _excuse(plan: Plan, other: Cost) -> str:
    """Say why a faster route was not taken."""
    nccl = plan.topology.nccl
    if plan.memory_limit is not None and other.scratch_bytes > plan.memory_limit:
        return ", which needs more memory"
    if nccl and plan.objective == "time" and other.seconds * (1 + nccl.error) >= plan.cost.seconds:
        return ", within the model's error"
    return ", which sends more" * (other.total_bytes > plan.cost.total_bytes)
