"""Keeps track, on a publisher's first rank, of its versions and of who is reading which."""

import logging
import threading
import time
from dataclasses import dataclass, field

from ...ir.errors import ShardplanError
from .messages import Offer, Outcome, Pin, Pinned

logger = logging.getLogger("shardplan")

_WAITING = Outcome(state="waiting")


@dataclass
class Subscription:
    """One subscribing job."""

    ranks: int
    number: int
    request: Pin | None = None
    """The first question of its latest pull."""
    outcome: Outcome = _WAITING
    deadlines: dict[int, float] = field(default_factory=dict)
    """For each rank that is still reading the pinned version, by when it must report."""


class Versions:
    """The versions on offer, each in a slot, and the subscribers that are reading one.

    A slot is not reused while a subscriber reads it, unless that subscriber stalls for `timeout`.
    """

    def __init__(self, offer: Offer, timeout: float) -> None:
        self._timeout, self._changed = timeout, threading.Condition()
        self._kept = 2 if offer.has_deltas else 1
        self._slots = 1 if offer.is_zero_copy else self._kept + 1
        self._offered: dict[int, Pinned] = {}
        self._last: Pinned | None = None
        self._holders: set[str] = set()
        self._subscriptions: dict[str, Subscription] = {}
        self._count = 0
        self._is_closed = False

    def free_slot(self, seconds: float) -> int | None:
        """Withdraw the version in a slot that has no reader, and return the slot.

        Returns None if there is none within so many seconds.
        """
        with self._changed:
            if not (free := self._changed.wait_for(self._free_slots, seconds)):
                return None
            self._offered.pop(free[0], None)
            return free[0]

    def _free_slots(self) -> list[int]:
        # The next version is compared with the last one.
        base = {self._last.slot} if self._last and self._kept > 1 else set()
        return sorted(set(range(self._slots)) - self._busy_slots() - base)

    def drain(self, seconds: float) -> bool:
        """Withdraw all versions, and tell whether all pulls end within so many seconds."""
        with self._changed:
            self._offered.clear()
            return self._changed.wait_for(lambda: not self._busy_slots(), seconds)

    def _busy_slots(self) -> set[int]:
        for name, job in list(self._subscriptions.items()):
            if job.deadlines and min(job.deadlines.values()) <= time.monotonic():
                logger.warning("Dropped subscriber %d, which stalled in a pull", job.number)
                self.leave(name)
        pins = (job.outcome.pinned for job in self._subscriptions.values() if job.deadlines)
        return {pinned.slot for pinned in pins if pinned}

    def announce(self, newest: Pinned) -> None:
        """Offer a version. Waiting pulls get it at once, as the next publish may follow closely."""
        with self._changed:
            self._offered[newest.slot] = self._last = newest
            self._holders.clear()
            for job in list(self._subscriptions.values()):
                self._serve(job)

    def _serve(self, job: Subscription) -> None:
        """Settle a waiting pull, if its version has come or is gone."""
        request, last = job.request, self._last
        if job.outcome.state != "waiting" or request is None or last is None:
            return
        if request.version is None:
            pinned = last if last.serial > request.after and last.slot in self._offered else None
        else:
            pinned = self._still_held(request.version, last)
            if pinned is None and request.version <= last.version:
                job.outcome = Outcome(state="gone", pinned=last)
        if pinned:
            job.outcome = Outcome(state="pinned", pinned=pinned)
            job.deadlines = dict.fromkeys(range(job.ranks), time.monotonic() + self._timeout)
        self._changed.notify_all()

    def _still_held(self, version: int, last: Pinned) -> Pinned | None:
        for one in self._offered.values():
            if one.version == version:
                is_recent = one.serial > last.serial - self._kept
                return one if is_recent or one.slot in self._busy_slots() else None
        return None

    def pin(self, name: str, request: Pin) -> Outcome:
        """Tell how a pull stands. Once it is settled, it is the same for all ranks of its job."""
        with self._changed:
            job = self._get(name)
            if job.request is None or job.request.pull != request.pull:
                job.request, job.outcome, job.deadlines = request, _WAITING, {}
                self._serve(job)
            is_settled = self._changed.wait_for(
                lambda: self._get(name).outcome.state != "waiting", request.seconds
            )
            if request.is_last and not is_settled:
                job.outcome = Outcome(state="timed out")
                self._changed.notify_all()
            return job.outcome

    def renew(self, name: str, rank: int, *, is_done: bool) -> None:
        """Note that a rank is still reading, or has finished. Raises if it has been dropped."""
        with self._changed:
            deadlines = self._get(name).deadlines
            if deadlines.pop(rank, None) and not is_done:
                deadlines[rank] = time.monotonic() + self._timeout
            self._changed.notify_all()

    def note_held(self, subscriber: str, serial: int) -> None:
        with self._changed:
            if self._last and self._last.serial == serial:
                self._holders.add(subscriber)
                self._changed.notify_all()

    def is_held_by(self, subscribers: int, seconds: float) -> bool:
        """Tell whether so many subscribers have pulled the last version, or do so in time."""
        with self._changed:
            return self._changed.wait_for(lambda: len(self._holders) >= subscribers, seconds)

    def join(self, name: str, ranks: int) -> None:
        with self._changed:
            if name not in self._subscriptions:
                self._subscriptions[name] = Subscription(ranks, self._count)
                self._count += 1
            self._get(name)

    def leave(self, name: str) -> None:
        with self._changed:
            self._subscriptions.pop(name, None)
            self._changed.notify_all()

    def _get(self, name: str) -> Subscription:
        if self._is_closed:
            raise ShardplanError("it has closed.")
        if name not in self._subscriptions:
            raise ShardplanError(
                f"it has dropped this job, of which a rank left or stalled for {self._timeout:g} s."
            )
        return self._subscriptions[name]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
