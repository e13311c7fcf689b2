"""Which route the planner picks."""

import itertools
import subprocess
import sys

import networkx as nx
import pytest
import torch

import shardplan as sp
from shardplan.ir.layout.owners import OwnerLayout
from shardplan.planner.edges import Graph
from shardplan.planner.planning import Optimizer, solve
from shardplan.planner.problem import pose
from shardplan.planner.search import shortest_paths
from shardplan.planner.waypoints import waypoints

from cases import plan_of, problem_of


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
        ((8, 8), (2, 2), None, "time"),
        ((4096, 4096), (2, 2), None, "time"),
        ((4096, 4096), (2, 2), None, "bytes"),
        ((1001, 515), (3, 2), None, "time"),
        ((64, 64), (4, 4), None, "time"),
        ((4096, 4096), (2, 2), sp.Topology(ranks_per_node=2), "time"),
        ((4096, 4096), (2, 4), sp.Topology(ranks_per_node=4, nics_per_node=1), "time"),
    ],
)
def test_the_shortest_path_costs_what_an_exhaustive_search_finds(shape, grid, topology, objective):
    layouts, costs = list(every_layout(shape, sp.Mesh(grid))), {}

    def measure(edge):
        return edge.seconds if objective == "time" else edge.load.total_bytes

    for src, dst in itertools.permutations(layouts, 2):
        if "P" in str(dst):
            continue
        problem = pose(src, dst, "float32", topology, objective, None)
        pricing, graph = Graph(problem), nx.DiGraph()
        stops = [*layouts, OwnerLayout(src, dst)]
        if topology is None and "P" not in str(src) and len(problem.ranks) <= 8:
            stops = [src, stops[-1], dst]  # by rule, these move no byte beyond the floor
        for a, b in itertools.permutations(stops, 2):
            if not turns_pending(a, b):
                if (a, b) not in costs:
                    costs[a, b] = measure(pricing.edge(a, b))
                graph.add_edge(a, b, weight=costs[a, b])
        optimizer = Optimizer(problem)
        optimizer.run()
        least = nx.dijkstra_path_length(graph, src, dst)
        found = min(sum(map(measure, route)) for route in optimizer.routes)
        if topology:  # routes between nodes may also pass through cyclic layouts, and do better
            assert found <= least * (1 + 1e-9), (src, dst)
            paths = [[pricing.edge(src, dst)], *shortest_paths(pricing, waypoints(problem))]
            found = min(sum(map(measure, route)) for route in paths)
        assert found == pytest.approx(least), (src, dst)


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
    assert solve.cache_info().maxsize == 1024
    limit = torch.tensor(2**24)
    assert plan_of(problem, memory_limit=limit).cost.scratch_bytes > 10_000
    assert plan_of(problem, memory_limit=limit.fill_(10_000)).cost.scratch_bytes <= 10_000
    assert plan_of({**problem, "dtype": ["float64", "float64"]}) is variants[1]


def test_every_process_gets_the_same_plan():
    command = [sys.executable, "-m", "shardplan", "plan", "--json", "--shape", "512,512,8"]
    command += ["--mesh", "2,2,2", "--src", "P,P,S(1)", "--dst", "S(0),R,R"]
    plans = {subprocess.check_output(command, env={"PYTHONHASHSEED": str(n)}) for n in range(3)}
    assert len(plans) == 1


def test_a_trillion_elements_and_a_large_split_factor_are_never_listed():
    plan = plan_of(problem_of([10**12], [8], "_S(0,10000)", "S(0)", "int8"), objective="bytes")
    assert plan.cost.total_bytes == 10**12 * 7 // 8
