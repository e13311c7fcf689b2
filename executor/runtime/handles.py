"""Blocking and asynchronous runs, and the queue that keeps their messages in order."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from ...ir.errors import PeerError
from ..arrays.library import Library, StreamContext
from ..transports.transport import Progress
from .arguments import map_shards

logger = logging.getLogger("shardplan")

Result = TypeVar("Result")


class Run:
    """One execution of a plan. It starts with checked arguments, and nothing sent or written.

    Call `complete` to run it to the end, or `start` to get a handle. `result` is what the caller
    will get: its arrays exist, but only the run fills them. `begin(in_background)` takes the
    scratch and returns the phases. `on_failure` is called with any error that a phase raises.
    """

    context: StreamContext
    number = 0
    """Its place among the calls of its ranks, which is the same on them all."""
    changes_input = False
    """Whether it writes other values over this rank's input."""
    library: Library | None = None
    """The library that allocated the arrays of `result`, or None if the caller passed `out`."""

    def __init__(
        self,
        begin: Callable[[bool], tuple[Iterator[bool], StreamContext]],
        on_failure: Callable[[BaseException], None],
        result: Any,
        queue: "RunQueue",
        progress: Progress,
        owner: object,
    ) -> None:
        self.result, self._begin, self._on_failure = result, begin, on_failure
        self._queue, self._progress, self.owner = queue, progress, owner
        self._thread: tuple[threading.Thread, threading.Event] | None = None
        self._all_posted = self.done = False
        self.failure: BaseException | None = None
        self.last_action: Callable[[], object] | None = None
        """A function to call at the end of the run, on its stream, even if a peer was lost."""

    def _begun(self, in_background: bool) -> Iterator[bool]:
        phases, self.context = self._begin(in_background)
        del self._begin  # or the input would stay alive as long as the handle
        return _followed_by(phases, self.last_action) if self.last_action else phases

    def complete(self) -> Any:
        """Run to the end, and return the result."""
        phases = self._begun(in_background=False)
        try:
            with self.context.entered():
                for _ in phases:
                    pass
        except BaseException as failure:
            self._on_failure(failure)
            raise
        self.context.mark_end()
        self.context.hand_over()
        return self.for_the_caller(self.result)

    def for_the_caller(self, result: Any) -> Any:
        """Convert new outputs to the caller's array type. That may copy, so they must be filled."""
        if self.library is None or result is not self.result:
            return result
        self.result, self.library = map_shards(self.library.for_the_caller, result), None
        return self.result

    def start(self, result: Result) -> "Handle[Result]":
        """Begin the run, and return a handle whose `wait` gives `result`."""
        self._phases = self._begun(in_background=True)
        self._advance()
        if self._progress == "at once" and self.context.stream is not None:
            self.finish()  # on a stream this only enqueues work
        elif self._progress == "at once":
            self.post_all()
        elif self._progress == "in a thread" and not self._all_posted:
            # The thread is not a daemon, as peers depend on this run even if the program ends.
            posted = threading.Event()
            thread = threading.Thread(target=self._in_background, args=[posted], name="shardplan")
            self._thread = thread, posted
            thread.start()
        if self.failure:
            raise self.failure
        handle = Handle(self, self._queue, result)
        self._queue.add(self, handle)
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
            self._on_failure(failure)
            self._end()
            if not isinstance(failure, Exception):
                raise  # such as Ctrl-C

    def _end(self) -> None:
        self._all_posted = self.done = True
        self.context.mark_end()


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
