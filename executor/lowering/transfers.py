"""A rank's transfer list: the shards that go into its own, and those that its own go into."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import DTYPES, DType, Reduction
from ...ir.geometry.columns import Ints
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
    elements: int


class TransferList(NamedTuple):
    """One rank's part in a reshard. `receives` includes what it takes from its own shards."""

    receives: list[ShardPair]
    sends: list[ShardPair]
    wire: DType
    op: Reduction | None
    identity: float
    """What the output holds where nothing goes into it."""


def transfer_list(reshard: Reshard, rank: int) -> TransferList:
    """List a rank's pairs of shards. In an adjoint, each goes the other way and is summed."""
    routing, adjoint = reshard.routing(), reshard.adjoint
    source, target = routing.source, routing.target
    pairs = [np.zeros((2, 0), np.int64), *_read_by(routing, rank), *_read_from(routing, rank)]
    srcs, dsts = np.concatenate(pairs, axis=1)
    held, wanted = routing.src_row[srcs], routing.dst_row[dsts]
    sender, receiver = source.rank[held], target.rank[wanted]
    order = wanted, source.region_id[held], source.summand[held], held
    if adjoint:
        sender, receiver = receiver, sender
        order = held, target.region_id[wanted], wanted, wanted
    arrives = receiver == rank
    peer = np.where(arrives, sender, receiver)
    columns = (*order, peer, routing.src_factor[srcs], routing.shared(srcs, dsts))
    receives, sends = (
        sorted(map(ShardPair, *(column[side].tolist() for column in columns)))
        for side in (arrives, ~arrives)
    )
    before, after = DTYPES[reshard.input.dtype], DTYPES[reshard.output.dtype]
    wire = wire_dtype(routing, before, after, adjoint)
    if adjoint:
        return TransferList(receives, sends, wire, "sum", 0)
    return TransferList(receives, sends, wire, source.op, after.identity(target.op or "sum"))


def _read_by(routing: Routing, rank: int) -> Iterator[Ints]:
    """Yield the (source, destination) pairs for each of a rank's destinations."""
    own_replica = np.full(len(routing.first_replica), -1)
    own = np.flatnonzero(routing.src_rank == rank)
    own_replica[routing.src_replica_set[own]] = own
    reachable = (routing.sender_counts > 0) | (own_replica >= 0)
    keys = routing.src_key[routing.first_replica]
    for dst in np.flatnonzero(routing.dst_rank == rank).tolist():
        sets = np.flatnonzero(reachable & (keys == routing.dst_key[dst]))
        sets = sets[routing.shared(routing.first_replica[sets], np.full_like(sets, dst)) > 0]
        srcs = own_replica[sets]
        lacking = sets[srcs < 0]
        srcs[srcs < 0] = routing.sender(lacking, np.full_like(lacking, dst))
        yield np.array([srcs, np.full_like(srcs, dst)])


def _read_from(routing: Routing, rank: int) -> Iterator[Ints]:
    """Yield the (source, destination) pairs in which other ranks read a rank's source shards."""
    senders = routing.senders
    for src in senders[routing.src_rank[senders] == rank].tolist():
        replica_set = routing.src_replica_set[src]
        dsts = np.flatnonzero(routing.dst_key == routing.src_key[src])
        dsts = dsts[routing.shared(np.full_like(dsts, src), dsts) > 0]
        dsts = dsts[routing.sender(np.full_like(dsts, replica_set), dsts) == src]
        holders = routing.src_rank[routing.src_replica_set == replica_set]
        dsts = dsts[~np.isin(routing.dst_rank[dsts], holders)]
        yield np.array([np.full_like(dsts, src), dsts])
