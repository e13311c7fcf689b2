"""Prepares a program for an array library and a transport, runs it, and pools its scratch."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..arrays.library import Library
from ..arrays.numpy import NUMPY, unowned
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
from .executable import BUFFERS_KEPT, remember
from .failures import LostPeers

_MOST_IDLE_BLOCKS = 2
# The views of a longer program would take much memory.
_MOST_KEPT_VIEWS = 4096

Arrays = list[Any]
"""The views that one phase works on, in the order in which its functions index them."""


class Scratch:
    """A block of scratch memory.

    It caches each routine's views of it for that routine's next run.
    """

    def __init__(self, memory: Any, size: int, pool: "Pool") -> None:
        self.memory, self.size, self._pool = memory, size, ref(pool)
        self.views: WeakKeyDictionary[Routine, _Views] = WeakKeyDictionary()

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


class _Phase:
    """A program's phase, with each instruction and call as a function of the phase's arrays."""

    def __init__(
        self, phase: ProgramPhase, shards: int, library: Library, transport: Transport
    ) -> None:
        self._library, self._transport = library, transport
        self._views: list[View | None] = []
        self.before, self.during, self.after = (
            list(map(self._instruction, work)) for work in (phase.before, phase.during, phase.after)
        )
        self.calls, self.deferred = list(map(self._call, phase.calls)), phase.deferred
        self.may_block = len(phase.calls) == 1 and not (phase.during or phase.deferred)
        """Whether its only call overlaps no other work."""
        views = [(slot, view) for slot, view in enumerate(self._views) if view]
        self.of_shards = [(slot, view.memory, view) for slot, view in views if view.memory < shards]
        self.of_scratch = [(slot, view) for slot, view in views if view.memory >= shards]
        self.size = len(self._views)
        del self._views

    def _slots(self, views: Iterable[View | None]) -> slice:
        start = len(self._views)
        self._views += views
        return slice(start, len(self._views))

    def _instruction(self, instruction: Instruction) -> Callable[[Arrays], object]:
        library = self._library
        if isinstance(instruction, IndexedCopy) and not library.tries_indexing(instruction):
            instruction = as_strided_copies(instruction)
        if isinstance(instruction, Copies):
            if len(instruction.targets) > 1:
                targets, sources = map(self._slots, instruction)
                return lambda arrays: library.copy_all(arrays[targets], arrays[sources])
            instruction = Copy(instruction.targets[0], instruction.sources[0])
        first = len(self._views)
        match instruction:
            case IndexedCopy(target, source):
                views, copy = self._slots((target, source)), instruction
                return lambda arrays: _copy_by_index(library, arrays[views], copy)
            case Copy():
                self._slots(instruction)
                return lambda arrays: library.copy(arrays[first], arrays[first + 1])
            case Fill(target, value):
                self._slots([target])
                return lambda arrays: library.fill(arrays[first], value)
            case Scale(target, source, by, divides):
                self._slots((target, source))
                return lambda arrays: library.scale(arrays[first], arrays[first + 1], by, divides)
            case Combine(target, left, right, op):
                self._slots((target, left, right))
                return lambda a: library.combine(a[first], a[first + 1], a[first + 2], op)

    def _call(self, call: Batch | Collective) -> Callable[[Arrays, int, bool], Wait | None]:
        """Return a function that starts a call. If told that it may block, it may also end it."""
        transport = self._transport
        if isinstance(call, Batch):
            peers, views, sends = zip(*call.messages, strict=True)
            flats, group = self._slots(views), call.group
            return lambda arrays, tag, _: transport.post(
                group, list(zip(peers, arrays[flats], sends, strict=True)), tag
            )
        source, start = self._slots((call.source, call.target)).start, transport.prepare(call)
        return lambda arrays, tag, blocks: start(arrays[source], arrays[source + 1], tag, blocks)


def _copy_by_index(library: Library, memories: Arrays, copy: IndexedCopy) -> None:
    if not library.copy_by_index(memories[0], memories[1], copy):
        sides = zip(memories, as_strided_copies(copy), strict=True)
        library.copy_all(*([library.view(memory, v) for v in views] for memory, views in sides))


class _Views:
    """A routine's views for one block of scratch."""

    def __init__(self) -> None:
        self.allocations: dict[int, Any] = {}
        self.by_phase: dict[int, Arrays] = {}
        """Each phase's arrays, with None in place of the views of shards."""
        self.by_addresses: dict[Hashable, list[Arrays] | None] = {}
        """Each phase's arrays, complete, for shards at addresses that runs have come back to."""


class Routine:
    """A program that is ready to run on one array library and transport.

    All that does not depend on a run's memory is worked out here, so that a run only takes its
    views and makes its calls. The routine keeps no caller's array alive.
    """

    def __init__(
        self,
        program: Program,
        shards: int,
        caller: Library,
        transport: Transport,
        lowering: Lowering,
    ) -> None:
        """Prepare for so many shards of `caller`. `lowering` words the error for a lost peer."""
        self.program, self.library = program, transport.library.serving(caller)
        self._shards, self._caller, self._lowering = shards, caller, lowering
        self._failures = transport.failures
        self._phases = [_Phase(phase, shards, self.library, transport) for phase in program.phases]
        # Only NumPy can view memory without owning it. A tensor's view would keep its storage.
        self._keeps_views = transport.library is NUMPY and (
            sum(phase.size for phase in self._phases) <= _MOST_KEPT_VIEWS
        )

    def _of_scratch(self, index: int, views: _Views, scratch: Scratch) -> Arrays:
        library, phase, allocations = self.library, self._phases[index], views.allocations
        arrays = [None] * phase.size
        for slot, view in phase.of_scratch:
            if (memory := allocations.get(view.memory)) is None:
                allocation = self.program.allocations[view.memory - self._shards]
                memory = allocations[view.memory] = library.allocation(scratch.memory, allocation)
            arrays[slot] = library.view(memory, view)
        views.by_phase[index] = arrays
        return arrays

    def _arrays(
        self, index: int, memories: Sequence[Any], views: _Views, scratch: Scratch
    ) -> Arrays:
        arrays = (views.by_phase.get(index) or self._of_scratch(index, views, scratch)).copy()
        view_of = self.library.view
        for slot, memory, view in self._phases[index].of_shards:
            arrays[slot] = view_of(memories[memory], view)
        return arrays

    def _kept(
        self, shards: list[Any], addresses: Hashable, views: _Views, scratch: Scratch
    ) -> list[Arrays] | None:
        """Return all phases' arrays for shards at these addresses, from their second run on."""
        if addresses not in views.by_addresses:
            return remember(views.by_addresses, addresses, None, BUFFERS_KEPT)
        memories = list(map(unowned, self.library.adopt(shards, self._caller)))
        kept = [self._arrays(n, memories, views, scratch) for n in range(len(self._phases))]
        views.by_addresses[addresses] = kept
        return kept

    def run(
        self,
        shards: list[Any],
        scratch: Scratch,
        tag: int = 0,
        blocks: bool = False,
        addresses: Hashable = None,
    ) -> Iterator[bool]:
        """Run as a generator. `shards` has the rank's inputs and then its outputs.

        It pauses in each phase while the calls are in flight, and yields whether that phase is the
        last. `tag` marks the run's messages. If it `blocks`, a collective that overlaps no other
        work is a blocking call. `addresses` are those of the shards, if they may be passed again.
        """
        views = scratch.views.get(self) or scratch.views.setdefault(self, _Views())
        kept = None
        if addresses and self._keeps_views:
            kept = views.by_addresses.get(addresses) or self._kept(
                shards, addresses, views, scratch
            )
        memories = shards if kept else self.library.adopt(shards, self._caller)
        phases, lost = self._phases, None
        unfinished: list[tuple[int, Arrays, list[Wait | None]]] = []
        for index, phase in enumerate(phases):
            arrays = kept[index] if kept else self._arrays(index, memories, views, scratch)
            for work in phase.before:
                work(arrays)
            may_block, waits = blocks and phase.may_block and not unfinished, []
            try:
                for start in phase.calls:
                    waits.append(start(arrays, tag, may_block))
            except self._failures as error:
                lost = lost or LostPeers(self._lowering)
                lost.record(index, error)
                raise lost.error(stopped_in=unfinished[0][0] if unfinished else index) from error
            unfinished.append((index, arrays, waits))
            for work in phase.during:
                work(arrays)
            yield phase is phases[-1]
            while len(unfinished) > phase.deferred:
                oldest, arrays, waits = unfinished.pop(0)
                for wait in waits:
                    try:
                        if wait:
                            wait()
                    except self._failures as error:
                        lost = lost or LostPeers(self._lowering)
                        if not lost.record(oldest, error):
                            raise lost.error(stopped_in=oldest) from error
                for work in phases[oldest].after:
                    work(arrays)
        if lost:
            raise lost.error()
        # After a failure the transport may still write to the scratch, so it is not reused then.
        scratch.give_back()
