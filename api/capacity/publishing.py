"""Prices a sync between separate jobs, in which all replicas pull one version at once."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ..ir.topology import Topology, node_map, node_of
from ..planner import checked_problems, price_reads
from .parallelism import Axis
from .sync import Placed, Sync

TCP_BANDWIDTH = 3e9
"""The bytes a second that one rank is assumed to send or receive over TCP."""
HOST_BANDWIDTH = 2.5e10
"""The bytes a second that a GPU is assumed to copy to its host."""


class Publishing(NamedTuple):
    """The predicted seconds of a pull, and of the trainer's pause for its snapshot."""

    pull_seconds: float
    snapshot_seconds: float


def price_publishing(sync: Sync) -> dict[str, Publishing]:
    """Price publishing over each transport, as messages and not as NCCL's calls."""
    cluster = sync.job.topology
    assert cluster is not None
    links, offset = _as_separate_jobs(replace(cluster, nccl=None), sync)
    reads, shares = {}, {}
    for name, (held, wanted) in sync.tensors.items():
        share = _share_to_read(wanted, cluster.ranks_per_node or 1)
        reader = share._replace(ranks=tuple(rank + offset for rank in share.ranks))
        reads[name], shares[name] = (held, reader), (share, wanted)
    passing_on = _seconds(shares, cluster)
    cast = (held._replace(dtype=wanted.dtype) for held, wanted in sync.tensors.values())
    snapshot = int(sync.bytes_by_rank(cast).max())
    ways = {"nixl": (links, links.copy_bandwidth), "tcp": (over_tcp(links), HOST_BANDWIDTH)}
    return {
        transport: Publishing(_seconds(reads, topology) + passing_on, snapshot / bandwidth)
        for transport, (topology, bandwidth) in ways.items()
    }


def _as_separate_jobs(links: Topology, sync: Sync) -> tuple[Topology, int]:
    """Give the servers ranks of their own, since they read even what lies on their own GPU.

    Return the topology with those ranks, and the number to add to a server's rank.
    """
    if set(sync.trainers).isdisjoint(sync.servers):
        return links, 0
    count = max(*sync.trainers, *sync.servers) + 1
    nodes = node_of(node_map(links), count).tolist()
    nics = links.nics_per_node or nodes.count(0)
    return replace(links, ranks_per_node=None, nodes=nodes * 2, nics_per_node=nics), count


def over_tcp(topology: Topology) -> Topology:
    """Slow each rank's links down to TCP's rate. A node's NICs still carry as much together."""
    rate = min(TCP_BANDWIDTH, topology.inter.bandwidth)
    link, nics = replace(topology.inter, bandwidth=rate), topology.nics_per_node
    streams = nics and int(nics * topology.inter.bandwidth / rate)
    return replace(topology, intra=link, inter=link, nics_per_node=streams)


def _share_to_read(wanted: Placed, ranks_per_node: int) -> Placed:
    """Divide a shard among the ranks of one replica that all want it and share a host."""
    axes, stride = list[Axis](), 1
    for axis in reversed(wanted.axes):
        on_host = math.gcd(axis.size, ranks_per_node // stride) if stride < ranks_per_node else 1
        if axis.dim is None and axis.name != "replicas" and wanted.shape:
            axes.append(Axis(f"{axis.name}_on_host", on_host, 0, is_last=True))
            axes.append(Axis(axis.name, axis.size // on_host))
        else:
            axes.append(axis)
        stride *= axis.size
    return wanted._replace(axes=tuple(reversed(axes)))


def _seconds(tensors: Mapping[str, tuple[Placed, Placed]], topology: Topology) -> float:
    layouts = {name: (held.layout(), wanted.layout()) for name, (held, wanted) in tensors.items()}
    dtypes = {name: wanted.dtype for name, (_, wanted) in tensors.items()}
    return price_reads(checked_problems(layouts, dtypes, topology, "time", None)).seconds
