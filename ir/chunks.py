"""How a step divides a tensor among its rounds."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from .geometry.columns import Ints, total
from .geometry.index_sets import StridedRange, even_share, interval, strided
from .geometry.shard_table import ShardTable
from .serialize import Frozen, Whole


class Chunking(Frozen):
    """Each stretch of `period` indices along `dim` is cut into `parts` even shares.

    A round carries one share on every sliced dim. Shares are those of the whole tensor, so what
    one step delivers in a round is just what the next step passes on in that round.
    """

    dim: Whole
    period: Annotated[Whole, Field(ge=1)]
    parts: Annotated[Whole, Field(ge=1)]


def chunk_ranges(
    slices: Sequence[Chunking], shape: Sequence[int], turn: int
) -> dict[int, list[StridedRange]]:
    """The indices that one round carries, on each sliced dim."""
    runs = {}
    for cut in reversed(slices):
        turn, part = divmod(turn, cut.parts)
        start, stop = even_share(cut.period, cut.parts, part)
        periods, extent = shape[cut.dim] // cut.period, shape[cut.dim]
        last = periods * cut.period
        runs[cut.dim] = strided(start, stop - start, periods, cut.period)
        runs[cut.dim] += interval(last + start, min(last + stop, extent))
    return runs


def largest_chunk(table: ShardTable, slices: Sequence[Chunking]) -> Ints:
    """For each row, a bound on its elements in any one round."""
    sizes = [cuts.sizes for cuts in table.partitions]
    for cut in slices:
        owner, _, length, blocks, stride = table.partitions[cut.dim].ranges.T
        share = -(-cut.period // cut.parts)
        block_by_block = blocks * _most_covered(length, share, cut.period)
        shares_met = ((blocks - 1) * stride + length + share - 2) // cut.period + 1
        share_by_share = shares_met * _most_covered(share, length, stride)
        sizes[cut.dim] = total(
            owner, np.minimum(block_by_block, share_by_share), len(sizes[cut.dim])
        )
    most = np.ones_like(table.rank)
    for size, sets in zip(sizes, table.sets.T, strict=True):
        most *= size[sets]
    return most


def is_aligned(cut: Chunking, tables: Sequence[ShardTable]) -> bool:
    """Whether shards begin and end between periods, so each round takes its share of a piece."""
    edges = (table.partitions[cut.dim].ranges[:, (1, 2, 4)] for table in tables)
    return not any((numbers % cut.period).any() for numbers in edges)


def _most_covered(stretch: Ints | int, length: Ints | int, stride: Ints | int) -> Ints:
    """The most indices of a stretch that blocks of `length`, `stride` apart, can cover."""
    covered: Ints = stretch // stride * length + np.minimum(stretch % stride, length)
    return covered
