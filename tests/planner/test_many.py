"""Plans of many tensors, and casts, in the simulator."""

import json
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given

import shardplan as sp
from shardplan.planner.routes import RouteSearch

from cases import least_limit, problem_of
from oracle import floor_elements, numpy_dtype
from programs import messages, programs
from strategies import models, options, sides_of, squeezes
from tiers import examples

FOUR, OTHERS = sp.Mesh((4,)), sp.Mesh((4,), ranks=range(4, 8))


def pair(shape, src, dst, src_mesh=FOUR, dst_mesh=FOUR):
    return sp.Layout(shape, src_mesh, src), sp.Layout(shape, dst_mesh, dst)


@examples(60)
@given(models(), options(), squeezes())
def test_random_models_get_their_values_within_the_stated_scratch(model, chosen, squeeze):
    sides = {name: sides_of(problem) for name, (problem, _) in model.items()}
    tensors = {name: (src.layout(), dst.layout()) for name, (src, dst) in sides.items()}
    dtypes = {name: (problem["dtype"], after) for name, (problem, after) in model.items()}
    plan = sp.plan_many(tensors, dtypes, **chosen)
    if squeeze > 1:
        try:
            limit = plan.cost.scratch_bytes // squeeze
            plan = sp.plan_many(tensors, dtypes, memory_limit=limit, **chosen)
        except sp.ShardplanError as error:
            plan = sp.plan_many(tensors, dtypes, memory_limit=least_limit(error), **chosen)
        assert max(p.scratch_bytes for p in programs(plan, gapped=True)) <= plan.memory_limit
    sp.verify(plan)
    assert plan.cost.seconds >= plan.floor.seconds
    assert max(p.scratch_bytes for p in programs(plan, gapped=True)) <= plan.cost.scratch_bytes

    dealt = {n: sides[n][0].scatter_numbers(dtypes[n][0], seed) for seed, n in enumerate(model)}
    saved = sp.Plan.from_json(plan.to_json())
    results = sp.simulate(saved, {name: inputs for name, (inputs, _) in dealt.items()})
    for name, (src, dst) in sides.items():
        found, due = dst.gather(results[name], dtypes[name][1]), dealt[name][1]
        if src.op or dst.op or src.weights != {(): 1}:
            error = 0.1 if "bfloat16" in dtypes[name] else 1e-5
            np.testing.assert_allclose(found.astype(complex), due.astype(complex), error, 9 * error)
        else:
            assert found.tobytes() == due.astype(numpy_dtype(dtypes[name][1])).tobytes()


@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("bfloat16", "float32")])
@pytest.mark.parametrize("mesh", [FOUR, OTHERS])
def test_final_values_travel_narrow(dtypes, mesh):
    plan = sp.plan_many({"w": pair((64, 64), "S(0)", "S(1)", dst_mesh=mesh)}, {"w": dtypes})
    moved = sum(m.view.size for p in programs(plan) for m in messages(p) if m.sends)
    assert moved == 64 * (48 if mesh is FOUR else 64)
    assert plan.cost.total_bytes == plan.floor.total_bytes == 2 * moved
    assert {r.dtype.name for p in programs(plan) for r in p.allocations if r.stop > r.start} == {
        "bfloat16"
    }


@pytest.mark.parametrize("objective", ["time", "bytes"])
@pytest.mark.parametrize(("dst", "mesh"), [("S(0)", FOUR), ("R", FOUR), ("R", OTHERS)])
def test_a_sum_is_finished_before_it_narrows(dst, mesh, objective):
    plan = sp.plan(
        *pair((4096,), "P", dst, dst_mesh=mesh), ("float32", "bfloat16"), objective=objective
    )
    summands = [1001, -1000, 1001, -1000]  # in bfloat16, 1001 is 1000
    results = sp.simulate(plan, {r: np.full(4096, s, "float32") for r, s in enumerate(summands)})
    assert all(r.dtype.name == "bfloat16" and (r == 2).all() for r in results.values())
    problem = problem_of([8], [4], "P", dst, dst_ranks=list(mesh.ranks))
    finals = floor_elements(*sides_of(problem)) - 3 * 8
    assert plan.floor.total_bytes == 512 * (3 * 8 * 4 + finals * 2)
    assert objective == "time" or plan.cost.total_bytes == plan.floor.total_bytes


def test_one_problem_is_planned_once_and_its_small_pieces_share_messages():
    tensors = {f"w{n}": pair((32, 32), "S(0)", "S(1)") for n in range(300)}
    with patch.object(
        RouteSearch, "__init__", autospec=True, side_effect=RouteSearch.__init__
    ) as search:
        plan = sp.plan_many(tensors)
    assert search.call_count == 1
    assert [len(messages(program)) for program in programs(plan)] == [6] * 4


def test_replicas_take_turns_across_the_model():
    one = sp.Mesh((1,), ranks=[4])
    plan = sp.plan_many({str(n): pair((100 + n, 64), "R", "R", dst_mesh=one) for n in range(40)})
    sent = [sum(m.view.size for m in messages(p) if m.sends) for p in programs(plan)][:4]
    assert sum(sent) == 64 * sum(range(100, 140)) and max(sent) < 1.1 * min(sent)


def test_buckets_overlap_within_the_limit():
    tensors = {str(n): pair((512, 512), "S(0)", "S(1)") for n in range(20)}
    tensors["large"] = pair((4096, 4096), "S(1)", "R")
    for program in programs(sp.plan_many(tensors, memory_limit="4MiB")):
        assert program.scratch_bytes <= 2**22 and len(program.phases) > 20
        assert all(phase.deferred for phase in program.phases[:-1])


def test_no_batch_outgrows_nccl():
    wide, one = sp.Mesh((600,), ranks=range(1, 601)), sp.Mesh((1,))
    tensors = {str(n): pair((600, 2**16), "S(0)", "R", wide, one) for n in range(20)}
    with patch("shardplan.planner.pipeline.PHASE_BYTES", 2**40):
        receiver = next(programs(sp.plan_many(tensors, objective="bytes")))
    assert len(receiver.phases) == 1 and len(messages(receiver)) == 12_000
    assert max(len(batch.messages) for batch in receiver.phases[0].calls) <= 8000


def test_the_floor_of_time_adds_up_on_each_port():
    topology, ranks = (
        sp.Topology(intra=sp.Link(100, 0)),
        [sp.Mesh([1], ranks=[r]) for r in range(4)],
    )

    def seconds(*ways):
        tensors = {str(way): pair((100,), "R", "R", ranks[way[0]], ranks[way[1]]) for way in ways}
        return sp.plan_many(tensors, "int8", topology).floor.seconds

    assert [
        seconds((0, 1), (2, 3)),
        seconds((0, 1), (1, 0)),
        seconds((0, 1), (2, 1)),
    ] == pytest.approx([1, 1, 2], abs=1e-5)


def test_a_step_that_starts_too_early_fails_verification():
    tensors = {name: pair((4096, 4096), "P", "R") for name in "ab"}
    data = json.loads(
        sp.plan_many(tensors, ("float32", "float32"), sp.Topology(ranks_per_node=2)).to_json()
    )
    assert max(Counter(m["tensor"] for s in data["steps"] for m in s["moves"]).values()) > 1
    for step in data["steps"]:
        step["start"] = 0
    with pytest.raises(
        sp.ShardplanError, match=r"starts in phase 0, but .* is ready only in phase"
    ):
        sp.verify(sp.Plan.from_json(json.dumps(data)))


@pytest.mark.parametrize(
    ("tensors", "dtype", "message"),
    [
        ({}, "float32", "give at least one"),
        ({"w": pair((4,), "R", "R")[0]}, "float32", "Tensor 'w': .* is not a pair"),
        ({3: pair((4,), "R", "R")}, "float32", "not a string"),
        ({"w": (pair((4,), "R", "R")[0], pair((5,), "R", "R")[0])}, "float32", "'w': .* shape"),
        ({"w": pair((4,), "R", "R")}, {"v": "float32"}, "'w': It has no entry in dtype"),
        ({"w": pair((4,), "R", "R")}, ("complex64", "float32"), "imaginary"),
        ({"w": pair((4,), "R", "P")}, ("float32", "int32"), "the target is partial"),
    ],
)
def test_bad_arguments(tensors, dtype, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.plan_many(tensors, dtype)


def test_shards_are_named():
    plan = sp.plan_many({name: pair((4,), "S(0)", "R") for name in ("up", "down")})
    shards = {r: {"up": np.full(1, r, "f4"), "down": np.full(1, -r, "f4")} for r in range(4)}
    assert sp.simulate(plan, shards)[2]["down"].tolist() == [0, -1, -2, -3]
    for wrong, message in [
        (np.ones(1), r"pass \{name: shard\}"),
        ({"up": np.ones(1, "f4")}, "Rank 1's input 'down' is None"),
        (shards[1] | {"dwn": None}, "did you mean down"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.simulate(plan, shards | {1: wrong})


def test_a_phase_that_waits_for_the_last_does_not_count_its_scratch_too():
    tensors = {name: pair((4096, 4096), "P", "R", sp.Mesh((8,)), sp.Mesh((8,))) for name in "xy"}
    plan = sp.plan_many(tensors, objective="bytes")
    assert [step.kind for step in plan.steps] == ["all_reduce"]
    # For each tensor: seven eighths packed, as much received, and one eighth reduced.
    assert plan.cost.scratch_bytes == pytest.approx(2 * 2**26 * 15 / 8, abs=100)


@pytest.mark.parametrize("size", [4, 2**18])
@pytest.mark.parametrize("topology", [None, sp.Topology(ranks_per_node=2)])
@pytest.mark.parametrize(("dst", "mesh"), [("S(0)", FOUR), ("R", FOUR), ("R", OTHERS)])
def test_a_widened_sum_is_wide_on_every_route(size, topology, dst, mesh):
    plan = sp.plan(*pair((size,), "P", dst, dst_mesh=mesh), ("float16", "float32"), topology)
    results = sp.simulate(plan, {rank: np.full(size, 40_000, "float16") for rank in range(4)})
    assert all((result == 160_000).all() for result in results.values())


def test_a_baseline_costs_the_same_for_stacked_and_for_separate_experts():
    train, serve = sp.Mesh((16,)), sp.Mesh((2, 8), ranks=range(16, 32))

    def direct_exchange(shape, count):
        ends = sp.Layout(shape, train, "S(-2)"), sp.Layout(shape, serve, "R,S(-2)")
        tensors = {f"w{number}": ends for number in range(count)}
        plan = sp.plan_many(tensors, "bfloat16", sp.Topology.preset("h100"))
        return sp.study.compare(plan).routes["direct exchange"].cost

    stacked, separate = direct_exchange((128, 256, 512), 4), direct_exchange((256, 512), 4 * 128)
    assert stacked.total_bytes == separate.total_bytes == 2 * (4 * 128 * 256 * 512 * 2)
    assert separate.seconds == pytest.approx(stacked.seconds, rel=0.1)
