"""Counts what each rank sends and receives under a routing, without listing pairs of ranks."""

from collections.abc import Iterator

import numpy as np

from ...ir.geometry.columns import (
    Ints,
    count_matches,
    distinct,
    firsts,
    key,
    places,
    shared_keys,
)
from ...ir.geometry.overlap import overlap_totals, overlapping_pairs
from ...ir.routing import Routing

# The axes of a traffic array, before the last, which is the rank.
INTRA, INTER = 0, 1
ELEMENTS, PIECES = 0, 1
SENT, RECEIVED = 0, 1
_ROWS_AT_ONCE = 2**15


def traffic(routing: Routing) -> Ints:
    """Count the elements and pieces that each rank sends and receives, on each kind of link.

    The result is indexed by link, measure, direction and rank, with the constants above. First,
    every destination is counted as if it read round-robin from its whole group, which can be summed
    dim by dim. The few that read from their rank or node are then listed, and the counts corrected.
    """
    flow = np.zeros((2, 2, 2, routing.ranks), np.int64)
    anywhere = flow[INTER if routing.spans_nodes else INTRA]
    dsts, (charged_to, elements), (senders, sent) = _served_nearby(routing)
    _add_served_anywhere(anywhere, routing)
    _add_pairs(anywhere, routing, charged_to, dsts, -elements)
    if routing.spans_nodes:
        inside = routing.node[routing.src_rank[senders]] == routing.node[routing.dst_rank[dsts]]
        for link, chosen in ((INTRA, inside & (sent > 0)), (INTER, ~inside)):
            _add_pairs(flow[link], routing, senders[chosen], dsts[chosen], sent[chosen])
    return flow


def traffic_between(routing: Routing, side_of: Ints, sides: int) -> Ints:
    """Return a matrix of the elements sent between sets of ranks, such as nodes.

    `side_of` gives each rank's set, as a number below `sides`.
    """
    matrix, receiving = np.zeros((sides, sides), np.int64), side_of[routing.dst_rank]
    for srcs, src_keys, dst_keys in _by_replica_count(routing):
        sending = side_of[routing.src_rank[srcs]]
        senders = distinct(sending)
        for some in np.array_split(
            senders, -(-len(senders) * len(receiving) // _ROWS_AT_ONCE) or 1
        ):
            side, dst = some.repeat(len(receiving)), np.tile(np.arange(len(receiving)), len(some))
            chosen = np.isin(sending, some)
            elements, _ = overlap_totals(
                *(routing.target, routing.dst_row[dst], dst_keys[dst] * sides + side),
                *(
                    routing.source,
                    routing.src_row[srcs[chosen]],
                    (src_keys * sides + sending)[chosen],
                ),
            )
            np.add.at(matrix, (side, receiving[dst]), elements)
    dsts, *ways = _served_nearby(routing)
    for sign, (srcs, elements) in zip((-1, 1), ways, strict=True):
        np.add.at(matrix, (side_of[routing.src_rank[srcs]], receiving[dsts]), sign * elements)
    return matrix


def _served_nearby(routing: Routing) -> tuple[Ints, tuple[Ints, Ints], tuple[Ints, Ints]]:
    """List the reads that stay on the destination's rank or node.

    Returns the destinations, the (senders, elements) that round-robin counted for them, and the
    (senders, elements) that are really sent.
    """
    if not routing.spans_nodes:
        srcs, dsts, elements = routing.local_overlaps
        sent = routing.sender_counts[routing.src_replica_set[srcs]] > 0
        srcs, dsts, elements = srcs[sent], dsts[sent], elements[sent]
        charged = routing.sender_anywhere(routing.src_replica_set[srcs], dsts)
        return dsts, (charged, elements), (srcs, np.zeros(len(srcs), np.int64))
    replica_sets, dsts, elements = _on_the_same_node(routing)
    owned = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(replica_sets * routing.ranks + routing.dst_rank[dsts], owned) == 0
    charged, senders = (
        routing.sender_anywhere(replica_sets, dsts),
        routing.sender(replica_sets, dsts),
    )
    return dsts, (charged, elements), (senders, elements * lacks)


def _by_replica_count(routing: Routing) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Group the senders by their number of replicas.

    Yields each group with keys for it and for the destinations. A destination reads the senders
    whose key equals its key.
    """
    if not routing.has_replicas:
        yield routing.senders, routing.src_key[routing.senders], routing.dst_key
        return
    replica_sets = routing.src_replica_set[routing.senders]
    replica, replicas = places(replica_sets), routing.sender_counts[replica_sets]
    for count in distinct(replicas).tolist():
        srcs = routing.senders[replicas == count]
        src_keys, dst_keys = routing.src_key[srcs], routing.dst_key
        if count > 1:
            src_keys = src_keys * count + replica[replicas == count]
            dst_keys = dst_keys * count + routing.dst_turn % count
        yield srcs, src_keys, dst_keys


def _add_served_anywhere(flow: Ints, routing: Routing) -> None:
    """Add the traffic to `flow` as if no destination preferred replicas on its rank or node."""
    for measure, amounts in enumerate(routing.available):
        np.add.at(flow[measure, RECEIVED], routing.dst_rank, amounts)
    for srcs, src_keys, dst_keys in _by_replica_count(routing):
        totals = overlap_totals(
            *(routing.source, routing.src_row[srcs], src_keys),
            *(routing.target, routing.dst_row, dst_keys),
        )
        for measure, amounts in enumerate(totals):
            np.add.at(flow[measure, SENT], routing.src_rank[srcs], amounts)


def _on_the_same_node(routing: Routing) -> tuple[Ints, Ints, Ints]:
    """List each replica set and destination that overlap and share a node, with the elements."""
    src_node = routing.node[routing.src_rank]
    srcs = firsts(key(routing.src_replica_set, src_node))
    srcs = srcs[routing.sender_counts[routing.src_replica_set[srcs]] > 0]
    src_keys, dst_keys = shared_keys(
        [routing.src_key[srcs], src_node[srcs]], [routing.dst_key, routing.node[routing.dst_rank]]
    )
    left, dsts, elements = overlapping_pairs(
        routing.source, routing.src_row[srcs], src_keys, routing.target, routing.dst_row, dst_keys
    )
    return routing.src_replica_set[srcs[left]], dsts, elements


def _add_pairs(flow: Ints, routing: Routing, srcs: Ints, dsts: Ints, elements: Ints) -> None:
    """Add the elements and pieces of some pairs of shards. Negative elements take a piece away."""
    pieces = np.sign(elements)
    for direction, ranks in ((SENT, routing.src_rank[srcs]), (RECEIVED, routing.dst_rank[dsts])):
        np.add.at(flow[ELEMENTS, direction], ranks, elements)
        np.add.at(flow[PIECES, direction], ranks, pieces)
