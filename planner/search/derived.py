"""Chooses how owner and relay layouts split their regions. A plan records each choice."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from ...ir.geometry.index_sets import size_of
from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.owners import OwnerLayout, shared_regions
from ...ir.layout.relays import RelayLayout, rows_by_node
from ...ir.layout.splitting import compacted
from ...ir.nodes import NodeMap


class SplitRule(NamedTuple):
    """The thresholds by which owner and relay layouts choose how to split a region."""

    max_imbalance: float = 1.05
    """An earlier dim is split unless its largest share is this much above a later dim's."""
    max_shares: int = 64
    """Past this many shares of a region, or this many rows in all, relays split less evenly."""
    max_rows: int = 4096


_RULE = SplitRule()


def dim_to_split(extents: Iterable[int], parts: int, rule: SplitRule = _RULE) -> int:
    """Pick the first dim, whose shares are contiguous, unless a later one splits more evenly."""
    excess = [-(-extent // parts) * parts / extent if extent else math.inf for extent in extents]
    allowed = rule.max_imbalance * min(excess, default=0)
    return next((d for d, ratio in enumerate(excess) if ratio <= allowed), 0)


def owners_between(source: Layout, target: Layout, rule: SplitRule = _RULE) -> OwnerLayout:
    """Return the layout that puts each element on a single rank that wants it."""
    regions = shared_regions(shard_table(source), shard_table(target))
    dims = (dim_to_split(map(size_of, one.region), len(one.owners), rule) for one in regions)
    return OwnerLayout(source, target, compacted(dims))


def relays_of(base: Layout, nodes: NodeMap, rule: SplitRule = _RULE) -> RelayLayout:
    """Return the layout in which a node's ranks with the same shard each hold a share of it."""
    table, dims, counts = shard_table(base), [], []
    by_region = rows_by_node(table, nodes)
    for by_node in by_region:
        # All nodes cut a region in the same way, so the lcm of their sizes divides evenly on each.
        parts = math.lcm(*map(len, by_node))
        if parts > rule.max_shares or parts * len(by_node) * len(by_region) > rule.max_rows:
            parts = max(map(len, by_node))
        dims.append(dim_to_split(table.shape(by_node[0][0]), parts, rule))
        counts.append(parts)
    return RelayLayout(base, nodes, compacted(dims), compacted(counts))
