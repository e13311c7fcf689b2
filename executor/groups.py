"""From the group that a caller names to a transport. Neither torch nor MPI loads unasked."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

from ..ir.errors import ShardplanError, brief
from .collectives import Natives
from .libraries import Library
from .run import Backend


class Group(Protocol):
    def rank(self) -> int: ...

    def size(self) -> int: ...


class Transport(Backend[Any], Protocol):
    """A backend between real ranks."""

    name: str
    device: Any
    natives: Natives
    library: Library
    """What a rank gets if it passes no array."""

    def connect(self, participants: Sequence[int]) -> None: ...

    def adopt(self, shards: list[Any], library: Library) -> list[Any]:
        """A caller's arrays as memories of this backend, without a copy."""

    def tell(self, peers: Sequence[int], data: bytes) -> None:
        """Send to ranks that call `hear` for as many bytes, apart from any run's messages."""

    def hear(self, peer: int, size: int) -> bytes: ...


def resolve_group(group: Any) -> Group | None:
    """The group to run on, or None if this process is not in it."""
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    if nvmath := sys.modules.get("nvmath.distributed.process_group"):
        # These have no public way to the group that they wrap.
        if isinstance(group, nvmath.MPIProcessGroup):
            group = group._mpi_comm
        elif isinstance(group, nvmath.TorchProcessGroup):
            group = group._torch_process_group
    if group is None:
        group = dist and dist.group.WORLD
        if group is None and mpi and mpi.Is_initialized():
            group = mpi.COMM_WORLD
        if group is None:
            raise ShardplanError(
                "No process group exists, so no rank can be reached; call "
                "torch.distributed.init_process_group() first, pass an MPI communicator, "
                "or use simulate()."
            )
    if dist and isinstance(group, dist.ProcessGroup):
        return group  # type: ignore[no-any-return]
    if dist and isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        return None
    if mpi:
        from .backends.mpi import Mpi, on_communicator

        if isinstance(group, Mpi):
            return group
        if isinstance(group, mpi.Comm):
            return on_communicator(group)
    raise ShardplanError(
        f"The group {brief(group)} is no ProcessGroup or MPI communicator; pass one, or None."
    )


def member_of(group: Any) -> Any:
    resolved = resolve_group(group)
    if resolved is None:
        raise ShardplanError("This rank is not in the group; call only on its members.")
    return resolved


@cache
def _torch_backend() -> Any:
    from .backends import torch_distributed

    return torch_distributed


def notes_of(group: Any) -> Transport:
    """The transport by which ranks compare notes."""
    transport: Transport = group if hasattr(group, "comm") else _torch_backend().for_notes(group)
    return transport


def transport_of(group: Any, device: Any = None, library: Library | None = None) -> Transport:
    """For arrays on a device, or else for the group's usual one."""
    if not hasattr(group, "comm"):
        on_torch: Transport = _torch_backend().on_group(group, device)
        return on_torch
    if device is not None and str(device) != "cpu":
        raise ShardplanError(
            f"The tensor is on {device}, but MPI is used for host memory only; "
            "move the tensor, or pass a torch process group."
        )
    mpi: Transport = group.serving(library) if library else group
    return mpi
