"""One rank's part in a routing: whom it deals with, and where each piece lies in its shards."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..ir.geometry.columns import Ints
from ..ir.geometry.index_sets import StridedRange, shared_ranges
from ..ir.geometry.shard_table import Region
from ..ir.limits import MAX_PIECES, at_most
from ..ir.routing import Routing
from ..ir.steps import LARGE_PIECE_BYTES
from .program import View

_FEW_BLOCKS = 4


class Deal(NamedTuple):
    """A shard that goes into another. Both ends list their deals in this tuple's order."""

    wanted_row: int
    tile: int
    term: int
    held_row: int
    peer: int
    factor: float
    elements: int


class Deals(NamedTuple):
    """What goes into a rank's shards, from its own too, and what it sends to others."""

    incoming: list[Deal]
    outgoing: list[Deal]


class Piece(NamedTuple):
    """One run on each dim, as the source shard keeps it and as the target shard does."""

    held: tuple[StridedRange, ...]
    wanted: tuple[StridedRange, ...]


def deals_of(routing: Routing, rank: int, transposed: bool) -> Deals:
    """Transposed, every piece goes back where it came from, and is summed there."""
    source, target = routing.source, routing.target
    pairs = [np.zeros((2, 0), np.int64), *_served(routing, rank), *_serving(routing, rank)]
    offers, needs = np.concatenate(pairs, axis=1)
    held, wanted = routing.src_row[offers], routing.dst_row[needs]
    sender, receiver = source.rank[held], target.rank[wanted]
    order = wanted, source.region_id[held], source.summand[held], held
    if transposed:
        sender, receiver = receiver, sender
        order = held, target.region_id[wanted], wanted, wanted
    arrives = receiver == rank
    peer = np.where(arrives, sender, receiver)
    columns = (*order, peer, routing.src_factor[offers], routing.shared(offers, needs))
    return Deals(
        *(sorted(map(Deal, *(c[side].tolist() for c in columns))) for side in (arrives, ~arrives))
    )


def _served(routing: Routing, rank: int) -> Iterator[Ints]:
    """The offers that serve a rank's needs, its own included, over those needs."""
    own_offer = np.full(len(routing.first_replica), -1)
    mine = np.flatnonzero(routing.src_rank == rank)
    own_offer[routing.src_replica_set[mine]] = mine
    reachable = (routing.sender_counts > 0) | (own_offer >= 0)
    stock_channel = routing.src_key[routing.first_replica]
    for need in np.flatnonzero(routing.dst_rank == rank).tolist():
        stocks = np.flatnonzero(reachable & (stock_channel == routing.dst_key[need]))
        stocks = stocks[
            routing.shared(routing.first_replica[stocks], np.full_like(stocks, need)) > 0
        ]
        offers = own_offer[stocks]
        lacking = stocks[offers < 0]
        offers[offers < 0] = routing.sender(lacking, np.full_like(lacking, need))
        yield np.array([offers, np.full_like(offers, need)])


def _serving(routing: Routing, rank: int) -> Iterator[Ints]:
    """A rank's offers, over the needs of others that they serve."""
    lending = routing.senders
    for offer in lending[routing.src_rank[lending] == rank].tolist():
        stock = routing.src_replica_set[offer]
        needs = np.flatnonzero(routing.dst_key == routing.src_key[offer])
        needs = needs[routing.shared(np.full_like(needs, offer), needs) > 0]
        needs = needs[routing.sender(np.full_like(needs, stock), needs) == offer]
        holders = routing.src_rank[routing.src_replica_set == stock]
        needs = needs[~np.isin(routing.dst_rank[needs], holders)]
        yield np.array([np.full_like(needs, offer), needs])


def check_pieces(count: int) -> None:
    remedy = "use coarser strides, fewer tensors or a higher memory limit"
    at_most(count, MAX_PIECES, "The number of pieces that one rank moves", remedy)


def pieces_of(held: Region, wanted: Region, element_bytes: int) -> list[Piece]:
    """What two shards share. Each piece takes one strided copy."""
    pieces: list[Piece] = []
    by_dim = list(map(shared_ranges, held, wanted))
    check_pieces(math.prod(map(len, by_dim)))
    for places in itertools.product(*by_dim):
        piece = Piece(*zip(*places, strict=True)) if places else Piece((), ())
        if any(run.blocks > 1 for run in piece.held):
            pieces += _large_blocks(piece, element_bytes)
        else:
            pieces.append(piece)
    return pieces


def _large_blocks(piece: Piece, element_bytes: int) -> Iterator[Piece]:
    """Take apart a piece whose leading dim has a few large blocks, as each may be contiguous."""
    dim = next((dim for dim, run in enumerate(piece.held) if run.size > 1), None)
    blocks = 1 if dim is None else piece.held[dim].blocks
    piece_bytes = math.prod(run.size for run in piece.held) * element_bytes
    if dim is None or not 1 < blocks <= min(_FEW_BLOCKS, piece_bytes // LARGE_PIECE_BYTES):
        yield piece
        return

    def one_block(runs: tuple[StridedRange, ...], block: int) -> tuple[StridedRange, ...]:
        start, length, _, stride = runs[dim]
        return (
            *runs[:dim],
            StridedRange(start + block * stride, length, 1, length),
            *runs[dim + 1 :],
        )

    for block in range(blocks):
        yield Piece(one_block(piece.held, block), one_block(piece.wanted, block))


def view_of(shard: View, runs: tuple[StridedRange, ...]) -> View:
    offset, shape, strides = shard.offset, [], []
    for (start, length, blocks, step), stride in zip(runs, shard.strides, strict=True):
        offset += start * stride
        if blocks > 1:
            shape.append(blocks)
            strides.append(step * stride)
        if length > 1:
            shape.append(length)
            strides.append(stride)
    return View(shard.memory, offset, tuple(shape) or (1,), tuple(strides) or (1,))
