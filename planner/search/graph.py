"""The graph that is searched: layouts are its nodes, and single reshards its edges."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...ir.chunks import Chunks
from ...ir.errors import LimitError
from ...ir.geometry.columns import Ints, distinct, in_order, key, label, places
from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.routing import Groups, routing_of
from ..cost.memory import Operation
from ..cost.model import CostModel, Task
from ..cost.traffic import INTER
from ..cost.volume import Volume
from ..problem import Problem


class Edge(NamedTuple):
    source: Layout
    target: Layout
    volume: Volume
    seconds: float
    """Its predicted time alone, in one round."""


Edges = tuple[Edge, ...]


def operations_of(edges: Edges, chunks: Chunks) -> list[Operation]:
    """Describe a route for the cost model. The buffers between its edges are pipelined."""
    last = len(edges) - 1
    return [Operation(edge.volume, chunks, n > 0, n < last) for n, edge in enumerate(edges)]


def sending_edges(edges: Edges) -> int:
    return sum(edge.volume.total_bytes > 0 for edge in edges)


class Graph:
    """The best edge between any two layouts, priced when it is first asked for."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.model = CostModel(problem.topology, int(problem.ranks[-1]) + 1, problem.memory_limit)
        self.priced: dict[tuple[Layout, Layout], Edge | None] = {}

    def edge(self, source: Layout, target: Layout) -> Edge | None:
        """Return None where no single reshard joins the two."""
        if (source, target) not in self.priced:
            try:
                edges = list(self._edges(source, target))
            except LimitError:
                if (source, target) == (self.problem.source, self.problem.target):
                    raise
                edges = []  # a detour that is too intricate to price is no reason to give up
            self.priced[source, target] = min(edges, key=self.weight, default=None)
        return self.priced[source, target]

    def route(self, through: Sequence[Layout], too_heavy: float = math.inf) -> Edges | None:
        """Return the edges from the source by these layouts to the target, less any no-ops.

        Returns None if an edge is missing, or weighs `too_heavy` alone.
        """
        source, target = self.problem.source, self.problem.target
        route: list[Edge] = []
        for layout in (*through, target):
            edge = self.edge(route[-1].target if route else source, layout)
            if edge is None or self.weight(edge) >= too_heavy:
                return None
            if not edge.volume.is_identity or shard_table(edge.source).op != shard_table(layout).op:
                route.append(edge)
        if route and route[-1].target == target:
            return tuple(route)
        # The last edge was a no-op, so the one before it goes straight to the target.
        layouts = [source, *(edge.target for edge in route[:-1]), target]
        edges = [self.edge(*pair) for pair in pairwise(layouts)]
        return None if None in edges else tuple(edge for edge in edges if edge)

    def weight(self, *edges: Edge) -> int:
        return sum(self.problem.weight(edge.seconds, edge.volume.total_bytes) for edge in edges)

    def _edges(self, source: Layout, target: Layout) -> Iterator[Edge]:
        """Yield an edge for each way of choosing among the source's replicas."""
        problem, held, wanted = self.problem, shard_table(source), shard_table(target)
        if held.op and wanted.op and held.op != wanted.op:
            return
        dtypes = problem.dtypes(source, target)
        for groups in _groupings(source, target):
            volume = Volume(routing_of(held, wanted, dtypes[0], groups, problem.nodes, 0), *dtypes)
            yield Edge(source, target, volume, self.model.price([Task(Operation(volume))]).seconds)
            if volume.sent.max() <= volume.received.max() and not volume.traffic[INTER].any():
                return  # no choice of replicas spares the receivers


def _groupings(source: Layout, target: Layout) -> Iterator[Groups]:
    """Yield each whole replica of the source as a group, as mesh axes do, and then all ranks."""
    held, wanted = shard_table(source), shard_table(target)
    everyone = distinct(held.rank, wanted.rank)
    if source.mesh and len(everyone) == len(held.rank) and (held.summand >= 0).all():
        replica = places(held.value_id)
        # Towards a partial target, a replica serves only summands that it takes part in.
        if replica.any() and (not wanted.op or same_grid(source.mesh, target.mesh)):
            yield grouped(held.rank, replica)
    yield (tuple(everyone.tolist()),)


def grouped(ranks: Ints, group_of: Ints) -> Groups:
    """Collect ranks by group, each group ascending, in order of their lowest ranks."""
    group_of = label(group_of)
    listed = tuple(ranks[in_order(key(group_of, ranks))].tolist())
    edges = [0, *np.bincount(group_of).cumsum().tolist()]
    return tuple(sorted([listed[start:stop] for start, stop in pairwise(edges)]))
