"""`execute` as Dynamo traces it. This module is imported only then."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from .executor import as_result, listed
from .groups import communicator_of
from .ir.plan import Plan
from .pytorch.in_graph import in_graph, while_tracing


def execute_in_graph(
    execute: Callable[..., Any],
    local: Any,
    plan: Any,
    out: Any,
    group: Any,
    async_op: bool,
    check: bool | None,
    replicated_loss: bool,
) -> Any:
    """Trace `execute`, or break the graph for what only eager code can do."""
    # Dynamo answers False if it is asked about both classes at once.
    is_torch = group is None or isinstance(group, ProcessGroup) or isinstance(group, DeviceMesh)  # noqa: SIM101
    shards = _flat(local)
    if async_op or not is_torch or not all(isinstance(one, torch.Tensor) for one in shards):
        options = out, group, async_op, check, replicated_loss
        return torch.compiler.disable(execute)(local, plan, *options)
    results = in_graph(_as_list, local, execute, plan, group, replicated_loss)
    names = while_tracing(_names, plan, group)
    if out is not None:
        for target, result in zip(_flat(out, names), results, strict=True):
            target.copy_(result)
        return out if results else None
    if not (isinstance(local, dict) or plan.named):
        return as_result(results)
    by_name: dict[str, list[Any]] = {}
    for name, result in zip(names, results, strict=True):
        by_name.setdefault(name, []).append(result)
    return {name: as_result(own) for name, own in by_name.items()} or None


def _flat(shards: Any, names: Any = None) -> list[Any]:
    if isinstance(shards, dict):
        return [one for name in dict.fromkeys(names or shards) for one in _flat(shards[name])]
    return list(shards) if isinstance(shards, (list, tuple)) else [] if shards is None else [shards]


def _as_list(local: Any, execute: Any, plan: Plan, group: Any, replicated_loss: bool) -> list[Any]:
    return listed(execute(local, plan, None, group, False, False, replicated_loss))


def _names(plan: Plan, group: Any) -> tuple[str, ...]:
    """Return the name of each of this rank's output shards."""
    communicator = communicator_of(group)
    if communicator is None:
        return ()
    by_tensor = communicator.executable(plan).shards_by_tensor(communicator.rank)
    pairs = zip(plan.tensors, by_tensor, strict=True)
    return tuple(tensor.name for tensor, own in pairs for _ in own.outputs)
