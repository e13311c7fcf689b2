"""The relay layout shards each region over the ranks of a node that have it."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..caches import cached
from ..errors import ShardplanError
from ..geometry.columns import ints
from ..geometry.shard_table import ShardTable
from ..limits import MAX_RUNS, at_most
from ..nodes import NodeMap, node_of
from .layout import Layout, shard_table
from .splitting import PerRegion, expanded, shares_of


class RelayLayout(Layout):
    """An intermediate layout with one copy of each region of `base` on each node that has it.

    The copy is sharded over the node's ranks, so that they share the traffic between nodes. Each
    region that `rows_by_node` lists is cut into `parts` shares along its entry in `dims`, the same
    way on every node. If `base` is partial, each node holds the reduction of its ranks' summands.
    """

    def __init__(self, base: Layout, nodes: NodeMap, dims: PerRegion, parts: PerRegion) -> None:
        if shard_table(base).op and not base.shape:
            raise ShardplanError("A partial 0-d tensor has no relay layout; reduce it directly.")
        self._shape = base.shape
        self.base, self.nodes, self.dims, self.parts = base, nodes, dims, parts
        self._identity = ("relays", base, nodes, dims, parts)

    @cached_property
    def _table(self) -> ShardTable:  # type: ignore[override]
        base = shard_table(self.base)
        by_region = rows_by_node(base, self.nodes)
        dims = expanded(self.dims, len(by_region), "dims")
        counts = expanded(self.parts, len(by_region), "part counts")
        size = sum(parts * len(by_node) for parts, by_node in zip(counts, by_region, strict=True))
        at_most(size, MAX_RUNS, "The number of relayed pieces", "use fewer ranks")
        ranks, regions, summands = [], [], []
        for by_node, dim, parts in zip(by_region, dims, counts, strict=True):
            first = by_node[0][0]
            region = base.region(first)
            shares = shares_of(region, parts, dim) if base.size[first] else [region]
            for summand, rows in enumerate(by_node):
                holders = [rows[n * len(rows) // len(shares)] for n in range(len(shares))]
                # A rank with no share gets an empty row, which names the summand it adds to.
                idle = sorted(set(rows) - set(holders)) if base.op else []
                ranks += base.rank[holders + idle].tolist()
                regions += shares + [((),) * len(region)] * len(idle)
                summands += [summand] * (len(holders) + len(idle))
        table = ShardTable.of_regions(len(self._shape), ranks, regions, [True] * len(ranks))
        count = len(by_region[0]) if base.op else 1
        if count == 1:
            return table
        return replace(table, summand=ints(summands), op=base.op, weights=np.ones(count))

    def __str__(self) -> str:
        return "relays"

    def __repr__(self) -> str:
        return f"RelayLayout({self.base!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return RelayLayout, (self.base, self.nodes, self.dims, self.parts)


@cached(2)  # called to choose the dims, and again to build the table
def rows_by_node(base: ShardTable, nodes: NodeMap) -> list[list[list[int]]]:
    """Group a shard table's rows by region, and within each region by node."""
    node = node_of(nodes, base.rank_bound)[base.rank].tolist()
    rows_of: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in range(len(base.rank)) if base.op else base.live.tolist():
        rows_of[int(base.region_id[row])][node[row]].append(row)
    by_region = [list(by_node.values()) for by_node in rows_of.values()]
    most = max(map(len, by_region), default=0) if base.op else 0
    for by_node in by_region:
        # All regions need the same number of summands, so halve the largest group until they do.
        while len(by_node) < most:
            largest = max(by_node, key=len)
            by_node.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
    return by_region
