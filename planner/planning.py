"""From a pair of layouts to a verified plan."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from functools import lru_cache, wraps
from typing import Any, TypeVar

from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout
from ..ir.plan import Objective, Plan
from ..ir.topology import Topology
from .assembly import assemble
from .chunking import Schedule, chunk, least_scratch
from .edges import Graph, Route
from .problem import Problem, checked_options, pose
from .search import NEVER, shortest_paths
from .staging import Staging
from .waypoints import waypoints

logger = logging.getLogger("shardplan")
Posed = TypeVar("Posed")
CACHED_PLANS = 1024
# Pricing an edge takes time in proportion to its ranks. This keeps planning within a second.
_RANKS_TO_PRICE = 100_000


def plan(
    src: Layout,
    dst: Layout,
    dtype: object = "float32",
    topology: Topology | None = None,
    objective: Objective = "time",
    memory_limit: int | str | None = None,
) -> Plan:
    """The cheapest verified plan that takes a tensor from layout `src` to layout `dst`.

    `dtype` may be a pair, the source's and the target's. `objective` is "time" or "bytes".
    `topology=None` is one node. `memory_limit`, in bytes or as text such as "512MiB", bounds the
    scratch of every rank.
    """
    # A limit may be an object that changes, such as a tensor, so its value is the key.
    _, limit = checked_options(None, memory_limit)
    asked = src, dst, dtype, topology, objective, limit
    try:
        return _answer(*asked)
    except TypeError:  # from an argument that has no hash, such as a list
        pass
    return _answer.__wrapped__(*asked)


@lru_cache(maxsize=CACHED_PLANS, typed=True)
def _answer(*asked: Any) -> Plan:
    """Checking the same arguments again would be a tenth of a small run."""
    return solve(pose(*asked))


def logged(solver: Callable[[Posed], Plan]) -> Callable[[Posed], Plan]:
    @wraps(solver)
    def solve_and_log(posed: Posed) -> Plan:
        started = time.perf_counter()
        found = solver(posed)
        logger.info(
            "Planned %d tensor(s) in %.3g s: %d step(s) send %d bytes (floor %d), predicted %.3g s",
            *(len(found.tensors), time.perf_counter() - started, len(found.steps)),
            *(found.cost.total_bytes, found.floor.total_bytes, found.cost.seconds),
        )
        return found

    return solve_and_log


@lru_cache(maxsize=CACHED_PLANS)
@logged
def solve(problem: Problem) -> Plan:
    return assemble(problem, Optimizer(problem).run())


def over_limit(problem: Problem, least: int) -> ShardplanError:
    return ShardplanError(
        f"No plan keeps scratch within {problem.memory_limit:,} bytes a rank, even in many "
        f"rounds; raise the memory limit to at least {least:,}."
    )


class Optimizer:
    """Rounds make cost non-additive, so each candidate route is judged after that pass."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.graph = problem, Graph(problem)
        self.routes: list[Route] = []
        self.best: Schedule | None = None
        self.best_weight = NEVER

    def run(self) -> Schedule:
        problem = self.problem
        for route in self._candidates():
            if any(route == earlier for earlier in self.routes):
                continue
            self.routes.append(route)
            total_bytes = sum(edge.load.total_bytes for edge in route)
            # A pipeline is no faster than its slowest stage.
            if problem.weight(max(edge.seconds for edge in route), total_bytes) >= self.best_weight:
                continue
            schedule = chunk(problem, route)
            if (
                schedule
                and (weight := problem.weight(schedule.seconds, total_bytes)) < self.best_weight
            ):
                self.best, self.best_weight = schedule, weight
        if self.best is None:
            raise over_limit(problem, min(least_scratch(problem, route) for route in self.routes))
        return self.best

    def _candidates(self) -> Iterator[Route]:
        problem, graph = self.problem, self.graph
        direct = graph.edge(problem.source, problem.target)
        if direct:
            yield [direct]
            if not direct.load.total_bytes:
                return
        staging = Staging(problem, direct, lambda: self.best.seconds if self.best else math.inf)
        two_steps = problem.floor.seconds + 2 * problem.step_seconds
        if self.best_weight > problem.weight(two_steps, problem.floor.total_bytes):
            for stops in staging.routes():
                if route := graph.route(stops, self.best_weight):
                    yield route
                if len(graph.priced) * len(problem.ranks) > _RANKS_TO_PRICE and self.routes:
                    break
        if staging.detours_can_help:
            known = min((graph.weight(*route) for route in self.routes), default=NEVER)
            yield from shortest_paths(graph, waypoints(problem), known)
