"""Keeps track, on a publisher's first rank, of its versions and of who is reading which."""

import logging
import threading
import time
from dataclasses import dataclass, field

from ...ir.errors import ShardplanError
from .messages import Member, Pinned, Subscribers

logger = logging.getLogger("shardplan")


@dataclass
class Subscription:
    """One subscribing job."""

    member: Member
    number: int
    joined: set[int] = field(default_factory=set)
    store: dict[str, bytes] = field(default_factory=dict)
    """What its process group's ranks have told each other."""
    waits_for: tuple[int, int] | None = None
    """The number of a pull that is waiting, and the version that its answer must be above."""
    pull: int = -1
    pinned: Pinned = field(default_factory=Pinned)
    """The version of the pull with the number `pull`."""
    deadlines: dict[int, float] = field(default_factory=dict)
    """For each rank that is still reading that version, by when it must report."""


class Versions:
    """The newest version, and the subscribers that are reading one.

    A slot is not reused while a subscriber reads it, unless that subscriber stalls for `timeout`.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout, self._changed = timeout, threading.Condition()
        self._newest: Pinned | None = None
        self._subscriptions: dict[str, Subscription] = {}
        self._count = self._changes = 0
        self._is_closed = False

    def free_slot(self, slots: int) -> int:
        """Wait until one of the slots has no reader, withdraw its version, and return it."""
        with self._changed:
            while not (free := sorted(set(range(slots)) - self._busy_slots())):
                deadlines = (
                    t for job in self._subscriptions.values() for t in job.deadlines.values()
                )
                self._changed.wait(min(deadlines) - time.monotonic())
            if self._newest and self._newest.slot == free[0]:
                self._newest = None
            return free[0]

    def drain(self, seconds: float) -> bool:
        """Withdraw the newest version, and tell whether all pulls end within so many seconds."""
        with self._changed:
            self._newest = None
            return self._changed.wait_for(lambda: not self._busy_slots(), seconds)

    def _busy_slots(self) -> set[int]:
        for name, job in list(self._subscriptions.items()):
            if job.deadlines and min(job.deadlines.values()) <= time.monotonic():
                logger.warning("Dropped subscriber %d, which stalled in a pull", job.number)
                self.leave(name)
        return {job.pinned.slot for job in self._subscriptions.values() if job.deadlines}

    def announce(self, newest: Pinned) -> None:
        """Offer a version. Waiting pulls get it at once, as the next publish may follow closely."""
        with self._changed:
            self._newest = newest
            for job in self._subscriptions.values():
                self._serve(job)
            self._changed.notify_all()

    def _serve(self, job: Subscription) -> None:
        if job.waits_for and self._newest and self._newest.version > job.waits_for[1]:
            job.pull, job.pinned, job.waits_for = job.waits_for[0], self._newest, None
            job.deadlines = dict.fromkeys(range(job.member.ranks), time.monotonic() + self.timeout)

    def pin(self, name: str, pull: int, after: int, seconds: float) -> Pinned:
        """Return the version that a pull gets on all its ranks, or 0 if none comes in time."""
        with self._changed:
            job = self._get(name)
            if job.pull != pull:
                job.waits_for = pull, after
                self._serve(job)
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._get(name).pull == pull, seconds)
            return job.pinned if job.pull == pull else Pinned()

    def renew(self, name: str, rank: int, *, is_done: bool) -> None:
        """Note that a rank is still reading, or has finished. Raises if it has been dropped."""
        with self._changed:
            deadlines = self._get(name).deadlines
            if deadlines.pop(rank, None) and not is_done:
                deadlines[rank] = time.monotonic() + self.timeout
            self._changed.notify_all()

    def join(self, name: str, rank: int, member: Member) -> None:
        with self._changed:
            if name not in self._subscriptions:
                self._subscriptions[name] = Subscription(member, self._count)
                self._count += 1
            job = self._get(name)
            job.joined.add(rank)
            self._changes += len(job.joined) == job.member.ranks
            self._changed.notify_all()

    def leave(self, name: str) -> None:
        with self._changed:
            self._changes += self._subscriptions.pop(name, None) is not None
            self._changed.notify_all()

    def subscribers(self, after: int, seconds: float) -> Subscribers:
        """List the jobs whose ranks have all joined, once that has changed or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self._changes != after or self._is_closed, seconds)
            jobs = self._subscriptions.items()
            complete = {
                name: job.member for name, job in jobs if len(job.joined) == job.member.ranks
            }
            return Subscribers(changes=self._changes, by_name=complete)

    def put(self, name: str, key: str, value: bytes, most_keys: int) -> None:
        with self._changed:
            job = self._get(name)
            if len(job.store) >= most_keys + 4 * job.member.ranks:
                raise ShardplanError("the subscriber's group has stored too many keys.")
            job.store[key] = value
            self._changed.notify_all()

    def get(self, name: str, key: str, seconds: float) -> bytes | None:
        with self._changed:
            self._changed.wait_for(lambda: key in self._get(name).store, seconds)
            return self._get(name).store.get(key)

    def _get(self, name: str) -> Subscription:
        if self._is_closed:
            raise ShardplanError("it has closed.")
        if name not in self._subscriptions:
            raise ShardplanError(
                f"it has dropped this job, of which a rank left or stalled for {self.timeout:g} s."
            )
        return self._subscriptions[name]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
