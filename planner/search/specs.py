"""Builds the intermediate layouts that routes pass through."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.geometry.columns import Ints, ints
from ...ir.geometry.index_sets import size_of
from ...ir.layout.intermediate import (
    OwnerLayout,
    RelayLayout,
    compacted,
    rows_by_node,
    shared_regions,
)
from ...ir.layout.layout import Layout, Nesting, layout_on, nesting_of, placements_of, shard_table
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Balanced, Partial, Placement, Replicate, Shard, Split
from ...ir.topology import NodeMap, node_of
from ..problem import Problem


class SplitRule(NamedTuple):
    """The thresholds by which owner and relay layouts choose how to split a region."""

    max_imbalance: float = 1.05
    """An earlier dim is split unless its largest share is this much above a later dim's."""
    max_shares: int = 64
    """Past this many shares of a region, or this many rows in all, relays split less evenly."""
    max_rows: int = 4096


_RULE = SplitRule()


def dim_to_split(extents: Iterable[int], parts: int, rule: SplitRule = _RULE) -> int:
    """Pick the first dim, whose shares are contiguous, unless a later one splits more evenly."""
    excess = [-(-extent // parts) * parts / extent if extent else math.inf for extent in extents]
    allowed = rule.max_imbalance * min(excess, default=0)
    return next((d for d, ratio in enumerate(excess) if ratio <= allowed), 0)


def owners_between(source: Layout, target: Layout, rule: SplitRule = _RULE) -> OwnerLayout:
    """Return the layout that puts each element on a single rank that wants it."""
    regions = shared_regions(shard_table(source), shard_table(target))
    dims = (dim_to_split(map(size_of, one.region), len(one.owners), rule) for one in regions)
    return OwnerLayout(source, target, compacted(dims))


def relays_of(base: Layout, nodes: NodeMap, rule: SplitRule = _RULE) -> RelayLayout:
    """Return the layout in which a node's ranks with the same shard each hold a share of it."""
    table, dims, counts = shard_table(base), [], []
    by_region = rows_by_node(table, nodes)
    for by_node in by_region:
        # All nodes cut a region in the same way, so the lcm of their sizes divides evenly on each.
        parts = math.lcm(*map(len, by_node))
        if parts > rule.max_shares or parts * len(by_node) * len(by_region) > rule.max_rows:
            parts = max(map(len, by_node))
        dims.append(dim_to_split(table.shape(by_node[0][0]), parts, rule))
        counts.append(parts)
    return RelayLayout(base, nodes, compacted(dims), compacted(counts))


class Spec(NamedTuple):
    """A mesh layout without its shard table, which makes it cheap to vary."""

    shape: tuple[int, ...]
    mesh: Mesh
    placements: tuple[Placement, ...]
    nesting: Nesting

    @staticmethod
    def of(layout: Layout) -> "Spec":
        assert layout.mesh is not None
        return Spec(layout.shape, layout.mesh, placements_of(layout), nesting_of(layout))

    def layout(self) -> Layout | None:
        """Build the layout. Return None if a split's explicit sizes do not fit its new place."""
        try:
            return layout_on(self.shape, self.mesh, self.placements, self.nesting)
        except ShardplanError:
            return None

    @property
    def is_plain(self) -> bool:
        """Whether every axis is R, P, or S(dim) without explicit sizes."""
        splits = (p for p in self.placements if isinstance(p, Split))
        return all(isinstance(p, Shard) and p.sizes is None for p in splits)

    def axes(self, kind: type[Placement]) -> list[int]:
        """List the axes of more than one rank that have a placement of this class."""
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

    def split_further(self, axes: Iterable[int]) -> "Spec":
        """Return the spec in which each of `axes` also splits the shards, as evenly as it can."""
        spec = self
        for axis in axes if self.shape else ():
            dim = dim_to_split(spec.extents(), self.mesh.shape[axis])
            spec = spec.placed(axis, Shard(dim))
        return spec

    def factored(self, factors: Sequence[tuple[int, ...]]) -> "Spec":
        """Return the same layout on a mesh whose axis `a` is replaced by axes of `factors[a]`."""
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
    """Return the layout in which each of a layout's ranks holds the whole tensor."""
    return Layout(layout.shape, Mesh([len(layout.ranks)], ranks=layout.ranks), "R")


def factors_of(specs: Sequence[Spec], nodes: NodeMap | None, widest: int) -> list[tuple[int, ...]]:
    """Choose factors for each mesh axis: at the node boundary, and again if above `widest`."""
    mesh = specs[0].mesh
    if nodes is None and max(mesh.shape) <= widest:
        return [(size,) for size in mesh.shape]
    node, factors = nodes_on(mesh, nodes), []
    for axis, size in enumerate(mesh.shape):
        sizes: tuple[int, ...] = (size,)
        if all(_can_factor(spec.placements[axis]) for spec in specs):
            sizes = tuple(
                f for part in _at_node_boundary(node, axis) for f in _halved(part, widest)
            )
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


def _at_node_boundary(node: Ints, axis: int) -> tuple[int, ...]:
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


def after_collective(spec: Spec, axis: int, placement: Placement) -> list[Spec]:
    """List the layout after a collective on one axis, and for an all-reduce also its midpoint."""
    if isinstance(spec.placements[axis], Partial) and placement == Replicate():
        return [spec.split_further([axis]), spec.placed(axis, placement)]
    return [spec.placed(axis, placement)]


def by_way_of_a_replica(problem: Problem) -> Sequence[Spec | Layout]:
    """List the layouts that gather the whole tensor on the source's ranks.

    On NCCL this takes one collective for each mesh axis, as hand-written code does.
    """
    source = problem.source
    if problem.topology.nccl and source.mesh:
        whole = Layout(source.shape, source.mesh, ["R"] * len(source.mesh.shape))
        return axis_by_axis(source, whole)
    if shard_table(source).op is None or source.mesh is None:
        return [replicated(source)]
    spec = Spec.of(source)
    return [spec.split_further(spec.axes(Partial)), replicated(source)]


def axis_by_axis(source: Layout, target: Layout) -> list[Spec]:
    """List the layouts of the plain route, which has a collective for each axis that changes."""
    steps = [Spec.of(source)]
    for axis, placement in _changes(steps, Spec.of(target)):
        steps += after_collective(steps[-1], axis, placement)
    return steps[1:]


def _changes(steps: list[Spec], goal: Spec) -> Iterator[tuple[int, Placement]]:
    """Yield the next axis to change and its new placement, until the last of `steps` is the goal.

    Only a dim's innermost split can be undone, and a new split must come next in the goal's order.
    An axis that cannot go straight to its goal is replicated first.
    """
    while True:
        now = steps[-1]
        matching = [_matching_splits(now, goal, dim) for dim in range(len(goal.shape))]
        misplaced = {a for axes, n in zip(now.nesting, matching, strict=True) for a in axes[n:]}
        movable = [axes[-1] for axes in now.nesting if axes and axes[-1] in misplaced]
        movable += [
            axis
            for axis, p in enumerate(now.placements)
            if not isinstance(p, Split) and p != goal.placements[axis]
        ]
        for axis in movable:
            wanted = goal.placements[axis]
            if isinstance(wanted, Split):
                before = goal.nesting[wanted.dim][: goal.nesting[wanted.dim].index(axis)]
                if now.nesting[wanted.dim] == before and matching[wanted.dim] == len(before):
                    yield axis, wanted
                    break
        else:
            # Only the last step may make an axis partial.
            ready = [axis for axis in movable if now.placements[axis] != Replicate()]
            if not ready:
                return
            yield (
                min(
                    ready, key=lambda a: (isinstance(goal.placements[a], Split), a not in misplaced)
                ),
                Replicate(),
            )


def _matching_splits(now: Spec, goal: Spec, dim: int) -> int:
    """Count how many of a dim's outermost splits already match the goal."""
    count = 0
    for axis, wanted in zip(now.nesting[dim], goal.nesting[dim], strict=False):
        if axis != wanted or now.placements[axis] != goal.placements[axis]:
            break
        count += 1
    return count
