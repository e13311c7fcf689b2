"""The private names of DTensor, DeviceMesh and ShardedTensor that shardplan uses.

The names of DTensor's planner and of debugging are imported where they are used, so that loading
and transferring weights keep working if a release of torch renames them.
"""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.distributed import distributed_c10d
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardedTensor, TensorProperties
from torch.distributed._shard.sharding_spec import ShardingSpec
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard as StridedShard

__all__ = [
    "DTensorSpec",
    "ShardedTensor",
    "ShardingSpec",
    "StridedShard",
    "TensorMeta",
    "TensorProperties",
]

Nesting = Sequence[tuple[int, ...]]
Route = list[tuple[int, Placement, Placement]]
"""The mesh axes that DTensor changes in turn, each with its old and its new placement."""


def spec_of(tensor: Any) -> DTensorSpec:
    spec: DTensorSpec = tensor._spec
    return spec


def local_of(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor
    return local


def mesh_in(spec: DTensorSpec) -> DeviceMesh:
    """Return a spec's mesh, which the compiler may have wrapped."""
    mesh: DeviceMesh = getattr(spec.mesh, "real_obj", spec.mesh)
    return mesh


def meta_in(spec: DTensorSpec) -> TensorMeta:
    """Return the shape, the strides and the dtype of the whole tensor."""
    assert spec.tensor_meta is not None
    return spec.tensor_meta


def size_hints(shape: Sequence[Any]) -> tuple[int, ...] | None:
    """Return the example values of symbolic sizes, adding no guard. None if one has no value."""
    hints = tuple(size if type(size) is int else size.node.hint for size in shape)
    return None if any(hint is None for hint in hints) else tuple(map(int, hints))


def move_key(mesh: DeviceMesh, current: DTensorSpec, wanted: DTensorSpec) -> Hashable:
    """Return what a move on this mesh depends on besides its dtype, as a cache key."""
    assert current.tensor_meta is not None
    before, after = (
        (current.placements, current.shard_order),
        (wanted.placements, wanted.shard_order),
    )
    # Flattening the mesh adds process groups, which may change the best move.
    return current.tensor_meta.shape, before, after, len(mesh._get_root_mesh()._flatten_mapping)


def same_sharding(a: DTensorSpec, b: DTensorSpec) -> bool:
    return a.placements == b.placements and a.shard_order == b.shard_order


def without_mesh(spec: DTensorSpec) -> dict[str, Any]:
    """Return a spec's other attributes, which a cache can hold without keeping the mesh alive."""
    with suppress(TypeError):  # a symbolic size has no hash
        hash(spec)  # the spec stores it, which saves DTensor the time for each copy
    return {name: value for name, value in vars(spec).items() if name != "mesh"}


def with_mesh(attributes: dict[str, Any], mesh: DeviceMesh) -> DTensorSpec:
    """Rebuild a spec from the result of `without_mesh`. It is much faster than the constructor."""
    spec = object.__new__(DTensorSpec)
    vars(spec).update(attributes)
    vars(spec)["mesh"] = mesh
    return spec


def respecified(spec: DTensorSpec, placements: Any = None, **meta: Any) -> DTensorSpec:
    """Copy a spec with a new shape, stride or dtype, or new placements with the same splits."""
    as_order = spec.use_strided_shard_as_shard_order
    return DTensorSpec(
        spec.mesh,
        tuple(placements or spec.placements),
        TensorMeta(*meta_in(spec)[:3])._replace(**meta),
        None if as_order else spec.shard_order,  # type: ignore[arg-type]
        use_strided_shard_as_shard_order=as_order,
    )


def recorded_for_debugging(
    local: torch.Tensor, current: DTensorSpec, wanted: DTensorSpec, route: str, explicit: bool
) -> AbstractContextManager[object]:
    """If a DebugMode is active, have it list the enclosed operations as one redistribution."""
    from torch.utils._debug_mode import get_active_debug_mode

    if (mode := get_active_debug_mode()) is None:
        return nullcontext()
    recording: AbstractContextManager[object] = mode.record_redistribute_calls(
        local, current.placements, wanted.placements, route, is_explicit=explicit
    )
    return recording


def nesting_in(spec: DTensorSpec) -> dict[int, int] | None:
    """Return each sharding axis's depth within its dim, or None if split factors encode that."""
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


def make_shard_tensor(
    local: torch.Tensor, mesh: DeviceMesh, placements: Any, meta: TensorMeta, shapes: Any
) -> Any:
    """Build PhysicsNeMo's ShardTensor. `shapes` has the local shapes along each sharding axis."""
    from physicsnemo.domain_parallel import ShardTensor, ShardTensorSpec

    spec = ShardTensorSpec(
        mesh, placements, meta, _local_shape=local.shape, _sharding_shapes=shapes
    )
    return ShardTensor(local, spec, requires_grad=False)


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


def has_groups(mesh: DeviceMesh) -> bool:
    return len(getattr(mesh, "_dim_group_names", ())) == mesh.ndim


def is_from_a_destroyed_world(holder: Any) -> bool:
    """Tell whether all the process groups of a DeviceMesh or a ShardedTensor were destroyed."""
    if isinstance(holder, DeviceMesh):
        groups: Any = getattr(holder._get_root_mesh(), "_pg_registry", {}).values()
    else:
        groups = [holder._process_group] if holder._process_group else []
    return bool(groups) and distributed_c10d._world.pg_map.keys().isdisjoint(groups)


def identity_of_groups(mesh: DeviceMesh) -> Hashable:
    """Return a key for a mesh and its process groups, since equal meshes may differ in those."""
    names = tuple(getattr(mesh, "_dim_group_names", ()))
    return hash(mesh), names, len(mesh._get_root_mesh()._flatten_mapping)


def local_redistribute_function() -> Callable[..., torch.Tensor]:
    """Return the function that DTensor now calls to redistribute a local tensor."""
    from torch.distributed.tensor._redistribute import redistribute_local_tensor

    return redistribute_local_tensor


def replace_redistribute_local(function: Callable[..., torch.Tensor]) -> None:
    """Replace that function in each of torch's modules that has imported it by name."""
    current = local_redistribute_function()
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and vars(module).get("redistribute_local_tensor") is current:
            vars(module)["redistribute_local_tensor"] = function


def transforms(source: DTensorSpec, target: DTensorSpec, min_cost: bool) -> Route:
    """Return the route that DTensor's default or min-cost planner picks."""
    from torch.distributed.tensor import _redistribute

    with _redistribute.use_min_cost_redistribution_plan(min_cost):
        found = _redistribute._gen_transform_infos_non_cached(source, target)
    return [(step.mesh_dim, *step.src_dst_placements) for step in found]


def route_between(source: DTensorSpec, target: DTensorSpec) -> tuple[Route, int]:
    """Return the route that DTensor would take in this job, and its number of collectives."""
    from torch.distributed.tensor import _redistribute

    found, mesh = _redistribute._gen_transform_infos_non_cached(source, target), mesh_in(source)
    ends = source.placements, target.placements
    merged = _redistribute._optimize_transform_infos(found, mesh, *ends)
    sending = (step for step in merged if not step.src_dst_placements[0].is_replicate())
    calls = sum(getattr(step, "mesh", mesh).size(step.mesh_dim) > 1 for step in sending)
    return [(step.mesh_dim, *step.src_dst_placements) for step in found], calls


@contextmanager
def offline_mesh(shape: Sequence[int], ranks_per_host: int) -> Iterator[DeviceMesh]:
    """Yield a mesh for DTensor to plan on, with no process group."""
    from unittest.mock import patch

    from torch.distributed.device_mesh import _mesh_resources
    from torch.distributed.tensor import _redistribute
    from torch.distributed.tensor._collective_utils import MeshTopoInfo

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
