"""A buffer as one round sees it."""

from functools import cache

from ..ir.dtypes import DType
from ..ir.runs import IndexSet, Run, packed, size_of, within
from ..ir.tiling import Block, Tiling
from .program import Shape, View


class Frame:
    """The part of every shard that lies in a round's window, and this rank's memory for it.

    A `compact` buffer holds that part alone. Any other holds whole shards.
    """

    def __init__(
        self, tiling: Tiling, dtype: DType, window: dict[int, list[Run]], *, compact: bool
    ) -> None:
        self.tiling, self.dtype, self.window, self.compact = tiling, dtype, window, compact
        self.shards: dict[int, View] = {}
        self.block = cache(self._block)
        self._part = cache(self._part_of)

    def _block(self, row: int) -> Block:
        if not self.window:
            return self.tiling.block(row)
        return tuple(self._part(dim, n) for dim, n in enumerate(self.tiling.sets[row].tolist()))

    def shape(self, row: int) -> Shape:
        return tuple(map(size_of, self.block(row))) if self.compact else self.tiling.shape(row)

    def _part_of(self, dim: int, number: int) -> IndexSet:
        indices = self.tiling.cuts[dim].sets[number]
        if dim not in self.window:
            return indices
        part = within(indices, self.window[dim])
        return packed(span.whole for span in part) if self.compact else part
