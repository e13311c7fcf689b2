"""Reads and writes ScaLAPACK's array descriptors, which state a 2-D block-cyclic layout."""

from collections.abc import Iterable, Sequence

import numpy as np

from ...errors import ShardplanError, brief
from ..mesh import Mesh
from ..placements import Cyclic, Placement

_DENSE = 1


def read_descriptor(descriptor: Iterable[int], grid: Mesh) -> tuple[tuple[int, int], Mesh, str]:
    """Return the shape, mesh and placements of a descriptor on its BLACS process grid."""
    _check_grid(grid)
    entries = np.asarray(descriptor)
    if entries.shape != (9,) or entries.dtype.kind not in "iu" or entries[0] != _DENSE:
        raise ShardplanError(
            f"{brief(descriptor)} is not the descriptor of a dense matrix; give its nine "
            "integers, of which the first is 1."
        )
    rows, columns, row_block, column_block, *first = entries[2:8].tolist()
    if not all(0 <= at < size for at, size in zip(first, grid.shape, strict=True)):
        raise ShardplanError(
            f"The descriptor's first process {tuple(first)} is outside the grid {grid.shape}; "
            "give the grid of its context."
        )
    return (rows, columns), _starting_at(grid, first), f"C(0,{row_block}),C(1,{column_block})"


def descriptor_of(
    shape: Sequence[int],
    mesh: Mesh | None,
    placements: Sequence[Placement],
    grid: Mesh,
    context: int,
    local_rows: int,
) -> list[int]:
    """Return the descriptor of a layout, for a rank whose shard has so many rows."""
    _check_grid(grid)
    blocks = [p.block for n, p in enumerate(placements) if isinstance(p, Cyclic) and p.dim == n]
    if mesh is None or not len(shape) == len(placements) == len(blocks) == 2:
        raise ShardplanError(
            "Only a matrix with the placements 'C(0,rows),C(1,columns)' has a descriptor; "
            "move it to such a layout first."
        )
    first = [0, 0]
    if mesh.ranks[0] in grid.ranks:
        first = list(divmod(grid.ranks.index(mesh.ranks[0]), grid.shape[1]))
    if (mesh.shape, mesh.ranks) != (grid.shape, _starting_at(grid, first).ranks):
        raise ShardplanError(
            f"The layout's {mesh} is not the process grid {grid} from any first process; "
            "give the grid of the context."
        )
    return [_DENSE, context, *shape, *blocks, *first, max(local_rows, 1)]


def _check_grid(grid: object) -> None:
    if not isinstance(grid, Mesh) or len(grid.shape) != 2:
        raise ShardplanError(
            f"The process grid {brief(grid)} is not a Mesh of two axes; give Mesh((rows, columns))."
        )


def _starting_at(grid: Mesh, first: Sequence[int]) -> Mesh:
    """Rotate a grid, so that the process that has the first block comes first."""
    ranks = np.roll(np.reshape(grid.ranks, grid.shape), [-at for at in first], (0, 1))
    return Mesh(grid.shape, grid.names, ranks.ravel().tolist())
