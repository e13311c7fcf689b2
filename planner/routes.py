"""Finds one tensor's best route, by pricing what the strategies propose."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from .passes.chunk import OverLimit, fastest_chunks, least_scratch, price_route
from .problem import Problem
from .search.context import Context
from .search.graph import Edges
from .search.specs import Spec
from .search.strategies import STRATEGIES

# Pricing an edge takes time in proportion to its ranks. This keeps planning within a second.
_RANKS_TO_PRICE = 100_000


class Route(NamedTuple):
    edges: Edges
    strategy: str


class RouteSearch:
    """Runs the strategies in turn. Chunks make cost non-additive, so a route is judged chunked."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.context = problem, Context(problem)
        self.graph = self.context.graph
        self.routes: list[Route] = []
        """Every route that was priced."""
        self._best: Route | None = None
        self._best_weight: float = math.inf
        self._layout = cache(Spec.layout)

    def run(self) -> Route:
        for route in self._proposed():
            self._consider(route)
            if self._is_finished():
                break
        if self._best is None:
            least = min(least_scratch(route.edges, self.graph.model) for route in self.routes)
            raise OverLimit.of(self.problem.memory_limit, least)
        return self._best

    def _proposed(self) -> Iterator[Route]:
        for strategy in STRATEGIES:
            for proposal in strategy(self.context):
                built = (self._layout(one) if isinstance(one, Spec) else one for one in proposal)
                layouts = list(dict.fromkeys(layout for layout in built if layout))
                edges = self.graph.route(layouts, self._best_weight)
                if edges and all(edges != earlier.edges for earlier in self.routes):
                    yield Route(edges, strategy.__name__)

    def _consider(self, route: Route) -> None:
        problem, context, edges = self.problem, self.context, route.edges
        self.routes.append(route)
        context.shortest = min(context.shortest, self.graph.weight(*edges))
        total_bytes = sum(edge.volume.total_bytes for edge in edges)
        # A pipeline is no faster than its slowest edge.
        if problem.weight(max(edge.seconds for edge in edges), total_bytes) >= self._best_weight:
            return
        if (chunks := fastest_chunks(edges, self.graph.model)) is None:
            return
        seconds = price_route(edges, chunks, self.graph.model).seconds
        if (weight := problem.weight(seconds, total_bytes)) < self._best_weight:
            self._best, self._best_weight, context.best_seconds = route, weight, seconds

    def _is_finished(self) -> bool:
        """Tell whether no further route could win, or there is no time to price one."""
        problem, direct = self.problem, self.context.direct
        if direct and not direct.total_bytes:
            return True
        two_steps = problem.bound.seconds + 2 * problem.least_step_seconds
        if self._best_weight <= problem.weight(two_steps, problem.bound.total_bytes):
            return True
        return (
            len(self.routes) > 1 and len(self.graph.priced) * len(problem.ranks) > _RANKS_TO_PRICE
        )
