"""Reads dtypes as NumPy users write them, and names them so that a plan can be saved."""

import ast
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype, drop_metadata

_LONGEST_NAME = 2**16
# Refused as ambiguous: "i4" is 4 bytes in NumPy but 4 bits in XLA, and torch's int is int32.
_AMBIGUOUS = ("i1", "i2", "i4", "u1", "u2", "u4", "int")
_BAD_SPELLING = (TypeError, ValueError, SyntaxError, RecursionError, MemoryError, Warning)


def is_record_list(value: object) -> bool:
    """Tell whether a value is a NumPy record dtype written as a list of (name, dtype) fields."""
    return isinstance(value, list) and bool(value) and all(type(v) is tuple for v in value)


def read_numpy_dtype(value: Any) -> np.dtype[Any] | None:
    """Convert a value or a name from `numpy_name` to a NumPy dtype, or return None."""
    if isinstance(value, np.dtype):
        return value
    with suppress(*_BAD_SPELLING):
        if isinstance(value, str) and len(value) <= _LONGEST_NAME and value not in _AMBIGUOUS:
            if value.startswith("["):
                return descr_to_dtype(ast.literal_eval(value))
            return None if "," in value else np.dtype(value)
        is_scalar_type = isinstance(value, type) and issubclass(value, np.generic)
        if is_scalar_type or is_record_list(value) or value in (bool, int, float, complex, object):
            dtype: np.dtype[Any] = np.dtype(value)
            return dtype
    return None


def numpy_name(dtype: np.dtype[Any]) -> str:
    """Return the name under which a dtype is saved. A record's lists its fields, as .npy does."""
    if dtype.names is not None:
        with suppress(ValueError):  # its fields overlap, or are out of order
            return repr(drop_metadata(dtype).descr)
    return str(dtype)
