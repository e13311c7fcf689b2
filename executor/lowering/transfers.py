"""Lists the pairs of shards between which one rank moves data, and their pieces in memory."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...ir.dtypes import DTYPES, DType, Reduction
from ...ir.geometry.columns import Ints, count_matches, firsts, key, total
from ...ir.geometry.index_sets import IndexSet, StridedRange, packed, shared_ranges, size_of, within
from ...ir.geometry.overlap import overlapping_pairs
from ...ir.geometry.shard_table import Region, ShardTable
from ...ir.layout.layout import Shape
from ...ir.limits import MAX_PIECES, at_most
from ...ir.protocol import LARGE_PIECE_BYTES, PIECES_PER_RANGE
from ...ir.routing import Routing
from ...ir.schedule import Reshard
from ...ir.steps import Order, wire_dtype
from .program import Fill, View

_FEW_BLOCKS = 4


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
    """One rank's part in a reshard. `receives` includes what the rank copies from itself."""

    receives: list[ShardPair]
    sends: list[ShardPair]
    wire: DType
    op: Reduction | None
    identity: float
    """The value of output elements that no input covers."""
    unfilled: list[int]
    """The rows of this rank's output shards that have elements which no input covers."""


def transfer_list(reshard: Reshard, rank: int) -> TransferList:
    """List what a rank sends and receives. In an adjoint, data flows backwards and is summed."""
    routing, adjoint = reshard.routing(), reshard.adjoint
    source, target = routing.source, routing.target
    pairs = _read_by(routing, rank), _read_from(routing, rank)
    srcs, dsts, elements = np.concatenate(pairs, axis=1)
    held, wanted = routing.src_row[srcs], routing.dst_row[dsts]
    held = routing.nearest_copies(held, wanted, rank)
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
    once = arrives.nonzero()[0]
    if routing.reduction(adjoint):  # the terms of one reduction cover the same elements
        once = once[firsts(key(rows[once], regions[once]))]
    covered = total(rows[once], elements[once], len(output.rank))
    unfilled = ((output.rank == rank) & (covered < output.size)).nonzero()[0].tolist()
    if adjoint:
        return TransferList(receives, sends, wire, "sum", 0, unfilled)
    identity = after.identity(target.op or "sum")
    return TransferList(receives, sends, wire, source.op, identity, unfilled)


def _read_by(routing: Routing, rank: int) -> Ints:
    """List the source, the destination and the element count of each piece that a rank gets."""
    is_local, dsts = routing.src_rank == rank, (routing.dst_rank == rank).nonzero()[0]
    is_sent = routing.sender_counts > 0
    if routing.source.is_disjoint:  # each source shard is a replica set of its own
        return np.array(_overlaps(routing, (is_sent | is_local).nonzero()[0], dsts))
    local_replica = np.full(len(routing.first_replica), -1)
    local_replica[routing.src_replica_set[is_local]] = is_local.nonzero()[0]
    reachable = routing.first_replica[is_sent | (local_replica >= 0)]
    leaders, dsts, elements = _overlaps(routing, reachable, dsts)
    sets = routing.src_replica_set[leaders]
    srcs = local_replica[sets]
    lacking = srcs < 0
    srcs[lacking] = routing.sender(sets[lacking], dsts[lacking])
    return np.array([srcs, dsts, elements])


def _read_from(routing: Routing, rank: int) -> Ints:
    """List the source, the destination and the element count of each piece that a rank sends."""
    local = routing.senders[routing.src_rank[routing.senders] == rank]
    srcs, dsts, elements = _overlaps(routing, local, (routing.dst_rank != rank).nonzero()[0])
    if routing.source.is_disjoint:
        return np.array([srcs, dsts, elements])
    sets = routing.src_replica_set[srcs]
    held = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(sets * routing.ranks + routing.dst_rank[dsts], held) == 0
    return np.array([srcs, dsts, elements])[:, lacks & (routing.sender(sets, dsts) == srcs)]


def _overlaps(routing: Routing, srcs: Ints, dsts: Ints) -> tuple[Ints, Ints, Ints]:
    left, right, elements = overlapping_pairs(
        *(routing.source, routing.src_row[srcs], routing.src_key[srcs]),
        *(routing.target, routing.dst_row[dsts], routing.dst_key[dsts]),
    )
    return srcs[left], dsts[right], elements


class Piece(NamedTuple):
    """What one strided copy moves: a range on each dim of the input and of the output shard."""

    input: tuple[StridedRange, ...]
    output: tuple[StridedRange, ...]


class IndexedPiece(NamedTuple):
    """Many small pieces that are copied together by index, as several ranges on each dim."""

    input: tuple[tuple[StridedRange, ...], ...]
    output: tuple[tuple[StridedRange, ...], ...]


class BufferChunk:
    """The part of a buffer that one round moves, and this rank's views of it.

    A `pipelined` buffer stores only that chunk, and any other stores whole shards. In Fortran
    `order`, regions, shapes and views list their dims in reverse, so that later stages can assume C
    order.
    """

    def __init__(
        self,
        table: ShardTable,
        dtype: DType,
        chunk: dict[int, list[StridedRange]],
        order: Order,
        *,
        pipelined: bool,
    ) -> None:
        self._step = 1 if order == "C" else -1
        self.table, self.dtype = table, dtype
        self.chunk, self.pipelined = chunk, pipelined
        self.shards: dict[int, View] = {}
        """This rank's view of each shard, by its row in the shard table."""
        self._parts: dict[tuple[int, int], IndexSet] = {}

    def region(self, row: int) -> Region:
        if not self.chunk:
            return self.table.region(row)[:: self._step]
        numbers = self.table.sets[row].tolist()
        return tuple(self._part(dim, n) for dim, n in enumerate(numbers))[:: self._step]

    def shape(self, row: int) -> Shape:
        if self.pipelined:
            return tuple(map(size_of, self.region(row)))
        return self.table.shape(row)[:: self._step]

    @cached_property
    def origins(self) -> dict[int, View]:
        """Where the tensor's first element would lie in each shard. Empty unless all are boxes."""
        if (corners := self.table.corners) is None:
            return {}
        own = corners[list(self.shards), :: self._step].tolist()
        return {
            row: View(memory, offset - sum(map(operator.mul, corner, strides)), (), strides)
            for (row, (memory, offset, _, strides, _)), corner in zip(
                self.shards.items(), own, strict=True
            )
        }

    def replicas(self, row: int) -> list[int]:
        """Return this rank's rows that hold the same values as a row."""
        table = self.table
        alike = (table.value_id == table.value_id[row]) & (table.rank == table.rank[row])
        rows: list[int] = alike.nonzero()[0].tolist()
        return rows

    def _part(self, dim: int, number: int) -> IndexSet:
        indices = self.table.partitions[dim].sets[number]
        if dim not in self.chunk:
            return indices
        if (dim, number) not in self._parts:
            part = within(indices, self.chunk[dim])
            self._parts[dim, number] = (
                packed(span.whole for span in part) if self.pipelined else part
            )
        return self._parts[dim, number]


class Round(NamedTuple):
    """One rank's part in one round of a reshard: its transfers, and its input and output chunks."""

    transfers: TransferList
    input: BufferChunk
    output: BufferChunk
    fills: bool
    """False if an earlier round has already filled the output's gaps."""
    known_pieces: dict[ShardPair, Sequence[Piece | IndexedPiece]]
    """A cache that the same round of all tensors with the same layouts and chunks share."""

    def pieces(self, pair: ShardPair) -> Sequence[Piece | IndexedPiece]:
        """List the pieces that a pair's input shard gives its output shard in this round."""
        if (pieces := self.known_pieces.get(pair)) is None:
            pieces = self.known_pieces[pair] = self._cut(pair)
        return pieces

    def _cut(self, pair: ShardPair) -> Sequence[Piece | IndexedPiece]:
        regions = self.input.region(pair.input_row), self.output.region(pair.output_row)
        by_dim = list(map(shared_ranges, *regions))
        check_pieces(math.prod(map(len, by_dim)))
        if _are_many_and_small(by_dim, self.transfers.wire.size) and self._only_copies(pair):
            sides = (tuple(zip(*ranges, strict=True)) for ranges in by_dim)
            return [IndexedPiece(*zip(*sides, strict=True))]
        pieces: list[Piece] = []
        for ranges in itertools.product(*by_dim):
            piece = Piece(*zip(*ranges, strict=True)) if ranges else Piece((), ())
            if any(span.blocks > 1 for span in piece.input):
                pieces += _large_blocks(piece, self.transfers.wire.size)
            else:
                pieces.append(piece)
        return pieces

    def _only_copies(self, pair: ShardPair) -> bool:
        return not self.transfers.op and pair.factor == 1 and self.input.dtype == self.output.dtype

    def source(self, pair: ShardPair, piece: Piece | IndexedPiece) -> View:
        return _view_of(self.input.shards[pair.input_row], piece.input)

    def target(self, pair: ShardPair, piece: Piece | IndexedPiece) -> View:
        return _view_of(self.output.shards[pair.output_row], piece.output)

    def gaps(self) -> list[Fill]:
        """Return a fill with the reduction's identity for each output shard that has gaps."""
        shards = (self.output.shards[row] for row in self.transfers.unfilled if self.fills)
        return [Fill(shard, self.transfers.identity) for shard in shards if shard.size]


def check_pieces(count: int) -> None:
    remedy = "use coarser strides, fewer tensors or a higher memory limit"
    at_most(count, MAX_PIECES, "The number of pieces that one rank moves", remedy)


def _are_many_and_small(by_dim: Sequence[Sequence[Sequence[StridedRange]]], width: int) -> bool:
    """Tell whether pieces far outnumber their ranges, and all are small enough to be packed."""
    counts = list(map(len, by_dim))
    if math.prod(counts) <= PIECES_PER_RANGE * max(sum(counts), 1):
        return False
    largest = math.prod(max(held.size for held, _ in ranges) for ranges in by_dim)
    return largest * width < LARGE_PIECE_BYTES


def _large_blocks(piece: Piece, element_bytes: int) -> Iterator[Piece]:
    """Split a piece that consists of a few large blocks, since each block may be contiguous."""
    dim = next((dim for dim, span in enumerate(piece.input) if span.size > 1), None)
    blocks = 1 if dim is None else piece.input[dim].blocks
    piece_bytes = math.prod(span.size for span in piece.input) * element_bytes
    if dim is None or not 1 < blocks <= min(_FEW_BLOCKS, piece_bytes // LARGE_PIECE_BYTES):
        yield piece
        return

    def one_block(ranges: tuple[StridedRange, ...], block: int) -> tuple[StridedRange, ...]:
        start, length, _, stride = ranges[dim]
        single = StridedRange(start + block * stride, length, 1, length)
        return (*ranges[:dim], single, *ranges[dim + 1 :])

    for block in range(blocks):
        yield Piece(one_block(piece.input, block), one_block(piece.output, block))


def _view_of(shard: View, ranges: Any) -> View:
    if not ranges or isinstance(ranges[0], StridedRange):
        return shard.at(ranges)
    shape = tuple(sum(span.size for span in spans) for spans in ranges)
    return shard._replace(shape=shape, ranges=ranges)
