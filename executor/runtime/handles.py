"""Runs in flight, and the order that keeps their calls matched."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ..arrays.library import StreamContext
from ..transports.transport import Progress

logger = logging.getLogger("shardplan")


class Run:
    """A run whose arguments have passed, with nothing sent or written yet.

    `result` is what the caller will get. Its arrays exist, but are filled only by the run.
    """

    def __init__(
        self,
        phases: Iterator[bool],
        context: StreamContext,
        result: Any,
        queue: "RunQueue",
        progress: Progress,
    ) -> None:
        self.result, self.context = result, context
        self._phases, self._queue, self._progress = phases, queue, progress
        self._thread: threading.Thread | None = None
        self._all_posted = self.done = False
        self.failure: BaseException | None = None

    def then(self, action: Callable[[], object]) -> None:
        """Do one more thing at the end of the run, on its stream."""

        def phases(earlier: Iterator[bool]) -> Iterator[bool]:
            yield from earlier
            action()

        self._phases = phases(self._phases)

    def complete(self) -> Any:
        """Run to the end, and return the result."""
        with self.context.entered():
            for _ in self._phases:
                pass
        return self.result

    def start(self, result: Any) -> "Handle":
        """Begin the run, and return a handle whose `wait` gives `result`."""
        self._advance()
        if self._progress == "at once":
            self.post_all()
        elif self._progress == "in a thread" and not self._all_posted:
            # No daemon, as peers depend on this run even if the program ends.
            self._thread = threading.Thread(target=self._post_the_rest, name="shardplan")
            self._thread.start()
        if self.failure:
            raise self.failure
        handle = Handle(self, self._queue, result)
        self._queue.add(self, handle)
        return handle

    def post_all(self) -> None:
        """Return once every phase has been posted, or the run has failed."""
        if self._thread:
            self._thread.join()
        self._post_the_rest()

    def finish(self) -> None:
        self.post_all()
        while not self.done:
            self._advance()

    def _post_the_rest(self) -> None:
        while not self._all_posted:
            self._advance()

    def _advance(self) -> None:
        """Finish the phase under way and post the next. A failure is kept for `wait` to raise."""
        try:
            with self.context.entered():
                is_last = next(self._phases, None)
            self.done = is_last is None
            self._all_posted = self.done or bool(is_last)
        except BaseException as failure:
            self.failure = failure
            self._all_posted = self.done = True
            if not isinstance(failure, Exception):
                raise  # such as Ctrl-C


class Handle:
    """A run under way. Leave its input and output alone until `wait` returns."""

    def __init__(self, run: Run | None, queue: "RunQueue", result: Any) -> None:
        self._run, self._queue, self._result = run, queue, result

    def wait(self) -> Any:
        """Finish the run and return its result. On a GPU this orders the stream, not the host."""
        if run := self._run:
            self._queue.finish(run)
            if run.failure:
                raise run.failure
            run.context.hand_over()
        return self._result


class RunQueue:
    """The unfinished runs of the communicators that may share connections, oldest first."""

    def __init__(self) -> None:
        self._runs: list[tuple[Run, weakref.ref[Handle]]] = []

    def add(self, run: Run, handle: Handle) -> None:
        # Peers depend on a run even if the caller drops its handle.
        self._runs.append((run, weakref.ref(handle)))

    def flush(self) -> None:
        """Post all that is left of earlier runs, and finish those whose handles were dropped.

        Messages match by order, so this precedes every new run. It spans groups, so that ranks
        may wait for their handles in different orders.
        """
        if not self._runs:
            return
        for run, handle in self._runs:
            if handle() is None:
                run.finish()
                if run.failure:  # the present call may be on a healthy group
                    logger.warning("An earlier run failed: %s", run.failure)
            else:
                run.post_all()
        self._runs = [(run, handle) for run, handle in self._runs if not run.done]

    def finish(self, run: Run) -> None:
        if len(self._runs) > 1:
            self.flush()
        try:
            run.finish()
        finally:
            self._runs = [entry for entry in self._runs if not entry[0].done]
