"""Runs a short program again on NumPy arrays that lie where earlier ones did, as time steps do.

Checking the arrays and taking views of them would take longer than a small move itself.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from numpy import ndarray

from ..arrays.numpy import NUMPY, Array, unowned
from ..lowering.program import Batch, Collective, Copies, Instruction, Program, View
from ..transports.transport import Transport, Wait
from .pool import Pool, Scratch

# The views of a longer program would take much memory, and save little of its time.
_MOST_VIEWS = 256


def place_of(local: Any, out: Any) -> Hashable | None:
    """Return all that a run depends on in two plain arrays, or None for any other arguments."""
    if type(local) is not ndarray or type(out) is not ndarray or out.dtype.names:
        return None
    held = local.ctypes.data, local.shape, local.strides, local.dtype
    return held, out.ctypes.data, out.shape, out.strides, out.dtype, out.flags.writeable


def can_repeat(program: Program, local: Array, out: Array) -> bool:
    """Tell whether a program is one short phase that only copies and sends."""
    if len(program.phases) != 1 or local.dtype != out.dtype or not (local.size and out.size):
        return False
    before, calls, during, after, _ = program.phases[0]
    copies = [one for one in (*before, *during, *after) if isinstance(one, Copies)]
    views = sum(2 * len(one.targets) for one in copies)
    views += sum(len(call.messages) for call in calls if isinstance(call, Batch))
    return len(copies) == len(before + during + after) and views <= _MOST_VIEWS


class Repeat:
    """A program with views of its two arrays. It keeps neither array alive."""

    def __init__(self, program: Program, transport: Transport) -> None:
        self.program, self._transport = program, transport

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
        own = (NUMPY.allocation(scratch.memory, one) for one in self.program.allocations)
        memories, transport = [*map(unowned, NUMPY.adopt(shards, NUMPY)), *own], self._transport

        def at(view: View) -> Any:
            return NUMPY.view(memories[view.memory], view)

        def views(work: tuple[Instruction, ...]) -> list[list[Array]]:
            copies = [one for one in work if isinstance(one, Copies)]
            return [[at(view) for one in copies for view in one[side]] for side in (0, 1)]

        def bound(call: Batch | Collective) -> Callable[[], Wait]:
            if isinstance(call, Batch):
                messages = [(peer, at(view), sends) for peer, view, sends in call.messages]
                return partial(transport.post, call.group, messages)
            source, target = call.source, call.target
            return partial(transport.collective, call, source and at(source), target and at(target))

        before, calls, during, after, _ = self.program.phases[0]
        found = views(before), list(map(bound, calls)), views(during), views(after)
        scratch.views[self] = found
        return found
