"""Results against plain indexing of a full array, in the simulator and on gloo."""

import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.ir.chunks import Chunking
from shardplan.ir.dtypes import DTYPES

from cases import CASES, plan_of, problem_of, scaled_down, squeezed_plan
from oracle import check_values, numpy_dtype
from strategies import options, problems, sides_of, squeezes
from tiers import examples
from workers import WORLD


def simulated(problem, plan=None):
    plan = plan or plan_of(problem)
    check_values(*sides_of(problem), problem["dtype"], partial(sp.simulate, plan))


def on_gloo(workers, problem, plan=None, strided=False):
    move = partial(workers.execute, plan or plan_of(problem), strided=strided)
    check_values(*sides_of(problem), problem["dtype"], move)


@pytest.mark.parametrize("objective", ["time", "bytes"])
@pytest.mark.parametrize("case", CASES)
def test_cases(workers, case, objective):
    sp.verify(plan_of(case, objective=objective))
    small = scaled_down(case)
    plan = plan_of(small, objective=objective)
    simulated(small, plan)
    if plan.participants[-1] < WORLD:
        on_gloo(workers, small, plan)


@examples(1000)
@given(problems(), options(), squeezes())
def test_random_pairs_in_the_simulator(problem, chosen, squeeze):
    simulated(problem, squeezed_plan(problem, squeeze, **chosen))


@examples(300)
@given(problem=problems(), chosen=options(), squeeze=squeezes(), strided=st.booleans())
def test_random_pairs_on_gloo(workers, problem, chosen, squeeze, strided):
    on_gloo(workers, problem, squeezed_plan(problem, min(squeeze, 3), **chosen), strided)


@examples(200)
@given(problems(), options(), st.integers(0, 7), st.data())
def test_any_slices_and_rotation_give_the_same_values(problem, chosen, rotation, data):
    def some_slices():
        dims = [dim for dim in range(len(problem["shape"])) if data.draw(st.booleans())]
        numbers = st.integers(1, 9), st.integers(1, 3)
        return tuple(
            Chunking(dim=d, period=data.draw(numbers[0]), parts=data.draw(numbers[1])) for d in dims
        )

    plan, slices, steps = plan_of(problem, **chosen), some_slices(), []
    for step in plan.steps:
        slices = some_slices() if data.draw(st.booleans()) else slices
        changes = {
            "rounds": math.prod(cut.parts for cut in slices),
            "moves": (step.moves[0].model_copy(update={"slices": slices}),),
            "replicas": step.replicas.model_copy(update={"rotation": rotation}),
        }
        steps.append(step.model_copy(update=changes))
    simulated(problem, plan.model_copy(update={"steps": tuple(steps)}))


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    "dtype", [name for name in DTYPES if name not in ("complex32", "float4_e2m1fn_x2")]
)
def test_every_dtype_moves_bit_for_bit(workers, dtype, strided):
    on_gloo(workers, problem_of([37, 29], [2, 2], "_S(0,3),S(1)", "S(1),R", dtype), None, strided)


@pytest.mark.parametrize("src", ["_S(0,2)", "Z(0)", "P", "C(1,3)"])
def test_large_pieces_that_travel_on_their_own(workers, src):
    on_gloo(workers, problem_of([1024, 1030], [3], src, "_S(0,3)"))


@pytest.mark.parametrize(
    "problem",
    [
        problem_of([16], [2, 2], "_S(0,4),S(0)", "C(0,1),S(0)"),
        problem_of([10], [4, 2], "_S(0,4),S(0)", "P(max),P(max)"),
        problem_of([0], [2, 2], "P(product),Z(0)", "P,S(0)", dst_mesh=[3, 2]),
        problem_of([], [2] * 7, ",".join(["P(max)"] * 7), "P,R,R,R,R,R,R"),
        problem_of([6], [3], "P(sum)", "R", "bool"),
        problem_of([6], [3], "P(avg)", "S(0)", "complex64"),
        problem_of([6], [3], "P(avg,weights=[0,4,0])", "P(avg,weights=[1,0,2])"),
    ],
)
def test_corners(problem):
    simulated(problem)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("src", ["P", "P(avg,weights=[3,1,0,7])", "P(max)"])
@pytest.mark.parametrize("size", [5, 300_000])
def test_replicas_of_a_reduction_agree_bit_for_bit(workers, dtype, src, size):
    rng = np.random.default_rng(0)
    inputs = {rank: rng.normal(size=size).astype(numpy_dtype(dtype)) for rank in range(4)}
    inputs[1][3] = np.nan
    results = workers.execute(plan_of(problem_of([size], [4], src, "R", dtype)), inputs)
    assert len({result.tobytes() for result in results.values()}) == 1
    assert np.flatnonzero(np.isnan(results[0])).tolist() == [3]


def test_narrow_floats_round_once(workers):
    inputs = {r: np.array([256 if r == 0 else 1], numpy_dtype("bfloat16")) for r in range(5)}
    results = workers.execute(plan_of(problem_of([1], [5], "P", "S(0)", "bfloat16")), inputs)
    assert results[0][0] == 260  # each 256 + 1 would round back to 256


@pytest.mark.parametrize(
    ("src", "dst", "dtype", "expected"),
    [
        ("R", "P", "float32", [[3, 6], [3, 6]]),
        ("R", "P", "int32", [[6, 12], [0, 0]]),
        ("R", "P(avg)", "float32", [[6, 12], [6, 12]]),
        ("S(0)", "P", "float32", [[6, 0], [0, 12]]),
        ("S(0)", "P(avg)", "float32", [[12, 0], [0, 24]]),
        ("S(0)", "P(max)", "float32", [[6, -np.inf], [-np.inf, 12]]),
        ("S(0)", "P(product)", "int32", [[6, 1], [1, 12]]),
    ],
)
def test_turning_pending_needs_no_traffic(src, dst, dtype, expected):
    plan, full = plan_of(problem_of([2], [2], src, dst, dtype)), np.array([6, 12], dtype)
    results = sp.simulate(plan, {r: full if src == "R" else full[r : r + 1] for r in range(2)})
    assert [results[rank].tolist() for rank in range(2)] == expected
    assert plan.cost.total_bytes == 0
