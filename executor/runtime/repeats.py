"""A fast path for running a short program again on the same NumPy buffers, as time steps do.

Checking the arrays and taking views of them would take longer than a small move itself.
"""

import logging
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from numpy import ndarray

from ...ir.plan import Plan
from ..arrays.numpy import NUMPY, Array, unowned
from ..lowering.program import Batch, Collective, Copies, Instruction, Program, View
from ..transports.transport import Transport, Wait
from .communicator import Communicator
from .executable import BUFFERS_KEPT, Executable, remember
from .failures import LostPeers
from .interpreter import Pool, Scratch

logger = logging.getLogger("shardplan")

# The views of a longer program would take much memory, and save little of its time.
_MOST_VIEWS = 256
_ON_THE_HOST = NUMPY.context(None)


def run_again(
    communicator: Communicator, plan: Plan, local: Any, out: Any, check: bool | None
) -> bool:
    """Take the fast path if this plan has run on these buffers before. Return False if not."""
    executable, transport = communicator.executable(plan), communicator.transport
    if check or not executable.repeats:
        return False
    repeat = executable.repeats.get((transport, _buffers_key(local, out)))
    if not repeat or (check is None and not communicator.has_checked(executable)):
        return False
    communicator.runs.flush()
    communicator.begin_call(executable)
    logger.debug("Rank %d starts a run over %s", communicator.rank, transport.name)
    try:
        try:
            repeat.run(local, out, communicator.pool(transport, _ON_THE_HOST, repeat.program))
        except transport.failures as error:
            lost = LostPeers(executable.lowering(communicator.rank, transport.capabilities))
            lost.record(0, error)
            raise lost.error(stopped_in=0) from error
    except BaseException as error:
        communicator.record_failed_call(executable, error)
        raise
    return True


def prepare_repeat(
    executable: Executable, program: Program, transport: Transport, local: Any, out: Any
) -> None:
    """Enable the fast path for two arrays that have passed all checks, if their program allows."""
    buffers, repeats = _buffers_key(local, out), executable.repeats
    if buffers and (transport, buffers) not in repeats and _can_repeat(program, local, out):
        remember(
            repeats, (transport, buffers), Repeat(program, transport, executable.tag), BUFFERS_KEPT
        )


def _buffers_key(local: Any, out: Any) -> Hashable | None:
    """Return the addresses and metadata of two plain NumPy arrays, or None for other arguments."""
    if type(local) is not ndarray or type(out) is not ndarray or out.dtype.names:
        return None
    held = local.ctypes.data, local.shape, local.strides, local.dtype
    return held, out.ctypes.data, out.shape, out.strides, out.dtype, out.flags.writeable


def _can_repeat(program: Program, local: Array, out: Array) -> bool:
    """Tell whether a program is a single short phase with only copies and communication."""
    if len(program.phases) != 1 or local.dtype != out.dtype or not (local.size and out.size):
        return False
    before, calls, during, after, _ = program.phases[0]
    copies = [
        instruction for instruction in (*before, *during, *after) if isinstance(instruction, Copies)
    ]
    views = sum(2 * len(instruction.targets) for instruction in copies)
    views += sum(len(call.messages) for call in calls if isinstance(call, Batch))
    return len(copies) == len(before + during + after) and views <= _MOST_VIEWS


class Repeat:
    """A program bound to the memory of one input and one output. It keeps neither array alive."""

    def __init__(self, program: Program, transport: Transport, tag: int) -> None:
        self.program, self._transport, self._tag = program, transport, tag

    def run(self, local: Array, out: Array, pool: Pool) -> None:
        scratch = pool.take(self.program.scratch_bytes)
        before, calls, during, after = scratch.views.get(self) or self._bind([local, out], scratch)
        NUMPY.copy_all(*before)
        waits = [call() for call in calls]
        NUMPY.copy_all(*during)
        for wait in waits:
            wait()
        NUMPY.copy_all(*after)
        scratch.give_back()

    def _bind(self, shards: list[Array], scratch: Scratch) -> Any:
        allocations = (NUMPY.allocation(scratch.memory, part) for part in self.program.allocations)
        memories, transport = (
            [*map(unowned, NUMPY.adopt(shards, NUMPY)), *allocations],
            self._transport,
        )

        def at(view: View) -> Any:
            return NUMPY.view(memories[view.memory], view)

        def views(work: tuple[Instruction, ...]) -> list[list[Array]]:
            copies = [instruction for instruction in work if isinstance(instruction, Copies)]
            return [
                [at(view) for instruction in copies for view in instruction[side]]
                for side in (0, 1)
            ]

        def bound(call: Batch | Collective) -> Callable[[], Wait]:
            if isinstance(call, Batch):
                messages = [(peer, at(view), sends) for peer, view, sends in call.messages]
                return partial(transport.post, call.group, messages, self._tag)
            source, target = (view and at(view) for view in (call.source, call.target))
            return partial(transport.collective, call, source, target, self._tag)

        before, calls, during, after, _ = self.program.phases[0]
        found = views(before), list(map(bound, calls)), views(during), views(after)
        scratch.views[self] = found
        return found
