"""The routes that people take by hand, priced and verified as ours are."""

from collections.abc import Sequence
from dataclasses import replace

from ..ir.layout import Layout, tiling_of
from ..ir.mesh import Mesh, same_grid
from ..ir.placements import Pending
from ..ir.plan import Plan
from .assembly import assemble
from .axiswise import axis_by_axis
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
        "through a replica": plan_through(graph, _through_replica(source)),
    }


def plan_through(graph: Graph, stops: Sequence[Draft | Layout]) -> Plan | None:
    """The plan that visits these layouts, a step at a time."""
    layouts = (stop.layout() if isinstance(stop, Draft) else stop for stop in stops)
    route = graph.route([layout for layout in layouts if layout])
    if route is None:
        return None
    return assemble(graph.problem, Schedule(route, (), sum(edge.seconds for edge in route)))


def _through_replica(source: Layout) -> list[Draft | Layout]:
    whole = Layout(source.shape, Mesh([len(source.ranks)], ranks=source.ranks), "R")
    if tiling_of(source).op is None:
        return [whole]
    draft = Draft.of(source)
    return [draft.spread(draft.axes(Pending)), whole]
