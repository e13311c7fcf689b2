"""Finds where the pieces of a transfer list lie in a rank's memory, in one round."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...ir.dtypes import DType
from ...ir.geometry.index_sets import IndexSet, StridedRange, packed, shared_ranges, size_of, within
from ...ir.geometry.shard_table import Region, ShardTable
from ...ir.layout.layout import Shape
from ...ir.limits import MAX_PIECES, at_most
from ...ir.protocol import LARGE_PIECE_BYTES, PIECES_PER_RANGE
from ...ir.steps import Order
from .program import Fill, View
from .transfers import ShardPair, TransferList

_FEW_BLOCKS = 4


class Piece(NamedTuple):
    """One range on each dim, as the input shard stores it and as the output shard does."""

    input: tuple[StridedRange, ...]
    output: tuple[StridedRange, ...]


class IndexedPiece(NamedTuple):
    """Several ranges on each dim, which would make very many small pieces."""

    input: tuple[tuple[StridedRange, ...], ...]
    output: tuple[tuple[StridedRange, ...], ...]


class BufferChunk:
    """The part of every shard of a buffer that lies in one chunk, and this rank's memory for it.

    A `pipelined` buffer stores that part alone. Any other stores whole shards. In Fortran
    `order`, regions, shapes and views list their dims in reverse, so all that follows is as in C.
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
        """This rank's memory, by row."""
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

    def _part(self, dim: int, number: int) -> IndexSet:
        indices = self.table.partitions[dim].sets[number]
        if dim not in self.chunk:
            return indices
        if (dim, number) not in self._parts:
            part = within(indices, self.chunk[dim])
            self._parts[dim, number] = packed(one.whole for one in part) if self.pipelined else part
        return self._parts[dim, number]


class Round(NamedTuple):
    """One round of one reshard, on one rank."""

    transfers: TransferList
    input: BufferChunk
    output: BufferChunk
    fills: bool
    """False if an earlier round has already filled the output's gaps."""

    def pieces(self, pair: ShardPair) -> Sequence[Piece | IndexedPiece]:
        """List what two shards share in this round. Each piece takes one copy."""
        regions = self.input.region(pair.input_row), self.output.region(pair.output_row)
        by_dim = list(map(shared_ranges, *regions))
        check_pieces(math.prod(map(len, by_dim)))
        if _are_many_and_small(by_dim, self.transfers.wire.size) and self._only_copies(pair):
            sides = (tuple(zip(*ranges, strict=True)) for ranges in by_dim)
            return [IndexedPiece(*zip(*sides, strict=True))]
        pieces: list[Piece] = []
        for ranges in itertools.product(*by_dim):
            piece = Piece(*zip(*ranges, strict=True)) if ranges else Piece((), ())
            if any(one.blocks > 1 for one in piece.input):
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
        """Return a fill with the identity for each output shard that its inputs do not cover."""
        shards = (self.output.shards[row] for row in self.transfers.unfilled if self.fills)
        return [Fill(shard, self.transfers.identity) for shard in shards if shard.size]


def check_pieces(count: int) -> None:
    remedy = "use coarser strides, fewer tensors or a higher memory limit"
    at_most(count, MAX_PIECES, "The number of pieces that one rank moves", remedy)


def _are_many_and_small(by_dim: Sequence[Sequence[Sequence[StridedRange]]], width: int) -> bool:
    """Tell whether pieces far outnumber their ranges, and none would be a message of its own."""
    counts = list(map(len, by_dim))
    if math.prod(counts) <= PIECES_PER_RANGE * max(sum(counts), 1):
        return False
    largest = math.prod(max(held.size for held, _ in ranges) for ranges in by_dim)
    return largest * width < LARGE_PIECE_BYTES


def _large_blocks(piece: Piece, element_bytes: int) -> Iterator[Piece]:
    """Take apart a piece whose leading dim has a few large blocks, as each may be contiguous."""
    dim = next((dim for dim, one in enumerate(piece.input) if one.size > 1), None)
    blocks = 1 if dim is None else piece.input[dim].blocks
    piece_bytes = math.prod(one.size for one in piece.input) * element_bytes
    if dim is None or not 1 < blocks <= min(_FEW_BLOCKS, piece_bytes // LARGE_PIECE_BYTES):
        yield piece
        return

    def one_block(ranges: tuple[StridedRange, ...], block: int) -> tuple[StridedRange, ...]:
        start, length, _, stride = ranges[dim]
        own = StridedRange(start + block * stride, length, 1, length)
        return (*ranges[:dim], own, *ranges[dim + 1 :])

    for block in range(blocks):
        yield Piece(one_block(piece.input, block), one_block(piece.output, block))


def _view_of(shard: View, ranges: Any) -> View:
    if not ranges or isinstance(ranges[0], StridedRange):
        return shard.at(ranges)
    shape = tuple(sum(one.size for one in own) for own in ranges)
    return shard._replace(shape=shape, ranges=ranges)
