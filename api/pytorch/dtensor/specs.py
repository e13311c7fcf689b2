"""Converts between our layouts and torch's meshes, placements and DTensorSpecs."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh

from ...ir.caches import cached
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import row_major
from ...ir.layout.layout import Layout, Shape, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import PARTIAL_OPS, Partial, Placement, Replicate, Shard, Strided
from ..private import dtensor as private
from ..private.dtensor import DTensorSpec, StridedShard, TensorMeta
from .mesh_groups import cached_with


def mesh_of(mesh: DeviceMesh) -> Mesh:
    """Convert a DeviceMesh to a Mesh of global ranks, each at the coordinate that it has there."""
    if not isinstance(mesh, DeviceMesh):
        raise ShardplanError(f"{brief(mesh)} is no DeviceMesh; build one with init_device_mesh().")
    return cached_with(
        mesh, "mesh", lambda: Mesh(mesh.shape, mesh.mesh_dim_names, mesh.mesh.flatten().tolist())
    )


def is_plain(placement: dt.Placement) -> bool:
    """Tell whether a placement is anything but a masked, norm or bitwise partial."""
    if not isinstance(placement, dt.Partial):
        return True
    return type(placement) is dt.Partial and placement.reduce_op in PARTIAL_OPS


def word_for(placement: Any) -> str:
    """Write one of torch's placements in our notation. A string is returned as it is."""
    if isinstance(placement, str):
        return placement
    if type(placement) is dt.Shard:  # the usual case, and isinstance is slow on torch's placements
        return f"S({placement.dim})"
    if isinstance(placement, dt.Partial) and is_plain(placement):
        return f"P({placement.reduce_op})"
    if isinstance(placement, StridedShard):
        return f"_S({placement.dim},{placement.split_factor})"
    if isinstance(placement, dt.Shard):
        return f"S({placement.dim})"
    if isinstance(placement, dt.Replicate):
        return "R"
    raise ShardplanError(
        f"The placement {brief(placement)} is not a plain shard, replica, sum, avg, max, min or "
        "product; use DTensor's own redistribute for it."
    )


def layout_of_spec(spec: DTensorSpec) -> Layout:
    return _layout(spec, map(word_for, spec.placements), tuple(map(int, spec.shape)))


def layouts_of_specs(
    current: DTensorSpec, wanted: DTensorSpec, shape: Shape
) -> tuple[Layout, Layout]:
    """Convert a move's two specs. A masked, norm or bitwise partial that stays becomes a sum."""
    pairs = zip(current.placements, wanted.placements, strict=True)
    kept = [old == new and not is_plain(old) for old, new in pairs]
    source, target = (
        _layout(spec, map(_word_or_sum, spec.placements, kept), shape) for spec in (current, wanted)
    )
    return source, target


def _word_or_sum(placement: Any, is_sum: bool) -> str:
    return "P" if is_sum else word_for(placement)


def _layout(spec: DTensorSpec, words: Iterable[str], shape: Shape) -> Layout:
    depths = private.nesting_in(spec) or {}
    nested = (word + (f"[{depths[a]}]" if a in depths else "") for a, word in enumerate(words))
    return cached_layout(shape, mesh_of(private.mesh_in(spec)), ",".join(nested))


def target_spec(current: DTensorSpec, placements: Any, dtype: torch.dtype) -> DTensorSpec:
    """Return a tensor's spec with other placements and dtype. As in DTensor, strides are kept."""
    mesh, meta = private.mesh_in(current), private.meta_in(current)

    def new_spec() -> dict[str, Any]:
        given = [] if isinstance(placements, str) else placements
        # Our notation has no masked, norm or bitwise partial, so a sum stands in for each.
        special = [isinstance(p, dt.Placement) and not is_plain(p) for p in given]
        words = [placements] if isinstance(placements, str) else map(_word_or_sum, given, special)
        shape = private.size_hints(meta.shape) or (1,) * current.ndim
        spec = checked_spec(cached_layout(shape, mesh_of(mesh), ",".join(words)), mesh, dtype)
        restored = list(spec.placements)
        for axis, is_special in enumerate(special):
            if is_special:
                restored[axis] = given[axis]
        spec = private.respecified(spec, restored, shape=meta.shape, stride=meta.stride)
        return private.without_mesh(spec)

    return private.with_mesh(cached_with(mesh, (placements, meta, dtype), new_spec), mesh)


def checked_spec(layout: Layout, mesh: DeviceMesh, dtype: torch.dtype) -> DTensorSpec:
    """Convert a layout to the spec of a contiguous DTensor, or raise if there is none."""

    def new_spec() -> dict[str, Any]:
        spec = spec_of_layout(layout, mesh, dtype)
        if spec is None:
            raise ShardplanError(
                f"A DTensor cannot describe {brief(str(layout))}; "
                "use shardplan.plan and shardplan.execute on the local tensors."
            )
        return private.without_mesh(spec)

    return private.with_mesh(cached_with(mesh, (layout, dtype), new_spec), mesh)


@cached(4096)
def cached_layout(shape: tuple[int, ...], mesh: Mesh, text: str) -> Layout:
    return Layout(shape, mesh, text)


def in_torch(placement: Placement) -> dt.Placement | None:
    """Convert one of our placements to torch's, or return None if torch has no such one."""
    match placement:
        case Replicate():
            return dt.Replicate()
        case Partial(op, None):
            return dt.Partial(op)
        case Shard(dim, None):
            return dt.Shard(dim)
        case Strided(dim, factor):
            return StridedShard(dim, split_factor=factor)
    return None


def meta_of(layout: Layout, dtype: torch.dtype) -> TensorMeta:
    strides = row_major(tuple(max(extent, 1) for extent in layout.shape))
    return TensorMeta(torch.Size(layout.shape), strides, dtype)


def spec_of_layout(
    layout: Layout, device_mesh: DeviceMesh, dtype: torch.dtype
) -> DTensorSpec | None:
    """Convert a layout, or return None if DTensor cannot describe it.

    Where possible, the order of nested splits is written as split factors, as FSDP2 does.
    """
    placements = [p for p in map(in_torch, placements_of(layout)) if p is not None]
    if layout.mesh is None or len(placements) < len(layout.mesh.shape):
        return None
    meta, nesting, sizes = meta_of(layout, dtype), nesting_of(layout), layout.mesh.shape
    spelt = list(placements)
    for dim, axes in enumerate(nesting):
        for depth, axis in enumerate(axes):
            factor = math.prod(sizes[outer] for outer in axes[:depth] if outer > axis)
            if factor > 1 and not isinstance(spelt[axis], StridedShard):
                spelt[axis] = StridedShard(dim, split_factor=factor)
    spec = private.make_spec(device_mesh, spelt, meta, None)
    if _same_meaning(layout_of_spec(spec), layout):
        return spec
    return private.make_spec(device_mesh, placements, meta, nesting)


def _same_meaning(a: Layout, b: Layout) -> bool:
    """Tell whether two layouts are equal, ignoring where mesh axes of size 1 are nested."""
    assert a.mesh is not None
    sizes = a.mesh.shape
    first, second = ([[n for n in axes if sizes[n] > 1] for axes in nesting_of(x)] for x in (a, b))
    return placements_of(a) == placements_of(b) and first == second
