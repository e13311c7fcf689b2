"""What each rank sends and receives under a routing, without listing pairs of ranks."""

from collections.abc import Iterator

import numpy as np

from ..ir.overlap import overlap_totals
from ..ir.routing import Routing
from ..ir.tables import Ints, count_matches, distinct, firsts, join, key, places, shared_keys, total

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
    inside = routing.node[routing.offer_rank[lenders]] == routing.node[routing.need_rank[needs]]
    near, far = (_flow(routing, lenders, needs, lent * side) for side in (inside, ~inside))
    return np.array([near, charged + far])


def between(routing: Routing, side_of: Ints, sides: int) -> Ints:
    """The elements that the ranks of each side send to those of each side."""
    matrix, receiving = np.zeros((sides, sides), np.int64), side_of[routing.need_rank]
    for offers, offer_keys, need_keys in _turns(routing):
        sending = side_of[routing.offer_rank[offers]]
        senders = distinct(sending)
        for some in np.array_split(
            senders, -(-len(senders) * len(receiving) // _ROWS_AT_ONCE) or 1
        ):
            side, need = some.repeat(len(receiving)), np.tile(np.arange(len(receiving)), len(some))
            own = np.isin(sending, some)
            elements, _ = overlap_totals(
                *(routing.target, routing.need_row[need], need_keys[need] * sides + side),
                *(
                    routing.source,
                    routing.offer_row[offers[own]],
                    (offer_keys * sides + sending)[own],
                ),
            )
            np.add.at(matrix, (side, receiving[need]), elements)
    needs, *ways = _from_closer_by(routing)
    for sign, (offers, elements) in zip((-1, 1), ways, strict=True):
        np.add.at(matrix, (side_of[routing.offer_rank[offers]], receiving[needs]), sign * elements)
    return matrix


def _from_closer_by(routing: Routing) -> tuple[Ints, tuple[Ints, Ints], tuple[Ints, Ints]]:
    """Needs, with the offers and elements that they are charged, and those that really travel."""
    if routing.nodes is None:
        offers, needs, elements = routing.at_home
        lent = routing.stock_replicas[routing.offer_stock[offers]] > 0
        offers, needs, elements = offers[lent], needs[lent], elements[lent]
        charged = routing.lender_anywhere(routing.offer_stock[offers], needs)
        return needs, (charged, elements), (offers, np.zeros_like(elements))
    stocks, needs, elements = _on_the_same_node(routing)
    owned = routing.offer_stock * routing.ranks + routing.offer_rank
    lacks = count_matches(stocks * routing.ranks + routing.need_rank[needs], owned) == 0
    charged, lenders = routing.lender_anywhere(stocks, needs), routing.lender(stocks, needs)
    return needs, (charged, elements), (lenders, elements * lacks)


def _turns(routing: Routing) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Offers with as many replicas, their keys, and keys for the needs that they are to serve."""
    stocks = routing.offer_stock[routing.lending_offers]
    replica, replicas = places(stocks), routing.stock_replicas[stocks]
    for count in set(replicas.tolist()):
        offers = routing.lending_offers[replicas == count]
        offer_keys, need_keys = routing.offer_channel[offers], routing.need_channel
        if count > 1:
            offer_keys = offer_keys * count + replica[replicas == count]
            need_keys = need_keys * count + routing.need_ticket % count
        yield offers, offer_keys, need_keys


def _from_anywhere(routing: Routing) -> Ints:
    flow = np.zeros((2, 2, routing.ranks), np.int64)
    for measure, amounts in enumerate(routing.lent_to_needs):
        np.add.at(flow[measure, RECEIVED], routing.need_rank, amounts)
    for offers, offer_keys, need_keys in _turns(routing):
        totals = overlap_totals(
            *(routing.source, routing.offer_row[offers], offer_keys),
            *(routing.target, routing.need_row, need_keys),
        )
        for measure, amounts in enumerate(totals):
            np.add.at(flow[measure, SENT], routing.offer_rank[offers], amounts)
    return flow


def _on_the_same_node(routing: Routing) -> tuple[Ints, Ints, Ints]:
    """Each stock on loan and need that overlap and share a node, with the elements."""
    offer_node = routing.node[routing.offer_rank]
    offers = firsts(key(routing.offer_stock, offer_node))
    offers = offers[routing.stock_replicas[routing.offer_stock[offers]] > 0]
    left, needs = join(
        *shared_keys(
            [routing.offer_channel[offers], offer_node[offers]],
            [routing.need_channel, routing.node[routing.need_rank]],
        )
    )
    elements = routing.shared(offers[left], needs)
    meet = elements > 0
    return routing.offer_stock[offers[left[meet]]], needs[meet], elements[meet]


def _flow(routing: Routing, offers: Ints, needs: Ints, elements: Ints) -> Ints:
    ends = routing.offer_rank[offers], routing.need_rank[needs]
    return np.array(
        [[total(end, n, routing.ranks) for end in ends] for n in (elements, elements > 0)]
    )
