"""Runs a program on any backend."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, Protocol, TypeVar

from ..ir.dtypes import Reduction
from ..ir.errors import PeerError
from ..ir.kinds import Kind
from .program import (
    Allocation,
    Combine,
    Copies,
    Copy,
    Fill,
    Instruction,
    Phase,
    Program,
    Scale,
    View,
)

Array = TypeVar("Array")
Wait = Callable[[], object]
_PROGRAMS_WITH_VIEWS = 32


class Lane(NamedTuple):
    """Where a run's work goes, whichever call happens to advance it. It holds no process group,
    as one that outlives destroy_process_group() can abort the process at exit.
    """

    entered: Callable[[], AbstractContextManager[object]]
    """A mode in which any of the caller's arrays can be written, with no warning."""
    hand_over: Callable[[], None] = lambda: None
    """Makes the finished work visible to the caller of `wait`."""


class Scratch(Generic[Array]):
    """A block of bytes. It keeps the views that recent programs took of it, for their next run."""

    def __init__(self, memory: Array, size: int) -> None:
        self.memory, self.size = memory, size
        self._views: dict[int, tuple[Program, dict[View, Array]]] = {}

    def views_for(self, program: Program) -> dict[View, Array]:
        if id(program) not in self._views:
            if len(self._views) == _PROGRAMS_WITH_VIEWS:
                del self._views[next(iter(self._views))]
            self._views[id(program)] = program, {}
        return self._views[id(program)][1]


class Backend(Protocol[Array]):
    """An array library and a transport."""

    failures: tuple[type[Exception], ...]
    """What the transport raises when it loses a peer."""

    def lane(self, shards: Sequence[Array]) -> Lane:
        """For a run that starts now."""

    def borrow(self, size: int) -> Scratch[Array]:
        """At least `size` bytes."""

    def give_back(self, scratch: Scratch[Array]) -> None: ...

    def region(self, scratch: Array, region: Allocation) -> Array: ...

    def view(self, memory: Array, view: View) -> Array: ...

    def copy(self, target: Array, source: Array) -> None: ...

    def copy_all(self, targets: Sequence[Array], sources: Sequence[Array]) -> None: ...

    def fill(self, target: Array, value: float) -> None: ...

    def scale(self, target: Array, source: Array, by: float, divide: bool) -> None: ...

    def combine(self, target: Array, left: Array, right: Array, op: Reduction) -> None: ...

    def post(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        """Start each (peer, flat array, whether to send it). The result is called once."""

    # These two are needed only for the kinds that the backend asked the lowering for.

    def post_together(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        raise AssertionError("this backend asked for no collectives")

    def collective(
        self, kind: Kind, source: Array, target: Array, root: int, counts: Sequence[int]
    ) -> Wait:
        raise AssertionError("this backend asked for no collectives")


def run(program: Program, backend: Backend[Array], shards: Sequence[Array]) -> Iterator[bool]:
    """Run on the inputs and then the outputs in `shards`.

    Pauses in each phase while its transfers are under way, and yields whether it is the last.
    """
    scratch = backend.borrow(program.scratch_bytes)
    kept, first_region, view_of = scratch.views_for(program), len(shards), backend.view
    regions: dict[int, Array] = {}

    def at(view: View) -> Array:
        if (memory := view.memory) < first_region:
            return view_of(shards[memory], view)
        if (found := kept.get(view)) is None:
            if memory not in regions:
                regions[memory] = backend.region(
                    scratch.memory, program.regions[memory - first_region]
                )
            found = kept[view] = view_of(regions[memory], view)
        return found

    def perform(instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Copies(targets, sources):
                    backend.copy_all(list(map(at, targets)), list(map(at, sources)))
                case Copy(target, source):
                    backend.copy(at(target), at(source))
                case Fill(target, value):
                    backend.fill(at(target), value)
                case Scale(target, source, by, divide):
                    backend.scale(at(target), at(source), by, divide)
                case Combine(target, left, right, op):
                    backend.combine(at(target), at(left), at(right), op)

    def post(phase: Phase) -> list[Wait]:
        batches = ([(peer, at(view), sends) for peer, view, sends in b] for b in phase.batches)
        if phase.together:
            return [backend.post_together([message for batch in batches for message in batch])]
        waits = list(map(backend.post, batches))
        if phase.collective:
            kind, source, target, root, counts = phase.collective
            waits.append(backend.collective(kind, at(source), at(target), root, counts))
        return waits

    unfinished: deque[tuple[list[Wait], Phase]] = deque()
    for number, phase in enumerate(program.phases, 1):
        perform(phase.before)
        try:
            unfinished.append((post(phase), phase))
        except backend.failures as error:
            raise _lost(program, phase, error) from error
        perform(phase.during)
        yield number == len(program.phases)
        while len(unfinished) > phase.lingers:
            waits, oldest = unfinished.popleft()
            try:
                for wait in waits:
                    wait()
            except backend.failures as error:
                raise _lost(program, oldest, error) from error
            perform(oldest.after)
    # After a failure the transport may still write to the scratch, so it is not reused then.
    backend.give_back(scratch)


def _lost(program: Program, phase: Phase, error: Exception) -> PeerError:
    steps = [f"step {number} ({kind})" for number, kind in phase.steps]
    return PeerError.during(
        program.rank, " or ".join(steps[:3] + ["later"] * bool(steps[3:])), error
    )
