"""Runs plans on tensors that a compiler traces, or that a dispatch mode watches."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

from ..executor import Communicator, communicator_for, listed, prepare_run
from ..executor.arrays.torch import torch_dtype
from ..executor.arrays.torch_parts import Units, in_units
from ..executor.lowering.functional import FunctionalStep
from ..executor.transports.torch_distributed import TorchDistributed
from ..executor.transports.torch_functional import run_steps
from ..ir.layout.layout import shard_table
from ..ir.plan import Plan

_TRACING = FakeTensor, FunctionalTensor
_CHECKPOINTING = _CachingTorchDispatchMode, _CachedTorchDispatchMode


unwatched: Callable[[], AbstractContextManager[None]] = _disable_current_modes
"""Hides operations from all dispatch modes, as those that only read a mesh must be."""


def is_watched(tensor: Tensor | None) -> bool:
    """Tell whether a move must be functional: it is traced, watched by a mode, or has no data."""
    if torch._C._len_torch_dispatch_stack():
        return True
    return tensor is not None and (tensor.is_meta or is_fake(tensor))


def has_only_collectives(communicator: Communicator) -> bool:
    """Tell whether ranks are threads of one process, which torch gives no messages."""
    return communicator.transport.name == "threaded"


def is_fake(tensor: Any) -> bool:
    return type(tensor) in _TRACING


def can_trace(communicator: Communicator, shards: Sequence[Any]) -> bool:
    """Tell whether a run is of torch's tensors on torch's groups."""
    on_torch = isinstance(communicator.transport, TorchDistributed)
    return on_torch and all(isinstance(shard, Tensor) for shard in shards)


def functional_steps(plan: Plan, communicator: Communicator) -> list[FunctionalStep] | None:
    """Return this rank's steps, or None if only the executor can run the plan."""
    ends = (end.layout for tensor in plan.tensors for end in (tensor.source, tensor.target))
    if plan.memory_limit is not None or any(shard_table(end).cells for end in ends):
        return None
    return communicator.executable(plan).functional(
        communicator.rank, _of(communicator).as_collectives
    )


def run_traced(
    plan: Plan,
    inputs: Sequence[Tensor],
    like: Tensor,
    communicator: Communicator,
    units: Units | None = None,
) -> list[Tensor]:
    """Return this rank's new shards, in the plan's order, without writing any tensor in place.

    `like` has the device. With `units`, each index of the plan stands for so many of the tensors'.
    """
    steps, rank = functional_steps(plan, communicator), communicator.rank
    if steps is None:
        groups = json.dumps(_of(communicator).names_of_groups())
        arguments = [like, *inputs], plan.to_json(), groups, rank
        if not (is_fake(like) and _in_checkpoint()):
            return list(_in_order(*arguments))[1:]
        # A compiler cannot recompute an ordered operator. It keeps whatever is waited for.
        done, *outputs = _recomputable(*arguments)
        torch.ops._c10d_functional.wait_tensor(done)
        return list(outputs)
    buffers, each = {}, iter(inputs)
    for tensor in plan.tensors:
        table, own = (
            shard_table(tensor.source.layout),
            units or [1] * len(tensor.source.layout.shape),
        )
        buffers[tensor.source.name] = {
            row: next(each).reshape(in_units(table.shape(row), own)) for row in table.rows_of(rank)
        }
    run_steps(steps, buffers, _of(communicator), like, units)
    outputs = []
    for tensor in plan.tensors:
        for shard in buffers[tensor.target.name].values():
            shape = [a * b for a, b in zip(shard.shape[::2], shard.shape[1::2], strict=True)]
            # Autograd would refuse to let a caller change a view in place.
            outputs.append(torch.ops.aten._unsafe_view(shard.contiguous(), shape))
    return outputs


def _in_checkpoint() -> bool:
    """Tell whether a compiler is tracing a checkpoint.

    torch 2.11 tags a checkpoint's nodes beforehand. Later releases trace it under these modes.
    """
    under_mode = any(isinstance(m, _CHECKPOINTING) for m in _get_current_dispatch_mode_stack())
    return under_mode or "recompute" in fx_traceback.get_current_meta()


def _of(communicator: Communicator) -> TorchDistributed:
    assert isinstance(communicator.transport, TorchDistributed)
    return communicator.transport


def _run_as_one_op(tensors: list[Tensor], saved: str, groups: str, rank: int) -> list[Tensor]:
    """Run the executor, for a plan that no collective fits. The first tensor only has the device.

    The plan and the groups come as text, so that a graph from the compile cache has them too.
    """
    plan, (whole, axes) = _loaded(saved), TorchDistributed.groups_named(json.loads(groups))
    root = communicator_for(whole)
    assert root is not None
    if groups not in root.subgroups:
        root.subgroups[groups] = root.with_transport(_of(root).with_axes(axes))
    communicator, each = root.subgroups[groups], iter(tensors[1:])
    shapes = communicator.executable(plan).shards_by_tensor(rank)
    local = {
        tensor.name: [next(each) for _ in own.inputs] or [tensors[0].new_empty(0)]
        for tensor, own in zip(plan.tensors, shapes, strict=True)
    }
    run = prepare_run(plan, lambda: (local, None), communicator, check=False)
    return [tensors[0].new_empty(1), *listed(run and run.complete())]


def _empty_outputs(tensors: list[Tensor], saved: str, groups: str, rank: int) -> list[Tensor]:
    outputs = [tensors[0].new_empty(1)]
    for tensor in _loaded(saved).tensors:
        table, dtype = shard_table(tensor.target.layout), torch_dtype(tensor.target.dtype)
        outputs += (tensors[0].new_empty(shape, dtype=dtype) for shape in table.shapes_of(rank))
    return outputs


def _operator(name: str) -> Any:
    operator = torch.library.custom_op(f"shardplan::{name}", _run_as_one_op, mutates_args=())
    operator.register_fake(_empty_outputs)
    return operator


_in_order, _recomputable = _operator("execute"), _operator("execute_in_checkpoint")
# A rank that only sends has no use for the result, and a compiler would drop its call.
_in_order.register_effect(EffectType.ORDERED)
_loaded = lru_cache(maxsize=256)(Plan.from_json)
