"""Routes between nodes, memory limits and baselines."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given

import shardplan as sp
from shardplan.planner.baselines import plan_baselines
from shardplan.planner.problem import checked_problem
from shardplan.pytorch.dtensor.dtensor_plans import dtensor_plans

from cases import least_limit, plan_of, problem_of
from oracle import check_values, layout_of
from strategies import options, problems, sides_of
from tiers import examples

H100 = sp.Topology.preset("h100")
SHAPE, BYTES = [16384, 16384], 2**30
# So slow that a small tensor takes the routes of a large one.
SLOW = {"intra": sp.Link(1e5, 1e-6), "inter": sp.Link(1e3, 1e-5)}


def posed(problem, topology=H100):
    ends = (layout_of(problem["shape"], problem[side]) for side in ("src", "dst"))
    return checked_problem(*ends, problem["dtype"], topology, "time", None)


def right_values(problem, plan):
    check_values(*sides_of(problem), problem["dtype"], partial(sp.simulate, plan))


@pytest.mark.parametrize(
    ("problem", "crossings"),
    [
        (problem_of(SHAPE, [8], "S(0)", "R", dst_ranks=range(8, 16)), 1),
        (problem_of(SHAPE, [1], "R", "R", dst_mesh=[16]), 1),
        # A ring over 8 nodes has 8 links between them, and each carries all but one rank's share.
        (problem_of(SHAPE, [64], "S(1)", "R"), 8 * 63 / 64),
        (problem_of(SHAPE, [64], "P", "S(0)"), 8 * 63 / 64),
        (problem_of(SHAPE, [64], "P", "R"), 2 * 8 * 63 / 64),
        (problem_of(SHAPE, [8], "P", "R", dst_ranks=range(8, 16)), 1),
        (problem_of(SHAPE, [4, 8], "R,S(0)", "S(1),R"), 0),
    ],
)
def test_the_slow_link_is_crossed_no_more_than_it_must_be(problem, crossings):
    plan = plan_of(problem, topology=sp.Topology.preset("ethernet"))
    assert plan.cost.inter_node_bytes == pytest.approx(crossings * BYTES, rel=0.02)


@pytest.mark.parametrize("nodes", [[0, 0, 0, 0, 1, 1, 1, 1], [0, 1] * 4, [5, 2, 2, 5, 9, 2, 9, 9]])
@pytest.mark.parametrize(
    "dst", [{"mesh": [8], "placements": "R"}, {"boxes": {r: [[[0, 0], [48, 9]]] for r in range(8)}}]
)
def test_each_node_takes_an_element_in_once_however_ranks_lie(nodes, dst):
    problem = {**problem_of([48, 9], [8], "_S(0,3)", "R"), "dst": dst}
    plan = plan_of(problem, topology=sp.Topology(nodes=nodes, nics_per_node=1, **SLOW))
    assert plan.cost.inter_node_bytes == (len(set(nodes)) - 1) * 48 * 9 * 4
    right_values(problem, plan)


@pytest.mark.parametrize(
    "problem",
    [
        problem_of(SHAPE, [1], "R", "S(0)", dst_mesh=[64]),
        problem_of(SHAPE, [1], "R", "R", dst_mesh=[64]),
        problem_of(SHAPE, [64], "S(0)", "R", dst_mesh=[1]),
        problem_of(SHAPE, [64], "P", "R", dst_mesh=[1]),
    ],
)
def test_a_root_uses_all_the_nics_of_its_node(problem):
    assert plan_of(problem, topology=H100).cost.seconds < 0.45 * BYTES / H100.inter.bandwidth


@pytest.mark.parametrize(
    ("mesh", "src", "nodes", "crossings"),
    [
        ([7], "P", [0, 0, 0, 0, 1, 1, 1], 1),
        ([8], "P(max)", [5, 2, 2, 5, 9, 2, 9, 9], 2),
        ([6], "P(avg,weights=[1,2,0,4,5,6])", [0, 0, 0, 1, 1, 1], 1),
        ([5, 2], "P,S(1)", [0, 0, 0, 0, 0, 1, 1, 1, 1, 1], 1.5),
    ],
)
def test_nodes_reduce_their_own_summands_however_ranks_lie(mesh, src, nodes, crossings):
    problem = problem_of([840, 2], mesh, src, "B(0)", dst_mesh=[len(nodes)])
    plan = plan_of(problem, topology=sp.Topology(nodes=nodes, nics_per_node=1, **SLOW))
    assert plan.cost.inter_node_bytes <= crossings * 840 * 2 * 4
    right_values(problem, plan)


@pytest.mark.parametrize("dst", ["S(0),P,R", "R,P,S(1)", "R,P,R"])
def test_a_sum_that_stays_partial_is_not_reduced(dst):
    problem = problem_of([24, 24], [3, 2, 2], "S(1),P,S(0)", dst)
    plan = plan_of(problem, topology=sp.Topology(ranks_per_node=4, nics_per_node=1, **SLOW))
    shards = {rank: np.full((12, 8), rank // 2 % 2 + 1, "float32") for rank in range(12)}
    for rank, result in sp.simulate(plan, shards).items():
        assert (result == rank // 2 % 2 + 1).all()


def test_rounds_stay_few_where_they_seem_free():
    free = sp.Topology(ranks_per_node=2, intra=sp.Link(1e3, 0, 0), inter=sp.Link(1e3, 0, 0))
    assert 1 < plan_of(problem_of([4096, 64], [8], "P", "R"), topology=free).steps[0].rounds <= 64


def test_replicas_share_the_sending():
    plan = plan_of(problem_of(SHAPE, [8], "R", "S(0)", dst_ranks=range(8, 16)), topology=H100)
    assert plan.cost.busiest_rank_bytes == BYTES // 8


def test_stages_overlap():
    plan = plan_of(problem_of(SHAPE, [8], "S(0)", "R", dst_ranks=range(8, 16)), topology=H100)
    assert [step.rounds > 1 for step in plan.steps] == [True, True]
    assert plan.cost.seconds < 0.7 * sum(step.cost.seconds for step in plan.steps)


@pytest.mark.parametrize(("src", "dst"), [("S(0)", "S(1)"), ("P", "R"), ("S(0)", "R")])
def test_small_tensors_on_many_ranks_take_fewer_messages(src, dst):
    problem = problem_of([256, 256], [256], src, dst)
    plan = plan_of(problem)
    assert plan.cost.seconds < 0.5 * 255 * plan.topology.intra.overhead
    right_values(problem, plan)


@pytest.mark.parametrize(
    ("mesh", "src", "dst"),
    [
        ([32], "P", "R"),
        ([4, 8], "S(1),R", "S(0),S(1)"),
        ([2, 2, 8], "S(1),P,S(1)", "R,R,S(1)"),
        ([4, 2, 4], "S(0),P,S(0)", "S(0),S(0),S(0)"),
        ([4, 8], "_S(0,8),S(0)", "R,S(0)"),
        ([16, 8], "S(0),S(1)", "S(1),S(0)"),
    ],
)
def test_no_baseline_is_priced_lower_and_all_are_right(mesh, src, dst):
    large, small = (problem_of(shape, mesh, src, dst) for shape in ([512, 1024, 512], [33, 32, 2]))
    seconds = plan_of(large, topology=H100).cost.seconds
    others = plan_baselines(posed(large)) | dtensor_plans(posed(large))
    assert len(others) == 5
    assert all(seconds <= other.cost.seconds * (1 + 1e-9) for other in others.values())
    slow = sp.Topology(ranks_per_node=8, **SLOW)
    for plan in (plan_of(small, topology=slow), *dtensor_plans(posed(small, slow)).values()):
        right_values(small, plan)


@examples(150)
@given(problems(), options())
def test_baselines_give_the_right_values(problem, chosen):
    for plan in filter(None, plan_baselines(posed(problem, chosen["topology"])).values()):
        right_values(problem, plan)


def test_dtensor_takes_a_strided_shard_through_a_replica():
    plans = dtensor_plans(posed(problem_of([64, 64], [8], "_S(0,2)", "S(0)")))
    for plan in plans.values():
        assert [str(step.moves[0].output.layout) for step in plan.steps] == ["R", "S(0)"]
    assert not any(dtensor_plans(posed(problem_of([64], [8], "Z(0)", "S(0)"))).values())


@pytest.mark.parametrize(
    ("limit", "count"),
    [
        (2**20, 2**20),
        (1e6, 10**6),
        ("512KiB", 2**19),
        ("1.5 MB", 1_500_000),
        ("900000", 900_000),
        ("1M", 2**20),
    ],
)
def test_memory_limits_as_people_write_them(limit, count):
    plan = plan_of(problem_of([4096, 4096], [4], "S(0)", "S(1)"), memory_limit=limit)
    assert count / 2 < plan.cost.scratch_bytes <= plan.memory_limit == count


@pytest.mark.parametrize("limit", ["lots", "512 Mbit", "-1", -1, 1.5, True])
def test_bad_memory_limits(limit):
    with pytest.raises(sp.ShardplanError, match="memory limit"):
        plan_of(problem_of([8], [4], "S(0)", "R"), memory_limit=limit)


@pytest.mark.parametrize(("src", "dst"), [("S(0)", "S(1)"), ("P", "R"), ("C(0,1)", "Z(1)")])
def test_the_error_gives_the_least_limit_that_can_be_met(src, dst):
    problem = problem_of([1001, 4099], [4], src, dst)
    with pytest.raises(sp.ShardplanError) as refusal:
        plan_of(problem, memory_limit=1)
    least = least_limit(refusal.value)
    assert plan_of(problem, memory_limit=least).cost.scratch_bytes == least
    with pytest.raises(sp.ShardplanError):
        plan_of(problem, memory_limit=least - 1)


def test_a_staged_route_never_holds_its_middle_whole():
    plan = plan_of(
        problem_of([2048, 2048], [4], "P", "R"), memory_limit="512KiB", objective="bytes"
    )
    inputs = {rank: np.ones((2048, 2048), "float32") for rank in range(4)}
    tracemalloc.start()
    results = sp.simulate(plan, inputs)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert all((result == 4).all() for result in results.values())
    # Four ranks' scratch, and as much again for messages in flight and for the prepared programs.
    # The whole tensor between the two steps would take 16 MiB.
    assert peak - held < 3.5 * 4 * 2**19


@pytest.mark.parametrize("topology", [None, H100])
def test_sixteen_thousand_ranks_plan_without_listing_pairs(topology):
    plan = plan_of(problem_of(SHAPE, [16384], "S(0)", "S(1)"), topology=topology, objective="bytes")
    assert plan.cost.total_bytes == BYTES - BYTES // 16384
    assert len(plan.to_json()) < 200_000
