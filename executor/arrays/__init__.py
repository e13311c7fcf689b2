"""Adapters for array libraries. torch is loaded only for a torch group or non-NumPy arrays."""

import sys
from functools import cache
from typing import Any

import numpy as np

from ...ir.errors import ShardplanError
from .library import Library
from .numpy import NUMPY


@cache
def _torch() -> Library:
    from .torch import TORCH

    return TORCH


def library_of(value: Any, what: str) -> Library:
    """Return the adapter for a caller's array. `what` names the array in an error message."""
    if isinstance(value, (np.ndarray, np.generic)):
        return NUMPY
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _torch()
    if hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__"):
        from .dlpack import library_for

        return library_for(value)
    raise ShardplanError(
        f"{what} is a {type(value).__name__}, not a torch tensor or a NumPy array, and does not "
        "speak DLPack; convert it."
    )
