"""The cost model: latency, messages, the busiest port and local copies."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import get_args

import numpy as np

from ..ir.chunks import Chunking
from ..ir.geometry.columns import Floats, Ints
from ..ir.nodes import node_of
from ..ir.steps import Bottleneck, Cost
from ..ir.topology import Topology, node_map
from .loads import Load
from .traffic import ELEMENTS, FAR, NEAR, PIECES, SENT

PARTS: tuple[Bottleneck, ...] = get_args(Bottleneck)


def node_bandwidth(topology: Topology) -> float | None:
    """Bytes per second through all NICs of a node, if its ranks share them."""
    return topology.nics_per_node and topology.nics_per_node * topology.inter.bandwidth


def wire_parts(flow: Ints, topology: Topology) -> Floats:
    """The seconds of one phase's latency, messages, and busiest port inside or between nodes."""
    intra, inter = topology.intra, topology.inter
    near, far = (int(most) for most in flow[:, ELEMENTS].max(axis=(1, 2)))
    inside, between = near / intra.bandwidth, far / inter.bandwidth
    if far and (shared := node_bandwidth(topology)):
        node = node_of(node_map(topology), flow.shape[-1])
        busiest = max(np.bincount(node, way).max() for way in flow[FAR, ELEMENTS])
        between = max(between, busiest / shared)
    messages = flow[NEAR, PIECES] * intra.overhead + flow[FAR, PIECES] * inter.overhead
    # A local step pays one overhead to start.
    latency = max(intra.latency * bool(near), inter.latency * bool(far))
    ports = (inside, 0) if inside >= between else (0, between)
    return np.array([latency if near or far else intra.overhead, messages.max(), *ports])


def cost_from(parts: Floats, flow: Ints, scratch_bytes: int) -> Cost:
    """`parts` are the seconds that each possible bottleneck adds."""
    moved = flow[:, ELEMENTS]
    near, far = (sum(moved[side, SENT].tolist()) for side in (NEAR, FAR))
    return Cost(
        seconds=float(parts.sum()),
        total_bytes=near + far,
        inter_node_bytes=far,
        busiest_rank_bytes=int(moved.sum(axis=0).max()),
        scratch_bytes=scratch_bytes,
        bottleneck=PARTS[parts.argmax()] if parts.any() else None,
    )


def summed(arrays: Sequence[Ints], ranks: int) -> Ints:
    """Arrays whose last axis is the rank, however many ranks each has."""
    if len(arrays) == 1 and arrays[0].shape[-1] == ranks:
        return arrays[0]
    result = np.zeros((*arrays[0].shape[:-1], ranks), np.int64)
    for array in arrays:
        result[..., : array.shape[-1]] += array
    return result


class Pricer:
    """The cost of transfers that run one after another, or as a pipeline if they are sliced.

    The first reads a caller's input if `first`, and the last writes a caller's output if `last`.
    """

    def __init__(
        self, loads: Sequence[Load], topology: Topology, *, first: bool = True, last: bool = True
    ) -> None:
        self.loads, self.topology, self.first, self.last = loads, topology, first, last
        self.ranks = max(load.routing.ranks for load in loads)
        self._wires: dict[range, Floats] = {}

    def cost(self, slices: Sequence[Chunking] = ()) -> Cost:
        flow = summed([load.flow for load in self.loads], self.ranks)
        return cost_from(self.parts(slices), flow, self.scratch_bytes(slices))

    def scratch_bytes(self, slices: Sequence[Chunking]) -> int:
        last = len(self.loads) - 1
        each = [
            load.scratch_bytes(slices, first=self.first and n == 0, last=self.last and n == last)
            for n, load in enumerate(self.loads)
        ]
        if slices:
            return int(summed(each, self.ranks).max())
        return max(int(one.max()) for one in each)

    def parts(self, slices: Sequence[Chunking] = ()) -> Floats:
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
        parts = np.zeros(len(PARTS))
        for active, times in phases.items():
            copies = int(summed([copied[n] for n in active], self.ranks).max())
            parts[:-1] += times * self._wire(active) / (1, 1, rounds, rounds)
            parts[-1] += times * copies / self.topology.copy_bandwidth / rounds
        return parts

    def _wire(self, active: range) -> Floats:
        if active not in self._wires:
            flow = summed([self.loads[n].flow for n in active], self.ranks)
            self._wires[active] = wire_parts(flow, self.topology)
        return self._wires[active]
