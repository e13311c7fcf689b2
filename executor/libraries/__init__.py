"""The kinds of array that callers pass. torch loads only if a tensor is among them."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import numpy as np

from ...ir.errors import ShardplanError
from ..arguments import Outline
from ..program import Shape


class Library(Protocol):
    def accept_input(self, value: Any, what: str) -> Any:
        """The value as a plain array of this library, or an error that begins with `what`."""

    def accept_output(self, value: Any, what: str) -> Any: ...

    def outline(self, array: Any) -> Outline: ...

    def address(self, array: Any) -> int: ...

    def empty(self, shape: Shape, dtype: str, device: Any) -> Any: ...

    def to_numpy(self, array: Any) -> Any: ...

    def cast(self, target: Any, source: Any) -> None:
        """Copy between NumPy arrays of two dtypes, by this library's rules."""

    def mark_written(self, arrays: Sequence[Any]) -> None: ...


@cache
def library_named(name: str) -> Library:
    library: Any = import_module(f".{name}", __name__)
    return library  # type: ignore[no-any-return]


def library_of(value: Any, what: str) -> Library:
    if isinstance(value, (np.ndarray, np.generic)):
        return library_named("ndarrays")
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return library_named("tensors")
    raise ShardplanError(
        f"{what} is a {type(value).__name__}, not a torch tensor or a NumPy array; convert it."
    )
