"""The pass that makes replicas take turns over a model's tensors."""

from collections import defaultdict

import numpy as np

from ...ir.geometry.columns import Floats
from ...ir.routing import routing_of
from ..candidate import Candidate
from ..cost.model import CostModel
from ..cost.traffic import SENT
from ..cost.volume import Volume
from ..search.edges import Edge, Edges
from ..search.stages import stages_of

# Pricing a rotation takes time in proportion to the ranks.
_RANKS_TO_PRICE = 50_000
_FEWEST_ROTATIONS, _MOST_ROTATIONS = 4, 32


def balance_replicas(candidate: Candidate) -> Candidate:
    """Start each tensor at the replica that evens out the bytes sent so far."""
    if len(candidate.tensors) == 1:
        return candidate
    model = candidate.model
    choices = {id(b): candidate.cached(_rotations, b.edges, model) for b in candidate.buckets}
    sent = np.zeros(model.ranks)
    chosen: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, bucket in candidate.interleaved():
        _, sending = choices[id(bucket)]
        # The least sum of squares is the most even load.
        best = int(np.square(sent + sending).sum(axis=1).argmin())
        sent += sending[best]
        chosen[id(bucket), best].append(name)
    return candidate.with_buckets(
        bucket._replace(names=tuple(names), stages=stages_of(edges, model))
        for bucket in candidate.buckets
        for number, edges in enumerate(choices[id(bucket)][0])
        if (names := chosen.get((id(bucket), number)))
    )


def _rotations(edges: Edges, model: CostModel) -> tuple[list[Edges], Floats]:
    """Return a route from several starting replicas, and what each makes every rank send."""
    replicas = max(int(edge.volume.routing.sender_counts.max(initial=1)) for edge in edges)
    most = min(max(_RANKS_TO_PRICE // model.ranks, _FEWEST_ROTATIONS), _MOST_ROTATIONS)
    routes = [edges]
    for rotation in range(0, replicas, -(-replicas // most))[1:]:
        turned = tuple(rotated(edge, rotation) for edge in edges)
        pairs = zip(turned, edges, strict=True)
        if all(np.array_equal(a.volume.sent, b.volume.sent) for a, b in pairs):
            break
        routes.append(turned)
    sending = [
        sum(model.padded(edge.volume.bytes[:, SENT].sum(axis=0)) for edge in route)
        for route in routes
    ]
    return routes, np.array(sending, float)


def rotated(edge: Edge, rotation: int) -> Edge:
    """Return the edge whose receivers start at another replica."""
    volume, old = edge.volume, edge.volume.routing
    if old.sender_counts.max(initial=1) < 2:
        return edge
    routing = routing_of(
        old.source, old.target, volume.input_dtype, old.groups, old.nodes, rotation
    )
    rotated = Volume(routing, volume.input_dtype, volume.output_dtype, order=volume.order)
    return Edge(edge.source, edge.target, rotated)
