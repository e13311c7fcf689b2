"""Compares a plan with other routes for the same move, and says why it wins or loses."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..ir.calls import calls_on_nccl
from ..ir.errors import LimitError
from ..ir.geometry.columns import Floats
from ..ir.layout.layout import Layout, shard_table
from ..ir.plan import Plan
from ..ir.steps import Cost
from ..planner import (
    BaselineCost,
    PricedPlan,
    Problem,
    by_problem,
    find_alternatives,
    plan_baselines,
    plan_natively,
    price_baseline,
    problems_of,
)
from . import require
from .units import BOTTLENECKS, counted, duration, ratio, size

if TYPE_CHECKING:
    import pandas as pd

# A byte count explains a gain only if it is below this fraction of the other route's.
_NOTABLY_LESS = 0.95
# Fewer steps explain a gain only if the other route's latency per step is within this factor.
_SIMILAR_LATENCY = 1.5

# A memory limit is named as the bottleneck if it makes the plan slower by this factor.
_NOTABLY_SLOWER = 1.25

OURS, BY_AXIS, PADDED = "shardplan", "one axis at a time", "NCCL's own calls"
_DIRECT = "direct exchange"
_MEANINGS = {
    _DIRECT: "every piece goes straight to the ranks that need it",
    BY_AXIS: "a collective for each mesh axis that changes",
    "through a replica": "gather the whole tensor, then slice or send",
    PADDED: "those collectives on padded shards; their max and min lose NaN",
}
_NO_BASELINE = "No baseline could be priced for this plan."
HEADER = ("route", "steps", "bytes", "off node", "scratch", "predicted", "/ floor")
Baselines = Callable[[Problem], Mapping[str, Plan | None]]


def _time_by_cause(parts: Floats) -> Floats:
    """Return predicted seconds in three parts: latency, links and local copies."""
    latency, messages, intra, inter, copies = parts
    return np.array([latency + messages, intra + inter, copies])


def _reason_for_gain(plan: Plan, other: BaselineCost) -> str:
    """Say where a plan saves most time over another route."""
    before, after = map(_time_by_cause, (other.parts, PricedPlan(plan).estimate.parts))
    ours, other_cost, steps = plan.cost, other.cost, other.steps
    part = int((before - after).argmax())
    times = f"{duration(after[part])}, not {duration(before[part])}"
    if part == 2:
        return f"its local copies take {times}"
    if part == 0:
        if len(plan.tensors) > 1:
            return f"its tensors share calls and messages, whose latency is then {times}"
        count = len(plan.steps)
        if count < steps and before[0] / steps <= _SIMILAR_LATENCY * after[0] / count:
            return f"it takes {counted(count, 'step')}, not {steps:,}"
        return f"its hops and messages take {times}"
    for figure, words in (
        ("inter_node_bytes", "it sends {} between nodes, not {}"),
        ("total_bytes", "it sends {}, not {}"),
        ("busiest_rank_bytes", "its busiest rank moves {}, not {}"),
    ):
        if getattr(ours, figure) < _NOTABLY_LESS * getattr(other_cost, figure):
            return words.format(size(getattr(ours, figure)), size(getattr(other_cost, figure)))
    if len(plan.tensors) == 1 and len(plan.steps) > 1 and plan.steps[0].rounds > 1:
        return f"its steps overlap in {plan.steps[0].rounds:,} rounds, so the links take {times}"
    return f"it keeps more links busy at once, so they take {times}"


class RouteCost(NamedTuple):
    steps: int
    cost: Cost


@dataclass(frozen=True, repr=False)
class Comparison:
    """The cost of a plan beside those of the baselines, which are the usual ways to do its move.

    `routes` maps each name to its steps and cost, starting with the plan itself. A baseline that
    cannot do the move maps to None.
    """

    plan: Plan
    routes: dict[str, RouteCost | None]
    _baselines: dict[str, BaselineCost] = field(default_factory=dict, compare=False)

    @cached_property
    def without_limit(self) -> Cost | None:
        """The cost of the best plan without the memory limit, if that is notably faster."""
        plan = self.plan
        to_beat = plan.cost.seconds / _NOTABLY_SLOWER
        if plan.memory_limit is None or plan.is_adjoint or to_beat <= plan.floor.seconds:
            return None
        found = find_alternatives(plan.model_copy(update={"memory_limit": None}))
        is_too_large = found and found[0].cost.scratch_bytes > plan.memory_limit
        return found[0].cost if is_too_large and found[0].cost.seconds < to_beat else None

    def to_frame(self) -> "pd.DataFrame":
        """Return a frame with a row for each route that can do the move. Times are predicted."""
        rows = {n: {"steps": r.steps, **r.cost.model_dump()} for n, r in self.routes.items() if r}
        return data_frame(list(rows.values()), index=list(rows)).rename_axis("route")


def data_frame(data: object, **options: object) -> "pd.DataFrame":
    """Build a pandas frame, or say how to install pandas."""
    frame: pd.DataFrame = require("pandas", "notebook", "A frame").DataFrame(data, **options)
    return frame


def compare(plan: Plan, more: Sequence[Baselines] = ()) -> Comparison:
    """Price the baselines for a plan's tensors, and any that the functions in `more` propose.

    A baseline moves many tensors in buckets, as code that syncs a model does.
    """
    found: dict[str, list[tuple[Plan | None, int]]] = {}
    # An adjoint sums what was copied, so a move between its two layouts is not comparable.
    names_by_problem = {} if plan.is_adjoint else by_problem(problems_of(plan))
    for problem, names in names_by_problem.items():
        for planner in (plan_baselines, _native_baseline, *more):
            try:
                others = planner(problem)
            except LimitError:
                continue
            for route, other in others.items():
                found.setdefault(route, []).append((other, len(names)))
    routes: dict[str, RouteCost | None] = {OURS: RouteCost(len(plan.steps), plan.cost)}
    made = {}
    for route, parts in found.items():
        plans, routes[route] = [(other, count) for other, count in parts if other], None
        if len(plans) == len(names_by_problem):
            made[route] = price_baseline(plans)
            routes[route] = RouteCost(made[route].steps, made[route].cost)
    plain, padded = routes.get(BY_AXIS), routes.get(PADDED)
    if not (plain and padded) or padded.cost.seconds >= plain.cost.seconds:
        routes.pop(PADDED, None)
    return Comparison(plan, routes, made)


def _native_baseline(problem: Problem) -> dict[str, Plan | None]:
    return {PADDED: plan_natively(problem)} if problem.topology.nccl else {}


def rows_of(comparison: Comparison) -> list[list[str]]:
    """Return the rows of the comparison table, whose columns are `HEADER`."""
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
    notes = [f"{name}: {text}." for name, text in _MEANINGS.items() if name in comparison.routes]
    if None in comparison.routes.values():
        notes.append("n/a: that route cannot join these layouts.")
    if len(plan.tensors) > 1:
        notes.append("The baselines move tensors in buckets, or one by one if that is faster.")
    if plan.memory_limit is not None:
        notes.append(f"The memory limit of {size(plan.memory_limit)} applies only to shardplan.")
    return notes


def has_floor(plan: Plan) -> bool:
    """Tell whether a plan has a lower bound on its cost, unlike an adjoint or a partial target."""
    targets = {tensor.target.layout for tensor in plan.tensors}
    return not plan.is_adjoint and not any(shard_table(layout).op for layout in targets)


def verdict(comparison: Comparison) -> list[str]:
    """Return sentences that compare the plan with the usual baseline, the floor and the others."""
    plan, cost = comparison.plan, comparison.plan.cost
    if not cost.total_bytes:
        return ["No rank needs anything from another.", "Verified. Nothing is sent."]
    sends = f"Verified. Sends {size(cost.total_bytes)}"
    if not has_floor(plan):
        sends += f"; {'an adjoint' if plan.is_adjoint else 'a partial target'} has no floor."
    elif above := cost.total_bytes - plan.floor.total_bytes:
        sends += f", which is {size(above)} above the floor."
    else:
        sends += ", the least possible."
    costs = {name: route.cost for name, route in comparison.routes.items() if route}
    usual = next((name for name in (PADDED, BY_AXIS, _DIRECT) if name in costs), None)
    first = _as_one_call(plan, costs.get(PADDED) or costs.get(BY_AXIS))
    if first is None:
        first = _against(comparison, usual, costs.pop(usual)) if usual else _NO_BASELINE
    del costs[OURS]
    return [first, sends, *(_speed_against(plan, *other) for other in costs.items())]


def _against(comparison: Comparison, name: str, other: Cost) -> str:
    """Compare the plan with the baseline that users would write themselves."""
    plan, nccl = comparison.plan, comparison.plan.topology.nccl
    baseline = _quoted(name) + " in buckets" * (len(plan.tensors) > 1)
    gain = other.seconds / (plan.cost.seconds or 1)
    if _is_tie(gain):
        return f"No gain here: this only equals {baseline}."
    if gain < 1 and name == PADDED and not _needs_more_memory(plan, other):
        return f"No gain here: {PADDED} are {1 / gain:,.2f}x as fast, but they {_flaw(plan)}."
    if gain < 1:
        why = _why_not_chosen(plan, other)
        return f"No gain in time: this has {gain:.2g}x the speed of {baseline}{why}."
    if nccl and name != _DIRECT and gain <= 1 + nccl.error:
        return f"No gain to count on: {baseline} is within the model's error of this."
    reason = _reason_for_gain(plan, comparison._baselines[name])
    return f"{gain:,.2f}x as fast as {baseline}, because {reason}."


def _flaw(plan: Plan) -> str:
    """Say why the planner may not use NCCL's own calls."""
    reductions = {move.reduce for step in plan.steps for move in step.moves}
    return "lose NaN" if reductions & {"max", "min"} else "pad uneven shards"


def _as_one_call(plan: Plan, by_axis: Cost | None) -> str | None:
    """Return a sentence if the plan is one NCCL collective that users could call themselves."""
    if not plan.topology.nccl or len(plan.tensors) > 1:
        return None
    calls = [pair for pair in zip(plan.steps, calls_on_nccl(plan), strict=True) if pair[0].groups]
    if len(calls) != 1:
        return None
    ((step, call),) = calls
    is_tie = by_axis is not None and _is_tie(by_axis.seconds / plan.cost.seconds)
    # An all_to_all over several axes needs packing, so users would not call it by hand.
    is_obvious = step.kind != "all_to_all" and len(plan.steps) == 1
    if call.collective == step.kind and step.rounds == 1 and (is_tie or is_obvious):
        return f"No gain here: this only equals NCCL's own {step.kind}."
    return None


def _needs_more_memory(plan: Plan, other: Cost) -> bool:
    return plan.memory_limit is not None and other.scratch_bytes > plan.memory_limit


def _quoted(name: str) -> str:
    return name if "'" in name else f"'{name}'"


def _is_tie(gain: float) -> bool:
    return abs(gain - 1) < 0.005


def _speed_against(plan: Plan, name: str, other: Cost) -> str:
    gain = other.seconds / (plan.cost.seconds or 1)
    if _is_tie(gain):
        return f"Predicted: as fast as {_quoted(name)}."
    if gain > 1:
        return f"Predicted: {gain:,.2f}x as fast as {_quoted(name)}."
    return f"Predicted: {gain:.2g}x the speed of {_quoted(name)}{_why_not_chosen(plan, other)}."


def _why_not_chosen(plan: Plan, other: Cost) -> str:
    """Return a clause that says why the planner did not choose a faster route, or ""."""
    nccl = plan.topology.nccl
    if _needs_more_memory(plan, other):
        return f", which would break the limit with {size(other.scratch_bytes)} of scratch"
    if nccl and plan.objective == "time" and other.seconds * (1 + nccl.error) >= plan.cost.seconds:
        return ", within the model's error"
    return ", which sends more" * (other.total_bytes > plan.cost.total_bytes)


class Rejected(NamedTuple):
    route: str
    cost: Cost
    reason: str
    through: tuple[Layout, ...]


def rejected_routes(plan: Plan) -> list[Rejected]:
    """List the routes that the planner priced and did not choose, the closest first."""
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
            rejected.setdefault(name, Rejected(name, cost, _reason_for_loss(plan, cost), through))
    return list(rejected.values())


def _reason_for_loss(plan: Plan, cost: Cost) -> str:
    ours = plan.cost
    if _needs_more_memory(plan, cost):
        return "cannot keep to the memory limit"
    more = cost.total_bytes - ours.total_bytes
    if more > 0 and (plan.objective == "bytes" or cost.seconds <= ours.seconds):
        return f"sends {counted(more, 'byte')} more"
    if abs(cost.seconds - ours.seconds) <= 0.005 * ours.seconds:
        return "no faster"
    slower = f"{ratio(cost.seconds, ours.seconds)} the time"
    return f"{slower}, bound by {BOTTLENECKS[cost.bottleneck]}" if cost.bottleneck else slower
