"""What an array library must do: take a caller's arrays in, and do a program's local work."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from ...ir.caches import cached
from ...ir.dtypes import Reduction
from ...ir.layout.layout import Shape
from ...ir.numpy_dtypes import numpy_name
from ...ir.steps import Order
from ..lowering.program import Allocation, IndexedCopy, Strides, View

Metadata = tuple[Shape, Strides, Any, Any]
"""An array's shape, strides in elements, dtype and device. It is a plain tuple, for speed."""


class StreamContext(ABC):
    """Where a run's work goes, whichever call or thread happens to advance it."""

    stream: Hashable = None
    """None on the host."""
    can_pool = True
    """Whether scratch may outlive the run."""

    @abstractmethod
    def entered(self) -> AbstractContextManager[object]:
        """Enter a mode in which any of the caller's arrays can be written, with no warning."""

    def mark_end(self) -> None:  # noqa: B027
        """Note that all of the run's work has been enqueued."""

    def hand_over(self) -> None:  # noqa: B027
        """Order the caller after the work up to `mark_end`, and after no later run."""


class Library(Protocol):
    def accept_input(self, value: Any, what: str) -> Any:
        """Return the value as a plain array, or raise an error that begins with `what`."""

    def accept_output(self, value: Any, what: str) -> Any: ...

    def metadata(self, array: Any) -> Metadata: ...

    def address(self, array: Any) -> int:
        """Return the address of an array's first element."""

    def empty(self, shape: Shape, dtype: str, device: Any, order: Order = "C") -> Any: ...

    def for_the_caller(self, array: Any) -> Any:
        """Return an array that has been filled as the kind that the caller gave."""

    def mark_written(self, arrays: Sequence[Any]) -> None:
        """Record that a run will change a caller's arrays."""

    def to_numpy(self, array: Any) -> Any:
        """View an array in host memory as NumPy's."""

    def cast_numpy(self, target: Any, source: Any) -> None:
        """Copy between NumPy arrays of two dtypes, by this library's rules."""

    def from_bytes(self, data: bytes, device: Any) -> Any: ...

    def to_bytes(self, array: Any) -> bytes: ...

    def serving(self, caller: "Library") -> "Library":
        """Return the library that runs a program on the arrays of `caller`."""

    def adopt(self, shards: list[Any], caller: "Library") -> list[Any]:
        """View a caller's arrays as a program's memories, without a copy."""

    def new_stream(self, device: Any) -> Any:
        """Return a new stream on a device, or None on the host."""

    def context(
        self, device: Any, inputs: Sequence[Any] = (), outputs: Sequence[Any] = (), side: Any = None
    ) -> StreamContext:
        """Return the context of a run that starts now, on a `side` stream or the current one."""

    def allocation(self, scratch: Any, allocation: Allocation) -> Any: ...

    def view(self, memory: Any, view: View) -> Any: ...

    def copy(self, target: Any, source: Any) -> None: ...

    def copy_all(self, targets: list[Any], sources: list[Any]) -> None: ...

    def copy_by_index(self, target: Any, source: Any, copy: IndexedCopy) -> bool:
        """Do a copy between two memories if that beats strided copies, and tell whether it did."""

    def fill(self, target: Any, value: float) -> None: ...

    def scale(self, target: Any, source: Any, by: float, divides: bool) -> None: ...

    def combine(self, target: Any, left: Any, right: Any, op: Reduction) -> None: ...


def order_of(arrays: Iterable[Metadata]) -> Order | None:
    """Return the order in which most elements of some arrays lie, or None if neither leads."""
    lead = 0
    for shape, strides, *_ in arrays:
        steps = [abs(step) for step, n in zip(strides, shape, strict=True) if step and n > 1]
        if steps and steps[0] != steps[-1]:
            lead += math.prod(shape) * (1 if steps[0] < steps[-1] else -1)
    return "F" if lead > 0 else "C" if lead else None


@cached(64)
def dtype_name(dtype: object) -> str:
    return numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
