"""The relay layout: on each node, the ranks with the same shard take a share of it each."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ShardplanError
from ..geometry.columns import ints
from ..geometry.shard_table import ShardTable
from ..nodes import NodeMap, node_of
from .layout import Layout, shard_table
from .owners import shares_of

_MOST_SHARES = 64
_MANY_ROWS = 4096


class RelayLayout(Layout):
    """The elements of `base`, once on every node that has them.

    If `base` is pending, so is this: each node holds the reduction of its own summands.
    """

    def __init__(self, base: Layout, nodes: NodeMap) -> None:
        if shard_table(base).op and not base.shape:
            raise ShardplanError("A pending 0-d tensor has no relay layout; reduce it directly.")
        self._shape = base.shape
        self.base, self.nodes = base, nodes
        self._identity = ("relays", base, nodes)

    @cached_property
    def _table(self) -> ShardTable:  # type: ignore[override]
        base = shard_table(self.base)
        teams_of = _teams(base, self.nodes)
        ranks, blocks, summands = [], [], []
        for teams in teams_of:
            # All nodes cut a shard alike, since tiles must be identical or disjoint.
            parts = math.lcm(*map(len, teams))
            if parts > _MOST_SHARES or parts * len(teams) * len(teams_of) > _MANY_ROWS:
                parts = max(map(len, teams))
            block = base.region(teams[0][0])
            shares = shares_of(block, parts) if base.size[teams[0][0]] else [block]
            for number, team in enumerate(teams):
                takers = [team[n * len(team) // len(shares)] for n in range(len(shares))]
                # A summand goes to its rank's team, so a rank with no share still needs a row.
                idle = sorted(set(team) - set(takers)) if base.op else []
                ranks += base.rank[takers + idle].tolist()
                blocks += shares + [((),) * len(block)] * len(idle)
                summands += [number] * (len(takers) + len(idle))
        table = ShardTable.of_blocks(len(self._shape), ranks, blocks, [True] * len(ranks))
        count = len(teams_of[0]) if base.op else 1
        if count == 1:
            return table
        return replace(table, summand=ints(summands), op=base.op, weights=np.ones(count))

    def __str__(self) -> str:
        return "relays"

    def __repr__(self) -> str:
        return f"RelayLayout({self.base!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return RelayLayout, (self.base, self.nodes)


def _teams(base: ShardTable, nodes: NodeMap) -> list[list[list[int]]]:
    """For each tile, its rows on each node."""
    node = node_of(nodes, base.rank_bound)[base.rank].tolist()
    rows_of: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in range(len(base.rank)) if base.op else base.live.tolist():
        rows_of[int(base.region_id[row])][node[row]].append(row)
    teams_of = [list(by_node.values()) for by_node in rows_of.values()]
    most = max(map(len, teams_of), default=0) if base.op else 0
    for teams in teams_of:
        # Every element needs as many summands, so a tile on fewer nodes splits a team.
        while len(teams) < most:
            largest = max(teams, key=len)
            teams.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
    return teams_of
