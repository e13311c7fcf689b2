"""Layouts on a mesh, in a form that is cheap to vary."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..ir.errors import ShardplanError
from ..ir.geometry.columns import Ints, ints
from ..ir.geometry.index_sets import dim_to_split
from ..ir.layout.layout import Layout, Nesting, nesting_of, placements_of, spell
from ..ir.layout.mesh import Mesh
from ..ir.layout.placements import Balanced, Partial, Placement, Replicate, Shard, Split
from ..ir.nodes import NodeMap, node_of


class Draft(NamedTuple):
    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]
    nesting: Nesting

    @staticmethod
    def of(layout: Layout) -> "Draft":
        assert layout.mesh is not None
        return Draft(layout.shape, layout.mesh, placements_of(layout), nesting_of(layout))

    def layout(self) -> Layout | None:
        """None where chosen sizes no longer fit, as they suit only their own nesting."""
        try:
            return Layout(self.shape, self.mesh, spell(self.placements, self.nesting, self.mesh))
        except ShardplanError:
            return None

    def axes(self, kind: type[Placement]) -> list[int]:
        placed = enumerate(self.placements)
        return [axis for axis, p in placed if isinstance(p, kind) and self.mesh.shape[axis] > 1]

    def extents(self) -> list[int]:
        """About the shape of a shard."""
        parts = (math.prod(self.mesh.shape[axis] for axis in axes) for axes in self.nesting)
        return [-(-extent // n) for extent, n in zip(self.shape, parts, strict=True)]

    def placed(self, axis: int, placement: Placement) -> "Draft":
        """With another placement on one axis. A split nests inside all others."""
        nesting = [tuple(a for a in axes if a != axis) for axes in self.nesting]
        if isinstance(placement, Split):
            nesting[placement.dim] += (axis,)
        placements = (*self.placements[:axis], placement, *self.placements[axis + 1 :])
        return self._replace(placements=placements, nesting=tuple(nesting))

    def spread(self, axes: Iterable[int]) -> "Draft":
        """With each of `axes` splitting the shards further."""
        draft = self
        for axis in axes if self.shape else ():
            dim = dim_to_split(draft.extents(), self.mesh.shape[axis])
            draft = draft.placed(axis, Shard(dim))
        return draft

    def factored(self, factors: Sequence[tuple[int, ...]]) -> "Draft":
        """On the same ranks, with each axis as several of these sizes, all placed as it was."""
        origin = [axis for axis, sizes in enumerate(factors) for _ in sizes]
        if len(origin) == len(factors):
            return self
        placements = tuple(self.placements[axis] for axis in origin)
        nesting = tuple(
            tuple(new for axis in axes for new, old in enumerate(origin) if old == axis)
            for axes in self.nesting
        )
        shape = [size for sizes in factors for size in sizes]
        return Draft(self.shape, Mesh(shape, ranks=self.mesh.ranks), placements, nesting)

    def local_axes(self, nodes: NodeMap | None) -> list[int]:
        """The axes along which ranks share a node."""
        node = nodes_on(self.mesh, nodes)
        return [axis for axis in range(node.ndim) if _is_local(node, axis)]


@lru_cache(maxsize=1024)
def with_partial(layout: Layout, instead: Sequence[Placement]) -> Layout:
    """With each pending axis placed as `instead` has it."""
    if layout.mesh is None:
        return layout
    pairs = zip(placements_of(layout), instead, strict=True)
    placements = tuple(new if isinstance(old, Partial) else old for old, new in pairs)
    changed = Draft.of(layout)._replace(placements=placements).layout()
    assert changed is not None
    return changed


def factors_of(
    drafts: Sequence[Draft], nodes: NodeMap | None, widest: int
) -> list[tuple[int, ...]]:
    """How to factor the axes of the drafts' mesh: at the edge of a node, and if above `widest`."""
    mesh = drafts[0].mesh
    node = nodes_on(mesh, nodes)
    factors = []
    for axis, size in enumerate(mesh.shape):
        sizes: tuple[int, ...] = (size,)
        if all(_can_factor(draft.placements[axis]) for draft in drafts):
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
    ranks = ints(mesh.ranks)
    return node_of(nodes, int(ranks.max()) + 1)[ranks].reshape(mesh.shape)


def _is_local(node: Ints, axis: int) -> bool:
    return not np.ptp(node, axis=axis).any()


def _divisors(size: int) -> list[int]:
    small = [n for n in range(2, math.isqrt(size) + 1) if size % n == 0]
    return sorted({*small, *(size // n for n in small)})


def _at_node_edge(node: Ints, axis: int) -> tuple[int, ...]:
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
    inner = [n for n in _divisors(size) if n * n <= size] if size > widest else []
    return (size // inner[-1], inner[-1]) if inner else (size,)


def cut_evenly(mesh: Mesh, axes: Sequence[int], parts: int) -> list[int]:
    """Where to cut a list of axes so that each part spans about as many ranks."""
    if len(axes) < parts:
        return []
    width = np.log([mesh.shape[axis] for axis in axes]).cumsum()
    nearest = (np.abs(width[:-1] - width[-1] * n / parts).argmin() for n in range(1, parts))
    return sorted({int(cut) + 1 for cut in nearest})


def few_axes_at_a_time(start: Draft, goal: Draft) -> Iterator[list[Draft]]:
    """The layouts between two on one mesh, for ways of two or three steps of even width."""
    changing = [
        axis
        for axis, size in enumerate(start.mesh.shape)
        if size > 1 and start.placements[axis] != goal.placements[axis]
    ]
    depth = {axis: n for axes in goal.nesting for n, axis in enumerate(axes)}
    for steps, order in itertools.product((2, 3), (changing[::-1], changing)):
        way = []
        for cut in cut_evenly(start.mesh, order, steps):
            way.append(start)
            for axis in sorted(order[:cut], key=lambda axis: depth.get(axis, 0)):
                way[-1] = way[-1].placed(axis, goal.placements[axis])
        if way:
            yield way
