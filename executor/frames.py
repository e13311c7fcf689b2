"""A buffer as one round sees it."""

from functools import cache

from ..ir.dtypes import DType
from ..ir.geometry.index_sets import IndexSet, StridedRange, packed, size_of, within
from ..ir.geometry.shard_table import Region, ShardTable
from .program import Shape, View


class Frame:
    """The part of every shard that lies in a round's window, and this rank's memory for it.

    A `compact` buffer holds that part alone. Any other holds whole shards.
    """

    def __init__(
        self,
        table: ShardTable,
        dtype: DType,
        chunk_ranges: dict[int, list[StridedRange]],
        *,
        compact: bool,
    ) -> None:
        self.table, self.dtype, self.chunk_ranges, self.compact = (
            table,
            dtype,
            chunk_ranges,
            compact,
        )
        self.shards: dict[int, View] = {}
        self.region = cache(self._block)
        self._part = cache(self._part_of)

    def _block(self, row: int) -> Region:
        if not self.chunk_ranges:
            return self.table.region(row)
        return tuple(self._part(dim, n) for dim, n in enumerate(self.table.sets[row].tolist()))

    def shape(self, row: int) -> Shape:
        return tuple(map(size_of, self.region(row))) if self.compact else self.table.shape(row)

    def _part_of(self, dim: int, number: int) -> IndexSet:
        indices = self.table.partitions[dim].sets[number]
        if dim not in self.chunk_ranges:
            return indices
        part = within(indices, self.chunk_ranges[dim])
        return packed(span.whole for span in part) if self.compact else part
