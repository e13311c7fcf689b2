"""What each rank sends and receives under a routing, without listing pairs of ranks."""

from collections.abc import Iterator

import numpy as np

from ..ir.geometry.columns import (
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
from ..ir.geometry.overlap import overlap_totals
from ..ir.routing import Routing

# The axes of a traffic array, before the last, which is the rank.
NEAR, FAR = 0, 1
ELEMENTS, PIECES = 0, 1
SENT, RECEIVED = 0, 1
_ROWS_AT_ONCE = 2**15


def traffic(routing: Routing) -> Ints:
    """Every need is first charged to a lender anywhere. The few that are served from closer by,
    on their own rank or node, are then listed and put right.
    """
    needs, (charged_to, elements), (lenders, lent) = _from_closer_by(routing)
    charged = _from_anywhere(routing) - _flow(routing, charged_to, needs, elements)
    if routing.nodes is None:
        return np.array([charged, np.zeros_like(charged)])
    inside = routing.node[routing.src_rank[lenders]] == routing.node[routing.dst_rank[needs]]
    near, far = (_flow(routing, lenders, needs, lent * side) for side in (inside, ~inside))
    return np.array([near, charged + far])


def between(routing: Routing, side_of: Ints, sides: int) -> Ints:
    """The elements that the ranks of each side send to those of each side."""
    matrix, receiving = np.zeros((sides, sides), np.int64), side_of[routing.dst_rank]
    for offers, offer_keys, need_keys in _turns(routing):
        sending = side_of[routing.src_rank[offers]]
        senders = distinct(sending)
        for some in np.array_split(
            senders, -(-len(senders) * len(receiving) // _ROWS_AT_ONCE) or 1
        ):
            side, need = some.repeat(len(receiving)), np.tile(np.arange(len(receiving)), len(some))
            own = np.isin(sending, some)
            elements, _ = overlap_totals(
                *(routing.target, routing.dst_row[need], need_keys[need] * sides + side),
                *(
                    routing.source,
                    routing.src_row[offers[own]],
                    (offer_keys * sides + sending)[own],
                ),
            )
            np.add.at(matrix, (side, receiving[need]), elements)
    needs, *ways = _from_closer_by(routing)
    for sign, (offers, elements) in zip((-1, 1), ways, strict=True):
        np.add.at(matrix, (side_of[routing.src_rank[offers]], receiving[needs]), sign * elements)
    return matrix


def _from_closer_by(routing: Routing) -> tuple[Ints, tuple[Ints, Ints], tuple[Ints, Ints]]:
    """Needs, with the offers and elements that they are charged, and those that really travel."""
    if routing.nodes is None:
        offers, needs, elements = routing.local_overlaps
        lent = routing.sender_counts[routing.src_replica_set[offers]] > 0
        offers, needs, elements = offers[lent], needs[lent], elements[lent]
        charged = routing.sender_anywhere(routing.src_replica_set[offers], needs)
        return needs, (charged, elements), (offers, np.zeros_like(elements))
    stocks, needs, elements = _on_the_same_node(routing)
    owned = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(stocks * routing.ranks + routing.dst_rank[needs], owned) == 0
    charged, lenders = routing.sender_anywhere(stocks, needs), routing.sender(stocks, needs)
    return needs, (charged, elements), (lenders, elements * lacks)


def _turns(routing: Routing) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Offers with as many replicas, their keys, and keys for the needs that they are to serve."""
    stocks = routing.src_replica_set[routing.senders]
    replica, replicas = places(stocks), routing.sender_counts[stocks]
    for count in set(replicas.tolist()):
        offers = routing.senders[replicas == count]
        offer_keys, need_keys = routing.src_key[offers], routing.dst_key
        if count > 1:
            offer_keys = offer_keys * count + replica[replicas == count]
            need_keys = need_keys * count + routing.dst_turn % count
        yield offers, offer_keys, need_keys


def _from_anywhere(routing: Routing) -> Ints:
    flow = np.zeros((2, 2, routing.ranks), np.int64)
    for measure, amounts in enumerate(routing.available):
        np.add.at(flow[measure, RECEIVED], routing.dst_rank, amounts)
    for offers, offer_keys, need_keys in _turns(routing):
        totals = overlap_totals(
            *(routing.source, routing.src_row[offers], offer_keys),
            *(routing.target, routing.dst_row, need_keys),
        )
        for measure, amounts in enumerate(totals):
            np.add.at(flow[measure, SENT], routing.src_rank[offers], amounts)
    return flow


def _on_the_same_node(routing: Routing) -> tuple[Ints, Ints, Ints]:
    """Each stock on loan and need that overlap and share a node, with the elements."""
    offer_node = routing.node[routing.src_rank]
    offers = firsts(key(routing.src_replica_set, offer_node))
    offers = offers[routing.sender_counts[routing.src_replica_set[offers]] > 0]
    left, needs = join(
        *shared_keys(
            [routing.src_key[offers], offer_node[offers]],
            [routing.dst_key, routing.node[routing.dst_rank]],
        )
    )
    elements = routing.shared(offers[left], needs)
    meet = elements > 0
    return routing.src_replica_set[offers[left[meet]]], needs[meet], elements[meet]


def _flow(routing: Routing, offers: Ints, needs: Ints, elements: Ints) -> Ints:
    ends = routing.src_rank[offers], routing.dst_rank[needs]
    return np.array(
        [[total(end, n, routing.ranks) for end in ends] for n in (elements, elements > 0)]
    )
