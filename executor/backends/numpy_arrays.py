"""The local half of a backend, on NumPy arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from ...ir.dtypes import Reduction
from ..libraries import Library, library_named
from ..libraries.ndarrays import Array, carrier_dtype
from ..program import Allocation, View
from ..run import Backend, Lane, Scratch
from .pool import Pool

_UFUNCS: dict[Reduction, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _flat(array: Array) -> Array:
    """A memory runs from a shard's first element to its last."""
    if array.flags.c_contiguous:
        return array.reshape(-1)
    width, (low, high) = array.itemsize, byte_bounds(array)
    # as_strided knows only NumPy's own dtypes.
    return as_strided(array.view(f"V{width}"), [(high - low) // width], [width]).view(array.dtype)


class NumpyArrays(Backend[Array]):
    pool: Pool[Array]
    library = library_named("ndarrays")
    """The caller's, whose rules decide how a cast rounds and overflows."""

    def lane(self, shards: Sequence[Array]) -> Lane:
        return Lane(partial(np.errstate, all="ignore"))

    def adopt(self, shards: list[Any], library: Library) -> list[Array]:
        return [_flat(library.to_numpy(shard)) for shard in shards]

    def borrow(self, size: int) -> Scratch[Array]:
        return self.pool.take(size, partial(np.empty, dtype=np.uint8))

    def give_back(self, scratch: Scratch[Array]) -> None:
        self.pool.give_back(scratch)

    def region(self, scratch: Array, region: Allocation) -> Array:
        return scratch[region.start : region.stop].view(carrier_dtype(region.dtype.name))

    def view(self, memory: Array, view: View) -> Array:
        size = memory.itemsize
        strides = [stride * size for stride in view.strides]
        raw = memory.view(np.uint8)
        return np.ndarray(view.shape, memory.dtype, raw, view.offset * size, strides)

    def copy(self, target: Array, source: Array) -> None:
        if target.dtype == source.dtype:
            np.copyto(target, source)
        else:
            self.library.cast(target, source)

    def copy_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        for target, source in zip(targets, sources, strict=True):
            self.copy(target, source)

    def fill(self, target: Array, value: float) -> None:
        target.fill(value)

    def scale(self, target: Array, source: Array, by: float, divide: bool) -> None:
        # As torch does, narrow floats are scaled in float32.
        wide = np.float32 if source.itemsize < 4 else source.dtype
        (np.divide if divide else np.multiply)(source, by, out=target, dtype=wide, casting="unsafe")

    def combine(self, target: Array, left: Array, right: Array, op: Reduction) -> None:
        _UFUNCS[op](left, right, out=target)
