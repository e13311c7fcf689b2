"""Cuts a layout's shards down to a box. They store indices in rising order, so each is a slice."""

from dataclasses import replace

from ..geometry.index_sets import IndexSet, MappedRange, interval, size_of, within
from ..geometry.shard_table import Partition, Region, ShardTable
from .cells import Box


def table_of_subarray(table: ShardTable, box: Box) -> ShardTable:
    """Restrict a shard table to a box, with indices counted from the box's lower corner."""
    partitions = (
        Partition(_cut(indices, low, high) for indices in partition.sets)
        for partition, low, high in zip(table.partitions, *box, strict=True)
    )
    return replace(table, partitions=tuple(partitions))


def local_slices(region: Region, box: Box) -> tuple[slice, ...]:
    """Return the slices of a shard that lie inside a box.

    A shard stores its indices in ascending order, so one slice for each dim is enough.
    """
    ends = zip(region, *box, strict=True)
    return tuple(
        slice(_count_below(indices, low), _count_below(indices, high))
        for indices, low, high in ends
    )


def _count_below(indices: IndexSet, index: int) -> int:
    return size_of(within(indices, interval(0, index)))


def _cut(indices: IndexSet, low: int, high: int) -> IndexSet:
    skipped = _count_below(indices, low)
    return tuple(
        MappedRange(whole._replace(start=whole.start - low), at._replace(start=at.start - skipped))
        for whole, at in within(indices, interval(low, high))
    )
