"""Offers versions of a job's tensors to other jobs."""

import ipaddress
import logging
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from ...compiling import never_compiled
from ...executor import Reports
from ...ir.errors import ShardplanError
from ...types import Group, SourceLike
from ...views.units import counted
from ..casts import Casts, CheckedCasts, checked_casts
from ..peers import Peers
from ..quantizing import Quantize
from ..replicas import ReplicaCheck
from ..sources import job_source
from .connection import (
    Address,
    Client,
    check_transport,
    checked_address,
    checked_timeout,
    checked_token,
    is_loopback,
)
from .messages import Answer, Drain, Endpoint, Endpoints, Pinned, Transport
from .server import Server
from .services import GlooService, NixlService
from .snapshots import Snapshots, make_offer

logger = logging.getLogger("shardplan")

_DRAIN_SECONDS = 0.25


class _Options(NamedTuple):
    dtype: CheckedCasts
    copy_option: bool
    transport: Transport | None


class _Listening(NamedTuple):
    """Where the first rank listens: the host as given, from its own host, and from others."""

    given: str
    near: str
    far: str
    port: int
    on_loopback: bool
    name: str


class Publisher:
    """Offers versions of the tensors in `src` to any number of subscribers at an address.

    `src` is as for Transfer. All ranks of `group` make each call, and the first listens on
    `address`. Floating weights travel as `dtype`, which may also map patterns of names to dtypes,
    or as `quantize` says. With `copy=False` a version is the live tensors themselves, until
    `retract`. Off loopback it needs a `token`. A subscriber that stalls for `timeout` seconds is
    dropped. The publisher closes when its last reference goes.
    """

    address: str
    """Where it listens, with the port that the system chose if that was given as 0."""

    @never_compiled
    def __init__(
        self,
        src: SourceLike,
        address: str,
        group: Group = None,
        *,
        dtype: Casts = None,
        quantize: Quantize = None,
        copy: bool = True,
        transport: Literal["auto", "gloo", "nixl"] = "auto",
        token: str | bytes | None = None,
        timeout: float = 60,
    ) -> None:
        self._peers = peers = Peers(group, src)
        if len(peers.ranks) < peers.size:
            raise ShardplanError("The mesh is only a part of the world; pass its process group.")
        self._source = job_source(src, quantize, peers)
        self._server: Server | None = None
        self._service: GlooService | NixlService | None = None
        self._version = self._endpoint_changes = 0

        def check_options() -> _Options:
            self._token, self._timeout = checked_token(token), checked_timeout(timeout)
            self._address = checked_address(address)
            chosen = _chosen_transport(transport, self._source.device)
            return _Options(checked_casts(dtype), bool(copy), chosen)

        options = peers.gather(_Options, check_options)
        options.check_same("copy_option")
        chosen = options.agreed(lambda one: one.transport, "transport") or "gloo"
        cast = options.agreed(lambda one: one.dtype, "dtype")
        self._offer = make_offer(self._source, peers.size, chosen, cast, is_zero_copy=not copy)
        self._snapshots = Snapshots(self._source, self._offer, peers.communicator)
        self._replicas = ReplicaCheck(self._source.held, self._source.held, peers)
        try:
            self._start_serving()
        except BaseException:
            _stop(self._server, self._service, self._snapshots)
            raise
        self._source.named.release()
        connect = partial(Client, self._address, self._token, self._timeout)
        parts = self._server, self._service, self._snapshots
        # This also runs at exit. It must not refer to the publisher, which could then never go.
        drain = Drain(seconds=_DRAIN_SECONDS, publisher=self._name)
        self._close = weakref.finalize(self, _drain_and_stop, os.getpid(), connect, drain, *parts)

    def _start_serving(self) -> None:
        peers = self._peers
        kind: Any = _Listening | None
        first: _Listening = peers.gather(kind, self._listen)[0]
        self.address, self._name = str(Address(first.given, first.port)), first.name
        is_near = peers.hosts[peers.rank] == peers.hosts[0]
        self._address = Address(first.near if is_near else first.far, first.port)

        def start_service() -> None:
            if self._offer.transport == "nixl":
                self._service = NixlService(on_loopback=first.on_loopback)
            else:
                place, slots = (peers.rank, peers.size), self._snapshots.slots
                self._service = GlooService(self._address, self._token, self._timeout, place, slots)

        peers.together(start_service)

    def _listen(self) -> _Listening | None:
        if self._peers.rank:
            return None
        self._server = Server(self._address, self._token, self._timeout, self._offer)
        host, port = self._server.address
        near, far = host, host
        if ipaddress.ip_address(host).is_unspecified:
            near, far = "::1" if ":" in host else "127.0.0.1", socket.gethostname()
        return _Listening(self._address.host, near, far, port, is_loopback(host), self._server.name)

    @never_compiled
    def publish(self) -> int:
        """Make the tensors' present values the newest version, and return its number."""
        self._check_is_open()
        started, shards, service = time.perf_counter(), {}, self._service

        def read_source() -> int:
            shards.update(self._source.tensors())
            return int(self._replicas.checksum(shards))

        def find_slot() -> int:
            slots = 1 if self._offer.is_zero_copy else 2
            return self._server.versions.free_slot(slots) if self._server else 0

        def fill_slot() -> Endpoint | None:
            self._snapshots.fill(slot, shards)
            if isinstance(service, NixlService):
                return service.new_endpoint(self._snapshots.memories(slot))
            return None

        def announce() -> None:
            if self._server:
                self._announce(self._server, slot, endpoints)

        # This comes before a slot is freed, so that a refusal leaves the last version on offer.
        self._replicas.check(sum(self._peers.gather(int, read_source).values()))
        slot = self._peers.gather(int, find_slot)[0]
        try:
            kind: Any = Endpoint | None
            endpoints = self._peers.gather(kind, fill_slot)
        except BaseException:
            if isinstance(service, NixlService):
                service.announced = None  # as the first rank has not taken note of it
            raise
        self._version += 1
        self._peers.together(announce)  # or a rank could close before waiting pulls have begun
        size = sum(shard.nbytes for own in self._snapshots.slots[slot].values() for shard in own)
        seconds = time.perf_counter() - started
        logger.info("Published version %d: %d bytes in %.3g s", self._version, size, seconds)
        return self._version

    def _announce(self, server: Server, slot: int, endpoints: Reports[Endpoint | None]) -> None:
        if changed := {rank: endpoint for rank, endpoint in endpoints.items() if endpoint}:
            known = dict(enumerate(server.endpoints.ranks)) | changed
            server.endpoints = Endpoints(ranks=tuple(known[rank] for rank in sorted(known)))
            self._endpoint_changes += 1
        newest = Pinned(version=self._version, slot=slot, endpoints=self._endpoint_changes)
        server.versions.announce(newest)

    @never_compiled
    def retract(self) -> None:
        """Withdraw the newest version once the pulls under way have ended.

        With `copy=False`, the tensors may then change. Pulls wait for the next version.
        """
        self._check_is_open()

        def drain() -> None:
            while self._server and not self._server.versions.drain(_DRAIN_SECONDS):
                pass

        self._peers.together(drain)
        if self._offer.is_zero_copy:
            self._snapshots.clear()

    def report(self) -> str:
        """Say how many tensors are offered, and what has become of those that are converted."""
        lines = [f"Converted: {line}" for line in self._source.changes]
        return "\n".join([f"{counted(len(self._source.catalog), 'tensor')}.", *lines, ""])

    def close(self) -> None:
        """Let the pulls under way end, and then stop serving. Waiting pulls raise."""
        self._close()
        self._server = self._service = None

    def _check_is_open(self) -> None:
        if not self._close.alive:
            raise ShardplanError("The publisher is closed; construct a new one.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()


def _drain_and_stop(process: int, connect: Callable[[], Client], drain: Drain, *parts: Any) -> None:
    """Wait for the pulls under way, and stop serving."""
    if os.getpid() != process:  # a forked child is exiting
        return
    if threading.current_thread().name.startswith("shardplan"):
        # The garbage collector has run in one of the very threads that must end.
        threading.Thread(target=_drain_and_stop, args=[process, connect, drain, *parts]).start()
        return
    # Each rank asks by itself, so that closing needs no peer to be alive.
    with suppress(ShardplanError), closing(connect()) as client:
        while not client.ask(Answer, drain).yes:
            pass
    _stop(*parts)


def _stop(server: Server | None, service: object, snapshots: Snapshots) -> None:
    if server:
        server.close()
    if isinstance(service, GlooService):
        service.close()
    snapshots.clear()


def _chosen_transport(given: Any, device: Any) -> Transport | None:
    """Return the transport that this rank asks for, or None if it has no wish."""
    check_transport(given)
    if given == "auto":
        # Over TCP, UCX may abort the trainer when a subscriber gives up on a read.
        has_rdma = any(Path("/sys/class/infiniband").glob("*"))
        return "nixl" if str(device).startswith("cuda") and has_rdma and find_spec("nixl") else None
    return "nixl" if given == "nixl" else "gloo"
