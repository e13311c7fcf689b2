"""The shortest paths over layouts, on only the part of the graph that can still win."""

import heapq
import math
from collections.abc import Sequence
from functools import cache

from ..ir.errors import LimitError
from ..ir.layout.layout import Layout, placements_of, shard_table
from ..ir.layout.placements import Partial
from .edges import Edge, Graph, Route
from .floor import floor

# Weights are exact integers, so the weight of no route at all is one too.
NEVER = 1 << 512
_FEW = 3


def shortest_paths(graph: Graph, waypoints: Sequence[Layout], known: int = NEVER) -> list[Route]:
    """The few shortest routes through waypoints, given a route of weight `known` already."""
    return _Search(graph, waypoints, known).run()


class _Search:
    """Best first: an edge is priced only while a route through it could beat the best so far."""

    def __init__(self, graph: Graph, waypoints: Sequence[Layout], known: int) -> None:
        self.graph, self.problem, self.best = graph, graph.problem, known
        self.layouts = [self.problem.source, *waypoints]
        self.remaining = cache(lambda stop: self._bound(self.layouts[stop], self.problem.target))

    def run(self) -> list[Route]:
        graph, layouts = self.graph, self.layouts
        reached: dict[int, tuple[int, list[Edge]]] = {0: (0, [])}
        found: list[Route] = []
        # Entries are (bound, stop, start, whether the bound counts the edge between them).
        queue = [(self.remaining(stop), stop, 0, False) for stop in range(1, len(layouts))]
        heapq.heapify(queue)
        while queue and queue[0][0] < self.best:
            bound, stop, start, complete = heapq.heappop(queue)
            so_far, path = reached[start]
            shortest = reached.get(stop, (NEVER,))[0]
            if so_far >= shortest or not self._may_follow(layouts[start], layouts[stop]):
                continue
            if not complete:
                least = so_far + self._bound(layouts[start], layouts[stop])
                if least < shortest:
                    heapq.heappush(queue, (least + self.remaining(stop), stop, start, True))
                continue
            edge = graph.edge(layouts[start], layouts[stop])
            if edge is None or edge.load.changes_nothing:
                continue
            so_far += graph.weight(edge)
            if so_far >= shortest or so_far + self.remaining(stop) >= self.best:
                continue
            reached[stop] = so_far, [*path, edge]
            if final := graph.edge(layouts[stop], self.problem.target):
                found.append([*path, edge, final])
                self.best = min(self.best, so_far + graph.weight(final))
            for onward in range(1, len(layouts)):
                bound = so_far + max(self.remaining(stop), self.remaining(onward))
                heapq.heappush(queue, (bound, onward, stop, False))
        return sorted(found, key=lambda route: (graph.weight(*route), len(route)))[:_FEW]

    @staticmethod
    def _may_follow(before: Layout, after: Layout) -> bool:
        """A reduced axis never turns pending again on the way."""
        if not shard_table(after).op or not shard_table(before).op:
            return not shard_table(after).op
        pairs = zip(placements_of(before), placements_of(after), strict=False)
        return before.mesh != after.mesh or all(a == b for a, b in pairs if isinstance(b, Partial))

    def _bound(self, start: Layout, stop: Layout) -> int:
        """No route beats the floor plus one step, nor the sums that it must do."""
        problem, held, wanted = self.problem, shard_table(start), shard_table(stop)
        topology, ranks = problem.topology, len(problem.ranks)
        try:
            least = floor({(start, stop, *problem.dtypes(start, stop)): 1}, topology)
        except LimitError:
            return 0
        terms = (held.summands - wanted.summands) * math.prod(start.shape) * problem.dtype.size
        total_bytes = max(least.total_bytes, terms if not wanted.op else 0)
        if not total_bytes:
            return 0
        ports = ranks * (topology.intra.bandwidth + topology.inter.bandwidth * bool(problem.nodes))
        seconds = max(least.seconds, total_bytes / ports) + problem.step_seconds
        seconds += max(terms, 0) / ranks / topology.copy_bandwidth
        return problem.weight(seconds * (1 - 1e-9), total_bytes)
