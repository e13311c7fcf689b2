"""Runs a program on any backend."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from ..ir.dtypes import Reduction
from ..ir.kinds import Kind
from .program import Combine, Copy, Fill, Instruction, Phase, Program, Region, Scale, View

Array = TypeVar("Array")
Wait = Callable[[], object]


class Backend(Protocol[Array]):
    """An array library and a transport."""

    def borrow(self, size: int) -> Array:
        """At least `size` bytes of scratch."""

    def give_back(self, scratch: Array) -> None: ...

    def region(self, scratch: Array, region: Region) -> Array: ...

    def view(self, memory: Array, view: View) -> Array: ...

    def copy(self, target: Array, source: Array) -> None: ...

    def fill(self, target: Array, value: float) -> None: ...

    def scale(self, target: Array, source: Array, by: float, divide: bool) -> None: ...

    def combine(self, target: Array, left: Array, right: Array, op: Reduction) -> None: ...

    def post(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        """Start each (peer, flat array, whether to send it). The result is called once."""

    def collective(self, kind: Kind, source: Array, target: Array, root: int) -> Wait:
        """Needed only for the kinds that the backend asked the lowering for."""


def run(program: Program, backend: Backend[Array], shards: Sequence[Array]) -> Iterator[bool]:
    """Run on the inputs and then the outputs in `shards`.

    Pauses in each phase while its transfers are under way, and yields whether it is the last.
    """
    scratch = backend.borrow(program.scratch_bytes)
    memories = [*shards, *(backend.region(scratch, region) for region in program.regions)]

    def at(view: View) -> Array:
        return backend.view(memories[view.memory], view)

    def perform(instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Copy(target, source):
                    backend.copy(at(target), at(source))
                case Fill(target, value):
                    backend.fill(at(target), value)
                case Scale(target, source, by, divide):
                    backend.scale(at(target), at(source), by, divide)
                case Combine(target, left, right, op):
                    backend.combine(at(target), at(left), at(right), op)

    unfinished: deque[tuple[list[Wait], Phase]] = deque()
    for number, phase in enumerate(program.phases, 1):
        perform(phase.before)
        waits = [
            backend.post([(peer, at(view), sends) for peer, view, sends in batch])
            for batch in phase.batches
        ]
        if phase.collective:
            kind, source, target, root = phase.collective
            waits.append(backend.collective(kind, at(source), at(target), root))
        perform(phase.during)
        unfinished.append((waits, phase))
        yield number == len(program.phases)
        while len(unfinished) > phase.lingers:
            waits, oldest = unfinished.popleft()
            for wait in waits:
                wait()
            perform(oldest.after)
    # After a failure the transport may still write to the scratch, so it is not reused then.
    backend.give_back(scratch)
