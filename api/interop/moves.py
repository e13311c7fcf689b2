"""Moves local shards between two forms, on the best process group that exists."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..executor.execute import carry_out, launch
from ..executor.groups import member_of
from ..executor.handles import make_way
from ..executor.lowering import Lowering, lowering_of
from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout, nesting_of, placements_of, spell
from ..ir.layout.placements import Placement, Replicate
from ..ir.nodes import node_of
from ..ir.topology import Topology, node_map
from ..planner.planning import plan
from . import torch_private as private
from .awaited import Awaited
from .forms import Form, renumbered
from .specs import mesh_of


class Options(NamedTuple):
    topology: Topology | None = None
    memory_limit: int | str | None = None


class Move(NamedTuple):
    lowering: Lowering
    group: dist.ProcessGroup

    def __call__(self, local: Any, async_op: bool = False) -> Any:
        """This rank's new shards, or an empty tensor. With nothing to do, the same ones."""
        shapes = self.lowering.shards(self.group.rank())
        if isinstance(local, torch.Tensor) and len(shapes.inputs) <= 1:
            # DTensor gives empty shards, and ranks outside its mesh, tensors of any shape.
            if not shapes.inputs:
                local = local.new_empty(0)
            elif 0 in shapes.inputs[0]:
                local = local.new_empty(shapes.inputs[0]) if not local.numel() else local
            if not self.lowering.plan.steps and shapes.inputs == shapes.outputs == (local.shape,):
                return local
        # Some ranks may have returned by now, but only if the plan sends nothing.
        check = None if self.lowering.communicates else False
        if async_op and len(shapes.outputs) == 1:
            handle = launch(self.lowering, local, None, self.group, check)
            assert handle is not None
            # Peers may need this rank's later steps though it never looks at its result.
            make_way()
            return Awaited(handle)
        result = carry_out(self.lowering, local, None, self.group, check)
        if result is None:
            like = local[0] if isinstance(local, list) else local
            # DTensor's backward needs as many dims here as the tensor has.
            return like.new_empty((0,) * max(len(self.lowering.target.layout.shape), 1))
        return result


def move_between(source: Form, target: Form, dtype: torch.dtype, options: Options) -> Move:
    layouts, group = (source.layout, target.layout), None
    if source.device_mesh is not target.device_mesh:
        layouts = _on_common_axes(source, target)
    mesh = source.device_mesh
    if mesh and mesh.ndim == 1 and mesh == target.device_mesh and mesh.get_coordinate():
        group = mesh.get_group()
    members = group and tuple(dist.get_process_group_ranks(group))
    return Move(_lowering(*layouts, members, dtype, options), group or member_of(None))


@lru_cache(maxsize=1024)
def _lowering(
    source: Layout,
    target: Layout,
    members: tuple[int, ...] | None,
    dtype: torch.dtype,
    options: Options,
) -> Lowering:
    topology = options.topology
    if members:
        source, target = renumbered(source, members), renumbered(target, members)
        if topology and node_map(topology):
            nodes = node_of(node_map(topology), max(members) + 1)[list(members)].tolist()
            topology = replace(topology, ranks_per_node=None, nodes=nodes)
    return lowering_of(plan(source, target, dtype, topology, memory_limit=options.memory_limit))


def _on_common_axes(source: Form, target: Form) -> tuple[Layout, Layout]:
    """A slice of a mesh differs from rank to rank, so all must plan on the axes of both slices."""
    forms = source, target
    meshes = [form.device_mesh for form in forms if form.device_mesh]
    roots = [private.root_of(mesh) for mesh in meshes]
    sliced = any(mesh.size() < root.size() for mesh, root in zip(meshes, roots, strict=True))
    if not sliced or (len(meshes) == 2 and set(source.layout.ranks) == set(target.layout.ranks)):
        return source.layout, target.layout
    names = {name for mesh in meshes for name in mesh.mesh_dim_names or ()}
    known = roots[0].mesh_dim_names or ()
    on_grids = all(form.layout.mesh for form in forms if form.device_mesh)
    if roots[0] != roots[-1] or not names <= set(known) or not on_grids:
        raise ShardplanError(
            f"Of {' and '.join(map(str, meshes))}, one is a slice that differs from rank to rank, "
            "and they are not all plain slices of one mesh; go by way of the whole mesh."
        )
    # An end with no mesh is the same for every slice, so it pairs with all of them.
    axes = tuple(name for name in known if name in names or len(meshes) == 1)
    common = _slice(roots[0], id(roots[0]), axes)
    before, after = (_widened(f.layout, common) if f.device_mesh else f.layout for f in forms)
    return before, after


@lru_cache(maxsize=256)
def _slice(root: DeviceMesh, _: int, names: tuple[str, ...]) -> DeviceMesh:
    return root[names]


@lru_cache(maxsize=1024)
def _widened(layout: Layout, device_mesh: DeviceMesh) -> Layout:
    """On a mesh with further axes, along which it is replicated."""
    mesh = mesh_of(device_mesh)
    assert layout.mesh and layout.mesh.names and mesh.names
    axis_of = [mesh.names.index(name) for name in layout.mesh.names]
    placements: list[Placement] = [Replicate()] * len(mesh.shape)
    for axis, placement in zip(axis_of, placements_of(layout), strict=True):
        placements[axis] = placement
    nesting = tuple(tuple(axis_of[axis] for axis in axes) for axes in nesting_of(layout))
    return Layout(layout.shape, mesh, spell(placements, nesting, mesh))
