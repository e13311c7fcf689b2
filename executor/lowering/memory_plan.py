"""Lays out a program's temporary buffers in one block of scratch memory."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from ...ir.dtypes import DType
from ...ir.geometry.strided_copies import row_major
from ...ir.layout.layout import Shape
from ...ir.protocol import ALIGNMENT
from .program import Allocation, View


@dataclass
class Temporary:
    """A buffer that grows as views of it are taken, and is live from phase `first` to `last`.

    Half a phase stands for the time between two phases.
    """

    memory: int
    dtype: DType
    first: float
    last: float
    high: bool
    unit: int
    """Each view that is taken starts on a multiple of this many elements."""
    elements: int = 0
    is_padded: bool = False

    def take(self, shape: Shape) -> View:
        """Append room for a view that overlaps no other, and return the view."""
        start = round_up(self.elements, self.unit)
        self.is_padded |= start != self.elements
        return self.borrow(shape, start)

    def borrow(self, shape: Shape, offset: int = 0) -> View:
        """Return a view at `offset`, which other borrowed views may overlap."""
        self.elements = max(self.elements, offset + math.prod(shape))
        return View(self.memory, offset, shape, row_major(shape))


class MemoryPlan:
    """Allocates temporary buffers from two stacks that grow towards each other.

    Consecutive phases write to opposite stacks, so a chain of phases needs only as much scratch as
    its largest one. Buffers start on multiples of `alignment` bytes.
    """

    def __init__(self, first_memory: int, alignment: int) -> None:
        self._first_memory, self._alignment = first_memory, alignment
        self._temporaries: list[Temporary] = []

    def new(self, dtype: DType, first: float, last: float, *, high: bool) -> Temporary:
        """Add a buffer to the high or the low stack."""
        memory = self._first_memory + len(self._temporaries)
        unit = 1 if self._alignment % dtype.size else self._alignment // dtype.size
        self._temporaries.append(Temporary(memory, dtype, first, last, high, unit))
        return self._temporaries[-1]

    @property
    def is_padded(self) -> bool:
        """Whether aligning the buffers has added any padding."""
        return any(t.is_padded or t.elements % t.unit for t in self._temporaries)

    def place(self, deferred: Container[float] = ()) -> tuple[tuple[Allocation, ...], int]:
        """Return each buffer's byte range, and the total size of the scratch.

        The buffers of `deferred` phases stay live through the next phase.
        """
        extents: dict[int, tuple[int, int]] = {}  # measured from the end at which each stack starts
        live: list[tuple[Temporary, tuple[int, int]]] = []
        size, high_unit = 0, 1
        for new in sorted(self._temporaries, key=lambda temporary: temporary.first):
            unit = math.gcd(new.unit * new.dtype.size, ALIGNMENT)  # a record has any size
            length = round_up(new.elements, new.unit) * new.dtype.size
            if not length:
                extents[new.memory] = 0, 0
                continue
            live = [(t, e) for t, e in live if t.last + (t.last in deferred) >= new.first]
            start = _first_gap(sorted(e for t, e in live if t.high == new.high), length, unit)
            extents[new.memory] = start, start + length
            live.append((new, extents[new.memory]))
            tops = (max((e[1] for t, e in live if t.high == high), default=0) for high in (0, 1))
            size, high_unit = max(size, sum(tops)), max(high_unit, unit * new.high)
        size = round_up(size, high_unit)
        allocations = tuple(
            Allocation(size - stop, size - start, t.dtype)
            if t.high and stop
            else Allocation(start, stop, t.dtype)
            for t in self._temporaries
            for start, stop in [extents[t.memory]]
        )
        return allocations, size


def _first_gap(taken: Sequence[tuple[int, int]], length: int, unit: int) -> int:
    start = 0
    for low, high in taken:
        if start + length <= low:
            break
        start = round_up(high, unit)
    return start


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
