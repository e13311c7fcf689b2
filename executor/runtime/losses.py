"""Follows what a run has lost with its peers, so that the rest of it can go on."""

from collections.abc import Iterable, Sequence

from ...ir.errors import PeerError, brief
from ...ir.schedule import Reshard
from ..lowering.builder import Lowering
from ..lowering.transfers import TransferList
from ..transports.transport import MessagesFailed


class Losses:
    """The peers that one rank has lost in a run, and the tensors that lack their data."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering, self._schedule = lowering, lowering.schedule
        self._ranks: set[int] = set()
        self._damaged: set[str] = set()
        self._first: tuple[int, Exception] | None = None

    def note(self, phase: int, error: Exception) -> bool:
        """Record a failure in the phase of that index, and tell whether the run can go on.

        It can if just some peers are gone, and nothing that they owed would be passed on.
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
        """Word the error of a run that has stopped in a phase, or else has run to its end."""
        assert self._first is not None
        (first, cause), phases = self._first, self._schedule.phases
        steps = {r.number: r.step.kind for r in phases[first].reshards if r.step}
        titles = [f"step {number} ({kind})" for number, kind in steps.items()]
        if len(titles) > 3:
            titles[3:] = ["later"]
        undone = [] if stopped_in is None else [r for p in phases[stopped_in:] for r in p.reshards]
        open_names = self._damaged | {r.move.tensor for r in undone}
        own = self._lowering.own_targets()
        complete = [name for name in own if name not in open_names]
        outcome = _destinations(complete, [name for name in own if name in open_names])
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
