"""Finds where the pieces of a transfer list lie in a rank's memory, in one round."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ir.dtypes import DType
from ...ir.geometry.index_sets import IndexSet, StridedRange, packed, shared_ranges, size_of, within
from ...ir.geometry.shard_table import Region, ShardTable
from ...ir.layout.layout import Shape
from ...ir.limits import MAX_PIECES, at_most
from ...ir.protocol import LARGE_PIECE_BYTES
from .program import Fill, View
from .transfers import ShardPair, TransferList

_FEW_BLOCKS = 4


class Piece(NamedTuple):
    """One range on each dim, as the input shard stores it and as the output shard does."""

    input: tuple[StridedRange, ...]
    output: tuple[StridedRange, ...]


class BufferChunk:
    """The part of every shard of a buffer that lies in one chunk, and this rank's memory for it.

    A `pipelined` buffer stores that part alone. Any other stores whole shards.
    """

    def __init__(
        self,
        table: ShardTable,
        dtype: DType,
        chunk: dict[int, list[StridedRange]],
        *,
        pipelined: bool,
    ) -> None:
        self.table, self.dtype = table, dtype
        self.chunk, self.pipelined = chunk, pipelined
        self.shards: dict[int, View] = {}
        """This rank's memory, by row."""
        self._parts: dict[tuple[int, int], IndexSet] = {}

    def region(self, row: int) -> Region:
        if not self.chunk:
            return self.table.region(row)
        return tuple(self._part(dim, n) for dim, n in enumerate(self.table.sets[row].tolist()))

    def shape(self, row: int) -> Shape:
        return tuple(map(size_of, self.region(row))) if self.pipelined else self.table.shape(row)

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

    def pieces(self, pair: ShardPair) -> list[Piece]:
        """List what two shards share in this round. Each piece takes one strided copy."""
        regions = self.input.region(pair.input_row), self.output.region(pair.output_row)
        by_dim = list(map(shared_ranges, *regions))
        check_pieces(math.prod(map(len, by_dim)))
        pieces: list[Piece] = []
        for ranges in itertools.product(*by_dim):
            piece = Piece(*zip(*ranges, strict=True)) if ranges else Piece((), ())
            if any(one.blocks > 1 for one in piece.input):
                pieces += _large_blocks(piece, self.transfers.wire.size)
            else:
                pieces.append(piece)
        return pieces

    def source(self, pair: ShardPair, piece: Piece) -> View:
        return _view_of(self.input.shards[pair.input_row], piece.input)

    def target(self, pair: ShardPair, piece: Piece) -> View:
        return _view_of(self.output.shards[pair.output_row], piece.output)

    def gaps(self) -> list[Fill]:
        """Return a fill with the identity for each output shard that its inputs do not cover."""
        shards = (self.output.shards[row] for row in self.transfers.unfilled if self.fills)
        return [Fill(shard, self.transfers.identity) for shard in shards if shard.size]


def check_pieces(count: int) -> None:
    remedy = "use coarser strides, fewer tensors or a higher memory limit"
    at_most(count, MAX_PIECES, "The number of pieces that one rank moves", remedy)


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


def _view_of(shard: View, ranges: tuple[StridedRange, ...]) -> View:
    offset, shape, strides = shard.offset, [], []
    for (start, length, blocks, step), stride in zip(ranges, shard.strides, strict=True):
        offset += start * stride
        if blocks > 1:
            shape.append(blocks)
            strides.append(step * stride)
        if length > 1:
            shape.append(length)
            strides.append(stride)
    return View(shard.memory, offset, tuple(shape) or (1,), tuple(strides) or (1,))
