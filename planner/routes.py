"""Finds the best route of each problem, by pricing what the strategies propose."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice
from typing import Any, NamedTuple

from ..ir.errors import about, brief
from ..ir.layout.layout import Layout
from ..ir.layout.mesh import same_grid
from .cost.model import Estimate
from .passes.chunking import OverLimit, chunked, least_scratch
from .problem import Problem
from .search.context import Context, Proposal
from .search.edges import Edges, price_route, sending_edges, stages_of
from .search.specs import Spec, axis_by_axis
from .search.strategies import DIRECT, STRATEGIES, Strategy

# Pricing an edge takes time in proportion to its ranks. This keeps planning within a second.
_RANKS_TO_PRICE = 100_000


class Route(NamedTuple):
    """The edges from a source to a target, and the name of the strategy that proposed them."""

    edges: Edges
    strategy: str


class Choice(NamedTuple):
    """Identifies the winner of a search: a strategy, and the index among its proposals."""

    strategy: Strategy
    number: int


class RouteSearch:
    """Runs the strategies in turn, and keeps the best route.

    Routes are compared after chunking, as a pipeline takes less than the sum of its edges.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.context = problem, Context(problem)
        self.graph = self.context.graph
        self.routes: dict[Edges, str] = {}
        """Every route that was priced, with the strategy that first proposed it."""
        self.choice: Choice | None = None
        self._best: Route | None = None
        self._best_weight: float = math.inf

    def run(self) -> Route:
        """Return the best route, or raise OverLimit if none keeps to the memory limit."""
        self._try_strategies()
        if self._best is None:
            model = self.graph.model
            least = min(least_scratch(stages_of(edges, model), model) for edges in self.routes)
            raise OverLimit.of(self.problem.memory_limit, least)
        return self._best

    def follow(self, choice: Choice) -> Route | None:
        """Return this problem's version of the route that won for a similar problem, if any."""
        for proposal in islice(choice.strategy.propose(self.context), choice.number, None):
            edges = self.through(proposal)
            return Route(edges, choice.strategy.name) if edges else None
        return None

    @cached_property
    def _layout(self) -> Callable[[Spec], Layout | None]:
        return cache(Spec.layout)

    def through(self, proposal: Proposal, too_heavy: float = math.inf) -> Edges | None:
        """Return the edges of a proposed route, or None if one is missing or too heavy."""
        built = (self._layout(stop) if isinstance(stop, Spec) else stop for stop in proposal)
        return self.graph.route(list(dict.fromkeys(filter(None, built))), too_heavy)

    def _try_strategies(self) -> None:
        context = self.context
        strategies = [DIRECT] if self.problem.goes_direct else STRATEGIES
        leading = [strategy for strategy in strategies if strategy.leads(context)]
        for strategy in dict.fromkeys([*leading, *strategies]):
            leads = strategy in leading
            is_default = leads and strategy.is_default
            for number, proposal in enumerate(strategy.propose(context)):
                edges = self.through(proposal, self._too_heavy)
                if not edges or (edges in self.routes and not is_default):
                    continue
                self._consider(edges, Choice(strategy, number), is_default)
                if len(edges) == 1 and not sending_edges(edges):
                    return
                # The reasons to stop early assume that the direct exchange has been priced.
                if not leads and self._can_stop():
                    return
            if strategy.ends_search(context):
                return

    @property
    def _too_heavy(self) -> float:
        """The weight at which one edge rules out a route, as no pipeline beats its slowest edge."""
        # NCCL's all_reduce may be faster than either of its halves alone.
        may_fuse = self.problem.topology.nccl and self.context.held.op
        return math.inf if may_fuse else self._best_weight

    def _consider(self, edges: Edges, choice: Choice, is_default: bool) -> None:
        """Price a route in its best chunks, and keep it if it is the best so far."""
        problem, context, model = self.problem, self.context, self.graph.model
        self.routes.setdefault(edges, choice.strategy.name)
        context.least_weight = min(context.least_weight, self.graph.weight(*edges))
        total_bytes = sum(edge.volume.total_bytes for edge in edges)
        if problem.weight(max(map(self.graph.seconds, edges)), total_bytes) >= self._too_heavy:
            return
        if (found := chunked(stages_of(edges, model), model)) is None:
            return
        estimate = price_route(*found, model)
        weight = problem.weight(estimate.seconds * (is_default or estimate.margin), total_bytes)
        if is_default and (best := context.best) and _is_a_shorter_detour(best, estimate):
            self._best_weight = min(self._best_weight, weight)
        elif weight < self._best_weight or (is_default and weight == self._best_weight):
            self._best, self.choice = Route(edges, choice.strategy.name), choice
            self._best_weight, context.best = weight, estimate

    def _can_stop(self) -> bool:
        """Tell whether no detour could win any more, or the search has used up its budget."""
        problem = self.problem
        two_steps = problem.bound.port_seconds + 2 * problem.least_step_seconds
        if self._best_weight <= problem.weight(two_steps, problem.bound.total_bytes):
            return True
        priced = len(self.graph.priced) * len(problem.ranks)
        return len(self.routes) > 1 and priced > _RANKS_TO_PRICE


def _is_a_shorter_detour(best: Estimate, default: Estimate) -> bool:
    """Tell whether both routes gather more than they keep, so that neither needs a margin."""
    are_detours = best.drops_what_it_gathers and default.drops_what_it_gathers
    return (
        are_detours and best.seconds < default.seconds and best.total_bytes <= default.total_bytes
    )


# An edge takes time and memory in proportion to its ranks, so work is counted as edges times ranks.
_SEARCH_ALL_BELOW = 2**17
_MOST_WORK = 3_000_000


class Routes(NamedTuple):
    """The routes of one problem from which a plan of many tensors may choose."""

    direct: Route
    best: Route
    plain: Route | None
    """One collective for each mesh axis, if the job is priced for NCCL and stays on one mesh."""


def routes_of(
    names: Mapping[Problem, Sequence[str]], changes: Mapping[str, Any]
) -> dict[Problem, Routes]:
    """Search each problem, after replacing the fields in `changes`. `names` lists its tensors.

    To save time in a large job, a problem reuses the choice made for one of the same `form`.
    In a very large job, the problems with the fewest bytes take the direct exchange.
    """
    work = sum(len(problem.ranks) for problem in names)
    searches_all = work <= _SEARCH_ALL_BELOW
    chosen: dict[Hashable, Choice | None] = {}
    found = {}
    for problem in sorted(names, key=lambda p: -math.prod(p.source.shape) * len(names[p])):
        with about(f"Tensor {brief(names[problem][0])}"):
            search = RouteSearch(replace(problem, **changes))
            edges = search.through([])
            direct = edges and Route(edges, "direct")
            is_too_much = work > _MOST_WORK and problem.objective == "time"
            best = direct if is_too_much or search.problem.goes_direct else None
            if not (best or searches_all) and (choice := chosen.get(problem.form)):
                best = search.follow(choice)
            if not best:
                best = search.run()
                chosen[problem.form] = search.choice
            found[problem] = Routes(direct or best, best, _plain(search))
        work += (len(search.graph.priced) - 1) * len(problem.ranks)
    return {problem: found[problem] for problem in names}


def _plain(search: RouteSearch) -> Route | None:
    problem = search.problem
    if not (problem.topology.nccl and same_grid(problem.source.mesh, problem.target.mesh)):
        return None
    edges = search.through(axis_by_axis(problem.source, problem.target))
    return Route(edges, "plain_route") if edges else None
