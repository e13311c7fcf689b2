"""Moves local shards between two adapters, on the process groups that their meshes have."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from ...executor import Communicator, as_result, checked_shards, listed, member_of, prepare_run
from ...ir.layout.layout import Shape
from ...ir.plan import Plan
from ...ir.topology import Topology
from ...job_topology import job_topology
from ...planner import plan
from ..private import dtensor as private
from ..traced import has_only_collectives, is_watched, run_traced, unwatched
from .adapters import Adapter
from .async_tensor import AsyncTensor
from .mesh_groups import communicator_with
from .slices import on_common_axes


class Options(NamedTuple):
    topology: Topology | None = None
    memory_limit: int | str | None = None
    is_patch: bool = False
    """Whether the program called DTensor, and so expects no check and the backend's own max."""


class Redistribution(NamedTuple):
    """A plan in global ranks, and the communicator that has its meshes' groups.

    It returns this rank's new shards, or an empty tensor. With nothing to do, the same ones.
    """

    plan: Plan
    communicator: Communicator

    def __call__(self, local: Any, async_op: bool = False) -> Any:
        is_traced = _is_traced(local) or has_only_collectives(self.communicator)
        return self.traced(local) if is_traced else self.untraced(local, async_op)

    def untraced(self, local: Any, async_op: bool = False, check: bool | None = None) -> Any:
        plan, communicator = self
        executable = communicator.executable(plan)
        shapes = executable.shards(communicator.rank)
        if isinstance(local, torch.Tensor) and shapes.inputs != (local.shape,):
            local = _as_planned(local, shapes.inputs)
        if not plan.steps and not isinstance(local, list) and shapes == ((local.shape,),) * 2:
            return local
        # Some ranks may have returned by now, but only if the plan sends nothing.
        check = executable.communicates and check
        run = prepare_run(plan, lambda: (local, None), communicator, check)
        if run and async_op and len(shapes.outputs) == 1:
            return AsyncTensor(run.start(run.result), run.result)
        result = run and run.complete()
        return self._nothing(local) if result is None else result

    def traced(self, local: Any) -> Any:
        plan, communicator = self
        executable = communicator.executable(plan)
        shapes = executable.shards(communicator.rank)
        if isinstance(local, torch.Tensor):
            local = _as_planned(local, shapes.inputs)
            if not plan.steps and shapes == ((local.shape,),) * 2:
                return local
        inputs = checked_shards(local, executable, communicator.rank)
        outputs = run_traced(plan, inputs, listed(local)[0], communicator) if any(shapes) else []
        return as_result(outputs) if outputs else self._nothing(local)

    def _nothing(self, local: Any) -> Any:
        # DTensor's backward needs as many dims here as the tensor has.
        dims = max(len(self.plan.tensors[0].target.layout.shape), 1)
        return listed(local)[0].new_empty((0,) * dims)


def _is_traced(local: Any) -> bool:
    first = listed(local)[0]
    return is_watched(first) or not private.is_plain_data(first)


def _as_planned(local: torch.Tensor, shapes: Sequence[Shape]) -> torch.Tensor:
    """Reshape an empty shard, as DTensor gives those, and ranks outside its mesh, any shape."""
    if not shapes:
        return local.new_empty(0)
    is_empty = len(shapes) == 1 and 0 in shapes[0] and not local.numel()
    return local.new_empty(shapes[0]) if is_empty else local


def redistribution_between(
    source: Adapter, target: Adapter, local: Any, options: Options
) -> Redistribution:
    """Plan a move of shards like `local` between any two meshes."""
    dtype, is_traced = listed(local)[0].dtype, _is_traced(local)
    with unwatched() if is_traced else nullcontext():
        layouts, meshes = (source.layout, target.layout), [source.device_mesh]
        if source.device_mesh is not target.device_mesh:
            layouts = on_common_axes(source, target)
            meshes.append(target.device_mesh)
        communicator, mesh = communicator_with(*filter(None, meshes)), meshes[-1] or meshes[0]
    # Only on one mesh do all the ranks see the same subgroups, and so the same backends.
    transport = (communicator if len(meshes) == 1 else member_of(None)).transport
    device_type = mesh.device_type if mesh else transport.device.type
    on_nccl = transport.is_like_nccl(device_type)
    topology = job_topology(communicator, on_nccl, options.topology)
    planned = plan(*layouts, dtype, topology, memory_limit=options.memory_limit)
    return Redistribution(planned, communicator)
