"""A publisher as a source: the catalog that it offers, and one rank's connection to it."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from ...executor.lowering.reads import Read
from ...executor.readers.gloo import GlooReader
from ...executor.readers.nixl import NixlReader, Remote
from ...ir.errors import ShardplanError
from ..catalog import Catalog, PassiveSource, TensorInfo
from .connection import Address, Client, is_loopback
from .messages import Answer, Endpoints, Fetch, Join, Joined, Offer, Pin, Pinned, Renew
from .services import POLL_SECONDS, link_for
from .snapshots import SnapshotFormat

# On gloo, reads of half this size are a tenth slower, and larger ones gain nothing.
_READ_BYTES = 2**24


class PublisherSource(PassiveSource):
    """The tensors that a publisher offers. It outlasts connections, and restarts of the job."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.packs_below = (NixlReader if offer.transport == "nixl" else GlooReader).packs_below
        listed = [
            (position, name, TensorInfo(group.layout, group.dtype, group.unsplit, group.is_value))
            for group in offer.tensors
            for position, name in zip(group.positions, group.names, strict=True)
        ]
        self._numbers = {name: number for number, (_, name, _) in enumerate(listed)}
        # A loader may count on the order in which the trainer lists its tensors.
        listed.sort(key=lambda one: one[0])
        narrowed = {n: g.narrowed_from for g in offer.tensors for n in g.names if g.narrowed_from}
        tensors = {name: info for _, name, info in listed}
        self.catalog = Catalog(tensors, offer.ties, narrowed, is_as_saved=offer.is_as_saved)

    @property
    def numbers(self) -> dict[str, int]:
        return self._numbers

    def read_bytes(self, memory_limit: int | None) -> int:
        """Leave room for two reads, as one is unpacked while the next arrives."""
        return _READ_BYTES if memory_limit is None else min(memory_limit // 2, _READ_BYTES)


class Session:
    """One subscribing rank's connection to a publisher's control port, and then to its ranks.

    If no publisher listens yet, it tries again `until` that event is set.
    """

    joined: Joined

    def __init__(
        self, address: Address, token: bytes, timeout: float, until: threading.Event | None
    ) -> None:
        self.client, self._timeout = Client(address, token, timeout, until), timeout
        self._reader: GlooReader | NixlReader | None = None
        self._endpoints = self._pulls = 0

    def join(self, offer: Offer, request: Join, reads: Sequence[Read]) -> None:
        """Become a rank of a subscriber, and connect to the ranks of the publisher."""
        client, self._offer = self.client, offer
        self.joined = client.ask(Joined, request)
        try:
            if offer.transport == "nixl":
                self._reader = NixlReader(self._timeout, on_loopback=is_loopback(client.own_host))
            else:
                rank, size = offer.ranks + request.rank, offer.ranks + request.ranks
                self._link = link_for(client, request.subscriber, rank, size, client.own_host)
                self._reader = GlooReader(self._link, reads)
        except RuntimeError as error:
            raise ShardplanError(f"The publisher's ranks cannot be reached ({error}).") from None

    def replace_reads(self, reads: Sequence[Read]) -> None:
        """Make other reads from now on, on the same connections."""
        if isinstance(self._reader, GlooReader):
            self._reader = GlooReader(self._link, reads)
        self._endpoints = 0  # so that NIXL prepares its requests again

    def is_alive(self) -> bool:
        try:
            return bool(self._reader and self.client.ask(Answer, Renew()))
        except ShardplanError:
            return False

    def pin(self, after: int) -> Pinned:
        """Wait for a version above `after`, which the publisher then keeps until it is read."""
        self._pulls += 1
        # Asking again and again shows up a publisher that has frozen.
        request = Pin(pull=self._pulls, after=after, seconds=min(self._timeout / 4, POLL_SECONDS))
        while not (pinned := self.client.ask(Pinned, request)).version:
            pass
        return pinned

    def read(self, pinned: Pinned, run: Callable[..., None]) -> None:
        """Call `run` with a reader of a pinned version, and a function that reports progress."""
        client, reader, renewed = self.client, self._reader, time.monotonic()
        assert reader is not None

        def renew() -> None:
            nonlocal renewed
            if time.monotonic() - renewed > self.joined.timeout / 8:
                client.ask(Answer, Renew())
                renewed = time.monotonic()

        reader.slot = pinned.slot
        try:
            if isinstance(reader, NixlReader) and pinned.endpoints != self._endpoints:
                self._locate(reader)
                self._endpoints = pinned.endpoints
            run(reader, on_progress=renew)
        except RuntimeError as error:
            self.close()
            raise ShardplanError(
                f"The publisher was lost in the middle of a pull ({error})."
            ) from None
        client.ask(Answer, Renew(is_done=True))  # which raises if the version may have changed

    def _locate(self, reader: NixlReader) -> None:
        endpoints = self.client.ask(Endpoints, Fetch(what="endpoints")).ranks
        remotes = [Remote(one.metadata, one.device) for one in endpoints]
        addresses = partial(SnapshotFormat(self._offer).addresses, endpoints)
        reader.locate(remotes, addresses, is_one_block=not self._offer.is_zero_copy)

    def close(self) -> None:
        if self._reader:
            self._reader.close()
        self._reader = None
        self.client.close()
