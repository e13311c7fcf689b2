"""Builds one rank's program, phase by phase."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from ...ir.chunks import chunk_ranges
from ...ir.dtypes import DTYPES, DType
from ...ir.layout.layout import shard_table
from ...ir.protocol import ALIGNMENT
from ...ir.schedule import Phase, Reshard, Schedule
from ...ir.steps import Buffer, Order
from .aliasing import Overlaps
from .collectives import emit_all_to_all, emit_collective
from .emitter import Emitter, PhaseWork
from .in_place import Overwrites, Protection, SharedMemory
from .memory_plan import MemoryPlan, Temporary
from .messages import emit_messages, in_batches
from .program import (
    Batch,
    Collective,
    Fill,
    Message,
    Program,
    ProgramPhase,
    Strides,
    View,
    whole_view,
)
from .selection import BackendCall, Capabilities, Selector
from .transfers import BufferChunk, Round, TransferList, check_pieces, transfer_list

# Copies that overwrite each other's sources go through scratch in pieces of at most this size.
_PIECE_BYTES = 2**25
_MOST_PIECES = 2**10


class Lowering:
    """Turns a verified plan into programs for one rank and one transport.

    It holds what does not depend on the strides of the rank's shards: each step's call and
    transfers.
    """

    def __init__(
        self,
        schedule: Schedule,
        ends: Sequence[Buffer],
        participants: Sequence[int],
        rank: int,
        capabilities: Capabilities,
        order: Order = "C",
    ) -> None:
        """Choose each step's call. `ends` are the plan's sources and then its targets."""
        self.schedule, self.ends, self.rank = schedule, ends, rank
        self.capabilities, self.order = capabilities, order
        selector = Selector(schedule, participants, capabilities, order)
        numbers = dict.fromkeys(reshard.number for reshard in schedule.reshards)
        choices = {number: selector.choose(number, rank) for number in numbers}
        self.calls = {number: choice.call for number, choice in choices.items()}
        self.obstacles = {number: why for number, (_, why) in choices.items() if why}
        """For each step that runs as messages, by number, the reason why it is not a collective."""
        self.unreported = dict(self.obstacles)
        """The obstacles that have not yet been considered for a warning to the user."""
        groups = {call.group for call in self.calls.values() if call and call.kind is None}
        self.message_groups = {
            group: {
                rank: n
                for n, rank in enumerate(capabilities.groups[group] if group else participants)
            }
            for group in sorted(groups)
        }
        """For each of this rank's groups that carries messages, each member's index in it."""
        self._transfers: dict[Hashable, TransferList] = {}

    def transfers(self, reshard: Reshard) -> TransferList:
        found = self._transfers.get(key := reshard.signature())
        return found or self._transfers.setdefault(key, transfer_list(reshard, self.rank))

    def received_tensors(self) -> list[str]:
        """Return the names of the tensors of which this rank receives a shard."""
        moves = (reshard.move for reshard in (*self.schedule.reshards, *self.schedule.copies))
        targets = {end.name for end in self.ends[len(self.ends) // 2 :]}
        last = {move.tensor: move.output.layout for move in moves if move.output.name in targets}
        return [name for name, layout in last.items() if shard_table(layout).rows_of(self.rank)]

    def as_run(self, reshard: Reshard) -> Reshard | None:
        """Return the reshard that is executed for this one, or None if another covers it.

        A move with a `via` layout is two reshards, but a native all_reduce does both in one call.
        """
        call, move = self.calls.get(reshard.number), reshard.move
        if move.via is None or call is None or call.kind is None:
            return reshard
        return reshard._replace(output=move.output) if reshard.input is move.input else None

    def program(
        self,
        strides: Sequence[Strides],
        budget: int,
        overlaps: Overlaps = (),
        limit: int | None = None,
    ) -> Program:
        """Build the fastest program whose scratch is within `budget`, or else the smallest.

        `strides` has an entry, in elements, for each of this rank's input and output shards. The
        budget assumes the worst strides, so the first try usually fits. If not, we give up in turn:
        overlapping phases, packing the data that a rank keeps with the rest, and alignment.

        A run that overwrites its inputs may need more than the budget, and aims for `limit`.
        """
        running = filter(None, map(self.as_run, self.schedule.reshards))
        lists = ((self.transfers(reshard), reshard.rounds) for reshard in running)
        check_pieces(
            sum(
                (len(transfers.receives) + len(transfers.sends)) * rounds
                for transfers, rounds in lists
            )
        )
        piece_bytes = _PIECE_BYTES if limit is None else min(limit, _PIECE_BYTES)
        has_all_to_all = any(call and call.kind == "all_to_all" for call in self.calls.values())
        while True:
            build = partial(_Builder, self, strides, overlaps, piece_bytes)
            builder = build(ALIGNMENT, least_scratch=False)
            program = builder.finish(budget)
            if program.changes_input:
                if limit is None:
                    return program
                budget = limit
            if program.scratch_bytes > budget and has_all_to_all:
                builder = build(ALIGNMENT, least_scratch=True)
                program = builder.finish(budget)
            if program.scratch_bytes > budget and builder.memory.is_padded:
                program = build(1, least_scratch=True).finish(budget)
            piece_bytes = min(piece_bytes, builder.cyclic_bytes) // 2
            if (
                program.scratch_bytes <= budget
                or piece_bytes * _MOST_PIECES <= builder.cyclic_bytes
            ):
                return program


class _Builder:
    """Gives each buffer its memory, and has the emitters turn each phase's rounds into calls."""

    def __init__(
        self,
        lowering: Lowering,
        strides: Sequence[Strides],
        overlaps: Overlaps,
        piece_bytes: int,
        alignment: int,
        *,
        least_scratch: bool,
    ) -> None:
        self.lowering, self.rank, self.least_scratch = lowering, lowering.rank, least_scratch
        self.schedule, self.memory = lowering.schedule, MemoryPlan(len(strides), alignment)
        self._index = {phase.number: n for n, phase in enumerate(self.schedule.phases)}
        self._shards: dict[tuple[str, int | None], dict[int, View]] = {}
        """This rank's views of each buffer, or of one chunk of a pipelined buffer, by row."""
        self._pieces: dict[Hashable, dict[Any, Any]] = defaultdict(dict)
        wholes: list[View] = []
        dtypes: list[DType] = []
        for end in lowering.ends:
            table = shard_table(end.layout)
            shards = [
                whole_view(n, shape, strides[n])
                for n, shape in enumerate(table.shapes_of(self.rank), len(wholes))
            ]
            wholes += shards
            dtypes += [DTYPES[end.dtype]] * len(shards)
            views = self._shards[end.name, None] = {}
            for row, shard, offsets, shape in table.places_of(self.rank):
                view = shards[shard].part(offsets, shape) if table.cells else shards[shard]
                views[row] = view.in_order(lowering.order)
        self._shared = self._shared_memory(overlaps, wholes, dtypes) if overlaps else None
        self.phases: list[ProgramPhase] = []
        self._overwrites: list[Overwrites] = []
        for phase in self.schedule.phases:
            self.phases.append(self._phase(phase))
        self.changes_input, self.cyclic_bytes = any(map(any, self._overwrites)), 0
        if self._shared and self.changes_input:
            protection = Protection(self._shared, self.memory, piece_bytes)
            self.phases = protection.apply(self.phases, self._overwrites)
            self.cyclic_bytes = protection.cyclic_bytes

    def _shared_memory(
        self, overlaps: Overlaps, wholes: Sequence[View], dtypes: Sequence[DType]
    ) -> SharedMemory:
        ends, count = self.lowering.ends, len(self.lowering.ends) // 2
        inputs = sum(len(shard_table(end.layout).shapes_of(self.rank)) for end in ends[:count])
        shared = SharedMemory(overlaps, wholes, dtypes, inputs)
        relayed = {r.output.name for r in self.schedule.reshards if r.depth and not r.adjoint}
        for pair in zip(ends[:count], ends[count:], strict=True):
            tables = [shard_table(end.layout) for end in pair]
            if pair[1].name in relayed and not any(table.op for table in tables):
                held, wanted = (self._shards[end.name, None] for end in pair)
                shared.spare_unmoved(tables, held, wanted, self.lowering.order)
        return shared

    def finish(self, budget: int) -> Program:
        """Place the scratch and return the program. Phases overlap if `budget` has room."""
        phases = list(self.phases)
        while len(phases) > 1 and phases[-1].is_idle:
            phases.pop()  # so that an asynchronous run returns with its last call under way
        following = [] if self.changes_input else self.schedule.phases[1 : len(phases)]
        deferred = {number for number, after in enumerate(following) if after.independent}
        allocations, size = self.memory.place(deferred)
        if deferred and size > budget:
            deferred = set()
            allocations, size = self.memory.place()
        return Program(
            self.rank,
            tuple(phase._replace(deferred=n in deferred) for n, phase in enumerate(phases)),
            allocations,
            size,
            message_groups=tuple(self.lowering.message_groups),
            changes_input=self.changes_input,
        )

    def _phase(self, phase: Phase) -> ProgramPhase:
        """Group a phase's rounds by the call that carries them, and emit each call."""
        lowering, work = self.lowering, PhaseWork()
        reshards = list(filter(None, map(lowering.as_run, phase.reshards)))
        # Outputs outlive the phase, so they are placed before any staging.
        outputs: dict[tuple[DType, int], Temporary] = {}
        by_call: dict[tuple[BackendCall, int, DType], list[Round]] = defaultdict(list)
        fills: list[Fill] = []
        for reshard in reshards:
            round_ = self._round(reshard, phase.number - reshard.start, outputs)
            call = lowering.calls.get(reshard.number) or BackendCall()
            by_call[call, reshard.depth, round_.transfers.wire].append(round_)
            fills += round_.gaps()
        self._overwrites.append(work.overwrites)
        if shared := self._shared:
            targets = (fill.target for fill in fills)
            work.overwrites.early.extend(filter(shared.lands_on_an_input, targets))

        # All ranks make their calls in one order: collectives by step, then messages by group.
        calls: list[Collective | Batch] = []
        messages: dict[int, list[Message]] = defaultdict(list)
        for (call, _, wire), rounds in by_call.items():
            if call.kind and (
                collective := self._collective(call, self._emitter(call, rounds, wire, work))
            ):
                calls.append(collective)
        for key in sorted((k for k in by_call if k[0].kind is None), key=lambda k: k[1:]):
            call, _, wire = key
            messages[call.group] += emit_messages(self._emitter(call, by_call[key], wire, work))
        for group, posted in sorted(messages.items()):
            calls += (
                in_batches(posted, group, self.rank, lowering.message_groups[group])
                if posted
                else ()
            )
        return ProgramPhase(
            before=(*fills, *work.before.instructions()),
            calls=tuple(calls),
            during=work.during.instructions(),
            after=(*work.rescaling, *work.after.instructions()),
        )

    def _collective(self, call: BackendCall, emitter: Emitter) -> Collective | None:
        capabilities = self.lowering.capabilities
        if call.kind == "all_to_all":
            return emit_all_to_all(emitter, call, capabilities, least_scratch=self.least_scratch)
        return emit_collective(emitter, call, capabilities.groups[call.group])

    def _emitter(
        self, call: BackendCall, rounds: Sequence[Round], wire: DType, work: PhaseWork
    ) -> Emitter:
        now = len(self.phases)
        # A wider dtype goes at the low end of the scratch, which is aligned whatever its size.
        staging = self.memory.new(wire, now, now, high=now % 2 == 0)
        wide = dict.fromkeys(wire.accumulator(round_.output.dtype) for round_ in rounds)
        accumulators = {dtype: self.memory.new(dtype, now, now, high=False) for dtype in wide}
        is_regular = call.is_even or call.kind not in (None, "all_to_all")
        arguments = rounds, self.rank, work, staging, accumulators, self._shared
        return Emitter(*arguments, needs_own_pieces=is_regular)

    def _round(
        self, reshard: Reshard, index: int, outputs: dict[tuple[DType, int], Temporary]
    ) -> Round:
        """Set up a round of a reshard: find its input views, and allocate its output if needed."""
        lifetimes, now = self.schedule.lifetimes, len(self.phases)
        ranges = chunk_ranges(reshard.move.slices, reshard.input.layout.shape, index)
        held, wanted = (
            BufferChunk(
                shard_table(b.layout),
                DTYPES[b.dtype],
                ranges,
                self.lowering.order,
                pipelined=b.name in lifetimes and lifetimes[b.name].pipelined,
            )
            for b in (reshard.input, reshard.output)
        )
        name = reshard.input.name
        held.shards = (
            self._shards.pop((name, index)) if held.pipelined else self._shards[name, None]
        )
        stored_as = reshard.output.name, index if wanted.pipelined else None
        if stored_as not in self._shards:
            lifetime = lifetimes[reshard.output.name]
            last = self._index[lifetime.first + index + 1 if wanted.pipelined else lifetime.last]
            if (wanted.dtype, last) not in outputs:
                memory = self.memory.new(wanted.dtype, now, last, high=now % 2 == 0)
                outputs[wanted.dtype, last] = memory
            take, rows = outputs[wanted.dtype, last].take, wanted.table.rows_of(self.rank)
            self._shards[stored_as] = {row: take(wanted.shape(row)) for row in rows}
        wanted.shards = self._shards[stored_as]
        transfers = self.lowering.transfers(reshard)
        alike = id(transfers), reshard.move.slices, index, held.pipelined, wanted.pipelined
        return Round(transfers, held, wanted, wanted.pipelined or index == 0, self._pieces[alike])
