"""Counts what each rank sends, receives and copies in one reshard, without listing pairs."""

from functools import cached_property

import numpy as np

from ...ir.chunks import Chunks, largest_chunk
from ...ir.dtypes import DType
from ...ir.geometry.columns import Ints, equal, ints, largest, total
from ...ir.geometry.dim_overlap import DimOverlap, dim_overlap
from ...ir.geometry.shard_table import ShardTable
from ...ir.limits import check_rank_bytes
from ...ir.routing import Routing
from ...ir.steps import Order, slowest_first, wire_dtype
from .traffic import ELEMENTS, INTER, INTRA, traffic


class Volume:
    """The elements and bytes that each rank sends, receives and copies in one reshard.

    `wire` is the dtype in which data is sent. An `adjoint` uses its routing in reverse.
    """

    def __init__(
        self,
        routing: Routing,
        input_dtype: DType,
        output_dtype: DType,
        adjoint: bool = False,
        order: Order = "C",
    ) -> None:
        self.routing, self.adjoint, self.order = routing, adjoint, order
        self.input_dtype, self.output_dtype = input_dtype, output_dtype
        self.wire = wire_dtype(routing, input_dtype, output_dtype, adjoint)
        self.input, self.output = routing.source, routing.target
        self.traffic = traffic(routing)
        if adjoint:
            self.input, self.output = self.output, self.input
            self.traffic = self.traffic[:, :, ::-1]
        self.sent, self.received = self.traffic[INTRA, ELEMENTS] + self.traffic[INTER, ELEMENTS]
        self.busiest_bytes = max(largest(self.sent), largest(self.received)) * self.wire.size
        check_rank_bytes(self.busiest_bytes)
        self.total_bytes = int(self.sent.sum()) * self.wire.size
        self.scales = not equal(routing.src_factor, 1)

    @cached_property
    def bytes(self) -> Ints:
        """The bytes by link, direction and rank."""
        return self.traffic[:, ELEMENTS] * self.wire.size

    @property
    def fan_in(self) -> int:
        """The most values that are combined into one output element."""
        return self.routing.fan_out if self.adjoint else self.routing.fan_in

    @property
    def fan_out(self) -> int:
        """The most output elements that one input element goes into."""
        return self.routing.fan_in if self.adjoint else self.routing.fan_out

    @property
    def is_identity(self) -> bool:
        """Whether every rank already holds exactly what it should, so nothing need be done."""
        return not self.total_bytes and self.routing.is_identity

    def elements(self, table: ShardTable, chunks: Chunks = ()) -> Ints:
        """Count each rank's elements of the input or the output, or bound them for one chunk."""
        size = largest_chunk(table, chunks) if chunks else table.size
        return total(table.rank, size, self.routing.ranks)

    @cached_property
    def packings(self) -> int:
        """The most times that an element is packed. Peers that want the same data share a copy."""
        ranks = self.routing.dst_rank, self.routing.src_rank
        one_shard_each = all(largest(np.bincount(side)) <= 1 for side in ranks)
        return 1 if one_shard_each and not self.adjoint else self.fan_out

    @cached_property
    def packs_both_sides(self) -> bool:
        """Whether even contiguous tensors must be both packed and unpacked."""
        return not any(side.is_contiguous(()) for side in self._cuts)

    @cached_property
    def _cuts(self) -> tuple["_Cuts", "_Cuts"]:
        """How the pieces cut the shards of the input, and those of the output."""
        source, target = self.routing.source, self.routing.target
        matrices = list(map(dim_overlap, source.partitions, target.partitions))
        held = _Cuts(source, target, matrices, [matrix.splits_a for matrix in matrices], self.order)
        wanted = _Cuts(
            target, source, matrices, [matrix.splits_b for matrix in matrices], self.order
        )
        return (wanted, held) if self.adjoint else (held, wanted)

    @cached_property
    def _packed(self) -> Ints:
        """The elements that each rank copies into send buffers, if packing is needed."""
        return ints(np.minimum(self.sent, self.elements(self.input) * self.packings))

    def packs(self, chunks: Chunks) -> bool:
        """Tell whether pieces must be copied out of a contiguous input before they travel."""
        return self.input_dtype != self.wire or not self._cuts[0].is_contiguous(chunks)

    def unpacks(self, chunks: Chunks) -> bool:
        """Tell whether pieces must be received into scratch, even for a contiguous output."""
        return not self._cuts[1].is_contiguous(chunks)

    def copied_bytes(self, input_chunks: Chunks, output_chunks: Chunks) -> Ints:
        """Count the bytes that each rank copies: what it keeps, packs, unpacks and sums.

        The arguments say how the input and the output are chunked. Pass () for a pipelined buffer.
        """
        copied = self.routing.kept
        if self.packs(input_chunks):
            copied = copied + self._packed
        computes = self.scales or self.fan_in > 1 or self.output_dtype != self.wire
        if computes or self.unpacks(output_chunks):
            copied = copied + self.received
        if self.output.op is not None and self.input.summands < self.output.summands:
            copied = np.maximum(copied, self.elements(self.output))  # gaps are filled
        return copied * self.wire.size


class _Cuts:
    """Describes how the layout `other` cuts `shards` into pieces, to tell if those are contiguous.

    `splits` says, for each dim, whether any shard is cut along it.
    """

    def __init__(
        self,
        shards: ShardTable,
        other: ShardTable,
        matrices: list[DimOverlap],
        splits: list[bool],
        order: Order,
    ) -> None:
        self._matrices = matrices
        dims = slowest_first(len(matrices), order)
        wide = (place for place, dim in enumerate(dims) if shards.partitions[dim].largest > 1)
        self._inner = dims[next(wide, len(dims)) + 1 :]
        """The dims that vary faster in memory than the leading one."""
        self._scattered = any(
            split and (dim in self._inner or other.partitions[dim].is_strided)
            for dim, split in enumerate(splits)
        )

    def is_contiguous(self, chunks: Chunks) -> bool:
        """Tell whether each piece of each chunk is contiguous in a contiguous shard."""
        return not self._scattered and all(
            cut.dim not in self._inner and self._matrices[cut.dim].longest <= cut.period
            for cut in chunks
        )
