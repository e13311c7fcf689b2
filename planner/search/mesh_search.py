"""The shortest-path search over the layouts of one mesh, for both cost models.

The nodes are plain layouts, in which every mesh axis is R, P or S(dim). `MeshPrices` estimates the
steps between them from axis sizes, so layouts are built only for the paths that look best.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise

from ...ir.kinds import Kind
from ...ir.layout.layout import Layout
from ...ir.layout.mesh import same_grid
from ...ir.layout.placements import Partial, Placement, Replicate, Shard
from ..problem import Problem
from .edges import Graph
from .mesh_prices import MeshPrices, State
from .specs import Spec

# On a mesh within these limits, the search covers an exchange between any two plain layouts.
_SMALL_AXES, _SMALL_DIMS, _SMALL_RANKS = 2, 3, 16
# There, a step that is not priced yet counts as this share of its estimate. Estimates are less
# exact for uneven shards, and still less for nodes of different sizes.
_DISCOUNT, _UNEVEN_SHARDS_DISCOUNT, _UNEQUAL_NODES_DISCOUNT = 0.9, 0.6, 0.3
# Chunking may favour a path that is not the shortest in one round.
_PATHS_TO_PROPOSE = 3
# With more axes, the search with an exchange tries only the likeliest steps.
_MOST_AXES_FOR_ALL_STEPS = 3
# Enough for every state of three axes. With more, the search may stop short of the best route.
_MOST_STATES = 250

Path = list[State]
"""The states from the start to the goal, both included. It is empty if there is no path."""


def mesh_search(
    problem: Problem, factored: Callable[[], Iterable[Spec | None]]
) -> "MeshSearch | None":
    """Return the search for a problem, unless it changes mesh or makes an axis partial.

    `factored` returns the source and target with their axes factored at the node boundary.
    """
    if not same_grid(problem.source.mesh, problem.target.mesh) or 0 in problem.source.shape:
        return None
    source, target = Spec.of(problem.source), Spec.of(problem.target)
    if any(source.placements[axis] != target.placements[axis] for axis in target.axes(Partial)):
        return None
    # On NCCL, the factors of an axis would have no process groups.
    if not problem.topology.nccl:
        ends = [end for end in factored() if end and len(end.placements) <= _SMALL_AXES]
        source, target = ends or (source, target)
    return MeshSearch(problem, source, target)


class MeshSearch:
    """Finds short paths from a problem's source to its target, over three sets of steps."""

    def __init__(self, problem: Problem, source: Spec, target: Spec) -> None:
        self._problem, self._source, self._target = problem, source, target
        self._shape, self._sizes = source.shape, source.mesh.shape
        self._stay_partial = target.axes(Partial)
        self._prices = MeshPrices(problem, source, target)
        self._shards, spans = self._prices.shards, self._prices.spans
        self.start, self.goal = self._state_of(source), self._state_of(target)
        # Axes inside a node come first: they are reduced first, and gathered last.
        self._axes = sorted(spans.keys() - self._stay_partial, key=lambda a: (spans[a].nodes, -a))
        self._replicated = [a for a in self._axes if a not in self._shards(self.goal).places]
        self.tries_all_steps = len(self._axes) <= _MOST_AXES_FOR_ALL_STEPS
        self.has_plain_ends = source.is_plain and target.is_plain
        self.has_even_ends = self._is_even(self.start) and self._is_even(self.goal)
        self.is_small = (
            len(self._axes) <= _SMALL_AXES
            and len(self._shape) <= _SMALL_DIMS
            and len(problem.ranks) <= _SMALL_RANKS
        )
        self.least_estimate = math.inf
        """The estimated seconds of the shortest path found so far."""

    def with_an_exchange(self, to_beat: float) -> list[Spec] | None:
        """Search collectives on one axis, with one exchange between the reductions and gathers."""
        gatherable = dict.fromkeys(self._gatherable(self.goal, self._replicated))

        def successors(state: State) -> list[State]:
            exchanges = gatherable if self._is_reducing(state) else ()
            return [*self._steps(state, self.tries_all_steps), *exchanges]

        return self._route(self._shortest_path(successors, self._prices.with_margin, to_beat))

    def with_collectives(self, to_beat: float) -> list[Spec] | None:
        """Search every order of collectives on one axis, for the problem's objective."""
        prices, expanded = self._prices, itertools.count(1)

        def successors(state: State) -> Iterable[State]:
            return self._steps(state, every=True) if next(expanded) <= _MOST_STATES else ()

        def bytes_then_seconds(start: State, stop: State) -> float:
            if (seconds := prices.collective_seconds(start, stop)) == math.inf:
                return seconds
            return self._problem.weight(seconds, prices.least_bytes(start, stop))

        if self._problem.objective == "bytes":
            return self._route(self._shortest_path(successors, bytes_then_seconds, math.inf))
        bound = cache(_LowerBound(prices, self.goal, self._axes).seconds_left)
        return self._route(
            self._shortest_path(successors, prices.collective_seconds, to_beat, bound)
        )

    def with_any_steps(self, graph: Graph, to_beat: float) -> list[list[Layout]]:
        """Search exchanges between all plain layouts, and return the best few routes.

        A step has an optimistic weight until it lies on a shortest path. The cost model then
        prices it, and the search is repeated until no path beats the best one that is priced.
        """
        states, optimistic = list(self._all_states()), cache(self._optimistic_weight)
        ends = {self.start: self._problem.source, self.goal: self._problem.target}
        layout_of = cache(lambda state: ends.get(state) or self._spec_of(state).layout())
        priced: dict[tuple[State, ...], float] = {}
        found: list[tuple[float, Path]] = []

        @cache
        def successors(state: State) -> list[State]:
            return [other for other in states if set(other.partial) <= set(state.partial)]

        def weight(*step: State) -> float:
            return priced[step] if step in priced else optimistic(*step)

        while path := self._shortest_path(successors, weight, to_beat):
            for start, stop in pairwise(path):
                before, after = layout_of(start), layout_of(stop)
                edge = graph.edge(before, after) if before and after else None
                priced[start, stop] = graph.weight(edge) if edge else math.inf
            found.append((sum(priced[step] for step in pairwise(path)), path[1:-1]))
            to_beat = min(to_beat, found[-1][0])
        best = sorted((entry for entry in found if entry[1]), key=lambda entry: entry[0])
        return [list(filter(None, map(layout_of, path))) for _, path in best[:_PATHS_TO_PROPOSE]]

    def _optimistic_weight(self, start: State, stop: State) -> int:
        share = _DISCOUNT
        if not self._prices.has_equal_nodes:
            share = _UNEQUAL_NODES_DISCOUNT
        elif not (self.has_plain_ends and self._is_even(start) and self._is_even(stop)):
            share = _UNEVEN_SHARDS_DISCOUNT
        seconds = self._prices.estimate(start, stop).seconds * share
        return self._problem.weight(seconds, self._prices.least_bytes(start, stop))

    def direct_estimate(self) -> float:
        return self._prices.with_margin(self.start, self.goal)

    def estimate(self, route: Iterable[Spec]) -> float:
        """Estimate the seconds of the route through these layouts, with slices counted as free."""
        prices = self._prices
        states = list(dict.fromkeys([self.start, *map(self._state_of, route), self.goal]))
        # The halves of an all_reduce are one call.
        for before, middle, after in zip(states[:], states[1:], states[2:], strict=False):
            if middle in states and prices.kind(before, after) == "all_reduce":
                states.remove(middle)
        steps = (step for step in pairwise(states) if prices.kind(*step) != "local")
        return sum(prices.estimate(*step).seconds for step in steps)

    def _shortest_path(
        self,
        successors: Callable[[State], Iterable[State]],
        weight: Callable[[State, State], float],
        to_beat: float,
        least_left: Callable[[State], float] = lambda _: 0,
    ) -> Path:
        """Run A*, and return the shortest path that weighs less than `to_beat`.

        The goal is tried from every state. `least_left` is a lower bound on the rest of the way.
        """
        best: Path = []
        distance: dict[State, float] = {self.start: 0}
        order = itertools.count()  # so that a tie goes to the path that was found first
        queue: list[tuple[float, int, float, Path]] = [(0, next(order), 0, [self.start])]
        while queue and queue[0][0] < to_beat:
            _, _, so_far, path = heapq.heappop(queue)
            if so_far > distance[state := path[-1]]:
                continue
            if (total := so_far + weight(state, self.goal)) < to_beat:
                to_beat, best = total, [*path, self.goal]
            for after in successors(state):
                known = distance.get(after, math.inf)
                if so_far >= known or after == self.goal:
                    continue
                if (total := so_far + weight(state, after)) < min(known, to_beat):
                    distance[after] = total
                    entry = total + least_left(after), next(order), total, [*path, after]
                    heapq.heappush(queue, entry)
        return best

    def _route(self, path: Path) -> list[Spec] | None:
        """Return the layouts inside a path, with consecutive slices joined into one step."""
        if not path:
            return None
        seconds = sum(self._prices.with_margin(*step) for step in pairwise(path))
        self.least_estimate, specs = min(self.least_estimate, seconds), []
        kinds = [self._prices.kind(*step) for step in pairwise(path)]
        for (before, state), kind, following in zip(
            pairwise(path), kinds, [*kinds[1:], None], strict=True
        ):
            spec = self._spec_of(state)
            if kind == "all_reduce" and self._problem.topology.nccl:
                # Where it cannot be one call, its two halves send the fewest bytes.
                reduced = set(before.partial) - set(state.partial)
                specs.append(spec.split_further(axis for axis in self._axes if axis in reduced))
            if following and not kind == following == "local":
                specs.append(spec)
        return specs

    def _state_of(self, spec: Spec) -> State:
        nesting = tuple(tuple(a for a in axes if self._sizes[a] > 1) for axes in spec.nesting)
        return State(nesting, tuple(a for a in spec.axes(Partial) if a not in self._stay_partial))

    def _spec_of(self, state: State) -> Spec:
        """Return a state's layout. An axis that splits as in an end keeps that end's placement."""
        placements: list[Placement] = [Replicate()] * len(self._sizes)
        for axis in (*state.partial, *self._stay_partial):
            placements[axis] = self._source.placements[axis]
        for axis, place in self._shards(state).places.items():
            placements[axis] = Shard(place[0])
            for end, spec in ((self.goal, self._target), (self.start, self._source)):
                if self._shards(end).places.get(axis) == place:
                    placements[axis] = spec.placements[axis]
        return self._source._replace(placements=tuple(placements), nesting=state.nesting)

    def _is_even(self, state: State) -> bool:
        pairs = zip(self._shape, self._shards(state).parts, strict=True)
        return all(extent % parts == 0 for extent, parts in pairs)

    def _all_states(self) -> Iterator[State]:
        """Yield every plain layout whose partial axes are among the source's."""
        dims, partial = range(len(self._shape)), self.start.partial
        states = [State(tuple(() for _ in dims), partial)]
        for state in states:  # which grows meanwhile
            yield state
            unsplit = [axis for axis in self._axes if axis not in self._shards(state).places]
            following = [state.split(axis, dim) for axis in unsplit for dim in dims]
            following += [state.reduced(axis) for axis in state.partial]
            states += [other for other in following if other not in states]

    def _is_reducing(self, state: State) -> bool:
        """Tell whether the start leads to a state by slices and reductions alone."""
        pairs = zip(self.start.nesting, state.nesting, strict=True)
        return all(axes[: len(first)] == first for first, axes in pairs)

    def _steps(self, state: State, every: bool) -> Iterator[State]:
        """Yield the states that one step on one axis leads to: `every` one, or the likeliest."""
        places = self._shards(state).places
        if every or self._is_reducing(state):
            for axis in self._axes:
                if axis not in places:
                    dims = self._divisible_dims(state, axis)
                    yield from self._splits(state, axis, dims if every else dims[:1], every)
                if axis in state.partial:
                    yield state.reduced(axis)
        for dim, axes in enumerate(state.nesting):
            if axes:
                gathered = state.gathered(dim)
                if every or (axes[-1] in self._replicated and not state.partial):
                    yield gathered
                dims = self._divisible_dims(gathered, axes[-1]) if every else []
                yield from self._splits(gathered, axes[-1], dims, every)

    def _splits(self, state: State, axis: int, dims: list[int], every: bool) -> Iterator[State]:
        """Yield the states in which an axis splits one of `dims`, or splits as in the goal.

        If it can split as in the goal, `dims` are tried only where `every` step is wanted.
        """
        if place := self._shards(self.goal).places.get(axis):
            dim, wanted = place[0], self.goal.nesting[place[0]]
            if state.nesting[dim] == wanted[: wanted.index(axis)]:
                dims = list(dict.fromkeys([dim, *dims])) if every else [dim]
        return (state.split(axis, dim) for dim in dims)

    def _divisible_dims(self, state: State, axis: int) -> list[int]:
        pairs = enumerate(zip(self._shape, self._shards(state).parts, strict=True))
        return [dim for dim, (extent, parts) in pairs if extent % (parts * self._sizes[axis]) == 0]

    def _gatherable(self, state: State, axes: list[int]) -> Iterator[State]:
        """Yield the states from which gathering some of `axes`, the last first, gives `state`."""
        yield state
        if not axes:
            return
        axis, started = axes[0], self._shards(self.start).places
        dims = self._divisible_dims(state, axis)
        if not self.tries_all_steps:
            dims = [dim for dim in dims if dim == dims[0] or started.get(axis, (0,))[0] == dim]
        for dim in dims:
            yield from self._gatherable(state.split(axis, dim), axes[1:])
        if axis not in started and axis not in self.start.partial:
            yield from self._gatherable(state, axes[1:])


class _LowerBound:
    """Bounds the time from a state to the goal, if each step is a collective on one axis."""

    def __init__(self, prices: MeshPrices, goal: State, axes: list[int]) -> None:
        self._sizes, self._nesting, self._goal = prices.sizes, goal.nesting, prices.shards(goal)
        self._smallest = math.prod(prices.shape) / self._ranks(axes)
        self._replicated = frozenset(axes).difference(self._goal.places)
        self._gathers, self._reductions = cache(self._least_gathers), cache(self._least_reductions)
        self._call = cache(prices.call_seconds)

    def seconds_left(self, state: State) -> float:
        """Add up the calls that must still be made, each on the smallest possible shards."""
        seconds, to_gather = self._reductions(state.partial), []
        for axes, wanted in zip(state.nesting, self._nesting, strict=True):
            for depth, axis in enumerate(axes):
                if axis in self._replicated:
                    to_gather.append(axis)
                elif axes[: depth + 1] != wanted[: depth + 1]:
                    seconds += self._fastest(("all_to_all", "all_gather"), axis, self._smallest)
        return seconds + self._gathers(frozenset(to_gather), self._replicated)

    def _ranks(self, axes: Iterable[int]) -> int:
        return math.prod(self._sizes[axis] for axis in axes)

    def _fastest(self, kinds: Iterable[Kind], axis: int, elements: float) -> float:
        return min(self._call(kind, axis, elements) for kind in kinds)

    def _least_reductions(self, partial: tuple[int, ...]) -> float:
        elements = self._smallest * self._ranks(partial)
        orders = (
            self._fastest(("reduce_scatter", "all_reduce"), axis, elements)
            + self._reductions(tuple(other for other in partial if other != axis))
            for axis in partial
        )
        return min(orders, default=0)

    def _least_gathers(self, required: frozenset[int], allowed: frozenset[int]) -> float:
        """Bound the gathers of the `required` axes, trying each `allowed` axis as the last one.

        Any axis that ends replicated may split the shards on the way, and be gathered again.
        """
        if not required:
            return 0
        elements = self._goal.elements / self._ranks(self._replicated - allowed)
        return min(
            self._call("all_gather", axis, elements)
            + self._gathers(required - {axis}, allowed - {axis})
            for axis in allowed
        )
