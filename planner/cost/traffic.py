"""Counts what each rank sends and receives under a routing, without listing pairs of ranks."""

from collections.abc import Iterator

import numpy as np

from ...ir.geometry.columns import (
    Ints,
    count_matches,
    distinct,
    firsts,
    join,
    key,
    places,
    shared_keys,
    total,
)
from ...ir.geometry.overlap import overlap_totals
from ...ir.routing import Routing

# The axes of a traffic array, before the last, which is the rank.
INTRA, INTER = 0, 1
ELEMENTS, PIECES = 0, 1
SENT, RECEIVED = 0, 1
_ROWS_AT_ONCE = 2**15


def traffic(routing: Routing) -> Ints:
    """Count elements and pieces by link, direction and rank. The constants above name the axes.

    First every destination is charged as if it read from any replica in its group, which can be
    summed dim by dim. The few that read from their own rank or node instead are then listed one by
    one, and their charge is corrected.
    """
    dsts, (charged_to, elements), (senders, sent) = _served_nearby(routing)
    charged = _served_anywhere(routing) - _flow(routing, charged_to, dsts, elements)
    if routing.nodes is None:
        return np.array([charged, np.zeros_like(charged)])
    inside = routing.node[routing.src_rank[senders]] == routing.node[routing.dst_rank[dsts]]
    near, far = (_flow(routing, senders, dsts, sent * side) for side in (inside, ~inside))
    return np.array([near, charged + far])


def traffic_between(routing: Routing, side_of: Ints, sides: int) -> Ints:
    """Count the elements that the ranks of each side send to those of each side."""
    matrix, receiving = np.zeros((sides, sides), np.int64), side_of[routing.dst_rank]
    for srcs, src_keys, dst_keys in _by_replica_count(routing):
        sending = side_of[routing.src_rank[srcs]]
        senders = distinct(sending)
        for some in np.array_split(
            senders, -(-len(senders) * len(receiving) // _ROWS_AT_ONCE) or 1
        ):
            side, dst = some.repeat(len(receiving)), np.tile(np.arange(len(receiving)), len(some))
            own = np.isin(sending, some)
            elements, _ = overlap_totals(
                *(routing.target, routing.dst_row[dst], dst_keys[dst] * sides + side),
                *(
                    routing.source,
                    routing.src_row[srcs[own]],
                    (src_keys * sides + sending)[own],
                ),
            )
            np.add.at(matrix, (side, receiving[dst]), elements)
    dsts, *ways = _served_nearby(routing)
    for sign, (srcs, elements) in zip((-1, 1), ways, strict=True):
        np.add.at(matrix, (side_of[routing.src_rank[srcs]], receiving[dsts]), sign * elements)
    return matrix


def _served_nearby(routing: Routing) -> tuple[Ints, tuple[Ints, Ints], tuple[Ints, Ints]]:
    """List the destinations that read from their own rank or node.

    With them come the source shards and elements that they were charged, and those that travel.
    """
    if routing.nodes is None:
        srcs, dsts, elements = routing.local_overlaps
        sent = routing.sender_counts[routing.src_replica_set[srcs]] > 0
        srcs, dsts, elements = srcs[sent], dsts[sent], elements[sent]
        charged = routing.sender_anywhere(routing.src_replica_set[srcs], dsts)
        return dsts, (charged, elements), (srcs, np.zeros_like(elements))
    replica_sets, dsts, elements = _on_the_same_node(routing)
    owned = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(replica_sets * routing.ranks + routing.dst_rank[dsts], owned) == 0
    charged, senders = (
        routing.sender_anywhere(replica_sets, dsts),
        routing.sender(replica_sets, dsts),
    )
    return dsts, (charged, elements), (senders, elements * lacks)


def _by_replica_count(routing: Routing) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Yield the senders with equally many replicas, and keys that match them to destinations."""
    replica_sets = routing.src_replica_set[routing.senders]
    replica, replicas = places(replica_sets), routing.sender_counts[replica_sets]
    for count in set(replicas.tolist()):
        srcs = routing.senders[replicas == count]
        src_keys, dst_keys = routing.src_key[srcs], routing.dst_key
        if count > 1:
            src_keys = src_keys * count + replica[replicas == count]
            dst_keys = dst_keys * count + routing.dst_turn % count
        yield srcs, src_keys, dst_keys


def _served_anywhere(routing: Routing) -> Ints:
    """Count the traffic as if no destination preferred its own rank or node."""
    flow = np.zeros((2, 2, routing.ranks), np.int64)
    for measure, amounts in enumerate(routing.available):
        np.add.at(flow[measure, RECEIVED], routing.dst_rank, amounts)
    for srcs, src_keys, dst_keys in _by_replica_count(routing):
        totals = overlap_totals(
            *(routing.source, routing.src_row[srcs], src_keys),
            *(routing.target, routing.dst_row, dst_keys),
        )
        for measure, amounts in enumerate(totals):
            np.add.at(flow[measure, SENT], routing.src_rank[srcs], amounts)
    return flow


def _on_the_same_node(routing: Routing) -> tuple[Ints, Ints, Ints]:
    """List each replica set and destination that overlap and share a node, with the elements."""
    src_node = routing.node[routing.src_rank]
    srcs = firsts(key(routing.src_replica_set, src_node))
    srcs = srcs[routing.sender_counts[routing.src_replica_set[srcs]] > 0]
    left, dsts = join(
        *shared_keys(
            [routing.src_key[srcs], src_node[srcs]],
            [routing.dst_key, routing.node[routing.dst_rank]],
        )
    )
    elements = routing.shared(srcs[left], dsts)
    meet = elements > 0
    return routing.src_replica_set[srcs[left[meet]]], dsts[meet], elements[meet]


def _flow(routing: Routing, srcs: Ints, dsts: Ints, elements: Ints) -> Ints:
    """Total the elements and pieces of some pairs of shards, by direction and rank."""
    ends = routing.src_rank[srcs], routing.dst_rank[dsts]
    return np.array(
        [[total(end, n, routing.ranks) for end in ends] for n in (elements, elements > 0)]
    )
