"""Finds the routes of many problems, in a time that does not grow as fast as their number."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..ir.errors import about, brief
from ..ir.layout.mesh import same_grid
from .problem import Problem
from .routes import Choice, Route, RouteSearch
from .search.specs import axis_by_axis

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
            best = direct if work > _MOST_WORK and problem.objective == "time" else None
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
