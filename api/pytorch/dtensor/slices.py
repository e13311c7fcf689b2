"""Puts slices of a mesh, which differ from rank to rank, on meshes that all ranks see alike."""

from functools import lru_cache
from typing import Any

import numpy as np
from torch.distributed.device_mesh import DeviceMesh

from ...ir.errors import ShardplanError
from ...ir.layout.layout import Layout, layout_on, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Placement, Replicate
from ..private import dtensor as private
from .adapters import Adapter
from .specs import mesh_of


def on_common_axes(source: Adapter, target: Adapter) -> tuple[Layout, Layout]:
    """Put two slices of a mesh on the axes of both, as a slice differs from rank to rank."""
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
    common = _slice(roots[0], id(roots[0]), axes)
    before, after = (_widened(f.layout, common) if f.device_mesh else f.layout for f in adapters)
    return before, after


@lru_cache(maxsize=256)
def _slice(root: DeviceMesh, _: int, names: tuple[str, ...]) -> DeviceMesh:
    return root[names]


@lru_cache(maxsize=1024)
def _widened(layout: Layout, device_mesh: DeviceMesh) -> Layout:
    """Put a layout on a mesh with further axes, along which it is replicated."""
    mesh = mesh_of(device_mesh)
    assert layout.mesh and layout.mesh.names and mesh.names
    axis_of = [mesh.names.index(name) for name in layout.mesh.names]
    placements: list[Placement] = [Replicate()] * len(mesh.shape)
    for axis, placement in zip(axis_of, placements_of(layout), strict=True):
        placements[axis] = placement
    nesting = tuple(tuple(axis_of[axis] for axis in axes) for axes in nesting_of(layout))
    return layout_on(layout.shape, mesh, placements, nesting)


def _with_siblings(source: Adapter, target: Adapter) -> tuple[Layout, Layout]:
    """Replicate each end over as many of its mesh's siblings as the other end needs.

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
