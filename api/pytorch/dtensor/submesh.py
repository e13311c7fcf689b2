"""Restates a move on the mesh where it really runs.

A move within one mesh is narrowed to the axes that change, so that other ranks need not call. A
move between two slices of a mesh, such as `mesh["tp"]`, is widened to the axes of both.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.layout.layout import Layout, Shape, layout_on, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Placement, Replicate
from ..private import dtensor as private
from .adapters import Adapter
from .specs import mesh_of

Ends = tuple[Layout, Layout]


def changing_axes(source: Layout, target: Layout) -> list[int]:
    """List the mesh axes whose placement changes, and those whose split is nested in theirs."""
    sizes, before, after = _mesh(source).shape, placements_of(source), placements_of(target)
    changing = {axis for axis, size in enumerate(sizes) if size > 1 and before[axis] != after[axis]}
    for nestings in zip(nesting_of(source), nesting_of(target), strict=True):
        old, new = ([axis for axis in axes if sizes[axis] > 1] for axes in nestings)
        pairs = enumerate(zip(old, new, strict=False))
        kept = next((n for n, (a, b) in pairs if a != b or a in changing), min(len(old), len(new)))
        changing.update(old[kept:], new[kept:])
    return sorted(changing)


def within_submesh(ends: Ends, axes: Sequence[int], rank: int) -> Ends:
    """Narrow both layouts to the ranks that differ from `rank` only along these axes."""
    mesh = _mesh(ends[0])
    if len(axes) == len(mesh.shape):
        return ends
    place = np.unravel_index(mesh.ranks.index(rank), mesh.shape)
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(place))
    ranks = np.reshape(mesh.ranks, mesh.shape)[index]
    part = Mesh(ranks.shape, ranks=ranks.ravel().tolist())
    shape = _blocks(ends[0], axes).local_shape(rank)
    assert isinstance(shape, tuple)

    def narrowed(end: Layout) -> Layout:
        nesting = tuple(tuple(axes.index(a) for a in dim if a in axes) for dim in nesting_of(end))
        return layout_on(shape, part, [placements_of(end)[axis] for axis in axes], nesting)

    return narrowed(ends[0]), narrowed(ends[1])


def submeshes_by_shape(source: Layout, axes: Sequence[int]) -> dict[int, int]:
    """Group the submeshes along these axes by local shape. Return {a rank in one: their count}."""
    mesh, blocks = _mesh(source), _blocks(source, axes)
    index = tuple(0 if axis in axes else slice(None) for axis in range(len(mesh.shape)))
    first: dict[Shape, int] = {}
    counts: Counter[int] = Counter()
    for rank in np.reshape(mesh.ranks, mesh.shape)[index].ravel().tolist():
        shape = blocks.local_shape(rank)
        assert isinstance(shape, tuple)
        counts[first.setdefault(shape, rank)] += 1
    return counts


def _blocks(layout: Layout, axes: Sequence[int]) -> Layout:
    """Replicate a layout along these axes, so that each rank has its whole submesh's block."""
    placements = [Replicate() if a in axes else p for a, p in enumerate(placements_of(layout))]
    nesting = tuple(tuple(a for a in dim if a not in axes) for dim in nesting_of(layout))
    return layout_on(layout.shape, _mesh(layout), placements, nesting)


def _mesh(layout: Layout) -> Mesh:
    assert layout.mesh is not None
    return layout.mesh


def on_common_axes(source: Adapter, target: Adapter) -> tuple[Layout, Layout]:
    """Return both ends' layouts. Slices of one root mesh are widened to the axes of both.

    A slice has other members on other ranks, so without this, ranks would plan different moves.
    """
    adapters = source, target
    meshes = [adapter.device_mesh for adapter in adapters if adapter.device_mesh]
    roots = [private.root_of(mesh) for mesh in meshes]
    sliced = any(mesh.size() < root.size() for mesh, root in zip(meshes, roots, strict=True))
    if not sliced or (len(meshes) == 2 and set(source.layout.ranks) == set(target.layout.ranks)):
        return source.layout, target.layout
    names = {name for mesh in meshes for name in mesh.mesh_dim_names or ()}
    known = roots[0].mesh_dim_names or ()
    on_grids = all(adapter.layout.mesh for adapter in adapters if adapter.device_mesh)
    if roots[0] != roots[-1] or not on_grids:
        raise ShardplanError(
            f"Of {' and '.join(map(str, meshes))}, one is a slice that differs from rank to rank, "
            "and they are not slices of one mesh; go by way of the whole mesh."
        )
    if not names <= set(known):
        return _with_siblings(source, target)
    # An end with no mesh is the same for every slice, so it pairs with all of them.
    axes = tuple(name for name in known if name in names or len(meshes) == 1)
    common = mesh_of(roots[0][axes])
    before, after = (_widened(f.layout, common) if f.device_mesh else f.layout for f in adapters)
    return before, after


def _widened(layout: Layout, mesh: Mesh) -> Layout:
    """Put a layout on a mesh with further axes, along which it is replicated."""
    assert layout.mesh and layout.mesh.names and mesh.names
    axis_of = [mesh.names.index(name) for name in layout.mesh.names]
    placements: list[Placement] = [Replicate()] * len(mesh.shape)
    for axis, placement in zip(axis_of, placements_of(layout), strict=True):
        placements[axis] = placement
    nesting = tuple(tuple(axis_of[axis] for axis in axes) for axes in nesting_of(layout))
    return layout_on(layout.shape, mesh, placements, nesting)


def _with_siblings(source: Adapter, target: Adapter) -> tuple[Layout, Layout]:
    """Replicate each end over the sibling slices of its mesh that the other end overlaps.

    This serves slices of meshes that were flattened or unflattened, which share no axis names.
    """
    meshes = source.device_mesh, target.device_mesh
    grids = [None if mesh is None else private.all_slices(mesh).numpy() for mesh in meshes]
    known = [grid for grid in grids if grid is not None]
    # An end with no mesh is the same for every slice, so it pairs with all of them.
    ranks = np.unique(known[0]) if len(known) == 1 else np.array(source.layout.ranks)
    count = 0
    while count < len(ranks):
        count = len(ranks)
        for grid in known:
            ranks = np.union1d(ranks, _meeting(grid, ranks))

    def widened(layout: Layout, grid: Any) -> Layout:
        if grid is None or len(slices := _meeting(grid, ranks)) == 1:
            return layout
        mesh = Mesh(slices.shape, ranks=slices.ravel().tolist())
        nesting = tuple(tuple(axis + 1 for axis in axes) for axes in nesting_of(layout))
        return layout_on(layout.shape, mesh, (Replicate(), *placements_of(layout)), nesting)

    return widened(source.layout, grids[0]), widened(target.layout, grids[1])


def _meeting(slices: Any, ranks: Any) -> Any:
    """Return those of the stacked slices that have any of these ranks."""
    return slices[np.isin(slices, ranks).reshape(len(slices), -1).any(axis=1)]
