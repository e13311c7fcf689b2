"""Finds the process groups that a DeviceMesh already has. None is ever created."""

from collections.abc import Iterable, Sequence

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ...executor import Communicator, member_of
from ...executor.transports.torch_distributed import Axis, TorchDistributed
from ...ir.errors import ShardplanError
from ...ir.layout.mesh import groups_by_axis
from ...ir.routing import Groups
from ..private import dtensor as private
from ..traced import unwatched


def communicator_with(*meshes: DeviceMesh) -> Communicator:
    """Return the communicator of the world that also uses these meshes' groups."""
    world, key = member_of(None), tuple(map(private.identity_of_groups, meshes))
    if key not in world.subgroups:
        with unwatched():
            axes = list(axes_of(meshes).values())
        on_host = bool(axes) and all(mesh.device_type == "cpu" for mesh in meshes)
        world.subgroups[key] = with_axes(world, axes, on_host)
    return world.subgroups[key]


def with_axes(
    communicator: Communicator, axes: Sequence[Axis], on_host: bool = False
) -> Communicator:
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
    """Key a mesh's axes by their groups of global ranks, sorted, which every rank does alike."""
    grid, axes = private.all_slices(mesh), {}
    _, *by_axis = groups_by_axis(grid.shape, grid.flatten().tolist())
    for number, lines in enumerate(by_axis):
        groups = tuple(sorted(tuple(sorted(line)) for line in lines))
        if len(groups[0]) > 1:
            axes[groups] = _axis(groups, private.group_along(mesh, number))
    return axes


def _axis(groups: Groups, own: dist.ProcessGroup | None) -> Axis:
    """List this rank's group in its own order, which need not be sorted or that of the mesh."""
    members = tuple(dist.get_process_group_ranks(own)) if own else ()
    if tuple(sorted(members)) not in groups:
        return Axis(groups, None)
    return Axis([members if members[0] in group else group for group in groups], own)
