"""The pass that names each step's collective, in the smallest groups that carry its traffic."""

import numpy as np

from ...ir.dtypes import narrower
from ...ir.geometry.columns import components, distinct, key, label, largest, shared_keys, total
from ...ir.geometry.overlap import dim_overlap
from ...ir.geometry.shard_table import ShardTable
from ...ir.kinds import Kind, fitting_kinds
from ...ir.routing import Groups, Routing, routing_of
from ..candidate import Candidate, Stage, Stages
from ..cost.traffic import INTER, traffic
from ..cost.volume import Volume
from ..search.graph import Edges, grouped


def collectives(candidate: Candidate) -> Candidate:
    """Give each stage its groups and most specific kind, and fuse pairs into an all_reduce."""
    return candidate.with_buckets(
        bucket._replace(stages=candidate.cached(_named, bucket.edges))
        for bucket in candidate.buckets
    )


def _named(edges: Edges) -> Stages:
    stages: list[Stage] = []
    for edge in edges:
        stage = Stage((edge,), *_kind_and_groups(edge.volume))
        if stages and _make_an_all_reduce(stages[-1], stage):
            stage = Stage((*stages.pop().edges, edge), "all_reduce", stage.groups)
        stages.append(stage)
    return tuple(stages)


def _kind_and_groups(volume: Volume) -> tuple[Kind, Groups]:
    if not volume.total_bytes:
        return "local", ()
    routing, groups = volume.routing, _connected_ranks(volume)
    named = _regrouped(volume, volume.output, groups)
    # Smaller groups take turns over replicas differently, and the price must stay true.
    if routing.has_replicas and not np.array_equal(traffic(named), volume.traffic):
        groups = tuple(group for group in routing.groups if len(group) > 1)
        named = _regrouped(volume, volume.output, groups)
    return fitting_kinds(named)[0], groups


def _regrouped(volume: Volume, target: ShardTable, groups: Groups) -> Routing:
    old = volume.routing
    return routing_of(old.source, target, volume.input_dtype, groups, old.nodes, old.rotation)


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


def _make_an_all_reduce(reduction: Stage, gathering: Stage) -> bool:
    """Tell whether one stage reduces and the next gathers the result, in the same groups."""
    if (
        reduction.kind not in ("reduce", "reduce_scatter")
        or gathering.kind not in ("broadcast", "all_gather")
        or reduction.groups != gathering.groups
    ):
        return False
    first, second = reduction.edges[0].volume, gathering.edges[0].volume
    # A via has the narrower dtype of its step's two, and is cast only if it is fully reduced.
    if first.output_dtype != narrower(first.input_dtype, second.output_dtype):
        return False
    if first.input_dtype != second.output_dtype and first.output.op:
        return False
    return "all_reduce" in fitting_kinds(_regrouped(first, second.output, reduction.groups))
