"""Edges of the search: the single steps that lead from one layout to another."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..ir.errors import LimitError
from ..ir.geometry.columns import Ints, components, distinct, key, label, places, shared_keys, total
from ..ir.geometry.overlap import dim_overlap
from ..ir.kinds import Kind, fitting_kinds
from ..ir.layout.layout import Layout, shard_table
from ..ir.layout.mesh import same_grid
from ..ir.routing import routing_of
from .loads import Load
from .pricing import Pricer
from .problem import Problem
from .traffic import FAR, traffic

Groups = tuple[tuple[int, ...], ...]


class Edge(NamedTuple):
    source: Layout
    target: Layout
    load: Load
    seconds: float


Route = Sequence[Edge]


class Graph:
    """The best edge between any two layouts, priced when it is first asked for."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.priced: dict[tuple[Layout, Layout], Edge | None] = {}

    def edge(self, source: Layout, target: Layout) -> Edge | None:
        if (source, target) not in self.priced:
            try:
                edges = list(self._edges(source, target))
            except LimitError:
                if (source, target) == (self.problem.source, self.problem.target):
                    raise
                edges = []  # a waypoint too intricate to price is no reason to give up
            self.priced[source, target] = min(edges, key=self.weight, default=None)
        return self.priced[source, target]

    def route(self, stops: Sequence[Layout], too_heavy: float = math.inf) -> Route | None:
        """The edges from the source through `stops` to the target, less any that do nothing.

        None if one is missing, or weighs `too_heavy` alone.
        """
        route: list[Edge] = []
        for layout in (*stops, self.problem.target):
            edge = self.edge(route[-1].target if route else self.problem.source, layout)
            if edge is None or self.weight(edge) >= too_heavy:
                return None
            if (
                not edge.load.changes_nothing
                or shard_table(edge.source).op != shard_table(layout).op
            ):
                route.append(edge)
        if route and route[-1].target == self.problem.target:
            return route
        ends = [self.problem.source, *(edge.target for edge in route[:-1]), self.problem.target]
        edges = [self.edge(*pair) for pair in pairwise(ends)]
        return None if None in edges else [edge for edge in edges if edge]

    def weight(self, *edges: Edge) -> int:
        return sum(self.problem.weight(edge.seconds, edge.load.total_bytes) for edge in edges)

    def _edges(self, source: Layout, target: Layout) -> Iterator[Edge]:
        """One edge for each way of choosing among the source's replicas."""
        problem, held, wanted = self.problem, shard_table(source), shard_table(target)
        if held.op and wanted.op and held.op != wanted.op:
            return
        for groups in _groupings(source, target):
            dtypes = problem.dtypes(source, target)
            load = Load(routing_of(held, wanted, dtypes[0], groups, problem.nodes, 0), *dtypes)
            seconds = float(Pricer([load], problem.topology).parts().sum())
            yield Edge(source, target, load, seconds)
            if load.sent.max() <= load.received.max() and not load.traffic[FAR].any():
                return  # no choice of replicas spares the receivers


def _groupings(source: Layout, target: Layout) -> Iterator[Groups]:
    """Each whole replica of the source on its own, as mesh-axis collectives do; then all ranks."""
    held, wanted = shard_table(source), shard_table(target)
    everyone = distinct(held.rank, wanted.rank)
    if source.mesh and len(everyone) == len(held.rank) and (held.summand >= 0).all():
        replica = places(key(held.region_id, held.summand))
        # Towards a pending target, a replica serves only summands that it takes part in.
        if replica.any() and (not wanted.op or same_grid(source.mesh, target.mesh)):
            yield _grouped(held.rank, replica)
    yield (tuple(everyone.tolist()),)


def name_collective(load: Load) -> tuple[Kind, Groups]:
    """The smallest groups that carry a load's traffic, and the most specific kind that fits."""
    routing = load.routing
    if not load.total_bytes:
        return "local", ()
    held, wanted = routing.source, routing.target
    offers, needs = [routing.src_key], [routing.dst_key]
    for dim, cuts in enumerate(zip(held.partitions, wanted.partitions, strict=True)):
        held_island, wanted_island = dim_overlap(*cuts).components
        offers.append(held_island[held.sets[routing.src_row, dim]])
        needs.append(wanted_island[wanted.sets[routing.dst_row, dim]])
    rank = np.concatenate([routing.src_rank, routing.dst_rank])
    island = label(np.concatenate(shared_keys(offers, needs)))
    if not load.traffic[FAR].any():
        island = label(key(island, routing.node[rank]))

    is_need = np.arange(len(rank)) >= len(routing.src_rank)
    busy = total(island, is_need & (load.received > 0)[rank], len(island))[island] > 0
    root = components(rank[busy], routing.ranks + island[busy], routing.ranks + len(island))
    members = distinct(rank[busy])
    groups = tuple(group for group in _grouped(members, root[members]) if len(group) > 1)
    named = routing_of(held, wanted, load.held_dtype, groups, routing.nodes, routing.rotation)
    # Smaller groups take turns over replicas differently, and the price must stay true.
    if routing.sender_counts.max() > 1 and not np.array_equal(traffic(named), load.traffic):
        groups = tuple(tuple(group) for group in routing.members if len(group) > 1)
        named = routing_of(held, wanted, load.held_dtype, groups, routing.nodes, routing.rotation)
    return fitting_kinds(named)[0], groups


def _grouped(ranks: Ints, group_of: Ints) -> Groups:
    groups: dict[int, list[int]] = {}
    order = np.argsort(ranks)
    for rank, group in zip(ranks[order].tolist(), group_of[order].tolist(), strict=True):
        groups.setdefault(group, []).append(rank)
    return tuple(map(tuple, groups.values()))
