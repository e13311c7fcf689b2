"""Every pass leaves a valid plan, and every strategy proposes valid routes."""

from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given

import shardplan as sp
from shardplan.planner.baselines import plan_in_one_round
from shardplan.planner.candidate import assemble
from shardplan.planner.passes import PASSES, run_passes
from shardplan.planner.pipeline import candidates, solve
from shardplan.planner.problem import checked_problems, problems_of
from shardplan.planner.routes import RouteSearch
from shardplan.planner.search.strategies import STRATEGIES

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
        for apply in PASSES:
            candidate = run_passes(candidate, [apply])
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
        (problem_of([64, 64], [4], "P", "R"), {"objective": "bytes"}, "hierarchical"),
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


@pytest.mark.parametrize(
    "name",
    [
        "exhaustive",
        "one_axis_at_a_time",
        "reduce_to_owners",
        "scatter_then_gather",
        "through_a_replica",
    ],
)
def test_a_saved_plan_opens_though_its_strategy_is_gone(name):
    saved = plan_of(problem_of([64, 64], [4], "S(0)", "S(1)")).to_json()
    plan = sp.Plan.from_json(saved.replace('"direct"', f'"{name}"'))
    sp.verify(plan)
    assert plan.tensors[0].strategy == name


WINS = {
    "direct": (problem_of([1001, 515], [2, 2, 2], "R,B(0),S(1)", "B(0),S(1),S(1)"), H100),
    "change_of_operation": (problem_of([64, 64], [4], "P(max)", "P"), None),
    "hierarchical": (problem_of([512, 1024, 512], [2, 2, 2], "S(0),P,P", "R,S(1),S(2)"), None),
    "striped": (problem_of([2**14] * 2, [1], "R", "S(0)", dst_mesh=[64]), H100),
    "rail_aligned": (
        problem_of([512, 1024, 512], [4, 4], "P,S(1)", "S(1),R"),
        sp.Topology(ranks_per_node=8),
    ),
    "few_axes_at_a_time": (problem_of([32, 32, 32], [64], "S(2)", "S(0)"), None),
    "on_the_mesh": (problem_of([2**20], [2, 2, 2], "S(0),R,S(0)", "R,S(0),S(0)"), H100),
    "plain_route": (problem_of([1001, 515], [64, 2], "P,P", "R,S(0)"), H100),
}


@pytest.mark.parametrize("strategy", STRATEGIES, ids=lambda strategy: strategy.name)
def test_each_strategy_wins_a_problem_by_a_quarter(strategy, monkeypatch):
    problem, topology = WINS[strategy.name]
    plan = plan_of(problem, topology=topology)
    assert plan.tensors[0].strategy == strategy.name
    others = [other for other in STRATEGIES if other is not strategy]
    monkeypatch.setattr("shardplan.planner.routes.STRATEGIES", others)
    if strategy.name == "change_of_operation":  # without it there is no route at all
        search = RouteSearch(*problems_of(plan).values())
        proposals = (route for other in others for route in other.propose(search.context))
        assert not any(map(search.through, proposals))
    else:
        without = solve(problems_of(plan), named=False)  # which bypasses the cache of plans
        assert without.cost.seconds >= 1.25 * plan.cost.seconds
