"""Routes of plain collectives on mesh axes, as people write them by hand."""

import heapq
import itertools
import math
from collections.abc import Iterator

from ..ir.layout.layout import Layout, shard_table
from ..ir.layout.mesh import Mesh, same_grid
from ..ir.layout.placements import Partial, Placement, Replicate, Shard, Split
from .drafts import Draft, nodes_on
from .problem import Problem

_MOST_LAYOUTS = 500
# Rounds may yet speed up a route that looks a little slower.
_SLACK = 1.1


def collective(draft: Draft, axis: int, placement: Placement) -> list[Draft]:
    """The layouts after one collective on one axis. An all-reduce scatters, then gathers."""
    reduces = isinstance(draft.placements[axis], Partial) and placement == Replicate()
    return [*[draft.spread([axis])] * reduces, draft.placed(axis, placement)]


def through_replica(source: Layout) -> list[Draft | Layout]:
    whole = Layout(source.shape, Mesh([len(source.ranks)], ranks=source.ranks), "R")
    if shard_table(source).op is None:
        return [whole]
    draft = Draft.of(source)
    return [draft.spread(draft.axes(Partial)), whole]


def axis_by_axis(source: Layout, target: Layout) -> list[Draft]:
    steps = [Draft.of(source)]
    for axis, placement in _changes(steps, Draft.of(target)):
        steps += collective(steps[-1], axis, placement)
    return steps[1:]


def _changes(steps: list[Draft], goal: Draft) -> Iterator[tuple[int, Placement]]:
    """Only a dim's innermost split can be undone, and a new one must come next in its order."""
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


def best_by_axis(problem: Problem, seconds_to_beat: float) -> Iterator[list[Draft]]:
    """The fastest route of one axis at a time, with and without its local steps.

    A collective on one axis has a closed form, so this search builds no layouts.
    """
    if not same_grid(problem.source.mesh, problem.target.mesh):
        return
    start, goal = Draft.of(problem.source), Draft.of(problem.target)
    if any(
        isinstance(b, Partial) and a != b
        for a, b in zip(start.placements, goal.placements, strict=True)
    ):
        yield axis_by_axis(problem.source, problem.target)
        return
    estimate = _Estimate(problem, start)
    shards = [Shard(dim) for dim in range(len(start.shape))]
    options = [
        [] if isinstance(wish, Partial) else [*dict.fromkeys([wish, *shards, Replicate()])]
        for wish in goal.placements
    ]
    order = itertools.count()
    queue: list[tuple[float, int, Draft, list[tuple[Draft, bool]]]] = [(0, next(order), start, [])]
    seen = set()
    while queue:
        seconds, _, draft, path = heapq.heappop(queue)
        state = draft.placements, draft.nesting
        if state == (goal.placements, goal.nesting):
            yield [stop for stop, _ in path]
            yield [stop for stop, sends in path if sends]
            return
        if state in seen:
            continue
        seen.add(state)
        if len(seen) > _MOST_LAYOUTS:
            yield axis_by_axis(problem.source, problem.target)
            return
        shard_bytes = math.prod(draft.extents()) * problem.dtype.size
        for axis, now in enumerate(draft.placements):
            if isinstance(now, Split) and draft.nesting[now.dim][-1] != axis:
                continue
            for then in options[axis]:
                total = seconds + estimate.seconds(axis, now, then, shard_bytes)
                if then != now and total < seconds_to_beat * _SLACK:
                    after = draft.placed(axis, then)
                    onward = [*path, (after, not isinstance(now, Replicate))]
                    heapq.heappush(queue, (total, next(order), after, onward))


class _Estimate:
    """The cost model for even shards, to guide the search. What it finds is priced in full."""

    def __init__(self, problem: Problem, draft: Draft) -> None:
        self.topology, self.sizes = problem.topology, draft.mesh.shape
        node = nodes_on(draft.mesh, problem.nodes)
        lines = (
            node.swapaxes(axis, 0).reshape(size, -1)[:, 0] for axis, size in enumerate(self.sizes)
        )
        self.together = [int((line == line[0]).sum()) for line in lines]
        sharing = int((node == node.flat[0]).sum())
        nics = min(self.topology.nics_per_node or sharing, sharing)
        self.nic_bandwidth = self.topology.inter.bandwidth * nics / sharing

    def seconds(self, axis: int, now: Placement, then: Placement, shard_bytes: int) -> float:
        topology, ranks = self.topology, self.sizes[axis]
        piece = shard_bytes / ranks if isinstance(then, Split) else shard_bytes
        if isinstance(now, Replicate):
            return topology.intra.overhead + piece / topology.copy_bandwidth
        near, far = self.together[axis] - 1, ranks - self.together[axis]
        packs = isinstance(then, Split) and then.dim > 0
        unpacks = not isinstance(now, Split) or now.dim > 0
        return (
            (topology.inter if far else topology.intra).latency
            + near * topology.intra.overhead
            + far * topology.inter.overhead
            + piece * max(near / topology.intra.bandwidth, far / self.nic_bandwidth)
            + piece * (1 + (ranks - 1) * (packs + unpacks)) / topology.copy_bandwidth
        )
