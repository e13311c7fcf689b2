"""Measures a topology on live ranks: their links, local copies and NCCL's collectives."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from datetime import date
from typing import Any

from ..executor import all_gather
from ..executor.lowering.program import Allocation, Collective, View
from ..executor.transports.transport import Transport
from ..ir.dtypes import DTYPES
from ..ir.kinds import Kind
from ..ir.routing import Groups
from ..ir.topology import Link, Nccl, Topology, topology_from_data
from ..job_topology import own_host
from ..planner import TIMED_KINDS, Timing, fit_nccl
from ..views.units import counted
from .world import World, slowest_seconds

_FIRST_COLLECTIVE_BYTES = 2**14
_ELEMENT_BYTES = 4
_MOST_QUEUED = 20
_ENOUGH_QUEUED_SECONDS = 0.02

Nodes = Sequence[Sequence[int]]
"""The ranks of each node."""

_SMALL_BYTES = 64
_MANY_MESSAGES = 33
_FIRST_BYTES, _MOST_BYTES = 2**20, 2**26
_ENOUGH_PROBE_SECONDS = 0.1

Ring = Sequence[int]


def time_collectives(world: World, nodes: Nodes, most_bytes: int) -> list[Timing]:
    """Time each collective on several sizes and groups. All ranks call this and get one result."""
    buffers = _two_buffers(world, most_bytes // _ELEMENT_BYTES, "float32", 0)
    timings = []
    for (spanned, ranks_per_node, sharing), groups in _groups_to_time(nodes).items():
        transport = world.with_groups([groups]).transport.on(world.device)
        members = next((group for group in groups if transport.rank in group), None)
        for kind in TIMED_KINDS:
            ranks = spanned * ranks_per_node
            count = max(_FIRST_COLLECTIVE_BYTES // _ELEMENT_BYTES // ranks, 4) * ranks
            while count * _ELEMENT_BYTES <= most_bytes:
                call = _collective_call(transport, kind, members, buffers, count)
                size, seconds = count * _ELEMENT_BYTES, _queued_seconds(world, call)
                timings.append(Timing(kind, size, spanned, ranks_per_node, seconds, sharing))
                if seconds > 5 * _ENOUGH_QUEUED_SECONDS:
                    break
                count *= 4
    return timings


def _two_buffers(world: World, count: int, dtype: str, value: int) -> list[Any]:
    """Return a send and a receive buffer on this rank's device, filled with `value`."""
    transport = world.group.transport.on(world.device)
    buffers = [transport.library.empty((count,), dtype, transport.device) for _ in range(2)]
    for buffer in buffers:
        transport.library.fill(buffer, value)
    return buffers


def _groups_to_time(nodes: Nodes) -> dict[tuple[int, int, int], Groups]:
    """Return the sets of groups to time. The groups of a set run at the same time.

    Each key is (nodes in a group, ranks of a group on each node, groups that share a node).
    """
    widest, narrowest = max(map(len, nodes)), min(map(len, nodes))
    groupings: dict[tuple[int, int, int], list[Sequence[int]]] = {}
    if widest > 1:
        for size in (2, widest):
            groupings[1, size, 1] = [node[:size] for node in nodes if len(node) >= size]
    if len(nodes) > 1:
        for spanned in (2, len(nodes)):
            groupings[spanned, 1, narrowest] = list(zip(*nodes[:spanned], strict=False))
        groupings[len(nodes), narrowest, 1] = [
            [rank for node in nodes for rank in node[:narrowest]]
        ]
    return {
        placement: tuple(tuple(sorted(group)) for group in groups)
        for placement, groups in groupings.items()
    }


def _collective_call(
    transport: Transport,
    kind: Kind,
    members: Sequence[int] | None,
    buffers: Sequence[Any],
    count: int,
) -> Callable[[], object]:
    """Return a function that runs a collective on `count` elements, or idles without `members`."""
    if members is None:
        return lambda: None
    group = list(map(tuple, transport.capabilities.groups)).index(tuple(members))
    share = count // len(members)
    source = buffers[0][: share if kind == "all_gather" else count]
    target = buffers[1][: share if kind == "reduce_scatter" else count]
    call = Collective(kind, group, None, None, "sum" if "reduce" in kind else None)
    if kind == "all_to_all":
        counts = (share,) * len(members)
        call = call._replace(source_counts=counts, target_counts=counts)
    return lambda: transport.collective(call, source, target)()


def _queued_seconds(world: World, call: Callable[[], object]) -> float:
    """Time a call as nccl-tests does: on a GPU, several are queued before the host waits."""
    alone = slowest_seconds(world, call, 1)
    queued = min(max(round(_ENOUGH_QUEUED_SECONDS / alone), 1), _MOST_QUEUED)
    return slowest_seconds(world, lambda: [call() for _ in range(queued)], 3) / queued


def calibrate(world: World) -> Topology:
    """Measure the links, and on NCCL also its collectives. Every rank calls this."""
    probe, ranks = _Probe(world), range(world.group.size)
    hosts = all_gather(str, own_host(), ranks, world.group)
    ranks_on: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        ranks_on.setdefault(host, []).append(rank)
    number = {host: n for n, host in enumerate(ranks_on)}
    nodes = list(ranks_on.values())
    topology = _measure_links(probe, nodes, [number[host] for host in hosts])
    if not probe.transport.is_like_nccl(str(world.device).partition(":")[0]):
        return topology
    timings = time_collectives(world, nodes, _MOST_BYTES)
    # Only rank 0 fits the model, because floating-point results may differ between hosts.
    fitted = json.dumps(asdict(_with_nccl(topology, timings))) if world.group.rank == 0 else ""
    return topology_from_data(json.loads(all_gather(str, fitted, ranks, world.group)[0]))


def _measure_links(probe: "_Probe", nodes: Sequence[Ring], node_of: list[int]) -> Topology:
    """Measure the links inside nodes and between them. `nodes` lists each node's ranks."""
    widest, narrowest = max(map(len, nodes)), min(map(len, nodes))
    unmeasured = Topology()
    intra = probe.link(nodes) if widest > 1 else unmeasured.intra
    inter, nics = unmeasured.inter, None
    if len(nodes) > 1:
        # A rail joins the ranks with the same local index. The gain of all rails over a single
        # one gives the number of NICs.
        rails = list(zip(*nodes, strict=False))
        each = probe.link(rails)
        together = narrowest * each.bandwidth
        nics = min(max(round(together / probe.bandwidth(rails[:1], each.latency)), 1), narrowest)
        inter = Link(_rounded(together / nics), each.latency, each.overhead)
    regular = node_of == [rank // widest for rank in range(len(node_of))]
    skipped = "; inter" * (len(nodes) == 1) + "; intra" * (widest == 1)
    return Topology(
        note=f"Measured on {counted(len(node_of), 'rank')} over {probe.transport.name}, "
        f"{date.today()}{skipped and skipped + ' is a default, not measured'}",
        ranks_per_node=widest if regular and len(nodes) > 1 else None,
        nodes=None if regular else node_of,
        nics_per_node=nics,
        intra=intra,
        inter=inter,
        copy_bandwidth=probe.copy_bandwidth(),
    )


def _with_nccl(measured: Topology, timings: Sequence[Timing]) -> Topology:
    """Add a model of NCCL to a measured topology, fitted to the times of its collectives."""
    # The measured overhead covers a send and a receive, so posting one takes half of it.
    link = measured.inter if timings[0].nodes > 1 else measured.intra
    start = replace(measured, nccl=Nccl(post=link.overhead / 2))
    # These are fitted again: a single message uses few channels, and its time includes the launch.
    fit = fit_nccl(timings, start, ("intra.bandwidth", "inter.bandwidth", "inter.latency"))
    note = f"{measured.note}; from {counted(len(timings), 'collective')}, {fit.describe()}"
    return replace(fit.topology, note=note)


class _Probe:
    """Times messages around rings of ranks. All rings run at once, so contention is included."""

    def __init__(self, world: World) -> None:
        self.world, self.rank = world, world.group.rank
        self.transport = transport = world.group.transport.on(world.device)
        transport.connect(0, range(transport.size))
        self.outgoing, self.incoming = _two_buffers(world, _MOST_BYTES, "uint8", 1)

    def link(self, rings: Sequence[Ring]) -> Link:
        """Measure the bandwidth, latency and overhead per message of the links in these rings."""
        single, many = (self._time_rings(rings, _SMALL_BYTES, n, 25) for n in (1, _MANY_MESSAGES))
        overhead = min(max(many - single, 0) / (_MANY_MESSAGES - 1), single)
        return Link(self.bandwidth(rings, single), _rounded(single - overhead), _rounded(overhead))

    def bandwidth(self, rings: Sequence[Ring], latency: float) -> float:
        """Measure bytes per second, with messages that grow until they take long enough to time."""
        size = _FIRST_BYTES
        while size < _MOST_BYTES and self._time_rings(rings, size, 1, 1) < _ENOUGH_PROBE_SECONDS:
            size *= 2
        seconds = self._time_rings(rings, size, 1, 5)
        return _rounded(size / max(seconds - latency, seconds / 2))

    def copy_bandwidth(self) -> float:
        """Measure the bytes per second of a strided local copy, like those that pack messages."""
        library, rows = self.transport.library, _MOST_BYTES // 8192
        as_floats = Allocation(0, _MOST_BYTES, DTYPES["float32"])
        source, target = (
            library.view(
                library.allocation(memory, as_floats), View(0, 0, (rows, 1024), (stride, 1))
            )
            for memory, stride in ((self.outgoing, 2048), (self.incoming, 1024))
        )
        (copy,) = library.copies([target], [source])
        seconds = slowest_seconds(self.world, copy, 9)
        return _rounded(source.nbytes / seconds)

    def _time_rings(self, rings: Sequence[Ring], size: int, messages: int, repeats: int) -> float:
        """Return the seconds that all ranks take to send to the next rank in their ring."""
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
