"""Checks arrays for overlap in memory, so that a run never overwrites data that it needs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError
from ...ir.geometry.shard_table import ShardTable
from ...ir.layout.layout import BoxLayout, Shape, shard_table
from ..arrays.library import Metadata
from ..lowering.program import Strides, View, whole_view
from .executable import Executable

_STRIDES_TO_TRY = 8


class Extent(NamedTuple):
    """The memory of one array. Strides count elements of `width` bytes, and none is negative."""

    address: int
    shape: Shape
    strides: Strides
    width: int

    @classmethod
    def of(cls, first: int, shape: Shape, strides: Strides, width: int) -> "Extent":
        """Describe an array by the address of its first element, and strides of any sign."""
        lowest = first - whole_view(0, shape, strides).offset * width
        return cls(lowest, shape, tuple(map(abs, strides)), width)

    @property
    def span(self) -> int:
        """The number of elements from the array's lowest address to its highest, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


def check_aliasing(extents: Sequence[Extent], inputs: int, names: Sequence[str]) -> None:
    """Raise if an output overlaps itself or any other array. The first `inputs` are inputs."""
    filled = [number for number, extent in enumerate(extents) if extent.span]
    for number in filled:
        if number >= inputs and overlaps_itself(extents[number]):
            raise ShardplanError(
                f"{names[number]} has strides {extents[number].strides}, so its elements may share "
                "memory; pass a tensor that is not expanded."
            )
    for cluster in _clusters(extents, filled):
        cluster.sort()
        for place in range(bisect_left(cluster, inputs), len(cluster)):
            late = cluster[place]
            for early in islice(cluster, place):
                if _share_memory(extents[early], extents[late]):
                    whose = "another of its shards" if names[early] == names[late] else names[early]
                    raise ShardplanError(
                        f"{names[late]} lies in the same memory as {whose[0].lower()}{whose[1:]}, "
                        "which it would overwrite; pass a separate tensor, and a tied weight only "
                        "once."
                    )


def overlapping_pairs(extents: Sequence[Extent]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each pair of arrays that share a byte, the lower index first."""
    ends = [extent.address + extent.span * extent.width for extent in extents]
    for cluster in _clusters(
        extents, [number for number, extent in enumerate(extents) if extent.span]
    ):
        reaching: list[int] = []
        for late in sorted(cluster, key=lambda number: extents[number].address):
            reaching = [early for early in reaching if ends[early] > extents[late].address]
            for early in reaching:
                if _share_memory(extents[early], extents[late]):
                    yield min(early, late), max(early, late)
            reaching.append(late)


def _clusters(extents: Sequence[Extent], numbers: list[int]) -> Iterator[list[int]]:
    """Yield sets of arrays such that no two in different sets share a byte.

    Views of one buffer interleave, so their spans overlap. They are told apart by their addresses
    modulo one of their strides, as columns are by their places within a row.
    """
    unsplit = [numbers]
    while unsplit:
        if len(cluster := unsplit.pop()) < 2:
            continue
        strides = Counter(s * extents[n].width for n in cluster for s in extents[n].strides if s)
        for period in (None, *(stride for stride, _ in strides.most_common(_STRIDES_TO_TRY))):
            if len(parts := _apart(extents, cluster, period)) > 1:
                unsplit += parts
                break
        else:
            yield cluster


def _apart(extents: Sequence[Extent], numbers: list[int], period: int | None) -> list[list[int]]:
    """Split arrays into clusters at gaps between their addresses, modulo `period` if given."""
    spans = []
    for number in numbers:
        address, shape, strides, width = extents[number]
        steps = [stride * width % period if period else stride * width for stride in strides]
        start = address % period if period else address
        length = width + sum((n - 1) * step for n, step in zip(shape, steps, strict=True))
        spans.append((start, start + length, number))
    spans.sort()
    parts: list[list[int]] = []
    firsts, reach = [], -1
    for start, stop, number in spans:
        if start >= reach:
            parts.append([])
            firsts.append(start)
        parts[-1].append(number)
        reach = max(reach, stop)
    # A span that runs past the period wraps around, and may overlap the first clusters.
    wrapped = bisect_left(firsts, reach - period, hi=len(parts) - 1) if period else 0
    parts[-1] += chain.from_iterable(parts[:wrapped])
    return parts[wrapped:]


def overlaps_itself(extent: Extent) -> bool:
    reach = 1
    for stride, size in sorted(zip(extent.strides, extent.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _share_memory(a: Extent, b: Extent) -> bool:
    """Tell whether two arrays share a byte. NumPy decides from addresses, without reading them."""

    def addresses(extent: Extent) -> np.ndarray:
        interface = {
            "version": 3,
            "data": (extent.address, True),
            "shape": extent.shape,
            "strides": tuple(stride * extent.width for stride in extent.strides),
            "typestr": f"|V{extent.width}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return np.shares_memory(addresses(a), addresses(b))


def find_interiors(
    executable: Executable, rank: int, described: Sequence[Metadata], addresses: Sequence[int]
) -> Iterator[tuple[int, View]]:
    """Yield each input that is a view of its own position in an output, as in a halo exchange.

    Such overlap is safe, as the run would write there only the values that are there already.
    `described` and `addresses` list the inputs and then the outputs.
    """
    first_input, first_output = 0, len(executable.shards(rank).inputs)
    for tensor, shards in zip(executable.tensors, executable.shards_by_tensor(rank), strict=True):
        table, target = shard_table(tensor.source.layout), tensor.target.layout
        keeps_values = tensor.source.dtype == tensor.target.dtype and _holds_plain_values(table)
        if keeps_values and isinstance(target, BoxLayout) and not executable.is_adjoint:
            width = DTYPES[tensor.source.dtype].size
            for number, row in enumerate(table.rows_of(rank), first_input):
                if (corner := _corner(table, row)) is None:
                    continue
                shape, strides = tuple(described[number][0]), described[number][1]
                for output, (lower, upper) in enumerate(target.local_boxes(rank), first_output):
                    offsets = [at - low for at, low in zip(corner, lower, strict=True)]
                    ends = zip(corner, shape, upper, strict=True)
                    if min(offsets, default=0) < 0 or any(at + n > high for at, n, high in ends):
                        continue
                    whole = whole_view(output, *described[output][:2])
                    view = whole.part(offsets, shape)
                    steps = zip(shape, strides, view.strides, strict=True)
                    skipped = (view.offset - whole.offset) * width
                    if addresses[number] == addresses[output] + skipped and all(
                        n == 1 or stride == output_stride for n, stride, output_stride in steps
                    ):
                        yield number, view
                        break
        first_input += len(shards.inputs)
        first_output += len(shards.outputs)


def _holds_plain_values(table: ShardTable) -> bool:
    return table.op is None and bool((table.summand == 0).all())


def _corner(table: ShardTable, row: int) -> list[int] | None:
    """Return the lower corner of a shard, or None if it is empty or not a box."""
    region = table.region(row)
    if any(len(indices) != 1 or indices[0].whole.blocks > 1 for indices in region):
        return None
    return [indices[0].whole.start for indices in region]
