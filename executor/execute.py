"""Runs a plan on torch.distributed."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..ir.errors import ShardplanError, brief, on_rank
from .arguments import as_result, read_shards
from .backends.torch_arrays import torch_dtype
from .backends.torch_distributed import TorchDistributed, default_device
from .handles import Handle, make_way, start
from .lowering import Lowering
from .run import run
from .tensors import accept_input, accept_output, check_apart, device_of


def launch(
    lowering: Lowering, local: Any, out: Any, group: Any, check: bool | None
) -> Handle | None:
    """Start a run, unless this rank has no part in it."""
    plan, group = lowering.plan, resolve_group(group)
    if group is not None and lowering.participants[-1] >= group.size():
        raise ShardplanError(
            f"The plan uses rank {lowering.participants[-1]}, but the process group has only "
            f"{group.size()}; number mesh ranks within the group, or start more processes."
        )
    if group is None or not any(lowering.shards(group.rank())):
        return None
    rank = group.rank()
    try:
        backend = TorchDistributed(group, device_of(rank, local, out) or default_device(group))
        inputs, outputs = _tensors(lowering, rank, local, out, backend.device)
    except ShardplanError as fault:
        if check:
            _agree(lowering, group, str(fault))
        raise
    if check:
        _agree(lowering, group, None)
    make_way()
    if any(step.groups for step in plan.steps):
        backend.connect(lowering.participants)

    shards = inputs + outputs
    program = lowering.program(rank, tuple(shard.stride() for shard in shards), backend.natives)
    result = out if outputs and out is not None else as_result(outputs)
    return start(run(program, backend, shards), result)


def share(value: Any, ranks: Sequence[int], group: dist.ProcessGroup) -> list[Any]:
    """The small JSON value of each of `ranks`, all of which call this."""
    backend = TorchDistributed(group, default_device(group))
    make_way()
    if len(ranks) > 1:
        backend.connect(ranks)
    return backend.share(value, ranks)


def resolve_group(group: Any) -> dist.ProcessGroup | None:
    """The group to run on, or None if this process is not in it."""
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if group is None:
        group = dist.group.WORLD
        if group is None:
            raise ShardplanError(
                "No process group exists, so no rank can be reached; call "
                "torch.distributed.init_process_group() first, or use simulate()."
            )
    if not isinstance(group, dist.ProcessGroup):
        raise ShardplanError(f"The group {brief(group)} is no ProcessGroup; pass one, or None.")
    return group


def _tensors(
    lowering: Lowering, rank: int, local: Any, out: Any, device: torch.device
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    shapes, source, target = lowering.shards(rank), lowering.source, lowering.target
    inputs = read_shards(local, shapes.inputs, source, f"Rank {rank}'s input", accept_input)
    if out is None:
        dtype = torch_dtype(target.dtype)
        return inputs, [torch.empty(shape, dtype=dtype, device=device) for shape in shapes.outputs]
    what = f"Rank {rank}'s out"
    outputs = read_shards(out, shapes.outputs, target, what, accept_output)
    check_apart(inputs, outputs, what)
    # Bytes that arrive straight from a peer would not count as a change otherwise.
    torch.autograd.graph.increment_version(outputs)
    return inputs, outputs


def _agree(lowering: Lowering, group: dist.ProcessGroup, fault: str | None) -> None:
    """Raise on every participant if one has a fault or another plan."""
    digest = hashlib.sha256(lowering.plan.to_json().encode()).hexdigest()
    ranks = lowering.participants
    reports = share([digest, fault], ranks, group)
    for rank, (other, _) in zip(ranks, reports, strict=True):
        if other != reports[0][0]:
            raise ShardplanError(
                f"Rank {rank} runs a different plan from rank {ranks[0]}; "
                "give every rank the same layouts, dtype and options."
            )
    for rank, (_, reported) in zip(ranks, reports, strict=True):
        if reported and not fault:
            raise on_rank(rank, reported)
