"""Plans that are priced as NCCL runs them."""

import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor.lowering.selection import Capabilities
from shardplan.executor.runtime.executable import Executable
from shardplan.ir.calls import mesh_axes
from shardplan.planner.baselines import plan_baselines, plan_in_one_round
from shardplan.planner.cost.nccl import Span, channels_per_peer
from shardplan.planner.cost.plans import PricedPlan
from shardplan.planner.problem import problems_of
from shardplan.planner.routes import RouteSearch
from shardplan.pytorch.dtensor.dtensor_plans import dtensor_plans
from shardplan.views.comparison import verdict

from cases import plan_of, problem_of, squeezed_plan
from oracle import check_values
from strategies import models, problems, sides_of, squeezes
from tiers import examples

H100, ETHERNET = map(sp.Topology.preset, ("h100", "ethernet"))
SHAPE, BYTES = [16384, 16384], 2**30


@st.composite
def clusters(draw, on_nccl=True):
    """Topologies of up to 8 ranks, on which any term may be the one that counts."""
    rate, time = st.sampled_from([1e2, 1e4, 1e11]), st.sampled_from([0, 1e-6, 1e-2])
    times = (
        "launch",
        "message_launch",
        "post",
        "intra_hop",
        "inter_hop",
        "intra_ramp",
        "inter_ramp",
    )
    nccl = {name: draw(time) for name in times}
    nccl |= {f"{link}_channel_bandwidth": draw(rate) for link in ("intra", "inter")}
    nodes = st.integers(1, 8).map(lambda n: {"ranks_per_node": n})
    nodes |= st.lists(st.integers(0, 3), min_size=8, max_size=8).map(lambda n: {"nodes": n})
    return sp.Topology(
        **draw(nodes),
        nics_per_node=draw(st.sampled_from([None, 1, 2])),
        intra=sp.Link(draw(rate), draw(time), draw(time)),
        inter=sp.Link(draw(rate), draw(time), draw(time)),
        nccl=nccl if on_nccl else None,
    )


@st.composite
def plain_problems(draw, grids=((8,), (2, 4), (4, 2), (2, 2, 2), (3, 2)), unit=24):
    grid, dims = draw(st.sampled_from(grids)), draw(st.integers(1, 3))
    reduced = ["R", *(f"S({dim})" for dim in range(dims))]
    src, dst = (
        ",".join(draw(st.sampled_from(words)) for _ in grid) for words in ([*reduced, "P"], reduced)
    )
    return problem_of([unit] * dims, list(grid), src, dst)


def problem_in(plan):
    (problem,) = problems_of(plan).values()
    return problem


@examples(300)
@given(problems(pending_target=False) | plain_problems(), clusters() | clusters(on_nccl=False))
def test_no_route_beats_the_floor(problem, topology):
    plan = plan_of(problem, topology=topology)
    search = RouteSearch(problem_in(plan))
    search.run()
    others = [plan_in_one_round(search.graph, edges) for edges in list(search.routes)[:6]]
    for one in filter(None, [plan, *others, *plan_baselines(problem_in(plan)).values()]):
        assert one.cost.seconds >= plan.floor.seconds * (1 - 1e-9)


@examples(100)
@given(models(problems(pending_target=False) | plain_problems()), clusters())
def test_many_tensors_keep_above_the_floor_and_cost_what_they_say(model, topology):
    tensors = {n: tuple(side.layout() for side in sides_of(p)) for n, (p, _) in model.items()}
    dtypes = {name: (problem["dtype"], after) for name, (problem, after) in model.items()}
    plan = sp.plan_many(tensors, dtypes, topology)
    sp.verify(sp.Plan.from_json(plan.to_json()))
    assert plan.cost.seconds >= plan.floor.seconds * (1 - 1e-9)


def test_the_floor_counts_every_summand_and_a_step():
    links = {"intra": sp.Link(100, 1, 0), "inter": sp.Link(10, 5, 0)}
    problem = problem_of([400], [4], "P", "R", "int8")
    # A ring all-reduce passes 2 * 3/4 of the tensor through each rank, and none can do with less.
    assert plan_of(problem, topology=sp.Topology(**links)).floor.seconds == 600 / 100 + 1
    apart = sp.Topology(ranks_per_node=1, **links)
    assert plan_of(problem, topology=apart).floor.seconds == 600 / 10 + 5


@examples(300)
@given(problems() | plain_problems(), clusters())
def test_the_plain_route_is_never_faster(problem, topology):
    plan = plan_of(problem, topology=topology)
    sp.verify(plan)
    if plain := plan_baselines(problem_in(plan))["one axis at a time"]:
        assert plan.cost.seconds <= plain.cost.seconds * (1 + 1e-9)
        if PricedPlan(plan).estimate.margin > 1 and plan.cost.seconds < plain.cost.seconds:
            assert plan.cost.seconds * (1 + topology.nccl.error) <= plain.cost.seconds * (1 + 1e-9)


@examples(40)
@given(plain_problems(grids=((32,), (4, 8), (4, 4), (2, 2, 8), (2, 2, 2, 4)), unit=512))
def test_dtensor_is_never_faster_on_h100(problem):
    plan = plan_of(problem, topology=H100)
    for theirs in dtensor_plans(problem_in(plan)).values():
        assert plan.cost.seconds <= theirs.cost.seconds * (1 + 1e-9)


@examples(200)
@given(problems() | plain_problems(), clusters(), squeezes())
def test_steps_are_priced_as_the_calls_that_the_emitter_makes(problem, topology, squeeze):
    plan = squeezed_plan(problem, squeeze, topology=topology)
    groups, axes = [range(plan.participants[-1] + 1)], [range(1)]
    for axis in mesh_axes(plan):
        axes.append(range(len(groups), len(groups) + len(axis)))
        groups += axis
    capabilities, executable = Capabilities(groups, axes, range(len(groups))), Executable(plan)
    priced = PricedPlan(plan)
    for number, (step, own) in enumerate(zip(plan.steps, priced.step_estimates(), strict=True), 1):
        if step.groups:
            made = executable.lowering(step.groups[0][0], capabilities).calls[number]
            assert made.kind == priced.model.calls.carriers.call(own.tasks[0].operation).collective
    check_values(*sides_of(problem), problem["dtype"], partial(sp.simulate, plan))


@pytest.mark.parametrize(("ranks", "side"), [(8, 8192), (64, 8192), (64, 16384), (512, 16384)])
@pytest.mark.parametrize(
    ("src", "dst", "kind"),
    [
        ("S(0)", "R", "all_gather"),
        ("P", "S(0)", "reduce_scatter"),
        ("P", "R", "all_reduce"),
        ("S(0)", "S(1)", "all_to_all"),
    ],
)
def test_a_plain_collective_stays_one_and_claims_no_gain(ranks, side, src, dst, kind):
    plan = plan_of(problem_of([side, side], [ranks], src, dst), topology=H100)
    assert [(step.kind, step.rounds) for step in plan.steps] == [(kind, 1)]
    said = verdict(sp.study.compare(plan))
    assert f"No gain here: this only equals NCCL's own {kind}." in said
    assert "Predicted: as fast as 'one axis at a time'." in said


def test_one_call_on_the_world_claims_no_gain_either():
    plan = plan_of(problem_of(SHAPE, [64, 8], "P,P", "R,R"), topology=H100)
    assert "No gain here: this only equals NCCL's own all_reduce." in verdict(
        sp.study.compare(plan)
    )


@pytest.mark.parametrize(("shape", "src"), [([50257, 4096], "S(0)"), ([4096, 4096], "P(max)")])
def test_the_verdict_admits_that_padding_or_losing_nan_is_faster(shape, src):
    comparison = sp.study.compare(plan_of(problem_of(shape, [64], src, "R"), topology=H100))
    assert any(line.startswith("No gain here: NCCL's own calls") for line in verdict(comparison))


def test_uneven_shards_are_gathered_along_an_even_dim():
    uneven, even = (
        plan_of(problem_of([rows, 4096], [64], "S(0)", "R"), topology=H100)
        for rows in (50257, 50304)
    )
    assert [step.kind for step in uneven.steps] == ["all_to_all", "all_gather"]
    assert uneven.cost.seconds < 1.4 * even.cost.seconds


def test_a_baseline_that_passes_the_target_casts_only_once():
    ends = (sp.Layout((64, 64), sp.Mesh((2, 8)), text) for text in ("S(0),S(1)", "R,S(1)"))
    assert sp.study.compare(sp.plan(*ends, ("bfloat16", "float32"), H100)).routes[
        "through a replica"
    ]


def test_a_small_sum_on_many_nodes_takes_the_tree():
    """NCCL has a tree for all_reduce, but only a ring for reduce_scatter."""
    plan = plan_of(problem_of([512, 512], [256], "P", "S(0)"), topology=H100)
    assert [step.kind for step in plan.steps] == ["all_reduce", "local"]


def test_a_ring_enters_each_node_once():
    plan = plan_of(problem_of(SHAPE, [64], "S(0)", "R"), topology=H100)
    assert plan.cost.inter_node_bytes == 8 * (BYTES - BYTES // 64)
    # All the NICs of a node carry it, or its one NIC.
    assert 1 < plan.cost.seconds / (BYTES / 8 / H100.inter.bandwidth) < 1.5
    slow = plan_of(problem_of(SHAPE, [64], "S(0)", "R"), topology=ETHERNET)
    assert 0.98 < slow.cost.seconds / (BYTES / ETHERNET.inter.bandwidth) < 1.1


@pytest.mark.parametrize(("ranks", "channels"), [(8, 32), (16, 4), (64, 4), (128, 2), (512, 1)])
def test_a_peer_gets_fewer_channels_in_a_larger_communicator(ranks, channels):
    assert channels_per_peer(Span(ranks, ranks // 8, 8, 8), H100) == channels


def test_messages_on_a_large_world_are_slow_even_inside_a_node():
    def gather(world_size):
        """Ranks 0 to 7, as boxes, which bring no process group."""
        rows = {rank: [((rank * 2048, 0), (rank * 2048 + 2048, 16384))] for rank in range(8)}
        ends = (
            sp.Layout.from_boxes(SHAPE, b) for b in (rows, dict.fromkeys(rows, (((0, 0), SHAPE),)))
        )
        return sp.plan(
            *ends, topology=replace(H100, nccl=replace(H100.nccl, world_size=world_size))
        )

    assert 8 < gather(512).cost.seconds / gather(8).cost.seconds < 12


def test_connection_memory_is_that_of_sends_and_receives():
    def needed(src, dst, topology=H100):
        return plan_of(problem_of(SHAPE, [8], src, dst), topology=topology).cost.connection_bytes

    # NCCL's source gives about 2.6 GiB for 7 NVLink peers.
    assert needed("S(0)", "S(1)") == pytest.approx(2.6 * 2**30, rel=0.02)
    assert needed("S(0)", "R") == needed("P", "R") == needed("S(0)", "S(1)", None) == 0


def test_a_gather_and_a_slice_must_win_by_twice_the_error():
    problem = problem_of([128, 128], [4], "S(0)", "S(1)", "bfloat16")
    plan = plan_of(problem, topology=H100)
    assert [step.kind for step in plan.steps] == ["all_to_all"]
    assert plan.cost.total_bytes == plan.floor.total_bytes
    exact = plan_of(problem, topology=replace(H100, nccl=replace(H100.nccl, error=0.0)))
    assert [step.kind for step in exact.steps] == ["all_gather", "local"]
    assert 1.1 < plan.cost.seconds / exact.cost.seconds < 1.2


def test_an_exchange_must_win_by_more_than_the_error():
    def steps(error):
        topology = replace(H100, nccl=replace(H100.nccl, error=error))
        problem = problem_of([512, 1024, 512], [4, 8], "S(0),S(0)", "R,S(1)")
        plan = plan_of(problem, topology=topology)
        return [step.kind for step in plan.steps], plan.cost.seconds

    (irregular, faster), (plain, slower) = steps(0), steps(0.1)
    assert (irregular, plain) == (["exchange"], ["all_to_all", "all_gather"])
    assert faster < slower < 1.1 * faster


@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("side", [64, 4096])
@pytest.mark.parametrize(("src", "dst"), [("S(0)", "R"), ("P", "S(0)"), ("S(0)", "S(1)")])
def test_many_tensors_are_no_slower_than_a_loop(count, side, src, dst):
    ends = tuple(sp.Layout((side, side), sp.Mesh((8,)), text) for text in (src, dst))
    many = sp.plan_many(dict.fromkeys(map(str, range(count)), ends), topology=H100)
    assert many.cost.seconds <= count * sp.plan(*ends, topology=H100).cost.seconds * (1 + 1e-9)


@pytest.mark.parametrize(("rows", "src"), [(8185, "S(0)"), (8192, "P(max)")])
def test_dtensor_is_priced_with_its_padding_and_native_maximum(rows, src):
    theirs = dtensor_plans(
        problem_in(plan_of(problem_of([rows, 64], [8], src, "R"), topology=H100))
    )
    native = plan_of(problem_of([8192, 64], [8], src.replace("max", "sum"), "R"), topology=H100)
    assert [plan.cost.seconds for plan in theirs.values()] == [native.cost.seconds] * 2


def test_the_fewest_bytes_are_the_floor_on_every_preset():
    for name, src in itertools.product(
        ("a100", "ethernet", "gb200"), ("P,S(0)", "S(1),S(0)", "P,P")
    ):
        problem = problem_of([1024, 1024], [18, 8], src, "R,S(1)")
        plan = plan_of(problem, topology=sp.Topology.preset(name), objective="bytes")
        assert plan.cost.total_bytes == plan.floor.total_bytes > math.prod(problem["shape"])
