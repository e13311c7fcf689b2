"""The side that subscribes."""

import hashlib
import logging
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from ...compiling import never_compiled
from ...executor import Report, agreed
from ...executor.readers.gloo import GlooReader
from ...executor.readers.nixl import NixlReader, Remote
from ...executor.readers.reader import Reading
from ...ir.errors import PeerError, ShardplanError
from ...planner import checked_options
from ..peers import own_job
from ..read_plans import lower_reads, read_bytes
from ..sides import Side, is_loader
from ..summary import summary
from ..targets import Targets, check_ties, check_wanted, side_of
from .connection import (
    Client,
    Unreachable,
    check_transport,
    checked_address,
    checked_timeout,
    checked_token,
    is_loopback,
)
from .gloo_groups import POLL_SECONDS, link_for
from .messages import Answer, Endpoints, Joined, Offer, Pinned
from .sharing import Sharing, wants_of
from .snapshots import SnapshotFormat
from .steps import in_step

logger = logging.getLogger("shardplan")

_CLOSED = "The subscriber is closed; construct a new one."
_READERS: dict[str, type[GlooReader | NixlReader]] = {"gloo": GlooReader, "nixl": NixlReader}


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


class Subscriber:
    """Pulls versions from the publisher at an address, into `dst`.

    `dst` is a mapping, a module or a loader, as for Transfer. All ranks of `group` make each call.
    Unless `strict`, tensors that nobody wants are passed over. `timeout` bounds connecting and a
    stalled publisher, but not the wait for a version.
    """

    _offer: Offer
    _targets: Targets
    _reading: Reading
    _joined: Joined

    @never_compiled
    def __init__(
        self,
        dst: Any,
        address: str,
        group: Any = None,
        *,
        strict: bool = True,
        memory_limit: int | str | None = None,
        transport: str = "auto",
        token: str | bytes | None = None,
        timeout: float = 60,
    ) -> None:
        self._communicator, self._ranks, peers = own_job(group, dst)
        self._place, self._hosts = self._ranks.index(self._communicator.rank), peers.hosts
        self._dst, self._transport = dst, transport
        self._client: Client | None = None
        self._reader: GlooReader | NixlReader | None = None
        self._planned_for: str | None = None
        """The digest of the offer that the reads are for."""
        self._last, self._pulls = ("", 0), 0
        """The publisher and the version that the destination holds, and the count of pulls."""
        self._is_mixed = False
        self._closed, self._pulling = threading.Event(), threading.RLock()

        def options() -> Report:
            self._address, self._token = checked_address(address), checked_token(token)
            self._timeout, self._limit = (
                checked_timeout(timeout),
                checked_options(None, memory_limit)[1],
            )
            check_transport(transport)
            read_bytes(self._limit)
            # A mapping may come as an iterator, so it is read only once.
            self._side = None if is_loader(dst) else Side(dst, "dst")
            return {"strict": bool(strict), "memory limit": str(self._limit)}

        reports = self._together(options)
        self._strict, _ = (agreed(reports, field) for field in ("strict", "memory limit"))
        self._connect(waits=False)

    def _together(self, step: Callable[[], Report]) -> dict[int, Report]:
        return in_step(step, self._ranks, self._communicator)

    def _connect(self, *, waits: bool) -> None:
        """Join the publisher. Unless it `waits`, it gives up quietly if none listens yet."""
        self._disconnect()
        text = b""

        def fetch_offer() -> Report:
            nonlocal text
            try:
                until = self._closed if waits else None
                self._client = Client(self._address, self._token, self._timeout, until)
            except Unreachable:
                if waits:
                    raise
                return {}
            text = self._client.ask_for_text("offer")
            name = None if self._place else uuid.uuid4().hex
            return {"publisher's offer": hashlib.sha256(text).hexdigest(), "name": name}

        def join() -> Report:
            return self._join(name)

        try:
            reports = self._together(fetch_offer)
            if not all(reports.values()):
                self._disconnect()
                return
            digest, name = (agreed(reports, field) for field in ("publisher's offer", "name"))
            if digest != self._planned_for:
                self._planned_for = None
                self._plan(text, turn=int(name, 16))
                self._planned_for = digest
            agreed(self._together(join), "publisher")
        except BaseException:
            self._disconnect()
            raise

    def _plan(self, text: bytes, turn: int) -> None:
        """Work out this rank's reads. Subscribers start at different replicas, by their `turn`."""
        offered = {}

        def describe() -> Report:
            assert self._client is not None
            self._offer = offer = self._client.parse(text, Offer)
            if self._transport not in ("auto", offer.transport):
                raise ShardplanError(
                    f"The publisher's transport is {offer.transport}; pass that, or auto."
                )
            check_transport(offer.transport)
            offered.update({n: (k.layout.shape, k.dtype) for k in offer.tensors for n in k.names})
            # A loader may count on the order in which the source lists them.
            places = (place for alike in offer.tensors for place in alike.places)
            in_order = dict(pair for _, pair in sorted(zip(places, offered.items(), strict=True)))
            side = self._side or side_of(self._dst, in_order)
            check_ties(side, offered, offer.tied)
            self._targets = targets = Targets(side, offered, self._communicator.rank)
            self._number = {name: number for number, name in enumerate(offered)}
            self._boxes = {self._number[name]: own for name, own in targets.boxes.items()}
            dtypes = {self._number[name]: dtype for name, dtype in targets.dtypes.items()}
            taken = [self._number[name] for name in targets.taken]
            return {
                "wants": wants_of(self._boxes, dtypes),
                "taken": taken,
                "whole": list(side.whole),
            }

        reports = self._together(describe)
        names = list(offered)
        taken = {names[n] for n in set().union(*(report["taken"] for report in reports.values()))}
        check_wanted(offered, taken, self._offer.tied, strict=self._strict)
        whole = dict.fromkeys(name for report in reports.values() for name in report["whole"])

        def lower() -> Report:
            own_host = self._hosts[self._communicator.rank]
            neighbours = {
                r: one["wants"] for r, one in reports.items() if self._hosts[r] == own_host
            }
            # Staging for reads and scratch for passing on each get half of the limit.
            half = self._limit and self._limit // min(len(neighbours), 2)
            self._sharing = Sharing(self._boxes, neighbours, self._communicator, half)
            sources = [(k.layout, k.dtype) for k in self._offer.tensors for _ in k.names]
            sizes = read_bytes(half), _READERS[self._offer.transport].packs_below
            reads = lower_reads(sources, self._sharing.to_read, *sizes, turn + self._place)
            self._reading = Reading(reads)
            return {"bytes": self._reading.total_bytes}

        size = sum(report["bytes"] for report in self._together(lower).values())
        self._summary = summary(len(taken), size, list(whole))

    def _join(self, name: str) -> Report:
        client, theirs, ranks = self._client, self._offer.ranks, len(self._ranks)
        assert client is not None
        self._joined = client.ask(Joined, "join", subscriber=name, rank=self._place, ranks=ranks)
        self._endpoints = 0
        try:
            if self._offer.transport == "nixl":
                self._reader = NixlReader(self._timeout, on_loopback=is_loopback(client.own_host))
            else:
                link = link_for(client, name, theirs + self._place, theirs + ranks, client.own_host)
                self._reader = GlooReader(link, self._reading.reads)
        except RuntimeError as error:
            raise ShardplanError(f"The publisher's ranks cannot be reached ({error}).") from None
        return {"publisher": self._joined.publisher}

    def _disconnect(self) -> None:
        for part in filter(None, (self._reader, self._client)):
            part.close()
        self._reader = self._client = None

    def _is_connected(self) -> bool:
        try:
            return bool(self._reader and self._client and self._client.ask(Answer, "renew"))
        except ShardplanError:
            return False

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
        def state() -> Report:
            return {"up": self._is_connected(), "mixed": self._is_mixed}

        states = self._together(state)
        self._is_mixed = any(one["mixed"] for one in states.values())
        if not all(one["up"] for one in states.values()):
            self._connect(waits=True)
            self._pulls = 0
        self._pulls += 1
        views: dict[int, Any] = {}
        finish = None
        pinned = Pinned()

        def wait() -> Report:
            nonlocal pinned, finish
            self._check_is_open()
            pinned = self._wait_for_a_version()
            by_name, finish = self._targets.for_a_run()
            views.update({self._number[name]: own for name, own in by_name.items()})
            return {"version": pinned.version}

        def read() -> Report:
            return self._read(pinned, views)

        def complete() -> Report:
            self._sharing.pass_on(views)
            if finish:
                finish()
            return {}

        agreed(self._together(wait), "version")
        started, self._is_mixed = time.perf_counter(), True
        self._together(read)
        self._together(complete)
        self._last, self._is_mixed = (self._joined.publisher, pinned.version), False
        size, seconds = self._reading.total_bytes, time.perf_counter() - started
        logger.info("Pulled version %d: %d bytes in %.3g s", pinned.version, size, seconds)
        return pinned.version

    def _wait_for_a_version(self) -> Pinned:
        """Ask again and again, so that a publisher which has frozen is noticed."""
        assert self._client is not None
        publisher, version = self._last
        after = version if publisher == self._joined.publisher and not self._is_mixed else 0
        asked = {
            "pull": self._pulls,
            "after": after,
            "seconds": min(self._timeout / 4, POLL_SECONDS),
        }
        try:
            while not (pinned := self._client.ask(Pinned, "pin", **asked)).version:
                pass
        except ShardplanError:
            self._disconnect()  # which ends the other ranks' waits
            raise
        return pinned

    def _read(self, pinned: Pinned, views: dict[int, Any]) -> Report:
        client, reader, renewed = self._client, self._reader, time.monotonic()
        assert client is not None and reader is not None

        def renew() -> None:
            nonlocal renewed
            if time.monotonic() - renewed > self._joined.timeout / 8:
                client.ask(Answer, "renew")
                renewed = time.monotonic()

        reader.slot = pinned.slot
        self._targets.side.before_writing()
        try:
            if isinstance(reader, NixlReader) and pinned.endpoints != self._endpoints:
                endpoints = client.ask(Endpoints, "endpoints").ranks
                remotes = [Remote(one.metadata, one.device) for one in endpoints]
                addresses = partial(SnapshotFormat(self._offer).addresses, endpoints)
                reader.locate(remotes, addresses, is_one_block=not self._offer.lends)
                self._endpoints = pinned.endpoints
            self._reading.run(reader, self._sharing.views_to_read(views), renew)
        except RuntimeError as error:
            self._disconnect()
            raise ShardplanError(
                f"The publisher was lost in the middle of a pull ({error})."
            ) from None
        client.ask(Answer, "unpin")  # which raises if the version may have been overwritten
        return {}

    def report(self) -> str:
        """Say what a pull reads, and name the tensors that a loader must get whole."""
        return self._summary if self._planned_for else "No publisher has been reached yet.\n"

    def close(self) -> None:
        """Leave the publisher. This needs no other rank, and ends another thread's pull."""
        self._closed.set()
        if client := self._client:
            client.interrupt()
        with self._pulling:
            self._disconnect()

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()
