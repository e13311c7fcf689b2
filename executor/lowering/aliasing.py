"""Finds the arrays that overlap in memory."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import mul
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from .program import Strides, whole_view

Overlaps = tuple[tuple[int, int, int], ...]
"""The inputs and outputs that share memory, each as (its index, its block, its lowest address).

A block is a set of arrays that are linked by overlaps. The addresses keep only the distances within
a block, so that other buffers which overlap in the same way have the same program.
"""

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
        return 1 + sum(map(mul, self.shape, self.strides)) - sum(self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether the array has every byte from its lowest address to its highest."""
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != reach:
                return False
            reach *= size
        return True

    @property
    def stop(self) -> int:
        """The address after the array's last byte."""
        return self.address + self.span * self.width


def check_aliasing(extents: Sequence[Extent], names: Sequence[str]) -> None:
    """Raise if one of these outputs overlaps itself or another."""
    for extent, name in zip(extents, names, strict=True):
        if extent.span and overlaps_itself(extent):
            raise ShardplanError(
                f"{name} has strides {extent.strides}, so its elements may share "
                "memory; pass a tensor that is not expanded."
            )
    for early, late in overlapping_pairs(extents):
        whose = "another of its shards" if names[early] == names[late] else names[early]
        raise ShardplanError(
            f"{names[late]} lies in the same memory as {whose[0].lower()}{whose[1:]}, "
            "which it would overwrite; pass a separate tensor, and a tied weight only once."
        )


def find_overlaps(extents: Sequence[Extent], inputs: int) -> Overlaps:
    """Find the inputs and outputs that share memory. The first `inputs` extents are inputs."""
    from networkx.utils import UnionFind  # slow to load, and only runs need it

    linked: Any = UnionFind()
    for first, second in overlapping_pairs(extents):
        if first < inputs <= second:
            linked.union(first, second)
    overlaps: list[tuple[int, int, int]] = []
    start = 1  # NumPy takes address 0 for no memory at all
    for block, members in enumerate(sorted(map(sorted, linked.to_sets()))):
        shift = start - min(extents[n].address for n in members)
        overlaps += ((n, block, extents[n].address + shift) for n in members)
        start = max(extents[n].stop for n in members) + shift
    return tuple(overlaps)


def overlapping_pairs(extents: Sequence[Extent]) -> Iterator[tuple[int, int]]:
    """Yield the indices of each pair of arrays that share a byte, the lower index first."""
    ends = [extent.stop for extent in extents]
    filled = [number for number, extent in enumerate(extents) if ends[number] > extent.address]
    is_dense = all(extent.is_dense for extent in extents)
    for cluster in [filled] if is_dense else _clusters(extents, filled):
        reaching: list[int] = []
        for late in sorted(cluster, key=lambda number: extents[number].address):
            reaching = [early for early in reaching if ends[early] > extents[late].address]
            for early in reaching:
                if is_dense or share_memory(extents[early], extents[late]):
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


def share_memory(a: Extent, b: Extent) -> bool:
    """Tell whether two arrays share a byte. NumPy decides from addresses, without reading them."""
    if max(a.address, b.address) >= min(a.stop, b.stop):
        return False
    if a.is_dense and b.is_dense:
        return True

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
