"""Checks where arrays lie in memory, so that a run never writes over what it still needs."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from ..lowering.program import Strides, whole_view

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
        """The elements from the first to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


def check_aliasing(extents: Sequence[Extent], inputs: int, names: Sequence[str]) -> None:
    """Refuse an output that shares a byte with anything. The first `inputs` are only read."""
    filled = [number for number, own in enumerate(extents) if own.span]
    for number in filled:
        if number >= inputs and _overlaps_itself(extents[number]):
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
    """Yield the numbers of each two arrays that share a byte, the lower first."""
    ends = [own.address + own.span * own.width for own in extents]
    for cluster in _clusters(extents, [number for number, own in enumerate(extents) if own.span]):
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
    pending = [numbers]
    while pending:
        if len(cluster := pending.pop()) < 2:
            continue
        strides = Counter(s * extents[n].width for n in cluster for s in extents[n].strides if s)
        for period in (None, *(stride for stride, _ in strides.most_common(_STRIDES_TO_TRY))):
            if len(parts := _apart(extents, cluster, period)) > 1:
                pending += parts
                break
        else:
            yield cluster


def _apart(extents: Sequence[Extent], numbers: list[int], period: int | None) -> list[list[int]]:
    """Split arrays where a gap lies between their spans, on a line or modulo `period` bytes."""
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
    # A span that passes the period comes round to the first ones.
    wrapped = bisect_left(firsts, reach - period, hi=len(parts) - 1) if period else 0
    parts[-1] += chain.from_iterable(parts[:wrapped])
    return parts[wrapped:]


def _overlaps_itself(extent: Extent) -> bool:
    reach = 1
    for stride, size in sorted(zip(extent.strides, extent.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _share_memory(a: Extent, b: Extent) -> bool:
    """Tell whether two arrays share a byte. NumPy decides from addresses, without reading them."""

    def addresses(own: Extent) -> np.ndarray:
        interface = {
            "version": 3,
            "data": (own.address, True),
            "shape": own.shape,
            "strides": tuple(stride * own.width for stride in own.strides),
            "typestr": f"|V{own.width}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface))

    return np.shares_memory(addresses(a), addresses(b))
