"""The strategies for NCCL, whose own collectives need the process groups of the user's mesh."""

import math
from collections.abc import Iterator

from ...ir.layout.mesh import same_grid
from .axis_paths import AxisPaths
from .by_axis import axis_by_axis
from .context import Context, Proposal
from .mesh_graph import MeshGraph
from .mesh_prices import State
from .shortest_path import LazyGraph, short_paths

# How far a rough price may be from the full one, for it to count as right.
_SLACK = 1.1
_EXCHANGE_SLACK = 1.5


def on_the_mesh(context: Context) -> Iterator[Proposal]:
    """Propose the shortest path over the mesh's plain layouts, and that along single axes."""
    graph = context.mesh_graph
    if graph is None:
        return
    graph.shortest, path = _shortest(graph, graph, math.inf)
    yield list(graph.specs_between(path))
    # The rough price of an exchange can be too low, and with many axes few steps were tried.
    to_beat = _weight_of_best(context)
    if not graph.tries_all_steps or to_beat > graph.shortest * (1 + 1e-9):
        seconds, path = _shortest(AxisPaths(graph), graph, to_beat * (1 - 1e-9))
        if path:
            graph.shortest = min(graph.shortest, seconds)
            yield list(graph.specs_between(path))
    if graph.weight(graph.start, graph.goal) < _weight_of_best(context) * _EXCHANGE_SLACK:
        yield []


def plain_route(context: Context) -> Iterator[Proposal]:
    """Propose one collective for each mesh axis, as people write them, unless it is sure to lose.

    If the rough prices have held, this ends the search. Later strategies would split axes into
    groups that are no process groups, which saves only latency that the model cannot vouch for.
    """
    problem, graph = context.problem, context.mesh_graph
    if not (problem.topology.nccl and same_grid(problem.source.mesh, problem.target.mesh)):
        return
    specs = axis_by_axis(problem.source, problem.target)
    if (
        graph is None
        or not _has_held(context, graph)
        or graph.seconds(specs) < _weight_of_best(context) * _SLACK
    ):
        yield specs
    context.is_settled = graph is not None and _has_held(context, graph)


def _shortest(
    graph: LazyGraph[State], mesh: MeshGraph, to_beat: float
) -> tuple[float, list[State]]:
    """Return the shortest path and its weight, or no states if none is below `to_beat`."""
    paths = short_paths(graph, mesh.start, mesh.goal, to_beat)
    return min([(to_beat, []), *paths], key=lambda one: one[0])


def _weight_of_best(context: Context) -> float:
    return context.best.seconds * context.best.margin if context.best else math.inf


def _has_held(context: Context, graph: MeshGraph) -> bool:
    best, problem = context.best, context.problem
    if best is None or not graph.is_even:
        return False
    if problem.objective == "bytes" and best.total_bytes > problem.bound.total_bytes:
        return False
    return best.seconds <= graph.shortest * _SLACK and best.bottleneck != "messages"
