"""The process groups that the cost model assumes, and the NCCL call that each step makes."""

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
    """Return the world group, and a group for each axis of these layouts' meshes."""
    ends = list(dict.fromkeys(ends))
    participants = distinct(*(shard_table(end).rank for end in ends))
    world_size = max(int(participants[-1]) + 1, (topology.nccl and topology.nccl.world_size) or 0)
    meshes = dict.fromkeys(end.mesh for end in ends if end.mesh)
    return ProcessGroups.of_meshes(meshes, participants, world_size)


def ends_of(plan: Plan) -> list[Layout]:
    """Return the source and target layouts of all of a plan's tensors."""
    return [end.layout for tensor in plan.tensors for end in (tensor.source, tensor.target)]


def calls_on_nccl(plan: Plan) -> list[StepCall]:
    """Return the NCCL call for each step's first move, given the groups of `assumed_groups`."""
    groups, calls = assumed_groups(ends_of(plan), plan.topology), []
    known: dict[Hashable, StepCall] = {}
    for step in plan.steps:
        move = step.moves[0]
        ends = [(buffer.layout, buffer.dtype) for buffer in (move.input, move.output)]
        signature = (*ends, move.slices, step.kind, step.staging, step.groups)
        if step.groups and signature not in known:
            routing = routing_between(step, move.input, move.output, plan.adjoint)
            shards = MoveShards(
                routing, DTYPES[move.input.dtype], DTYPES[move.output.dtype], plan.adjoint
            )
            misfit = partial(shards.misfit, step.kind, move.slices)
            known[signature] = call_for(
                step.kind, step.staging, groups, groups.covering(routing), misfit
            )
        calls.append(known.get(signature, StepCall(None)))
    return calls


def mesh_axes(plan: Plan) -> list[Groups]:
    """List the groups of ranks along each axis of the meshes of a plan's sources and targets."""
    meshes = dict.fromkeys(end.mesh for end in ends_of(plan))
    axes = (axis for mesh in meshes if mesh for axis in groups_by_axis(mesh.shape, mesh.ranks))
    return [axis for axis in dict.fromkeys(axes) if len(axis[0]) > 1]
