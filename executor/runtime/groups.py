"""Finds the communicator of the group that a caller names."""

import sys
from typing import Any

from ...ir.errors import ShardplanError, brief
from ..transports import TRANSPORTS, load_transport
from ..transports.transport import NOT_A_MEMBER, Transport
from .communicator import Communicator


def communicator_for(group: Any) -> Communicator | None:
    """Return a group's communicator, or None if this process is not a member.

    If `group` is None, it stands for the world.
    """
    if isinstance(group, Communicator):
        return group
    for library, module in TRANSPORTS.items():
        kind = sys.modules.get(library) and load_transport(module)
        if kind and (resolved := kind.resolve(group)) is not None:
            return None if resolved is NOT_A_MEMBER else _stored_communicator(resolved, kind)
    if group is None:
        raise ShardplanError(
            "No process group exists, so no rank can be reached; call "
            "torch.distributed.init_process_group() first, pass an MPI communicator, "
            "or use simulate()."
        )
    raise ShardplanError(
        f"The group {brief(group)} is no process group or communicator of "
        f"{' or '.join(TRANSPORTS)}; pass one, or None."
    )


def member_of(group: Any) -> Communicator:
    """Return a group's communicator, and raise if this process is not a member."""
    communicator = communicator_for(group)
    if communicator is None:
        raise ShardplanError("This rank is not in the group; call only on its members.")
    return communicator


def _stored_communicator(group: Any, kind: type[Transport]) -> Communicator:
    """Return the communicator that is stored with a library's group, creating it on first use."""
    state = kind.state_of(group)
    if "communicator" not in state:
        world = kind.resolve(None)
        is_root = world is None or kind.state_of(world) is state
        state["communicator"] = Communicator(
            kind(group), None if is_root else _stored_communicator(world, kind)
        )
    communicator: Communicator = state["communicator"]
    return communicator
