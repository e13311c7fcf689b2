"""Strategies that change one mesh axis, or a few, in each step."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.layout.placements import Partial, Placement, Replicate, Shard, Split
from ..cost.model import Load, phase_seconds
from ..problem import Problem
from .context import FEW_RANKS, Context, Proposal
from .hierarchical import gathering, reducing
from .shortest_path import short_paths
from .specs import Spec, cut_evenly, nodes_on, replicated

_MOST_SPECS = 500
# Rounds may yet speed up a route that looks a little slower.
_SLACK = 1.1


def one_axis_at_a_time(context: Context) -> Iterator[Proposal]:
    """Propose the fastest order of single-axis collectives, with and without its local steps."""
    problem = context.problem
    if not _many_peers(context) or not same_grid(problem.source.mesh, problem.target.mesh):
        return
    start, goal = Spec.of(problem.source), Spec.of(problem.target)
    goal = goal._replace(mesh=start.mesh)
    pairs = zip(start.placements, goal.placements, strict=True)
    if any(isinstance(after, Partial) and before != after for before, after in pairs):
        yield axis_by_axis(problem.source, problem.target)
        return
    graph, to_beat = _AxisGraph(problem, goal), context.best_seconds * _SLACK
    found = min(short_paths(graph, start, goal, to_beat), key=lambda one: one[0], default=None)
    if graph.expanded > _MOST_SPECS:
        yield axis_by_axis(problem.source, problem.target)
    if found and found[0] < to_beat:
        path = found[1]
        yield path
        yield [after for before, after in pairwise([start, *path]) if _sends(before, after)]


def few_axes_at_a_time(context: Context) -> Iterator[Proposal]:
    """Change a few axes in each step, so that each rank talks to few others at a time."""
    if not _many_peers(context):
        return
    source, target = context.ends(narrow=context.is_message_bound)
    if target is None or context.wanted.op or not target.shape:
        return
    in_node, _, spread = gathering(context, target)
    reduced = reducing(context, source, target).fully
    for goal, gathers in ((target, []), (spread, [spread, in_node])):
        if goal is None:
            continue
        same_mesh = source is not None and same_grid(source.mesh, target.mesh)
        start = source if source and same_mesh else _shaped_like_source(context, goal)
        for path in _even_paths(start, goal):
            yield [*path, *gathers]
        if same_mesh and reduced:
            yield [reduced, *next(_even_paths(reduced, goal), []), *gathers]


def through_a_replica(context: Context) -> Iterator[Proposal]:
    """Gather everything and then slice, which can win where latency is all that counts."""
    problem = context.problem
    if _many_peers(context) and len(problem.ranks) <= FEW_RANKS and not context.wanted.op:
        yield by_way_of_a_replica(problem)


def _many_peers(context: Context) -> bool:
    """Tell whether it matters whom ranks talk to: between nodes, or where messages dominate."""
    return bool(context.direct and (context.problem.nodes or context.is_message_bound))


def _even_paths(start: Spec, goal: Spec) -> Iterator[list[Spec]]:
    """Yield the layouts between two on one mesh, for two or three steps of about equal width."""
    changing = [
        axis
        for axis, size in enumerate(start.mesh.shape)
        if size > 1 and start.placements[axis] != goal.placements[axis]
    ]
    depth = {axis: n for axes in goal.nesting for n, axis in enumerate(axes)}
    for steps, order in itertools.product((2, 3), (changing[::-1], changing)):
        path = []
        for cut in cut_evenly(start.mesh, order, steps):
            spec = start
            for axis in sorted(order[:cut], key=lambda axis: depth.get(axis, 0)):
                spec = spec.placed(axis, goal.placements[axis])
            path.append(spec)
        if path:
            yield path


def _shaped_like_source(context: Context, target: Spec) -> Spec:
    """Return a spec on the target's mesh whose shards are shaped much like the source's."""
    spec = target
    for axis in target.axes(Split):
        spec = spec.placed(axis, Replicate())
    pairs = zip(target.shape, context.held.partitions, strict=True)
    parts = [extent / max(partition.largest, 1) for extent, partition in pairs]
    for axis in target.axes(Split):
        dim = int(np.argmax(parts))
        spec = spec.placed(axis, Shard(dim))
        parts[dim] /= target.mesh.shape[axis]
    return spec


def after_collective(spec: Spec, axis: int, placement: Placement) -> list[Spec]:
    """List the layouts after one collective on one axis. An all-reduce scatters, then gathers."""
    if isinstance(spec.placements[axis], Partial) and placement == Replicate():
        return [spec.spread([axis]), spec.placed(axis, placement)]
    return [spec.placed(axis, placement)]


def by_way_of_a_replica(problem: Problem) -> Sequence[Spec | Layout]:
    """List the layouts up to the whole tensor. On NCCL people gather it one axis at a time."""
    source = problem.source
    if problem.topology.nccl and source.mesh:
        whole = Layout(source.shape, source.mesh, ["R"] * len(source.mesh.shape))
        return axis_by_axis(source, whole)
    if shard_table(source).op is None or source.mesh is None:
        return [replicated(source)]
    spec = Spec.of(source)
    return [spec.spread(spec.axes(Partial)), replicated(source)]


def axis_by_axis(source: Layout, target: Layout) -> list[Spec]:
    """List the layouts of plain collectives from one layout to another, as people write them."""
    steps = [Spec.of(source)]
    for axis, placement in _changes(steps, Spec.of(target)):
        steps += after_collective(steps[-1], axis, placement)
    return steps[1:]


def _changes(steps: list[Spec], goal: Spec) -> Iterator[tuple[int, Placement]]:
    """Yield the next axis to change and its new placement, until the last of `steps` is the goal.

    Only a dim's innermost split can be undone, and a new split must come next in the goal's order.
    An axis that cannot go straight to its goal is replicated first.
    """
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
            wanted = goal.placements[axis]
            if isinstance(wanted, Split):
                before = goal.nesting[wanted.dim][: goal.nesting[wanted.dim].index(axis)]
                if now.nesting[wanted.dim] == before and settled[wanted.dim] == len(before):
                    yield axis, wanted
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


def _settled(now: Spec, goal: Spec, dim: int) -> int:
    """Count a dim's outermost splits that are already as they end."""
    count = 0
    for axis, wanted in zip(now.nesting[dim], goal.nesting[dim], strict=False):
        if axis != wanted or now.placements[axis] != goal.placements[axis]:
            break
        count += 1
    return count


def _changed_axes(before: Spec, after: Spec) -> list[int]:
    return [a for a, placement in enumerate(before.placements) if placement != after.placements[a]]


def _sends(before: Spec, after: Spec) -> bool:
    return before.placements[_changed_axes(before, after)[0]] != Replicate()


class _AxisGraph:
    """Specs joined by collectives on one axis. Shards count as even, so no layout is built."""

    def __init__(self, problem: Problem, goal: Spec) -> None:
        self.problem, self.expanded = problem, 0
        node = nodes_on(goal.mesh, problem.nodes)
        self._per_node = int((node == node.flat[0]).sum())
        lines = (np.moveaxis(node, a, 0).reshape(n, -1)[:, 0] for a, n in enumerate(node.shape))
        self._in_node = [int((line == line[0]).sum()) for line in lines]
        shards = [Shard(dim) for dim in range(len(goal.shape))]
        self._choices = [
            [] if isinstance(wanted, Partial) else [*dict.fromkeys([wanted, *shards, Replicate()])]
            for wanted in goal.placements
        ]
        self._edges: dict[Spec, dict[Spec, float]] = {}

    def _edges_from(self, spec: Spec) -> dict[Spec, float]:
        if spec not in self._edges:
            self.expanded += 1
            edges = self._edges[spec] = {}
            shard_bytes = math.prod(spec.extents()) * self.problem.dtype.size
            for axis, now in enumerate(spec.placements if self.expanded <= _MOST_SPECS else ()):
                if isinstance(now, Split) and spec.nesting[now.dim][-1] != axis:
                    continue
                for then in self._choices[axis]:
                    if then != now:
                        load = self._load(axis, spec.mesh.shape[axis], now, then, shard_bytes)
                        edges[spec.placed(axis, then)] = sum(
                            phase_seconds(load, self.problem.topology)
                        )
        return self._edges[spec]

    def _load(
        self, axis: int, ranks: int, now: Placement, then: Placement, shard_bytes: int
    ) -> Load:
        piece = shard_bytes / ranks if isinstance(then, Split) else shard_bytes
        if isinstance(now, Replicate):
            return Load(0, 0, 0, 0, 0, piece)
        intra, inter = self._in_node[axis] - 1, ranks - self._in_node[axis]
        packs = isinstance(then, Split) and then.dim > 0
        unpacks = not isinstance(now, Split) or now.dim > 0
        copied = piece * (1 + (ranks - 1) * (packs + unpacks))
        return Load(
            piece * intra, piece * inter, piece * inter * self._per_node, intra, inter, copied
        )

    def successors(self, node: Spec) -> Iterable[Spec]:
        return self._edges_from(node)

    def weight(self, start: Spec, stop: Spec) -> float | None:
        return self._edges_from(start).get(stop)

    def least_weight(self, start: Spec, stop: Spec) -> float:
        return self._edges[start][stop]

    def least_remaining(self, node: Spec) -> float:
        return 0
