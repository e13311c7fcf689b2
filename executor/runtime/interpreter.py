"""Runs a program on any array library and transport, and pools its scratch between runs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..arrays.library import Library
from ..lowering.builder import Lowering
from ..lowering.local_work import as_strided_copies
from ..lowering.program import (
    Batch,
    Collective,
    Combine,
    Copies,
    Copy,
    Fill,
    IndexedCopy,
    Instruction,
    Program,
    ProgramPhase,
    Scale,
    View,
)
from ..transports.transport import Transport, Wait
from .failures import LostPeers

_MOST_IDLE_BLOCKS = 2


class Scratch:
    """A block of scratch memory.

    It caches each program's views of it for that program's next run.
    """

    def __init__(self, memory: Any, size: int, pool: "Pool") -> None:
        self.memory, self.size, self._pool = memory, size, ref(pool)
        self.views: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def give_back(self) -> None:
        if (pool := self._pool()) and len(pool.idle) < _MOST_IDLE_BLOCKS:
            pool.idle.append(self)


class Pool:
    """Keeps the unused scratch blocks of one device and stream."""

    def __init__(self, library: Library, device: Any) -> None:
        self._library, self._device = library, device
        self.idle: list[Scratch] = []

    def take(self, size: int) -> Scratch:
        """Return a block of at least `size` bytes."""
        # A run's thread may give a block back meanwhile, so pop one first and then check its size.
        block = self.idle.pop() if self.idle else None
        if block and block.size >= size:
            return block
        del block  # it is too small, so free it before allocating its replacement
        return Scratch(self._library.empty((size,), "uint8", self._device), size, self)


def interpret(
    program: Program,
    shards: Sequence[Any],
    library: Library,
    transport: Transport,
    scratch: Scratch,
    lowering: Callable[[], Lowering],
    inline: bool = False,
    tag: int = 0,
) -> Iterator[bool]:
    """Run a program as a generator. `shards` has the rank's inputs and then its outputs.

    It pauses in each phase while the calls are in flight, and yields whether that phase is the
    last. If `inline`, a collective that overlaps no other work runs on the current stream.
    `lowering` is called only to word the error for a lost peer. `tag` marks the run's messages.
    """
    kept = scratch.views.get(program) or scratch.views.setdefault(program, {})
    first_allocation, view_of = len(shards), library.view
    allocations: dict[int, Any] = {}

    def memory_of(memory: int) -> Any:
        if memory < first_allocation:
            return shards[memory]
        if memory not in allocations:
            allocation = program.allocations[memory - first_allocation]
            allocations[memory] = library.allocation(scratch.memory, allocation)
        return allocations[memory]

    def at(view: View) -> Any:
        if (memory := view.memory) < first_allocation:
            return view_of(shards[memory], view)
        if (found := kept.get(view)) is None:
            found = kept[view] = view_of(memory_of(memory), view)
        return found

    def copy_all(copies: Copies) -> None:
        library.copy_all(list(map(at, copies.targets)), list(map(at, copies.sources)))

    def perform(instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Copies():  # the usual case, and a pattern with fields is slow to match
                    copy_all(instruction)
                case IndexedCopy(target, source):
                    memories = memory_of(target.memory), memory_of(source.memory)
                    if not library.copy_by_index(*memories, instruction):
                        copy_all(as_strided_copies(instruction))
                case Copy(target, source):
                    library.copy(at(target), at(source))
                case Fill(target, value):
                    library.fill(at(target), value)
                case Scale(target, source, by, divide):
                    library.scale(at(target), at(source), by, divide)
                case Combine(target, left, right, op):
                    library.combine(at(target), at(left), at(right), op)

    def start(call: Batch | Collective) -> Wait:
        if isinstance(call, Batch):
            messages = [(peer, at(view), sends) for peer, view, sends in call.messages]
            return transport.post(call.group, messages, tag)
        source, target = call.source, call.target
        return transport.collective(call, source and at(source), target and at(target), tag)

    def start_all(phase: ProgramPhase) -> list[Wait]:
        if inline and len(phase.calls) == 1 and not (phase.during or phase.deferred or unfinished):
            (call,) = phase.calls
            if isinstance(call, Collective):
                source, target = call.source, call.target
                transport.run_collective(call, source and at(source), target and at(target))
                return []
        return list(map(start, phase.calls))

    lost: LostPeers | None = None
    unfinished: deque[tuple[int, list[Wait]]] = deque()
    for index, phase in enumerate(program.phases):
        perform(phase.before)
        try:
            unfinished.append((index, start_all(phase)))
        except transport.failures as error:
            lost = lost or LostPeers(lowering())
            lost.record(index, error)
            raise lost.error(stopped_in=unfinished[0][0] if unfinished else index) from error
        perform(phase.during)
        yield index + 1 == len(program.phases)
        still_in_flight = 1 if phase.deferred else 0
        while len(unfinished) > still_in_flight:
            oldest, waits = unfinished.popleft()
            for wait in waits:
                try:
                    wait()
                except transport.failures as error:
                    lost = lost or LostPeers(lowering())
                    if not lost.record(oldest, error):
                        raise lost.error(stopped_in=oldest) from error
            perform(program.phases[oldest].after)
    if lost:
        raise lost.error()
    # After a failure the transport may still write to the scratch, so it is not reused then.
    scratch.give_back()
