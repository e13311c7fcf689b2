"""Runs in flight, and the order that keeps their messages matched."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from ..ir.errors import ShardplanError
from .run import Lane

logger = logging.getLogger("shardplan")


class Work(NamedTuple):
    """A run that has not begun, and the result that it will fill."""

    phases: Iterator[bool]
    lane: Lane
    result: Any


class _Flight:
    def __init__(self, phases: Iterator[bool], lane: Lane) -> None:
        self.phases, self.lane = phases, lane
        self.all_posted = self.done = False
        self.failure: BaseException | None = None

    def advance(self) -> None:
        try:
            with self.lane.entered():
                last = next(self.phases, None)
        except BaseException as failure:
            self.failure = failure
            self.all_posted = self.done = True
            raise
        self.all_posted, self.done = last is not False, last is None

    def finish(self) -> None:
        while not self.done:
            self.advance()


class Handle:
    """A run under way. Leave its input and output alone until `wait` returns."""

    def __init__(self, flight: _Flight, result: Any) -> None:
        self._flight, self._result = flight, result

    def wait(self) -> Any:
        """Finish the run and return its result. On a GPU this orders the stream, not the host."""
        if len(_in_flight) > 1:
            make_way()
        try:
            self._flight.finish()
        finally:
            _forget_finished()
        if self._flight.failure:
            raise self._flight.failure
        self._flight.lane.hand_over()
        return self._result


_in_flight: list[tuple[_Flight, weakref.ref[Handle]]] = []


def amend(handle: Handle, change: Callable[[Any], Any]) -> None:
    """Replace the result that a handle will give. Its tensors may not be filled yet."""
    handle._result = change(handle._result)


def make_way() -> None:
    """Messages match by order, so earlier runs post all of theirs before a new run posts any.

    That holds across groups too, so that ranks may wait for handles in different orders.
    """
    if not _in_flight:
        return
    for flight, handle in _in_flight:
        try:
            if handle() is None:
                flight.finish()
            while not flight.all_posted:
                flight.advance()
        except ShardplanError as failure:
            # Its own handle raises this. The present call may be on a healthy group.
            logger.warning("An earlier run failed: %s", failure)
    _forget_finished()


def _forget_finished() -> None:
    _in_flight[:] = [entry for entry in _in_flight if not entry[0].done]


def finished() -> Handle:
    """For a rank with nothing to do."""
    return Handle(_Flight(iter(()), Lane(nullcontext)), None)


def complete(work: Work) -> Any:
    with work.lane.entered():
        for _ in work.phases:
            pass
    return work.result


def start(work: Work) -> Handle:
    flight = _Flight(work.phases, work.lane)
    flight.advance()
    handle = Handle(flight, work.result)
    # Peers depend on this run even if the caller drops the handle.
    _in_flight.append((flight, weakref.ref(handle)))
    return handle
