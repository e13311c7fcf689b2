"""Finds the process groups of the tensors' meshes that a transfer can use for collectives."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from torch.distributed.device_mesh import DeviceMesh

from ..executor import Communicator
from ..executor.transports.torch_distributed import Axis
from ..ir.routing import Groups
from ..pytorch.dtensor.mesh_groups import axes_along, axes_of, with_axes
from ..pytorch.private import dtensor as private

Origin = tuple[str, Groups]
"""Where a mesh came from, such as a tensor's name, and the groups along one of its axes."""


def own_axes(
    meshes: Mapping[str, DeviceMesh], world_ranks: Sequence[int | None]
) -> dict[Origin, Axis]:
    """Return the process groups of this rank's meshes, numbered as the transfer's ranks are.

    `world_ranks` has the global rank of each of those. Two meshes may have different groups of the
    same ranks, which their origins tell apart.
    """
    place = {rank: number for number, rank in enumerate(world_ranks)}
    distinct: dict[Hashable, str] = {}
    for origin, mesh in meshes.items():
        distinct.setdefault(private.identity_of_groups(mesh), origin)
    # Only a mesh's own ranks hold its tensors, such as one expert's. So that a group's members
    # name the same origin, a mesh along the axis comes first, and then the largest mesh.
    origins = sorted(distinct.values(), key=lambda origin: -meshes[origin].size())
    along = [(origin, axes_along(meshes[origin])) for origin in origins]
    related = [(origin, axes_of([meshes[origin]])) for origin in origins]
    axes: dict[Groups, tuple[str, Axis]] = {}
    for origin, by_groups in along + related:
        for groups, axis in by_groups.items():
            axes.setdefault(groups, (origin, axis))
    found = {}
    for origin, (members, own) in axes.values():
        inside = [tuple(map(place.__getitem__, m)) for m in members if place.keys() >= set(m)]
        found[origin, tuple(tuple(sorted(group)) for group in inside)] = Axis(inside, own)
    return found


def with_shared_axes(
    communicator: Communicator,
    own: Mapping[Origin, Axis],
    reports: Iterable[tuple[Iterable[Origin], list[int]]],
) -> Communicator:
    """Return a communicator with each group that every one of its members has reported."""
    brought: dict[Origin, set[int]] = defaultdict(set)
    for origins, ranks in reports:
        for origin in origins:
            brought[origin].update(ranks)
    axes = []
    for origin, reporters in sorted(brought.items()):
        groups, group = own.get(origin) or Axis(origin[1], None)
        if whole := [members for members in groups if reporters.issuperset(members)]:
            is_member = any(communicator.rank in members for members in whole)
            axes.append(Axis(whole, group if is_member else None))
    return with_axes(communicator, axes)
