"""Moves local shards between two adapters, on the process groups that their meshes have."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh

from ..executor import Communicator, member_of, prepare_run
from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout, layout_on, nesting_of, placements_of
from ..ir.layout.placements import Placement, Replicate
from ..ir.plan import Plan
from ..ir.topology import Topology
from ..job_topology import as_launched, for_backend
from ..planner import plan
from . import torch_private as private
from .adapters import Adapter
from .async_tensor import AsyncTensor
from .mesh_groups import communicator_with
from .specs import mesh_of


class Options(NamedTuple):
    topology: Topology | None = None
    memory_limit: int | str | None = None


class Redistribution(NamedTuple):
    """A plan in global ranks, and the communicator that has its meshes' groups."""

    plan: Plan
    communicator: Communicator

    def __call__(self, local: Any, async_op: bool = False) -> Any:
        """Return this rank's new shards, or an empty tensor. With nothing to do, the same ones."""
        plan, communicator = self
        executable = communicator.executable(plan)
        shapes = executable.shards(communicator.rank)
        if isinstance(local, torch.Tensor) and len(shapes.inputs) <= 1:
            # DTensor gives empty shards, and ranks outside its mesh, tensors of any shape.
            if not shapes.inputs:
                local = local.new_empty(0)
            elif 0 in shapes.inputs[0]:
                local = local.new_empty(shapes.inputs[0]) if not local.numel() else local
            if not plan.steps and shapes.inputs == shapes.outputs == (local.shape,):
                return local
        # Some ranks may have returned by now, but only if the plan sends nothing.
        run = prepare_run(
            plan, local, None, communicator, None if executable.communicates else False
        )
        if run and async_op and len(shapes.outputs) == 1:
            return AsyncTensor(run.start(run.result), run.result)
        result = run and run.complete()
        if result is None:
            like = local[0] if isinstance(local, list) else local
            # DTensor's backward needs as many dims here as the tensor has.
            return like.new_empty((0,) * max(len(plan.tensors[0].target.layout.shape), 1))
        return result


def redistribution_between(
    source: Adapter, target: Adapter, dtype: torch.dtype, options: Options
) -> Redistribution:
    layouts, meshes = (source.layout, target.layout), [source.device_mesh]
    if source.device_mesh is not target.device_mesh:
        layouts = _on_common_axes(source, target)
        meshes.append(target.device_mesh)
    communicator, mesh = communicator_with(*filter(None, meshes)), meshes[-1] or meshes[0]
    # Only on one mesh do all the ranks see the same subgroups, and so the same backends.
    transport = (communicator if len(meshes) == 1 else member_of(None)).transport
    on_nccl = transport.is_like_nccl(mesh.device_type if mesh else transport.device.type)
    given = options.topology or as_launched(communicator.size, on_nccl)
    topology = for_backend(given, on_nccl, communicator.size)
    planned = plan(*layouts, dtype, topology, memory_limit=options.memory_limit)
    return Redistribution(planned, communicator)


def _on_common_axes(source: Adapter, target: Adapter) -> tuple[Layout, Layout]:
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
    if roots[0] != roots[-1] or not names <= set(known) or not on_grids:
        raise ShardplanError(
            f"Of {' and '.join(map(str, meshes))}, one is a slice that differs from rank to rank, "
            "and they are not all plain slices of one mesh; go by way of the whole mesh."
        )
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
