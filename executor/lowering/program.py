"""The instructions of one rank's program. They depend on no array library or transport."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ...ir.caches import cached
from ...ir.dtypes import DType, Reduction
from ...ir.geometry.index_sets import StridedRange
from ...ir.geometry.strided_copies import row_major
from ...ir.kinds import Kind
from ...ir.layout.layout import Shape
from ...ir.steps import Order

Strides = tuple[int, ...]


class View(NamedTuple):
    """A strided view of one of a run's buffers.

    `memory` is the buffer's index among the run's inputs, then its outputs, then its scratch
    allocations. The offset and the strides count elements.
    """

    memory: int
    offset: int
    shape: Shape
    strides: Strides
    ranges: tuple[tuple[StridedRange, ...], ...] = ()
    """The indices that the view selects on each dim. Only an `IndexedCopy` uses them."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        usual = 1
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent > 1 and stride != usual:
                return False
            usual *= extent
        return not self.ranges

    def part(self, offsets: Sequence[int], shape: Shape) -> "View":
        """Return the box of this view that starts at `offsets` and has the given shape."""
        skip = sum(map(operator.mul, offsets, self.strides))
        return View(self.memory, self.offset + skip, shape, self.strides)

    def at(self, ranges: Sequence[StridedRange]) -> "View":
        """Return the view of one strided range on each dim.

        A range of several blocks adds a dim.
        """
        offset, shape, strides = self.offset, [], []
        for (start, length, blocks, step), stride in zip(ranges, self.strides, strict=True):
            offset += start * stride
            if blocks > 1:
                shape.append(blocks)
                strides.append(step * stride)
            if length > 1:
                shape.append(length)
                strides.append(stride)
        return View(self.memory, offset, tuple(shape) or (1,), tuple(strides) or (1,))

    def in_order(self, order: Order) -> "View":
        """Return the view with its dims reversed for Fortran order, and unchanged for C order."""
        if order == "C":
            return self
        return View(self.memory, self.offset, self.shape[::-1], self.strides[::-1])

    def reshaped(self, shape: Shape, skip: int = 0) -> "View":
        """Return a contiguous view of a new shape that starts `skip` elements after this one."""
        strides = (1,) if len(shape) == 1 else row_major(shape)
        return View(self.memory, self.offset + skip, shape, strides)


@cached(1024)
def strides_in(order: Order, shape: Shape) -> Strides:
    """Return the strides of a contiguous array."""
    return row_major(shape) if order == "C" else row_major(shape[::-1])[::-1]


def whole_view(memory: int, shape: Shape, strides: Strides) -> View:
    """Return the view of a whole array. Its offset counts from the array's lowest address."""
    backwards = zip(shape, strides, strict=True) if min(strides, default=0) < 0 else ()
    return View(memory, sum((1 - n) * step for n, step in backwards if step < 0), shape, strides)


class Copy(NamedTuple):
    """Copies a view, and casts it if the dtypes differ."""

    target: View
    source: View


class Copies(NamedTuple):
    """Several independent copies, which may run in any order or as one fused kernel."""

    targets: tuple[View, ...]
    sources: tuple[View, ...]


class Fill(NamedTuple):
    target: View
    value: float


class Scale(NamedTuple):
    target: View
    source: View
    by: float
    divide: bool


class Combine(NamedTuple):
    target: View
    left: View
    right: View
    op: Reduction


@dataclass(eq=False)
class IndexedCopy:
    """Copies between two views of one dtype whose `ranges` match in length and block count.

    A library does it by index, or as a strided copy for each combination of one range per dim.
    """

    target: View
    source: View
    prepared: dict[object, Any] = field(default_factory=dict)
    """A cache in which libraries keep the indices or the strided copies for later runs."""


Instruction = Copy | Copies | IndexedCopy | Fill | Scale | Combine


class Message(NamedTuple):
    """A send or a receive of a flat, non-empty view. Messages match in the order of posting."""

    peer: int
    view: View
    sends: bool


class Batch(NamedTuple):
    """Messages that are posted in one call. `group` is an index into the capabilities' groups."""

    group: int
    messages: tuple[Message, ...]


class Collective(NamedTuple):
    """A call to one of the backend's collectives. `root` is an index among the group's members.

    A view is None on a rank that does not use it, such as the target of a gather on a rank other
    than the root. An all_to_all has counts and offsets for each member, and an all_gather has
    target counts.
    """

    kind: Kind
    group: int
    source: View | None
    target: View | None
    op: Reduction | None = None
    root: int = 0
    target_counts: tuple[int, ...] = ()
    target_offsets: tuple[int, ...] = ()
    source_counts: tuple[int, ...] = ()
    source_offsets: tuple[int, ...] = ()
    is_even: bool = False
    """Whether all members of an all_to_all know that every count, on every rank, is the same."""


class ProgramPhase(NamedTuple):
    """One phase on one rank: local work before, during and after its calls."""

    before: tuple[Instruction, ...] = ()
    calls: tuple[Batch | Collective, ...] = ()
    during: tuple[Instruction, ...] = ()
    after: tuple[Instruction, ...] = ()
    deferred: bool = False
    """Whether the phase overlaps the next: its calls are waited for after that one's have begun."""

    @property
    def is_idle(self) -> bool:
        return not (self.before or self.calls or self.during or self.after)


class Allocation(NamedTuple):
    """A range of bytes in the run's scratch, and the dtype in which it is viewed."""

    start: int
    stop: int
    dtype: DType


@dataclass(frozen=True, eq=False)
class Program:
    """All that one rank does to run a plan, for shards with given strides."""

    rank: int
    phases: tuple[ProgramPhase, ...]
    allocations: tuple[Allocation, ...]
    scratch_bytes: int
    message_groups: tuple[int, ...]
    """This rank's groups on which any member sends messages."""
    changes_input: bool = False
    """Whether it writes other values over an input, which a failure would leave spoiled."""

    @cached_property
    def has_later_collectives(self) -> bool:
        """Whether any phase after the first calls a collective."""
        return any(
            isinstance(call, Collective) for phase in self.phases[1:] for call in phase.calls
        )
