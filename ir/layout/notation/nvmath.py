"""Reads nvmath's block-cyclic and replicated distributions, without loading nvmath."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...errors import ShardplanError
from ..mesh import Mesh


class NvmathDistribution(Protocol):
    """One of nvmath's distributions, such as Slab or BlockCyclic."""

    @property
    def ndim(self) -> int | None: ...


class Distribution(NamedTuple):
    """An nvmath distribution as plain values that can be sent between ranks.

    `grid` is the process grid: an axis of replicas, then an axis for each tensor dim (none if fully
    replicated). `ranks` fills it row-major, starting at the process with the first block. `blocks`
    has each dim's block size, or is None if each process holds a single block.
    """

    grid: list[int]
    ranks: list[int]
    blocks: list[int] | None

    def check_size(self, ranks: int) -> None:
        if ranks != len(self.ranks):
            raise ShardplanError(
                f"The distribution is for {len(self.ranks)} ranks, not {ranks}; "
                "use the ranks with which nvmath was initialized."
            )

    def on(self, shape: Sequence[int], ranks: Sequence[int]) -> tuple[Mesh, str]:
        """Return the mesh and placements for a tensor, where nvmath's rank i is `ranks[i]`."""
        replicas, *grid = self.grid
        self.check_size(len(ranks))
        if grid and len(grid) != len(shape):
            raise ShardplanError(
                f"The process grid {tuple(grid)} does not fit shape {tuple(shape)}; "
                "give it an axis for each dim."
            )
        axes = [(replicas, "R")]
        for dim, parts in enumerate(grid):
            if self.blocks is None and shape[dim] % parts:
                raise ShardplanError(
                    f"Shape {tuple(shape)} does not divide over the process grid {tuple(grid)}, "
                    "which nvmath needs to infer block sizes; give BlockCyclic its block sizes."
                )
            axes.append((parts, f"C({dim},{self.blocks[dim]})" if self.blocks else f"S({dim})"))
        sizes, words = zip(*([axis for axis in axes if axis[0] > 1] or axes[:1]), strict=True)
        return Mesh(sizes, ranks=[ranks[rank] for rank in self.ranks]), ",".join(words)

    def whole_shape(self, shapes: Mapping[int, Sequence[int]]) -> tuple[int, ...]:
        """Return the shape of the whole tensor, given {rank: local shape}."""
        coords = np.array(np.unravel_index(np.argsort(self.ranks), self.grid))[1:].T.tolist()
        if any(len(coords[0]) not in (0, len(shape)) for shape in shapes.values()):
            raise ShardplanError(
                f"The process grid {tuple(self.grid[1:])} does not fit the local shapes; "
                "give it an axis for each dim."
            )
        if not coords[0]:
            return tuple(next(iter(shapes.values())))
        return tuple(
            sum({coords[rank][dim]: shape[dim] for rank, shape in shapes.items()}.values())
            for dim in range(len(coords[0]))
        )


def read_distribution(value: Any, ranks: int) -> Distribution | None:
    """Convert nvmath's BlockCyclic, BlockNonCyclic or FullyReplicated, or else return None.

    `ranks` is the number of ranks, which FullyReplicated does not state.
    """
    nvmath = sys.modules.get("nvmath.distributed.distribution")
    if isinstance(value, getattr(nvmath, "FullyReplicated", ())):
        return Distribution([ranks], list(range(ranks)), None)
    if not (nvmath and isinstance(value, nvmath.BlockCyclic)):
        return None
    grid = value.process_grid
    replicas = getattr(grid, "replication_factor", 1)
    shape = replicas, *map(int, grid.shape)
    if grid.process_array is not None:
        processes = np.reshape(grid.process_array, shape)
    elif grid.layout == nvmath.ProcessGrid.Layout.COL_MAJOR:
        # Replicas vary slowest in both orders.
        columns = np.arange(math.prod(shape)).reshape((*shape[1:], replicas), order="F")
        processes = np.moveaxis(columns, -1, 0)
    else:
        processes = np.arange(math.prod(shape)).reshape(shape)
    lists_each_rank = sorted(processes.flat) == list(range(processes.size))
    if not lists_each_rank or len(value.first_process) != len(grid.shape):
        raise ShardplanError(
            f"{value} is malformed; list each rank once, and give first_process an index for "
            "each axis."
        )
    for axis, first in enumerate(value.first_process, 1):
        processes = np.roll(processes, -first, axis)
    blocks = value.block_sizes and list(value.block_sizes)
    return Distribution(list(shape), processes.ravel().tolist(), blocks)
