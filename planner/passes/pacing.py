"""Schedules tensors that keep different ranks busy, so that those ranks do not take turns.

A phase lasts as long as its busiest port, which is one direction of one rank's link. Filling phases
by scratch alone lets a few tensors use up the scratch of ranks that all the others need too.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ...ir.chunks import count_chunks
from ...ir.geometry.columns import Floats, Ints
from ...ir.limits import MAX_PHASES, at_most
from ..candidate import Bucket, Candidate, Pace
from ..cost.model import CostModel
from ..search.edges import price_route

# Ranks take turns if the phases last this much longer than the busiest port needs.
_TAKING_TURNS = 1.1
_PORTS_PER_RANK = 4


def even_phase_seconds(candidate: Candidate) -> float | None:
    """Return the busiest port's time in each phase, if a candidate's work were spread evenly.

    Returns None if it is spread evenly enough already.
    """
    model = candidate.model
    if not candidate.phase_bytes or len(candidate.estimate.intervals) < 2:
        return None
    ports, scratch, in_turn = np.zeros(_PORTS_PER_RANK * model.ranks), np.zeros(model.ranks), 0.0
    for start, stop, running in candidate.estimate.intervals:
        load = np.zeros_like(ports)
        for operation, tensors in running:
            share = (stop - start) * tensors / count_chunks(operation.chunks)
            load += model.port_seconds(operation.volume) * share
        ports += load
        in_turn += load.max()
        scratch += (stop - start) * model.scratch_of_a_phase(running)
    # Tensors that all have the same busiest port gain nothing from running side by side.
    alone = sum(_port_seconds(one, model).max() * len(one.names) for one in candidate.buckets)
    if min(in_turn, alone) <= _TAKING_TURNS * ports.max():
        return None
    return float(ports.max() / max(scratch.max() / candidate.phase_bytes, 1))


def _port_seconds(bucket: Bucket, model: CostModel) -> Floats:
    """Return how long one tensor occupies each port, over its whole route."""
    seconds: Floats = np.sum([model.port_seconds(edge.volume) for edge in bucket.edges], axis=0)
    return seconds


class _Demand(NamedTuple):
    """What one tensor takes in each of its phases from `start` up to `stop`.

    `resources` index every port and then every rank's scratch. `amounts` are seconds and bytes.
    """

    start: int
    stop: int
    resources: Ints
    amounts: Floats


class _Timetable:
    """How much of each port and of each rank's scratch the tensors take in each phase."""

    def __init__(self, ranks: int, seconds: float, scratch: int) -> None:
        self._room = np.repeat([seconds * (1 + 1e-9), scratch], [_PORTS_PER_RANK * ranks, ranks])
        self._used = np.zeros((1, len(self._room)))

    def place(self, demands: list[_Demand], first: int) -> int:
        """Enter a tensor in the earliest phase from `first` on that has room, and return that."""
        while delay := next(filter(None, (self._delay(demand, first) for demand in demands)), 0):
            first += delay
        for start, stop, resources, amounts in demands:
            self._used[first + start : first + stop, resources] += amounts
        return first

    def _delay(self, demand: _Demand, first: int) -> int:
        """Count the phases by which a demand must move to pass the last one that has no room.

        A demand above the room fits where it would be alone.
        """
        start, stop, resources, amounts = demand
        at_most(first + stop, MAX_PHASES, "The number of phases", "raise the memory limit")
        if first + stop > len(self._used):
            self._used = np.pad(self._used, ((0, first + stop), (0, 0)))
        others = np.maximum(self._room[resources] - amounts, 0)
        used = self._used[first + start : first + stop].take(resources, axis=1)
        full = np.flatnonzero((used > others).any(axis=1))
        return int(full[-1]) + 1 if len(full) else 0


def paced(candidate: Candidate, pace: Pace) -> Candidate:
    """Give each tensor a start phase in which its ports and the scratch have room."""
    model = candidate.model
    demands = {id(old): _demands(old, model) for old in candidate.buckets}
    timetable = _Timetable(model.ranks, pace.phase_seconds, candidate.phase_bytes)
    filled: dict[tuple[int, int], tuple[Bucket, list[str]]] = {}
    latest: dict[int, int] = {}
    for port, name, old in _in_step(candidate):
        latest[port] = start = timetable.place(demands[id(old)], latest.get(port, 0))
        filled.setdefault((start, id(old)), (old, []))[1].append(name)
    return candidate.with_buckets(
        old._replace(names=tuple(names), start=start) for (start, _), (old, names) in filled.items()
    )


def _demands(bucket: Bucket, model: CostModel) -> list[_Demand]:
    rounds, demands = count_chunks(bucket.chunks), []
    for start, stop, running in price_route(bucket.stages, bucket.chunks, model).intervals:
        seconds = np.sum([model.port_seconds(operation.volume) for operation, _ in running], axis=0)
        amounts = np.append(seconds / rounds, model.scratch_of_a_phase(running))
        resources = np.flatnonzero(amounts)
        demands.append(_Demand(start, stop, resources, amounts[resources]))
    return demands


def _in_step(candidate: Candidate) -> list[tuple[int, str, Bucket]]:
    """List the tensors, each with its busiest port, so that all ports advance together.

    Each port takes its largest tensors first, which leaves the small ones to even out the end.
    """
    queues: dict[int, list[tuple[float, str, Bucket]]] = defaultdict(list)
    for bucket in candidate.buckets:
        ports = _port_seconds(bucket, candidate.model)
        queues[int(ports.argmax())] += [(ports.max(), name, bucket) for name in bucket.names]
    timed = []
    for port, queue in queues.items():
        begins = 0.0
        for seconds, name, bucket in sorted(queue, key=lambda entry: -entry[0]):
            timed.append((begins, (port, name, bucket)))
            begins += seconds
    return [entry for _, entry in sorted(timed, key=lambda pair: pair[0])]
