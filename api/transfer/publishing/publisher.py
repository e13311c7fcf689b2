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
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch

from ...compiling import never_compiled
from ...executor.readers import nixl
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
    checked_address,
    checked_count,
    checked_timeout,
    checked_token,
    checked_transport,
    checked_wait,
    is_loopback,
    resolved,
)
from .control import ControlServer
from .messages import Answer, DataPorts, Drain, Pinned, Transport
from .serving import DataServer
from .snapshots import Snapshots, make_offer
from .versions import Versions

logger = logging.getLogger("shardplan")

Result = TypeVar("Result")

# The first rank waits for subscribers this long at a time, and then the ranks meet again. So no
# rank stays in a collective long enough for NCCL's watchdog to end the job.
_WAIT_SECONDS = 0.25


class _Options(NamedTuple):
    dtype: CheckedCasts
    copy_option: bool
    delta: bool
    transport: Transport | None
    is_on_a_gpu: bool
    can_use_nixl: bool


class _Listening(NamedTuple):
    """Where the first rank listens: as given, as bound, from its own host, and from others."""

    given: str
    bound: str
    near: str
    far: str
    port: int
    name: str


class Publisher:
    """Offers versions of the tensors in `src` to any number of subscribers at an address.

    `src` is as for Transfer. All ranks of `group` make each call, and the first listens on
    `address`. Floating weights travel as `dtype`, which may also map patterns of names to dtypes,
    or as `quantize` says. With `copy=False` a version is the live tensors themselves, until
    `retract`. With `delta=True` subscribers read only what has changed. Off loopback it needs a
    `token`. A subscriber that stalls for `timeout` seconds is dropped. The publisher closes when
    its last reference goes.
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
        transport: Literal["auto", "tcp", "nixl"] = "auto",
        token: str | bytes | None = None,
        timeout: float = 60,
        delta: bool = False,
    ) -> None:
        self._peers = peers = Peers(group, src)
        if len(peers.ranks) < peers.size:
            raise ShardplanError("The mesh is only a part of the world; pass its process group.")
        self._source = job_source(src, quantize, peers)
        self._control: ControlServer | None = None
        self._data: DataServer | None = None
        self._last: Pinned | None = None

        def check_options() -> _Options:
            self._token, self._timeout = checked_token(token), checked_timeout(timeout)
            self._address, asked = checked_address(address), checked_transport(transport)
            if delta and not copy:
                raise ShardplanError("A delta is made from snapshots; leave out copy=False.")
            obstacle = nixl.obstacle(on_loopback=is_loopback(resolved(self._address)[1][0]))
            if asked == "nixl" and obstacle:
                raise ShardplanError(f"NIXL cannot be used, as {obstacle}.")
            kind, casts = torch.device(self._source.device).type, checked_casts(dtype)
            suits_nixl = not obstacle and kind in ("cpu", "cuda")
            return _Options(casts, bool(copy), bool(delta), asked, kind != "cpu", suits_nixl)

        options = peers.gather(_Options, check_options)
        options.check_same("copy_option", "delta")
        is_on_a_gpu = any(one.is_on_a_gpu for one in options.values())
        suits_nixl = is_on_a_gpu and not delta and all(one.can_use_nixl for one in options.values())
        chosen = options.agreed(lambda one: one.transport, "transport")
        chosen = chosen or ("nixl" if suits_nixl else "tcp")
        self._offer = make_offer(
            self._source,
            options.agreed(lambda one: one.dtype, "dtype"),
            is_zero_copy=not copy,
            ranks=peers.size,
            transport=chosen,
            has_deltas=bool(delta),
            is_on_a_gpu=is_on_a_gpu and chosen == "nixl" and not delta,
        )
        self._snapshots = Snapshots(self._source, self._offer, peers.communicator)
        self._replicas = ReplicaCheck(self._source.held, self._source.held, peers)
        try:
            self._start_serving()
        except BaseException:
            _stop(self._control, self._data, self._snapshots)
            raise
        self._source.named.release()
        connect = partial(Client, self._address, self._token, self._timeout)
        parts = self._control, self._data, self._snapshots
        # This also runs at exit. It must not refer to the publisher, which could then never go.
        drain = Drain(seconds=_WAIT_SECONDS, publisher=self._name)
        self._close = weakref.finalize(self, _drain_and_stop, os.getpid(), connect, drain, *parts)

    def _start_serving(self) -> None:
        peers = self._peers
        kind: Any = _Listening | None
        first: _Listening = peers.gather(kind, self._listen)[0]
        self.address, self._name = str(Address(first.given, first.port)), first.name
        is_near = peers.hosts[peers.rank] == peers.hosts[0]
        self._address = Address(first.near if is_near else first.far, first.port)

        def open_data_port() -> tuple[str | None, int]:
            host = None
            if not is_near:  # it listens on the interface that leads to the first rank
                with closing(Client(self._address, self._token, self._timeout)) as client:
                    host = client.own_host
            credentials = host or first.bound, self._token, self._timeout
            self._data = DataServer(*credentials, self._offer, self._snapshots)
            return host, self._data.port

        ports = peers.gather(tuple[str | None, int], open_data_port)
        if self._control:
            self._control.data_ports = DataPorts(ranks=tuple(ports.values()))

    def _listen(self) -> _Listening | None:
        if self._peers.rank:
            return None
        self._control = ControlServer(self._address, self._token, self._timeout, self._offer)
        host, port = self._control.address
        near, far = host, host
        if ipaddress.ip_address(host).is_unspecified:
            near, far = "::1" if ":" in host else "127.0.0.1", socket.gethostname()
        return _Listening(self._address.host, host, near, far, port, self._control.name)

    @never_compiled
    def publish(self, version: int | None = None) -> int:
        """Make the tensors' present values the newest version, and return its number.

        The number must be above the last one. By default it is the next, and the first is 1.
        """
        self._check_is_open()
        started, shards, last, data = time.perf_counter(), {}, self._last, self._data
        assert data

        def read_source() -> tuple[int, int]:
            number = (last.version if last else 0) + 1 if version is None else version
            if checked_count(number, "version") <= (last.version if last else -1):
                raise ShardplanError(
                    f"The version {number} is not above the last one, {last and last.version}."
                )
            shards.update(self._source.tensors())
            return int(number), int(self._replicas.checksum(shards))

        def fill_slot() -> None:
            if self._offer.is_zero_copy:
                data.withdraw()
            self._snapshots.fill(new, last, shards)
            data.expose(new.slot)

        def announce() -> None:
            self._last = new
            if self._control:
                self._control.versions.announce(new)

        # These checks come before a slot is freed, so that a refusal leaves the last version.
        reports = self._peers.gather(tuple[int, int], read_source)
        number = reports.agreed(lambda one: one[0], "version") or 0
        self._replicas.check(sum(checksum for _, checksum in reports.values()))
        slot = self._wait_on_the_first_rank(int, lambda own: own.free_slot(_WAIT_SECONDS))
        new = Pinned(version=number, serial=last.serial + 1 if last else 1, slot=slot)
        self._peers.together(fill_slot)
        self._peers.together(announce)  # or a rank could close before waiting pulls have begun
        size, seconds = self._snapshots.size(slot), time.perf_counter() - started
        logger.info("Published version %d: %d bytes in %.3g s", number, size, seconds)
        return number

    def _wait_on_the_first_rank(
        self, kind: type[Result], poll: Callable[[Versions], Result | None]
    ) -> Result:
        """Have the first rank call `poll` until it gives a result, and return that on all ranks."""

        def wait_for_subscribers() -> Result | None:
            return poll(self._control.versions) if self._control else None

        optional: Any = kind | None
        while (result := self._peers.gather(optional, wait_for_subscribers)[0]) is None:
            pass
        return result  # type: ignore[no-any-return]

    @never_compiled
    def wait(self, subscribers: int, timeout: float | None = None) -> bool:
        """Wait until so many subscribers have pulled the newest version, and tell if they have.

        A subscriber that fetches counts once it has committed.
        """
        self._check_is_open()
        started = time.monotonic()

        def poll(versions: Versions) -> bool | None:
            if self._last is None:
                raise ShardplanError("There is no version to wait for; call publish() first.")
            count = checked_count(subscribers, "number of subscribers")
            left = max(started + checked_wait(timeout) - time.monotonic(), 0)
            if versions.is_held_by(count, min(left, _WAIT_SECONDS)):
                return True
            return False if left <= _WAIT_SECONDS else None

        return self._wait_on_the_first_rank(bool, poll)

    @never_compiled
    def retract(self) -> None:
        """Withdraw the versions on offer, and wait for the pulls under way to end.

        With `copy=False`, the tensors may then change. Pulls wait for the next version.
        """
        self._check_is_open()
        self._wait_on_the_first_rank(bool, lambda own: own.drain(_WAIT_SECONDS) or None)
        if self._offer.is_zero_copy and self._data:
            self._data.withdraw()
            self._snapshots.clear()

    def report(self) -> str:
        """Say how many tensors are offered, and what has become of those that are converted."""
        lines = [f"Converted: {line}" for line in self._source.changes]
        return "\n".join([f"{counted(len(self._source.catalog), 'tensor')}.", *lines, ""])

    def close(self) -> None:
        """Let the pulls under way end, and then stop serving. Waiting pulls raise."""
        self._close()
        self._control = self._data = None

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


def _stop(control: ControlServer | None, data: DataServer | None, snapshots: Snapshots) -> None:
    if control:
        control.close()
    if data:
        data.close()
    snapshots.clear()
