"""Reads nvmath's block-cyclic and replicated distributions, without loading nvmath."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import ShardplanError
from .mesh import Mesh


class Distribution(NamedTuple):
    """A grid with an axis of replicas and then one for each dim. Its fields are JSON values.

    `ranks` fill it row-major, from the process that has the first block. Without `blocks`, each
    process has one block. A fully replicated grid has no axis for any dim.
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
        """Return the shape that some ranks' local shapes add up to."""
        places = np.array(np.unravel_index(np.argsort(self.ranks), self.grid))[1:].T.tolist()
        if any(len(places[0]) not in (0, len(shape)) for shape in shapes.values()):
            raise ShardplanError(
                f"The process grid {tuple(self.grid[1:])} does not fit the local shapes; "
                "give it an axis for each dim."
            )
        if not places[0]:
            return tuple(next(iter(shapes.values())))
        return tuple(
            sum({places[rank][dim]: shape[dim] for rank, shape in shapes.items()}.values())
            for dim in range(len(places[0]))
        )


def read_distribution(value: Any, ranks: int) -> Distribution | None:
    """Read BlockCyclic, BlockNonCyclic, or FullyReplicated over so many ranks. Else give None."""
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
    if sorted(processes.flat) != list(range(processes.size)) or len(value.first_process) != len(
        grid.shape
    ):
        raise ShardplanError(
            f"{value} is malformed; list each rank once, and give first_process an index for "
            "each axis."
        )
    for axis, first in enumerate(value.first_process, 1):
        processes = np.roll(processes, -first, axis)
    blocks = value.block_sizes and list(value.block_sizes)
    return Distribution(list(shape), processes.ravel().tolist(), blocks)
