"""Finds out which collective a reshard is, and in which groups of ranks it runs."""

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
from ...ir.routing import Groups, routing_of
from ..cost.volume import INTER, Volume, traffic


class NamedStep(NamedTuple):
    """A step's most specific kind, and its move within the smallest groups that can carry it."""

    kind: Kind
    move: MoveShards


def named_step(volume: Volume) -> NamedStep:
    """Return the step that carries out one reshard."""
    if not volume.total_bytes:
        return NamedStep("local", _move(volume, volume, ()))
    move = _move(volume, volume, _connected_ranks(volume))
    routing = volume.routing
    # Smaller groups may read from other replicas, which would change the price.
    regrouped = routing.has_replicas and move.routing is not routing
    if regrouped and not np.array_equal(traffic(move.routing), volume.traffic):
        move = _move(volume, volume, tuple(group for group in routing.groups if len(group) > 1))
    return NamedStep(fitting_kinds(move.routing)[0], move)


def fused_all_reduce(first: Volume, second: Volume, groups: Groups) -> NamedStep | None:
    """Return a reduction and the gather after it as one all_reduce, or None if they are not."""
    # The buffer inside an all_reduce has the narrower of the step's two dtypes.
    if first.output_dtype != narrower(first.input_dtype, second.output_dtype):
        return None
    if first.input_dtype != second.output_dtype and first.output.op:
        return None  # only fully reduced values may be cast
    move = _move(first, second, groups)
    return NamedStep("all_reduce", move) if "all_reduce" in fitting_kinds(move.routing) else None


def _move(first: Volume, last: Volume, groups: Groups) -> MoveShards:
    """Return the move from the input of `first` to the output of `last`, within these groups."""
    old, dtype = first.routing, first.input_dtype
    routing = routing_of(old.source, last.output, dtype, groups, old.nodes, old.rotation)
    return MoveShards(routing, dtype, last.output_dtype)


def _connected_ranks(volume: Volume) -> Groups:
    """Group the ranks whose shards overlap, directly or through others, and that move data.

    Shards can only overlap if on every dim their index sets are in one connected component.
    """
    routing = volume.routing
    held, wanted = routing.source, routing.target
    src_columns, dst_columns = [routing.src_key], [routing.dst_key]
    for dim, pair in enumerate(zip(held.partitions, wanted.partitions, strict=True)):
        matrix = dim_overlap(*pair)
        if min(matrix.height, matrix.width) > 1:  # an unsplit dim connects all shards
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
