"""The shortest path over layouts, on only the part of the graph that can still win."""

import heapq
import itertools
import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..ir.dtypes import DType
from ..ir.errors import LimitError
from ..ir.layout import Layout, pending_ops, placements_of, tiling_of
from ..ir.owners import OwnerLayout
from ..ir.placements import Pending
from ..ir.plan import Objective
from ..ir.tables import total_alike
from ..ir.topology import Topology, node_of
from .edges import Edge, edges_between
from .floor import floor
from .traffic import all_traffic
from .waypoints import waypoints

# Pricing an edge takes time in proportion to its ranks, plus about this many ranks' worth.
_FIXED_EFFORT = 256
_TOTAL_EFFORT = 160_000
_MOST_KEPT_PIECES = 2**16
# Weights are exact integers, so the weight of no route at all is one too.
_NEVER = 1 << 512


@dataclass(frozen=True)
class Problem:
    source: Layout
    target: Layout
    dtype: DType
    topology: Topology
    objective: Objective
    memory_limit: int | None

    def weight(self, seconds: float, total_bytes: int) -> int:
        """An exact number that orders by the objective, and ties by the other measure."""
        femtoseconds = int(seconds * 1e15)
        if self.objective == "time":
            return (femtoseconds << 80) + total_bytes
        return (total_bytes << 160) + femtoseconds

    def edge_weight(self, edge: Edge) -> int:
        return self.weight(edge.cost.seconds, edge.cost.total_bytes)

    def edges(self, source: Layout, target: Layout, *, first: bool, last: bool) -> list[Edge]:
        """The edges that keep to the memory limit."""
        limit = math.inf if self.memory_limit is None else self.memory_limit
        found = edges_between(source, target, self.dtype, self.topology, first=first, last=last)
        return [edge for edge in found if edge.cost.scratch_bytes <= limit]


def shortest_path(problem: Problem) -> list[Edge] | None:
    """The cheapest route, or None if none keeps to the memory limit."""
    direct = problem.edges(problem.source, problem.target, first=True, last=True)
    return _Search(problem, min(direct, key=problem.edge_weight, default=None)).run()


class _Search:
    """Best first: an edge is priced only while a route through it could beat the best so far."""

    SOURCE, TARGET = 0, 1

    def __init__(self, problem: Problem, direct: Edge | None) -> None:
        self.problem = problem
        self.layouts = [problem.source, problem.target]
        self.priced = {(self.SOURCE, self.TARGET): direct}
        self.best = problem.edge_weight(direct) if direct else _NEVER
        self.direct = direct
        ranks = np.array(sorted({*problem.source.ranks, *problem.target.ranks}))
        self.ranks = len(ranks)
        self.effort_left = _TOTAL_EFFORT
        self.one_node = len(np.unique(node_of(problem.topology, ranks))) == 1
        links = [problem.topology.intra] + [problem.topology.inter] * (not self.one_node)
        self.step_seconds = min(link.latency + link.overhead for link in links)
        self.all_ports = self.ranks * sum(link.bandwidth for link in links)
        self.remaining = cache(self._remaining)

    def run(self) -> list[Edge] | None:
        one_more_step = self.problem.weight(self.step_seconds, 0)
        if self.best > self.remaining(self.SOURCE) + one_more_step:
            self._explore()
        edges = {ends: edge for ends, edge in self.priced.items() if edge}
        if self.best == _NEVER:
            return None
        if self.direct and self.best == self.problem.edge_weight(self.direct):
            return [self.direct]
        import networkx as nx  # a third of the command's start-up time

        graph: nx.DiGraph[int] = nx.DiGraph()
        for ends, edge in edges.items():
            # Of equal routes, one that placements can spell is easier to read.
            weight = 2 * self.problem.edge_weight(edge) + isinstance(edge.target, OwnerLayout)
            graph.add_edge(*ends, weight=weight)
        path = nx.dijkstra_path(graph, self.SOURCE, self.TARGET)
        return [edges[ends] for ends in itertools.pairwise(path)]

    def _explore(self) -> None:
        self.layouts += self._candidates()
        stops = range(2, len(self.layouts))
        reached: dict[int, int] = {self.SOURCE: 0}
        step = self.problem.weight(self.step_seconds, 0)
        # Entries are (bound, stop, start, whether the bound counts the rest of the way).
        queue = [(0, stop, self.SOURCE, False) for stop in stops]
        # The owner layout comes first and is always priced: it alone may reach the floor.
        while queue and (
            self.effort_left > 0 or self.best == _NEVER or queue[0][1:3] == (2, self.SOURCE)
        ):
            bound, stop, start, complete = heapq.heappop(queue)
            if bound > self.best:
                break
            if not complete and (start, stop) != (self.SOURCE, 2):
                bound = reached[start] + step + self.remaining(stop)
                if bound <= self.best:
                    bound += self._least(start, stop) - step
                    heapq.heappush(queue, (bound, stop, start, True))
                continue
            so_far = reached[start] + self._weight(start, stop)
            if so_far >= reached.get(stop, _NEVER) or so_far + self.remaining(stop) > self.best:
                continue
            reached[stop] = so_far
            self.best = min(self.best, so_far + self._weight(stop, self.TARGET))
            bound = so_far + step + self.remaining(stop)
            for onward in stops:
                if onward != stop and self._may_follow(stop, onward):
                    heapq.heappush(queue, (bound, onward, stop, False))

    def _candidates(self) -> list[Layout]:
        source, target = self.problem.source, self.problem.target
        owners: list[Layout] = [OwnerLayout(source, target)] if self._owners_can_help() else []
        return owners + (waypoints(source, target) if self._detours_can_help() else [])

    def _owners_can_help(self) -> bool:
        held, wanted = tiling_of(self.problem.source), tiling_of(self.problem.target)
        replicas = int(total_alike(wanted.tile[wanted.live], 1).max(initial=0))
        if wanted.op is not None or replicas < 2:
            return False
        if held.op is not None:
            return True
        if self.direct is None:
            return False
        flow = all_traffic(self.direct.routing)
        few_pieces = len(self.direct.routing.at_home[0]) * replicas <= _MOST_KEPT_PIECES
        return few_pieces and (not self.one_node or bool(flow.sent.max() > flow.received.max()))

    def _detours_can_help(self) -> bool:
        """On one node, final values take extra bytes only to save messages."""
        if tiling_of(self.problem.source).op or not self.one_node or self.direct is None:
            return True
        link, flow = self.problem.topology.intra, all_traffic(self.direct.routing)
        peers = min(self.ranks - 1, int(np.maximum(flow.sends, flow.receives).max()))
        in_two_stages = 2 * (math.sqrt(peers + 1) - 1)
        return (peers - in_two_stages) * link.overhead > link.latency + link.overhead

    def _may_follow(self, start: int, stop: int) -> bool:
        """A reduced axis never turns pending again on the way."""
        before, after = (placements_of(self.layouts[node]) for node in (start, stop))
        if (
            not pending_ops(self.layouts[stop])
            or self.layouts[stop].mesh != self.layouts[start].mesh
        ):
            return bool(tiling_of(self.layouts[start]).op) or not pending_ops(self.layouts[stop])
        return all(a == b for a, b in zip(before, after, strict=True) if isinstance(b, Pending))

    def _weight(self, start: int, stop: int) -> int:
        if (start, stop) not in self.priced:
            self.effort_left -= _FIXED_EFFORT + self.ranks
            ends = self.layouts[start], self.layouts[stop]
            try:
                edges = self.problem.edges(
                    *ends, first=start == self.SOURCE, last=stop == self.TARGET
                )
            except LimitError:  # a waypoint too intricate to price is no reason to give up
                edges = []
            # An exchange slices as it goes, so a local step on the way saves nothing.
            if stop != self.TARGET and tiling_of(ends[0]).op == tiling_of(ends[1]).op:
                edges = [edge for edge in edges if edge.cost.total_bytes]
            self.priced[start, stop] = min(edges, key=self.problem.edge_weight, default=None)
        edge = self.priced[start, stop]
        return self.problem.edge_weight(edge) if edge else _NEVER

    def _least(self, start: int, stop: int) -> int:
        """A bound on the weight of one step that communicates."""
        return max(self._bound(start, stop), self.problem.weight(self.step_seconds, 0))

    def _remaining(self, start: int) -> int:
        return self._bound(start, self.TARGET)

    def _bound(self, start: int, stop: int) -> int:
        """No route between two layouts beats the floor, on all ports at once, plus one step."""
        self.effort_left -= _FIXED_EFFORT + self.ranks
        problem = self.problem
        try:
            least = floor(self.layouts[start], self.layouts[stop], problem.dtype, problem.topology)
        except LimitError:
            return 0
        if not least.total_bytes:
            return 0
        seconds = max(least.seconds, least.total_bytes / self.all_ports) + self.step_seconds
        return problem.weight(seconds * (1 - 1e-9), least.total_bytes)
