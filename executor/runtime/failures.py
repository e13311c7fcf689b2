"""Handles failures: peers that are lost during a run, and calls that raise on only some ranks."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ...ir.errors import PeerError, ShardplanError, brief
from ...ir.schedule import Reshard
from ..lowering.builder import Lowering
from ..lowering.transfers import TransferList
from ..transports.transport import MessagesFailed, Transport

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
    memory: object
    """The arrays that the backend may still be using, which this keeps alive."""


class FailedCalls:
    """Tracks the calls on a group that raised on this rank without its peers being told.

    Messages match by order, so a peer that is still in such a call would receive the next call's
    data in its place. A later call therefore goes ahead only once its ranks have confirmed that the
    earlier one failed for them too. A call that succeeds only increments a counter.
    """

    def __init__(self) -> None:
        self.numbers: dict[str, int] = defaultdict(int)
        """How many calls each set of ranks has begun, by its digest. They all count the same."""
        self.unsettled: list[_Failure] = []

    def record(
        self, key: str | None, peers: set[int], error: BaseException, memory: object = None
    ) -> None:
        """Record a failed call.

        `key` is None if it may have sent data, which rules out recovery.
        """
        if not (isinstance(error, PeerError) and error.ran_to_the_end):
            cause = f"{type(error).__name__}: {error}"
            self.unsettled.append(_Failure(key, peers, cause, memory))

    @contextmanager
    def recording(self, ranks: Sequence[int], transport: Transport) -> Iterator[None]:
        """Record an error in the block as a failed call among `ranks` that has sent nothing."""
        try:
            yield
        except Exception as error:
            if transport.rank in ranks and not transport.is_fake:
                digest = hashlib.sha256(repr(sorted(set(ranks))).encode()).hexdigest()[:16]
                key = f"{_EARLY}{digest}"
                self.numbers[key] += 1
                self.record(f"{key}/{self.numbers[key]}", set(ranks) - {transport.rank}, error)
            raise

    def settle(self, ranks: Sequence[int], transport: Transport) -> None:
        """Wait for `ranks` to confirm each call that failed here, and raise if they do not."""
        if not self.unsettled:
            return
        for failure in self.unsettled:
            peers = sorted(failure.peers.intersection(ranks))
            if not peers:
                continue
            if failure.key and failure.key.startswith(_EARLY):
                transport.meet(ranks)  # the failed call raised before it could do this
            if failure.key and transport.confirm(failure.key, peers, PATIENCE_SECONDS):
                failure.peers.difference_update(peers)
                continue
            # This rank now skips the present call too, so it is out of step with all its ranks.
            failure.key = None
            failure.peers |= set(ranks) - {transport.rank}
            raise ShardplanError(
                f"Rank {transport.rank} is out of step with ranks {brief(peers)}, since an earlier "
                f"call failed here and perhaps not there ({failure.cause}). Start a new process "
                "group; with check=True, a bad argument raises on every rank and does no harm."
            )
        self.unsettled = [failure for failure in self.unsettled if failure.peers]


class LostPeers:
    """Tracks the peers that a rank has lost during a run, and the tensors that lack their data."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._schedule = lowering, lowering.schedule
        self._ranks: set[int] = set()
        self._damaged: set[str] = set()
        self._first: tuple[int, Exception] | None = None

    def record(self, phase: int, error: Exception) -> bool:
        """Record a failure in the phase with this index, and return whether the run can go on.

        It can if only some peers are gone, and this rank would not have to forward data that they
        owed it.
        """
        self._first = self._first or (phase, error)
        if not isinstance(error, MessagesFailed):
            return False
        self._ranks.update(error.lost)
        starved = {
            reshard.move.tensor: reshard.depth
            for reshard in sorted(self._schedule.phases[phase].reshards, key=lambda r: -r.depth)
            if any(pair.peer in error.senders for pair in self._transfers(reshard).receives)
        }
        self._damaged.update(starved)
        passes_on = any(
            reshard.depth > starved[reshard.move.tensor] and self._transfers(reshard).sends
            for reshard in self._schedule.reshards
            if reshard.move.tensor in starved
        )
        return not (passes_on or error.timed_out)

    def error(self, stopped_in: int | None = None) -> PeerError:
        """Build the error to raise. `stopped_in` is the phase where the run stopped, if it did."""
        assert self._first is not None
        (first, cause), phases = self._first, self._schedule.phases
        steps = {r.number: r.step.kind for r in phases[first].reshards if r.step}
        titles = [f"step {number} ({kind})" for number, kind in steps.items()]
        if len(titles) > 3:
            titles[3:] = ["later"]
        undone = [] if stopped_in is None else [r for p in phases[stopped_in:] for r in p.reshards]
        open_names = self._damaged | {r.move.tensor for r in undone}
        received = self._lowering.received_tensors()
        complete = [name for name in received if name not in open_names]
        outcome = _destinations(complete, [name for name in received if name in open_names])
        unserved = self._receivers(undone) | self._ranks
        served = sorted(self._receivers(self._schedule.reshards) - unserved)
        if any(reshard.depth for reshard in self._schedule.reshards):
            outcome += " Ranks pass data on in this plan, so others may be incomplete too."
        elif served:
            outcome += f" Ranks {brief(served)} have all that it owed them."
        error = PeerError.during(
            self._lowering.rank, " or ".join(titles), cause, sorted(self._ranks), outcome
        )
        error.complete, error.ran_to_the_end = tuple(complete), stopped_in is None
        error.__cause__ = cause
        return error

    def _transfers(self, reshard: Reshard) -> TransferList:
        return self._lowering.transfers(reshard)

    def _receivers(self, reshards: Iterable[Reshard]) -> set[int]:
        return {pair.peer for reshard in reshards for pair in self._transfers(reshard).sends}


def _destinations(complete: Sequence[str], incomplete: Sequence[str]) -> str:
    if not incomplete:
        return " Its own destinations are complete." * bool(complete)
    if not complete:
        return " None of its own destinations is complete."
    return (
        f" Of its own destinations, {brief(complete)} are complete, and {brief(incomplete)} "
        "may be partly written."
    )
