"""Finds one tensor's best route, by pricing what the strategies propose."""

import math
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

from ..ir.layout.layout import Layout
from .passes.chunk import OverLimit, chunked, least_scratch
from .problem import Problem
from .search.context import Context, Proposal
from .search.edges import Edges, sending_edges
from .search.mesh_routes import on_the_mesh, plain_route
from .search.specs import Spec
from .search.stages import price_route, stages_of
from .search.strategies import STRATEGIES, Strategy, direct

# Pricing an edge takes time in proportion to its ranks. This keeps planning within a second.
_RANKS_TO_PRICE = 100_000
# These come before the direct exchange, which the reasons to stop early assume.
_FIRST = (on_the_mesh.__name__, plain_route.__name__)


class Route(NamedTuple):
    edges: Edges
    strategy: str


class Choice(NamedTuple):
    """Which proposal of which strategy won a search."""

    strategy: Strategy
    number: int


class RouteSearch:
    """Runs the strategies in turn. Chunks make cost non-additive, so a route is judged chunked."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.context = problem, Context(problem)
        self.graph = self.context.graph
        self.routes: dict[Edges, str] = {}
        """Every route that was priced, with the strategy that first proposed it."""
        self.choice: Choice | None = None
        self._proposing: Choice | None = None
        self._best: Route | None = None
        self._best_weight: float = math.inf

    def run(self) -> Route:
        for route in self._proposed():
            self._consider(route)
            if self._is_finished(route):
                break
        if self._best is None:
            model = self.graph.model
            least = min(least_scratch(stages_of(edges, model), model) for edges in self.routes)
            raise OverLimit.of(self.problem.memory_limit, least)
        return self._best

    def follow(self, choice: Choice) -> Route | None:
        """Return what a strategy proposes here in the place that won for another problem."""
        for proposal in islice(choice.strategy(self.context), choice.number, None):
            edges = self.through(proposal)
            return Route(edges, choice.strategy.__name__) if edges else None
        return None

    @cached_property
    def _layout(self) -> Callable[[Spec], Layout | None]:
        return cache(Spec.layout)

    def through(self, proposal: Proposal, too_heavy: float = math.inf) -> Edges | None:
        """Return the edges of a proposed route, or None if one is missing or too heavy."""
        built = (self._layout(one) if isinstance(one, Spec) else one for one in proposal)
        return self.graph.route(list(dict.fromkeys(filter(None, built))), too_heavy)

    def _proposed(self) -> Iterator[Route]:
        for strategy in (direct,) if self.problem.goes_direct else STRATEGIES:
            for number, proposal in enumerate(strategy(self.context)):
                self._proposing = Choice(strategy, number)
                edges = self.through(proposal, self._too_heavy)
                if edges and (strategy is plain_route or edges not in self.routes):
                    yield Route(edges, strategy.__name__)
            if self.context.is_settled:
                return

    @property
    def _too_heavy(self) -> float:
        """The weight of an edge that rules its route out. A pipeline is no faster than any edge."""
        # NCCL's all_reduce may be faster than either of its halves alone.
        may_fuse = self.problem.topology.nccl and self.context.held.op
        return math.inf if may_fuse else self._best_weight

    def _consider(self, route: Route) -> None:
        problem, context, edges, model = self.problem, self.context, route.edges, self.graph.model
        self.routes.setdefault(*route)
        context.shortest = min(context.shortest, self.graph.weight(*edges))
        total_bytes = sum(edge.volume.total_bytes for edge in edges)
        if problem.weight(max(map(self.graph.seconds, edges)), total_bytes) >= self._too_heavy:
            return
        if (found := chunked(stages_of(edges, model), model)) is None:
            return
        estimate = price_route(*found, model)
        # The plain route needs no margin, even where it is not all collectives, and wins a tie.
        is_plain = route.strategy == plain_route.__name__
        weight = problem.weight(estimate.seconds * (is_plain or estimate.margin), total_bytes)
        if weight < self._best_weight or (is_plain and weight == self._best_weight):
            self._best, self._best_weight, context.best = route, weight, estimate
            self.choice = self._proposing

    def _is_finished(self, last: Route) -> bool:
        """Tell whether no further route could win, or there is no time to price one."""
        problem = self.problem
        if len(last.edges) == 1 and not sending_edges(last.edges):
            return True
        if last.strategy in _FIRST:
            return False
        two_steps = problem.bound.port_seconds + 2 * problem.least_step_seconds
        if self._best_weight <= problem.weight(two_steps, problem.bound.total_bytes):
            return True
        priced = len(self.graph.priced) * len(problem.ranks)
        return len(self.routes) > 1 and priced > _RANKS_TO_PRICE
