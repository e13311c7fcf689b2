"""NumPy arrays from a caller."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...ir.errors import ShardplanError
from ..arguments import Outline
from ..program import Shape

Array = NDArray[Any]


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    # ml_dtypes is slow to load, and only narrow floats need it.
    home = np if hasattr(np, name) else import_module("ml_dtypes")
    if not hasattr(home, name):
        raise ShardplanError(f"NumPy has no {name}; use an integer type of the same width.")
    dtype: np.dtype[Any] = np.dtype(getattr(home, name))
    return dtype


@cache
def carrier_dtype(name: str) -> np.dtype[Any]:
    """What holds a tensor's elements. Pairs of fp4 are never cast or summed, so bytes will do."""
    return numpy_dtype("uint8" if name == "float4_e2m1fn_x2" else name)


def accept_input(value: Any, what: str) -> Array:
    array = _plain(value, what)
    return array if _has_plain_strides(array) else array.copy()


def accept_output(value: Any, what: str) -> Array:
    array = _plain(value, what)
    if not value.flags.writeable:
        raise ShardplanError(f"{what} is read-only; pass an array that can be written.")
    if not _has_plain_strides(array):
        raise ShardplanError(
            f"{what} has strides {array.strides}, which run backwards or between elements; "
            "pass a plain slice."
        )
    return array


def _plain(value: Any, what: str) -> Array:
    if not isinstance(value, np.ndarray | np.generic):
        raise ShardplanError(
            f"{what} is a {type(value).__name__}, not a NumPy array; "
            "pass one kind of array in a call, and only NumPy's to the simulator."
        )
    if hasattr(value, "mask"):
        raise ShardplanError(f"{what} has a mask, which would be lost; move data and mask apart.")
    return np.asarray(value)


def _has_plain_strides(array: Array) -> bool:
    return all(stride >= 0 and stride % (array.itemsize or 1) == 0 for stride in array.strides)


def empty(shape: Shape, dtype: str, device: Any = None) -> Array:
    return np.empty(shape, numpy_dtype(dtype))


def outline(array: Array) -> Outline:
    width = array.itemsize or 1
    return array.shape, tuple([stride // width for stride in array.strides]), array.dtype, "cpu"


def address(array: Array) -> int:
    return array.ctypes.data


def mark_written(arrays: Sequence[Array]) -> None:
    """NumPy keeps no count of changes."""


def to_numpy(array: Array) -> Array:
    return array


def cast(target: Array, source: Array) -> None:
    np.copyto(target, source, casting="unsafe")
