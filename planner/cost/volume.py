"""What one reshard makes each rank send, receive and copy."""

from functools import cached_property

import numpy as np

from ...ir.chunks import Chunks, largest_chunk
from ...ir.dtypes import DType
from ...ir.geometry.columns import Ints, total
from ...ir.geometry.overlap import dim_overlap
from ...ir.geometry.shard_table import ShardTable
from ...ir.routing import Routing
from ...ir.steps import wire_dtype
from .traffic import ELEMENTS, traffic


class Volume:
    """The work of one reshard, with an array entry for each rank.

    `wire` is the dtype that travels. An `adjoint` uses its routing backwards.
    """

    def __init__(
        self, routing: Routing, input_dtype: DType, output_dtype: DType, adjoint: bool = False
    ) -> None:
        self.routing, self.adjoint = routing, adjoint
        self.input_dtype, self.output_dtype = input_dtype, output_dtype
        self.wire = wire_dtype(routing, input_dtype, output_dtype, adjoint)
        self.input, self.output = routing.source, routing.target
        self.traffic = traffic(routing)
        if adjoint:
            self.input, self.output = self.output, self.input
            self.traffic = self.traffic[:, :, ::-1]
        self.sent, self.received = self.traffic[:, ELEMENTS].sum(axis=0)
        self.total_bytes = int(self.sent.sum()) * self.wire.size
        self.scales = bool((routing.src_factor != 1).any())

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
        one_shard_each = all(np.bincount(own).max(initial=0) <= 1 for own in ranks)
        return 1 if one_shard_each and not self.adjoint else self.fan_out

    @cached_property
    def packs_both_sides(self) -> bool:
        """Whether even contiguous tensors must be both packed and unpacked."""
        ends = self.input, self.output
        return not (_is_contiguous(*ends, ()) or _is_contiguous(*ends[::-1], ()))

    def copied_bytes(self, input_chunks: Chunks, output_chunks: Chunks) -> Ints:
        """Count the bytes that each rank copies: what it keeps, packs, unpacks and sums.

        The chunks are those that cut a buffer of whole shards. A pipelined buffer has none.
        """
        copied = self.routing.kept
        if self.input_dtype != self.wire or not _is_contiguous(
            self.input, self.output, input_chunks
        ):
            copied = copied + np.minimum(self.sent, self.elements(self.input) * self.packings)
        computes = self.scales or self.fan_in > 1 or self.output_dtype != self.wire
        if computes or not _is_contiguous(self.output, self.input, output_chunks):
            copied = copied + self.received
        if self.output.op is not None and self.input.summands < self.output.summands:
            copied = np.maximum(copied, self.elements(self.output))  # gaps are filled
        return copied * self.wire.size


def _is_contiguous(shards: ShardTable, other: ShardTable, chunks: Chunks) -> bool:
    """Tell whether `other` and the chunks cut shards only along their leading dim, in intervals."""
    periods = {cut.dim: cut.period for cut in chunks}
    leading = True
    for dim, (own, theirs) in enumerate(zip(shards.partitions, other.partitions, strict=True)):
        matrix = dim_overlap(own, theirs)
        if matrix.splits_a and (theirs.is_strided or not leading):
            return False
        if dim in periods and (not leading or matrix.counts.max(initial=0) > periods[dim]):
            return False
        leading = leading and own.largest <= 1
    return True
