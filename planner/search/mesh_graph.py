"""The plain layouts of one mesh, as a graph that can be searched without building any."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

from ...ir.layout.mesh import same_grid
from ...ir.layout.placements import Partial, Placement, Replicate, Shard
from ..problem import Problem
from .mesh_prices import MeshPrices, State
from .specs import Spec

# With more axes, only the likeliest steps are tried.
_MOST_AXES_FOR_ALL_STEPS = 3


def mesh_graph(problem: Problem) -> "MeshGraph | None":
    """Return the graph, if both ends are plain layouts of one mesh and no axis turns partial."""
    if not (problem.topology.nccl and same_grid(problem.source.mesh, problem.target.mesh)):
        return None
    source, target = Spec.of(problem.source), Spec.of(problem.target)
    for before, after in zip(source.placements, target.placements, strict=True):
        if not (_is_plain(before) and _is_plain(after)):
            return None
        if isinstance(after, Partial) and before != after:
            return None
    return MeshGraph(problem, source, target) if math.prod(source.shape) else None


def _is_plain(placement: Placement) -> bool:
    if isinstance(placement, Shard):
        return placement.sizes is None
    return isinstance(placement, Replicate | Partial)


class MeshGraph:
    """Edges are collectives on one axis, and exchanges into states that only need gathering."""

    def __init__(self, problem: Problem, source: Spec, target: Spec) -> None:
        assert problem.topology.nccl is not None
        self._source, self.shape, self.sizes = source, source.shape, source.mesh.shape
        self._error, self._kept = problem.topology.nccl.error, target.axes(Partial)
        self.start, self.goal = self.state_of(source), self.state_of(target)
        self.prices = MeshPrices(problem, source.mesh, stays_partial=bool(self._kept))
        self.shards, spans = self.prices.shards, self.prices.spans
        self.shortest = math.inf
        """The least weight of any path that has been found."""
        # Axes inside a node come first: they are reduced first, and gathered last.
        self.axes = sorted(spans.keys() - self._kept, key=lambda axis: (spans[axis].nodes, -axis))
        self.tries_all_steps = len(self.axes) <= _MOST_AXES_FOR_ALL_STEPS
        self.replicated = [a for a in self.axes if a not in self.shards(self.goal).places]
        self._gatherable = dict.fromkeys(self._spreads(self.goal, self.replicated))
        self.is_even = all(
            extent % parts == 0
            for end in (self.start, self.goal)
            for extent, parts in zip(source.shape, self.shards(end).parts, strict=True)
        )

    def state_of(self, spec: Spec) -> State:
        nesting = tuple(tuple(a for a in axes if self.sizes[a] > 1) for axes in spec.nesting)
        return State(nesting, tuple(a for a in spec.axes(Partial) if a not in self._kept))

    def specs_between(self, path: list[State]) -> Iterator[Spec]:
        """Yield the layouts on a path to the goal, with one step for all of a run of slices."""
        steps = list(pairwise([self.start, *path]))
        kinds = [self.prices.kind(*step)[0] for step in steps]
        for (before, state), kind, following in zip(steps, kinds, [*kinds[1:], None], strict=True):
            spec = self._spec_of(state)
            if kind == "all_reduce":
                # Its two halves send the fewest bytes where it cannot be one call.
                reduced = set(before.pending) - set(state.pending)
                yield spec.spread(axis for axis in self.axes if axis in reduced)
            if following and not kind == following == "local":
                yield spec

    def seconds(self, specs: Iterable[Spec]) -> float:
        """Return a lower estimate for the route by these layouts, whose slices count as free."""
        states = list(dict.fromkeys([self.start, *map(self.state_of, specs), self.goal]))
        # The halves of an all_reduce are one call.
        for before, via, after in zip(states[:], states[1:], states[2:], strict=False):
            if via in states and self.prices.kind(before, after)[0] == "all_reduce":
                states.remove(via)
        steps = (pair for pair in pairwise(states) if self.prices.kind(*pair)[0] != "local")
        return sum(self.prices.price(*pair).seconds for pair in steps)

    def _spec_of(self, state: State) -> Spec:
        placements: list[Placement] = [Replicate()] * len(self.sizes)
        for axis in (*state.pending, *self._kept):
            placements[axis] = self._source.placements[axis]
        for axis, (dim, _) in self.shards(state).places.items():
            placements[axis] = Shard(dim)
        return self._source._replace(placements=tuple(placements), nesting=state.nesting)

    def successors(self, node: State) -> Iterable[State]:
        exchanges = self._gatherable if self._is_reducing(node) else ()
        return [*self.steps(node, self.tries_all_steps), *exchanges]

    def _is_reducing(self, state: State) -> bool:
        """Tell whether a state is reached by slices and reductions alone."""
        pairs = zip(self.start.nesting, state.nesting, strict=True)
        return all(axes[: len(first)] == first for first, axes in pairs)

    def steps(self, state: State, every: bool) -> Iterator[State]:
        """Yield the states after a step on one axis: after `every` one, or just the likeliest."""
        places = self.shards(state).places
        if every or self._is_reducing(state):
            for axis in self.axes:
                if axis not in places:
                    dims = self._dividing(state, axis)
                    yield from self._splits(state, axis, dims if every else dims[:1], every)
                if axis in state.pending:
                    yield state.reduced(axis)
        for dim, axes in enumerate(state.nesting):
            if axes:
                rest = state.gathered(dim)
                if every or (axes[-1] in self.replicated and not state.pending):
                    yield rest
                dims = self._dividing(rest, axes[-1]) if every else []
                moved = self._splits(rest, axes[-1], dims, every)
                yield from (one for one in moved if one != state)

    def _splits(self, state: State, axis: int, dims: list[int], every: bool) -> Iterator[State]:
        """Split a state along `dims`. If the axis can take its place in the goal, it does that."""
        if place := self.shards(self.goal).places.get(axis):
            dim, wanted = place[0], self.goal.nesting[place[0]]
            if state.nesting[dim] == wanted[: wanted.index(axis)]:
                dims = list(dict.fromkeys([dim, *dims])) if every else [dim]
        return (state.split(axis, dim) for dim in dims)

    def _dividing(self, state: State, axis: int) -> list[int]:
        pairs = enumerate(zip(self.shape, self.shards(state).parts, strict=True))
        return [dim for dim, (extent, parts) in pairs if extent % (parts * self.sizes[axis]) == 0]

    def _spreads(self, state: State, axes: list[int]) -> Iterator[State]:
        """Yield the states from which gathering these axes, the last one first, gives `state`."""
        yield state
        if not axes:
            return
        axis, started = axes[0], self.shards(self.start).places
        dims = self._dividing(state, axis)
        if not self.tries_all_steps:
            dims = [dim for dim in dims if dim == dims[0] or started.get(axis, (0,))[0] == dim]
        for dim in dims:
            yield from self._spreads(state.split(axis, dim), axes[1:])
        if axis not in started and axis not in self.start.pending:
            yield from self._spreads(state, axes[1:])

    def weight(self, start: State, stop: State) -> float:
        seconds, is_plain = self.prices.price(start, stop)
        return seconds if is_plain else seconds * (1 + self._error)

    def least_weight(self, start: State, stop: State) -> float:
        return 0

    def least_remaining(self, node: State) -> float:
        return 0
