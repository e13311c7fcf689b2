"""What one reshard makes each rank send, receive and copy."""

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
    """The work of one reshard, with an array entry for each rank.

    `wire` is the dtype that travels. An `adjoint` uses its routing backwards.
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
        return not self.total_bytes and self.routing.is_identity

    def elements(self, table: ShardTable, chunks: Chunks = ()) -> Ints:
        """Count what each rank has of the input or the output, at most, in one chunk."""
        size = largest_chunk(table, chunks) if chunks else table.size
        return total(table.rank, size, self.routing.ranks)

    @cached_property
    def packings(self) -> int:
        """How often an element may be packed. Peers that want the same pieces share one copy."""
        ranks = self.routing.dst_rank, self.routing.src_rank
        one_shard_each = all(largest(np.bincount(own)) <= 1 for own in ranks)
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
        """The elements that each rank packs, if it must."""
        return ints(np.minimum(self.sent, self.elements(self.input) * self.packings))

    def packs(self, chunks: Chunks) -> bool:
        """Tell whether pieces must be copied out of a contiguous input before they travel."""
        return self.input_dtype != self.wire or not self._cuts[0].is_contiguous(chunks)

    def unpacks(self, chunks: Chunks) -> bool:
        """Tell whether pieces cannot arrive in their places in a contiguous output."""
        return not self._cuts[1].is_contiguous(chunks)

    def copied_bytes(self, input_chunks: Chunks, output_chunks: Chunks) -> Ints:
        """Count the bytes that each rank copies: what it keeps, packs, unpacks and sums.

        The chunks are those that cut a buffer of whole shards. A pipelined buffer has none.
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
    """How `other` cuts shards into pieces. `splits` tells, for each dim, whether it cuts there."""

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
        """Tell whether pieces and chunks cut shards only along their leading dim, in intervals."""
        return not self._scattered and all(
            cut.dim not in self._inner and self._matrices[cut.dim].longest <= cut.period
            for cut in chunks
        )
