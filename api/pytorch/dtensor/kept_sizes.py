"""A ShardTensor's uneven sizes survive on a dim that stays split in as many parts."""

import math
from functools import lru_cache

import numpy as np

from ...ir.errors import ShardplanError
from ...ir.geometry.columns import Ints, ints
from ...ir.layout.layout import Layout, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Shard
from ...shards.layouts import layout_of_shapes
from .adapters import ShardTensorAdapter
from .specs import mesh_of, word_for


def keeping_sizes(source: ShardTensorAdapter, target: ShardTensorAdapter) -> ShardTensorAdapter:
    """The target, with the source's sizes wherever it has not chosen its own."""
    assert source.device_mesh is not None
    before, after = (tuple(map(word_for, adapter.placements())) for adapter in (source, target))
    if source.device_mesh == target.device_mesh and ",".join(before) == str(target.layout):
        return source
    layout = _kept(source.layout, mesh_of(source.device_mesh), before, target.layout, after)
    return ShardTensorAdapter(
        layout, target.device_mesh, None if layout.mesh else target.placements()
    )


@lru_cache(maxsize=1024)
def _kept(
    source: Layout, mesh: Mesh, before: tuple[str, ...], target: Layout, after: tuple[str, ...]
) -> Layout:
    assert target.mesh is not None
    held, wanted = _shapes(source, mesh), _shapes(target, target.mesh)
    for dim, axes in enumerate(nesting_of(target)):
        splitting = [axis for axis, word in enumerate(before) if word == f"S({dim})"]
        parts = math.prod(mesh.shape[axis] for axis in splitting)
        sizes = np.moveaxis(held[..., dim], splitting, range(len(splitting))).reshape(parts, -1)
        chosen = any(placements_of(target)[axis] != Shard(dim) for axis in axes)
        grid = [extent if axis in axes else 1 for axis, extent in enumerate(target.mesh.shape)]
        if not chosen and math.prod(grid) == parts and not np.ptp(sizes, axis=1).any():
            wanted[..., dim] = sizes[:, 0].reshape(grid)
    shapes = wanted.reshape(len(target.mesh.ranks), -1).tolist()
    try:
        return layout_of_shapes(target.mesh, after, shapes, target.shape)
    except ShardplanError:  # nested sizes need boxes, which cannot be pending
        return target


def _shapes(layout: Layout, mesh: Mesh) -> Ints:
    return ints(list(map(layout.local_shape, mesh.ranks))).reshape(*mesh.shape, len(layout.shape))
