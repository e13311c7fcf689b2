"""Damaged plans fail the verifier, and whatever passes it gives the right values."""

import itertools
import json
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import shardplan as sp

from cases import plan_of, problem_of
from oracle import check_values
from strategies import options, problems, sides_of

TWO_STEPS = problem_of([4096, 4096], [2, 2], "P,S(0)", "S(0),R")
REDUCTION = problem_of([4096, 4096], [4, 2], "P,S(1)", "S(0),S(1)")


def damaged(plan, damage):
    """The damage comes with totals that match it, so only the real checks can catch it."""
    data = json.loads(plan.to_json())
    damage(data["steps"])
    data["cost"]["total_bytes"] = sum(step["cost"]["total_bytes"] for step in data["steps"])
    data["floor"]["total_bytes"] = 0
    return sp.Plan.from_json(json.dumps(data))


def swap_members(steps):
    first, second = steps[0]["groups"][:2]
    first[0], second[0] = second[0], first[0]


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


@settings(max_examples=300)
@given(problems(), options(), st.data())
def test_a_plan_with_shuffled_groups_fails_or_is_still_right(problem, chosen, data):
    def regroup(steps):
        step = data.draw(st.sampled_from(steps))
        group_of = {rank: data.draw(st.integers(0, 1)) for rank in plan.participants}
        groups = [[rank for rank in group_of if group_of[rank] == n] for n in range(2)]
        step.update(kind="exchange", groups=[group for group in groups if len(group) > 1])

    plan = plan_of(problem, **chosen)
    assume(plan.cost.total_bytes)
    plan = damaged(plan, regroup)
    try:
        sp.verify(plan)
    except sp.ShardplanError:
        return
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
