"""The floor, and whether plans cost what they say."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import assume, given

import shardplan as sp
from shardplan.cli.trial import bytes_written

from cases import CASES, plan_of, problem_of, squeezed_plan
from oracle import floor_elements, numpy_dtype
from programs import messages, programs
from strategies import options, problems, sides_of, squeezes
from tiers import examples
from workers import each


@pytest.mark.parametrize("case", [case for case in CASES if "floor_bytes" in case.values[0]])
def test_cases_reach_their_known_floor(case):
    plan = plan_of(case, objective="bytes")
    assert plan.cost.total_bytes == plan.floor.total_bytes == (case["floor_bytes"] or 0)


@examples(400)
@given(problems(pending_target=False), options())
def test_fewest_bytes_is_the_floor_counted_element_by_element(problem, chosen):
    assume(math.prod(problem["shape"]) < 300)
    plan = plan_of(problem, **{**chosen, "objective": "bytes"})
    floor = floor_elements(*sides_of(problem)) * numpy_dtype(problem["dtype"]).itemsize
    assert plan.cost.total_bytes == plan.floor.total_bytes == floor
    assert plan_of(problem, **chosen).cost.seconds >= plan.floor.seconds


@examples(400)
@given(problems(pending_source=False, pending_target=False, least_bytes=2**24))
def test_default_plans_of_large_final_tensors_reach_the_floor(problem):
    plan = plan_of(problem)
    assert plan.cost.total_bytes == plan.floor.total_bytes


@examples(400)
@given(problems(), options(), squeezes())
def test_programs_keep_to_the_stated_bytes_and_scratch(problem, chosen, squeeze):
    plan = squeezed_plan(problem, squeeze, **chosen)
    topology, size = plan.topology, numpy_dtype(problem["dtype"]).itemsize
    node = topology.nodes or [rank // (topology.ranks_per_node or 8) for rank in range(8)]
    sent = {True: 0, False: 0}
    for program in programs(plan, gapped=True):
        assert program.scratch_bytes <= plan.cost.scratch_bytes
        for peer, view, sends in messages(program):
            sent[node[peer] == node[program.rank]] += view.size * size * sends
    assert sum(sent.values()) == plan.cost.total_bytes
    assert topology.nccl or sent[False] == plan.cost.inter_node_bytes  # rings take other ways
    sp.verify(plan)


def test_a_partial_axis_of_one_rank_is_no_partial_layout():
    floors = [plan_of(problem_of([64, 64], [1, 4], "R,S(0)", dst)).floor for dst in ("P,R", "R,R")]
    assert floors[0] == floors[1] and floors[0].total_bytes == 3 * 64 * 64 * 4


def test_the_floor_of_time_is_set_by_the_busiest_port():
    topology = sp.Topology(intra=sp.Link(bandwidth=100, latency=1))
    gather = plan_of(problem_of([400], [4], "S(0)", "R", "int8", dst_mesh=[1]), topology=topology)
    assert gather.floor.seconds == pytest.approx(3 + 1 + 1e-6)
    assert gather.cost.seconds == pytest.approx(3 + 1, abs=1e-4)


def bytes_on_the_wire(rank, saved):
    plan = sp.Plan.from_json(saved)
    local = each(torch.ones, plan.tensors[0].source.layout.local_shape(rank))
    dist.barrier()
    before = bytes_written()
    sp.execute(plan, local)
    return bytes_written() - before


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's counters")
@pytest.mark.parametrize(
    "case",
    [
        *(case for case in CASES if case.id.startswith("speed")),
        problem_of([2048, 2048], [4], "S(0)", "R,S(1)", dst_mesh=[2, 2], dst_ranks=[4, 5, 6, 7]),
        problem_of([2049, 2051], [4, 2], "C(0,3),Z(1)", "_S(1,5),R"),
    ],
)
def test_the_kernel_counts_the_stated_bytes(workers, case):
    plan = plan_of(case)
    measured = sum(workers.run(bytes_on_the_wire, plan.to_json()))
    assert measured == pytest.approx(plan.cost.total_bytes, rel=0.02)
