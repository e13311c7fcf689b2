"""The units that traffic is shown between: ranks, or on a large mesh groups of them."""

import numpy as np

from ..ir.geometry.columns import Ints, key, label
from ..ir.routing import Routing
from .units import ranks_text

MOST_SIDES = 64


class Sides:
    """Sides are in order of node, and none holds part of a node unless it lies within it."""

    def __init__(
        self, ranks: Ints, node: Ints, most: int = MOST_SIDES, by_node: bool = False
    ) -> None:
        nodes = label(node[ranks])
        if by_node or (len(ranks) > most and nodes.max() + 1 >= most // 8):
            side = nodes // -(-(int(nodes.max()) + 1) // most)
        else:
            place = label(key(nodes, ranks))
            side = label(key(nodes, place // -(-len(ranks) // most)))
        self.count = int(side.max()) + 1
        self.of = np.zeros(len(node), np.int64)
        self.of[ranks] = side
        self.members = np.split(ranks[side.argsort(kind="stable")], np.bincount(side).cumsum()[:-1])
        self.nodes = [np.unique(node[members]).tolist() for members in self.members]
        self.are_ranks = self.count == len(ranks)
        self.matrices: dict[Routing, Ints] = {}

    @property
    def names(self) -> list[str]:
        return [
            f"rank{'s' * (len(members) > 1)} {ranks_text(members.tolist())}"
            for members in self.members
        ]
