"""Reads by NIXL, straight from a publisher's host or GPU memory. The publisher does no work."""

import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ir.geometry.columns import Ints, ints, spread
from ..lowering.reads import Read, run_lengths, strides_of
from ..transports.transport import Wait
from .reader import Reader, ReceiveBuffer, Views

# With NIXL's default of 0, its idle thread would spin on a whole core.
_IDLE_MICROSECONDS = 100_000
_HOST = -1
# A prepared region takes about 90 bytes. Requests beyond these are made anew in each pull.
_MOST_KEPT_REGIONS = 2**17


class Remote(NamedTuple):
    """How to reach one rank of a publisher. `device` is its GPU's index, or -1 for the host."""

    metadata: bytes
    device: int


class Agent:
    """This process's NIXL agent. With `on_loopback`, it listens only on the loopback interface."""

    def __init__(self, *, on_loopback: bool) -> None:
        # The package's own wrapper would fix the idle time at 0, and offers to unpickle.
        self.nixl: Any = import_module("nixl")._bindings  # noqa: SLF001
        config = self.nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self.agent = self.nixl.nixlAgent(f"shardplan-{uuid.uuid4().hex}", config)
        self.agent.createBackend("UCX", {"engine_config": "NET_DEVICES=lo"} if on_loopback else {})
        self._registered: dict[tuple[int, int, int], tuple[Any, weakref.ref[Any]]] = {}
        """For each (address, size, device), NIXL's descriptor list and the registered storage."""

    def register(self, tensors: Iterable[Tensor]) -> bool:
        """Register these tensors' storages and drop all others. Return True if anything changed."""
        storages = ((tensor.untyped_storage(), tensor.get_device()) for tensor in tensors)
        wanted = {(s.data_ptr(), s.nbytes(), device): s for s, device in storages if s.nbytes()}
        # A new storage at a freed one's address has other pages, so it is registered again.
        gone = [key for key, (_, old) in self._registered.items() if old() is None]
        gone += self._registered.keys() - wanted.keys() - set(gone)
        for region in gone:
            self.agent.deregisterMem(self._registered.pop(region)[0], [])
        new = wanted.keys() - self._registered.keys()
        for address, size, device in new:
            regions = self.nixl.nixlRegDList(
                self.kind(device), [(address, size, max(device, 0), "")]
            )
            self.agent.registerMem(regions, [])
            storage = weakref.ref(wanted[address, size, device])
            self._registered[address, size, device] = regions, storage
        return bool(gone or new)

    def kind(self, device: int) -> Any:
        return self.nixl.DRAM_SEG if device == _HOST else self.nixl.VRAM_SEG

    def regions(self, starts: Ints, sizes: Ints, device: int) -> Any:
        columns = starts, sizes, np.full_like(sizes, max(device, 0))
        return self.nixl.nixlXferDList(self.kind(device), np.stack(columns, 1).astype(np.uint64))

    def metadata(self) -> bytes:
        return bytes(self.agent.getLocalMD())


class NixlReader(Reader):
    """The subscriber's side of reads over NIXL.

    Set `slot` before each run, and call `locate` whenever the publisher's memory has changed.
    """

    packs_below = 2**12

    def __init__(self, timeout: float, *, on_loopback: bool) -> None:
        self._agent: Any = Agent(on_loopback=on_loopback)
        self._timeout, self.slot = timeout, 0
        self._names: dict[int, str] = {}
        self._requests: dict[tuple[int, int], list[int]] = {}
        """The prepared requests of each slot and read."""
        self._regions = 0
        self._places: list[Any] = []

    def locate(
        self, remotes: Sequence[Remote], addresses: Callable[[int, Read], Ints], is_one_block: bool
    ) -> None:
        """Record how to reach the publisher's memory, and drop all prepared requests.

        `addresses(slot, read)` gives the address of the source shard for each piece and tensor.
        `is_one_block` says that each rank keeps a slot in a single allocation.
        """
        self._is_one_block = is_one_block
        self._release()
        with _as_runtime_error():
            for name in self._names.values():
                self._agent.agent.invalidateRemoteMD(name)
        self._remotes, self._addresses, self._names = remotes, addresses, {}

    def staging_device(self, views: Views) -> torch.device:
        return next(iter(views.values()))[0].device

    def begin(self, views: Views, staging: Sequence[Tensor]) -> None:
        on_device = [
            view for boxes in views.values() for view in boxes if view.device == staging[0].device
        ]
        places = [(view.data_ptr(), view.stride(), view.dtype) for view in (*on_device, *staging)]
        with _as_runtime_error():
            is_new = self._agent.register([*on_device, *staging])
        if is_new or places != self._places:
            self._release()
            self._places = places
        _synchronize(staging[0])

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        agent, done, is_kept = self._agent.agent, self._agent.nixl.NIXL_SUCCESS, True
        with _as_runtime_error():
            if (key := (self.slot, number)) not in self._requests:
                self._requests[key], regions = self._prepared(buffer)
                self._regions += regions
                is_kept = self._regions <= _MOST_KEPT_REGIONS
            requests = self._requests[key]
            unfinished = [request for request in requests if agent.postXferReq(request, "") != done]

        def wait() -> None:
            deadline = time.monotonic() + self._timeout
            for request in unfinished:
                with _as_runtime_error():
                    while self._agent.agent.getXferStatus(request) != done:
                        if time.monotonic() > deadline:
                            raise RuntimeError(f"no data came for {self._timeout:g} s")
                        time.sleep(0)
            if not is_kept:
                self._release_requests(self._requests.pop(key))
            buffer.unpack()
            _synchronize(buffer.staging)

        return wait

    def _prepared(self, buffer: ReceiveBuffer) -> tuple[list[int], int]:
        """Create a NIXL request for each peer. Return the requests and their number of regions."""
        may_merge = self._is_one_block and buffer.read.is_packed
        peer, remote_addresses, local_addresses, sizes = _runs(
            buffer, self._addresses(self.slot, buffer.read), may_merge
        )
        agent, requests = self._agent, []
        for rows in np.split(np.arange(len(peer)), np.flatnonzero(np.diff(peer)) + 1):
            remote = self._remotes[rank := int(peer[rows[0]])]
            if rank not in self._names:
                self._names[rank] = agent.agent.loadRemoteMD(remote.metadata)
            local = agent.regions(local_addresses[rows], sizes[rows], buffer.staging.get_device())
            far = agent.regions(remote_addresses[rows], sizes[rows], remote.device)
            operation = agent.nixl.NIXL_READ
            requests.append(
                agent.agent.createXferReq(operation, local, far, self._names[rank], "", [])
            )
        return requests, len(peer)

    def _release_requests(self, requests: Iterable[int]) -> None:
        for request in requests:
            with suppress(RuntimeError), _as_runtime_error():
                self._agent.agent.releaseXferReq(request)

    def _release(self) -> None:
        for requests in self._requests.values():
            self._release_requests(requests)
        self._requests, self._regions = {}, 0

    def close(self) -> None:
        self._release()
        self._agent = None


def _runs(buffer: ReceiveBuffer, shards: Ints, may_merge: bool) -> tuple[Ints, Ints, Ints, Ints]:
    """List a read's contiguous runs as columns: peer, remote address, local address and bytes."""
    pieces, width = buffer.read.pieces, buffer.read.dtype.size
    length = run_lengths(pieces.size, pieces.strides)
    runs, count = pieces.elements // length, len(buffer.read.tensors)
    piece, number = spread(np.zeros_like(runs), runs * count)
    tensor, run = np.divmod(number, runs[piece])
    first = run * length[piece]
    index = first[:, None] // strides_of(pieces.size)[piece] % pieces.size[piece]
    positions = pieces.offset[piece] + (index * pieces.strides[piece]).sum(1)
    remote_addresses = shards[piece, tensor] + positions * width
    local_addresses, sizes = (
        buffer.addresses()[piece, tensor] + first * width,
        length[piece] * width,
    )
    peer = pieces.peer[piece]
    follows = (
        (np.diff(remote_addresses) == sizes[:-1])
        & (np.diff(local_addresses) == sizes[:-1])
        & (np.diff(peer) == 0)
    )
    # A region must lie in one registered storage on each side.
    starts = np.flatnonzero(np.concatenate([[True], ~(follows & may_merge)]))
    return (
        peer[starts],
        remote_addresses[starts],
        local_addresses[starts],
        ints(np.add.reduceat(sizes, starts)),
    )


@contextmanager
def _as_runtime_error() -> Iterator[None]:
    """Convert NIXL's errors, which share no base class, to the RuntimeError that readers raise."""
    try:
        yield
    except Exception as error:
        if not type(error).__name__.startswith("nixl"):
            raise
        raise RuntimeError(str(error)) from None


def _synchronize(like: Tensor) -> None:
    """Wait for the current stream of a tensor's GPU, since NIXL knows nothing of streams."""
    if not like.is_cpu:
        torch.get_device_module(like.device).current_stream(like.device).synchronize()
