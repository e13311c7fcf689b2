"""Which route the planner picks."""

import itertools
import math
import subprocess
import sys
from functools import cache

import networkx as nx
import pytest

import shardplan as sp
from shardplan.ir.dtypes import DTYPES
from shardplan.ir.owners import OwnerLayout
from shardplan.planner.edges import edges_between
from shardplan.planner.planning import solve
from shardplan.planner.search import Problem, shortest_path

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


@pytest.mark.parametrize("objective", ["time", "bytes"])
@pytest.mark.parametrize(
    ("shape", "grid", "topology"),
    [
        ((8, 8), (4,), sp.Topology()),
        ((4096, 4096), (8,), sp.Topology()),
        ((8, 8), (2, 2), sp.Topology()),
        ((4096, 4096), (2, 2), sp.Topology()),
        ((1001, 515), (3, 2), sp.Topology()),
        ((4096, 4096), (2, 2), sp.Topology(ranks_per_node=2)),
        ((4096, 4096), (2, 4), sp.Topology(ranks_per_node=4, nics_per_node=1)),
        ((64, 64), (4, 4), sp.Topology()),
    ],
)
def test_the_shortest_path_costs_what_an_exhaustive_search_finds(shape, grid, topology, objective):
    dtype, layouts = DTYPES["float32"], list(every_layout(shape, sp.Mesh(grid)))

    @cache
    def cost(a, b):
        # A layout that is final does not turn pending on the way to one that is final.
        pairs = zip(str(a).split(","), str(b).split(","), strict=False)
        if "P" in str(b) and ("P" not in str(a) or any("P" in y and x != y for x, y in pairs)):
            return math.inf
        edges = edges_between(a, b, dtype, topology, first=True, last=True)
        return min(measure(edge) for edge in edges)

    def measure(edge):
        return edge.cost.seconds if objective == "time" else edge.cost.total_bytes

    for src, dst in itertools.permutations(layouts, 2):
        if "P" in str(dst):
            continue
        graph = nx.DiGraph()
        stops = [*layouts, OwnerLayout(src, dst)]
        graph.add_weighted_edges_from(
            (a, b, cost(a, b)) for a, b in itertools.permutations(stops, 2)
        )
        path = shortest_path(Problem(src, dst, dtype, topology, objective, None))
        least = nx.dijkstra_path_length(graph, src, dst)
        assert sum(map(measure, path)) == pytest.approx(least, rel=1e-6), (src, dst)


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
    plan = plan_of(problem_of([4096, 4096], mesh, src, dst))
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


def test_every_process_gets_the_same_plan():
    command = [sys.executable, "-m", "shardplan", "plan", "--json", "--shape", "512,512,8"]
    command += ["--mesh", "2,2,2", "--src", "P,P,S(1)", "--dst", "S(0),R,R"]
    plans = {subprocess.check_output(command, env={"PYTHONHASHSEED": str(n)}) for n in range(3)}
    assert len(plans) == 1


def test_a_trillion_elements_and_a_large_split_factor_are_never_listed():
    plan = plan_of(problem_of([10**12], [8], "_S(0,10000)", "S(0)", "int8"), objective="bytes")
    assert plan.cost.total_bytes == 10**12 * 7 // 8
