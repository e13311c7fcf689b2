"""A rank's transfer list: the shards that go into its own, and those that its own go into."""

from typing import NamedTuple

import numpy as np

from ...ir.dtypes import DTYPES, DType, Reduction
from ...ir.geometry.columns import Ints, count_matches, firsts, key, total
from ...ir.geometry.overlap import overlapping_pairs
from ...ir.routing import Routing
from ...ir.schedule import Reshard
from ...ir.steps import wire_dtype


class ShardPair(NamedTuple):
    """An input shard that goes into an output shard. Both ends sort pairs in this tuple's order."""

    output_row: int
    region: int
    """The input's region. Pairs with the same row and region are terms of one reduction."""
    term: int
    input_row: int
    peer: int
    factor: float


class TransferList(NamedTuple):
    """One rank's part in a reshard. `receives` includes what it takes from its own shards."""

    receives: list[ShardPair]
    sends: list[ShardPair]
    wire: DType
    op: Reduction | None
    identity: float
    """What the output holds where nothing goes into it."""
    unfilled: list[int]
    """The rank's output rows that have such gaps."""


def transfer_list(reshard: Reshard, rank: int) -> TransferList:
    """List a rank's pairs of shards. In an adjoint, each goes the other way and is summed."""
    routing, adjoint = reshard.routing(), reshard.adjoint
    source, target = routing.source, routing.target
    pairs = _read_by(routing, rank), _read_from(routing, rank)
    srcs, dsts, elements = np.concatenate(pairs, axis=1)
    held, wanted = routing.src_row[srcs], routing.dst_row[dsts]
    sender, receiver = source.rank[held], target.rank[wanted]
    order = wanted, source.region_id[held], source.summand[held], held
    if adjoint:
        sender, receiver = receiver, sender
        order = held, target.region_id[wanted], wanted, wanted
    arrives = receiver == rank
    peer = np.where(arrives, sender, receiver)
    columns = (*order, peer, routing.src_factor[srcs])
    receives, sends = (
        sorted(map(ShardPair, *(column[side].tolist() for column in columns)))
        for side in (arrives, ~arrives)
    )
    before, after = DTYPES[reshard.input.dtype], DTYPES[reshard.output.dtype]
    wire = wire_dtype(routing, before, after, adjoint)
    output, (rows, regions, *_) = source if adjoint else target, order
    # The terms of one reduction cover the same elements.
    once = np.flatnonzero(arrives)[firsts(key(rows[arrives], regions[arrives]))]
    covered = total(rows[once], elements[once], len(output.rank))
    unfilled = np.flatnonzero((output.rank == rank) & (covered < output.size)).tolist()
    if adjoint:
        return TransferList(receives, sends, wire, "sum", 0, unfilled)
    identity = after.identity(target.op or "sum")
    return TransferList(receives, sends, wire, source.op, identity, unfilled)


def _read_by(routing: Routing, rank: int) -> Ints:
    """List the source, the destination and the elements of each piece that a rank gets."""
    own_replica = np.full(len(routing.first_replica), -1)
    own = np.flatnonzero(routing.src_rank == rank)
    own_replica[routing.src_replica_set[own]] = own
    reachable = routing.first_replica[(routing.sender_counts > 0) | (own_replica >= 0)]
    leaders, dsts, elements = _meeting(routing, reachable, np.flatnonzero(routing.dst_rank == rank))
    sets = routing.src_replica_set[leaders]
    srcs = own_replica[sets]
    lacking = srcs < 0
    srcs[lacking] = routing.sender(sets[lacking], dsts[lacking])
    return np.array([srcs, dsts, elements])


def _read_from(routing: Routing, rank: int) -> Ints:
    """List the same for each piece that another rank reads from this one."""
    own = routing.senders[routing.src_rank[routing.senders] == rank]
    srcs, dsts, elements = _meeting(routing, own, np.arange(len(routing.dst_rank)))
    sets = routing.src_replica_set[srcs]
    held = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(sets * routing.ranks + routing.dst_rank[dsts], held) == 0
    return np.array([srcs, dsts, elements])[:, lacks & (routing.sender(sets, dsts) == srcs)]


def _meeting(routing: Routing, srcs: Ints, dsts: Ints) -> tuple[Ints, Ints, Ints]:
    left, right, elements = overlapping_pairs(
        *(routing.source, routing.src_row[srcs], routing.src_key[srcs]),
        *(routing.target, routing.dst_row[dsts], routing.dst_key[dsts]),
    )
    return srcs[left], dsts[right], elements
