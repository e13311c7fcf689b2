"""Every private name of DTensor, DeviceMesh and ShardedTensor that shardplan uses."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import config as compiler_config
from torch.distributed import ProcessGroup
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor, TensorProperties
from torch.distributed._shard.sharding_spec import ShardingSpec
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import DTensor, Placement, _redistribute
from torch.distributed.tensor._collective_utils import MeshTopoInfo
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard
from torch.utils._debug_mode import get_active_debug_mode
from torch.utils._pytree import tree_map_only

__all__ = [
    "DTensorSpec",
    "ShardedTensor",
    "ShardingSpec",
    "StridedShard",
    "TensorMeta",
    "TensorProperties",
    "compiler_config",
    "tree_map_only",
]

Nesting = Sequence[tuple[int, ...]]
dtensor_redistribute_local = _redistribute.redistribute_local_tensor


def spec_of(tensor: Any) -> Any:
    return tensor._spec


def local_of(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor
    return local


def mesh_in(spec: DTensorSpec) -> DeviceMesh:
    """Return a spec's mesh, which the compiler may have wrapped."""
    mesh: DeviceMesh = getattr(spec.mesh, "real_obj", spec.mesh)
    return mesh


def is_plain_data(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is no wrapper, but for those of tracing and of a pending result."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if isinstance(tensor, FakeTensor | FunctionalTensor) or not wraps:
        return True
    return hasattr(tensor, "trigger_wait") and (
        not hasattr(tensor, "elem") or is_plain_data(tensor.elem)
    )


def size_hints(shape: Sequence[Any]) -> tuple[int, ...] | None:
    """Return the sizes that are being traced, with no guard on them, or None if one is unknown."""
    hints = tuple(size if type(size) is int else size.node.hint for size in shape)
    return None if any(hint is None for hint in hints) else tuple(map(int, hints))


def move_key(current: DTensorSpec, wanted: DTensorSpec) -> Hashable:
    """Return what a move depends on besides its mesh. It is quicker to compare than the specs."""
    assert current.tensor_meta is not None
    return (
        current.tensor_meta.shape,
        current.placements,
        current.shard_order,
        wanted.placements,
        wanted.shard_order,
        len(root_of(mesh_in(current))._flatten_mapping),
    )


def respecified(spec: DTensorSpec, placements: Any = None, **meta: Any) -> DTensorSpec:
    """Return a spec with other fields of its metadata, or placements that split alike."""
    assert spec.tensor_meta is not None
    as_order = spec.use_strided_shard_as_shard_order
    return DTensorSpec(
        spec.mesh,
        tuple(placements or spec.placements),
        TensorMeta(*spec.tensor_meta[:3])._replace(**meta),
        None if as_order else spec.shard_order,  # type: ignore[arg-type]
        use_strided_shard_as_shard_order=as_order,
    )


def recorded_for_debugging(
    local: torch.Tensor, current: DTensorSpec, wanted: DTensorSpec, route: str, explicit: bool
) -> AbstractContextManager[object]:
    """Have an active DebugMode list a move's operations under it, as it does DTensor's."""
    if (mode := get_active_debug_mode()) is None:
        return nullcontext()
    recording: AbstractContextManager[object] = mode.record_redistribute_calls(
        local, current.placements, wanted.placements, route, is_explicit=explicit
    )
    return recording


def nesting_in(spec: DTensorSpec) -> dict[int, int] | None:
    """Return how deep each splitting axis nests, or None where split factors spell that."""
    if spec.use_strided_shard_as_shard_order:
        return None
    return {axis: n for entry in spec.shard_order for n, axis in enumerate(entry.mesh_dims)}


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], meta: TensorMeta, nesting: Nesting | None
) -> DTensorSpec:
    if nesting is None:
        return DTensorSpec(mesh, tuple(placements), meta)
    order = tuple(ShardOrderEntry(dim, axes) for dim, axes in enumerate(nesting) if axes)
    return DTensorSpec(mesh, tuple(placements), meta, order, use_strided_shard_as_shard_order=False)


def make_dtensor(local: torch.Tensor, spec: DTensorSpec) -> DTensor:
    return DTensor(local, spec, requires_grad=False)


def make_wrapper(cls: type[torch.Tensor], like: torch.Tensor) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, dtype=like.dtype, device=like.device
    )


no_torch_function: Any = torch._C._disabled_torch_function_impl


def make_sharded_tensor(
    shards: Sequence[tuple[torch.Tensor, Any]], metadata: Any, spec: Any
) -> Any:
    return ShardedTensor._init_from_local_shards_and_global_metadata(
        [LocalShard(*pair) for pair in shards], metadata, sharding_spec=spec
    )


def root_of(mesh: DeviceMesh) -> DeviceMesh:
    return mesh._get_root_mesh()


def flattened_meshes(root: DeviceMesh) -> list[DeviceMesh]:
    return [root._flatten_mapping[name] for name in sorted(root._flatten_mapping)]


def all_slices(mesh: DeviceMesh) -> torch.Tensor:
    """Return the ranks of a mesh and of its siblings, stacked along a new first dim."""
    return mesh._layout.remap_to_tensor(mesh._rank_map).reshape(-1, *mesh.shape)


def group_along(mesh: DeviceMesh, axis: int) -> ProcessGroup | None:
    """Return this rank's group along an axis, or None if the mesh has none for it."""
    return mesh.get_group(axis) if has_groups(mesh) else None


def has_groups(mesh: DeviceMesh) -> bool:
    return len(getattr(mesh, "_dim_group_names", ())) == mesh.ndim


def identity_of_groups(mesh: DeviceMesh) -> Hashable:
    """Return a key that changes with a mesh's groups. Equal meshes may have different ones."""
    names = tuple(getattr(mesh, "_dim_group_names", ()))
    return hash(mesh), names, len(mesh._get_root_mesh()._flatten_mapping)


def replace_redistribute_local(function: Callable[..., torch.Tensor]) -> None:
    """Replace DTensor's function in each module that has imported it by name."""
    current = _redistribute.redistribute_local_tensor
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get("redistribute_local_tensor") is current:
            vars(module)["redistribute_local_tensor"] = function


def transforms(
    source: DTensorSpec, target: DTensorSpec, min_cost: bool
) -> list[tuple[int, Placement]]:
    """List each axis that DTensor's planner would change in turn, with its new placement."""
    with _redistribute.use_min_cost_redistribution_plan(min_cost):
        found = _redistribute._gen_transform_infos_non_cached(source, target)
    return [(one.mesh_dim, one.src_dst_placements[1]) for one in found]


def route_between(
    source: DTensorSpec, target: DTensorSpec
) -> tuple[list[tuple[int, Placement, Placement]], int]:
    """Return each axis that DTensor would change, from what to what, and its number of calls."""
    found = _redistribute._gen_transform_infos_non_cached(source, target)
    mesh = mesh_in(source)
    ends = source.placements, target.placements
    merged = _redistribute._optimize_transform_infos(found, mesh, *ends)
    sending = (one for one in merged if not one.src_dst_placements[0].is_replicate())
    calls = sum(getattr(one, "mesh", mesh).size(one.mesh_dim) > 1 for one in sending)
    return [(one.mesh_dim, *one.src_dst_placements) for one in found], calls


@contextmanager
def offline_mesh(shape: Sequence[int], ranks_per_host: int) -> Iterator[DeviceMesh]:
    """Yield a mesh for DTensor to plan on, with no process group."""
    ranks = torch.arange(torch.Size(shape).numel(), device="cpu").view(*shape)
    mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=0)
    mesh._coordinate_on_dim = (0,) * len(shape)
    # DTensor's cost model asks the machine how many devices share a host.
    with patch.object(_mesh_resources, "num_devices_per_host", lambda _: ranks_per_host):
        MeshTopoInfo.build_from_mesh.cache_clear()
        try:
            yield mesh
        finally:
            MeshTopoInfo.build_from_mesh.cache_clear()
            _redistribute.clear_redistribute_planner_cache()
