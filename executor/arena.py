"""Packs a program's temporary memories into one block of scratch."""

import math
from collections.abc import Container
from dataclasses import dataclass

from ..ir.dtypes import DType
from .program import Allocation, Shape, View, row_major


@dataclass
class Temporary:
    """A memory that grows as views are taken, and is needed from phase `first` to `last`."""

    memory: int
    dtype: DType
    first: int
    last: int
    high: bool
    elements: int = 0

    def take(self, shape: Shape) -> View:
        return self.borrow(shape, self.elements)

    def borrow(self, shape: Shape, offset: int = 0) -> View:
        """A view that later ones may overwrite."""
        self.elements = max(self.elements, offset + math.prod(shape))
        return View(self.memory, offset, shape, row_major(shape))


class Arena:
    """Two stacks that grow towards each other.

    Phases write to the two in turn, so a chain of them needs no more than its largest.
    """

    def __init__(self, first_memory: int) -> None:
        self._first_memory = first_memory
        self._temporaries: list[Temporary] = []

    def new(self, dtype: DType, phase: int, *, high: bool) -> Temporary:
        memory = self._first_memory + len(self._temporaries)
        self._temporaries.append(Temporary(memory, dtype, phase, phase, high))
        return self._temporaries[-1]

    def keep(self, view: View, phase: int) -> None:
        """Keep a view's memory, if it is scratch, up to and including a phase."""
        if view.memory >= self._first_memory:
            temporary = self._temporaries[view.memory - self._first_memory]
            temporary.last = max(temporary.last, phase)

    def pack(self, lingering: Container[int] = ()) -> tuple[tuple[Allocation, ...], int]:
        """A region for each temporary, and the bytes that they need in all.

        The memories of `lingering` phases stay in use through the phase after.
        """
        placed: list[Allocation] = []
        live: list[tuple[Temporary, Allocation]] = []
        size = 0

        def top(high: bool) -> int:
            return max((region.stop for other, region in live if other.high == high), default=0)

        for temporary in self._temporaries:
            live = [(t, r) for t, r in live if t.last + (t.last in lingering) >= temporary.first]
            dtype = temporary.dtype
            start = _round_up(top(temporary.high), dtype.size) if temporary.elements else 0
            placed.append(Allocation(start, start + temporary.elements * dtype.size, dtype))
            live.append((temporary, placed[-1]))
            size = max(size, top(True) + top(False))
        size = _round_up(size, max((t.dtype.size for t in self._temporaries if t.high), default=1))
        regions = tuple(
            Allocation(size - region.stop, size - region.start, region.dtype) if t.high else region
            for t, region in zip(self._temporaries, placed, strict=True)
        )
        return regions, size


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
