"""Reads a version from the ranks of a publisher, through their data ports or with NIXL."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ...executor.lowering.reads import Pieces, Read, run_lengths
from ...executor.readers.nixl import Agent, Regions, shareable_memory
from ...executor.readers.reader import Reader, ReceiveBuffer, Views, memory_at
from ...executor.transports.transport import Wait
from ...ir.errors import ShardplanError
from ...ir.geometry.columns import Flags, Ints, ints
from . import deltas
from .connection import Client, Expected
from .messages import Answer, DataRequest, Endpoint, Offer, Order
from .serving import DELTA_HEADER_BYTES, WHOLE
from .snapshots import SnapshotFormat


class PublisherReader(Reader):
    """Has a connection to each rank that it reads. Set `slot` before each run."""

    slot = 0

    def __init__(self, connect: Callable[[int], Client], reads: Sequence[Read]) -> None:
        self._connect, self._clients = connect, dict[int, Client]()
        self._unsent: dict[int, list[Order]] = {}
        self._order_of: dict[tuple[int, int], int] = {}
        """For each read and peer, the position of its order among that peer's."""
        for number, read in enumerate(reads):
            for peer in set(read.pieces.peer.tolist()):
                self._unsent.setdefault(peer, [])
            tensors, pieces = tuple(read.tensors.tolist()), self._ordered(read)
            columns = pieces.shard, pieces.size, pieces.strides, pieces.offset
            rows = tuple(zip(*(column.tolist() for column in columns), strict=True))
            for peer, own in _by_peer(pieces):
                self._order_of[number, peer] = len(self._unsent[peer])
                self._unsent[peer].append(Order(tensors=tensors, pieces=rows[own]))
        self._peers = list(self._unsent)

    def _ordered(self, read: Read) -> Pieces:
        """Return the pieces of a read that the publisher's ranks are to pack."""
        return read.pieces

    def _ask_all(
        self, kind: type[Expected], ask: Literal["send", "locate"], base: int | None = None
    ) -> dict[int, Expected]:
        for peer in self._peers:
            orders = None
            if peer not in self._clients:
                self._clients[peer], orders = self._connect(peer), tuple(self._unsent.pop(peer))
            client = self._clients[peer]
            request = DataRequest(ask=ask, slot=self.slot, orders=orders, base=base)
            client.send(request, client.timeout)
        return {peer: client.answer(kind) for peer, client in self._clients.items()}

    def interrupt(self) -> None:
        """Make another thread's wait for data fail."""
        for client in list(self._clients.values()):
            client.abort()

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


def _by_peer(pieces: Pieces) -> Iterator[tuple[int, slice]]:
    """Yield each peer with the rows of its pieces."""
    first = 0
    for peer, rows in groupby(pieces.peer.tolist()):
        yield peer, slice(first, first := first + len(list(rows)))


class TcpReader(PublisherReader):
    """Each rank of the publisher sends all its pieces as one stream, in the order of the reads."""

    base: int | None = None
    """The serial number of the version that staging has, if only the changes are to be read."""

    def begin(self, views: Views, staging: Sequence[Tensor]) -> None:
        self._ask_all(Answer, "send", self.base)

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        return lambda: self._receive(buffer)

    def _receive(self, buffer: ReceiveBuffer) -> None:
        addresses, count = buffer.addresses(), len(buffer.read.tensors)
        for peer, rows in _by_peer(buffer.read.pieces):
            client, sizes = self._clients[peer], buffer.sizes[rows].repeat(count)
            if self.base is not None and self._receive_delta(client, buffer, rows):
                continue
            starts = addresses[rows].ravel()
            firsts = np.flatnonzero(np.r_[True, np.diff(starts) != sizes[:-1]])
            runs = zip(
                starts[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist(), strict=True
            )
            for address, size in runs:
                client.receive_into(memory_at(address, size), client.timeout)

    def _receive_delta(self, client: Client, buffer: ReceiveBuffer, rows: slice) -> bool:
        """Apply the changes in some pieces, or return False if the pieces follow whole."""
        client.receive_into(memoryview(header := bytearray(DELTA_HEADER_BYTES)), client.timeout)
        if (length := int.from_bytes(header)) == WHOLE:
            return False
        start = int(buffer.starts[rows.start])
        size = int(buffer.sizes[rows].sum()) * len(buffer.read.tensors)
        if length > 2 * size + 2**10:
            raise ShardplanError("The publisher sent a delta that is larger than its tensors.")
        client.receive_into(memoryview(delta := bytearray(length)), client.timeout)
        deltas.apply(
            delta, deltas.bits_of(buffer.staging[start : start + size], buffer.read.dtype.size)
        )
        return True


class NixlReader(PublisherReader):
    """Reads each piece as one region: a large contiguous one in place, and others once packed."""

    def __init__(
        self, connect: Callable[[int], Client], reads: Sequence[Read], offer: Offer, timeout: float
    ) -> None:
        super().__init__(connect, reads)
        self._agent, self._format, self._timeout = Agent(), SnapshotFormat(offer), timeout

    def _ordered(self, read: Read) -> Pieces:
        return read.pieces.take(_is_packed(read))

    def staging(self, size: int, device: torch.device) -> Tensor:
        return shareable_memory(size, device)

    def begin(self, views: Views, staging: Sequence[Tensor]) -> None:
        self._endpoints, self._staging = self._ask_all(Endpoint, "locate"), staging
        for peer, endpoint in self._endpoints.items():
            self._agent.meet(peer, endpoint.metadata)
        on_the_host = (view for boxes in views.values() for view in boxes if view.is_cpu)
        self._agent.register([*staging, *(on_the_host if staging[0].is_cpu else ())])

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        requests = []
        for peer, local, remote, sizes in self.regions(number, buffer):
            ends = (
                Regions(local, buffer.staging.get_device()),
                Regions(remote, self._endpoints[peer].device),
            )
            requests.append(self._agent.start_read(peer, *ends, sizes))

        def wait() -> None:
            for request in requests:
                self._agent.wait(request, self._timeout)

        return wait

    def regions(self, number: int, buffer: ReceiveBuffer) -> Iterator[tuple[int, Ints, Ints, Ints]]:
        """Yield each peer of a read with its regions' local and remote addresses, and sizes."""
        read, count = buffer.read, len(buffer.read.tensors)
        local, is_packed = buffer.addresses(), _is_packed(read)
        remote = None if read.is_packed else self._format.addresses(self._endpoints, read)
        for peer, rows in _by_peer(read.pieces):
            sizes, starts = buffer.sizes[rows].repeat(count), local[rows].ravel()
            packed = is_packed[rows].repeat(count)
            order = self._order_of.get((number, peer))
            first = 0 if order is None else self._endpoints[peer].packed[order]
            if remote is None:  # all of them are packed, and land in staging
                yield peer, starts[:1], ints([first]), sizes.sum(keepdims=True)
                continue
            in_packing = first + (sizes * packed).cumsum() - sizes
            yield peer, starts, np.where(packed, in_packing, remote[rows].ravel()), sizes

    def end(self) -> None:
        self._agent.register(self._staging)

    def close(self) -> None:
        self._agent.close()
        super().close()


def _is_packed(read: Read) -> Flags:
    pieces = read.pieces
    is_strided: Flags = run_lengths(pieces.size, pieces.strides) < pieces.elements
    return is_strided | read.is_packed
