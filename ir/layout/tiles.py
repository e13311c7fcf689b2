"""Tile assignments, which are what the shardings of XLA and JAX mean, as placements on a mesh."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from ..errors import ShardplanError
from ..geometry.columns import Ints
from .mesh import Mesh


class Tiles:
    """XLA's tile assignment: a grid of devices that says which tile of a tensor each holds.

    The grid has an axis for each tensor dim, then one for summands and one for replicas. Device `n`
    is the `n`-th rank of a mesh, and `bound` is the highest device plus one. Tile sizes are rounded
    up, so the last tiles may be smaller or empty.
    """

    def __init__(self, devices: Ints) -> None:
        self.devices, self.bound = devices, int(devices.max()) + 1

    def _coordinates(self) -> Ints:
        """Return each device's coordinates in the grid, as an array indexed by (axis, device)."""
        return np.array(np.unravel_index(self.devices.ravel().argsort(), self.devices.shape))

    def strides(self) -> set[int]:
        """Return the axis strides that a row-major mesh needs to express this assignment."""
        if self.bound != self.devices.size:
            return {1, self.bound}
        on_grid, strides = self._coordinates(), [1]
        while strides[-1] < self.bound:
            line = on_grid[:, :: strides[-1]] - on_grid[:, :1]
            is_straight = (line == line[:, 1:2] * np.arange(line.shape[1])).all(axis=0)
            strides.append(strides[-1] * int(is_straight.cumprod().sum()))
            if self.bound % strides[-1]:
                return {1, self.bound}
        return set(strides)

    def on(self, mesh: Mesh, shape: Sequence[int]) -> tuple[Mesh, str]:
        """Convert to (mesh, placements).

        The given mesh is kept if placements on its axes can express the tiles. Otherwise the result
        is a new mesh over the same ranks, shaped like the grid of tiles.
        """
        *counts, _, _ = self.devices.shape
        if counts and len(counts) != len(shape):
            raise ShardplanError(
                f"The sharding tiles {len(counts)} dims, but shape {tuple(shape)} has "
                f"{len(shape)}; give the shape of the whole tensor."
            )
        if self.bound > len(mesh.ranks):
            raise ShardplanError(
                f"The sharding uses device {self.bound - 1}, but mesh {mesh.shape} has only "
                f"{len(mesh.ranks)} ranks; give a larger mesh, or none."
            )
        if self.devices.size == len(mesh.ranks) and (found := self._along_axes(mesh, shape)):
            return mesh, found
        words = [*(f"S({dim})" for dim in range(len(counts))), "P", "R"]
        axes = [pair for pair in zip(self.devices.shape, words, strict=True) if pair[0] > 1]
        sizes, placements = zip(*axes or [(1, "R")], strict=True)
        ranks = np.array(mesh.ranks)[self.devices.ravel()].tolist()
        return Mesh(sizes, ranks=ranks), ",".join(placements)

    def _along_axes(self, mesh: Mesh, shape: Sequence[int]) -> str | None:
        """Return the placements on `mesh` that give these tiles, or None if there are none."""
        on_grid = self._coordinates()[:-1]  # replicas may be in any order
        rebuilt, on_mesh = np.zeros_like(on_grid), np.indices(mesh.shape)
        steps: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for axis, size in enumerate(mesh.shape):
            step = on_grid[:, math.prod(mesh.shape[axis + 1 :]) * (size > 1)]
            if step.any():
                dim = int(step.argmax())
                rebuilt[dim] += step[dim] * on_mesh[axis].ravel()
                steps[dim].append((int(step[dim]), axis))
        if not np.array_equal(rebuilt, on_grid):
            return None
        words = ["R"] * len(mesh.shape)
        for dim, axes in steps.items():
            is_sum = dim == len(on_grid) - 1
            if not is_sum and len(axes) > 1 and shape[dim] % self.devices.shape[dim]:
                return None  # XLA rounds tile sizes up once, but nested splits round at each axis
            for depth, (_, axis) in enumerate(sorted(axes, reverse=True)):
                words[axis] = "P" if is_sum else f"S({dim})[{depth}]"
        return ",".join(words)


def mesh_shape_for(assignments: Iterable[Tiles]) -> tuple[int, ...] | None:
    """Return a mesh shape on which all the assignments can be expressed, or None."""
    strides = sorted(set().union(*(tiles.strides() for tiles in assignments)), reverse=True)
    if not strides or any(outer % inner for outer, inner in pairwise(strides)):
        return None
    return tuple(outer // inner for outer, inner in pairwise(strides)) or (1,)
