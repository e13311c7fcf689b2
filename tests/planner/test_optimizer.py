"""Which route the planner picks."""

import itertools
import subprocess
import sys
import weakref

import networkx as nx
import pytest
import torch

import shardplan as sp
from shardplan.planner.pipeline import CACHED_PLANS
from shardplan.planner.problem import checked_problem
from shardplan.planner.search.derived import owners_between
from shardplan.planner.search.graph import Graph

from cases import plan_of, problem_of
from tiers import full


def every_layout(shape, mesh):
    """R, P and S on every axis, in every nesting order."""
    words = ["R", "P", *(f"S({dim})" for dim in range(len(shape)))]
    for choice in itertools.product(words, repeat=len(mesh.shape)):
        orders = itertools.permutations(range(len(choice)))
        spellings = {
            ",".join(
                f"{word}[{[a for a in order if choice[a] == word].index(axis)}]"
                if "S" in word
                else word
                for axis, word in enumerate(choice)
            )
            for order in orders
        }
        yield from (sp.Layout(shape, mesh, text) for text in sorted(spellings))


@pytest.mark.parametrize(
    ("shape", "grid", "topology", "objective"),
    [
        ((8, 8), (4,), None, "time"),
        ((4096, 4096), (8,), None, "time"),
        full((8, 8), (2, 2), None, "time"),
        ((4096, 4096), (2, 2), None, "time"),
        full((4096, 4096), (2, 2), None, "bytes"),
        full((1001, 515), (3, 2), None, "time"),
        full((64, 64), (4, 4), None, "time"),
        full((4096, 4096), (2, 2), sp.Topology(ranks_per_node=2), "time"),
        full((4096, 4096), (2, 4), sp.Topology(ranks_per_node=4, nics_per_node=1), "time"),
    ],
)
def test_no_route_over_plain_layouts_beats_the_plan(shape, grid, topology, objective):
    """networkx searches the whole graph. The plan may do better, by chunks or other layouts."""
    layouts, costs = list(every_layout(shape, sp.Mesh(grid))), {}
    for src, dst in itertools.permutations(layouts, 2):
        if "P" in str(dst):
            continue
        edges = Graph(checked_problem(src, dst, "float32", topology, objective, None))
        graph = nx.DiGraph()
        for a, b in itertools.permutations([*layouts, owners_between(src, dst)], 2):
            if not turns_pending(a, b):
                if (a, b) not in costs:
                    edge = edges.edge(a, b)
                    costs[a, b] = (
                        edges.seconds(edge) if objective == "time" else edge.volume.total_bytes
                    )
                graph.add_edge(a, b, weight=costs[a, b])
        cost = sp.plan(src, dst, "float32", topology, objective).cost
        found = cost.seconds if objective == "time" else cost.total_bytes
        # On one node, no detour is tried that could save only copies.
        only_copies = topology is None and "P" not in str(src) and objective == "time"
        slack = 1.05 if only_copies else 1 + 1e-9
        assert found <= nx.dijkstra_path_length(graph, src, dst) * slack, (src, dst)


def turns_pending(before, after):
    pairs = itertools.zip_longest(str(before).split(","), str(after).split(","), fillvalue="")
    return any("P" in b and a != b for a, b in pairs)


@pytest.mark.parametrize(
    ("mesh", "src", "dst", "kinds"),
    [
        ([4], "S(0)", "S(0)", []),
        ([4], "B(0)", "S(-2)", []),
        ([2, 2], "_S(0,2),S(0)", "S(0)[1],S(0)[0]", []),
        ([4], "R", "S(0)", ["local"]),
        ([4], "S(0)", "R", ["all_gather"]),
        ([4], "S(0)", "S(1)", ["all_to_all"]),
        ([4], "_S(0,2)", "S(0)", ["all_to_all"]),
        ([4], "P", "S(0)", ["reduce_scatter"]),
        ([4], "P", "R", ["all_reduce"]),
        ([2, 2], "S(0),S(1)", "S(1),S(0)", ["permute"]),
        ([2, 2], "P,S(0)", "P,S(1)", ["all_to_all"]),
        ([4], "S(0)", "S(0,sizes=[0,4096,0,0])", ["gather"]),
        ([4], "S(0,sizes=[0,4096,0,0])", "S(1)", ["scatter"]),
        ([2], "S(0,sizes=[0,4096])", "R", ["broadcast"]),
        ([2], "P", "S(0,sizes=[0,4096])", ["reduce"]),
    ],
)
def test_steps_carry_the_most_specific_kind(mesh, src, dst, kinds):
    plan = plan_of(problem_of([4096, 4096], mesh, src, dst), objective="bytes")
    assert [step.kind for step in plan.steps] == kinds


def test_the_graph_joins_steps_through_buffers():
    plan = plan_of(problem_of([4096, 4096], [2, 2], "P,S(0)", "S(0),R"), objective="bytes")
    graph = plan.graph()
    nodes = [graph.nodes[name] for name in nx.topological_sort(graph)]
    assert [node["step"] for node in nodes[1::2]] == list(plan.steps)
    assert [str(node["buffer"].layout) for node in nodes[::2]] == [
        "P(sum),S(0)",
        "owners",
        "S(0),R",
    ]


def test_the_cache_is_bounded_and_keyed_on_every_option():
    problem = problem_of([64, 64], [4], "P", "R")
    variants = [
        plan_of(problem),
        plan_of({**problem, "dtype": "float64"}),
        plan_of(problem, objective="bytes"),
        plan_of(problem, topology=sp.Topology(ranks_per_node=2)),
        plan_of(problem, memory_limit=40_000),
    ]
    assert len({plan.to_json() for plan in variants}) == len(variants)
    assert plan_of(problem) is variants[0]
    limit = torch.tensor(2**24)
    assert plan_of(problem, memory_limit=limit).cost.scratch_bytes > 10_000
    assert plan_of(problem, memory_limit=limit.fill_(10_000)).cost.scratch_bytes <= 10_000
    assert plan_of({**problem, "dtype": ["float64", "float64"]}) is variants[1]
    first, mesh = weakref.ref(plan_of(problem_of([3], [2], "R", "R", "int8"))), sp.Mesh((1,))
    for size in range(CACHED_PLANS):
        assert first() is not None
        sp.plan(*[sp.Layout((size, 77), mesh, "R")] * 2)
    assert first() is None


def test_every_process_gets_the_same_plan():
    command = [sys.executable, "-m", "shardplan", "plan", "--json", "--shape", "512,512,8"]
    command += ["--mesh", "2,2,2", "--src", "P,P,S(1)", "--dst", "S(0),R,R"]
    plans = {subprocess.check_output(command, env={"PYTHONHASHSEED": str(n)}) for n in range(3)}
    assert len(plans) == 1


def test_a_trillion_elements_and_a_large_split_factor_are_never_listed():
    plan = plan_of(problem_of([10**12], [8], "_S(0,10000)", "S(0)", "int8"), objective="bytes")
    assert plan.cost.total_bytes == 10**12 * 7 // 8
