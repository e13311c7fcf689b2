"""The process groups that prices assume, and how a plan's steps run on them with NCCL."""

from collections.abc import Hashable, Iterable
from functools import partial

from .calls import MoveShards, StepCall, call_for
from .dtypes import DTYPES
from .geometry.columns import distinct
from .layout.layout import Layout, shard_table
from .layout.mesh import groups_by_axis
from .plan import Plan
from .process_groups import ProcessGroups
from .routing import Groups
from .steps import routing_between
from .topology import Topology


def assumed_groups(ends: Iterable[Layout], topology: Topology) -> ProcessGroups:
    """Return the world, and a group for each axis of the meshes of these sources and targets."""
    ends = list(dict.fromkeys(ends))
    participants = distinct(*(shard_table(end).rank for end in ends))
    world_size = max(int(participants[-1]) + 1, (topology.nccl and topology.nccl.world_size) or 0)
    meshes = dict.fromkeys(end.mesh for end in ends if end.mesh)
    return ProcessGroups.of_meshes(meshes, participants, world_size)


def ends_of(plan: Plan) -> list[Layout]:
    return [end.layout for tensor in plan.tensors for end in (tensor.source, tensor.target)]


def calls_on_nccl(plan: Plan) -> list[StepCall]:
    """Return the call that each step's first move makes, given the assumed groups."""
    groups, calls = assumed_groups(ends_of(plan), plan.topology), []
    known: dict[Hashable, StepCall] = {}
    for step in plan.steps:
        move = step.moves[0]
        ends = [(buffer.layout, buffer.dtype) for buffer in (move.input, move.output)]
        alike = (*ends, move.slices, step.kind, step.staging, step.groups)
        if step.groups and alike not in known:
            routing = routing_between(step, move.input, move.output, plan.adjoint)
            shards = MoveShards(
                routing, DTYPES[move.input.dtype], DTYPES[move.output.dtype], plan.adjoint
            )
            misfit = partial(shards.misfit, step.kind, move.slices)
            known[alike] = call_for(
                step.kind, step.staging, groups, groups.covering(routing), misfit
            )
        calls.append(known.get(alike, StepCall(None)))
    return calls


def mesh_axes(plan: Plan) -> list[Groups]:
    """List the groups of ranks along each axis of the meshes of a plan's sources and targets."""
    meshes = dict.fromkeys(end.mesh for end in ends_of(plan))
    axes = (axis for mesh in meshes if mesh for axis in groups_by_axis(mesh.shape, mesh.ranks))
    return [axis for axis in dict.fromkeys(axes) if len(axis[0]) > 1]
