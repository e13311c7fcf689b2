"""Binds a program to memory, an array library and a transport, runs it, and pools its scratch."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

from ..arrays.library import Library, Work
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
    Scale,
    View,
)
from ..transports.transport import Start, Transport, Wait
from .executable import remember_addresses
from .failures import LostPeers

_MOST_IDLE_BLOCKS = 2
# A view takes a few hundred bytes, so this bounds what a routine keeps at some tens of MiB.
_MOST_KEPT_VIEWS = 2**16
# On the host, kept views settle in the heap beside a large array. Once that is freed, malloc gives
# the next one a new address, with page faults. So only a few large sets of arrays are ever kept.
_FEW_SETS, _MOST_HOST_BYTES = 3, 2**24


class Scratch:
    """A block of scratch memory, which goes back to its pool if it has one."""

    def __init__(
        self, library: Library, device: Any, size: int, pool: "Pool | None" = None
    ) -> None:
        self.memory, self.size = library.empty((size,), "uint8", device), size
        self.address = library.address(self.memory)
        self._pool = pool and ref(pool)

    def give_back(self) -> None:
        if (pool := self._pool and self._pool()) and len(pool.idle) < _MOST_IDLE_BLOCKS:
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
        return Scratch(self._library, self._device, size, self)


class _Phase(NamedTuple):
    """A program's phase, with each instruction and call as a function that has its arrays."""

    number: int
    before: list[Work]
    calls: list[Start]
    during: list[Work]
    after: list[Work]
    deferred: bool
    may_block: bool
    """Whether its only call overlaps no other work."""
    is_last: bool


class _Binder:
    """Turns a program's instructions and calls into functions on one run's memory."""

    def __init__(
        self, program: Program, library: Library, transport: Transport, memories: list[Any]
    ) -> None:
        """`memories` are the block of scratch, and then the shards."""
        self._program, self._library, self._transport = program, library, transport
        self._scratch, *shards = memories
        self._memories, self._shards = dict(enumerate(shards)), len(shards)
        self.views = 0
        """How many views it has taken."""

    def phases(self) -> Iterator[_Phase]:
        phases, follows_a_deferred = self._program.phases, False
        for number, (before, calls, during, after, deferred) in enumerate(phases):
            yield _Phase(
                number,
                self._work(before),
                list(map(self._call, calls)),
                self._work(during),
                self._work(after),
                deferred,
                len(calls) == 1 and not (during or deferred or follows_a_deferred),
                number == len(phases) - 1,
            )
            follows_a_deferred = deferred

    def _array(self, view: View | None) -> Any:
        if view is None:
            return None
        if (memory := self._memories.get(view.memory)) is None:
            allocation = self._program.allocations[view.memory - self._shards]
            memory = self._library.allocation(self._scratch, allocation)
            self._memories[view.memory] = memory
        self.views += 1
        return self._library.view(memory, view)

    def _arrays(self, views: Iterable[View | None]) -> list[Any]:
        return list(map(self._array, views))

    def _work(self, instructions: Sequence[Instruction]) -> list[Work]:
        return [work for instruction in instructions for work in self._instruction(instruction)]

    def _instruction(self, instruction: Instruction) -> list[Work]:
        library, array = self._library, self._array
        match instruction:
            case Copies(targets, sources):
                return library.copies(self._arrays(targets), self._arrays(sources))
            case Copy(target, source):
                return library.copies([array(target)], [array(source)])
            case IndexedCopy(target, source):
                work = library.indexed_copy(array(target), array(source), instruction)
                return [work] if work else self._instruction(as_strided_copies(instruction))
            case Fill(target, value):
                return [partial(library.fill, array(target), value)]
            case Scale(target, source, by, divides):
                return [partial(library.scale, array(target), array(source), by, divides)]
            case Combine(target, left, right, op):
                return [partial(library.combine, array(target), array(left), array(right), op)]

    def _call(self, call: Batch | Collective) -> Start:
        if isinstance(call, Batch):
            messages = [(peer, self._array(view), sends) for peer, view, sends in call.messages]
            return self._transport.prepare_messages(call.group, messages)
        return self._transport.prepare(call, self._array(call.source), self._array(call.target))


class Routine:
    """A program that runs on one array library and transport.

    A run first binds the program to its memory. Allocators return the same addresses again and
    again, so the routine keeps what it has bound for addresses that recur. Those views do not own
    their memory, so no array is kept alive.
    """

    def __init__(
        self, program: Program, caller: Library, transport: Transport, lowering: Lowering
    ) -> None:
        """Prepare for shards of `caller`. `lowering` words the error for a lost peer."""
        self.program, self.library = program, transport.library.serving(caller)
        self._caller, self._transport, self._lowering = caller, transport, lowering
        self._kept: dict[Hashable, list[_Phase] | None] = {}
        """The bound phases by their memory's addresses, or None if those were seen just once."""
        self._is_on_the_host, self._times_kept = str(transport.device) == "cpu", 0
        # On a GPU, the allocator must be told of a message's memory, through a tensor that owns it.
        needs_owners = program.message_groups and not self._is_on_the_host
        self._room = 0 if needs_owners else _MOST_KEPT_VIEWS
        """For how many sets of addresses its views leave room."""

    def _may_keep(self, shards: list[Any]) -> bool:
        if not self._is_on_the_host or self._times_kept < _FEW_SETS:
            return True
        return bool(self._times_kept * sum(shard.nbytes for shard in shards) < _MOST_HOST_BYTES)

    def _bound(self, shards: list[Any], scratch: Scratch, key: Hashable) -> Iterable[_Phase]:
        """Return the phases for this memory, and keep them if a run has been there before."""
        memories = [scratch.memory, *self.library.adopt(shards, self._caller)]
        keeps = key in self._kept and self._may_keep(shards)
        unowned = self.library.unowned(memories) if keeps else None
        binder = _Binder(self.program, self.library, self._transport, unowned or memories)
        if unowned is None:
            if key and self._room and key not in self._kept:
                remember_addresses(self._kept, key, None, shards, self._room)
            return binder.phases()
        phases = self._kept[key] = list(binder.phases())
        self._times_kept += 1
        if (room := _MOST_KEPT_VIEWS // max(binder.views, 1)) < self._room:
            self._room = room
            if len(self._kept) > room:
                self._kept = {key: phases} if room else {}
        return phases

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
        last. `tag` marks the run's messages. If it `blocks`, a call that overlaps no other work
        is a blocking one. `addresses` are those of the shards.
        """
        key = addresses and (addresses, scratch.address)
        unfinished: list[tuple[int, list[Wait], list[Work]]] = []
        lost = None
        for phase in self._kept.get(key) or self._bound(shards, scratch, key):
            number, before, calls, during, after, deferred, may_block, is_last = phase
            for work in before:
                work()
            waits = []
            try:
                for start in calls:
                    if wait := start(tag, blocks and may_block):
                        waits.append(wait)
            except self._transport.failures as error:
                lost = lost or LostPeers(self._lowering)
                lost.record(number, error)
                raise lost.error(stopped_in=unfinished[0][0] if unfinished else number) from error
            if waits or after or deferred:
                unfinished.append((number, waits, after))
            for work in during:
                work()
            yield is_last
            while len(unfinished) > deferred:
                number, waits, after = unfinished.pop(0)
                for wait in waits:
                    try:
                        wait()
                    except self._transport.failures as error:
                        lost = lost or LostPeers(self._lowering)
                        if not lost.record(number, error):
                            raise lost.error(stopped_in=number) from error
                for work in after:
                    work()
        if lost:
            raise lost.error()
        # After a failure the transport may still write to the scratch, so it is not reused then.
        scratch.give_back()
