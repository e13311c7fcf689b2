"""The pass that cuts tensors into chunks: to overlap a route's steps, and to keep within memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from ...ir.chunks import Chunking, Chunks, count_chunks
from ...ir.errors import ShardplanError
from ...ir.geometry.shard_table import Partition, ShardTable
from ...ir.limits import MAX_ROUNDS
from ...ir.steps import Order, slowest_first
from ..candidate import Candidate
from ..cost.model import CostModel
from ..search.edges import Stages, edges_of, price_route, with_staging

# Each round costs host time that the model does not see, so rounds must gain at least this much.
_WORTH_PIPELINING = 0.95
_WORTH_MORE_ROUNDS = 0.99
_CLEARLY_PAST = 1.02
# Without a memory limit, this is 64 rounds.
_MOST_TRIES = 6
_LONG_BLOCK = 1024
_FEW_BLOCKS = 4


class OverLimit(ShardplanError):
    """No chunking keeps to the memory limit. `least` is the lowest limit that can be met."""

    least: int

    @classmethod
    def of(cls, limit: int | None, least: int) -> "OverLimit":
        """Build the error for a memory limit that is too low."""
        error = cls(
            f"No plan keeps scratch within {limit:,} bytes a rank, even in many "
            f"rounds; raise the memory limit to at least {least:,}."
        )
        error.least = least
        return error


def chunk(candidate: Candidate) -> Candidate:
    """Choose each bucket's chunks, or raise OverLimit.

    A single tensor needs rounds for its steps to overlap, so it gets the fastest chunks. Several
    tensors already overlap each other, so each gets the fewest chunks that fit in a phase.
    """
    model, buckets = candidate.model, []
    for bucket in candidate.buckets:
        rounds = 1.0
        if pace := candidate.pace:
            busiest = max(model.port_seconds(edge.volume).max() for edge in bucket.edges)
            rounds = busiest / pace.chunk_seconds
        found = chunked(bucket.stages, model, candidate.phase_bytes, rounds)
        if found is None:
            least = max(least_scratch(other.stages, model) for other in candidate.buckets)
            raise OverLimit.of(model.memory_limit, least)
        buckets.append(bucket._replace(stages=found[0], chunks=found[1]))
    return candidate.with_buckets(buckets)


def chunked(
    stages: Stages, model: CostModel, phase_bytes: int = 0, rounds: float = 1
) -> tuple[Stages, Chunks] | None:
    """Return a route's stages and chunks, or None if nothing fits the memory limit.

    The stages fall back to minimal staging only if no chunking leaves room for full staging.
    """
    for tried in dict.fromkeys([stages, with_staging(stages, "minimal")]):
        if model.several_tensors:
            chunks = _fewest_chunks(tried, model, phase_bytes, rounds)
        else:
            chunks = _fastest_chunks(tried, model)
        if chunks is not None:
            return tried, chunks
    return None


def _fastest_chunks(stages: Stages, model: CostModel) -> Chunks | None:
    """Return the fastest chunking that keeps to the memory limit, or None if none does."""
    whole = price_route(stages, (), model)
    best: Chunks | None = () if whole.fits else None
    if whole.fits and sum(stage.edges[0].volume.total_bytes > 0 for stage in stages) < 2:
        return best
    to_beat = whole.seconds * _WORTH_PIPELINING if whole.fits else math.inf
    fastest, tries = math.inf, 0
    for chunks in _chunkings(stages, finely=not whole.fits):
        estimate = price_route(stages, chunks, model)
        if not estimate.fits:
            continue
        tries += 1
        if tries > _MOST_TRIES or estimate.seconds > _CLEARLY_PAST * fastest:
            break
        fastest = min(fastest, estimate.seconds)
        if estimate.seconds < to_beat:
            best, to_beat = chunks, estimate.seconds * _WORTH_MORE_ROUNDS
    return best


def _fewest_chunks(
    stages: Stages, model: CostModel, phase_bytes: int, rounds: float
) -> Chunks | None:
    """Return the fewest chunks that fit in `phase_bytes`, or failing that in the memory limit.

    There are at least `rounds` of them, if the tensor can be cut so often.
    """
    within_limit = None
    for chunks in _at_least(rounds, chain([()], _chunkings(stages, finely=True))):
        peak = _peak_scratch(stages, chunks, model)
        if peak <= phase_bytes:
            return chunks
        if within_limit is None and (model.memory_limit is None or peak <= model.memory_limit):
            within_limit = chunks
    return within_limit


def _at_least(rounds: float, options: Iterable[Chunks]) -> Iterator[Chunks]:
    """Yield the chunkings that have so many rounds, or the last if none has."""
    chunks: Chunks = ()
    for chunks in options:
        if count_chunks(chunks) >= rounds:
            yield chunks
    if count_chunks(chunks) < rounds:
        yield chunks


def _peak_scratch(stages: Stages, chunks: Chunks, model: CostModel) -> int:
    """Return the most scratch that one tensor needs in any phase."""
    return max(
        int(scratch.max())
        for scratch in price_route(stages, chunks, model).scratch_without_overlap()
    )


def least_scratch(stages: Stages, model: CostModel) -> int:
    """Return the lowest memory limit that any chunking of these stages can meet."""
    stages = with_staging(stages, "minimal")
    return min(_peak_scratch(stages, chunks, model) for chunks in [(), *_chunkings(stages, True)])


def _chunkings(stages: Stages, finely: bool) -> Iterator[Chunks]:
    edges = edges_of(stages)
    tables = [edges[0].volume.input, *(edge.volume.output for edge in edges)]
    return chunkings(tables, edges[0].volume.order, finely)


def chunkings(tables: Sequence[ShardTable], order: Order, finely: bool) -> Iterator[Chunks]:
    """Yield chunkings for 2, 4, 8 and more rounds. `finely` adds three counts between each two.

    Leading dims are cut first, as that keeps chunks contiguous. But where shards are made of cells,
    as stacks of experts are, the dims that no layout splits come before all others. A round then
    sends from the same part of every slot as it fills, so a run in place saves nothing for later.
    """
    # With the period of the finest layout, every round gets its share of every shard.
    by_dim = zip(*(table.partitions for table in tables), strict=True)
    periods = [min(map(_longest_interval, partitions)) for partitions in by_dim]
    parts = [1] * len(periods)
    in_turn = list(slowest_first(len(periods), order))
    unsplit = []
    if any(table.cells for table in tables):
        unsplit = [dim for dim in in_turn if all(len(t.partitions[dim].sets) <= 1 for t in tables)]
    while math.prod(parts) * 2 <= MAX_ROUNDS:
        shares = [-(-period // n) for period, n in zip(periods, parts, strict=True)]
        uncut = [dim for dim in unsplit if shares[dim] > 1]
        uncut = uncut or [dim for dim in in_turn if shares[dim] > 1]
        dims = [dim for dim in uncut if shares[dim] % 2 == 0 or shares[dim] > 8] or uncut
        if not dims:
            return
        before = parts[dims[0]]
        for count in sorted({-(-before * n // 4) for n in ((5, 6, 7, 8) if finely else (8,))}):
            parts[dims[0]] = count
            yield tuple(Chunking(dim, periods[dim], n) for dim, n in enumerate(parts) if n > 1)


def _longest_interval(partition: Partition) -> int:
    """Return the longest interval in a shard. Many short blocks count as one."""
    _, _, length, blocks, _ = partition.ranges.T
    as_one = (blocks > _FEW_BLOCKS) & (length < _LONG_BLOCK)
    return int(np.where(as_one, length * blocks, length).max(initial=1))
