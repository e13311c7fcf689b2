"""The passes for plans of many tensors, which choose each tensor's replica and its start phase."""

from collections import defaultdict

import numpy as np

from ...ir.geometry.columns import Floats, Ints
from ...ir.limits import MAX_PHASES, at_most
from ...ir.routing import routing_of
from ..candidate import Bucket, Candidate
from ..cost.model import CostModel
from ..cost.volume import SENT, Volume
from ..search.edges import Edge, Edges, price_route, stages_of
from .pacing import paced


def bucket(candidate: Candidate) -> Candidate:
    """Give each tensor its start phase, filling each phase up to `phase_bytes` of scratch.

    Tensors of different problems are interleaved, so that the ranks of each are busy throughout.
    """
    if len(candidate.tensors) == 1:
        return candidate
    if candidate.pace:
        return paced(candidate, candidate.pace)
    model = candidate.model
    demands = {id(old): _scratch_by_phase(old, model) for old in candidate.buckets}
    used: dict[int, Ints] = defaultdict(lambda: np.zeros(model.ranks, np.int64))
    filled: dict[tuple[int, int], tuple[Bucket, list[str]]] = {}
    start = 0
    for name, old in candidate.interleaved():
        demand, peak = demands[id(old)]
        room = max(candidate.phase_bytes, peak)
        while any(
            (used[phase] + scratch).max() > room for phase, scratch in enumerate(demand, start)
        ):
            used.pop(start)
            start += 1
        at_most(start + len(demand), MAX_PHASES, "The number of phases", "raise the memory limit")
        for phase, scratch in enumerate(demand, start):
            used[phase] += scratch
        filled.setdefault((start, id(old)), (old, []))[1].append(name)
    return candidate.with_buckets(
        old._replace(names=tuple(names), start=start) for (start, _), (old, names) in filled.items()
    )


def _scratch_by_phase(bucket: Bucket, model: CostModel) -> tuple[list[Ints], int]:
    """Return one tensor's scratch on each rank in each of its phases, and the peak."""
    estimate = price_route(bucket.stages, bucket.chunks, model)
    each = list(estimate.scratch_without_overlap())
    pairs = zip(estimate.intervals, each, strict=True)
    by_phase = [
        scratch for interval, scratch in pairs for _ in range(interval.start, interval.stop)
    ]
    return by_phase, max(int(scratch.max()) for scratch in each)


# Pricing a rotation takes time in proportion to the ranks.
_RANKS_TO_PRICE = 50_000
_FEWEST_ROTATIONS, _MOST_ROTATIONS = 4, 32


def balance_replicas(candidate: Candidate) -> Candidate:
    """Choose which replica each tensor is read from first, so that all send equally much."""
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
    """Return variants of a route that start at different replicas, and each rank's sent bytes."""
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
    """Return a copy of an edge whose receivers start their round-robin at replica `rotation`."""
    volume, old = edge.volume, edge.volume.routing
    if old.sender_counts.max(initial=1) < 2:
        return edge
    routing = routing_of(
        old.source, old.target, volume.input_dtype, old.groups, old.nodes, rotation
    )
    rotated = Volume(routing, volume.input_dtype, volume.output_dtype, order=volume.order)
    return Edge(edge.source, edge.target, rotated)
