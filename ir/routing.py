"""Who sends which piece to whom, as it follows from a step's layouts, groups and rotation."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np

from .dtypes import DType
from .geometry.columns import (
    Floats,
    Ints,
    firsts,
    ints,
    join,
    key,
    label,
    places,
    shared_keys,
    total,
)
from .geometry.overlap import overlap, overlap_totals
from .geometry.shard_table import ShardTable
from .nodes import NodeMap, node_of

Groups = Sequence[Sequence[int]]


class Routing:
    """Two tables, offers and needs, that meet in channels. No pair of ranks is listed.

    An offer is a source row put towards one summand of the target, and a need is a target row.
    A channel is one group's traffic for one target summand; a rank in no group is on its own.
    Offers of the same tile and summand in a channel are replicas, and form a stock. A need draws
    on every stock in its channel that it overlaps: from its own rank if that has the stock, else
    from the replica that its ticket picks, among those on its own node if there are any.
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
        self.source, self.target = source, target
        members = np.fromiter(chain.from_iterable(groups), np.int64)
        self.ranks = max(source.rank_bound, target.rank_bound, int(members.max(initial=0)) + 1)
        self.members, self.groups = groups, len(groups)
        self.group_of = len(groups) + np.arange(self.ranks)
        self.group_of[members] = np.repeat(np.arange(len(groups)), ints(list(map(len, groups))))

        self.src_row, self.src_summand, self.src_factor = _offers(source, target, dtype)
        self.src_rank = source.rank[self.src_row]
        self.src_key = self.group_of[self.src_rank] * target.summands + self.src_summand
        self.src_replica_set = label(
            key(self.src_key, source.region_id[self.src_row], source.summand[self.src_row])
        )
        self.first_replica = firsts(self.src_replica_set)
        lending = source.can_send[self.src_row].nonzero()[0]
        self.senders = lending[self.src_replica_set[lending].argsort(kind="stable")]
        self.sender_counts = total(self.src_replica_set[lending], 1, len(self.first_replica))
        self._stock_start = np.cumsum(self.sender_counts) - self.sender_counts

        self.dst_row = target.live
        self.dst_rank = target.rank[self.dst_row]
        self.dst_summand = target.summand[self.dst_row]
        self.dst_key = self.group_of[self.dst_rank] * target.summands + self.dst_summand
        self.rotation = rotation
        self.nodes, self.node = nodes, node_of(nodes, self.ranks)

    @cached_property
    def dst_turn(self) -> Ints:
        return self._tickets(self.dst_key)

    def _tickets(self, queue: Ints) -> Ints:
        """Needs that draw on the same stocks get neighbouring tickets, and so other replicas."""
        finest_first = sorted(
            range(len(self.source.partitions)),
            key=lambda dim: -len(self.source.partitions[dim].sets),
        )
        sets = self.target.sets[self.dst_row].T[finest_first]
        order = key(queue, *sets).argsort(kind="stable")
        tickets = np.empty_like(order)
        tickets[order] = places(queue[order]) + self.rotation
        return tickets

    def sender_anywhere(self, stocks: Ints, needs: Ints) -> Ints:
        """The offer that serves each need from each stock, if its own node has none."""
        replica = self.dst_turn[needs] % self.sender_counts[stocks]
        return self.senders[self._stock_start[stocks] + replica]

    def sender(self, stocks: Ints, needs: Ints) -> Ints:
        """The offer that serves each need from each stock, unless the need's rank has it."""
        lenders = self.sender_anywhere(stocks, needs)
        if self.nodes is not None:
            offers, depots, tickets = self._by_node
            depot = stocks * self.ranks + self.node[self.dst_rank[needs]]
            start = np.searchsorted(depots, depot)
            count = np.searchsorted(depots, depot, "right") - start
            near = count > 0
            lenders[near] = offers[start[near] + tickets[needs[near]] % count[near]]
        return lenders

    @cached_property
    def _by_node(self) -> tuple[Ints, Ints, Ints]:
        """Lending offers in order of stock and node, those keys, and tickets within a node."""
        offers = self.senders
        depots = self.src_replica_set[offers] * self.ranks + self.node[self.src_rank[offers]]
        order = np.argsort(depots, kind="stable")
        tickets = self._tickets(key(self.dst_key, self.node[self.dst_rank]))
        return offers[order], depots[order], tickets

    def shared(self, offers: Ints, needs: Ints) -> Ints:
        return overlap(self.source, self.src_row[offers], self.target, self.dst_row[needs])

    @cached_property
    def local_overlaps(self) -> tuple[Ints, Ints, Ints]:
        """The offers that serve needs of their own rank, those needs, and the elements."""
        offers, needs = join(
            *shared_keys([self.src_rank, self.src_summand], [self.dst_rank, self.dst_summand])
        )
        elements = self.shared(offers, needs)
        return offers[elements > 0], needs[elements > 0], elements[elements > 0]

    @cached_property
    def available(self) -> tuple[Ints, Ints]:
        """For each need, the elements and the stocks on loan that it overlaps in its channel."""
        offers = self.first_replica[self.sender_counts > 0]
        return overlap_totals(
            *(self.target, self.dst_row, self.dst_key),
            *(self.source, self.src_row[offers], self.src_key[offers]),
        )

    @cached_property
    def terms(self) -> int:
        """The most summands of an element that end up in one."""
        if self.source.op is None:
            return 1
        meeting = label(key(self.src_summand, self.source.region_id[self.src_row]))
        once = firsts(key(meeting, self.source.summand[self.src_row]))
        return int(np.bincount(meeting[once]).max(initial=1))

    @property
    def reduces(self) -> bool:
        return self.terms > 1


# Naming a step, verifying it and lowering it ask for the same routing in turn.
routing_of = lru_cache(maxsize=16)(Routing)


def _offers(source: ShardTable, target: ShardTable, dtype: DType) -> tuple[Ints, Ints, Floats]:
    """The source rows on offer, the target summand that each goes into, and its factor."""
    rows = source.live
    weight = source.weights[source.summand[rows]]
    if target.op is None:
        return rows, np.zeros_like(rows), weight / source.denominator

    # A value goes into the summands of the ranks that hold it, so that it need not move.
    summand_of = np.full(max(source.rank_bound, target.rank_bound), -1)
    if source.op is None or set(source.rank.tolist()) == set(target.rank.tolist()):
        summand_of[target.rank] = target.summand
    into = summand_of[source.rank[rows]]
    value = label(key(source.region_id[rows], source.summand[rows]))
    homeless = total(value, into >= 0, len(rows))[value] == 0
    in_turn = (source.summand if source.op else source.region_id)[rows] % target.summands
    into = np.where(homeless, in_turn, into)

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
