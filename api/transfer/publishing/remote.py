"""A publisher as a source: the catalog that it offers, and one rank's connection to it."""

import threading
import time
from collections.abc import Callable, Sequence

from ...executor.lowering.reads import Read
from ...executor.readers import nixl
from ...ir.errors import ShardplanError
from ...ir.protocol import LARGE_PIECE_BYTES
from ..catalog import Catalog, PassiveSource, TensorInfo
from .connection import Address, Client, Unreachable, is_loopback
from .messages import (
    Answer,
    DataPorts,
    Fetch,
    Holds,
    Join,
    Joined,
    Offer,
    Outcome,
    Pin,
    Pinned,
    Renew,
    Transport,
)
from .readers import NixlReader, PublisherReader, TcpReader

# Between hosts, larger reads gain nothing. Between GPUs, Python would be slower than the link.
_READ_BYTES, _GPU_READ_BYTES = 2**24, 2**27
_POLL_SECONDS = 10
ANSWER_SECONDS = 2
"""How long past a caller's deadline a publisher may take to answer."""


class Gone(ShardplanError):
    """The publisher no longer has a version. It tells all ranks of a subscriber the same."""


class PublisherSource(PassiveSource):
    """The tensors that a publisher offers. It outlasts connections, and restarts of the job."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.packs_below = 2**12 if offer.transport == "nixl" else LARGE_PIECE_BYTES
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
        is_fast = self.offer.transport == "nixl" and self.offer.is_on_a_gpu
        most = _GPU_READ_BYTES if is_fast else _READ_BYTES
        return most if memory_limit is None else min(memory_limit // 2, most)


class Session:
    """One subscribing rank's connection to a publisher's control port, and then to its ranks.

    If no publisher listens yet, it tries again `until` that event is set. It waits for an answer
    for `timeout`, but not long past the `deadline`.
    """

    joined: Joined

    def __init__(
        self,
        address: Address,
        token: bytes,
        timeout: float,
        until: threading.Event | None,
        deadline: float,
    ) -> None:
        self._token, self._timeout = token, timeout
        self.client = Client(address, token, self._patience(deadline), until, deadline)
        self._readers: dict[Transport, PublisherReader] = {}
        self._ports: DataPorts | None = None
        self._pulls = 0

    def _patience(self, deadline: float) -> float:
        return min(self._timeout, max(deadline - time.monotonic(), 0) + ANSWER_SECONDS)

    def join(self, offer: Offer, request: Join, transport: Transport | None) -> None:
        """Become a rank of a subscriber. With no `transport`, it uses NIXL where it can."""
        self._offer, self._transport = offer, transport
        self._obstacle: str | None = "the publisher does not offer it; pass the transport auto"
        if offer.transport == "nixl":
            self._obstacle = nixl.obstacle(on_loopback=is_loopback(self.client.own_host))
        if transport == "nixl" and self._obstacle:
            raise ShardplanError(f"NIXL cannot be used, as {self._obstacle}.")
        self.joined = self.client.ask(Joined, request)

    def forget_reads(self) -> None:
        """Close the connections to the publisher's ranks, which know the reads made so far."""
        while self._readers:
            self._readers.popitem()[1].close()

    def is_alive(self, deadline: float) -> bool:
        self.client.timeout = self._patience(deadline)
        try:
            return self.client.ask(Answer, Renew()).yes
        except ShardplanError:
            return False

    def pin(self, version: int | None, after: int, deadline: float) -> Pinned | None:
        """Wait for a version, which the publisher then keeps until it is read.

        Without a `version`, it is the newest with a serial number above `after`.
        """
        self._pulls += 1
        outcome = Outcome(state="waiting")
        # Asking again and again shows up a publisher that has frozen.
        while outcome.state == "waiting":
            left = max(deadline - time.monotonic(), 0)
            seconds = min(self._timeout / 4, _POLL_SECONDS, left)
            self.client.timeout = self._patience(deadline - seconds)
            request = Pin(
                pull=self._pulls,
                version=version,
                after=after,
                seconds=seconds,
                is_last=seconds == left,
            )
            outcome = self.client.ask(Outcome, request)
        self.client.timeout = self._timeout
        if outcome.state == "gone" and outcome.pinned:
            raise Gone(
                f"Version {version} is gone or was skipped, and the last one is "
                f"{outcome.pinned.version}; call wait() before publish() or retract()."
            )
        return outcome.pinned

    def read(
        self,
        pinned: Pinned,
        reads: Sequence[Read],
        run: Callable[..., None],
        *,
        lands_on_a_gpu: bool = False,
        base: int | None = None,
    ) -> None:
        """Call `run` with a reader of a pinned version, and a function that reports progress.

        With a `base`, the reader applies only the changes since that serial number.
        """
        client, renewed = self.client, time.monotonic()

        def renew() -> None:
            nonlocal renewed
            if time.monotonic() - renewed > self.joined.timeout / 8:
                client.ask(Answer, Renew())
                renewed = time.monotonic()

        try:
            reader = self._reader(reads, lands_on_a_gpu, base)
            reader.slot = pinned.slot
            run(reader, on_progress=renew)
        except (RuntimeError, Unreachable) as error:
            raise ShardplanError(
                f"The publisher was lost in the middle of a pull ({str(error).rstrip('.')})."
            ) from None
        self.unpin()

    def unpin(self) -> None:
        """Let the pinned version go. This raises if the publisher has not kept it until now."""
        self.client.ask(Answer, Renew(is_done=True))

    def _reader(
        self, reads: Sequence[Read], lands_on_a_gpu: bool, base: int | None
    ) -> PublisherReader:
        # Within a host, UCX reads only between two GPUs or between two processes' host memory.
        is_readable = lands_on_a_gpu == self._offer.is_on_a_gpu or nixl.has_rdma()
        if self._transport != "tcp" and not self._obstacle and is_readable and base is None:
            if "nixl" not in self._readers:
                self._readers["nixl"] = NixlReader(self._connect, reads, self._offer, self._timeout)
            return self._readers["nixl"]
        reader = self._readers.get("tcp") or TcpReader(self._connect, reads)
        assert isinstance(reader, TcpReader)
        self._readers["tcp"], reader.base = reader, base
        return reader

    def _connect(self, rank: int) -> Client:
        self._ports = self._ports or self.client.ask(DataPorts, Fetch(what="ports"))
        host, port = self._ports.ranks[rank]
        return Client(Address(host or self.client.host, port), self._token, self._timeout)

    def tell(self, news: Holds) -> bool:
        """Send news, and return whether the publisher has soon confirmed it."""
        self.client.timeout = min(self._timeout, ANSWER_SECONDS)
        try:
            return self.client.ask(Answer, news).yes
        except ShardplanError:
            self.client.abort()  # as a late answer would be taken for the next
            return False

    def interrupt(self) -> None:
        """Make another thread's pull fail."""
        self.client.interrupt()
        for reader in list(self._readers.values()):
            reader.interrupt()

    def close(self) -> None:
        self.forget_reads()
        self.client.close()
