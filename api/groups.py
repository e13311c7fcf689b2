"""Finds the communicator for what a caller passes as `group`, which may also be a DeviceMesh."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .executor import Communicator, communicator_for
from .ir.errors import ShardplanError


def is_device_mesh(group: Any) -> bool:
    """Tell whether a value is a DeviceMesh, without importing torch."""
    module = sys.modules.get("torch.distributed.device_mesh")
    return module is not None and isinstance(group, module.DeviceMesh)


def communicator_of(group: Any) -> Communicator | None:
    """Return a group's communicator, or None if this process is not in the group.

    A DeviceMesh gives a communicator of all ranks that also uses the mesh's process groups.
    """
    if group is None or not is_device_mesh(group):
        return communicator_for(group)
    from .pytorch.dtensor.mesh_groups import communicator_with

    return communicator_with(group)


def watching(group: Any) -> AbstractContextManager[None]:
    """Record an error in the block as a failed call that all the group's ranks may have begun."""
    try:
        communicator = communicator_of(group)
    except ShardplanError:
        communicator = None
    if communicator is None:
        return nullcontext()
    ranks = group.mesh.flatten().tolist() if is_device_mesh(group) else range(communicator.size)
    return communicator.failed_calls.watching(ranks, communicator.transport)
