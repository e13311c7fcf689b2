"""The pass that runs a route in rounds: to overlap its stages, and to keep within memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..ir.chunks import Chunking
from ..ir.geometry.shard_table import Partition
from ..ir.layout.layout import shard_table
from ..ir.limits import MAX_ROUNDS
from .edges import Route
from .pricing import Pricer
from .problem import Problem

# Rounds rule out a backend's own collectives, so they must gain at least this much.
_WORTH_PIPELINING = 0.95
_WORTH_MORE_ROUNDS = 0.99
_CLEARLY_PAST = 1.02
# Unforced, this is 64 rounds. Each one costs host time that the model does not see.
_MOST_TRIES = 6
_LONG_BLOCK = 1024
_FEW_BLOCKS = 4


class Schedule(NamedTuple):
    route: Route
    slices: tuple[Chunking, ...]
    seconds: float


def chunk(problem: Problem, route: Route) -> Schedule | None:
    """The fastest slicing that keeps to the memory limit, or None if none does."""
    pricer, limit = Pricer([edge.load for edge in route], problem.topology), problem.memory_limit
    best = None
    if limit is None or pricer.scratch_bytes(()) <= limit:
        best = Schedule(route, (), sum(edge.seconds for edge in route))
        if sum(edge.load.total_bytes > 0 for edge in route) < 2:
            return best
    to_beat = best.seconds * _WORTH_PIPELINING if best else np.inf
    fastest, fitting = np.inf, 0
    for slices in slicings(route, finely=best is None):
        if limit is not None and pricer.scratch_bytes(slices) > limit:
            continue
        seconds = float(pricer.parts(slices).sum())
        fitting += 1
        if seconds > _CLEARLY_PAST * fastest or fitting > _MOST_TRIES:
            break
        fastest = min(fastest, seconds)
        if seconds < to_beat:
            best, to_beat = Schedule(route, slices, seconds), seconds * _WORTH_MORE_ROUNDS
    return best


def least_scratch(problem: Problem, route: Route) -> int:
    pricer = Pricer([edge.load for edge in route], problem.topology)
    return min(map(pricer.scratch_bytes, [(), *slicings(route, finely=True)]))


def slicings(route: Route, finely: bool) -> Iterator[tuple[Chunking, ...]]:
    """For 2, 4, 8 and more rounds, and if `finely`, three counts between each.

    Leading dims are cut first, as their shares are contiguous.
    """
    tables = [shard_table(route[0].source), *(shard_table(edge.target) for edge in route)]
    # With the period of the finest layout, every round gets its share of every shard.
    periods = [min(map(_grain, cuts)) for cuts in zip(*(t.partitions for t in tables), strict=True)]
    parts = [1] * len(periods)
    while np.prod(parts) * 2 <= MAX_ROUNDS:
        shares = [-(-period // n) for period, n in zip(periods, parts, strict=True)]
        even = [dim for dim, share in enumerate(shares) if share % 2 == 0 or share > 8]
        dim = next(iter(even or [dim for dim, share in enumerate(shares) if share > 1]), None)
        if dim is None:
            return
        before = parts[dim]
        for count in sorted({-(-before * n // 4) for n in ((5, 6, 7, 8) if finely else (8,))}):
            parts[dim] = count
            cuts = zip(range(len(parts)), periods, parts, strict=True)
            yield tuple(Chunking(dim=d, period=period, parts=n) for d, period, n in cuts if n > 1)


def _grain(cuts: Partition) -> int:
    """The longest stretch in a shard. Many short blocks count as one stretch."""
    _, _, length, blocks, _ = cuts.ranges.T
    as_one = (blocks > _FEW_BLOCKS) & (length < _LONG_BLOCK)
    return int(np.where(as_one, length * blocks, length).max(initial=1))
