"""What one transfer asks of each rank: traffic, copies and scratch."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..ir.chunks import Chunking, is_aligned, largest_chunk
from ..ir.dtypes import DType
from ..ir.geometry.columns import Ints, total
from ..ir.geometry.overlap import dim_overlap
from ..ir.geometry.shard_table import ShardTable
from ..ir.routing import Routing
from ..ir.steps import wire_dtype
from .traffic import ELEMENTS, traffic

ALIGNMENT_SLACK = 16


class Load:
    """Arrays have an entry for each rank, and count elements. `dtype` is that on the wire."""

    def __init__(self, routing: Routing, held_dtype: DType, wanted_dtype: DType) -> None:
        self.routing, self.held_dtype, self.wanted_dtype = routing, held_dtype, wanted_dtype
        self.dtype = dtype = wire_dtype(routing, held_dtype, wanted_dtype)
        self.traffic = traffic(routing)
        self.sent, self.received = self.traffic[:, ELEMENTS].sum(axis=0)
        self.total_bytes = int(self.sent.sum()) * dtype.size
        offers, _, elements = routing.local_overlaps
        self.kept = total(routing.src_rank[offers], elements, routing.ranks)
        self.scales = bool((routing.src_factor != 1).any())

    @cached_property
    def flow(self) -> Ints:
        """The traffic, in bytes where it has elements."""
        flow = self.traffic.copy()
        flow[:, ELEMENTS] *= self.dtype.size
        return flow

    def _held(self, table: ShardTable, slices: Sequence[Chunking] = ()) -> Ints:
        size = largest_chunk(table, slices) if slices else table.size
        return total(table.rank, size, self.routing.ranks)

    @cached_property
    def _packings(self) -> int:
        """How often one element may be packed. Ranks that want the same tile share one copy."""
        routing = self.routing
        if all(np.bincount(r).max(initial=0) <= 1 for r in (routing.dst_rank, routing.src_rank)):
            return 1
        return self._wanters

    @cached_property
    def _wanters(self) -> int:
        routing = self.routing
        return int(np.bincount(routing.target.region_id[routing.dst_row]).max(initial=1))

    @cached_property
    def _sends_whole_shards(self) -> bool:
        source, target = self.routing.source, self.routing.target
        pairs = list(zip(source.partitions, target.partitions, strict=True))
        one_row_each = np.bincount(source.rank).max(initial=0) <= 1
        return bool(one_row_each and self.held_dtype == self.dtype) and not any(
            dim_overlap(a, b).splits_a or a.is_strided or b.is_strided for a, b in pairs
        )

    def copied(self, source_slices: Sequence[Chunking], target_slices: Sequence[Chunking]) -> Ints:
        """In bytes. Slices matter only for a buffer that holds whole shards."""
        return (
            self._copied(source_slices, target_slices)
            if source_slices or target_slices
            else self._unsliced
        )

    @cached_property
    def _unsliced(self) -> Ints:
        return self._copied((), ())

    def _copied(self, source_slices: Sequence[Chunking], target_slices: Sequence[Chunking]) -> Ints:
        source, target = self.routing.source, self.routing.target
        copied = self.kept
        narrows = self.held_dtype != self.dtype
        if narrows or not _pieces_are_contiguous(source, target, source_slices):
            copied = copied + np.minimum(self.sent, self._held(source) * self._packings)
        computes = self.scales or self.routing.reduces or self.wanted_dtype != self.dtype
        if computes or not _pieces_are_contiguous(target, source, target_slices):
            copied = copied + self.received
        if target.op is not None and source.summands < target.summands:
            copied = np.maximum(copied, self._held(target))
        return copied * self.dtype.size

    def scratch_bytes(
        self, slices: Sequence[Chunking], *, first: bool, last: bool, bucketed: bool = False
    ) -> Ints:
        """A bound for one round, whatever strides the caller's tensors have.

        The input is scratch unless the transfer is `first`, and the output unless it is `last`.
        If `bucketed`, any piece may be packed with another tensor's, for each peer anew.
        """
        routing, dtype = self.routing, self.dtype
        held, wanted = self._held(routing.source, slices), self._held(routing.target, slices)
        aligned = [cut for cut in slices if is_aligned(cut, (routing.source, routing.target))]
        sent, received = self.sent, self.received
        for cut in aligned:
            sent, received = (
                n // cut.period * -(-cut.period // cut.parts) for n in (sent, received)
            )
        staged = np.minimum(received, wanted * routing.terms)
        # A shard in scratch is contiguous, so if peers get all of it, none needs packing.
        if bucketed:
            staged += np.minimum(sent, held * self._wanters)
        elif first or len(aligned) < len(slices) or not self._sends_whole_shards:
            staged += np.minimum(sent, held * self._packings)
        scratch: Ints = staged * dtype.size
        scratch += held * (not first) * self.held_dtype.size
        scratch += wanted * (not last) * self.wanted_dtype.size
        casts = self.held_dtype != self.wanted_dtype
        scratch += 2 * ALIGNMENT_SLACK * casts
        computes_aside = casts and (routing.reduces or self.scales)
        if computes_aside or (routing.reduces and dtype.accumulator != dtype):
            scratch += 2 * wanted * dtype.accumulator.size + ALIGNMENT_SLACK
        elif routing.reduces and np.ptp(routing.src_factor):
            scratch += wanted * dtype.size
        return scratch

    @property
    def changes_nothing(self) -> bool:
        sides = (self.routing.source, self.routing.target)
        return not (self.total_bytes or self.scales) and all(
            (total(s.rank[s.live], s.size[s.live], self.routing.ranks) == self.kept).all()
            for s in sides
        )


def _pieces_are_contiguous(
    shards: ShardTable, cutter: ShardTable, slices: Sequence[Chunking]
) -> bool:
    """Whether shards are cut only along their leading dim, and into single stretches."""
    periods = {cut.dim: cut.period for cut in slices}
    leading = True
    for dim, (own, other) in enumerate(zip(shards.partitions, cutter.partitions, strict=True)):
        matrix = dim_overlap(own, other)
        if matrix.splits_a and (other.is_strided or not leading):
            return False
        if dim in periods and (not leading or matrix.counts.max(initial=0) > periods[dim]):
            return False
        leading = leading and own.largest <= 1
    return True
