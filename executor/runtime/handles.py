"""Blocking and asynchronous runs, and the queue that keeps their messages in order."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from ...ir.errors import PeerError, ShardplanError
from ..arrays.library import Library, StreamContext
from ..transports.transport import Transport
from .arguments import map_shards
from .executable import Executable
from .interpreter import Routine, Scratch

if TYPE_CHECKING:
    from .communicator import Communicator

logger = logging.getLogger("shardplan")

Result = TypeVar("Result")


_SPOILED = "The run was in place, so its input is spoiled: it may be partly overwritten."


@dataclass(slots=True)
class Prepared:
    """What the runs of a plan share if their arrays are alike and their transport is the same."""

    routine: Routine
    transport: Transport
    caller: Library
    inputs: int
    """How many of a run's shards are inputs."""
    is_connected: bool = False
    wants_fortran_order: bool = False


class Run:
    """One execution of a plan. It starts with checked arguments, and nothing sent or written.

    Call `complete` to run it to the end, or `start` to get a handle. `result` is what the caller
    will get: its arrays exist, but only the run fills them.
    """

    context: StreamContext
    _scratch: Scratch | None
    number = 0
    """Its place among the calls of its ranks, which is the same on them all."""
    tag = 0
    failure: BaseException | None = None
    last_action: Callable[[], object] | None = None
    """A function to call at the end of the run, on its stream, even if a peer was lost."""
    done = _all_posted = False
    _thread: tuple[threading.Thread, threading.Event] | None = None

    def __init__(
        self,
        prepared: Prepared,
        executable: Executable,
        owner: "Communicator",
        shards: list[Any],
        addresses: tuple[int, ...],
        result: Any,
        has_new_outputs: bool,
    ) -> None:
        """`shards` are the inputs and the outputs, and start at `addresses`."""
        self.prepared, self._executable, self.owner = prepared, executable, owner
        self._shards, self._addresses = shards, addresses
        self.result, self._has_new_outputs = result, has_new_outputs

    @property
    def changes_input(self) -> bool:
        """Whether it writes other values over this rank's input."""
        return self.prepared.routine.program.changes_input

    def _begun(self, in_background: bool) -> Iterator[bool]:
        """Take the run's scratch, and return a generator of its phases."""
        prepared, shards, owner = self.prepared, self._shards, self.owner
        routine, transport = prepared.routine, prepared.transport
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Rank %d starts a run over %s", owner.rank, transport.name)
        try:
            if not self._has_new_outputs:
                prepared.caller.mark_written(shards[prepared.inputs :])
            side = owner.side_stream(transport) if in_background else None
            self.context = routine.library.context(transport.device, shards, prepared.inputs, side)
            self._scratch = owner.scratch(transport, self.context, routine.program)
        except BaseException as error:
            owner.record_failed_call(self._executable, error, self.number)
            raise
        phases = routine.run(shards, self._scratch, self.tag, not in_background, self._addresses)
        if owner.on_phase:
            phases = _reported(phases, len(routine.program.phases), owner.on_phase)
        return _followed_by(phases, self.last_action) if self.last_action else phases

    def _record(self, failure: BaseException) -> None:
        if self.changes_input and isinstance(failure, ShardplanError):
            failure.args = (f"{failure} {_SPOILED}",)
        elif self.changes_input:
            failure.add_note(_SPOILED)
        memory = self.prepared.caller.aliases(self._shards), self._scratch
        self.owner.record_failed_call(self._executable, failure, memory=memory)

    def complete(self) -> Any:
        """Run to the end, and return the result."""
        phases = self._begun(in_background=False)
        try:
            with self.context.entered():
                for _ in phases:
                    pass
        except BaseException as failure:
            self._record(failure)
            raise
        self._shards, self._scratch = [], None
        if not self.context.is_on_the_host:
            self.context.hand_over()
        return self.for_the_caller(self.result) if self._has_new_outputs else self.result

    def for_the_caller(self, result: Any) -> Any:
        """Convert new outputs to the caller's array type. That may copy, so they must be filled."""
        if not self._has_new_outputs or result is not self.result:
            return result
        self.result = map_shards(self.prepared.caller.for_the_caller, result)
        self._has_new_outputs = False
        return self.result

    def start(self, result: Result) -> "Handle[Result]":
        """Begin the run, and return a handle whose `wait` gives `result`."""
        self._shards = self.prepared.caller.aliases(self._shards)
        self._phases = self._begun(in_background=True)
        self._advance()
        progress, queue = self.prepared.transport.progress, self.owner.runs
        if progress == "in a thread" and self.prepared.routine.program.has_later_collectives:
            progress = "when called"
        if progress == "at once" and not self.context.is_on_the_host:
            self.finish()  # on a stream this only enqueues work
        elif progress == "at once":
            self.post_all()
        elif progress == "in a thread" and not self._all_posted:
            # The thread is not a daemon, as peers depend on this run even if the program ends.
            posted = threading.Event()
            thread = threading.Thread(target=self._in_background, args=[posted], name="shardplan")
            self._thread = thread, posted
            thread.start()
        if self.failure:
            raise self.failure
        handle = Handle(self, queue, result)
        queue.add(self, handle)
        return handle

    def post_all(self) -> None:
        """Return once every phase has been posted, or the run has failed."""
        if self._thread:
            self._thread[1].wait()
        while not self._all_posted:
            self._advance()

    def finish(self) -> None:
        if self._thread:
            self._thread[0].join()
        while not self.done:
            self._advance()

    def _in_background(self, posted: threading.Event) -> None:
        while not self.done:
            self._advance()
            if self._all_posted:
                posted.set()

    def _advance(self) -> None:
        """Finish the phase in flight and post the next. An error is stored for `wait` to raise."""
        try:
            with self.context.entered():
                is_last = next(self._phases, None)
            if is_last is None:
                self._end()
            elif is_last:
                self._all_posted = True
        except BaseException as failure:
            self.failure = failure
            self._record(failure)
            self._end()
            if not isinstance(failure, Exception):
                raise  # such as Ctrl-C

    def _end(self) -> None:
        self._all_posted = self.done = True
        self._shards, self._scratch = [], None  # or they would stay alive as long as the handle
        self.context.mark_end()


def _reported(
    phases: Iterator[bool], count: int, report: Callable[[int, int], None]
) -> Iterator[bool]:
    for number, is_last in enumerate(phases, 1):
        report(number, count)
        yield is_last


def _followed_by(phases: Iterator[bool], action: Callable[[], object]) -> Iterator[bool]:
    try:
        yield from phases
    except PeerError:
        action()
        raise
    action()


class Handle(Generic[Result]):
    """An asynchronous run. Do not touch its input or output until `wait` returns."""

    def __init__(self, run: Run | None, queue: "RunQueue", result: Result) -> None:
        self._run, self._queue, self._result = run, queue, result
        self._has_waited = False

    def wait(self) -> Result:
        """Finish the run and return its result.

        On a GPU the host does not block. The current stream waits for this run, but not for later
        ones.
        """
        if run := self._run:
            if not self._has_waited:
                self._queue.finish(run)
                self._has_waited = True
            if run.failure:
                raise run.failure
            run.context.hand_over()
            self._result = run.for_the_caller(self._result)
        return self._result


class RunQueue:
    """The unfinished runs on all groups of a world, oldest first."""

    def __init__(self) -> None:
        self._runs: list[tuple[Run, weakref.ref[Handle[Any]]]] = []

    def add(self, run: Run, handle: Handle[Any]) -> None:
        # Peers depend on a run even if the caller drops its handle.
        self._runs.append((run, weakref.ref(handle)))

    def flush(self) -> None:
        """Post the remaining phases of earlier runs, and finish runs whose handles were dropped.

        Messages match by order, so this must precede every new run. It covers all groups, so that
        ranks may wait for their handles in different orders.
        """
        if not self._runs:
            return
        for run, handle in list(self._runs):
            if handle() is None:
                self._finish_alone(run)
                run.context.hand_over()
                if run.failure:  # the present call may be on a healthy group
                    logger.warning("An earlier run failed: %s", run.failure)
            else:
                run.post_all()

    def finish(self, run: Run) -> None:
        if len(self._runs) > 1:
            self.flush()
        self._finish_alone(run)

    def finish_all_of(self, owner: object) -> None:
        """Finish the runs of one communicator. Their handles still give results and errors."""
        for run, _ in list(self._runs):
            if run.owner is owner:
                run.finish()

    def _finish_alone(self, run: Run) -> None:
        try:
            run.finish()
        finally:
            self._runs = [entry for entry in self._runs if entry[0] is not run or not run.done]
