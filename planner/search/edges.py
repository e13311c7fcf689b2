"""An edge is one reshard of a route. It can name the collective that it makes."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...ir.calls import MoveShards
from ...ir.dtypes import narrower
from ...ir.geometry.columns import (
    Ints,
    components,
    distinct,
    in_order,
    key,
    label,
    largest,
    shared_keys,
    total,
)
from ...ir.geometry.dim_overlap import dim_overlap
from ...ir.kinds import Kind, fitting_kinds
from ...ir.layout.layout import Layout
from ...ir.routing import Groups, routing_of
from ..cost.traffic import INTER, traffic
from ..cost.volume import Volume


class Named(NamedTuple):
    """A step's most specific kind, and its move within the smallest groups that carry it."""

    kind: Kind
    move: MoveShards


class Edge:
    """A reshard between two layouts, with one way of choosing among the source's replicas."""

    def __init__(self, source: Layout, target: Layout, volume: Volume) -> None:
        self.source, self.target, self.volume = source, target, volume
        self._all_reduces: dict[Edge, Named | None] = {}

    @cached_property
    def named(self) -> Named:
        """The step that this edge is on its own."""
        volume = self.volume
        if not volume.total_bytes:
            return Named("local", self._move_to(volume, ()))
        move = self._move_to(volume, _connected_ranks(volume))
        # Smaller groups take turns over replicas differently, and the price must stay true.
        if volume.routing.has_replicas and not _travels_alike(move, volume):
            move = self._move_to(volume, tuple(g for g in volume.routing.groups if len(g) > 1))
        return Named(fitting_kinds(move.routing)[0], move)

    def all_reduce_with(self, following: "Edge") -> Named | None:
        """Return the one step of both, if this reduces and the other gathers in the same groups."""
        if following not in self._all_reduces:
            self._all_reduces[following] = self._fused(following)
        return self._all_reduces[following]

    def _fused(self, following: "Edge") -> Named | None:
        groups = self.named.move.routing.groups
        if (
            self.named.kind not in ("reduce", "reduce_scatter")
            or following.named.kind not in ("broadcast", "all_gather")
            or following.named.move.routing.groups != groups
        ):
            return None
        first, second = self.volume, following.volume
        # A via has the narrower dtype of its step's two, and is cast only if it is fully reduced.
        if first.output_dtype != narrower(first.input_dtype, second.output_dtype):
            return None
        if first.input_dtype != second.output_dtype and first.output.op:
            return None
        move = self._move_to(second, groups)
        return Named("all_reduce", move) if "all_reduce" in fitting_kinds(move.routing) else None

    def _move_to(self, last: Volume, groups: Groups) -> MoveShards:
        """Return the move from this edge's input to the output of `last`, within these groups."""
        old, dtype = self.volume.routing, self.volume.input_dtype
        routing = routing_of(old.source, last.output, dtype, groups, old.nodes, old.rotation)
        return MoveShards(routing, dtype, last.output_dtype)


Edges = tuple[Edge, ...]


def sending_edges(edges: Edges) -> int:
    return sum(edge.volume.total_bytes > 0 for edge in edges)


def _travels_alike(move: MoveShards, volume: Volume) -> bool:
    return move.routing is volume.routing or np.array_equal(traffic(move.routing), volume.traffic)


def _connected_ranks(volume: Volume) -> Groups:
    """Group the ranks whose shards overlap, directly or through others, and that move data.

    Shards can only overlap if on every dim their index sets are in one connected component.
    """
    routing = volume.routing
    held, wanted = routing.source, routing.target
    src_columns, dst_columns = [routing.src_key], [routing.dst_key]
    for dim, pair in enumerate(zip(held.partitions, wanted.partitions, strict=True)):
        matrix = dim_overlap(*pair)
        if min(matrix.height, matrix.width) > 1:  # a whole dim connects all
            of_held, of_wanted = matrix.components
            src_columns.append(of_held[held.sets[:, dim][routing.src_row]])
            dst_columns.append(of_wanted[wanted.sets[:, dim][routing.dst_row]])
    rank = np.concatenate([routing.src_rank, routing.dst_rank])
    component = label(np.concatenate(shared_keys(src_columns, dst_columns)))
    if routing.spans_nodes and not volume.traffic[INTER].any():
        component = label(key(component, routing.node[rank]))

    receives = volume.received[routing.dst_rank] > 0
    busy = total(component[len(routing.src_rank) :], receives, len(rank))[component].nonzero()
    rank, component = rank[busy], component[busy]
    root = components(rank, routing.ranks + component, routing.ranks + largest(component) + 1)
    members = distinct(rank)
    return tuple([group for group in grouped(members, root[members]) if len(group) > 1])


def grouped(ranks: Ints, group_of: Ints) -> Groups:
    """Collect ranks by group, each group ascending, in order of their lowest ranks."""
    group_of = label(group_of)
    listed = tuple(ranks[in_order(key(group_of, ranks))].tolist())
    edges = [0, *np.bincount(group_of).cumsum().tolist()]
    return tuple(sorted([listed[start:stop] for start, stop in pairwise(edges)]))
