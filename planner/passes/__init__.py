"""The list of passes, and the last two of them, which decide how each step is called."""

from collections.abc import Callable, Iterable

from ..candidate import Bucket, Candidate
from ..cost.model import CostModel
from ..search.edges import Stage, named_stages, with_staging
from .chunking import chunk
from .many_tensors import balance_replicas, bucket

Pass = Callable[[Candidate], Candidate]


def collectives(candidate: Candidate) -> Candidate:
    """Give each stage its groups and most specific kind, and fuse pairs into an all_reduce."""
    return candidate.with_buckets(
        bucket._replace(stages=with_staging(named_stages(bucket.edges), bucket.stages[0].staging))
        for bucket in candidate.buckets
    )


def staging(candidate: Candidate) -> Candidate:
    """Reserve scratch for native collectives and aligned packing, if the memory limit allows.

    If it does not, only the stages that need no extra memory for it get full staging.
    """
    full = candidate.with_buckets(map(_with_full_staging, candidate.buckets))
    # Tensors that share a call seldom all have equal pieces, and the room is better spent on them.
    even = full.with_buckets(map(_even_if_it_can, full.buckets)) if len(full.tensors) == 1 else full
    for roomy in (even, full):
        if roomy.estimate.fits:
            return roomy
    return candidate.with_buckets(
        _where_free(bucket, candidate.model) for bucket in candidate.buckets
    )


def _with_full_staging(bucket: Bucket) -> Bucket:
    return bucket._replace(stages=with_staging(bucket.stages, "full"))


def _even_if_it_can(bucket: Bucket) -> Bucket:
    """Give even staging to each all_to_all of equal pieces, which is then called without sizes."""

    def staged(stage: Stage) -> Stage:
        is_even = stage.kind == "all_to_all" and stage.move and stage.move.has_equal_pieces
        return stage._replace(staging="even") if is_even else stage

    return bucket if bucket.chunks else bucket._replace(stages=tuple(map(staged, bucket.stages)))


def _where_free(minimal: Bucket, model: CostModel) -> Bucket:
    """Give full staging to those stages of a bucket for which it takes no extra scratch."""
    full, stages = _with_full_staging(minimal), list(minimal.stages)
    for number, pair in enumerate(zip(minimal.operations(), full.operations(), strict=True)):
        if all((model.scratch(b) <= model.scratch(a)).all() for a, b in zip(*pair, strict=True)):
            stages[number] = full.stages[number]
    return minimal._replace(stages=tuple(stages))


PASSES: tuple[Pass, ...] = (balance_replicas, chunk, bucket, collectives, staging)


def run_passes(candidate: Candidate, passes: Iterable[Pass] = PASSES) -> Candidate:
    """Apply passes in order. Each takes a valid candidate and returns another."""
    for apply in passes:
        candidate = apply(candidate)
    return candidate
