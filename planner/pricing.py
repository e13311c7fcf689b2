"""The cost model: latency, messages, the busiest port and local copies."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import get_args

import numpy as np

from ..ir.nodes import node_of
from ..ir.slices import Slice
from ..ir.steps import Bottleneck, Cost
from ..ir.tables import Floats, Ints
from ..ir.topology import Topology, node_map
from .loads import Load
from .traffic import ELEMENTS, FAR, NEAR, PIECES, SENT

_PARTS: tuple[Bottleneck, ...] = get_args(Bottleneck)


def node_bandwidth(topology: Topology) -> float | None:
    """Bytes per second through all NICs of a node, if its ranks share them."""
    return topology.nics_per_node and topology.nics_per_node * topology.inter.bandwidth


class Pricer:
    """The cost of transfers that run one after another, or as a pipeline if they are sliced.

    The first reads a caller's input if `first`, and the last writes a caller's output if `last`.
    """

    def __init__(
        self, loads: Sequence[Load], topology: Topology, *, first: bool = True, last: bool = True
    ) -> None:
        self.loads, self.topology, self.first, self.last = loads, topology, first, last
        self.ranks = max(load.routing.ranks for load in loads)
        self.size = loads[0].dtype.size
        self._wires: dict[range, Floats] = {}

    def cost(self, slices: Sequence[Slice] = ()) -> Cost:
        parts = self.parts(slices)
        traffic = self._summed([load.traffic for load in self.loads])[:, ELEMENTS]
        return Cost(
            seconds=float(parts.sum()),
            total_bytes=sum(load.total_bytes for load in self.loads),
            inter_node_bytes=int(traffic[FAR, SENT].sum()) * self.size,
            busiest_rank_bytes=int(traffic.sum(axis=0).max()) * self.size,
            scratch_bytes=self.scratch_bytes(slices),
            bottleneck=_PARTS[parts.argmax()] if parts.any() else None,
        )

    def scratch_bytes(self, slices: Sequence[Slice]) -> int:
        last = len(self.loads) - 1
        each = [
            load.scratch_bytes(slices, first=self.first and n == 0, last=self.last and n == last)
            for n, load in enumerate(self.loads)
        ]
        return int(self._summed(each).max()) if slices else max(int(one.max()) for one in each)

    def parts(self, slices: Sequence[Slice] = ()) -> Floats:
        """The seconds that each possible bottleneck adds."""
        rounds, stages = math.prod(cut.parts for cut in slices), len(self.loads)
        copied = [
            load.copied(
                slices if self.first and n == 0 else (),
                slices if self.last and n == stages - 1 else (),
            )
            for n, load in enumerate(self.loads)
        ]
        # Beyond as many rounds as stages, each further round adds one phase with all at work.
        ramp = min(rounds, stages)
        ticks = range(ramp + stages - 1)
        phases = Counter(range(max(0, tick - ramp + 1), min(tick + 1, stages)) for tick in ticks)
        if rounds > ramp:
            phases[range(stages)] += rounds - ramp
        parts = np.zeros(len(_PARTS))
        for active, times in phases.items():
            copies = int(self._summed([copied[n] for n in active]).max()) * self.size
            parts[:-1] += times * self._wire(active) / (1, 1, rounds, rounds)
            parts[-1] += times * copies / self.topology.copy_bandwidth / rounds
        return parts

    def _wire(self, active: range) -> Floats:
        """Latency, messages and the busiest port, inside or between nodes, for whole transfers."""
        if active not in self._wires:
            intra, inter = self.topology.intra, self.topology.inter
            traffic = self._summed([self.loads[n].traffic for n in active])
            near, far = (int(most) * self.size for most in traffic[:, ELEMENTS].max(axis=(1, 2)))
            inside, between = near / intra.bandwidth, far / inter.bandwidth
            if far and (shared := node_bandwidth(self.topology)):
                node = node_of(node_map(self.topology), self.ranks)
                busiest = max(np.bincount(node, way).max() for way in traffic[FAR, ELEMENTS])
                between = max(between, busiest * self.size / shared)
            messages = (
                traffic[NEAR, PIECES] * intra.overhead + traffic[FAR, PIECES] * inter.overhead
            )
            self._wires[active] = np.array(
                [
                    max(intra.latency * bool(near), inter.latency * bool(far))
                    if near or far
                    else intra.overhead,  # to start a local step
                    messages.max(),
                    *((inside, 0) if inside >= between else (0, between)),
                ]
            )
        return self._wires[active]

    def _summed(self, arrays: Sequence[Ints]) -> Ints:
        if len(arrays) == 1 and arrays[0].shape[-1] == self.ranks:
            return arrays[0]
        summed = np.zeros((*arrays[0].shape[:-1], self.ranks), np.int64)
        for array in arrays:
            summed[..., : array.shape[-1]] += array
        return summed
