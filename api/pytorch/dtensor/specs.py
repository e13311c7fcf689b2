"""Between our layouts and torch's meshes and placements."""

import itertools
import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh

from ...executor.lowering.program import row_major
from ...ir.errors import ShardplanError, brief
from ...ir.layout.layout import Layout, Shape, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import PARTIAL_OPS, Partial, Placement, Replicate, Shard, Strided
from ..private.dtensor import (
    DTensorSpec,
    StridedShard,
    TensorMeta,
    make_spec,
    mesh_in,
    nesting_in,
    respecified,
    root_of,
    size_hints,
)


def mesh_of(device_mesh: DeviceMesh) -> Mesh:
    """Convert a mesh, in global ranks. A rank's place is its coordinate, even on a permuted one."""
    if not isinstance(device_mesh, DeviceMesh):
        raise ShardplanError(
            f"{brief(device_mesh)} is no DeviceMesh; build one with init_device_mesh()."
        )
    return _mesh_of(device_mesh)


@lru_cache(maxsize=256)
def _mesh_of(device_mesh: DeviceMesh) -> Mesh:
    return Mesh(device_mesh.shape, device_mesh.mesh_dim_names, device_mesh.mesh.flatten().tolist())


def whole_mesh(device_mesh: DeviceMesh) -> DeviceMesh:
    """Return the mesh that this one is a slice of, or itself."""
    return root_of(device_mesh) if isinstance(device_mesh, DeviceMesh) else device_mesh


def is_plain(placement: dt.Placement) -> bool:
    """Tell whether a placement is anything but a masked, norm or bitwise partial."""
    if not isinstance(placement, dt.Partial):
        return True
    return type(placement) is dt.Partial and placement.reduce_op in PARTIAL_OPS


def word_for(placement: Any) -> str:
    """Spell one of torch's placements in our notation. Text passes through."""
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
    """Return both ends of a move. A partial of DTensor's own that is only kept counts as a sum."""
    pairs = zip(current.placements, wanted.placements, strict=True)
    kept = [old == new and not is_plain(old) for old, new in pairs]
    source, target = (
        _layout(spec, map(_word_or_sum, spec.placements, kept), shape) for spec in (current, wanted)
    )
    return source, target


def _word_or_sum(placement: Any, is_sum: bool) -> str:
    return "P" if is_sum else word_for(placement)


def _layout(spec: DTensorSpec, words: Iterable[str], shape: Shape) -> Layout:
    depths = nesting_in(spec) or {}
    nested = (word + (f"[{depths[a]}]" if a in depths else "") for a, word in enumerate(words))
    return cached_layout(shape, _mesh_of(mesh_in(spec)), ",".join(nested))


def target_spec(current: DTensorSpec, placements: Any, dtype: torch.dtype) -> DTensorSpec:
    """Return a tensor's spec with other placements. As in DTensor, it keeps its strides."""
    mesh, shape = mesh_in(current), size_hints(current.shape) or (1,) * current.ndim
    given = [] if isinstance(placements, str) else placements
    own = [isinstance(p, dt.Placement) and not is_plain(p) for p in given]
    text = placements if isinstance(placements, str) else ",".join(map(_word_or_sum, given, own))
    spec = checked_spec(cached_layout(shape, _mesh_of(mesh), text), mesh, dtype)
    listed = list(spec.placements)
    for axis in itertools.compress(range(len(own)), own):
        listed[axis] = given[axis]
    assert current.tensor_meta is not None
    return respecified(spec, listed, shape=current.shape, stride=current.tensor_meta.stride)


def checked_spec(layout: Layout, device_mesh: DeviceMesh, dtype: torch.dtype) -> DTensorSpec:
    spec = spec_of_layout(layout, device_mesh, dtype)
    if spec is None:
        raise ShardplanError(
            f"A DTensor cannot describe {brief(str(layout))}; "
            "use shardplan.plan and shardplan.execute on the local tensors."
        )
    return spec


@lru_cache(maxsize=4096)
def cached_layout(shape: tuple[int, ...], mesh: Mesh, text: str) -> Layout:
    return Layout(shape, mesh, text)


def in_torch(placement: Placement) -> dt.Placement | None:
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

    A nesting is spelt in split factors where it can be, as FSDP2 does.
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
    spec = make_spec(device_mesh, spelt, meta, None)
    if _same_meaning(layout_of_spec(spec), layout):
        return spec
    return make_spec(device_mesh, placements, meta, nesting)


def _same_meaning(a: Layout, b: Layout) -> bool:
    """Tell whether two layouts are equal but for axes of one rank, which may nest anywhere."""
    assert a.mesh is not None
    sizes = a.mesh.shape
    first, second = ([[n for n in axes if sizes[n] > 1] for axes in nesting_of(x)] for x in (a, b))
    return placements_of(a) == placements_of(b) and first == second
