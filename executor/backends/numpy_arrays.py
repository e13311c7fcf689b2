"""The local half of a backend, on contiguous NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.dtypes import Reduction
from ...ir.errors import ShardplanError
from ..program import Region, View

Array = NDArray[Any]

_UFUNCS: dict[Reduction, np.ufunc] = {
    "sum": np.add,
    "product": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def numpy_dtype(name: str) -> np.dtype[Any]:
    import ml_dtypes  # only simulating needs it

    if not hasattr(ml_dtypes, name) and not hasattr(np, name):
        raise ShardplanError(f"NumPy has no {name}; simulate an integer type of the same width.")
    return np.dtype(getattr(ml_dtypes, name, name))


class NumpyArrays:
    def borrow(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def give_back(self, scratch: Array) -> None:
        """NumPy frees it."""

    def region(self, scratch: Array, region: Region) -> Array:
        return scratch[region.start : region.stop].view(numpy_dtype(region.dtype.name))

    def view(self, memory: Array, view: View) -> Array:
        size = memory.itemsize
        strides = [stride * size for stride in view.strides]
        raw = memory.reshape(-1).view(np.uint8)
        return np.ndarray(view.shape, memory.dtype, raw, view.offset * size, strides)

    def copy(self, target: Array, source: Array) -> None:
        np.copyto(target, source, casting="unsafe")

    def fill(self, target: Array, value: float) -> None:
        target.fill(value)

    def scale(self, target: Array, source: Array, by: float, divide: bool) -> None:
        # As torch does, narrow floats are scaled in float32.
        wide = np.float32 if source.itemsize < 4 else source.dtype
        (np.divide if divide else np.multiply)(source, by, out=target, dtype=wide, casting="unsafe")

    def combine(self, target: Array, left: Array, right: Array, op: Reduction) -> None:
        _UFUNCS[op](left, right, out=target)
