"""Cuts a layout's shards down to a box. They store indices in rising order, so each is a slice."""

from collections.abc import Iterable
from dataclasses import replace

from ..errors import ShardplanError, whole_numbers
from ..geometry.index_sets import IndexSet, MappedRange, interval, size_of, within
from ..geometry.shard_table import Partition, Region, ShardTable
from .cells import Box


def read_subarray(shape: tuple[int, ...], lower: Iterable[int], upper: Iterable[int]) -> Box:
    box = whole_numbers(lower, "The lower corner"), whole_numbers(upper, "The upper corner")
    if {len(corner) for corner in box} != {len(shape)} or not all(
        low <= high <= extent for low, high, extent in zip(*box, shape, strict=True)
    ):
        raise ShardplanError(
            f"The subarray from {box[0]} to {box[1]} does not fit shape {shape}; "
            "give each corner one index per dim, with lower <= upper <= shape."
        )
    return box


def table_of_subarray(table: ShardTable, box: Box) -> ShardTable:
    partitions = (
        Partition(_cut(indices, low, high) for indices in partition.sets)
        for partition, low, high in zip(table.partitions, *box, strict=True)
    )
    return replace(table, partitions=tuple(partitions))


def local_slices(region: Region, box: Box) -> tuple[slice, ...]:
    ends = zip(region, *box, strict=True)
    return tuple(slice(_below(own, low), _below(own, high)) for own, low, high in ends)


def _below(indices: IndexSet, index: int) -> int:
    return size_of(within(indices, interval(0, index)))


def _cut(indices: IndexSet, low: int, high: int) -> IndexSet:
    skipped = _below(indices, low)
    return tuple(
        MappedRange(whole._replace(start=whole.start - low), at._replace(start=at.start - skipped))
        for whole, at in within(indices, interval(low, high))
    )
