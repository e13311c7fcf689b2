"""Damaged plans fail the verifier, and whatever passes it gives the right values."""

import itertools
import json
from collections import Counter
from functools import partial, reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.ir.verify import verify_values
from shardplan.planner import adjoint_of

from cases import plan_of, problem_of
from oracle import check_values
from strategies import options, problems, sides_of
from tiers import examples

TWO_STEPS = problem_of([4096, 4096], [2, 2], "P,S(0)", "S(0),R")
REDUCTION = problem_of([4096, 4096], [4, 2], "P,S(1)", "S(0),S(1)")


def damaged(plan, damage):
    data = json.loads(plan.to_json())
    damage(data["steps"])
    return sp.Plan.from_json(json.dumps(data))


def swap_members(steps):
    first, second = steps[0]["groups"][:2]
    first[0], second[0] = second[0], first[0]


def make_even(steps):
    steps[0]["staging"] = "even"


@pytest.mark.parametrize(
    ("problem", "damage", "message"),
    [
        (TWO_STEPS, lambda steps: steps.pop(0), "nothing before it has written"),
        (TWO_STEPS, lambda steps: steps.pop(), "no step writes the target"),
        (TWO_STEPS, lambda steps: steps.reverse(), "nothing before it has written"),
        (TWO_STEPS, lambda steps: steps.append(steps[-1]), "a second time"),
        (REDUCTION, lambda steps: steps.clear(), "no step writes the target"),
        (REDUCTION, swap_members, "summands but can get"),
        (REDUCTION, lambda steps: steps[0]["groups"].pop(), "summands but can get"),
        (REDUCTION, lambda steps: steps[0]["groups"][0].append(0), "would count twice"),
        (REDUCTION, lambda steps: steps[0]["groups"][0].append(9), "rank 9 is in neither"),
        (REDUCTION, lambda steps: steps[0].update(kind="all_gather"), "that kind needs"),
        (REDUCTION, lambda steps: steps[0].update(rounds=2), "2 rounds cannot carry 1"),
        (REDUCTION, lambda steps: steps[0]["moves"][0].update(reduce="max"), "takes sum"),
        (REDUCTION, make_even, "needs an all_to_all of equal pieces"),
        (problem_of([8, 7], [4], "S(0)", "S(1)"), make_even, "needs an all_to_all of equal pieces"),
        (problem_of([8, 8], [2], "S(0)", "C(0,3)"), make_even, "an all_to_all of equal pieces"),
        # Summing copies of one value would count it twice.
        (TWO_STEPS, lambda steps: steps[1]["moves"][0].update(reduce="sum"), "no reduction"),
    ],
)
def test_damage_is_caught(problem, damage, message):
    plan = damaged(plan_of(problem, objective="bytes"), damage)
    with pytest.raises(sp.ShardplanError, match=message):
        sp.verify(plan)
    with pytest.raises(sp.ShardplanError, match=message):
        sp.simulate(plan, {})


def test_a_plan_with_shuffled_groups_fails_or_is_still_right():
    outcomes = Counter()
    shuffle_groups(outcomes)
    assert min(outcomes["refused"], outcomes["passed"]) > outcomes.total() / 10


@examples(300)
@given(problem=problems(), chosen=options(), data=st.data())
def shuffle_groups(outcomes, problem, chosen, data):
    def regroup(steps):
        step = data.draw(st.sampled_from(steps))
        group_of = {rank: data.draw(st.integers(0, 1)) for rank in plan.participants}
        groups = [[rank for rank in group_of if group_of[rank] == n] for n in range(2)]
        step.update(kind="exchange", groups=[group for group in groups if len(group) > 1])

    plan = plan_of(problem, **chosen)
    assume(plan.cost.total_bytes)
    plan = damaged(plan, regroup)
    try:
        verify_values(plan)
    except sp.ShardplanError:
        outcomes["refused"] += 1
        return
    outcomes["passed"] += 1
    check_values(*sides_of(problem), problem["dtype"], partial(sp.simulate, plan))


def with_casts(src, dtypes):
    """A plan to R that first takes its float32 source through other dtypes, step by step."""
    data = json.loads(plan_of(problem_of([4], [2], src, "R")).to_json())
    (step,), tensor = data["steps"], data["tensors"][0]
    buffers = [tensor["source"]]
    buffers += [{**buffers[0], "name": f"cast{n}", "dtype": d} for n, d in enumerate(dtypes)]
    tensor["target"]["dtype"] = dtypes[-1]
    step["moves"][0].update(input=buffers[-1], output=tensor["target"])
    free = {**step["cost"], "total_bytes": 0}
    data["steps"][:0] = [
        {
            "kind": "local",
            "groups": [],
            "cost": free,
            "moves": [{"tensor": "tensor", "input": a, "output": b}],
        }
        for a, b in itertools.pairwise(buffers)
    ]
    return sp.Plan.from_json(json.dumps(data))


def test_only_one_cast_of_final_values_passes():
    full = np.array([1.5, -2.25, 300, 0], "float32")
    results = sp.simulate(with_casts("S(0)", ["float16"]), {0: full[:2], 1: full[2:]})
    assert results[1].dtype == "float16" and (results[1] == full).all()
    with pytest.raises(sp.ShardplanError, match="casts float32 to bool"):
        sp.verify(with_casts("S(0)", ["bool", "float32"]))
    with pytest.raises(sp.ShardplanError, match="before they are reduced"):
        sp.verify(with_casts("P", ["float16"]))


@pytest.mark.parametrize("where", [("cost",), ("steps", 1, "cost"), ("floor",)])
def test_each_false_cost_is_refused_unless_loading_predicts_it_again(where):
    text = plan_of(TWO_STEPS, topology=sp.Topology(ranks_per_node=1)).to_json()
    for name, value in reduce(getitem, where, json.loads(text)).items():
        for false in ("latency", None) if name == "bottleneck" else {0, 2 * value + 1} - {value}:
            data = json.loads(text)
            reduce(getitem, where, data)[name] = false
            with pytest.raises(sp.ShardplanError, match=f"it states .*{name}"):
                sp.verify(sp.Plan.from_json(json.dumps(data), reprice=False))
            opened = sp.Plan.from_json(json.dumps(data))
            if name in ("seconds", "bottleneck"):
                assert opened == sp.Plan.from_json(text)
            else:
                with pytest.raises(sp.ShardplanError, match=f"it states .*{name}"):
                    sp.verify(opened)


def test_a_limit_that_the_steps_break_is_refused():
    plan = plan_of(problem_of([64, 64], [2], "P", "S(1)")).model_copy(update={"memory_limit": 1})
    with pytest.raises(sp.ShardplanError, match="above its limit of 1"):
        sp.verify(plan)
    with pytest.raises(sp.ShardplanError, match="above the plan's memory limit"):
        sp.simulate(plan, dict.fromkeys(range(2), np.ones((64, 64), "float32")))


def test_an_adjoint_is_verified_like_any_plan():
    adjoint = adjoint_of(
        plan_of(problem_of([64, 64], [2, 2], "P,S(0)", "S(1),R"), objective="bytes")
    )
    assert [step.kind for step in adjoint.steps] == ["reduce_scatter", "all_gather"]
    sp.verify(sp.Plan.from_json(adjoint.to_json()))
    with pytest.raises(sp.ShardplanError, match="can get"):
        sp.verify(damaged(adjoint, lambda steps: steps[0]["groups"].pop()))
    with pytest.raises(sp.ShardplanError, match="only a sum has an adjoint"):
        adjoint_of(plan_of(problem_of([8], [2], "P(max)", "R")))
