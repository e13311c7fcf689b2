"""The pass that makes room in scratch for native collectives and aligned packing."""

from ..candidate import Bucket, Candidate
from ..cost.model import CostModel
from ..search.stages import with_staging


def staging(candidate: Candidate) -> Candidate:
    """Give every stage full staging if the memory limit allows, else those where it is free."""
    full = candidate.with_buckets(map(_with_full_staging, candidate.buckets))
    if full.estimate.fits:
        return full
    return candidate.with_buckets(
        _where_free(bucket, candidate.model) for bucket in candidate.buckets
    )


def _with_full_staging(bucket: Bucket) -> Bucket:
    return bucket._replace(stages=with_staging(bucket.stages, "full"))


def _where_free(minimal: Bucket, model: CostModel) -> Bucket:
    full, stages = _with_full_staging(minimal), list(minimal.stages)
    for number, pair in enumerate(zip(minimal.operations(), full.operations(), strict=True)):
        if all((model.scratch(b) <= model.scratch(a)).all() for a, b in zip(*pair, strict=True)):
            stages[number] = full.stages[number]
    return minimal._replace(stages=tuple(stages))
