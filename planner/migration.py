"""Brings saved plans up to date: predicts their times again, and upgrades format version 1."""

from typing import Any

from pydantic import ValidationError

from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.layout.intermediate import OwnerLayout, RelayLayout
from ..ir.layout.layout import Layout, shard_table
from ..ir.plan import Plan
from ..ir.records import Deferred, Records, changed
from ..ir.serialize import LayoutsOfAFile, layout_from_data
from ..ir.steps import Cost, Step, Tensor
from .cost.plans import PricedPlan, same_time, with_time
from .search.specs import SplitRule, owners_between, relays_of

# The figures by which version 1 split regions. They must never change.
_VERSION_1_RULE = SplitRule(max_imbalance=1.05, max_shares=64, max_rows=4096)
# A layout lies at most this deep: steps, a step, moves, a move, a buffer, the layout.
_DEPTH = 6


def with_current_times(plan: Plan) -> Plan:
    """Return a saved plan with the times and bottlenecks that today's cost model predicts.

    Its byte counts stay as saved, and a damaged plan is returned as it is, for `verify` to refuse.
    """
    records = plan.steps.records if isinstance(plan.steps, Deferred) else None
    # Writing out very many tensors takes seconds, so a sample of them is priced.
    sample, counts = records.sample() if records else (None, None)
    try:
        priced = PricedPlan(changed(plan, sample.written) if sample else plan, counts)
        pairs = zip(priced.plan.steps, priced.step_estimates(), strict=True)
        costs = [with_time(step.cost, estimate) for step, estimate in pairs]
        cost, floor = with_time(plan.cost, priced.estimate), priced.floor().seconds
    except ShardplanError:
        return plan
    fields: dict[str, Any] = {"cost": cost}
    if not same_time(plan.floor.seconds, floor):
        fields["floor"] = changed(plan.floor, {"seconds": floor})
    if records:
        uses = zip(records.steps, costs, strict=True)
        steps = [use._replace(record=_with_cost(use.record, cost)) for use, cost in uses]
        return changed(plan, fields | Records(records.tensors, steps).fields())
    return changed(plan, fields | {"steps": tuple(map(_with_cost, plan.steps, costs))})


def _with_cost(step: Step, cost: Cost) -> Step:
    return step if cost is step.cost else changed(step, {"cost": cost})


def from_version_1(data: dict[str, Any], layouts: LayoutsOfAFile) -> dict[str, Any]:
    """Convert the fields of a version 1 plan to version 2, with all costs computed again.

    A damaged plan is passed on with its faults, so that validation or `verify` can report them.
    """
    data = {**_with_splits(data, layouts, _DEPTH), "format_version": 2}
    try:
        plan = Plan.model_validate(data, context=layouts)
    except ValidationError:
        return data
    first = plan.tensors[0]
    named = len(plan.tensors) > 1 or first.source.name == f"{first.name}/source"
    plan = plan.model_copy(update={"named": named})
    steps = tuple(step.model_copy(update={"staging": "full"}) for step in plan.steps)
    try:
        priced = PricedPlan(plan.model_copy(update={"steps": steps}))
        # Version 1 counted only the scratch of messages, so its limit may leave no more room.
        upgraded = (priced if priced.estimate.fits else PricedPlan(plan)).with_costs()
        if plan.memory_limit is not None and any(map(_summed_narrow, plan.tensors)):
            limit = max(plan.memory_limit, upgraded.cost.scratch_bytes)
            upgraded = PricedPlan(upgraded.model_copy(update={"memory_limit": limit})).with_costs()
        return dict(upgraded)
    except ShardplanError:
        return dict(plan)


def _summed_narrow(tensor: Tensor) -> bool:
    """Tell whether version 1 left no room for the wide accumulator that a tensor's sum needs."""
    held, wanted = DTYPES[tensor.source.dtype], DTYPES[tensor.target.dtype]
    is_partial = shard_table(tensor.source.layout).op is not None
    return is_partial and held.accumulator(wanted) != held.accumulator(held)


def _with_splits(value: Any, layouts: LayoutsOfAFile, depth: int) -> Any:
    """Rebuild each owner or relay layout in parsed JSON, as version 1 did not save its splits."""
    if isinstance(value, list) and depth:
        return [_with_splits(entry, layouts, depth - 1) for entry in value]
    if not isinstance(value, dict):
        return value
    if value.get("kind") in ("owners", "relays"):
        # Placeholders let the present schema check the other fields.
        filled = {**value, "dims": 0} | ({"parts": 1} if value["kind"] == "relays" else {})
        try:
            return layouts.get(value, lambda: _rebuilt(layout_from_data(filled)))
        except ValidationError:
            return filled
    return {k: _with_splits(v, layouts, depth - 1) for k, v in value.items()} if depth else value


def _rebuilt(layout: Layout) -> Layout:
    """Split an owner or relay layout by the rule that version 1 used."""
    if isinstance(layout, OwnerLayout):
        return owners_between(layout.source, layout.target, _VERSION_1_RULE)
    assert isinstance(layout, RelayLayout)
    return relays_of(layout.base, layout.nodes, _VERSION_1_RULE)
