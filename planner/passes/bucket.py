"""The pass that gives several tensors their phases."""

from collections import defaultdict

import numpy as np

from ...ir.geometry.columns import Ints
from ...ir.limits import MAX_PHASES, at_most
from ..candidate import Bucket, Candidate
from ..cost.model import CostModel
from ..search.stages import price_route


def bucket(candidate: Candidate) -> Candidate:
    """Start each tensor with the one before it, or as much later as its scratch needs.

    Tensors come interleaved, so that the ranks of every problem are busy throughout.
    """
    if len(candidate.tensors) == 1:
        return candidate
    model = candidate.model
    demands = {id(old): _scratch_by_phase(old, model) for old in candidate.buckets}
    used: dict[int, Ints] = defaultdict(lambda: np.zeros(model.ranks, np.int64))
    filled: dict[tuple[int, int], tuple[Bucket, list[str]]] = {}
    start = 0
    for name, old in candidate.interleaved():
        demand, peak = demands[id(old)]
        room = max(candidate.phase_bytes, peak)
        while any((used[phase] + own).max() > room for phase, own in enumerate(demand, start)):
            used.pop(start)
            start += 1
        at_most(start + len(demand), MAX_PHASES, "The number of phases", "raise the memory limit")
        for phase, own in enumerate(demand, start):
            used[phase] += own
        filled.setdefault((start, id(old)), (old, []))[1].append(name)
    return candidate.with_buckets(
        old._replace(names=tuple(names), start=start) for (start, _), (old, names) in filled.items()
    )


def _scratch_by_phase(bucket: Bucket, model: CostModel) -> tuple[list[Ints], int]:
    """Return what one tensor needs on each rank in each of its phases, and the most of that."""
    estimate = price_route(bucket.stages, bucket.chunks, model)
    each = list(estimate.own_scratch())
    pairs = zip(estimate.intervals, each, strict=True)
    by_phase = [own for interval, own in pairs for _ in range(interval.start, interval.stop)]
    return by_phase, max(int(own.max()) for own in each)
