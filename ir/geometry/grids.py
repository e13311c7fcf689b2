"""Builds the shard table of local tensors that join several intervals of each dim."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ..limits import MAX_RUNS, at_most
from .columns import Ints, distinct, ints, spread, total
from .shard_table import Cells, Intervals, ShardTable, even_intervals

Runs = Sequence[tuple[int, int]]
"""The (start, stop) of the intervals that a local tensor stores along one dim, in order."""


def as_one_run(runs: Runs) -> tuple[int, int] | None:
    """Return the one interval that some runs make in their order, or None if they make several."""
    if any(stop != start for (_, stop), (start, _) in pairwise(runs)):
        return None
    return (runs[0][0], runs[-1][1]) if runs else (0, 0)


def indices_in(runs: Runs) -> Ints:
    """Return every index of some runs, in order."""
    starts, stops = ints(runs).reshape(-1, 2).T
    lengths = stops - starts
    return ints((stops - lengths.cumsum()).repeat(lengths) + np.arange(lengths.sum()))


def table_of_runs(
    shape: Sequence[int], ranks: Ints, runs: Sequence[Sequence[Runs]], choices: Ints
) -> ShardTable:
    """Build a table in which shard `n` is on `ranks[n]`, with `runs[dim][choices[n, dim]]`.

    Runs may overlap, so each dim is cut wherever one starts or stops, and a shard has a row for
    each cell of the resulting grid that it stores. This rule is part of the plan format.
    """
    shard, shapes = np.arange(len(ranks)), np.empty_like(choices)
    sets, offsets = np.zeros((2, *choices.shape), np.int64)
    partitions = []
    for dim, extent in enumerate(shape):
        if extent and all(own == [(0, extent)] for own in runs[dim]):  # the dim is not cut
            shapes[:, dim] = extent
            partitions.append(even_intervals(extent, 1))
            continue
        partition, owner, cell = _cut(extent, runs[dim])
        sizes = partition.sizes[cell]
        counts, lengths = np.bincount(owner), total(owner, sizes, len(runs[dim]))
        offset = sizes.cumsum() - sizes - (lengths.cumsum() - lengths)[owner]
        chosen = choices[shard, dim]
        at_most(int(counts[chosen].sum()), MAX_RUNS, "The number of pieces", "use fewer ranks")
        stops = counts.cumsum()[chosen]
        row, entry = spread(stops - counts[chosen], stops)
        shard, sets, offsets = shard[row], sets[row], offsets[row]
        shapes[:, dim] = lengths[choices[:, dim]]
        sets[:, dim], offsets[:, dim] = cell[entry], offset[entry]
        partitions.append(partition)
    return ShardTable(
        partitions=tuple(partitions),
        rank=ranks[shard],
        sets=sets,
        summand=np.zeros_like(shard),
        can_send=np.ones(len(shard), bool),
        op=None,
        weights=np.ones(1),
        cells=Cells(shard, offsets, shapes),
        may_repeat=True,
    )


def _cut(extent: int, lists: Sequence[Runs]) -> tuple[Intervals, Ints, Ints]:
    """Cut a dim at the ends of all runs. Return it, and the pairs (list, interval) in order.

    A list without runs gets an empty interval, so that its shard still has a row.
    """
    listed = [(number, *run) for number, own in enumerate(lists) for run in own or [(0, 0)]]
    owner, start, stop = ints(listed).T
    edges = distinct(ints([0, extent]), start, stop)
    sizes, first, last = edges[1:] - edges[:-1], edges.searchsorted(start), edges.searchsorted(stop)
    if not all(lists):
        is_empty = start == stop
        first[is_empty], last[is_empty] = len(sizes), len(sizes) + 1
        sizes = np.append(sizes, 0)
    run, cell = spread(first, last)
    return Intervals(sizes), owner[run], cell
