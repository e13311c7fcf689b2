"""Seeded problems with the costs of earlier plans. A plan may change, but not get much worse."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import shardplan as sp

from cases import plan_of
from strategies import TOPOLOGIES
from tiers import full

FILES = {"messages": "recorded.jsonl", "nccl": "recorded_nccl.jsonl"}


def options_of(record, prices):
    """A recorded topology is a preset's name, or an index into TOPOLOGIES."""
    named = record["topology"]
    topology = sp.Topology.preset(named) if isinstance(named, str) else TOPOLOGIES[named]
    if prices == "messages":
        topology = topology and replace(topology, nccl=None)  # as a job on gloo or MPI has it
    else:
        assert topology.nccl
    return {"topology": topology, **{key: record[key] for key in ("objective", "memory_limit")}}


@pytest.mark.parametrize("part", [0, full(1), full(2), full(3)])
@pytest.mark.parametrize("prices", FILES)
def test_no_plan_is_more_than_5_percent_slower_than_recorded(prices, part):
    lines = (Path(__file__).parents[1] / "cases" / FILES[prices]).read_text().splitlines()
    slower = {}
    for number, line in [*enumerate(lines, 1)][part::4]:
        record = json.loads(line)
        options = options_of(record, prices)
        plan = plan_of(record, **options)
        sp.verify(plan)
        if plan.cost.seconds > 1.05 * record["seconds"]:
            slower[number] = {"seconds": plan.cost.seconds, "recorded": record}
        # Prices that were too low would pass the comparison above.
        assert plan.cost.seconds >= plan.floor.seconds * (1 - 1e-9), record
        if record["objective"] == "bytes":
            assert plan.cost.total_bytes <= record["bytes"], record
        if record["memory_limit"]:
            assert plan.cost.scratch_bytes <= record["memory_limit"], record

        ends = plan.tensors[0].source.layout, plan.tensors[0].target.layout
        many = sp.plan_many({"tensor": ends}, record["dtype"], **options)
        unnamed = many.to_json().replace("tensor/", "").replace('"named":true', '"named":false')
        assert unnamed == plan.to_json(), record
    assert not slower, f"lines {[*slower]} of {FILES[prices]}"
