"""Lists the routes that the planner would weigh for a plan's problem, with their costs."""

from contextlib import suppress
from typing import NamedTuple

from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from ..ir.steps import Cost
from .candidate import candidate_of
from .passes import run_passes
from .passes.chunk import OverLimit
from .pipeline import finished
from .problem import problems_of
from .routes import RouteSearch


class Alternative(NamedTuple):
    """The cost of a candidate plan, with its route for one tensor or its bucket size for many."""

    cost: Cost
    through: tuple[Layout, ...] = ()
    phase_bytes: int | None = None
    all_direct: bool = False


def find_alternatives(plan: Plan) -> list[Alternative]:
    """List the candidates for a plan's problem, cheapest first, by searching again."""
    tensors, found = problems_of(plan), []
    problem = next(iter(tensors.values()))
    if len(tensors) > 1:
        for candidate in finished(tensors, named=True):
            direct = all(len(bucket.edges) == 1 for bucket in candidate.buckets)
            found.append(Alternative(candidate.estimate.cost, (), candidate.phase_bytes, direct))
    else:
        search = RouteSearch(problem)
        search.run()
        for edges, strategy in search.routes.items():
            candidate = candidate_of(tensors, {problem: (edges, strategy)}, search.graph.model)
            with suppress(OverLimit):
                candidate = run_passes(candidate)
            through = tuple(edge.target for edge in edges[:-1])
            found.append(Alternative(candidate.estimate.cost, through))
    return sorted(found, key=lambda a: problem.weight(a.cost.seconds, a.cost.total_bytes))
