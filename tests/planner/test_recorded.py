"""Seeded problems with the plans that the first release made. Change one only to better it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import shardplan as sp
from shardplan.planner.cost.plans import PricedPlan

from cases import plan_of
from strategies import TOPOLOGIES

LINES = (Path(__file__).parents[1] / "cases" / "recorded.jsonl").read_text().splitlines()
RECORDED = list(map(json.loads, LINES))


def options_of(record):
    """A recorded topology is a preset's name, or an index into TOPOLOGIES."""
    named = record["topology"]
    topology = sp.Topology.preset(named) if isinstance(named, str) else TOPOLOGIES[named]
    topology = topology and replace(topology, nccl=None)  # as a job on gloo or MPI has it
    return {"topology": topology, **{key: record[key] for key in ("objective", "memory_limit")}}


@pytest.mark.parametrize("part", range(4))
def test_plan_and_plan_many_are_as_recorded(part):
    for record in RECORDED[part::4]:
        plan = plan_of(record, **options_of(record))
        steps = [[step.kind, str(step.moves[0].output.layout), step.rounds] for step in plan.steps]
        assert steps == record["steps"], record
        assert plan.cost.total_bytes == record["bytes"], record
        # The record counts the scratch of messages alone, with nothing aligned.
        steps = tuple(step.model_copy(update={"staging": "minimal"}) for step in plan.steps)
        minimal = PricedPlan(plan.model_copy(update={"steps": steps})).estimate
        assert minimal.scratch_bytes <= record["scratch"], record
        assert plan.cost.seconds == pytest.approx(record["seconds"], rel=1e-8), record
        sp.verify(plan)

        ends = plan.tensors[0].source.layout, plan.tensors[0].target.layout
        many = sp.plan_many({"tensor": ends}, record["dtype"], **options_of(record))
        unnamed = many.to_json().replace("tensor/", "").replace('"named":true', '"named":false')
        assert unnamed == plan.to_json(), record
