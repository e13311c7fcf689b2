"""Computes lower bounds on the bytes and the time of any plan. Users see them as the "floor"."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import DType, narrower
from ...ir.geometry.columns import Ints, distinct, firsts, join, key, total, total_by_key
from ...ir.geometry.overlap import overlap, overlap_totals
from ...ir.geometry.shard_table import ShardTable
from ...ir.layout.layout import Layout, shard_table
from ...ir.steps import Floor
from ...ir.topology import Topology, node_map, node_of
from .nccl import inter_ramped, intra_ramped


class Bound(NamedTuple):
    """The lower bounds as a tuple, which is faster for the search to build than a `Floor`."""

    seconds: float
    total_bytes: int
    port_seconds: float
    """The part of `seconds` that the busiest rank or NIC spends transferring bytes."""

    def floor(self) -> Floor:
        return Floor(seconds=self.seconds, total_bytes=self.total_bytes)


def lower_bound(
    tensors: Mapping[tuple[Layout, Layout, DType, DType], int], topology: Topology
) -> Bound:
    """Bound the bytes and the time to move some tensors together.

    `tensors` maps (source, target, source dtype, target dtype) to the number of such tensors.
    """
    members = distinct(*(shard_table(end).rank for ends in tensors for end in ends[:2]))
    node = node_of(node_map(topology), int(members[-1]) + 1)
    one_node = bool((node[members] == node[members[0]]).all())
    total_bytes, by_rank, by_node = 0, np.zeros((2, len(node))), np.zeros((2, len(node)))
    crossing, weighted = 0, Counter[int]()
    for (source, target, before, after), count in tensors.items():
        if shard_table(target).op:
            continue
        held, wanted, size = shard_table(source), shard_table(target), narrower(before, after).size
        summands = wanted.covered * (held.summands - 1) if held.op else 0
        total_bytes += count * (
            least_transfers(held, wanted) * size + summands * (before.size - size)
        )
        by_rank += _least_through(held, wanted, np.arange(len(node))) * float(count * size)
        if not one_node:
            by_node += _least_through(held, wanted, node) * float(count * size)
        if held.op and not one_node:
            sums = _Sums(held, wanted, node)
            crossing += sums.crossings * count * size
            weighted[held.summands - 1] += sums.weighted * count * size
    if not total_bytes:
        return Bound(0.0, 0, 0.0)

    # Each limit holds for the busiest port, and for the mean one, which counts every summand.
    bandwidth = topology.intra.bandwidth + topology.inter.bandwidth * (not one_node)
    busiest_rank, mean_rank = by_rank.max() / bandwidth, total_bytes / len(members) / bandwidth
    # Only a plan's own ranks relay, and each drives one NIC.
    nics = np.minimum(np.bincount(node[members]), topology.nics_per_node or len(node))
    busiest_nic = (by_node[:, : len(nics)] / np.maximum(nics, 1)).max() / topology.inter.bandwidth
    mean_nic = crossing / nics.sum() / topology.inter.bandwidth
    inside, between = len(members) * topology.intra.bandwidth, nics.sum() * topology.inter.bandwidth
    either = (size / (inside + weight * between) for weight, size in weighted.items())
    rank = max(busiest_rank, mean_rank, *either)
    seconds = _with_latency(rank, max(busiest_nic, mean_nic), one_node, topology)
    return Bound(float(seconds), total_bytes, float(max(busiest_rank, busiest_nic)))


def _with_latency(rank: float, nic: float, one_node: bool, topology: Topology) -> float:
    """Add the least possible latency to the transfer times of the busiest rank and NIC.

    A plan has at least one step, and splitting its bytes over more calls never makes them faster.
    """
    intra, inter, nccl = topology.intra, topology.inter, topology.nccl
    if nccl is None:
        near, far = intra.latency + intra.overhead, inter.latency + inter.overhead
    else:
        near = nccl.launch + min(nccl.intra_hop, nccl.message_launch)
        far = nccl.launch + inter.latency + nccl.inter_hop
        rank = min(intra_ramped(rank, nccl), math.inf if one_node else inter_ramped(rank, nccl))
        nic = inter_ramped(nic, nccl)
    return max(rank, nic) + (far if nic else near if one_node else min(near, far))


class _Sums:
    """Lower bounds, in elements, on the traffic of reducing a partial layout across nodes."""

    def __init__(self, held: ShardTable, wanted: ShardTable, node: Ints) -> None:
        have, want = held.live, wanted.live
        places = key(node[held.rank[have]], held.region_id[have])
        together = total_by_key(places[firsts(key(places, held.summand[have]))], 1).max(initial=1)
        holders = -(-held.summands // int(together))
        elements = int(wanted.size[want[wanted.first_of_each_region(want)]].sum())
        once = want[wanted.first_of_each_region(want, node[wanted.rank[want]])]
        by_rank = want[wanted.first_of_each_region(want, wanted.rank[want])]
        by_nodes, by_ranks = int(wanted.size[once].sum()), int(wanted.size[by_rank].sum())
        self.crossings = (holders - 2) * elements + by_nodes if holders > 1 else 0
        """Transfers between nodes: summands must meet on one node, and the result reach others."""
        self.weighted = (held.summands - 2) * by_nodes + by_ranks
        """All transfers, with each one between nodes counted `summands - 1` times. A node that
        wants an element either receives from another node or adds up all the summands itself."""


def least_transfers(held: ShardTable, wanted: ShardTable) -> int:
    """Return the least number of elements that any plan must send.

    An element that is not partial travels once to each rank that wants it and lacks it. A partial
    one takes (summands - 1 + ranks that want it) transfers, less one if such a rank holds a
    summand.
    """
    have, want = held.read, wanted.read
    if held.op is None:
        local, _ = overlap_totals(held, have, held.rank[have], wanted, want, wanted.rank[want])
        return int(wanted.size[want].sum() - local.sum())
    rows, both = join(held.rank[have], wanted.rank[want])
    rows, both = have[rows], want[both]
    once = firsts(key(held.region_id[rows], wanted.region_id[both]))
    saved = int(overlap(held, rows[once], wanted, both[once]).sum())
    elements = int(wanted.size[want[wanted.first_of_each_region(want)]].sum())
    return elements * (held.summands - 1) + int(wanted.size[want].sum()) - saved


def _by_side(table: ShardTable, side_of: Ints) -> tuple[Ints, Ints]:
    """Return one row for each value on each side, and those whose value no other side has."""
    rows = table.live
    if table.is_disjoint:
        return rows, rows
    rows = rows[table.first_of_each_value(rows, side_of[table.rank[rows]])]
    return rows, rows[total_by_key(table.value_id[rows], 1) == 1]


def _least_through(held: ShardTable, wanted: ShardTable, side_of: Ints) -> Ints:
    """Count the elements that must enter, and those that must leave, each rank or each node.

    `side_of` maps each rank to the unit that is counted: itself, or its node.
    """
    sides = len(side_of)
    (have, only_here), (want, wanted_only_here) = (_by_side(t, side_of) for t in (held, wanted))
    complete = have
    if held.op:
        # A side may have several summands of a region, which counts once.
        place = key(side_of[held.rank], held.region_id)
        complete = have[total_by_key(place[have], 1) == held.summands]
        complete, only_here = (rows[firsts(place[rows])] for rows in (complete, only_here))

    def beyond(a: ShardTable, a_rows: Ints, b: ShardTable, b_rows: Ints) -> Ints:
        """Count the elements, on each side, that its regions of `a` have outside those of `b`."""
        a_sides, outside = side_of[a.rank[a_rows]], a.size[a_rows]
        if len(a_rows) and len(b_rows):
            b_sides = side_of[b.rank[b_rows]]
            outside = outside - overlap_totals(a, a_rows, a_sides, b, b_rows, b_sides)[0]
        return total(a_sides, outside, sides)

    entering = beyond(wanted, want, held, complete)
    leaving = beyond(held, only_here, wanted, wanted_only_here)
    if wanted.covered < held.covered:
        # What lies in the target's gaps need not leave.
        every = want[wanted.first_of_each_region(want)]
        found, _ = overlap_totals(held, only_here, 0 * only_here, wanted, every, 0 * every)
        leaving -= total(side_of[held.rank[only_here]], held.size[only_here] - found, sides)
    return np.array([entering, leaving])
