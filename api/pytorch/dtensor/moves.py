"""Moves: how a rank's local shards get from one layout to another. Each is worked out once.

Every choice here depends only on what all the participating ranks know, so they all choose the
same. A move is cached with its mesh, so it must not refer to a mesh or a DTensorSpec.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...executor import (
    Communicator,
    Usage,
    as_result,
    can_run,
    checked_shards,
    listed,
    member_of,
    prepare_run,
)
from ...ir.dtypes import dtype_of
from ...ir.errors import ShardplanError
from ...ir.layout.layout import Shape, check_dtype_fits, layout_on, nesting_of, placements_of
from ...ir.layout.placements import Partial, Replicate
from ...ir.plan import Objective, Plan
from ...ir.topology import Topology
from ...job_topology import job_topology
from ...planner import Problem, checked_problem, plan, with_split_sizes
from ..private import dtensor as private
from ..private.dtensor import DTensorSpec
from ..traced import check_untraced, functional_steps, must_trace, run_traced
from ..wrappers import AsyncTensor, is_wrapper
from .adapters import Adapter
from .dtensor_plans import (
    beats_dtensor,
    dtensor_is_right,
    gathers_for_all_to_all,
    nests_in_mesh_order,
    smallest_even_shape,
)
from .mesh_groups import cached_with, communicator_with
from .specs import layouts_of_specs, spec_of_layout
from .submesh import Ends, changing_axes, on_common_axes, submeshes_by_shape, within_submesh

move_by_dtensor = private.local_redistribute_function()
"""DTensor's function for a local tensor, saved before `patch_dtensor` can replace it."""


class Options(NamedTuple):
    """The caller's settings that affect how a move is planned."""

    topology: Topology | None = None
    memory_limit: int | str | None = None
    is_patch: bool = False
    """Under `patch_dtensor`, ranks do not check each other, and max and min may lose NaN."""
    usage: Usage = Usage()


class UnsupportedMove(Exception):
    """A move within one mesh has to be left to DTensor. The message says why."""


class Move:
    """Redistributes one tensor by running a plan, eagerly or as functional collectives.

    The plan uses global ranks, and the communicator has the process groups of the tensor's meshes.
    """

    plan: Plan
    _as_eager = False
    """Whether a traced run must make the calls of an eager one."""
    _blocks_on_collectives = False
    """Whether a blocking run uses functional collectives, even if it is not traced."""

    def __init__(self, communicator: Communicator, is_traced: bool, options: Options) -> None:
        self.communicator, self._options = communicator, options
        # torch's threaded backend has no send or receive, so it needs functional collectives too.
        self.is_traced = is_traced or communicator.transport.name == "threaded"
        self._check = False if communicator.transport.name == "threaded" else None

    def run(self, local: Any, async_op: bool = False) -> Any:
        """Return this rank's new shard, a list of several, or an empty tensor if it gets none.

        If nothing has to move, the result is `local` itself.
        """
        plan, communicator = self.plan, self.communicator
        executable = communicator.executable(plan)
        shapes = executable.shards(communicator.rank)
        if isinstance(local, Tensor):
            if shapes.inputs != (local.shape,):
                local = _reshaped_if_empty(local, shapes.inputs)
            if not plan.steps and shapes == ((local.shape,),) * 2:
                return local
        # If the plan sends nothing, some ranks have returned above and cannot join a check.
        check, usage = executable.communicates and self._check, self._options.usage
        is_functional = self._blocks_on_collectives and not async_op
        if self.is_traced or is_functional:
            check_untraced(plan, lambda: (local, None), communicator, check, usage, listed(local))
            inputs, like = checked_shards(local, executable, communicator.rank), listed(local)[0]
            arguments = plan, inputs, like, communicator, None, self._as_eager and not is_functional
            result = as_result(run_traced(*arguments) if any(shapes) else [])
        else:
            run = prepare_run(plan, lambda: (local, None), communicator, check, usage)
            if run and async_op and len(shapes.outputs) == 1:
                return AsyncTensor(run.start(run.result), run.result)
            result = run and run.complete()
        if result is not None:
            return result
        # DTensor's backward pass needs an empty shard to have as many dims as the tensor.
        dims = max(len(plan.tensors[0].target.layout.shape), 1)
        return listed(local)[0].new_empty((0,) * dims)


def _reshaped_if_empty(local: Tensor, planned: Sequence[Shape]) -> Tensor:
    """Give an empty shard the shape that the plan expects. DTensor's may have any shape."""
    if not planned:
        return local.new_empty(0)
    is_empty = len(planned) == 1 and 0 in planned[0] and not local.numel()
    return local.new_empty(planned[0]) if is_empty else local


def move_between(source: Adapter, target: Adapter, local: Any, options: Options) -> Move:
    """Return the move of shards such as `local` between any two meshes or tensor classes."""
    first = listed(local)[0]
    dtype, is_traced = first.dtype, must_trace(first)
    shares_mesh = source.device_mesh is target.device_mesh
    meshes = [end.device_mesh for end in (source, target)[shares_mesh:] if end.device_mesh]

    def new_move() -> Move:
        layouts = (source.layout, target.layout) if shares_mesh else on_common_axes(source, target)
        move = Move(communicator_with(*meshes), is_traced, options)
        # Only on one mesh do all the ranks see the same subgroups, and so the same backends.
        transport = (move.communicator if shares_mesh else member_of(None)).transport
        device_type = meshes[-1].device_type if meshes else transport.device.type
        on_nccl = transport.is_like_nccl(device_type)
        topology = job_topology(move.communicator, on_nccl, options.topology)
        move.plan = plan(*layouts, dtype, topology, memory_limit=options.memory_limit)
        return move

    if not meshes:
        return new_move()
    key = source.key(), target.key(), shares_mesh, dtype, is_traced, options
    return cached_with(meshes[0], key, new_move)


def move_within_mesh(
    local: Tensor, current: DTensorSpec, wanted: DTensorSpec, options: Options
) -> "MeshMove":
    """Return the move between two specs of a DTensor on one mesh, or raise UnsupportedMove."""
    if local.layout != torch.strided or (type(local) is not Tensor and is_wrapper(local)):
        raise UnsupportedMove("a sparse or wrapped local tensor")
    mesh, is_traced = private.mesh_in(current), must_trace(local)
    if current.mesh is not wanted.mesh and mesh != private.mesh_in(wanted):
        raise UnsupportedMove("another mesh")

    def new_move() -> MeshMove:
        ends = _supported_layouts(mesh, current, wanted)
        return MeshMove(ends, (current, wanted), local, options, is_traced)

    key = private.move_key(mesh, current, wanted), local.dtype, is_traced, options
    return cached_with(mesh, key, new_move)


def _supported_layouts(mesh: DeviceMesh, current: DTensorSpec, wanted: DTensorSpec) -> Ends:
    if mesh.get_coordinate() is None:
        raise UnsupportedMove("another mesh")
    if not private.has_groups(mesh):
        raise UnsupportedMove("a mesh with no process groups")
    if len(wanted.placements) != mesh.ndim:
        raise UnsupportedMove("placements that do not fit the mesh")
    if (shape := private.size_hints(current.shape)) is None:
        raise UnsupportedMove("a size that depends on data")
    try:
        return layouts_of_specs(current, wanted, shape)
    except ShardplanError:
        raise UnsupportedMove("a masked, norm, bitwise or mixed partial") from None


class MeshMove(Move):
    """A DTensor's move within one mesh.

    Only the submeshes along the axes that change take part. Where DTensor's collectives are
    correct and no plan is clearly faster, the move may be delegated to DTensor.
    """

    def __init__(
        self,
        ends: Ends,
        specs: tuple[DTensorSpec, DTensorSpec],
        local: Tensor,
        options: Options,
        is_traced: bool,
    ) -> None:
        mesh = private.mesh_in(specs[0])
        try:
            super().__init__(communicator_with(mesh), is_traced, options)
        except ShardplanError:
            raise UnsupportedMove("a mesh with no process groups") from None
        self.ends, self.dtype = ends, local.dtype
        self._axes, rank = changing_axes(*ends), self.communicator.rank
        self._submesh_ends = within_submesh(ends, self._axes, rank) if self._axes else ends
        try:
            for end in self._submesh_ends:
                check_dtype_fits(end, dtype_of(self.dtype))
        except ShardplanError:
            raise UnsupportedMove("a dtype that cannot be moved or reduced exactly") from None
        self._local_shape: Any = ends[0].local_shape(rank)
        self._sends = any(placements_of(ends[0])[axis] != Replicate() for axis in self._axes)
        self._scaled_plan: tuple[Plan, list[Any]] | None = None
        self.on_nccl = self.communicator.transport.is_like_nccl(mesh.device_type)

        shape = specs[0].shape
        is_symbolic = not all(type(size) is int for size in shape)
        self.can_delegate = self._is_dtensor_as_good(mesh, None if is_symbolic else specs)
        # As with DTensor, only some ranks may be traced, so the patch makes the same calls anyway.
        is_threaded = self.communicator.transport.name == "threaded"
        self._as_eager = options.is_patch and not (is_symbolic or is_threaded or local.is_meta)
        self._is_functional = self.is_traced and not self._as_eager
        # Otherwise, in eager mode on gloo, a plan's messages are faster than gloo's collectives.
        prefers_dtensor = self.on_nccl or self.is_traced or options.is_patch or not self._sends
        self.delegates = self.can_delegate and prefers_dtensor
        if options.is_patch or self.can_delegate:
            self._check = False
        if self.delegates:
            return
        if is_symbolic:
            self._scaled_plan = self._plan_for_symbolic_sizes(shape)
        elif not self._reaches_its_ranks(self.plan, local.device):
            raise UnsupportedMove("a device or submesh that the world's group cannot reach")
        elif self._as_eager and not self.on_nccl:  # modes could not see gloo's messages
            self._blocks_on_collectives = functional_steps(self.plan, self.communicator) is not None

    def __call__(
        self, local: Tensor, current: DTensorSpec, wanted: DTensorSpec, **options: Any
    ) -> Any:
        """Return the new local tensor. The arguments are those of `move_by_dtensor`."""
        async_op = options.get("async_op", False)
        if self._sends and (self.delegates or self.is_traced or async_op):
            # These bypass prepare_run, which would deal with earlier failed calls.
            ranks = self._submesh_ends[0].ranks
            self.communicator.settle_failures(ranks)
        if self.delegates or (async_op and self.can_delegate):
            return move_by_dtensor(local, current, wanted, **options)
        if not self.is_traced:
            if local.shape != self._local_shape and self._is_ragged(local):
                return move_by_dtensor(local, current, wanted, **options)
            return self.run(local, async_op)
        route, explicit = "->".join(map(str, self.ends)), options.get("is_explicit", False)
        with private.recorded_for_debugging(local, current, wanted, route, explicit):
            if self._scaled_plan is None:
                return self.run(local, async_op)
            smallest, units = self._scaled_plan
            return run_traced(smallest, [local], local, self.communicator, units)[0]

    def _is_ragged(self, local: Tensor) -> bool:
        """Tell whether a shard's shape differs from its spec only on dims that the move keeps.

        DTensor does not check those dims, and programs rely on that for unequal batch sizes.
        """
        if local.ndim != len(self._local_shape) or not self.can_delegate:
            return False
        dims = zip(local.shape, self._local_shape, *map(nesting_of, self.ends), strict=True)
        return all(
            size == expected or (before and set(self._axes).isdisjoint(before + after))
            for size, expected, before, after in dims
        )

    def _is_dtensor_as_good(self, mesh: DeviceMesh, specs: Sequence[Any] | None) -> bool:
        """Tell whether DTensor gets this move right, and no plan is clearly faster on NCCL."""
        if not self._axes:
            return True
        if not dtensor_is_right(self.ends, self._axes, dtype_of(self.dtype)):
            return False
        changes = list(zip(*map(placements_of, self._submesh_ends), strict=True))
        extremes = Partial("max"), Partial("min")
        loses_nan = self.dtype.is_floating_point and any(old in extremes for old, _ in changes)
        if loses_nan and not self._options.is_patch:
            return False
        if all(map(nests_in_mesh_order, self.ends)):
            if not self._sends:
                return True
            if len(changes) == 1 and self._options.memory_limit is None:
                before, after = changes[0]
                return not gathers_for_all_to_all(before, after, mesh.device_type)
        ours = self._planned(self._submesh_ends, on_nccl=True)
        submeshes = len(self.ends[0].ranks) // len(self._submesh_ends[0].ranks)
        specs = specs or [spec_of_layout(end, mesh, self.dtype) for end in self.ends]
        return not beats_dtensor(ours, ours.cost.total_bytes * submeshes, self.problem(True), specs)

    @cached_property
    def plan(self) -> Plan:  # type: ignore[override]
        """This rank's plan. A delegated move needs it only for the patch's report."""
        best = self._best_plan(self.ends, "time")
        # Under the patch, an eager rank must make the same calls as a peer that is traced.
        return with_split_sizes(best) if self._options.is_patch else best

    def _best_plan(self, ends: Ends, objective: Objective) -> Plan:
        """Plan for this rank's submesh, unless only the whole mesh has the process groups."""
        narrowed = within_submesh(ends, self._axes, self.communicator.rank)
        if (self.on_nccl or self._is_functional) and narrowed is not ends:
            # Every rank tries a submesh of each shape, so that all come to the same answer.
            ranks = submeshes_by_shape(ends[0], self._axes)
            submeshes = (within_submesh(ends, self._axes, rank) for rank in ranks)
            plans = (self._planned(submesh, self.on_nccl, objective) for submesh in submeshes)
            if not all(map(self._has_groups, plans)):
                whole = self._planned(ends, self.on_nccl, objective)
                if self._has_groups(whole):
                    return whole
        return self._planned(narrowed, self.on_nccl, objective)

    def _has_groups(self, found: Plan) -> bool:
        """Tell whether every step of a plan can run on process groups that already exist."""
        groups = self.communicator.transport.capabilities.among(found.participants)
        return all(groups.covering(step.groups) for step in found.steps if step.groups)

    def _planned(self, ends: Ends, on_nccl: bool, objective: Objective = "time") -> Plan:
        topology = job_topology(self.communicator, on_nccl, self._options.topology)
        return plan(*ends, self.dtype, topology, objective, self._options.memory_limit)

    def problem(self, on_nccl: bool) -> Problem:
        """Return the planner's problem for the whole mesh."""
        topology = job_topology(self.communicator, on_nccl, self._options.topology)
        return checked_problem(*self.ends, self.dtype, topology, "time", self._options.memory_limit)

    def plans_of_all_submeshes(self) -> list[tuple[Plan, int]]:
        """Return each distinct plan that runs on the mesh, and how many submeshes run it."""
        if len(self.plan.participants) == len(self.ends[0].ranks):
            return [(self.plan, 1)]
        return [
            (self._planned(within_submesh(self.ends, self._axes, rank), self.on_nccl), count)
            for rank, count in submeshes_by_shape(self.ends[0], self._axes).items()
        ]

    def _reaches_its_ranks(self, found: Plan, device: torch.device) -> bool:
        """Tell whether the communicator can run a plan on this device.

        Only moves under `patch_dtensor` that may use messages are checked, since they must not fail
        where DTensor would have worked. For any other move this returns True.
        """
        if self._is_functional or not self._options.is_patch:
            return True
        try:
            return can_run(found, self.communicator, device)
        except ShardplanError:
            return False

    def _plan_for_symbolic_sizes(self, sizes: Sequence[Any]) -> tuple[Plan, list[Any]]:
        """Plan for the smallest shape that divides evenly. Also return each dim's scale factor."""
        shape, units = [], []
        for dim, size in enumerate(sizes):
            pieces = math.lcm(*(smallest_even_shape(end)[dim] for end in self.ends))
            is_fixed = type(size) is int
            # The compiler guards on this, and traces again for sizes that fail it.
            if not is_fixed and size % pieces:
                raise UnsupportedMove("symbolic sizes that do not divide evenly")
            shape.append(size if is_fixed else pieces)
            units.append(1 if is_fixed else size // pieces)
        source, target = (
            layout_on(tuple(shape), end.mesh, placements_of(end), nesting_of(end))
            for end in self.ends
            if end.mesh
        )
        smallest = self._best_plan((source, target), "bytes")
        if functional_steps(smallest, self.communicator) is None:
            raise UnsupportedMove("symbolic sizes that no collective fits")
        return smallest, units
