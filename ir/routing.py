"""Who sends which piece to whom, as it follows from a step's layouts, groups and rotation.

The rules here are part of the plan format. Changing one needs a new format version.
"""

from functools import cached_property
from itertools import chain

import numpy as np

from .caches import cached
from .dtypes import DType, Reduction
from .geometry.columns import (
    Floats,
    Ints,
    distinct,
    equal,
    firsts,
    in_order,
    ints,
    key,
    label,
    largest,
    places_in,
    total,
)
from .geometry.overlap import overlap_totals, overlapping_pairs
from .geometry.shard_table import Place, ShardTable
from .topology import NodeMap, node_of

Groups = tuple[tuple[int, ...], ...]


class Routing:
    """Matches source shards to destination shards, without listing pairs of ranks.

    The `src_*` arrays have an entry for each source shard that is read, and the `dst_*` arrays one
    for each target shard. Two shards can exchange data only if their keys are equal, which means
    the same group of ranks and the same target summand. A rank in no group only reads from itself.

    Source shards with the same key, region and summand form a replica set. A destination reads from
    every replica set that it overlaps, using the replica on its rank if there is one. Otherwise,
    destinations take the replicas round-robin, preferring those on their node. A destination's
    place in that order is its turn, and `rotation` is the number of the first turn.
    """

    def __init__(
        self,
        source: ShardTable,
        target: ShardTable,
        dtype: DType,
        groups: Groups,
        nodes: NodeMap | None = None,
        rotation: int = 0,
    ) -> None:
        self.source, self.target, self.groups = source, target, groups
        members = np.fromiter(chain.from_iterable(groups), np.int64)
        sizes = np.fromiter(map(len, groups), np.int64, len(groups))
        self.ranks = max(source.rank_bound, target.rank_bound, largest(members) + 1)
        self.group_of = np.arange(len(groups), len(groups) + self.ranks)
        """Each rank's group. A rank in no group has a unique number from len(groups) up."""
        self.group_of[members] = np.arange(len(groups)).repeat(sizes)
        self.rotation, self.nodes, self.node = rotation, nodes, node_of(nodes, self.ranks)

        self._shards = shards = _shards_of(source, target, dtype)
        self.src_row, self.src_rank = shards.src_row, shards.src_rank
        self.src_summand, self.src_factor = shards.src_summand, shards.src_factor
        self.dst_row, self.dst_rank = shards.dst_row, shards.dst_rank
        self.dst_summand = shards.dst_summand
        self.src_key, self.dst_key = self.group_of[self.src_rank], self.group_of[self.dst_rank]
        if target.summands > 1:
            self.src_key = self.src_key * target.summands + self.src_summand
            self.dst_key = self.dst_key * target.summands + self.dst_summand

        self.src_replica_set = self.first_replica = np.arange(len(self.src_row))
        """Each source shard's replica set, and one source shard of each replica set."""
        self.senders = shards.senders
        """The source shards that are not private, in order of replica set."""
        if not source.is_disjoint:
            self.src_replica_set = label(key(self.src_key, source.value_id[self.src_row]))
            self.first_replica = firsts(self.src_replica_set)
            self.senders = self.senders[in_order(self.src_replica_set[self.senders])]
        replica_sets = self.src_replica_set[self.senders]
        self.sender_counts = np.bincount(replica_sets, minlength=len(self.first_replica))
        self._first_sender = self.sender_counts.cumsum() - self.sender_counts
        self.has_replicas = largest(self.sender_counts) > 1
        """Whether any destination may have a choice of senders."""

    @cached_property
    def dst_turn(self) -> Ints:
        """Each destination's round-robin index over the replicas in its group."""
        return self._turns(self.dst_key)

    def _turns(self, keys: Ints) -> Ints:
        """Number the destinations that share a key, starting from `rotation`.

        They are sorted by region, with the source's most finely split dim first. Destinations that
        read the same replica sets then get consecutive numbers, and so different replicas.
        """
        partitions = self.source.partitions
        finest_first = sorted(range(len(partitions)), key=lambda dim: -len(partitions[dim].sizes))
        sets = (self.target.sets[:, dim][self.dst_row] for dim in finest_first)
        return places_in(in_order(key(keys, *sets)), keys) + self.rotation

    def sender_anywhere(self, replica_sets: Ints, dsts: Ints) -> Ints:
        """Return the source shard that each destination reads round-robin, ignoring locality."""
        place = self._first_sender[replica_sets]
        if self.has_replicas:
            place += self.dst_turn[dsts] % self.sender_counts[replica_sets]
        return ints(self.senders[place])

    def sender(self, replica_sets: Ints, dsts: Ints) -> Ints:
        """Return the source shard that each destination reads, preferring those on its node."""
        chosen = self.sender_anywhere(replica_sets, dsts)
        if self.has_replicas and self.spans_nodes:
            senders, keys, turns = self._senders_by_node
            wanted = replica_sets * self.ranks + self.node[self.dst_rank[dsts]]
            start = np.searchsorted(keys, wanted)
            count = np.searchsorted(keys, wanted, "right") - start
            near = count > 0
            chosen[near] = senders[start[near] + turns[dsts[near]] % count[near]]
        return chosen

    @cached_property
    def spans_nodes(self) -> bool:
        """Whether any group has ranks on several nodes."""
        if self.nodes is None:
            return False
        node_of_group = np.empty(len(self.groups) + self.ranks, np.int64)
        node_of_group[self.group_of] = self.node
        return not equal(node_of_group[self.group_of], self.node)

    @cached_property
    def _senders_by_node(self) -> tuple[Ints, Ints, Ints]:
        """Return the arrays with which `sender` picks a replica on the destination's own node.

        They are the source shards sorted by replica set and node, their sort keys, and each
        destination's round-robin index among the destinations of its group on its node.
        """
        senders = self.senders
        keys = self.src_replica_set[senders] * self.ranks + self.node[self.src_rank[senders]]
        order = in_order(keys)
        return senders[order], keys[order], self._turns(key(self.dst_key, self.node[self.dst_rank]))

    @property
    def local_overlaps(self) -> tuple[Ints, Ints, Ints]:
        """The overlaps within a rank, as arrays of source shard, destination and element count."""
        return self._shards.local_overlaps

    def nearest_copies(self, held: Ints, wanted: Ints, rank: int) -> Ints:
        """Choose among the copies that a rank has of a source row, for pairs of table rows.

        Returns `held`, with each row replaced by a copy that is stored just where the rank's target
        row wants it, if there is one. A run in place then has nothing to do for that pair.
        """
        source, target = self.source, self.target
        if len(source.read) == len(source.live):
            return held
        copies = {
            (source.region_id.item(place.row), _origin(source, place)): place.row
            for place in source.places_of(rank)
        }
        origins = {place.row: _origin(target, place) for place in target.places_of(rank)}
        held = held.copy()
        for pair in np.flatnonzero((source.rank[held] == rank) & (target.rank[wanted] == rank)):
            in_place = source.region_id.item(held[pair]), origins[wanted[pair]]
            held[pair] = copies.get(in_place, held[pair])
        return held

    @cached_property
    def kept(self) -> Ints:
        """The number of elements that each rank copies from its source shards to its targets."""
        srcs, _, elements = self.local_overlaps
        return total(self.src_rank[srcs], elements, self.ranks)

    @cached_property
    def is_identity(self) -> bool:
        """Whether every rank wants just the elements that it holds, unscaled."""
        return equal(self.src_factor, 1) and all(
            equal(total(side.rank[side.live], side.size[side.live], self.ranks), self.kept)
            for side in (self.source, self.target)
        )

    @cached_property
    def available(self) -> tuple[Ints, Ints]:
        """For each destination, how many elements and replica sets its group can send it."""
        srcs = self.first_replica[self.sender_counts > 0]
        return overlap_totals(
            *(self.target, self.dst_row, self.dst_key),
            *(self.source, self.src_row[srcs], self.src_key[srcs]),
        )

    @property
    def fan_in(self) -> int:
        """The largest number of source summands that are combined into one target element."""
        return self._shards.fan_in

    @property
    def fan_out(self) -> int:
        """The largest number of destination shards that hold the same element."""
        return self._shards.fan_out

    def reduction(self, adjoint: bool = False) -> Reduction | None:
        """Return the operation that combines values, or None. An adjoint sums over replicas."""
        if adjoint:
            return "sum" if self.fan_out > 1 else None
        return self.source.op if self.fan_in > 1 else None


def _origin(table: ShardTable, place: Place) -> tuple[int, ...]:
    """Return a row's local tensor, and where the whole tensor's first element would lie in it."""
    corner = (indices[0].whole.start if indices else 0 for indices in table.region(place.row))
    return place.shard, *(at - start for at, start in zip(place.offsets, corner, strict=True))


# Naming a step, verifying it and lowering it ask for the same routing in turn.
routing_of = cached(16)(Routing)


class _Shards:
    """The part of a routing that does not depend on its groups, so that it can be shared."""

    def __init__(self, source: ShardTable, target: ShardTable, dtype: DType) -> None:
        self.source, self.target = source, target
        self.src_row, self.src_summand, self.src_factor = _contributions(source, target, dtype)
        self.src_rank = source.rank[self.src_row]
        self.senders = source.can_send[self.src_row].nonzero()[0]
        self.dst_row = target.live
        self.dst_rank, self.dst_summand = target.rank[self.dst_row], target.summand[self.dst_row]

    @cached_property
    def local_overlaps(self) -> tuple[Ints, Ints, Ints]:
        src_keys, dst_keys, summands = self.src_rank, self.dst_rank, self.target.summands
        if summands > 1:
            src_keys = src_keys * summands + self.src_summand
            dst_keys = dst_keys * summands + self.dst_summand
        return overlapping_pairs(
            self.source, self.src_row, src_keys, self.target, self.dst_row, dst_keys
        )

    @cached_property
    def fan_in(self) -> int:
        if self.source.op is None:
            return 1
        result = label(key(self.src_summand, self.source.region_id[self.src_row]))
        once = self.source.first_of_each_value(self.src_row, self.src_summand)
        return max(largest(np.bincount(result[once])), 1)

    @cached_property
    def fan_out(self) -> int:
        if self.target.is_disjoint:
            return 1
        return max(largest(np.bincount(self.target.region_id[self.dst_row])), 1)


_shards_of = cached(16)(_Shards)


def _contributions(
    source: ShardTable, target: ShardTable, dtype: DType
) -> tuple[Ints, Ints, Floats]:
    """Return the source rows that are read, the target summand each goes into, and its factor.

    The factors keep the total right when a value is divided among summands, or averaged.
    """
    rows = source.read
    weight = source.weights[source.summand[rows]]
    if target.op is None:
        return rows, np.zeros(len(rows), np.int64), weight / source.denominator

    # A value goes into the summands of the ranks that hold it, so that it need not move.
    summand_of = np.full(max(source.rank_bound, target.rank_bound), -1)
    if source.op is None or np.array_equal(distinct(source.rank), distinct(target.rank)):
        summand_of[target.rank] = target.summand
    into = summand_of[source.rank[rows]]
    # A value that no rank of the target holds goes into one summand, round robin.
    value = label(source.value_id[rows])
    must_move = total(value, into >= 0, len(rows))[value] == 0
    in_turn = (source.summand if source.op else source.region_id)[rows] % target.summands
    into = np.where(must_move, in_turn, into)

    # An integer, or a factor of a product, cannot be divided, so the lowest summand takes it all.
    if target.op == "product" or (target.op == "sum" and not dtype.divisible):
        lowest = np.full(len(rows), target.summands)
        np.minimum.at(lowest, value[into >= 0], into[into >= 0])
        into = np.where(into == lowest[value], into, -1)
    used = into >= 0
    rows, weight, value, into = rows[used], weight[used], value[used], into[used]
    if target.op != "sum":
        return rows, into, np.ones(len(rows))
    once = firsts(key(value, into))
    shared_weight = np.bincount(value[once], target.weights[into[once]])[value]
    return rows, into, (weight * target.denominator) / (shared_weight * source.denominator)
