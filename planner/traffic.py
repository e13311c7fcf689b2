"""What each rank sends and receives under a routing, without listing pairs of ranks."""

import numpy as np

from ..ir.overlap import overlap_totals
from ..ir.routing import Routing
from ..ir.tables import Ints, count_matches, firsts, join, key, places, shared_keys, total

# The axes of a traffic array, before the last, which is the rank.
NEAR, FAR = 0, 1
ELEMENTS, PIECES = 0, 1
SENT, RECEIVED = 0, 1


def traffic(routing: Routing) -> Ints:
    """Every need is first charged to a lender anywhere. The few that are served from closer by,
    on their own rank or node, are then listed and put right.
    """
    charged = _from_anywhere(routing)
    if routing.nodes is None:
        offers, needs, elements = routing.at_home
        stocks = routing.offer_stock[offers]
        lent = routing.stock_replicas[stocks] > 0
        lenders = routing.lender_anywhere(stocks[lent], needs[lent])
        near = charged - _flow(routing, lenders, needs[lent], elements[lent])
        return np.array([near, np.zeros_like(near)])

    stocks, needs, elements = _on_the_same_node(routing)
    charged -= _flow(routing, routing.lender_anywhere(stocks, needs), needs, elements)
    owned = routing.offer_stock * routing.ranks + routing.offer_rank
    elements = elements * (
        count_matches(stocks * routing.ranks + routing.need_rank[needs], owned) == 0
    )
    lenders = routing.lender(stocks, needs)
    inside = routing.node[routing.offer_rank[lenders]] == routing.node[routing.need_rank[needs]]
    near, far = (_flow(routing, lenders, needs, elements * side) for side in (inside, ~inside))
    return np.array([near, charged + far])


def _from_anywhere(routing: Routing) -> Ints:
    flow = np.zeros((2, 2, routing.ranks), np.int64)
    for measure, amounts in enumerate(routing.lent_to_needs):
        np.add.at(flow[measure, RECEIVED], routing.need_rank, amounts)
    stocks = routing.offer_stock[routing.lending_offers]
    replica, replicas = places(stocks), routing.stock_replicas[stocks]
    for count in set(replicas.tolist()):
        offers = routing.lending_offers[replicas == count]
        offer_keys, need_keys = routing.offer_channel[offers], routing.need_channel
        if count > 1:
            offer_keys = offer_keys * count + replica[replicas == count]
            need_keys = need_keys * count + routing.need_ticket % count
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
