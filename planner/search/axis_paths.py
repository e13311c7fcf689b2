"""The part of a mesh's graph whose steps are each one collective on one axis."""

import math
from collections.abc import Iterable
from functools import cache

from ...ir.kinds import Kind
from .mesh_graph import MeshGraph
from .mesh_prices import State

# Enough for every state of three axes. With more, the search may stop short of the best route.
_MOST_STATES = 250


class AxisPaths:
    """A graph for `short_paths`, with a bound on the rest of the way to keep it small."""

    def __init__(self, mesh: MeshGraph) -> None:
        self.mesh, self._expanded = mesh, 0
        self._goal = mesh.shards(mesh.goal)
        self._least_shard = math.prod(mesh.shape) / math.prod(mesh.sizes[a] for a in mesh.axes)
        self._replicated = frozenset(mesh.replicated)
        self._gathers, self._reductions = cache(self._least_gathers), cache(self._least_reductions)
        self._remaining = cache(self._least_remaining)
        self._call = cache(mesh.prices.call_seconds)

    def successors(self, node: State) -> Iterable[State]:
        self._expanded += 1
        return self.mesh.steps(node, every=True) if self._expanded <= _MOST_STATES else ()

    def weight(self, start: State, stop: State) -> float | None:
        return self.mesh.prices.plain_seconds(start, stop)

    def least_weight(self, start: State, stop: State) -> float:
        return 0

    def least_remaining(self, node: State) -> float:
        return self._remaining(node)

    def _least_remaining(self, node: State) -> float:
        """Add up the calls that must still be made, each on the smallest possible shards."""
        seconds, split = self._reductions(node.pending), []
        for axes, wanted in zip(node.nesting, self.mesh.goal.nesting, strict=True):
            for depth, axis in enumerate(axes):
                if axis not in self._goal.places:
                    split.append(axis)
                elif axes[: depth + 1] != wanted[: depth + 1]:
                    seconds += self._least(("all_to_all", "all_gather"), axis, self._least_shard)
        return seconds + self._gathers(frozenset(split), self._replicated)

    def _least(self, kinds: Iterable[Kind], axis: int, elements: float) -> float:
        return min(self._call(kind, axis, elements) for kind in kinds)

    def _least_reductions(self, pending: tuple[int, ...]) -> float:
        elements = self._least_shard * math.prod(self.mesh.sizes[axis] for axis in pending)
        orders = (
            self._least(("reduce_scatter", "all_reduce"), axis, elements)
            + self._reductions(tuple(other for other in pending if other != axis))
            for axis in pending
        )
        return min(orders, default=0)

    def _least_gathers(self, due: frozenset[int], left: frozenset[int]) -> float:
        """Bound the gathers of the axes that are `due`, choosing the last among those `left`.

        Any axis that ends as a replica may split the shards on the way, and be gathered again.
        """
        if not due:
            return 0
        later = math.prod(self.mesh.sizes[axis] for axis in self._replicated - left)
        return min(
            self._call("all_gather", axis, self._goal.elements / later)
            + self._gathers(due - {axis}, left - {axis})
            for axis in left
        )
