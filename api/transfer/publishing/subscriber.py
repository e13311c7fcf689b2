"""Pulls versions of another job's tensors into this job's."""

import hashlib
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from ...compiling import never_compiled
from ...executor.readers.reader import device_among
from ...ir.errors import PeerError, ShardplanError
from ...types import DestinationLike, Group
from ..destinations import Prepared
from ..entries import is_module
from ..match import Match, destination_among, destination_of
from ..patterns import Keep, checked_keep
from ..peers import Peers
from ..reads import Reads, Writes, checked_limit
from .connection import (
    Unreachable,
    checked_address,
    checked_count,
    checked_timeout,
    checked_token,
    checked_transport,
    checked_wait,
)
from .messages import Fetch, Holds, Join, Offer, Pinned
from .remote import Gone, PublisherSource, Session

logger = logging.getLogger("shardplan")

_CLOSED = "The subscriber is closed; construct a new one."


class PullError(PeerError):
    """A pull failed, on all ranks of its job."""

    mixed = False
    """Whether the destination may now hold parts of two versions."""
    cause = ""

    @classmethod
    def of(cls, cause: Exception | str, mixed: bool) -> "PullError":
        text = cause if isinstance(cause, ShardplanError | str) else f"{cause!r}."
        state = "may be a mix of versions until a pull succeeds" if mixed else "is unchanged"
        error = cls(f"{text} The destination {state}.")
        error.mixed, error.cause = mixed, str(text)
        return error


class _Options(NamedTuple):
    strict: bool
    memory_limit: str


class _Contact(NamedTuple):
    """What one rank has found at the address: a hash of the offer, or None if nobody listens."""

    offer: str | None
    name: str | None
    """From the first rank, a new name for the subscriber."""


class _State(NamedTuple):
    is_connected: bool
    is_mixed: bool
    version: str


class _Version(NamedTuple):
    """A version, with the name of the publisher that it is from."""

    publisher: str
    pinned: Pinned


class Fetched:
    """A version that a subscriber has read into host memory, but not yet written."""

    version: int

    def __init__(self, version: int, commit: Callable[[], None]) -> None:
        self.version, self._commit = version, commit

    @never_compiled
    def commit(self) -> int:
        """Write the version into `dst`, and return its number. This needs no publisher.

        All ranks call it. It raises if the subscriber has read another version since.
        """
        self._commit()
        return self.version


class Subscriber:
    """Pulls versions from the publisher at an address, into `dst`.

    `dst` is as for Transfer. All ranks of `group` make each call.
    Every element of `dst` must have a source, unless a pattern in `keep` matches its name. Unless
    `strict`, tensors that nobody wants are passed over. `timeout` bounds connecting and a stalled
    publisher. The wait for a version is bounded by the timeout of each call.
    """

    name: str
    """Subscribers whose first ranks have the same name count once in `Publisher.wait`."""
    _offered: PublisherSource
    _reads: Reads
    _writes: Writes

    @never_compiled
    def __init__(
        self,
        dst: DestinationLike,
        address: str,
        group: Group = None,
        *,
        strict: bool = True,
        memory_limit: int | str | None = None,
        transport: Literal["auto", "tcp", "nixl"] = "auto",
        token: str | bytes | None = None,
        timeout: float = 60,
        keep: Keep = (),
    ) -> None:
        self._peers, self._strict, self.name = Peers(group, dst), strict, uuid.uuid4().hex
        self._session: Session | None = None
        self._planned_for: str | None = None
        """The hash of the offer that the reads are for."""
        self._held: _Version | None = None
        """What the destination holds."""
        self._fetched: _Version | None = None
        """What the copy in host memory holds."""
        self._is_mixed = False
        self._closed, self._pulling = threading.Event(), threading.RLock()

        def check_options() -> _Options:
            self._open_session = partial(
                Session, checked_address(address), checked_token(token), checked_timeout(timeout)
            )
            self._limit, self._keep = checked_limit(memory_limit), checked_keep(keep)
            self._transport = checked_transport(transport)
            # A mapping may come as an iterator, so it is read now. A module is read when matched.
            self._dst = dst if is_module(dst) else destination_of(dst)
            return _Options(bool(strict), str(self._limit))

        self._peers.gather(_Options, check_options).check_same("strict", "memory_limit")
        self._connect(None)

    def _connect(self, deadline: float | None) -> None:
        """Join the publisher. If none answers by the deadline, or at once without one, give up."""
        self._disconnect()
        peers, text = self._peers, b""
        place = peers.ranks.index(peers.rank)

        def fetch_offer() -> _Contact:
            nonlocal text
            try:
                if deadline is None:
                    self._session = self._open_session(None, math.inf)
                else:
                    self._session = self._open_session(self._closed, deadline)
                text = self._session.client.ask_for_text(Fetch(what="offer"))
            except Unreachable:
                if deadline is not None and time.monotonic() < deadline:
                    raise
                return _Contact(None, None)
            return _Contact(hashlib.sha256(text).hexdigest(), None if place else uuid.uuid4().hex)

        def read_offer() -> None:
            self._offered = PublisherSource(self._connected.client.parse(text, Offer))

        def join() -> str:
            request = Join(subscriber=name, rank=place, ranks=len(peers.ranks))
            self._connected.join(self._offered.offer, request, self._transport)
            return self._connected.joined.publisher

        try:
            contacts = peers.gather(_Contact, fetch_offer)
            if not all(contact.offer for contact in contacts.values()):
                self._disconnect()
                return
            digest = contacts.agreed(lambda one: one.offer, "publisher's offer")
            name = str(contacts[peers.ranks[0]].name)
            if digest != self._planned_for:
                self._planned_for = None
                self._turn = int(name, 16) + place
                peers.together(read_offer)
                self._plan()
                self._planned_for = digest
            peers.gather(str, join).agreed(str, "publisher")
        except BaseException:
            self._disconnect()
            raise

    def _plan(self) -> None:
        """Match the destination to the offer, and work out this rank's reads."""
        dst = destination_among(self._peers, self._dst)
        match = Match(self._offered, dst, self._peers, strict=self._strict, keep=self._keep)
        self._fetched = None

        def plan_reads() -> int:
            self._reads = Reads(match, self._offered, self._limit, self._turn)
            match.release()
            return self._reads.total_bytes

        self._destination = match.destination
        self._report = match.report(sum(self._peers.gather(int, plan_reads).values()))

    @property
    def _connected(self) -> Session:
        assert self._session is not None
        return self._session

    def _disconnect(self) -> None:
        if self._session:
            self._session.close()
        self._session = None

    @never_compiled
    def pull(self, version: int | None = None, timeout: float | None = None) -> int | None:
        """Write a version into `dst` and return its number, or None if none comes in `timeout`.

        Without a `version`, it is the newest one, which must be newer than what `dst` holds. If
        this raises, the error says whether `dst` is mixed, and the next pull mends that.
        """
        with self._as_one_call():
            if (pinned := self._pin(version, timeout)) is None:
                return None
            if not self._prepare():
                self._plan_again()
            if self._offered.offer.has_deltas:
                self._fetch(pinned)
                self._write(pinned, partial(self._reads.commit, self._writes))
            else:
                self._fetched = None  # whose commit would bring older weights back
                self._write(pinned, partial(self._read, pinned.pinned))
            return pinned.pinned.version

    @never_compiled
    def fetch(self, version: int | None = None, timeout: float | None = None) -> Fetched | None:
        """Read a version as `pull` does, but into host memory, and leave `dst` alone.

        The result's `commit` writes it. The subscriber keeps that memory for the next fetch.
        """
        with self._as_one_call():
            if (pinned := self._pin(version, timeout)) is None:
                return None
            self._fetch(pinned)
            return Fetched(pinned.pinned.version, partial(self._commit, pinned))

    @never_compiled
    def poll(self, version: int | None = None, timeout: float | None = 0) -> int | None:
        """Return the version that `pull` would get, or None, and read nothing."""
        with self._as_one_call():
            if (pinned := self._pin(version, timeout)) is None:
                return None
            self._peers.together(self._connected.unpin)
            return pinned.pinned.version

    @property
    def is_connected(self) -> bool:
        """Whether the last call has found a publisher."""
        return self._session is not None

    @contextmanager
    def _as_one_call(self) -> Iterator[None]:
        """Keep other threads out, and have any error say what has become of the destination."""
        if not self._pulling.acquire(blocking=False):
            cause = "Another thread is in a call of this subscriber; commit before the next fetch."
            raise PullError.of(_CLOSED if self._closed.is_set() else cause, self._is_mixed)
        try:
            self._check_is_open()
            self._started = time.perf_counter()
            yield
        except BaseException as error:
            self._disconnect()
            if not isinstance(error, Exception):
                raise
            raise PullError.of(
                _CLOSED if self._closed.is_set() else error, self._is_mixed
            ) from error
        finally:
            self._writes = Writes({}, [], Prepared({}))  # which would keep old storage alive
            self._pulling.release()

    def _check_is_open(self) -> None:
        if self._closed.is_set():
            raise ShardplanError(_CLOSED)

    def _pin(self, version: int | None, timeout: float | None) -> _Version | None:
        """Agree on a version with the publisher and among the ranks, or return None in time."""
        deadline, peers = math.inf, self._peers

        def tell_state() -> _State:
            nonlocal deadline, version
            deadline = time.monotonic() + checked_wait(timeout)
            version = None if version is None else checked_count(version, "version")
            is_connected = bool(self._session and self._session.is_alive(deadline))
            return _State(is_connected, self._is_mixed, str(version))

        def wait_for_a_version() -> Pinned | None:
            self._check_is_open()
            session, held = self._connected, self._held
            is_from_it = held and held.publisher == session.joined.publisher and not self._is_mixed
            try:
                return session.pin(
                    version, held.pinned.serial if held and is_from_it else 0, deadline
                )
            except Gone:
                raise  # to leave now would give slower ranks another error
            except ShardplanError as error:
                self._disconnect()  # which ends the other ranks' waits
                if isinstance(error, Unreachable) and time.monotonic() >= deadline:
                    return None
                raise

        states = peers.gather(_State, tell_state)
        states.check_same("version")
        self._is_mixed = any(state.is_mixed for state in states.values())
        if not all(state.is_connected for state in states.values()):
            self._connect(deadline)
            if self._session is None:
                return None
        kind: Any = Pinned | None
        pins = set(peers.gather(kind, wait_for_a_version).values())
        if len(pins) > 1:  # some rank has heard nothing by its deadline
            self._disconnect()
            return None
        self._started = time.perf_counter()
        return (pinned := pins.pop()) and _Version(self._connected.joined.publisher, pinned)

    def _prepare(self) -> bool:
        """Find the memory to write, and tell whether all destinations still want what they did."""

        def prepare() -> bool:
            self._destination.open()
            if prepared := self._destination.current():
                self._writes = self._reads.prepare(prepared)
            return prepared is not None

        return all(self._peers.gather(bool, prepare).values())

    def _plan_again(self) -> None:
        """Follow a loader that now takes other slices, while the version stays pinned."""
        digest, self._planned_for = self._planned_for, None
        self._plan()
        self._planned_for = digest
        self._connected.forget_reads()
        if not self._prepare():
            raise ShardplanError(
                "A loader takes other slices at every call, so none can be planned."
            )

    def _read(self, pinned: Pinned) -> None:
        run = partial(self._reads.read, writes=self._writes)
        lands_on_a_gpu = device_among(self._writes.views).type != "cpu"
        self._connected.read(pinned, self._reads.reads, run, lands_on_a_gpu=lands_on_a_gpu)

    def _fetch(self, wanted: _Version) -> None:
        had, self._fetched, base = self._fetched, None, None
        is_base = had and had.publisher == wanted.publisher and self._offered.offer.has_deltas
        if had and is_base and had.pinned.serial <= wanted.pinned.serial:
            base = had.pinned.serial

        def fetch() -> None:
            self._connected.read(wanted.pinned, self._reads.reads, self._reads.fetch, base=base)

        self._peers.together(fetch)
        self._fetched = wanted

    def _commit(self, wanted: _Version) -> None:
        def tell_fetched() -> int:
            if wanted != self._fetched:
                raise ShardplanError(
                    f"Version {wanted.pinned.version} is no longer in memory, as the subscriber "
                    "has begun to read another; commit what the last fetch has returned."
                )
            return wanted.pinned.version

        with self._as_one_call():
            self._peers.gather(int, tell_fetched).agreed(int, "version")
            if not self._prepare():
                self._planned_for = None
                raise ShardplanError("A loader takes other slices than were fetched; fetch again.")
            self._write(wanted, partial(self._reads.commit, self._writes))

    def _write(self, wanted: _Version, fill: Callable[[], None]) -> None:
        """Fill this rank's own parts, complete the destination, and tell the publisher."""

        def write() -> None:
            fill()

        def complete() -> None:
            self._reads.complete(self._writes)

        peers, self._is_mixed = self._peers, True
        peers.together(write)
        peers.together(complete)
        self._held, self._is_mixed = wanted, False
        if peers.rank == peers.ranks[0]:
            self._report_held(wanted)
        size, seconds = self._reads.total_bytes, time.perf_counter() - self._started
        logger.info("Pulled version %d: %d bytes in %.3g s", wanted.pinned.version, size, seconds)

    def _report_held(self, held: _Version) -> None:
        """Tell the publisher what `dst` has, over a new connection if need be and if it answers."""
        news = Holds(publisher=held.publisher, subscriber=self.name, serial=held.pinned.serial)
        if self._session and self._session.tell(news):
            return
        with (
            suppress(ShardplanError),
            closing(self._open_session(None, time.monotonic())) as session,
        ):
            session.tell(news)

    def report(self) -> str:
        """Say what a pull reads, and what is converted, sent whole or kept."""
        return self._report if self._planned_for else "No publisher has been reached yet.\n"

    def close(self) -> None:
        """Leave the publisher. This needs no other rank, and ends another thread's pull."""
        self._closed.set()
        if session := self._session:
            session.interrupt()
        with self._pulling:
            self._disconnect()
            vars(self).pop("_reads", None)  # with its staging and its copy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
