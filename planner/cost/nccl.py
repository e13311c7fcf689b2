"""The time of one NCCL call. docs/internals/nccl.md gives the reason for each formula."""

import math
from typing import NamedTuple

from ...ir.kinds import Kind
from ...ir.topology import Nccl, Topology

RING_KINDS: frozenset[Kind] = frozenset(
    {"all_gather", "all_reduce", "broadcast", "reduce", "reduce_scatter"}
)
"""The collectives that NCCL runs round a ring. torch makes the others of sends and receives."""

# NCCL puts the sends and receives for this many peers on the same channels.
_PEERS_PER_BATCH = 8


class Span(NamedTuple):
    """How a group of ranks is spread over nodes. For several groups, each figure is the worst."""

    ranks: int
    nodes: int
    fewest: int
    """The fewest ranks that the group has on any of its nodes. `most` is the opposite."""
    most: int


class CallSeconds(NamedTuple):
    """The time of one call. The `intra` and `inter` links work concurrently, after the rest."""

    latency: float
    messages: float
    intra: float
    inter: float

    @property
    def total(self) -> float:
        return self.latency + self.messages + max(self.intra, self.inter)


class Exchange(NamedTuple):
    """The bytes and peers of the busiest rank, or node, in a call of sends and receives."""

    intra_bytes: float
    inter_bytes: float
    node_bytes: float
    intra_peers: int
    inter_peers: int
    peer_nodes: int
    posted: float = 0
    """The sends and receives that the host posts one by one. A collective has none."""


def ring_seconds(
    kind: Kind, buffer_bytes: float, span: Span, on_node: int, topology: Topology
) -> CallSeconds:
    """Price a ring collective whose larger buffer has `buffer_bytes`.

    `on_node` ranks share each node's NICs. NCCL runs one ring through each rank's NIC, so the data
    enters each node once.
    """
    nccl, (ranks, nodes, fewest, most) = _parameters(topology), span
    hops = (ranks - nodes) * nccl.intra_hop + (nodes - 1) * nccl.inter_hop
    passed = buffer_bytes if kind in ("broadcast", "reduce") else buffer_bytes * (1 - 1 / ranks)
    if kind == "all_reduce":
        # A double binary tree has fewer hops, and NCCL takes it where they matter.
        tree = (most - 1) * nccl.intra_hop + 2 * math.log2(nodes) * nccl.inter_hop
        hops, passed = 2 * min(hops, tree), 2 * passed
    if nodes == 1:
        return CallSeconds(nccl.launch + hops, 0, intra_seconds(passed, topology), 0)
    inside, crossing, ramps = passed * (1 - 1 / most), passed / fewest, ranks - 1
    if kind == "all_reduce":
        # The tree also fills sooner, as data passes only up and down its depth.
        ramps = min(ramps, 2 * (most - 1 + math.ceil(math.log2(nodes))))
    if kind == "all_reduce" and nodes == 2:
        # Between two nodes, the tree sends the buffer just once in each direction.
        inside, crossing, ramps = 2 * buffer_bytes * (1 - 1 / most), buffer_bytes / fewest, 1
    share = min(1.0, (topology.nics_per_node or on_node) / on_node)
    return CallSeconds(
        nccl.launch + topology.inter.latency + hops,
        0,
        intra_seconds(inside, topology),
        inter_ramped(crossing / (topology.inter.bandwidth * share), nccl, ramps),
    )


def exchange_seconds(
    load: Exchange, span: Span, is_all_to_all: bool, topology: Topology
) -> CallSeconds:
    """Price a call of sends and receives, on a communicator that is spread as `span`.

    torch's all_to_all sends to every member, even where it has no bytes for it.
    """
    nccl, inter = _parameters(topology), topology.inter
    reached = span.nodes - 1 if is_all_to_all else load.peer_nodes
    latency = nccl.launch + nccl.message_launch + reached * nccl.inter_hop
    latency += inter.latency * (reached > 0)
    channels = channels_per_peer(span, topology)

    def bandwidth(batches: int, each: float) -> float:
        return min(max(batches, 1) * channels, nccl.channels) * each

    near = load.intra_peers if span.nodes == 1 else -(-load.intra_peers // _PEERS_PER_BATCH)
    far = max(load.peer_nodes, -(-load.inter_peers // _PEERS_PER_BATCH))
    inside = min(topology.intra.bandwidth, bandwidth(near, nccl.intra_channel_bandwidth))
    between = load.inter_bytes / min(inter.bandwidth, bandwidth(far, nccl.inter_channel_bandwidth))
    if topology.nics_per_node:
        between = max(between, load.node_bytes / (topology.nics_per_node * inter.bandwidth))
    return CallSeconds(
        latency,
        load.posted * nccl.post,
        intra_ramped(load.intra_bytes / inside, nccl),
        inter_ramped(between, nccl),
    )


def channels_per_peer(span: Span, topology: Topology) -> int:
    """Count the channels that each peer gets for sends and receives on a communicator."""
    nccl = _parameters(topology)
    if span.nodes == 1:
        return nccl.channels
    to_fill_a_nic = math.ceil(topology.inter.bandwidth / nccl.inter_channel_bandwidth)
    channels = 1 << (min(to_fill_a_nic, nccl.channels) - 1).bit_length()
    while channels > 1 and channels * -(-span.ranks // _PEERS_PER_BATCH) > nccl.channels:
        channels //= 2
    return channels


def intra_seconds(size: float, topology: Topology) -> float:
    """Return the time to send `size` bytes inside a node."""
    return intra_ramped(size / topology.intra.bandwidth, _parameters(topology))


def intra_ramped(seconds: float, nccl: Nccl) -> float:
    """Convert a time at full bandwidth inside a node to the real time. Small calls take double."""
    return seconds + min(seconds, math.sqrt(seconds * nccl.intra_ramp))


def inter_ramped(seconds: float, nccl: Nccl, hops: int = 1) -> float:
    """Convert a time at a NIC's full bandwidth to the real time, for a ring of `hops` hops."""
    return seconds + math.sqrt(seconds * nccl.inter_ramp * hops)


def _parameters(topology: Topology) -> Nccl:
    assert topology.nccl is not None
    return topology.nccl
