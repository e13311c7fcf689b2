"""The relay layout: on each node, the ranks that want the same shard take a share of it each."""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any

from .errors import ShardplanError
from .layout import Layout, tiling_of
from .nodes import NodeMap, node_of
from .owners import shares_of
from .tiling import Tiling

_MOST_SHARES = 64


class RelayLayout(Layout):
    """The elements of `target`, once on every node that wants them."""

    def __init__(self, target: Layout, nodes: NodeMap) -> None:
        if tiling_of(target).op is not None:
            raise ShardplanError(f"{target!r} has no relay layout; it needs a final target.")
        self._shape = target.shape
        self.target, self.nodes = target, nodes
        self._identity = ("relays", target, nodes)

    @cached_property
    def _tiling(self) -> Tiling:  # type: ignore[override]
        target = tiling_of(self.target)
        node = node_of(self.nodes, target.rank_bound)[target.rank].tolist()
        wanters: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row in target.live.tolist():
            wanters[int(target.tile[row])][node[row]].append(row)
        ranks, blocks = [], []
        for by_node in wanters.values():
            teams = list(by_node.values())
            # All nodes cut a shard alike, since tiles must be identical or disjoint.
            parts = math.lcm(*map(len, teams))
            parts = parts if parts <= _MOST_SHARES else max(map(len, teams))
            shares = shares_of(target.block(teams[0][0]), parts)
            for team in teams:
                ranks += [
                    target.rank[team[n * len(team) // len(shares)]] for n in range(len(shares))
                ]
                blocks += shares
        return Tiling.of_blocks(len(self._shape), ranks, blocks, [True] * len(ranks))

    def __str__(self) -> str:
        return "relays"

    def __repr__(self) -> str:
        return f"RelayLayout({self.target!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return RelayLayout, (self.target, self.nodes)
