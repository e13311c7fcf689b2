"""Sharding specs: layouts on a mesh, in a form that is cheap to vary."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.geometry.columns import Ints, ints
from ...ir.layout.layout import Layout, Nesting, layout_on, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Balanced, Partial, Placement, Replicate, Shard, Split
from ...ir.nodes import NodeMap, node_of
from .derived import dim_to_split


class Spec(NamedTuple):
    """A mesh layout without its shard table."""

    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]
    nesting: Nesting

    @staticmethod
    def of(layout: Layout) -> "Spec":
        assert layout.mesh is not None
        return Spec(layout.shape, layout.mesh, placements_of(layout), nesting_of(layout))

    def layout(self) -> Layout | None:
        """Build the layout, or return None where chosen sizes no longer fit their nesting."""
        try:
            return layout_on(self.shape, self.mesh, self.placements, self.nesting)
        except ShardplanError:
            return None

    def axes(self, kind: type[Placement]) -> list[int]:
        """List the axes of more than one rank that have a kind of placement."""
        placed = enumerate(self.placements)
        return [axis for axis, p in placed if isinstance(p, kind) and self.mesh.shape[axis] > 1]

    def extents(self) -> list[int]:
        """Return the shape of the largest shard, if every split is even."""
        parts = (math.prod(self.mesh.shape[axis] for axis in axes) for axes in self.nesting)
        return [-(-extent // n) for extent, n in zip(self.shape, parts, strict=True)]

    def placed(self, axis: int, placement: Placement) -> "Spec":
        """Return the spec with another placement on one axis. A split nests inside all others."""
        nesting = [tuple(a for a in axes if a != axis) for axes in self.nesting]
        if isinstance(placement, Split):
            nesting[placement.dim] += (axis,)
        placements = (*self.placements[:axis], placement, *self.placements[axis + 1 :])
        return self._replace(placements=placements, nesting=tuple(nesting))

    def spread(self, axes: Iterable[int]) -> "Spec":
        """Return the spec with each of `axes` splitting the shards further."""
        spec = self
        for axis in axes if self.shape else ():
            dim = dim_to_split(spec.extents(), self.mesh.shape[axis])
            spec = spec.placed(axis, Shard(dim))
        return spec

    def factored(self, factors: Sequence[tuple[int, ...]]) -> "Spec":
        """Return the spec on the same ranks, with each axis as several of these sizes."""
        origin = [axis for axis, sizes in enumerate(factors) for _ in sizes]
        if len(origin) == len(factors):
            return self
        placements = tuple(self.placements[axis] for axis in origin)
        nesting = tuple(
            tuple(new for axis in axes for new, old in enumerate(origin) if old == axis)
            for axes in self.nesting
        )
        shape = [size for sizes in factors for size in sizes]
        return Spec(self.shape, Mesh(shape, ranks=self.mesh.ranks), placements, nesting)

    def local_axes(self, nodes: NodeMap | None) -> list[int]:
        """List the axes along which ranks share a node."""
        node = nodes_on(self.mesh, nodes)
        return [axis for axis in range(node.ndim) if _is_local(node, axis)]


def replicated(layout: Layout) -> Layout:
    """Return the whole tensor on each of a layout's ranks."""
    return Layout(layout.shape, Mesh([len(layout.ranks)], ranks=layout.ranks), "R")


def factors_of(specs: Sequence[Spec], nodes: NodeMap | None, widest: int) -> list[tuple[int, ...]]:
    """Choose how to factor each axis of a mesh: at the edge of a node, and if above `widest`."""
    mesh = specs[0].mesh
    if nodes is None and max(mesh.shape) <= widest:
        return [(size,) for size in mesh.shape]
    node, factors = nodes_on(mesh, nodes), []
    for axis, size in enumerate(mesh.shape):
        sizes: tuple[int, ...] = (size,)
        if all(_can_factor(spec.placements[axis]) for spec in specs):
            sizes = tuple(f for part in _at_node_edge(node, axis) for f in _halved(part, widest))
        factors.append(sizes)
    return factors


def _can_factor(placement: Placement) -> bool:
    if isinstance(placement, Partial):
        return placement.weights is None
    if isinstance(placement, Shard):
        return placement.sizes is None
    return isinstance(placement, Replicate | Balanced)


def nodes_on(mesh: Mesh, nodes: NodeMap | None) -> Ints:
    """Return each rank's node, in the shape of the mesh."""
    ranks = ints(mesh.ranks)
    return node_of(nodes, int(ranks.max()) + 1)[ranks].reshape(mesh.shape)


def _is_local(node: Ints, axis: int) -> bool:
    return not np.ptp(node, axis=axis).any()


def _divisors(size: int) -> list[int]:
    small = [n for n in range(2, math.isqrt(size) + 1) if size % n == 0]
    return sorted({*small, *(size // n for n in small)})


def _at_node_edge(node: Ints, axis: int) -> tuple[int, ...]:
    """Factor an axis into one that stays inside nodes and one that crosses them, if it can be."""
    size = node.shape[axis]
    if not _is_local(node, axis):
        line = np.moveaxis(node, axis, -1).reshape(-1, size)
        most = int((line[0] == line[0, 0]).sum())
        for near in reversed([n for n in _divisors(size) if n <= most]):
            if _is_local(line.reshape(-1, near), 1):
                return size // near, near
            if _is_local(line.reshape(len(line), near, -1), 1):
                return near, size // near
    return (size,)


def _halved(size: int, widest: int) -> tuple[int, ...]:
    """Factor a size above `widest` into two that are about equal."""
    inner = [n for n in _divisors(size) if n * n <= size] if size > widest else []
    return (size // inner[-1], inner[-1]) if inner else (size,)


def cut_evenly(mesh: Mesh, axes: Sequence[int], parts: int) -> list[int]:
    """Choose where to cut a list of axes so that each part spans about as many ranks."""
    if len(axes) < parts:
        return []
    width = np.log([mesh.shape[axis] for axis in axes]).cumsum()
    nearest = (np.abs(width[:-1] - width[-1] * n / parts).argmin() for n in range(1, parts))
    return sorted({int(cut) + 1 for cut in nearest})
