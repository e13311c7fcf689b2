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
    """The number of a pull that has no version yet, and the version that it must follow."""
    pull: int = -1
    pinned: Pinned = field(default_factory=Pinned)
    """The version of the pull with the number `pull`."""
    deadlines: dict[int, float] = field(default_factory=dict)
    """For each rank that is still reading that version, by when it must report."""


class Versions:
    """A slot stays as it is while a subscriber reads it, unless that stalls for `timeout`."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self._changed = timeout, threading.Condition()
        self._newest: Pinned | None = None
        self._subscriptions: dict[str, Subscription] = {}
        self._count = self._changes = 0
        self._is_closed = False

    def free_slot(self, slots: int) -> int:
        """Return one of so many slots once nobody reads it, and withdraw its version."""
        with self._changed:
            while not (free := sorted(set(range(slots)) - self._busy_slots())):
                deadlines = (
                    t for one in self._subscriptions.values() for t in one.deadlines.values()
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
        for name, one in list(self._subscriptions.items()):
            if one.deadlines and min(one.deadlines.values()) <= time.monotonic():
                logger.warning("Dropped subscriber %d, which stalled in a pull", one.number)
                self.leave(name)
        return {one.pinned.slot for one in self._subscriptions.values() if one.deadlines}

    def announce(self, newest: Pinned) -> None:
        """Offer a version. Waiting pulls get it at once, as the next publish may follow closely."""
        with self._changed:
            self._newest = newest
            for one in self._subscriptions.values():
                self._serve(one)
            self._changed.notify_all()

    def _serve(self, one: Subscription) -> None:
        if one.waits_for and self._newest and self._newest.version > one.waits_for[1]:
            one.pull, one.pinned, one.waits_for = one.waits_for[0], self._newest, None
            one.deadlines = dict.fromkeys(range(one.member.ranks), time.monotonic() + self.timeout)

    def pin(self, name: str, pull: int, after: int, seconds: float) -> Pinned:
        """Return the version of a pull, which is the same for all of its ranks."""
        with self._changed:
            one = self._get(name)
            if one.pull != pull:
                one.waits_for = pull, after
                self._serve(one)
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._get(name).pull == pull, seconds)
            return one.pinned if one.pull == pull else Pinned()

    def renew(self, name: str, rank: int, *, is_done: bool) -> None:
        """Note that a rank is still reading, or has finished. It raises if it came too late."""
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
            one = self._get(name)
            one.joined.add(rank)
            self._changes += len(one.joined) == one.member.ranks
            self._changed.notify_all()

    def leave(self, name: str) -> None:
        with self._changed:
            self._changes += self._subscriptions.pop(name, None) is not None
            self._changed.notify_all()

    def subscribers(self, after: int, seconds: float) -> Subscribers:
        """List the jobs whose ranks have all joined, once that has changed or the time is up."""
        with self._changed:
            self._changed.wait_for(lambda: self._changes != after or self._is_closed, seconds)
            own = self._subscriptions.items()
            whole = {name: one.member for name, one in own if len(one.joined) == one.member.ranks}
            return Subscribers(changes=self._changes, by_name=whole)

    def put(self, name: str, key: str, value: bytes, most_keys: int) -> None:
        with self._changed:
            one = self._get(name)
            if len(one.store) >= most_keys + 4 * one.member.ranks:
                raise ShardplanError("the subscriber's group has stored too many keys.")
            one.store[key] = value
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
