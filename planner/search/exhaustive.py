"""The strategy that searches every plain layout, on a mesh small enough to list them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

from ...ir.errors import LimitError
from ...ir.layout.layout import Layout, placements_of, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.layout.placements import Partial, Replicate, Shard, Split
from ...ir.limits import MAX_RANKS
from ..cost.lower_bound import lower_bound
from ..problem import Problem
from .context import Context, Proposal
from .derived import owners_between
from .graph import Graph
from .shortest_path import short_paths
from .specs import Spec, factors_of

_MOST_AXES = 2
_MOST_DIMS = 3
_MOST_RANKS = 16
_PATHS_TO_PROPOSE = 3


def exhaustive(context: Context) -> Iterator[Proposal]:
    """Propose the few shortest paths over all plain layouts, where those are few enough to list."""
    problem = context.problem
    if context.detours_can_help and (layouts := plain_layouts(problem)):
        graph = _LayoutGraph(context.graph, layouts)
        paths = short_paths(graph, problem.source, problem.target, context.shortest)
        detours = sorted((p for p in paths if len(p[1]) > 1), key=lambda p: (p[0], len(p[1])))
        yield from (path[:-1] for _, path in detours[:_PATHS_TO_PROPOSE])


def plain_layouts(problem: Problem) -> list[Layout]:
    """List the layouts whose axes are as they start, as they end, R or any S, in every nesting."""
    source, target = problem.source, problem.target
    small = len(problem.ranks) <= _MOST_RANKS and len(source.shape) <= _MOST_DIMS
    if not small or not same_grid(source.mesh, target.mesh) or shard_table(target).op:
        return []
    ends = Spec.of(source), Spec.of(target)
    factors = factors_of(ends, problem.nodes, MAX_RANKS)
    if sum(map(len, factors)) <= _MOST_AXES:
        ends = ends[0].factored(factors), ends[1].factored(factors)
    if len(ends[0].placements) > _MOST_AXES:
        return []

    dims = range(len(source.shape))
    options = [
        dict.fromkeys([now, goal, *map(Shard, dims), Replicate()])
        for now, goal in zip(ends[0].placements, ends[1].placements, strict=True)
    ]
    layouts: list[Layout | None] = []
    for choice in itertools.product(*options):
        axes = [
            [a for a, p in enumerate(choice) if isinstance(p, Split) and p.dim == d] for d in dims
        ]
        for nesting in itertools.product(*map(itertools.permutations, axes)):
            layouts.append(ends[0]._replace(placements=choice, nesting=nesting).layout())
    layouts.append(owners_between(source, target))
    return [one for one in dict.fromkeys(layouts) if one and one not in (source, target)]


class _LayoutGraph:
    """The complete graph on some layouts, with the floor as the bound on each edge."""

    def __init__(self, graph: Graph, layouts: Sequence[Layout]) -> None:
        self.graph, self.problem, self.layouts = graph, graph.problem, layouts
        self._remaining: dict[Layout, int] = {}

    def successors(self, node: Layout) -> Iterable[Layout]:
        return (layout for layout in self.layouts if _may_follow(node, layout))

    def weight(self, start: Layout, stop: Layout) -> float | None:
        edge = self.graph.edge(start, stop)
        if edge is None or (edge.volume.is_identity and stop != self.problem.target):
            return None
        return self.graph.weight(edge)

    def least_remaining(self, node: Layout) -> float:
        if node not in self._remaining:
            self._remaining[node] = self.least_weight(node, self.problem.target)
        return self._remaining[node]

    def least_weight(self, start: Layout, stop: Layout) -> int:
        """No route beats the floor plus one step, nor the sums that it must do."""
        problem, held, wanted = self.problem, shard_table(start), shard_table(stop)
        topology, ranks = problem.topology, len(problem.ranks)
        try:
            least = lower_bound({(start, stop, *problem.dtypes(start, stop)): 1}, topology)
        except LimitError:
            return 0
        summed = (held.summands - wanted.summands) * math.prod(start.shape) * problem.dtype.size
        total_bytes = max(least.total_bytes, summed if not wanted.op else 0)
        if not total_bytes:
            return 0
        ports = ranks * (topology.intra.bandwidth + topology.inter.bandwidth * bool(problem.nodes))
        seconds = max(least.port_seconds, total_bytes / ports) + problem.least_step_seconds
        if not topology.nccl:  # whose rings sum as they go
            seconds += max(summed, 0) / ranks / topology.copy_bandwidth
        return problem.weight(seconds * (1 - 1e-9), total_bytes)


def _may_follow(before: Layout, after: Layout) -> bool:
    """Tell whether an edge leaves reduced axes reduced. None turns partial again on the way."""
    if not shard_table(after).op or not shard_table(before).op:
        return not shard_table(after).op
    pairs = zip(placements_of(before), placements_of(after), strict=False)
    return before.mesh != after.mesh or all(a == b for a, b in pairs if isinstance(b, Partial))
