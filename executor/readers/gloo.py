"""Reads from a publisher over gloo. The publisher's threads pack and send what is requested.

Each subscriber gets a separate process group, of the publisher's ranks followed by the
subscriber's.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from pydantic import TypeAdapter
from torch import Tensor

from ...ir.geometry.strided_copies import StridedView, position_of
from ...ir.limits import MAX_FILE_BYTES
from ...ir.protocol import LARGE_PIECE_BYTES
from ...ir.serialize import Frozen, Whole, Wholes
from ..arrays.torch import TORCH
from ..lowering.reads import Read
from ..torch_private import gloo_options
from ..transports.transport import Wait
from .reader import Reader, ReceiveBuffer, Views, as_bytes

logger = logging.getLogger("shardplan")

Slots = Mapping[int, Views]
"""A publishing rank's shards, for each version that it holds, by slot."""

_REQUEST_TAG, _DATA_TAG, _UNUSED_TAG = range(3)
_FOR_EVER = timedelta(days=3650)
_CONNECTING_SECONDS = 0.5


class _SendOrder(Frozen):
    """Asks one peer for its part of a read. Each piece is a shard's index and a view of it."""

    tensors: Wholes
    pieces: tuple[tuple[Whole, Wholes, Wholes, Whole], ...]
    is_packed: bool


_ORDERS = TypeAdapter(list[_SendOrder])


class Rendezvous(dist.Store):
    """A torch store built on two functions, through which a group's ranks find each other."""

    def __init__(self, put: Callable[[str, bytes], object], get: Callable[[str], bytes]) -> None:
        super().__init__()
        self._put, self._get = put, get

    def set(self, key: str, value: Any) -> None:
        self._put(key, value)

    def get(self, key: str) -> bytes:
        return self._get(key)

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self._get(key)

    def clone(self) -> "Rendezvous":
        return self


class GlooConnection:
    """One rank's connection to a subscriber's process group. It listens only on `host`."""

    def __init__(self, store: Rendezvous, rank: int, size: int, host: str, timeout: float) -> None:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo_options(host, timedelta(seconds=timeout))
        self.group, self._store = gloo(store, rank, size, options), store

    def abort(self) -> None:
        """Interrupt all waits on the group. gloo has no call for that, so this forces a timeout."""
        for peer in set(range(self.group.size())) - {self.group.rank()}:
            with suppress(RuntimeError):
                unused = [torch.empty(1, device="cpu")]
                self.group.recv(unused, peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


class GlooReader(Reader):
    """The subscriber's side of reads over gloo. Set `slot` before each run."""

    packs_below = LARGE_PIECE_BYTES

    def __init__(self, connection: GlooConnection, reads: Sequence[Read]) -> None:
        self._connection, self.slot = connection, 0
        orders = defaultdict(list)
        for read in reads:
            tensors, pieces = tuple(read.tensors.tolist()), read.pieces
            columns = pieces.shard, pieces.size, pieces.strides, pieces.offset
            listed = tuple(zip(*(column.tolist() for column in columns), strict=True))
            for peer, first, stop in _by_peer(read):
                of_peer = listed[first:stop]
                orders[peer].append(
                    _SendOrder(tensors=tensors, pieces=of_peer, is_packed=read.is_packed)
                )
        self._unsent = {peer: _ORDERS.dump_json(of_peer) for peer, of_peer in orders.items()}
        # gloo writes into a receive's memory for as long as its handle lives.
        self._works: dict[int, list[Any]] = {}

    def begin(self, views: Views, staging: Sequence[Tensor]) -> None:
        """Tell each peer which slot to send from, and in the first run also which pieces."""
        works: list[Any] = []
        for peer, text in self._unsent.items():
            request = [torch.tensor([self.slot, len(text)], device="cpu")]
            request += [TORCH.from_bytes(text, "cpu")] if text else []
            works += (self._connection.group.send([part], peer, _REQUEST_TAG) for part in request)
        for work in works:
            work.wait()
        self._unsent = dict.fromkeys(self._unsent, b"")

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        read, count = buffer.read, len(buffer.read.tensors)
        works = self._works[number] = []
        for peer, first, stop in _by_peer(read):
            if read.is_packed:
                size = int(buffer.sizes[first:stop].sum()) * count
                flats = [buffer.staging.narrow(0, int(buffer.starts[first]), size)]
            else:
                flats = [buffer.flat(p, t) for p in range(first, stop) for t in range(count)]
            works += (self._connection.group.recv([flat], peer, _DATA_TAG) for flat in flats)

        def wait() -> None:
            for work in works:
                work.wait()
            del self._works[number]
            buffer.unpack()

        return wait

    def close(self) -> None:
        self._connection.abort()
        self._works.clear()


def _by_peer(read: Read) -> Iterator[tuple[int, int, int]]:
    """Yield each peer with the start and the stop of its pieces."""
    first = 0
    for peer, pieces in groupby(read.pieces.peer.tolist()):
        yield peer, first, (first := first + len(list(pieces)))


class GlooServer:
    """Serves one subscriber from one rank of a publisher, with a thread for each of its ranks."""

    def __init__(self, connect: Callable[[], GlooConnection], ranks: range, slots: Slots) -> None:
        self._slots, self._lock = slots, threading.Lock()
        self._connection: GlooConnection | None = None
        self._is_stopped = False
        self.thread = _started(self._serve_all, connect, ranks)

    def stop(self) -> None:
        """Tell the threads to end. A thread that is still connecting ends when gloo times out."""
        with self._lock:
            self._is_stopped = True
            if self._connection:
                self._connection.abort()

    def join(self) -> None:
        """Wait until no thread reads a snapshot any more. Call `stop` first."""
        self.thread.join(None if self._connection else _CONNECTING_SECONDS)

    def _serve_all(self, connect: Callable[[], GlooConnection], ranks: range) -> None:
        connection = connect()
        with self._lock:
            if self._is_stopped:
                return
            self._connection = connection
        for thread in [_started(self._serve, connection.group, rank) for rank in ranks]:
            thread.join()
        with self._lock:
            self._connection = None

    def _serve(self, group: Any, peer: int) -> None:
        request, orders = torch.zeros(2, dtype=torch.int64, device="cpu"), []
        buffers = [TORCH.empty((0,), "uint8", "cpu") for _ in range(2)]
        try:
            while True:
                group.recv([request], peer, _REQUEST_TAG).wait(_FOR_EVER)
                slot, length = request.tolist()
                if length:
                    text = TORCH.empty((min(length, MAX_FILE_BYTES),), "uint8", "cpu")
                    group.recv([text], peer, _REQUEST_TAG).wait()
                    orders = _ORDERS.validate_json(TORCH.to_bytes(text))
                _send(group, peer, orders, self._slots[slot], buffers)
        finally:
            self.stop()  # so that the subscriber hears at once


def _send(
    group: Any, peer: int, orders: list[_SendOrder], shards: Views, buffers: list[Tensor]
) -> None:
    """Send the requested pieces, and pack each order while the previous one is in flight.

    The waits have no timeout, as the subscriber may first read from other ranks for a long time.
    """
    earlier: list[Any] = []
    for number, order in enumerate(orders):
        flats = _messages(order, shards, buffers[number % 2])
        works = [group.send([flat], peer, _DATA_TAG) for flat in flats]
        for work in earlier:
            work.wait(_FOR_EVER)
        earlier = works
    for work in earlier:
        work.wait(_FOR_EVER)


def _messages(order: _SendOrder, shards: Views, buffer: Tensor) -> Iterator[Tensor]:
    """Yield an order's messages. Pieces are copied to `buffer` unless they can be sent in place."""
    views = [
        _view_of(shards[tensor][piece[0]], StridedView(*piece[1:]))
        for piece in order.pieces
        for tensor in order.tensors
    ]
    copied = [order.is_packed or not (view.is_cpu and view.is_contiguous()) for view in views]
    size, start = sum(view.nbytes for view, copies in zip(views, copied, strict=True) if copies), 0
    if size > len(buffer):
        buffer.set_(TORCH.empty((size,), "uint8", "cpu"))
    for view, copies in zip(views, copied, strict=True):
        if copies:
            flat, start = buffer.narrow(0, start, view.nbytes), start + view.nbytes
            flat.view(view.dtype).view(view.shape).copy_(view)
        if not order.is_packed:
            yield flat if copies else as_bytes(view)
    if order.is_packed:
        yield buffer[:size]


def _view_of(shard: Tensor, view: StridedView) -> Tensor:
    """Return a piece of a shard, from where it would lie if the shard were contiguous."""
    if view.offset + position_of([n - 1 for n in view.shape], view.strides) >= shard.numel():
        raise IndexError("a piece lies outside its shard")
    if not shard.is_contiguous():
        view = view.within(StridedView(shard.shape, shard.stride()))
    return shard.as_strided(view.shape, view.strides, shard.storage_offset() + view.offset)


def _started(work: Callable[..., None], *arguments: Any) -> threading.Thread:
    def run() -> None:
        try:
            work(*arguments)
        except Exception as error:  # whatever a subscriber does, the trainer goes on
            logger.debug("Stopped serving a subscriber: %s", error)

    thread = threading.Thread(target=run, name="shardplan-serving", daemon=True)
    thread.start()
    return thread
