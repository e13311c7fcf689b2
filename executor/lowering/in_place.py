"""Makes a program safe for outputs that share memory with its inputs.

Peers do not know of the overlap, so the calls stay as they are. The emitters stage whatever would
land on an input, and leave those copies for the end of their phase. This module orders them, and
saves in scratch the pieces of the input that are overwritten before their last read.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from operator import sub
from typing import NamedTuple

from ...ir.dtypes import DType
from ...ir.geometry.index_sets import shared_ranges
from ...ir.geometry.shard_table import ShardTable
from ...ir.geometry.strided_copies import small_boxes
from ...ir.steps import Order
from .aliasing import Extent, Overlaps, overlapping_pairs, share_memory
from .local_work import Pair, as_strided_copies, copy_instructions
from .memory_plan import MemoryPlan, Temporary
from .program import (
    Batch,
    Collective,
    Combine,
    Copies,
    Copy,
    IndexedCopy,
    Instruction,
    ProgramPhase,
    Scale,
    View,
)


class SharedMemory:
    """Tells where views of a rank's inputs and outputs lie in the memory that they share."""

    def __init__(
        self, overlaps: Overlaps, shards: Sequence[View], dtypes: Sequence[DType], inputs: int
    ) -> None:
        self._shards, self.dtypes = shards, dtypes
        self._places = {shard: (block, address) for shard, block, address in overlaps}
        self._at_risk: dict[int, dict[int, Extent]] = defaultdict(dict)
        """For each block of memory, the inputs in it whose values a write could change."""
        for shard, block, _ in overlaps:
            if shard < inputs:
                self._at_risk[block][shard] = self.extent(shards[shard])

    def holds(self, view: View) -> bool:
        return view.memory in self._places

    def is_at_risk(self, view: View) -> bool:
        """Tell whether a view is of an input that the run may overwrite."""
        place = self._places.get(view.memory)
        return place is not None and view.memory in self._at_risk[place[0]]

    def _address(self, view: View) -> int:
        return self._places[view.memory][1] + view.offset * self.dtypes[view.memory].size

    def extent(self, view: View) -> Extent:
        """Return the memory of a view, or for an indexed view that of its whole shard."""
        view = self._shards[view.memory] if view.ranges else view
        width = self.dtypes[view.memory].size
        return Extent.of(self._address(view), view.shape, view.strides, width)

    def coincide(self, a: View, b: View) -> bool:
        """Tell whether two views have the same elements at the same addresses."""
        return (
            self.holds(a)
            and self.holds(b)
            and self._address(a) == self._address(b)
            and a[2:] == b[2:]
            and self.dtypes[a.memory] == self.dtypes[b.memory]
        )

    def lands_on_an_input(self, target: View) -> bool:
        if not self.holds(target):
            return False
        extent, inputs = self.extent(target), self._at_risk[self._places[target.memory][0]]
        return any(share_memory(extent, other) for other in inputs.values())

    def spare_unmoved(
        self,
        tables: Sequence[ShardTable],
        inputs: Mapping[int, View],
        outputs: Mapping[int, View],
        order: Order,
    ) -> None:
        """Stop protecting the inputs of a tensor that lie wholly in their places in its outputs.

        A route of several steps may write there, but only the values that are there already.
        """
        step, moved = 1 if order == "C" else -1, set()
        for row, held in inputs.items():
            unmoved = 0
            for other, wanted in outputs.items():
                regions = tables[0].region(row)[::step], tables[1].region(other)[::step]
                for ranges in product(*map(shared_ranges, *regions)):
                    piece = held.at([pair[0] for pair in ranges])
                    if self.coincide(piece, wanted.at([pair[1] for pair in ranges])):
                        unmoved += piece.size
            if unmoved < tables[0].size[row]:
                moved.add(held.memory)
        for held in inputs.values():
            if held.memory not in moved and self.holds(held):
                self._at_risk[self._places[held.memory][0]].pop(held.memory, None)


class Overwrites(NamedTuple):
    """What one phase writes over the inputs."""

    copies: list[Pair]
    """The copies that are left for the end of the phase."""
    early: list[View]
    """The targets of the phase's other instructions and calls."""


class Protection:
    """Rewrites a program's phases so that each read of an input sees its original values."""

    def __init__(self, shared: SharedMemory, memory: MemoryPlan, piece_bytes: int) -> None:
        """Copies that wait for each other go through scratch in pieces of `piece_bytes`."""
        self._shared, self._memory, self._piece_bytes = shared, memory, piece_bytes
        self._temporaries: dict[tuple[str, DType, float, float], Temporary] = {}
        self.cyclic_bytes = 0
        """The most bytes in one phase of copies that had to be cut into pieces."""

    def apply(
        self, phases: Sequence[ProgramPhase], overwrites: Sequence[Overwrites]
    ) -> list[ProgramPhase]:
        copies = [list(_strided(own.copies)) for own in overwrites]
        phases = list(phases)
        if len(phases) > 1 or overwrites[0].early:
            self._save_inputs(phases, copies, [own.early for own in overwrites])
        return [
            phase._replace(after=(*phase.after, *self._in_safe_order(own, now)))
            for now, (phase, own) in enumerate(zip(phases, copies, strict=True))
        ]

    def _temporary(self, use: str, like: View, first: float, last: float) -> Temporary:
        """Return the scratch for one use. Another use must not share it, whatever its lifetime."""
        key = use, self._shared.dtypes[like.memory], first, last
        if key not in self._temporaries:
            self._temporaries[key] = self._memory.new(*key[1:], high=False)
        return self._temporaries[key]

    def _save_inputs(
        self, phases: list[ProgramPhase], copies: list[list[Pair]], early: Sequence[list[View]]
    ) -> None:
        """Save each piece that is read after it is overwritten, and read it from there instead."""
        shared = self._shared
        last_read: dict[View, int] = {}

        def rewrite(now: int, read: Callable[[View], View]) -> None:
            phases[now] = _with_reads(phases[now], read, shared)
            copies[now] = [(target, read(source)) for target, source in copies[now]]

        def note(view: View) -> View:
            if shared.is_at_risk(view):
                last_read[view] = now
            return view

        writes: list[tuple[View, int, bool]] = []
        for now in range(len(phases)):
            rewrite(now, note)
            writes += ((view, now, True) for view in early[now])
            writes += ((target, now, False) for target, _ in copies[now])

        reads, saved_in = list(last_read), dict[View, int]()
        extents = list(map(shared.extent, (*reads, *(view for view, _, _ in writes))))
        for first, second in overlapping_pairs(extents):
            if first < len(reads) <= second:
                view, (_, when, is_early) = reads[first], writes[second - len(reads)]
                if when < last_read[view] + is_early:
                    saved_in[view] = min(when, saved_in.get(view, when))

        saves: dict[int, list[Pair]] = defaultdict(list)
        for view, when in saved_in.items():
            saves[when].append(
                (self._temporary("saved", view, when, last_read[view]).take(view.shape), view)
            )
        saved: dict[View, View] = {}
        for now in range(len(phases) if saves else 0):
            saved.update((view, copy) for copy, view in saves[now])
            rewrite(now, lambda view: saved.get(view, view))
            before = (*copy_instructions(saves[now]), *phases[now].before)
            phases[now] = phases[now]._replace(before=before)

    def _in_safe_order(self, copies: list[Pair], now: int) -> Iterator[Instruction]:
        """Order copies so that none overwrites what a later one reads, and break their cycles."""
        shared = self._shared
        if not any(shared.is_at_risk(source) for _, source in copies):
            yield from copy_instructions(copies)
            return
        queue = _CopyQueue(copies, shared)
        yield from queue.ready()
        if not (stuck := list(queue.pending.values())):
            return
        local = [pair for pair in stuck if shared.is_at_risk(pair[1])]
        size = sum(source.size * shared.dtypes[source.memory].size for _, source in local)
        self.cyclic_bytes = max(self.cyclic_bytes, size)
        # Once all that arrived has been written, the phase's staging is free for other use.
        when = now + 0.5 * (len(local) == len(stuck))
        queue = _CopyQueue([piece for pair in stuck for piece in self._pieces(pair)], shared)
        used: dict[int, int] = {}
        yield from queue.ready()
        while queue.pending:
            if not any(source.memory in used for _, source in queue.pending.values()):
                used.clear()
            saves = []
            for number in queue.in_a_cycle():
                source = queue.pending[number][1]
                spare = self._temporary("spare", source, when, when)
                copy = spare.borrow(source.shape, used.get(spare.memory, 0))
                used[spare.memory] = copy.offset + copy.size
                saves.append((copy, source))
                queue.read_from(number, copy)
            yield from copy_instructions(saves)
            yield from queue.ready()

    def _pieces(self, copy: Pair) -> Iterator[Pair]:
        target, source = copy
        if not self._shared.is_at_risk(source):
            yield copy
            return
        most = max(self._piece_bytes // self._shared.dtypes[source.memory].size, 1)
        for lower, upper in small_boxes(((0,) * len(source.shape), source.shape), most):
            shape = tuple(map(sub, upper, lower))
            yield target.part(lower, shape), source.part(lower, shape)


class _CopyQueue:
    """Holds back each copy until those that read its target have run."""

    def __init__(self, copies: Sequence[Pair], shared: SharedMemory) -> None:
        self.pending = dict(enumerate(copies))
        self._readers: list[set[int]] = [set() for _ in copies]
        """For each copy, the pending ones that read its target."""
        self._writers: list[list[int]] = [[] for _ in copies]
        reading = [n for n, (_, source) in enumerate(copies) if shared.is_at_risk(source)]
        views = [*(copies[n][1] for n in reading), *(target for target, _ in copies)]
        for first, second in overlapping_pairs(list(map(shared.extent, views))):
            if first < len(reading) <= second:
                self._readers[second - len(reading)].add(reading[first])
                self._writers[reading[first]].append(second - len(reading))
        self._free = [n for n in self.pending if not self._readers[n]]

    def _release(self, reader: int) -> None:
        while self._writers[reader]:
            self._readers[writer := self._writers[reader].pop()].remove(reader)
            if not self._readers[writer]:
                self._free.append(writer)

    def ready(self) -> Iterator[Instruction]:
        """Yield instructions for all copies that can run, in batches of independent ones."""
        while batch := self._free:
            self._free = []
            yield from copy_instructions([self.pending.pop(number) for number in batch])
            for number in batch:
                self._release(number)

    def in_a_cycle(self) -> list[int]:
        """Return copies in a cycle whose sources, once saved, let another copy run."""
        seen = {number := next(iter(self.pending))}
        while unseen := self._readers[number] - seen:
            seen.add(number := min(unseen))
        return sorted(self._readers[number])

    def read_from(self, number: int, saved: View) -> None:
        self.pending[number] = self.pending[number][0], saved
        self._release(number)


def _strided(copies: Sequence[Pair]) -> Iterator[Pair]:
    """Yield the copies, with each indexed one as its strided pieces."""
    for pair in copies:
        if pair[0].ranges or pair[1].ranges:
            (indexed,) = copy_instructions([pair])
            assert isinstance(indexed, IndexedCopy)
            yield from zip(*as_strided_copies(indexed), strict=True)
        else:
            yield pair


def _with_reads(
    phase: ProgramPhase, read: Callable[[View], View], shared: SharedMemory
) -> ProgramPhase:
    """Return the phase with `read` applied to each view that it may read an input through."""

    def rewritten(instruction: Instruction) -> Instruction:
        if isinstance(instruction, IndexedCopy) and shared.is_at_risk(instruction.source):
            instruction = as_strided_copies(instruction)
        match instruction:
            case Copies(targets, sources):
                return Copies(targets, tuple(map(read, sources)))
            case Copy() | Scale():
                return instruction._replace(source=read(instruction.source))
            case Combine(target, left, right, op):
                return Combine(target, read(left), read(right), op)
        return instruction

    def rewritten_call(call: Batch | Collective) -> Batch | Collective:
        if isinstance(call, Batch):
            messages = tuple(message._replace(view=read(message.view)) for message in call.messages)
            return Batch(call.group, messages)
        # A broadcast's root has its input as the target too.
        source, target = (view and read(view) for view in (call.source, call.target))
        return call._replace(source=source, target=target)

    before, during, after = (
        tuple(map(rewritten, work)) for work in (phase.before, phase.during, phase.after)
    )
    return ProgramPhase(before, tuple(map(rewritten_call, phase.calls)), during, after)
