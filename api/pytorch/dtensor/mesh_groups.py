"""Finds the process groups that a DeviceMesh has, and caches values for as long as it lives."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...executor import Communicator, member_of, remember
from ...executor.transports.torch_distributed import Axis, TorchDistributed
from ...ir.caches import on_clear
from ...ir.errors import ShardplanError
from ...ir.layout.mesh import groups_by_axis
from ...ir.routing import Groups
from ..private import dtensor as private
from ..private.dispatch import without_modes

Value = TypeVar("Value")

_MAX_VALUES, _MAX_COMMUNICATORS = 4096, 1024
# By the id of a mesh. A WeakKeyDictionary would confuse equal meshes with different groups.
_caches: dict[int, dict[Hashable, Any]] = {}


def check_world_lives(holder: Any) -> None:
    """Refuse a DeviceMesh or a ShardedTensor whose ranks may since have been numbered anew."""
    if private.is_from_a_destroyed_world(holder):
        raise ShardplanError(
            "The tensor or mesh is from a process group that was destroyed, so its ranks may now "
            "be other processes; build it again in the present world. Give the new mesh other "
            "mesh_dim_names, or DTensor's cache may put results on the old one."
        )


def cached_with(mesh: DeviceMesh, key: Hashable, compute: Callable[[], Value]) -> Value:
    """Return `compute()`, cached for this mesh and key until the mesh is freed.

    Neither the key nor the value may refer to the mesh. Dispatch modes do not see `compute`.
    """
    check_world_lives(mesh)
    if (cache := _caches.get(id(mesh))) is None:
        cache = _caches[id(mesh)] = {}
        weakref.finalize(mesh, _caches.pop, id(mesh), None)
    try:
        value: Value | None = cache.get(key)
    except TypeError:  # a symbolic size has no hash
        value, cache, key = None, {}, None
    if value is None:
        with without_modes():
            value = compute()
        remember(cache, key, value, _MAX_VALUES)
    return value


@on_clear
def _clear_caches() -> None:
    for cache in list(_caches.values()):
        cache.clear()


def communicator_with(*meshes: DeviceMesh) -> Communicator:
    """Return a communicator for all ranks that also uses these meshes' process groups."""
    for mesh in meshes:
        check_world_lives(mesh)
    world, key = member_of(None), tuple(map(private.identity_of_groups, meshes))
    if key not in world.subgroups:
        with without_modes():
            axes = list(axes_of(meshes).values())
        on_host = bool(axes) and all(mesh.device_type == "cpu" for mesh in meshes)
        remember(world.subgroups, key, with_axes(world, axes, on_host), _MAX_COMMUNICATORS)
    return world.subgroups[key]


def with_axes(
    communicator: Communicator, axes: Sequence[Axis], on_host: bool = False
) -> Communicator:
    """Return a communicator for the same ranks that also uses the process groups in `axes`."""
    transport = communicator.transport
    if not isinstance(transport, TorchDistributed):
        raise ShardplanError("A DeviceMesh needs torch's world; call init_process_group() first.")
    return communicator.with_transport(transport.with_axes(axes, on_host))


def axes_of(meshes: Iterable[DeviceMesh]) -> dict[Groups, Axis]:
    """Collect each axis of the meshes, of their roots and of the roots' flattened meshes."""
    axes: dict[Groups, Axis] = {}
    for given in meshes:
        root = private.root_of(given)
        for mesh in (given, root, *private.flattened_meshes(root)):
            axes = axes_along(mesh) | axes
    return dict(sorted(axes.items()))


def axes_along(mesh: DeviceMesh) -> dict[Groups, Axis]:
    """Return a mesh's axes, keyed by their sorted groups of global ranks, as on every rank."""
    grid, axes = private.all_slices(mesh), {}
    _, *by_axis = groups_by_axis(grid.shape, grid.flatten().tolist())
    for number, lines in enumerate(by_axis):
        groups = tuple(sorted(tuple(sorted(line)) for line in lines))
        if len(groups[0]) > 1:
            group = mesh.get_group(number) if private.has_groups(mesh) else None
            axes[groups] = _axis(groups, group)
    return axes


def _axis(groups: Groups, process_group: dist.ProcessGroup | None) -> Axis:
    """Describe an axis, listing this rank's group in the order of the process group's ranks."""
    members = tuple(dist.get_process_group_ranks(process_group)) if process_group else ()
    if tuple(sorted(members)) not in groups:
        return Axis(groups, None)
    return Axis([members if members[0] in group else group for group in groups], process_group)
