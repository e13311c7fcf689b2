"""Knows NumPy arrays again by their place in memory, as a time step passes the same ones.

Checking them and taking views of them would take longer than a small move itself.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from ..arrays.numpy import Array
from ..lowering.program import Program

LONGEST_REPEAT = 128
"""The views of a longer program would take much memory, and save little of its time."""


@dataclass(frozen=True, eq=False)
class Repeat:
    """What a run has worked out for its arrays. Its `memories` keep none of them alive."""

    program: Program
    memories: list[Array]
    wants_fortran_order: bool


def place_of(local: Any, out: Any) -> Hashable | None:
    """Return all that a run depends on in two plain arrays, or None for any other arguments."""
    if type(local) is not ndarray or type(out) is not ndarray or out.dtype.names:
        return None
    return (
        *(local.ctypes.data, local.shape, local.strides, local.dtype),
        *(out.ctypes.data, out.shape, out.strides, out.dtype, out.flags.writeable),
    )
