"""The data port of one publishing rank, which sends pieces or tells where NIXL can read them."""

import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ...executor.arrays.torch import TORCH
from ...executor.readers.nixl import Agent, shareable_memory
from ...executor.readers.reader import Views, memory_at
from ...ir.errors import ShardplanError
from ...ir.geometry.strided_copies import StridedView, position_of
from ...ir.limits import MAX_FILE_BYTES
from ...shards.views import viewed
from . import deltas
from .connection import Address, Connection
from .messages import Answer, DataRequest, Endpoint, Offer, Order
from .ports import Port
from .snapshots import ALIGNMENT, Snapshots, pack, synchronize

DELTA_HEADER_BYTES, WHOLE = 8, 2**64 - 1
"""Each order of a delta starts with the length of its changes, or with WHOLE before its bytes."""
# Pieces are packed and sent in parts of about this size, which stay in the processor's cache.
_PACKED_BYTES = 2**20
# A contiguous piece of this size is worth a call of the system by itself.
_SENT_IN_PLACE = 2**16


class _Packing:
    """The pieces that NIXL could only read in short runs, back to back. Replicas share this."""

    def __init__(self, orders: Sequence[Order]) -> None:
        self.orders = orders
        self.by_slot: dict[int, Tensor] = {}
        self.starts = [0]

    def fill(self, slot: int, snapshots: Snapshots) -> None:
        pieces = [_views(order, snapshots.slots[slot]) for order in self.orders]
        if slot not in self.by_slot:
            sizes = (sum(view.nbytes for view in views) for views in pieces)
            self.starts = [0, *accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]
            self.by_slot[slot] = shareable_memory(self.starts[-1], snapshots.device)
        for start, views in zip(self.starts, pieces, strict=False):
            _pack(views, self.by_slot[slot][start:])


class DataServer:
    """Serves one rank's snapshots to each subscribing rank that connects with the token."""

    def __init__(
        self, host: str, token: bytes, timeout: float, offer: Offer, snapshots: Snapshots
    ) -> None:
        self._snapshots, self._timeout = snapshots, timeout
        self._agent = Agent() if offer.transport == "nixl" else None
        self._lock = threading.Lock()
        self._packings = weakref.WeakValueDictionary[tuple[Order, ...], _Packing]()
        self._port = Port(Address(host, 0), token, timeout, self._serve)
        self.port = self._port.address.port

    def expose(self, slot: int) -> None:
        """Let NIXL read a slot that has been filled, and pack what the present subscribers need."""
        if self._agent:
            with self._lock:
                self._pack(slot, list(self._packings.values()))

    def withdraw(self) -> None:
        """Have NIXL let go of the tensors that were lent, as their owner may now remap them."""
        if self._agent:
            with self._lock:
                self._register([])

    @torch.inference_mode()
    def _pack(self, slot: int, packings: Sequence[_Packing]) -> None:
        for packing in packings:
            packing.fill(slot, self._snapshots)
        if packings:
            synchronize([self._snapshots.device])
        self._register([one for n in self._snapshots.slots for one in self._snapshots.memories(n)])

    def _register(self, memories: list[Tensor]) -> None:
        assert self._agent
        if not all(memory.is_contiguous() for memory in memories):
            raise ShardplanError("NIXL can only serve contiguous shards; leave out copy=False.")
        packed = (one for packing in self._packings.values() for one in packing.by_slot.values())
        self._agent.register([*memories, *packed])

    def _serve(self, connection: Connection) -> None:
        orders: tuple[Order, ...] = ()
        packing = None
        while True:
            request = connection.parse(connection.receive_text(MAX_FILE_BYTES, None), DataRequest)
            if request.orders is not None:
                orders, packing = request.orders, None
            if request.ask == "locate":
                with self._lock:
                    packing = packing or self._packings.setdefault(orders, _Packing(orders))
                    endpoint = self._locate(request.slot, packing)
                connection.send(endpoint, self._timeout)
                continue
            connection.send(Answer(), self._timeout)
            try:
                # The subscriber may first read from other ranks for long, so there is no timeout.
                for data in self._stream(request, orders):
                    connection.send_bytes(data, None)
            except BaseException:
                connection.abort()  # or a refusal would be taken for data
                raise

    def _locate(self, slot: int, packing: _Packing) -> Endpoint:
        if not self._agent:
            raise ShardplanError("it does not offer NIXL.")
        if slot not in packing.by_slot:
            try:
                self._pack(slot, [packing])
            except BaseException:
                packing.by_slot.clear()
                del self._packings[tuple(packing.orders)]  # or the next publish would fail too
                raise
        packed = packing.by_slot[slot]
        return Endpoint(
            metadata=self._agent.metadata(),
            device=packed.get_device(),
            addresses=tuple(memory.data_ptr() for memory in self._snapshots.memories(slot)),
            packed=tuple(packed.data_ptr() + start for start in packing.starts[:-1]),
        )

    def _stream(
        self, request: DataRequest, orders: Sequence[Order]
    ) -> Iterator[bytes | memoryview]:
        """Yield the bytes of each order, or its changes. Each must be sent before the next."""
        base, history = request.base, self._snapshots.history
        stamps = history.stamps() if history and base is not None else None
        buffer = TORCH.empty((0,), "uint8", "cpu")
        for order in orders:
            shards = self._snapshots.slots[request.slot]
            if base is not None:
                delta = _delta(order, shards, stamps, base)
                yield (WHOLE if delta is None else len(delta)).to_bytes(DELTA_HEADER_BYTES)
                if delta is not None:
                    yield delta
                    continue
            for views in _messages(_views(order, shards)):
                size = sum(view.nbytes for view in views)
                if len(views) == 1 and views[0].is_cpu and views[0].is_contiguous():
                    yield memory_at(views[0].data_ptr(), size)
                    continue
                if size > len(buffer):
                    buffer = TORCH.empty((size,), "uint8", "cpu")
                _pack(views, buffer)
                yield memory_at(buffer.data_ptr(), size)

    def close(self) -> None:
        self._port.close()
        if self._agent:
            self._agent.close()


def _pieces(order: Order) -> Iterator[tuple[int, int, StridedView]]:
    """Yield each piece's tensor, shard and view, in the order in which they are sent."""
    for shard, *view in order.pieces:
        yield from ((tensor, shard, StridedView(*view)) for tensor in order.tensors)  # type: ignore[arg-type]


def _views(order: Order, shards: Views) -> list[Tensor]:
    return [_view_of(shards[tensor][shard], view) for tensor, shard, view in _pieces(order)]


def _view_of(shard: Tensor, view: StridedView) -> Tensor:
    """Return a piece of a shard, from where it would lie if the shard were contiguous."""
    if view.offset + position_of([n - 1 for n in view.shape], view.strides) >= shard.numel():
        raise ShardplanError("a piece lies outside its shard.")
    piece: Tensor = viewed(shard, view)
    return piece


def _delta(order: Order, shards: Views, stamps: deltas.Stamps | None, base: int) -> bytes | None:
    if stamps is None or base < stamps.first:
        return None
    pieces = [(shards[n][k], stamps.of[n][k], view) for n, k, view in _pieces(order)]
    return deltas.encoded(pieces, base - stamps.first)


def _messages(views: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Group views into what is sent at once: a large contiguous one, or some that are packed."""
    group, size = list[Tensor](), 0
    for view in views:
        is_alone = view.nbytes >= _SENT_IN_PLACE and view.is_cpu and view.is_contiguous()
        parts = math.ceil(view.nbytes / _PACKED_BYTES) if view.is_cpu and not is_alone else 1
        for part in view.chunk(parts) if parts > 1 else (view,):
            if group and (is_alone or size + part.nbytes > _PACKED_BYTES):
                yield group
                group, size = [], 0
            group.append(part)
            size += _PACKED_BYTES if is_alone else part.nbytes
    if group:
        yield group


@torch.no_grad()
def _pack(views: Sequence[Tensor], memory: Tensor) -> None:
    """Copy views of one dtype back to back to the start of some bytes."""
    pack(views, memory[: sum(view.nbytes for view in views)].view(views[0].dtype))
