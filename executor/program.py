"""One rank's program: offsets, strides and peers, with no array library or transport."""

import math
from functools import lru_cache
from typing import NamedTuple

from ..ir.dtypes import DType, Reduction
from ..ir.kinds import Kind

Shape = tuple[int, ...]
Strides = tuple[int, ...]


class View(NamedTuple):
    """Strided elements of one memory. A run's memories are its inputs, outputs, then regions."""

    memory: int
    offset: int
    shape: Shape
    strides: Strides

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
        return True

    def reshaped(self, shape: Shape, skip: int = 0) -> "View":
        """Contiguous elements, `skip` past this view's first."""
        return View(self.memory, self.offset + skip, shape, row_major(shape))


@lru_cache(maxsize=1024)
def row_major(shape: Shape) -> Strides:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


class Copy(NamedTuple):
    """Only a copy's views may differ in dtype."""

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


Instruction = Copy | Copies | Fill | Scale | Combine


class Message(NamedTuple):
    """A flat view, never empty. Messages between two ranks match in the order of posting."""

    peer: int
    view: View
    sends: bool


class Collective(NamedTuple):
    """A backend's own collective over its whole group, on flat views. It reduces by sum."""

    kind: Kind
    source: View
    target: View
    root: int
    counts: tuple[int, ...]
    """The elements that each rank brings to a gather, or gets from a scatter."""


class Phase(NamedTuple):
    """Local work around one set of transfers. Each batch is posted in one call.

    If `together`, every rank of the group posts its messages as one all-to-all.
    A phase that `lingers` is finished only once the next one has posted its transfers.
    """

    before: tuple[Instruction, ...] = ()
    batches: tuple[tuple[Message, ...], ...] = ()
    collective: Collective | None = None
    during: tuple[Instruction, ...] = ()
    after: tuple[Instruction, ...] = ()
    together: bool = False
    lingers: bool = False
    steps: tuple[tuple[int, Kind], ...] = ()
    """The number and kind of each step at work, for an error to name."""


class Allocation(NamedTuple):
    """Bytes of the run's scratch, read as one dtype."""

    start: int
    stop: int
    dtype: DType


class Program(NamedTuple):
    rank: int
    phases: tuple[Phase, ...]
    regions: tuple[Allocation, ...]
    scratch_bytes: int
