"""The pass that names each step's collective, in the smallest groups that carry its traffic."""

from ..candidate import Candidate
from ..search.stages import named_stages, with_staging


def collectives(candidate: Candidate) -> Candidate:
    """Give each stage its groups and most specific kind, and fuse pairs into an all_reduce."""
    return candidate.with_buckets(
        bucket._replace(stages=with_staging(named_stages(bucket.edges), bucket.stages[0].staging))
        for bucket in candidate.buckets
    )
