"""One rank's program: offsets, strides and peers, with no array library or transport."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ...ir.caches import cached
from ...ir.dtypes import DType, Reduction
from ...ir.geometry.index_sets import StridedRange
from ...ir.kinds import Kind
from ...ir.layout.layout import Shape
from ...ir.steps import Order

Strides = tuple[int, ...]


class View(NamedTuple):
    """Strided elements of one memory. A run's memories are its inputs, outputs, then scratch."""

    memory: int
    offset: int
    shape: Shape
    strides: Strides
    ranges: tuple[tuple[StridedRange, ...], ...] = ()
    """If given, the indices that it takes of each dim. Only an `IndexedCopy` can use it then."""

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
        """Return a box of this view, from `offsets` on."""
        skip = sum(map(operator.mul, offsets, self.strides))
        return View(self.memory, self.offset + skip, shape, self.strides)

    def at(self, ranges: Sequence[StridedRange]) -> "View":
        """Return one range of each dim. A range of several blocks becomes two dims."""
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
        """Return the same elements, with the dim that is to vary fastest last."""
        if order == "C":
            return self
        return View(self.memory, self.offset, self.shape[::-1], self.strides[::-1])

    def reshaped(self, shape: Shape, skip: int = 0) -> "View":
        """Return contiguous elements of a new shape, `skip` past this view's first."""
        return View(self.memory, self.offset + skip, shape, row_major(shape))


Interiors = tuple[tuple[int, View], ...]
"""The inputs that already lie in their places in an output, each with its view of that output."""


@cached(1024)
def row_major(shape: Shape) -> Strides:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def strides_in(order: Order, shape: Shape) -> Strides:
    """Return the strides of a contiguous array."""
    return row_major(shape) if order == "C" else row_major(shape[::-1])[::-1]


def whole_view(memory: int, shape: Shape, strides: Strides) -> View:
    """View a whole array. A memory starts at its lowest address, even if strides run backwards."""
    backwards = zip(shape, strides, strict=True) if min(strides, default=0) < 0 else ()
    return View(memory, sum((1 - n) * step for n, step in backwards if step < 0), shape, strides)


class Copy(NamedTuple):
    """A copy, which casts if its views differ in dtype. No other instruction does."""

    target: View
    source: View


class Copies(NamedTuple):
    """Copies that may run in any order, or as one."""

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
    """A copy between views of one dtype, whose `ranges` have the same form, one by one.

    A library does it by index, or as a strided copy for each choice of one range on every dim.
    """

    target: View
    source: View
    prepared: dict[object, Any] = field(default_factory=dict)
    """What has been worked out for the next run, by whoever did."""


Instruction = Copy | Copies | IndexedCopy | Fill | Scale | Combine


class Message(NamedTuple):
    """A flat view, never empty. Messages between two ranks match in the order of posting."""

    peer: int
    view: View
    sends: bool


class Batch(NamedTuple):
    """Messages that are posted in one call. `group` is an index into the capabilities' groups."""

    group: int
    messages: tuple[Message, ...]


class Collective(NamedTuple):
    """A backend's own collective on flat views. `root` is a place among the group's members.

    A view is None on a rank that has no such side, as for the target of a gather off its root.
    An all_to_all has counts and offsets for each member, and an all_gather has target counts.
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


class ProgramPhase(NamedTuple):
    """One phase on one rank: local work before, during and after its calls."""

    before: tuple[Instruction, ...] = ()
    calls: tuple[Batch | Collective, ...] = ()
    during: tuple[Instruction, ...] = ()
    after: tuple[Instruction, ...] = ()
    deferred: bool = False
    """Whether it is waited for only once the next phase has made its calls."""

    @property
    def is_idle(self) -> bool:
        return not (self.before or self.calls or self.during or self.after)


class Allocation(NamedTuple):
    """Bytes of the run's scratch, read as one dtype."""

    start: int
    stop: int
    dtype: DType


@dataclass(frozen=True, eq=False)
class Program:
    rank: int
    phases: tuple[ProgramPhase, ...]
    allocations: tuple[Allocation, ...]
    scratch_bytes: int
    message_groups: tuple[int, ...]
    """This rank's groups on which any member sends messages."""

    @cached_property
    def has_later_collectives(self) -> bool:
        """Whether any phase after the first calls a collective."""
        return any(isinstance(call, Collective) for one in self.phases[1:] for call in one.calls)
