"""How a step cuts a tensor into chunks, one for each round."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import ConfigDict, with_config

from .geometry.columns import Ints, total
from .geometry.index_sets import StridedRange, even_share, interval, strided
from .geometry.shard_table import ShardTable
from .serialize import Positive, Whole


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Chunking:
    """Cuts one dim of a tensor: every run of `period` indices is divided into `parts` even shares.

    A chunk takes one share on every dim that is cut. The shares are defined on the whole tensor and
    not on a shard, so the chunk that one step delivers is exactly the chunk that the next forwards.
    """

    dim: Whole
    period: Positive
    parts: Positive


Chunks = tuple[Chunking, ...]


def count_chunks(chunks: Sequence[Chunking]) -> int:
    """Return the number of chunks, and so of rounds, that these cuts make."""
    return math.prod(cut.parts for cut in chunks)


def chunk_ranges(
    chunks: Sequence[Chunking], shape: Sequence[int], index: int
) -> dict[int, list[StridedRange]]:
    """Return the index ranges of chunk number `index`, for each dim that is cut."""
    ranges = {}
    for cut in reversed(chunks):
        index, part = divmod(index, cut.parts)
        start, stop = even_share(cut.period, cut.parts, part)
        periods, extent = shape[cut.dim] // cut.period, shape[cut.dim]
        last = periods * cut.period
        ranges[cut.dim] = strided(start, stop - start, periods, cut.period)
        ranges[cut.dim] += interval(last + start, min(last + stop, extent))
    return ranges


def largest_chunk(table: ShardTable, chunks: Sequence[Chunking]) -> Ints:
    """Return, for each shard in the table, an upper bound on its elements in any one chunk."""
    sizes = [partition.sizes for partition in table.partitions]
    for cut in chunks:
        owner, _, length, blocks, stride = table.partitions[cut.dim].ranges.T
        share = -(-cut.period // cut.parts)
        block_by_block = blocks * _most_covered(length, share, cut.period)
        shares_met = ((blocks - 1) * stride + length + share - 2) // cut.period + 1
        share_by_share = shares_met * _most_covered(share, length, stride)
        sizes[cut.dim] = total(
            owner, np.minimum(block_by_block, share_by_share), len(sizes[cut.dim])
        )
    return table.product(sizes)


def is_aligned(cut: Chunking, tables: Sequence[ShardTable]) -> bool:
    """Tell whether all shard edges are multiples of the period, so that chunks split evenly."""
    return not any(table.partitions[cut.dim].granularity % cut.period for table in tables)


def _most_covered(stretch: Ints | int, length: Ints | int, stride: Ints | int) -> Ints:
    """Return how many of `stretch` consecutive indices a strided range can cover at most.

    The range has blocks of `length` indices that start `stride` apart.
    """
    covered: Ints = stretch // stride * length + np.minimum(stretch % stride, length)
    return covered
