"""Seeded problems with the plans that the first release made. No plan may become worse."""

import json
from pathlib import Path

import pytest

import shardplan as sp

from cases import plan_of
from strategies import TOPOLOGIES

LINES = (Path(__file__).parent / "cases" / "recorded.jsonl").read_text().splitlines()
RECORDED = list(map(json.loads, LINES))


def options_of(record):
    """A recorded topology is a preset's name, or an index into TOPOLOGIES."""
    named = record["topology"]
    topology = sp.Topology.preset(named) if isinstance(named, str) else TOPOLOGIES[named]
    return {"topology": topology, **{key: record[key] for key in ("objective", "memory_limit")}}


@pytest.mark.parametrize("part", range(4))
def test_plans_are_as_recorded(part):
    for record in RECORDED[part::4]:
        plan = plan_of(record, **options_of(record))
        steps = [[step.kind, str(step.moves[0].output.layout), step.rounds] for step in plan.steps]
        assert steps == record["steps"], record
        assert plan.cost.total_bytes == record["bytes"], record
        assert plan.cost.scratch_bytes == record["scratch"], record
        assert plan.cost.seconds == pytest.approx(record["seconds"], rel=1e-8), record
