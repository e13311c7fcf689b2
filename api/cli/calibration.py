"""Measures a topology on live ranks."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import date

from ..executor import all_gather
from ..executor.lowering.program import Allocation, View
from ..ir.dtypes import DTYPES
from ..ir.topology import Link, Nccl, Topology, topology_from_data
from ..job_topology import own_host
from ..planner import Timing, fit_nccl
from ..views.units import counted
from .collective_times import time_collectives
from .world import World, slowest_seconds

_SMALL_BYTES = 64
_MANY_MESSAGES = 33
_FIRST_BYTES, _MOST_BYTES = 2**20, 2**26
_LONG_ENOUGH = 0.1

Ring = Sequence[int]


def calibrate(world: World) -> Topology:
    """Measure the links, and on NCCL also its collectives. Every rank calls this."""
    probe, ranks = _Probe(world), range(world.group.size)
    hosts = all_gather(str, own_host(), ranks, world.group)
    ranks_on: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks_on.setdefault(host, []).append(rank)
    number = {host: n for n, host in enumerate(ranks_on)}
    nodes = [number[host] for host in hosts]
    widest, narrowest = (pick(map(len, ranks_on.values())) for pick in (max, min))

    unmeasured = Topology()
    intra = probe.link(list(ranks_on.values())) if widest > 1 else unmeasured.intra
    inter, nics = unmeasured.inter, None
    if len(ranks_on) > 1:
        rails = list(zip(*ranks_on.values(), strict=False))
        each = probe.link(rails)
        together = narrowest * each.bandwidth
        nics = min(max(round(together / probe.bandwidth(rails[:1], each.latency)), 1), narrowest)
        inter = Link(_rounded(together / nics), each.latency, each.overhead)
    regular = nodes == [rank // widest for rank in ranks]
    skipped = "; inter" * (len(ranks_on) == 1) + "; intra" * (widest == 1)
    topology = Topology(
        note=f"Measured on {counted(len(ranks), 'rank')} over {probe.transport.name}, "
        f"{date.today()}{skipped and skipped + ' is a default, not measured'}",
        ranks_per_node=widest if regular and len(ranks_on) > 1 else None,
        nodes=None if regular else nodes,
        nics_per_node=nics,
        intra=intra,
        inter=inter,
        copy_bandwidth=probe.copy_bandwidth(),
    )
    if not probe.transport.is_like_nccl(str(world.device).partition(":")[0]):
        return topology
    timings = time_collectives(world, list(ranks_on.values()), _MOST_BYTES)
    # One rank fits for all, as hosts may round differently.
    fitted = json.dumps(asdict(_with_nccl(topology, timings))) if world.group.rank == 0 else ""
    return topology_from_data(json.loads(all_gather(str, fitted, ranks, world.group)[0]))


def _with_nccl(measured: Topology, timings: Sequence[Timing]) -> Topology:
    # The probe's overhead is that of a send and a receive.
    link = measured.inter if timings[0].nodes > 1 else measured.intra
    start = replace(measured, nccl=Nccl(post=link.overhead / 2))
    # A lone message uses only some channels, and its latency includes the launch.
    fit = fit_nccl(timings, start, ("intra.bandwidth", "inter.bandwidth", "inter.latency"))
    note = f"{measured.note}; from {counted(len(timings), 'collective')}, {fit.describe()}"
    return replace(fit.topology, note=note)


class _Probe:
    """All rings work at once, as in a step, so contention is part of every figure."""

    def __init__(self, world: World) -> None:
        self.world, self.rank = world, world.group.rank
        self.transport = transport = world.group.transport.on(world.device)
        transport.connect(0, range(transport.size))
        self.outgoing, self.incoming = (
            transport.library.empty((_MOST_BYTES,), "uint8", transport.device) for _ in range(2)
        )
        for memory in (self.outgoing, self.incoming):
            transport.library.fill(memory, 1)

    def link(self, rings: Sequence[Ring]) -> Link:
        one, many = (self._pass_on(rings, _SMALL_BYTES, n, 25) for n in (1, _MANY_MESSAGES))
        overhead = min(max(many - one, 0) / (_MANY_MESSAGES - 1), one)
        return Link(self.bandwidth(rings, one), _rounded(one - overhead), _rounded(overhead))

    def bandwidth(self, rings: Sequence[Ring], latency: float) -> float:
        size = _FIRST_BYTES
        while size < _MOST_BYTES and self._pass_on(rings, size, 1, 1) < _LONG_ENOUGH:
            size *= 2
        seconds = self._pass_on(rings, size, 1, 5)
        return _rounded(size / max(seconds - latency, seconds / 2))

    def copy_bandwidth(self) -> float:
        """For a strided copy, as packing is."""
        library, rows = self.transport.library, _MOST_BYTES // 8192
        as_floats = Allocation(0, _MOST_BYTES, DTYPES["float32"])
        source, target = (
            library.view(
                library.allocation(memory, as_floats), View(0, 0, (rows, 1024), (stride, 1))
            )
            for memory, stride in ((self.outgoing, 2048), (self.incoming, 1024))
        )
        seconds = slowest_seconds(self.world, lambda: library.copy(target, source), 9)
        return _rounded(source.nbytes / seconds)

    def _pass_on(self, rings: Sequence[Ring], size: int, messages: int, repeats: int) -> float:
        """The time for every rank to send to the next in its ring."""
        batch = []
        for ring in rings:
            if self.rank in ring and len(ring) > 1:
                place = ring.index(self.rank)
                for peer, memory, sends in (
                    (ring[place - 1], self.incoming, False),
                    (ring[(place + 1) % len(ring)], self.outgoing, True),
                ):
                    batch += [(peer, memory[n * size :][:size], sends) for n in range(messages)]
        return slowest_seconds(
            self.world, lambda: batch and self.transport.post(0, batch)(), repeats
        )


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")
