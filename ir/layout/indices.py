"""Reads the lists of indices that `Layout.from_indices` takes."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..caches import cached
from ..errors import ShardplanError, brief, whole_number, whole_numbers
from ..geometry.columns import ints
from ..geometry.grids import Runs, table_of_runs
from ..geometry.shard_table import ShardTable
from .mesh import check_rank_numbers


def read_dim(dim: object, shape: tuple[int, ...]) -> int:
    """Return a caller's dim counted from the front, or raise if the shape lacks it."""
    if isinstance(dim, bool) or not isinstance(dim, int | np.integer):
        raise ShardplanError(f"The dim {brief(dim)} is not an integer; give one such as 0.")
    if not -len(shape) <= dim < len(shape):
        raise ShardplanError(f"Shape {shape} has no dim {dim}; name one that it has.")
    return int(dim) % len(shape)


def read_indices(indices: object, extent: int) -> dict[int, tuple[int, ...]]:
    """Validate a caller's {rank: indices} for a dim of size `extent`, and sort it by rank."""
    if not isinstance(indices, Mapping) or not indices:
        raise ShardplanError(
            f"The indices {brief(indices)} name no rank; write {{rank: [index, ...]}}."
        )
    read = {}
    for key, listed in indices.items():
        rank = whole_number(key, "A rank among the indices")
        plain = listed.tolist() if hasattr(listed, "tolist") else listed
        read[rank] = whole_numbers(plain, f"The list of rank {rank}")
        if (highest := max(read[rank], default=-1)) >= extent:
            raise ShardplanError(
                f"Rank {rank} lists index {highest}, but the dim has size {extent}; "
                "give the shape of the whole tensor, and count from 0."
            )
    check_rank_numbers(list(read))
    return dict(sorted(read.items()))


@cached(64)  # layers often share a map, and one move's target is the next one's source
def table_of_indices(
    shape: tuple[int, ...], listed: tuple[tuple[int, tuple[int, ...]], ...], dim: int
) -> ShardTable:
    """Build the shard table in which each rank stacks the slices that it lists along `dim`."""
    indices = dict(listed)
    runs: list[list[Runs]] = [[[(0, extent)] if extent else []] for extent in shape]
    runs[dim] = list(map(_as_runs, indices.values()))
    choices = np.zeros((len(indices), len(shape)), np.int64)
    choices[:, dim] = np.arange(len(indices))
    return table_of_runs(shape, ints(list(indices)), runs, choices)


def _as_runs(indices: Sequence[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for index in indices:
        start = runs.pop()[0] if runs and runs[-1][1] == index else index
        runs.append((start, index + 1))
    return runs
