"""Runs plans as functional collectives, for compilers and dispatch modes such as CommDebugMode."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..executor import Communicator, Usage, communicator_for, listed, prepare_run
from ..executor.arrays.torch import torch_dtype
from ..executor.lowering.functional import FunctionalStep, matches_eager
from ..executor.transports.torch_distributed import TorchDistributed
from ..executor.transports.torch_functional import Units, in_units, run_steps
from ..ir.caches import cached
from ..ir.layout.layout import shard_table
from ..ir.plan import Plan
from .private import dispatch
from .wrappers import is_wrapper


def must_trace(tensor: Tensor | None) -> bool:
    """Choose between traced and eager execution. Eager runs read and write memory directly.

    That is impossible under a dispatch mode, and for meta, fake and wrapper tensors.
    """
    return is_watched(tensor) or (type(tensor) is not Tensor and is_wrapper(tensor))


def is_watched(tensor: Tensor | None) -> bool:
    """Tell whether a dispatch mode is active, or the tensor is a meta or fake one with no data."""
    if dispatch.has_dispatch_mode():
        return True
    return tensor is not None and (tensor.is_meta or is_fake(tensor))


def is_fake(tensor: Any) -> bool:
    return type(tensor) in dispatch.TRACING_TENSORS


def can_trace(communicator: Communicator, shards: Sequence[Any]) -> bool:
    """Tell whether all shards are torch's tensors and the group is torch's, as tracing needs."""
    on_torch = isinstance(communicator.transport, TorchDistributed)
    return on_torch and all(isinstance(shard, Tensor) for shard in shards)


def check_untraced(
    plan: Plan,
    arguments: Callable[[], tuple[Any, Any]],
    communicator: Communicator,
    check: bool | None,
    usage: Usage,
    inputs: Sequence[Tensor],
) -> None:
    """Join the check that an eager run would make, out of the sight of dispatch modes."""
    executable = communicator.executable(plan)
    is_due = check or (check is None and not communicator.has_checked(executable))
    has_no_memory = (is_fake(t) or t.is_meta or is_wrapper(t) for t in inputs)
    if is_due and not (dispatch.has_fake_mode() or any(has_no_memory)):
        with dispatch.without_modes():
            prepare_run(plan, arguments, communicator, check, usage._replace(is_traced=True))


def functional_steps(plan: Plan, communicator: Communicator) -> list[FunctionalStep] | None:
    """Lower a plan to this rank's functional collectives, or return None if it has no such form."""
    ends = (end.layout for tensor in plan.tensors for end in (tensor.source, tensor.target))
    if plan.memory_limit is not None or any(shard_table(end).cells for end in ends):
        return None
    return communicator.executable(plan).functional(
        communicator.rank, _transport_of(communicator).as_collectives
    )


def run_traced(
    plan: Plan,
    inputs: Sequence[Tensor],
    like: Tensor,
    communicator: Communicator,
    units: Units | None = None,
    as_eager: bool = False,
) -> list[Tensor]:
    """Return this rank's new shards, in the plan's order, without writing any tensor in place.

    Results go on the device of `like`. `units[d]` scales dim `d` from the planned to the real size.
    With `as_eager`, it makes the calls of an eager run, so that peers need not be traced.
    """
    steps, rank = functional_steps(plan, communicator), communicator.rank
    if steps is not None and as_eager:
        capabilities = communicator.transport.on(like.device).capabilities
        if not matches_eager(communicator.executable(plan).lowering(rank, capabilities), steps):
            steps = None
    if steps is None:
        groups = json.dumps(_transport_of(communicator).names_of_groups())
        arguments = [like, *inputs], plan.to_json(), groups, rank
        if not (is_fake(like) and dispatch.is_tracing_a_checkpoint()):
            return list(_ordered_operator(*arguments))[1:]
        # A compiler cannot recompute an ordered operator. A wait also keeps it from being dropped.
        done, *outputs = _recomputable_operator(*arguments)
        dispatch.wait_for(done)
        return list(outputs)
    buffers, each = {}, iter(inputs)
    for tensor in plan.tensors:
        table = shard_table(tensor.source.layout)
        scale = units or [1] * len(tensor.source.layout.shape)
        buffers[tensor.source.name] = {
            row: next(each).reshape(in_units(table.shape(row), scale))
            for row in table.rows_of(rank)
        }
    run_steps(steps, buffers, _transport_of(communicator), like, units)
    outputs = []
    for tensor in plan.tensors:
        for shard in buffers[tensor.target.name].values():
            shape = [a * b for a, b in zip(shard.shape[::2], shard.shape[1::2], strict=True)]
            # Autograd would refuse to let a caller change a view in place.
            outputs.append(dispatch.untracked_view(shard.contiguous(), shape))
    return outputs


def _transport_of(communicator: Communicator) -> TorchDistributed:
    assert isinstance(communicator.transport, TorchDistributed)
    return communicator.transport


def _run_as_one_op(tensors: list[Tensor], saved: str, groups: str, rank: int) -> list[Tensor]:
    """Run a plan eagerly inside a custom operator, where it has no functional form.

    The first input only gives the device, and the first output is a token to wait for. The plan
    and the groups come as text, so that a graph from the compile cache has them too.
    """
    plan, (whole, axes) = _loaded(saved), TorchDistributed.groups_named(json.loads(groups))
    root = communicator_for(whole)
    assert root is not None
    if groups not in root.subgroups:
        root.subgroups[groups] = root.with_transport(_transport_of(root).with_axes(axes))
    communicator, each = root.subgroups[groups], iter(tensors[1:])
    shapes = communicator.executable(plan).shards_by_tensor(rank)
    local = {
        tensor.name: [next(each) for _ in shards.inputs] or [tensors[0].new_empty(0)]
        for tensor, shards in zip(plan.tensors, shapes, strict=True)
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


_ordered_operator, _recomputable_operator = _operator("execute"), _operator("execute_in_checkpoint")
# A rank that only sends has no use for the result, and a compiler would drop its call.
dispatch.mark_as_ordered(_ordered_operator)
_loaded = cached(256)(partial(Plan.from_json, reprice=False))
