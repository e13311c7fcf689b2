"""The graph that is searched: layouts are its nodes, and single reshards its edges."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

from ...ir.errors import LimitError
from ...ir.geometry.columns import distinct, places
from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.routing import Groups, routing_of
from ..cost.model import CostModel
from ..cost.traffic import INTER
from ..cost.volume import Volume
from ..problem import Problem
from .edges import Edge, Edges
from .naming import grouped
from .stages import price_route, stages_of


class Graph:
    """Finds and caches the cheapest edge between any two layouts of a problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.model = CostModel(problem.topology, problem.ends[:2], problem.memory_limit)
        self._seconds: dict[Edge, float] = {}
        self.priced: dict[tuple[Layout, Layout], Edge | None] = {}

    def edge(self, source: Layout, target: Layout) -> Edge | None:
        """Return the cheapest edge, or None if no single reshard joins the two layouts."""
        if (source, target) not in self.priced:
            try:
                edges = list(self._edges(source, target))
            except LimitError:
                if (source, target) == (self.problem.source, self.problem.target):
                    raise
                edges = []  # a detour that is too intricate to price is no reason to give up
            if len(edges) > 1:
                edges.sort(key=self.weight)
            self.priced[source, target] = edges[0] if edges else None
        return self.priced[source, target]

    def route(self, through: Sequence[Layout], too_heavy: float = math.inf) -> Edges | None:
        """Return the edges from the source through these layouts to the target, without no-ops.

        Return None if an edge is missing, or if a single edge weighs `too_heavy` or more.
        """
        source, target = self.problem.source, self.problem.target
        if self.problem.dtype != self.problem.target_dtype:
            # The source's and the target's layout fix a dtype, so neither can be a stop on the way.
            through = [layout for layout in through if layout not in (source, target)]
        route: list[Edge] = []
        for layout in (*through, target):
            edge = self.edge(route[-1].target if route else source, layout)
            if edge is None or (too_heavy < math.inf and self.weight(edge) >= too_heavy):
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
        """Add up the edges' costs by the problem's objective, each in one round."""
        return sum(self.problem.weight(self.seconds(e), e.volume.total_bytes) for e in edges)

    def seconds(self, edge: Edge) -> float:
        """Return an edge's predicted time alone, in one round."""
        if edge not in self._seconds:
            self._seconds[edge] = price_route(
                stages_of((edge,), self.model), (), self.model
            ).seconds
        return self._seconds[edge]

    def _edges(self, source: Layout, target: Layout) -> Iterator[Edge]:
        """Yield an edge for each way of choosing among the source's replicas."""
        problem, held, wanted = self.problem, shard_table(source), shard_table(target)
        if held.op and wanted.op and held.op != wanted.op:
            return
        dtypes = problem.dtypes(source, target)
        for groups in _groupings(source, target):
            routing = routing_of(held, wanted, dtypes[0], groups, problem.nodes, 0)
            volume = Volume(routing, *dtypes, order=problem.order)
            yield Edge(source, target, volume)
            # On NCCL a replica's own group also has more channels than a larger one.
            is_local = problem.topology.nccl or not volume.traffic[INTER].any()
            if is_local and volume.sent.max() <= volume.received.max():
                return  # the receivers are the bottleneck, whichever replicas send


def _groupings(source: Layout, target: Layout) -> Iterator[Groups]:
    """Yield the ways to group ranks: a group for each replica of the source, then one for all."""
    held, wanted = shard_table(source), shard_table(target)
    everyone = distinct(held.rank, wanted.rank)
    has_replicas = source.mesh and len(distinct(held.value_id)) < len(held.rank)
    # Towards a partial target, a replica can supply only the summands of its own ranks.
    serves = has_replicas and (not wanted.op or same_grid(source.mesh, target.mesh))
    if serves and len(everyone) == len(held.rank) and (held.summand >= 0).all():
        yield grouped(held.rank, places(held.value_id))
    yield (tuple(everyone.tolist()),)
