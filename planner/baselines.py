"""The routes that people take by hand, priced and verified as ours are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..ir.layout import Layout, tiling_of
from ..ir.mesh import Mesh, same_grid
from ..ir.placements import Pending, Placement, Replicate, Split
from ..ir.plan import Plan
from .assembly import assemble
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
        "one axis at a time": plan_through(graph, _axis_by_axis(source, target))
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


def collective(draft: Draft, axis: int, placement: Placement) -> list[Draft]:
    """The layouts after one collective on one axis. An all-reduce scatters, then gathers."""
    reduces = isinstance(draft.placements[axis], Pending) and placement == Replicate()
    return [*[draft.spread([axis])] * reduces, draft.placed(axis, placement)]


def _through_replica(source: Layout) -> list[Draft | Layout]:
    whole = Layout(source.shape, Mesh([len(source.ranks)], ranks=source.ranks), "R")
    if tiling_of(source).op is None:
        return [whole]
    draft = Draft.of(source)
    return [draft.spread(draft.axes(Pending)), whole]


def _axis_by_axis(source: Layout, target: Layout) -> list[Draft]:
    steps = [Draft.of(source)]
    for axis, placement in _changes(steps, Draft.of(target)):
        steps += collective(steps[-1], axis, placement)
    return steps[1:]


def _changes(steps: list[Draft], goal: Draft) -> Iterator[tuple[int, Placement]]:
    """Only the innermost split of a dim can be undone, and a new one must come next in its order."""
    while True:
        now = steps[-1]
        settled = [_settled(now, goal, dim) for dim in range(len(goal.shape))]
        stuck = {a for axes, n in zip(now.nesting, settled, strict=True) for a in axes[n:]}
        loose = [axes[-1] for axes in now.nesting if axes and axes[-1] in stuck]
        loose += [
            axis
            for axis, p in enumerate(now.placements)
            if not isinstance(p, Split) and p != goal.placements[axis]
        ]
        for axis in loose:
            wish = goal.placements[axis]
            if isinstance(wish, Split):
                before = goal.nesting[wish.dim][: goal.nesting[wish.dim].index(axis)]
                if now.nesting[wish.dim] == before and settled[wish.dim] == len(before):
                    yield axis, wish
                    break
        else:
            # The last step alone turns an axis pending.
            ready = [axis for axis in loose if now.placements[axis] != Replicate()]
            if not ready:
                return
            yield (
                min(ready, key=lambda a: (isinstance(goal.placements[a], Split), a not in stuck)),
                Replicate(),
            )


def _settled(now: Draft, goal: Draft, dim: int) -> int:
    """How many of a dim's outermost splits are already as they end."""
    count = 0
    for axis, wanted in zip(now.nesting[dim], goal.nesting[dim], strict=False):
        if axis != wanted or now.placements[axis] != goal.placements[axis]:
            break
        count += 1
    return count
