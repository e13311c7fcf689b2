"""Which route the planner picks."""

import itertools
import math
import subprocess
import sys
import weakref
from collections import Counter
from typing import NamedTuple

import networkx as nx
import pytest
import torch

import shardplan as sp
from shardplan.planner.entry_points import CACHED_PLANS

from cases import plan_of, problem_of
from tiers import full


class Plain(NamedTuple):
    """A layout of R, P and S, with each rank's box worked out by splitting ranges."""

    words: tuple[str, ...]
    boxes: tuple[tuple[range, ...], ...]


def every_layout(shape, grid):
    """Map R, P and S on every axis, in every nesting order, to its spelling."""
    found = {}
    choices = itertools.product(
        ["R", "P", *(f"S({d})" for d in range(len(shape)))], repeat=len(grid)
    )
    for words, order in itertools.product(choices, itertools.permutations(range(len(grid)))):
        boxes, text = [], list(words)
        for position in itertools.product(*map(range, grid)):
            box = list(map(range, shape))
            for axis in (axis for axis in order if "S" in words[axis]):
                dim = int(words[axis][2])
                size = -(-len(box[dim]) // grid[axis])
                box[dim] = box[dim][position[axis] * size :][:size]
                depth = [a for a in order if words[a] == words[axis]].index(axis)
                text[axis] = f"{words[axis]}[{depth}]"
            boxes.append(tuple(box))
        found[Plain(words, tuple(boxes))] = ",".join(text)
    return found


def exchange_cost(before, after, grid, topology):
    """Price a float32 exchange piece by piece, by the manual's rules for messages.

    Each rank reads from the replica that it belongs to.
    """
    positions, per_node = [*itertools.product(*map(range, grid))], topology.ranks_per_node or 99
    fixed = [a for a, word in enumerate(before.words) if word == "R" or after.words[a] == "P"]
    size, pieces, kept = Counter(), Counter(), Counter()
    packs, unpacks = False, before.words.count("P") > after.words.count("P")
    for (i, held), (j, wanted) in itertools.product(
        enumerate(before.boxes), enumerate(after.boxes)
    ):
        piece = [
            len(range(max(a.start, b.start), min(a.stop, b.stop)))
            for a, b in zip(held, wanted, strict=True)
        ]
        if 0 in piece or any(positions[i][axis] != positions[j][axis] for axis in fixed):
            continue
        packs |= piece[1:] != [*map(len, held[1:])]
        unpacks |= piece[1:] != [*map(len, wanted[1:])]
        link = topology.intra if i // per_node == j // per_node else topology.inter
        if i == j:
            kept[i] = 4 * math.prod(piece)
        for port in () if i == j else ((i, "out"), (j, "in")):
            size[*port, link] += 4 * math.prod(piece)
            pieces[port] += link.overhead
    nics, moved = Counter(), Counter()
    for (rank, way, link), count in size.items():
        moved[rank, way] += count
        if link == topology.inter and topology.nics_per_node:
            nics[rank // per_node, way] += count / topology.nics_per_node / link.bandwidth
    copied = max(
        kept[rank]
        + packs * min(moved[rank, "out"], 4 * math.prod(map(len, box)))
        + unpacks * moved[rank, "in"]
        for rank, box in enumerate(before.boxes)
    )
    seconds = (
        max((link.latency for *_, link in size), default=topology.intra.overhead)
        + max(pieces.values(), default=0)
        + max([0, *(count / link.bandwidth for (*_, link), count in size.items()), *nics.values()])
        + copied / topology.copy_bandwidth
    )
    return {"time": seconds, "bytes": sum(size.values()) // 2}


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
        full((1001, 515), (3, 2), sp.Topology(ranks_per_node=4, nics_per_node=1), "time"),
        full((4096, 4096), (2, 2), sp.Topology(ranks_per_node=2), "time"),
        full((4096, 4096), (2, 4), sp.Topology(ranks_per_node=4, nics_per_node=1), "time"),
    ],
)
def test_no_route_over_plain_layouts_beats_the_plan(shape, grid, topology, objective):
    """networkx searches the whole graph. The plan may do better, by chunks or other layouts."""
    layouts, graph, ties = every_layout(shape, grid), nx.DiGraph(), 0
    for a, b in itertools.permutations(layouts, 2):
        if all(old == "P" for old, new in zip(a.words, b.words, strict=True) if new == "P"):
            graph.add_edge(a, b, **exchange_cost(a, b, grid, topology or sp.Topology()))
    pairs = [(a, b) for a, b in itertools.permutations(layouts, 2) if "P" not in b.words]
    for a, b in pairs:
        src, dst = (sp.Layout(shape, sp.Mesh(grid), layouts[end]) for end in (a, b))
        cost = sp.plan(src, dst, "float32", topology, objective).cost
        found = cost.seconds if objective == "time" else cost.total_bytes
        shortest = nx.dijkstra_path_length(graph, a, b, objective)
        # On one node, no detour is tried that could save only copies.
        only_copies = topology is None and "P" not in a.words and objective == "time"
        assert found <= shortest * (1.05 if only_copies else 1 + 1e-9), (src, dst)
        ties += found == pytest.approx(shortest, rel=1e-9)
    # Reference prices that were too high would pass the comparison above.
    assert ties > len(pairs) / 3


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
