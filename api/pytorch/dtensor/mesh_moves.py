"""Moves a DTensor's local tensor on its own mesh: by DTensor's collectives, or by a plan.

The choice is made once for each kind of move, from what all the ranks that take part know alike.
"""

import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...executor import can_run, remember
from ...ir.dtypes import dtype_of
from ...ir.errors import ShardplanError
from ...ir.layout.layout import check_dtype_fits, layout_on, nesting_of, placements_of
from ...ir.layout.placements import Partial, Replicate
from ...ir.plan import Objective, Plan
from ...ir.steps import routing_between
from ...job_topology import job_topology
from ...planner import Problem, checked_problem, plan
from ..private import dtensor as private
from ..traced import functional_steps, has_only_collectives, is_watched, run_traced, unwatched
from .mesh_groups import communicator_with
from .moves import Options, Redistribution
from .ordinary import (
    beats_dtensor,
    dtensor_is_right,
    gathers_for_all_to_all,
    is_in_order,
    least_even_shape,
)
from .specs import layouts_of_specs, spec_of_layout
from .submesh import Ends, changing_axes, unlike_slices, within_slice

_MOST_KINDS = 4096
_known: dict[Hashable, "MeshMove | str"] = {}


def move_for(local: Tensor, current: Any, wanted: Any, options: Options) -> "MeshMove | str":
    """Return the move between two specs, or why only DTensor can make it."""
    mesh = current.mesh
    if type(local) is not Tensor and not private.is_plain_data(local):
        return "a sparse or wrapped local tensor"
    traced = is_watched(local)
    # Equal meshes may have different groups. A move keeps its mesh alive, and so the id its own.
    alike = (
        id(mesh),
        id(wanted.mesh),
        private.move_key(current, wanted),
        local.dtype,
        traced,
        options,
    )
    try:
        found = _known.get(alike)
    except TypeError:  # a symbolic size has no hash
        return _new_move(local, current, wanted, options, traced)
    if found is None:
        found = _new_move(local, current, wanted, options, traced)
        if not isinstance(found, str):
            remember(_known, alike, found, _MOST_KINDS)
    return found


def _new_move(
    local: Tensor, current: Any, wanted: Any, options: Options, traced: bool
) -> "MeshMove | str":
    if local.layout != torch.strided:
        return "a sparse or wrapped local tensor"
    mesh = private.mesh_in(current)
    if mesh != private.mesh_in(wanted) or mesh.get_coordinate() is None:
        return "another mesh"
    if not private.has_groups(mesh):
        return "a mesh with no process groups"
    if len(wanted.placements) != mesh.ndim:
        return "placements that do not fit the mesh"
    shape = private.size_hints(current.shape)
    if shape is None:
        return "a size that depends on data"
    with unwatched():
        try:
            ends = layouts_of_specs(current, wanted, shape)
        except ShardplanError:
            return "a masked, norm, bitwise or mixed partial"
        try:
            move = MeshMove(ends, mesh, local.dtype, options, traced)
        except ShardplanError:
            return "a dtype that cannot be moved or reduced exactly"
        move.specs = current, wanted
        return move.decided(local.device)


class MeshMove:
    """One kind of move. Calling it with a local tensor returns the new one."""

    specs: tuple[Any, ...]

    def __init__(
        self, ends: Ends, mesh: Any, dtype: torch.dtype, options: Options, traced: bool
    ) -> None:
        self.ends, self.mesh, self.dtype, self.options = ends, mesh, dtype, options
        self.axes, self.communicator = changing_axes(*ends), communicator_with(mesh)
        self.own = within_slice(ends, self.axes, self.communicator.rank) if self.axes else ends
        for end in self.own:
            check_dtype_fits(end, dtype_of(dtype))
        transport = self.communicator.transport
        self.traced = traced or has_only_collectives(self.communicator)
        self.on_nccl = transport.is_like_nccl(mesh.device_type)
        self.is_dtensors = False
        """Whether it makes DTensor's own calls."""
        self._run: Any = None
        self._check: bool | None = False

    def decided(self, device: torch.device) -> "MeshMove | str":
        """Choose how to run, and return this move, or why only DTensor can make it."""
        if (self.on_nccl or self.traced or not self._sends) and self.is_ordinary:
            self.is_dtensors = True
            return self
        if not all(type(size) is int for size in self.specs[0].shape):
            return self._for_symbolic_sizes()
        move = Redistribution(self.plan, self.communicator)
        if self.options.is_patch and not (self.traced or self._can_reach(move, device)):
            return "a device or submesh that the world's group cannot reach"
        self._run = move.traced if self.traced else move.untraced
        self._check = False if self.options.is_patch or self.is_ordinary else None
        return self

    def __call__(self, local: Tensor, current: Any, wanted: Any, **told: Any) -> Any:
        """`told` are the options of DTensor's own function."""
        async_op = told.get("async_op", False)
        if self._sends and (self.is_dtensors or self.traced or async_op):  # as a run does
            self.communicator.failed_calls.settle(self.own[0].ranks, self.communicator.transport)
        if self.is_dtensors or (async_op and self.is_ordinary):
            return private.dtensor_redistribute_local(local, current, wanted, **told)
        if not self.traced:
            if local.shape != self._local_shape and self._is_ragged(local):
                return private.dtensor_redistribute_local(local, current, wanted, **told)
            return self._run(local, async_op, self._check)
        route, explicit = "->".join(map(str, self.ends)), told.get("is_explicit", False)
        with private.recorded_for_debugging(local, current, wanted, route, explicit):
            return self._run(local)

    @cached_property
    def _local_shape(self) -> Any:
        return self.ends[0].local_shape(self.communicator.rank)

    def _is_ragged(self, local: Tensor) -> bool:
        """Tell whether a shard has other sizes than its spec, but only where no move cuts it.

        DTensor never looks at those, so its users have such shards, as for unequal batches.
        """
        if local.ndim != len(self._local_shape) or not self.is_ordinary:
            return False
        splits = zip(local.shape, self._local_shape, *map(nesting_of, self.ends), strict=True)
        return all(
            size == due or (before and set(self.axes).isdisjoint(before + after))
            for size, due, before, after in splits
        )

    @cached_property
    def _sends(self) -> bool:
        return any(placements_of(self.ends[0])[axis] != Replicate() for axis in self.axes)

    @cached_property
    def is_ordinary(self) -> bool:
        if not self.axes:
            return True
        if not dtensor_is_right(self.ends, self.axes, dtype_of(self.dtype)):
            return False
        changes = list(zip(*map(placements_of, self.own), strict=True))
        extremes = Partial("max"), Partial("min")
        loses_nan = self.dtype.is_floating_point and any(old in extremes for old, _ in changes)
        if loses_nan and not self.options.is_patch:
            return False
        if all(map(is_in_order, self.ends)):
            if not self._sends:
                return True
            if len(changes) == 1 and self.options.memory_limit is None:
                before, after = changes[0]
                return not gathers_for_all_to_all(before, after, self.mesh.device_type)
        ours = self._plan(self.own, on_nccl=True)
        slices = len(self.ends[0].ranks) // len(self.own[0].ranks)
        specs = self.specs
        if not all(type(size) is int for size in specs[0].shape):
            specs = tuple(spec_of_layout(end, self.mesh, self.dtype) for end in self.ends)
        return not beats_dtensor(ours, ours.cost.total_bytes * slices, self.problem(True), specs)

    @cached_property
    def plan(self) -> Plan:
        return self._best_plan(self.ends, "time")

    def _best_plan(self, ends: Ends, objective: Objective) -> Plan:
        """Plan this rank's slice alone, unless only the whole mesh has groups for its steps."""
        own = within_slice(ends, self.axes, self.communicator.rank)
        if (self.on_nccl or self.traced) and own is not ends:
            # One slice of each shape decides, so that all ranks come to the same answer.
            slices = (within_slice(ends, self.axes, r) for r in unlike_slices(ends[0], self.axes))
            if not all(
                self._has_groups(self._plan(one, self.on_nccl, objective)) for one in slices
            ):
                whole = self._plan(ends, self.on_nccl, objective)
                own = ends if self._has_groups(whole) else own
        return self._plan(own, self.on_nccl, objective)

    def _has_groups(self, found: Plan) -> bool:
        groups = self.communicator.transport.capabilities.among(found.participants)
        moves = ((step, step.moves[0]) for step in found.steps if step.groups)
        return all(groups.covering(routing_between(s, m.input, m.output, False)) for s, m in moves)

    def problem(self, on_nccl: bool) -> Problem:
        """Return the move of the whole mesh."""
        limit = self.options.memory_limit
        return checked_problem(*self.ends, self.dtype, self._topology(on_nccl), "time", limit)

    def _plan(self, ends: Ends, on_nccl: bool, objective: Objective = "time") -> Plan:
        return plan(
            *ends, self.dtype, self._topology(on_nccl), objective, self.options.memory_limit
        )

    def _topology(self, on_nccl: bool) -> Any:
        return job_topology(self.communicator, on_nccl, self.options.topology)

    def plans_of_all_slices(self) -> list[tuple[Plan, int]]:
        """Return each distinct plan that the mesh's ranks run, with the number that run it."""
        if len(self.plan.participants) == len(self.ends[0].ranks):
            return [(self.plan, 1)]
        return [
            (self._plan(within_slice(self.ends, self.axes, rank), self.on_nccl), count)
            for rank, count in unlike_slices(self.ends[0], self.axes).items()
        ]

    def _can_reach(self, move: Redistribution, device: torch.device) -> bool:
        try:
            return can_run(*move, device)
        except ShardplanError:
            return False

    def _for_symbolic_sizes(self) -> "MeshMove | str":
        """Plan for the least shape that divides evenly, and scale that plan's indices."""
        shape, units = [], []
        for dim, size in enumerate(self.specs[0].shape):
            pieces = math.lcm(*(least_even_shape(end)[dim] for end in self.ends))
            is_fixed = type(size) is int
            # The compiler guards on this, and traces again for sizes that fail it.
            if not is_fixed and size % pieces:
                return "symbolic sizes that do not divide evenly"
            shape.append(size if is_fixed else pieces)
            units.append(1 if is_fixed else size // pieces)
        source, target = (
            layout_on(tuple(shape), end.mesh, placements_of(end), nesting_of(end))
            for end in self.ends
            if end.mesh
        )
        least = self._best_plan((source, target), "bytes")
        if functional_steps(least, self.communicator) is None:
            return "symbolic sizes that no collective fits"
        self._run = lambda local: run_traced(least, [local], local, self.communicator, units)[0]
        return self
