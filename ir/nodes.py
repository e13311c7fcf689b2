"""Which node each rank is on."""

import numpy as np

from .errors import ShardplanError
from .geometry.columns import Ints, ints, label
from .limits import MAX_RANK_NUMBER

# Either the number of consecutive ranks on each node, or a list of every rank's node.
NodeMap = int | tuple[int, ...]


def node_of(nodes: NodeMap | None, ranks: int) -> Ints:
    """Return the node of each rank below `ranks`, numbered from 0. None means one node."""
    if nodes is None:
        return np.zeros(ranks, np.int64)
    if isinstance(nodes, int):
        return np.arange(ranks) // min(nodes, MAX_RANK_NUMBER + 1)
    if ranks > len(nodes):
        raise ShardplanError(
            f"Rank {ranks - 1} is on no node, as the node map lists only {len(nodes)} ranks; "
            "list a node for every rank, or use ranks_per_node."
        )
    return label(ints(nodes[:ranks]))
