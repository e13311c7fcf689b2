"""Every private name of torch that the executor uses.

Importing this module needs none of them, so a name that torch drops breaks only the feature that
calls it. Runs do without the four that they use, but are then slower.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


foreach_copy: Callable[[list[Tensor], list[Tensor]], object] = getattr(
    torch, "_foreach_copy_", _copy_each
)
"""Copies each source to its target, in as few kernel launches as torch can."""
inference_mode: Callable[[bool], AbstractContextManager[object]] = getattr(
    torch._C, "_InferenceMode", torch.inference_mode
)
"""Does what torch.inference_mode does, without its four calls in Python."""
increment_versions: Callable[[Sequence[Tensor]], object] = getattr(
    torch._C, "_increment_version", torch.autograd.graph.increment_version
)
"""Tells autograd that tensors have been written to."""
storage_at: Callable[[int, torch.device, int], torch.UntypedStorage] | None = getattr(
    torch._C, "_construct_storage_from_data_pointer", None
)
"""Returns a storage over so many bytes at an address on a device, which it does not own."""
functional_collectives = torch.ops._c10d_functional
"""A namespace of operators. torch looks each one up when it is first used."""


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Hide the operations in a block from all active dispatch modes."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def default_store() -> "dist.Store":
    """Return the store of the default process group."""
    return dist.distributed_c10d._get_default_store()


def group_named(name: Any) -> "dist.ProcessGroup":
    """Return the process group whose `group_name` is `name`."""
    return dist.distributed_c10d._resolve_process_group(name)


def backend_names(group: "dist.ProcessGroup") -> dict[str, str]:
    """Return the name of a group's backend for each device type."""
    if group not in dist.distributed_c10d._world.pg_backend_config:  # vLLM builds such groups
        return {device.type: group._get_backend(device).name() for device in group._device_types}
    # The configuration is a string such as "cpu:gloo,cuda:nccl".
    pairs = (entry.partition(":") for entry in dist.get_backend_config(group).split(","))
    return {device: name for device, _, name in pairs}


def backend_of(group: "dist.ProcessGroup", device: torch.device) -> Any:
    """Return the backend object that serves a device in a group."""
    return group._get_backend(device)


def initialization_query(backend: Any) -> Callable[[], bool] | None:
    """Return a function that tells whether a backend has connected, if it does so lazily."""
    return getattr(backend, "_is_initialized", None)


def timeout_of(backend: Any, default: timedelta) -> timedelta:
    """Return a backend's timeout, or `default` if it does not tell."""
    return getattr(getattr(backend, "options", None), "_timeout", default)
