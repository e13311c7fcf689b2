"""Runs a program on any array library and transport."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from ...ir.errors import PeerError
from ..arrays.library import Library
from ..lowering.program import (
    Batch,
    Collective,
    Combine,
    Copies,
    Copy,
    Fill,
    Instruction,
    Program,
    ProgramPhase,
    Scale,
    View,
)
from ..transports.transport import Transport, Wait
from .pool import Pool


def interpret(
    program: Program, shards: Sequence[Any], library: Library, transport: Transport, pool: Pool
) -> Iterator[bool]:
    """Run on the inputs and then the outputs in `shards`.

    Pauses in each phase while its calls are under way, and yields whether that is the last.
    """
    scratch = pool.take(program.scratch_bytes)
    kept = scratch.views.get(program) or scratch.views.setdefault(program, {})
    first_allocation, view_of = len(shards), library.view
    allocations: dict[int, Any] = {}

    def at(view: View) -> Any:
        if (memory := view.memory) < first_allocation:
            return view_of(shards[memory], view)
        if (found := kept.get(view)) is None:
            if memory not in allocations:
                allocation = program.allocations[memory - first_allocation]
                allocations[memory] = library.allocation(scratch.memory, allocation)
            found = kept[view] = view_of(allocations[memory], view)
        return found

    def perform(instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Copies():  # the usual case, and a pattern with fields is slow to match
                    targets, sources = instruction
                    library.copy_all(list(map(at, targets)), list(map(at, sources)))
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
            return transport.post(call.group, [(p, at(v), sends) for p, v, sends in call.messages])
        source, target = call.source, call.target
        return transport.collective(call, source and at(source), target and at(target))

    unfinished: deque[tuple[list[Wait], ProgramPhase]] = deque()
    for number, phase in enumerate(program.phases, 1):
        perform(phase.before)
        try:
            unfinished.append((list(map(start, phase.calls)), phase))
        except transport.failures as error:
            raise _lost(program, phase, error) from error
        perform(phase.during)
        yield number == len(program.phases)
        still_in_flight = 1 if phase.deferred else 0
        while len(unfinished) > still_in_flight:
            waits, oldest = unfinished.popleft()
            try:
                for wait in waits:
                    wait()
            except transport.failures as error:
                raise _lost(program, oldest, error) from error
            perform(oldest.after)
    # After a failure the transport may still write to the scratch, so it is not reused then.
    pool.give_back(scratch)


def _lost(program: Program, phase: ProgramPhase, error: Exception) -> PeerError:
    steps = [f"step {number} ({kind})" for number, kind in phase.steps]
    if len(steps) > 3:
        steps[3:] = ["later"]
    return PeerError.during(program.rank, " or ".join(steps), error)
