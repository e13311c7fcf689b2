"""What each rank sends, receives and keeps under a routing, without listing pairs of ranks."""

from dataclasses import dataclass

import numpy as np

from ..ir.overlap import overlap_totals
from ..ir.routing import Routing
from ..ir.tables import Ints, join, places, shared_keys, total


@dataclass(frozen=True)
class Flow:
    """Elements that each rank sends and receives, and in how many pieces."""

    sent: Ints
    received: Ints
    sends: Ints
    receives: Ints


def all_traffic(routing: Routing) -> Flow:
    """Every need is first charged to its lenders; what ranks serve themselves is then refunded."""
    sent, sends = np.zeros((2, routing.ranks), np.int64)
    for offers, offer_keys, need_keys in _lanes(routing):
        elements, pieces = overlap_totals(
            *(routing.source, routing.offer_row[offers], offer_keys),
            *(routing.target, routing.need_row, need_keys),
        )
        sent += total(routing.offer_rank[offers], elements, routing.ranks)
        sends += total(routing.offer_rank[offers], pieces, routing.ranks)
    received, receives = (total(routing.need_rank, n, routing.ranks) for n in routing.lent_to_needs)
    refund = _flow(routing, *_self_served(routing))
    return _less(Flow(sent, received, sends, receives), refund)


def traffic_between_nodes(routing: Routing, everything: Flow, node: Ints) -> Flow:
    """All traffic less that within nodes, where pairs are few enough to list."""
    for offers, offer_keys, need_keys in _lanes(routing):
        left, needs = join(
            *shared_keys(
                [offer_keys, node[routing.offer_rank[offers]]], [need_keys, node[routing.need_rank]]
            )
        )
        inside = _flow(routing, offers[left], needs, routing.shared(offers[left], needs))
        everything = _less(everything, inside)
    lenders, needs, elements = _self_served(routing)
    same_node = node[routing.offer_rank[lenders]] == node[routing.need_rank[needs]]
    refunded_twice = _flow(routing, lenders[same_node], needs[same_node], elements[same_node])
    return _less(everything, refunded_twice, sign=-1)


def kept(routing: Routing) -> Ints:
    offers, _, elements = routing.at_home
    return total(routing.offer_rank[offers], elements, routing.ranks)


def _lanes(routing: Routing) -> list[tuple[Ints, Ints, Ints]]:
    """For each replica count: its offers, and keys that match them to the needs they serve."""
    stocks = routing.offer_stock[routing.lending_offers]
    replica, replicas = places(stocks), routing.stock_replicas[stocks]
    lanes = []
    for count in np.unique(replicas).tolist():
        offers = routing.lending_offers[replicas == count]
        tickets = routing.need_ticket % count if count > 1 else np.zeros_like(routing.need_row)
        keys = shared_keys(
            [routing.offer_channel[offers], replica[replicas == count]],
            [routing.need_channel, tickets],
        )
        lanes.append((offers, *keys))
    return lanes


def _self_served(routing: Routing) -> tuple[Ints, Ints, Ints]:
    """Pieces that a rank has itself: the offer that was charged, the need, and the elements."""
    offers, needs, elements = routing.at_home
    stocks = routing.offer_stock[offers]
    on_loan = routing.stock_replicas[stocks] > 0
    return routing.lender(stocks[on_loan], needs[on_loan]), needs[on_loan], elements[on_loan]


def _flow(routing: Routing, offers: Ints, needs: Ints, elements: Ints) -> Flow:
    ends = routing.offer_rank[offers], routing.need_rank[needs]
    return Flow(*(total(end, n, routing.ranks) for n in (elements, elements > 0) for end in ends))


def _less(a: Flow, b: Flow, sign: int = 1) -> Flow:
    return Flow(*(x - sign * y for x, y in zip(vars(a).values(), vars(b).values(), strict=True)))
