"""The interface of an array library, which accepts callers' arrays and does the local work."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ...ir.caches import cached
from ...ir.dtypes import Reduction, numpy_name
from ...ir.layout.layout import Shape
from ...ir.steps import Order
from ..lowering.program import Allocation, IndexedCopy, Strides, View

Metadata = tuple[Shape, Strides, Any, Any]
"""An array's shape, strides in elements, dtype and device. It is a plain tuple, for speed."""

Work = Callable[[], object]
"""Does some local work on arrays that were chosen beforehand. It may be called many times."""

SIGNATURES: dict[type, Callable[[Any], Hashable]] = {}
"""For each plain array class, a function that returns an array's address and all that is checked.

It returns None for an array that must be checked every time.
"""


class StreamContext(ABC):
    """The stream and the mode in which a run works, whichever call or thread advances it."""

    is_on_the_host = True
    stream: Hashable = None
    """The run's stream on a device, or None on the host."""
    can_pool = True
    """Whether the run's scratch may be kept for later runs."""

    @abstractmethod
    def entered(self) -> AbstractContextManager[object]:
        """Make the run's stream current, and turn off autograd."""

    def mark_end(self) -> None:  # noqa: B027
        """Note that all of the run's work has been enqueued."""

    def hand_over(self) -> None:  # noqa: B027
        """Make the caller's stream wait for the work up to `mark_end`, but not for later runs."""


class Library(Protocol):
    """The operations on arrays that a run needs. NumPy and torch each implement them."""

    def accept_input(self, value: Any, what: str) -> Any:
        """Return the value as a plain array. `what` names it in an error message."""

    def accept_output(self, value: Any, what: str) -> Any: ...

    def metadata(self, array: Any) -> Metadata: ...

    def address(self, array: Any, /) -> int:
        """Return the address of an array's first element."""

    def empty(self, shape: Shape, dtype: str, device: Any, order: Order = "C") -> Any: ...

    def for_the_caller(self, array: Any) -> Any:
        """Convert a filled output to the array type that the caller passed in."""

    def mark_written(self, arrays: Sequence[Any], /) -> object:
        """Tell autograd, if the library has one, that a run will change these arrays."""

    def aliases(self, arrays: list[Any]) -> list[Any]:
        """Return arrays that keep this memory alive, even if the caller gives these other data."""

    def to_numpy(self, array: Any) -> Any:
        """Return a NumPy view of an array in host memory."""

    def cast_numpy(self, target: Any, source: Any) -> None:
        """Copy between NumPy arrays of different dtypes, rounding as this library does."""

    def from_bytes(self, data: bytes, device: Any) -> Any: ...

    def to_bytes(self, array: Any) -> bytes: ...

    def serving(self, caller: "Library") -> "Library":
        """Return a variant of this library that can run a program on the arrays of `caller`."""

    def adopt(self, shards: list[Any], caller: "Library") -> list[Any]:
        """Return the arrays of `caller` in the form that `view` takes, without copying them."""

    def new_stream(self, device: Any) -> Any:
        """Return a new stream on a device, or None on the host."""

    def context(
        self, device: Any, shards: Sequence[Any] = (), inputs: int = 0, side: Any = None
    ) -> StreamContext:
        """Return the context of a run that starts now, on a `side` stream or the current one.

        The first `inputs` of the run's shards are its inputs.
        """

    def allocation(self, scratch: Any, allocation: Allocation) -> Any: ...

    def view(self, memory: Any, view: View) -> Any:
        """Return a view of a memory. For a view with index ranges, return the memory itself."""

    def unowned(self, memories: list[Any]) -> list[Any] | None:
        """Return aliases of memories that do not keep them alive, or None if there can be none."""

    def copies(self, targets: list[Any], sources: list[Any]) -> list[Work]:
        """Return functions that together copy each source to its target, in any order."""

    def indexed_copy(self, target: Any, source: Any, copy: IndexedCopy) -> Work | None:
        """Return a function that copies by index, or None if strided copies would be faster."""

    def fill(self, target: Any, value: float) -> None: ...

    def scale(self, target: Any, source: Any, by: float, divides: bool) -> None: ...

    def combine(self, target: Any, left: Any, right: Any, op: Reduction) -> None: ...


def copy_all(library: Library, targets: list[Any], sources: list[Any]) -> None:
    """Copy each source to its target, in as few calls as the library can."""
    for work in library.copies(targets, sources):
        work()


def order_of(arrays: Iterable[Metadata]) -> Order | None:
    """Return "C" or "F", whichever order most of these arrays' elements are in. A tie is None."""
    lead = 0
    for shape, strides, *_ in arrays:
        steps = [abs(step) for step, n in zip(strides, shape, strict=True) if step and n > 1]
        if steps and steps[0] != steps[-1]:
            lead += math.prod(shape) * (1 if steps[0] < steps[-1] else -1)
    return "F" if lead > 0 else "C" if lead else None


@cached(64)
def dtype_name(dtype: object) -> str:
    return numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
