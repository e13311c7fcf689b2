"""Every pass leaves a valid plan, and every strategy proposes valid routes."""

from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given

import shardplan as sp
from shardplan.planner.assembly import assemble
from shardplan.planner.baselines import plan_in_one_round
from shardplan.planner.passes import PASSES, run_passes
from shardplan.planner.pipeline import candidates
from shardplan.planner.problem import checked_problems, problems_of
from shardplan.planner.routes import RouteSearch

from cases import plan_of, problem_of
from oracle import check_values
from strategies import models, options, problems, sides_of
from tiers import examples

H100 = sp.Topology.preset("h100")


@examples(60)
@given(models(), options())
def test_the_plan_verifies_after_each_pass(model, chosen):
    tensors = {n: tuple(side.layout() for side in sides_of(p)) for n, (p, _) in model.items()}
    dtypes = {name: (problem["dtype"], after) for name, (problem, after) in model.items()}
    checked = checked_problems(tensors, dtypes, chosen["topology"], chosen["objective"], None)
    for candidate in candidates(checked, named=True):
        candidate = replace(candidate, phase_bytes=600)  # so that small tensors are cut too
        sp.verify(assemble(candidate, named=True))
        for name in PASSES:
            candidate = run_passes(candidate, [name])
            sp.verify(assemble(candidate, named=True))


def test_a_pass_that_breaks_the_memory_limit_is_caught(monkeypatch):
    def in_one_round(candidate):
        whole = (bucket._replace(chunks=()) for bucket in run_passes(candidate).buckets)
        return candidate.with_buckets(whole)

    monkeypatch.setattr("shardplan.planner.pipeline.run_passes", in_one_round)
    with pytest.raises(sp.ShardplanError, match="above its limit of 8191"):
        plan_of(problem_of([256, 256], [4], "S(0)", "S(1)"), memory_limit=8191)


@examples(60)
@given(problems(), options())
def test_routes_that_lose_are_right_too(problem, chosen):
    (checked,) = problems_of(plan_of(problem, **chosen)).values()
    search = RouteSearch(checked)
    search.run()
    for edges in search.routes:
        plan = plan_in_one_round(search.graph, edges)
        check_values(*sides_of(problem), problem["dtype"], partial(sp.simulate, plan))


@pytest.mark.parametrize(
    ("problem", "chosen", "strategy"),
    [
        (problem_of([64, 64], [4], "S(0)", "S(1)"), {}, "direct"),
        (problem_of([64, 64], [4], "P", "R"), {"objective": "bytes"}, "reduce_to_owners"),
        (problem_of([64, 64], [4], "P(max)", "P"), {}, "change_of_operation"),
        (
            problem_of([2**14] * 2, [64], "P", "R"),
            {"topology": sp.Topology(ranks_per_node=8)},
            "hierarchical",
        ),
        (problem_of([2**14] * 2, [64], "P", "R"), {"topology": H100}, "plain_route"),
        (problem_of([2**14] * 2, [8, 8], "P,P", "S(1),R"), {"topology": H100}, "on_the_mesh"),
    ],
)
def test_a_plan_records_the_strategy_that_won(problem, chosen, strategy):
    saved = plan_of(problem, **chosen).to_json()
    assert sp.Plan.from_json(saved).tensors[0].strategy == strategy
