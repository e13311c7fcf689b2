"""The routes that people take by hand, priced and verified as ours are."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir.layout.layout import Layout
from ..ir.layout.mesh import same_grid
from ..ir.plan import Plan
from ..ir.steps import Cost
from .assembly import assemble
from .axiswise import axis_by_axis, through_replica
from .chunking import Schedule
from .drafts import Draft
from .edges import Graph
from .problem import Problem


def baselines(problem: Problem) -> dict[str, Plan | None]:
    """None for a route that cannot join these two layouts."""
    graph = Graph(replace(problem, memory_limit=None))
    source, target = problem.source, problem.target
    by_axis = same_grid(source.mesh, target.mesh)
    return {
        "direct exchange": plan_through(graph, []),
        "one axis at a time": plan_through(graph, axis_by_axis(source, target))
        if by_axis
        else None,
        "through a replica": plan_through(graph, through_replica(source)),
    }


def plan_through(graph: Graph, stops: Sequence[Draft | Layout]) -> Plan | None:
    """The plan that visits these layouts, a step at a time."""
    layouts = (stop.layout() if isinstance(stop, Draft) else stop for stop in stops)
    route = graph.route([layout for layout in layouts if layout])
    if route is None:
        return None
    return assemble(graph.problem, Schedule(route, (), sum(edge.seconds for edge in route)))


def one_after_another(plans: Sequence[tuple[Plan, int]]) -> Cost:
    """The cost of running each plan so many times. Its busiest rank is each plan's in turn."""
    added = ("seconds", "total_bytes", "inter_node_bytes", "busiest_rank_bytes")
    longest = max(plans, key=lambda entry: entry[0].cost.seconds * entry[1])[0].cost
    totals = {name: sum(getattr(p.cost, name) * count for p, count in plans) for name in added}
    scratch = max(plan.cost.scratch_bytes for plan, _ in plans)
    return longest.model_copy(update=totals | {"scratch_bytes": scratch})
