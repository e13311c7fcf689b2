"""The edges of a route: one reshard each, from a layout to the next."""

from functools import cached_property

from ...ir.layout.layout import Layout
from ..cost.volume import Volume
from .naming import NamedStep, fused_all_reduce, named_step


class Edge:
    """A reshard between two layouts, with a fixed choice of the replicas that send."""

    def __init__(self, source: Layout, target: Layout, volume: Volume) -> None:
        self.source, self.target, self.volume = source, target, volume
        self._all_reduces: dict[Edge, NamedStep | None] = {}

    @cached_property
    def named(self) -> NamedStep:
        """The step that carries out this edge alone."""
        return named_step(self.volume)

    def all_reduce_with(self, following: "Edge") -> NamedStep | None:
        """Return the all_reduce of both edges, if this reduces and the next gathers the result."""
        groups = self.named.move.routing.groups
        if (
            following not in self._all_reduces
            and self.named.kind in ("reduce", "reduce_scatter")
            and following.named.kind in ("broadcast", "all_gather")
            and following.named.move.routing.groups == groups
        ):
            self._all_reduces[following] = fused_all_reduce(self.volume, following.volume, groups)
        return self._all_reduces.get(following)


Edges = tuple[Edge, ...]


def sending_edges(edges: Edges) -> int:
    """Count the edges that send any bytes."""
    return sum(edge.volume.total_bytes > 0 for edge in edges)
