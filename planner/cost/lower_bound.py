"""The floor: the bytes and the time that no plan can beat."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ...ir.dtypes import DType, narrower
from ...ir.geometry.columns import Ints, distinct, firsts, join, key, total, total_alike
from ...ir.geometry.overlap import overlap, overlap_totals
from ...ir.geometry.shard_table import ShardTable
from ...ir.layout.layout import Layout, shard_table
from ...ir.nodes import node_of
from ...ir.steps import Floor
from ...ir.topology import Topology, node_map


class Bound(NamedTuple):
    """The floor as the search uses it, where a pydantic model would be slow."""

    seconds: float
    total_bytes: int

    def floor(self) -> Floor:
        return Floor(seconds=self.seconds, total_bytes=self.total_bytes)


def lower_bound(
    tensors: Mapping[tuple[Layout, Layout, DType, DType], int], topology: Topology
) -> Bound:
    """Bound so many tensors of each source, target and dtypes, which share the same ports."""
    members = distinct(*(shard_table(end).rank for ends in tensors for end in ends[:2]))
    node = node_of(node_map(topology), int(members[-1]) + 1)
    one_node = bool((node[members] == node[members[0]]).all())
    total_bytes, by_rank, by_node = 0, np.zeros((2, len(node))), np.zeros((2, len(node)))
    for (source, target, before, after), count in tensors.items():
        if shard_table(target).op:
            continue
        held, wanted, size = shard_table(source), shard_table(target), narrower(before, after).size
        summands = math.prod(source.shape) * (held.summands - 1)
        total_bytes += count * (
            least_transfers(held, wanted) * size + summands * (before.size - size)
        )
        by_rank += _least_through(held, wanted, np.arange(len(node))) * float(count * size)
        if not one_node:
            by_node += _least_through(held, wanted, node) * float(count * size)
    intra, inter = topology.intra.bandwidth, topology.inter.bandwidth
    if one_node:
        return Bound(float(by_rank.max() / intra), total_bytes)
    # Only a plan's own ranks relay, and each drives one NIC.
    nics = np.bincount(node[members], minlength=len(node))
    nics = np.clip(nics, 1, topology.nics_per_node or len(node))
    seconds = max(by_rank.max() / (intra + inter), (by_node / nics).max() / inter)
    return Bound(float(seconds), total_bytes)


def least_transfers(held: ShardTable, wanted: ShardTable) -> int:
    """Count the fewest times that elements must travel.

    A reduced value travels once to each rank that wants it and lacks it. For a partial one it is
    summands - 1 + the ranks that want it, less one if such a rank holds a summand.
    """
    have, want = held.live, wanted.live
    if held.op is None:
        local, _ = overlap_totals(held, have, held.rank[have], wanted, want, wanted.rank[want])
        return int(wanted.size[want].sum() - local.sum())
    rows, both = join(held.rank[have], wanted.rank[want])
    rows, both = have[rows], want[both]
    once = firsts(key(held.region_id[rows], wanted.region_id[both]))
    saved = int(overlap(held, rows[once], wanted, both[once]).sum())
    elements = int(wanted.size[want[firsts(wanted.region_id[want])]].sum())
    return elements * (held.summands - 1) + int(wanted.size[want].sum()) - saved


def _least_through(held: ShardTable, wanted: ShardTable, side_of: Ints) -> Ints:
    """Count, for each rank or node in `side_of`, the elements that must enter and must leave."""
    sides = len(side_of)
    have, want = held.live, wanted.live
    have = have[firsts(key(side_of[held.rank[have]], held.region_id[have], held.summand[have]))]
    want = want[firsts(key(side_of[wanted.rank[want]], wanted.region_id[want]))]

    def beyond(a: ShardTable, a_rows: Ints, b: ShardTable, b_rows: Ints) -> Ints:
        """Count the elements, on each side, that its regions of `a` have outside those of `b`."""
        a_rows, b_rows = (
            rows[firsts(key(side_of[table.rank[rows]], table.region_id[rows]))]
            for table, rows in ((a, a_rows), (b, b_rows))
        )
        a_sides, b_sides = side_of[a.rank[a_rows]], side_of[b.rank[b_rows]]
        inside, _ = overlap_totals(a, a_rows, a_sides, b, b_rows, b_sides)
        return total(a_sides, a.size[a_rows] - inside, sides)

    complete = total_alike(key(side_of[held.rank[have]], held.region_id[have]), 1) == held.summands
    held_only_here = total_alike(key(held.region_id[have], held.summand[have]), 1) == 1
    wanted_only_here = total_alike(wanted.region_id[want], 1) == 1
    entering = beyond(wanted, want, held, have[complete])
    return np.array([entering, beyond(held, have[held_only_here], wanted, want[wanted_only_here])])
