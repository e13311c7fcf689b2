"""Emits one-sided reads, for a source that runs no program, such as another job or files.

Tensors with the same layouts and dtype share one list of pieces, so the work here does not grow
with the number of tensors.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import DType
from ...ir.geometry.columns import Flags, Ints, ints, places
from ...ir.geometry.index_sets import IndexSet, shared_ranges
from ...ir.geometry.strided_copies import StridedView, position_of
from ...ir.layout.layout import shard_table
from ...ir.plan import Plan
from ...ir.verify import proven
from .transfers import check_pieces, transfer_list

_PEERS_AT_ONCE = 16


class Pieces(NamedTuple):
    """A table of boxes to read. Each field is an array with a row for each piece."""

    peer: Ints
    shard: Ints
    """Which of the peer's shards the piece lies in."""
    offset: Ints
    strides: Ints
    """With `offset`, where it lies in that shard, if the shard is stored row by row."""
    box: Ints
    """Which of this rank's boxes it goes into."""
    box_shape: Ints
    corner: Ints
    size: Ints

    def take(self, rows: Ints | Flags | slice) -> "Pieces":
        return Pieces(*(column[rows] for column in self))

    @property
    def elements(self) -> Ints:
        return ints(self.size.prod(axis=1))


class Read(NamedTuple):
    """A batch that fetches the same pieces of several tensors. The pieces are sorted by peer."""

    tensors: Ints
    pieces: Pieces
    dtype: DType
    is_packed: bool
    """Whether the pieces are so small that those from one peer should share a message."""

    @property
    def total_bytes(self) -> int:
        return int(self.pieces.elements.sum()) * len(self.tensors) * self.dtype.size


def pieces_of(
    plan: Plan, rank: int, stored: Callable[[int, int], tuple[int, StridedView]]
) -> Pieces:
    """List the pieces that a rank gets in a one-step plan whose source is not partial.

    For a peer and a shard of the plan, `stored` gives the peer's real shard and the view of it.
    """
    (reshard,) = proven(plan).reshards
    source, target = (shard_table(end.layout) for end in (reshard.input, reshard.output))
    shard_of, shapes = places(source.rank).tolist(), target.shapes_of(rank)
    place_of = {place.row: place for place in target.places_of(rank)}
    rows: list[tuple[object, ...]] = []
    for pair in transfer_list(reshard, rank).receives:
        regions = source.region(pair.input_row), target.region(pair.output_row)
        by_dim, (_, box, offsets, _) = list(map(_runs, *regions)), place_of[pair.output_row]
        check_pieces(len(rows) + math.prod(map(len, by_dim)))
        shard, (_, strides, first) = stored(pair.peer, shard_of[pair.input_row])
        for runs in product(*by_dim):
            held, wanted, size = ([run[field] for run in runs] for field in range(3))
            corner = [start + skip for start, skip in zip(wanted, offsets, strict=True)]
            offset = first + position_of(held, strides)
            rows.append((pair.peer, shard, offset, strides, box, shapes[box], corner, size))
    return Pieces(*map(ints, zip(*rows, strict=True)))


def _runs(held: IndexSet, wanted: IndexSet) -> list[tuple[int, int, int]]:
    """List the intervals that two index sets share, as (start in held, start in wanted, length)."""
    return [
        (a.start + block * a.stride, b.start + block * b.stride, a.length)
        for a, b in shared_ranges(held, wanted)
        for block in range(a.blocks)
    ]


def emit_reads(
    pieces: Pieces, tensors: Ints, dtype: DType, most_bytes: int, packs_below: int
) -> Iterator[Read]:
    """Yield reads of at most `most_bytes` each. Pieces under `packs_below` bytes are packed."""
    pieces = _no_larger_than(pieces, most_bytes // dtype.size)
    is_small = pieces.elements * dtype.size < packs_below
    for is_packed in (True, False):
        selected = pieces.take(is_small == is_packed)
        stops, first = selected.elements.cumsum() * dtype.size, 0
        while first < len(stops):
            start = stops[first - 1] if first else 0
            # Few pieces of many tensors come from few peers, and so take few messages.
            last, for_all = stops.searchsorted(
                start + most_bytes // np.array([1, len(tensors)]), "right"
            )
            last = min(last, max(for_all, first + _PEERS_AT_ONCE))
            batch = selected.take(first + selected.peer[first:last].argsort(kind="stable"))
            at_once = most_bytes // int(stops[last - 1] - start)
            for number in range(0, len(tensors), at_once):
                yield Read(tensors[number : number + at_once], batch, dtype, is_packed)
            first = last


def _no_larger_than(pieces: Pieces, most: int) -> Pieces:
    """Split pieces of more than `most` elements evenly along their leading dims."""
    for dim in range(pieces.size.shape[1]):
        extent = pieces.size[:, dim]
        parts = -(-extent // np.maximum(most // (pieces.elements // extent), 1))
        check_pieces(int(parts.sum()))
        rows = np.arange(len(parts)).repeat(parts)
        part, extent, parts, pieces = places(rows), extent[rows], parts[rows], pieces.take(rows)
        start, stop = part * extent // parts, (part + 1) * extent // parts
        pieces.offset[:] += start * pieces.strides[:, dim]
        pieces.corner[:, dim] += start
        pieces.size[:, dim] = stop - start
    return pieces


def strides_of(shapes: Ints) -> Ints:
    """Return the row-major strides for each row of shapes."""
    strides = np.ones_like(shapes)
    strides[:, :-1] = shapes[:, :0:-1].cumprod(axis=1)[:, ::-1]
    return strides


def run_lengths(size: Ints, strides: Ints) -> Ints:
    """Return the length of each piece's contiguous runs, if its dims have these strides."""
    is_dense = (strides == strides_of(size)) | (size == 1)
    is_in_run = is_dense[:, ::-1].cumprod(axis=1)[:, ::-1]
    return ints(np.where(is_in_run, size, 1).prod(axis=1))
