"""Checks where arrays lie in memory, so that a run never writes over what it still needs."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape
from ..lowering.program import Strides


class Extent(NamedTuple):
    """The memory of one array. Strides count elements of `width` bytes, and none is negative."""

    address: int
    shape: Shape
    strides: Strides
    width: int

    @property
    def span(self) -> int:
        """The elements from the first to the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


def check_aliasing(extents: Sequence[Extent], inputs: int, names: Sequence[str]) -> None:
    """Refuse an output that shares a byte with anything. The first `inputs` are only read."""
    open_spans: list[tuple[int, int]] = []
    for number in sorted(range(len(extents)), key=lambda number: extents[number].address):
        own = extents[number]
        if not (span := own.span):
            continue
        if number >= inputs and _overlaps_itself(own):
            raise ShardplanError(
                f"{names[number]} has strides {own.strides}, so its elements may share memory; "
                "pass a tensor that is not expanded."
            )
        open_spans = [(end, other) for end, other in open_spans if end > own.address]
        for _, other in open_spans:
            early, late = sorted((number, other))
            if late >= inputs and _share_memory(own, extents[other]):
                whose = "another of its shards" if names[early] == names[late] else names[early]
                raise ShardplanError(
                    f"{names[late]} lies in the same memory as {whose[0].lower()}{whose[1:]}, "
                    "which it would overwrite; pass a separate tensor, and a tied weight only once."
                )
        open_spans.append((own.address + span * own.width, number))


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
