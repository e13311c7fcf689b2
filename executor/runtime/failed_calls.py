"""Keeps a call that failed on some ranks from being matched with a later one."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...ir.errors import PeerError, ShardplanError, brief
from ..transports.transport import Transport

# How long a rank waits to hear that a call failed on its peers too.
PATIENCE_SECONDS = 30
_EARLY = "early/"


@dataclass
class _Failure:
    key: str | None
    """The key under which peers confirm the same failure. None if the group cannot recover."""
    peers: set[int]
    """The ranks that may still be in that call."""
    cause: str


class FailedCalls:
    """The calls on one group that raised on this rank with no word to its peers.

    Messages match by order, so a peer that is still in such a call would take the next call's data
    for its own. A later call therefore goes ahead only once its ranks have confirmed that the
    earlier one failed for them too. A good call pays for nothing but its number.
    """

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._open: list[_Failure] = []

    def number(self, ranks_digest: str) -> int:
        """Count a call among some ranks. All of those give it the same number."""
        self._counts[ranks_digest] = number = self._counts.get(ranks_digest, 0) + 1
        return number

    def record(self, key: str | None, peers: set[int], error: BaseException) -> None:
        """Record a failure. Only one before anything was sent has a name."""
        if not (isinstance(error, PeerError) and error.ran_to_the_end):
            self._open.append(_Failure(key, peers, f"{type(error).__name__}: {error}"))

    @contextmanager
    def watching(self, ranks: Sequence[int], transport: Transport) -> Iterator[None]:
        """Record a failure in the work that precedes a call among `ranks`, outside any run."""
        try:
            yield
        except Exception as error:
            if transport.rank in ranks and not transport.is_fake:
                digest = hashlib.sha256(repr(sorted(set(ranks))).encode()).hexdigest()[:16]
                key = f"{_EARLY}{digest}"
                self.record(f"{key}/{self.number(key)}", set(ranks) - {transport.rank}, error)
            raise

    def settle(self, ranks: Sequence[int], transport: Transport) -> None:
        """Return once none of `ranks` can still be in a failed call, or else raise."""
        if not self._open:
            return
        for failure in self._open:
            peers = sorted(failure.peers.intersection(ranks))
            if not peers:
                continue
            if failure.key and failure.key.startswith(_EARLY):
                transport.meet(ranks)  # that call did not get so far
            if failure.key and transport.confirm(failure.key, peers, PATIENCE_SECONDS):
                failure.peers.difference_update(peers)
                continue
            # The present call is left out too, so its ranks join those that are out of step.
            failure.key = None
            failure.peers |= set(ranks) - {transport.rank}
            raise ShardplanError(
                f"Rank {transport.rank} is out of step with ranks {brief(peers)}, since an earlier "
                f"call failed here and perhaps not there ({failure.cause}). Start a new process "
                "group; with check=True, a bad argument raises on every rank and does no harm."
            )
        self._open = [failure for failure in self._open if failure.peers]
