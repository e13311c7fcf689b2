"""Pulls versions of another job's tensors into this job's."""

import hashlib
import logging
import threading
import time
import uuid
from functools import partial
from typing import Literal, NamedTuple, Self

from ...compiling import never_compiled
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
    check_transport,
    checked_address,
    checked_timeout,
    checked_token,
)
from .messages import Fetch, Join, Offer, Pinned
from .remote import PublisherSource, Session

logger = logging.getLogger("shardplan")

_CLOSED = "The subscriber is closed; construct a new one."


class PullError(PeerError):
    """A pull failed, on all ranks of its job."""

    mixed = False
    """Whether the destination may now hold parts of two versions."""

    @classmethod
    def of(cls, cause: Exception | str, mixed: bool) -> "PullError":
        text = cause if isinstance(cause, ShardplanError | str) else f"{cause!r}."
        state = "may be a mix of versions until a pull succeeds" if mixed else "is unchanged"
        error = cls(f"{text} The destination {state}.")
        error.mixed = mixed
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


class Subscriber:
    """Pulls versions from the publisher at an address, into `dst`.

    `dst` is as for Transfer. All ranks of `group` make each call.
    Every element of `dst` must have a source, unless a pattern in `keep` matches its name. Unless
    `strict`, tensors that nobody wants are passed over. `timeout` bounds connecting and a stalled
    publisher, but not the wait for a version.
    """

    _offered: PublisherSource
    _reads: Reads
    _pinned: Pinned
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
        transport: Literal["auto", "gloo", "nixl"] = "auto",
        token: str | bytes | None = None,
        timeout: float = 60,
        keep: Keep = (),
    ) -> None:
        self._peers, self._transport, self._strict = Peers(group, dst), transport, strict
        self._session: Session | None = None
        self._planned_for: str | None = None
        """The hash of the offer that the reads are for."""
        self._last = "", 0
        """The publisher and the version that the destination holds."""
        self._is_mixed = False
        self._closed, self._pulling = threading.Event(), threading.RLock()

        def check_options() -> _Options:
            self._open_session = partial(
                Session, checked_address(address), checked_token(token), checked_timeout(timeout)
            )
            self._limit, self._keep = checked_limit(memory_limit), checked_keep(keep)
            check_transport(transport)
            # A mapping may come as an iterator, so it is read now. A module is read when matched.
            self._dst = dst if is_module(dst) else destination_of(dst)
            return _Options(bool(strict), str(self._limit))

        self._peers.gather(_Options, check_options).check_same("strict", "memory_limit")
        self._connect(waits=False)

    def _connect(self, *, waits: bool) -> None:
        """Join the publisher. Unless it `waits`, it gives up quietly if none listens yet."""
        self._disconnect()
        peers, text = self._peers, b""
        place = peers.ranks.index(peers.rank)

        def fetch_offer() -> _Contact:
            nonlocal text
            try:
                self._session = self._open_session(self._closed if waits else None)
            except Unreachable:
                if waits:
                    raise
                return _Contact(None, None)
            text = self._connected.client.ask_for_text(Fetch(what="offer"))
            return _Contact(hashlib.sha256(text).hexdigest(), None if place else uuid.uuid4().hex)

        def read_offer() -> None:
            offer = self._connected.client.parse(text, Offer)
            if self._transport not in ("auto", offer.transport):
                raise ShardplanError(
                    f"The publisher's transport is {offer.transport}; pass that, or auto."
                )
            check_transport(offer.transport)
            self._offered = PublisherSource(offer)

        def join() -> str:
            request = Join(subscriber=name, rank=place, ranks=len(peers.ranks))
            self._connected.join(self._offered.offer, request, self._reads.reads)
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
        match.release()

        def plan_reads() -> int:
            self._reads = Reads(match, self._offered, self._limit, self._turn)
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
    def pull(self) -> int:
        """Wait for a version newer than the last, write it into `dst`, and return its number.

        If it raises, the error says whether `dst` is mixed, and the next pull mends that.
        """
        with self._pulling:
            try:
                self._check_is_open()
                return self._pull()
            except BaseException as error:
                self._disconnect()
                if not isinstance(error, Exception):
                    raise
                cause = _CLOSED if self._closed.is_set() else error
                raise PullError.of(cause, self._is_mixed) from error

    def _check_is_open(self) -> None:
        if self._closed.is_set():
            raise ShardplanError(_CLOSED)

    def _pull(self) -> int:
        peers = self._peers
        states = peers.gather(_State, self._tell_state).values()
        self._is_mixed = any(state.is_mixed for state in states)
        if not all(state.is_connected for state in states):
            self._connect(waits=True)
        try:
            peers.gather(int, self._wait_for_a_version).agreed(int, "version")
            if not all(peers.gather(bool, self._prepare).values()):
                self._plan_again()
            started, self._is_mixed = time.perf_counter(), True
            peers.together(self._read)
            peers.together(self._complete)
        finally:
            self._writes = Writes({}, [], Prepared({}))  # which would keep old storage alive
        version, seconds = self._pinned.version, time.perf_counter() - started
        self._last, self._is_mixed = (self._connected.joined.publisher, version), False
        size = self._reads.total_bytes
        logger.info("Pulled version %d: %d bytes in %.3g s", version, size, seconds)
        return version

    def _tell_state(self) -> _State:
        return _State(bool(self._session and self._session.is_alive()), self._is_mixed)

    def _wait_for_a_version(self) -> int:
        self._check_is_open()
        session, (publisher, version) = self._connected, self._last
        holds_it = publisher == session.joined.publisher and not self._is_mixed
        try:
            self._pinned = session.pin(after=version if holds_it else 0)
        except ShardplanError:
            self._disconnect()  # which ends the other ranks' waits
            raise
        return self._pinned.version

    def _prepare(self) -> bool:
        """Find the memory to write, and tell whether the destination still wants what it did."""
        prepared = self._destination.current()
        if prepared:
            self._writes = self._reads.prepare(prepared)
        return prepared is not None

    def _plan_again(self) -> None:
        """Follow a loader that now takes other slices, while the version stays pinned."""
        digest, self._planned_for = self._planned_for, None
        self._plan()
        self._planned_for = digest
        self._connected.replace_reads(self._reads.reads)
        if not all(self._peers.gather(bool, self._prepare).values()):
            raise ShardplanError(
                "A loader takes other slices at every call, so none can be planned."
            )

    def _read(self) -> None:
        self._connected.read(self._pinned, partial(self._reads.read, writes=self._writes))

    def _complete(self) -> None:
        self._reads.complete(self._writes)

    def report(self) -> str:
        """Say what a pull reads, and what is converted, sent whole or kept."""
        return self._report if self._planned_for else "No publisher has been reached yet.\n"

    def close(self) -> None:
        """Leave the publisher. This needs no other rank, and ends another thread's pull."""
        self._closed.set()
        if session := self._session:
            session.client.interrupt()
        with self._pulling:
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
