"""Ranks tell each other their hosts and their jobs, as a group may join several jobs."""

import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ..executor import Communicator, all_gather_json, communicator_for, listed, member_of
from ..executor.transports.alone import Alone
from ..groups import communicator_of, is_device_mesh
from ..ir.errors import ShardplanError
from ..job_topology import own_host


class Peers(NamedTuple):
    """What one rank knows of each rank of a group."""

    hosts: list[str | None]
    world_ranks: Sequence[int | None] | None
    """Each one's rank in this rank's own torch world, if it has one. None if that is not known."""
    any_asks: bool


def introduce(
    communicator: Communicator, ranks: Sequence[int], on_mesh: bool, asks: bool = False
) -> Peers:
    """Have `ranks` meet. If `on_mesh`, the group is the world, and `ranks` may be a part of it.

    A rank that `asks` needs all of them to take a further step together.
    """
    dist, size = sys.modules.get("torch.distributed"), communicator.size
    group = getattr(communicator.transport, "group", None)  # MPI's has none
    world = offset = None
    if dist and group and dist.is_initialized():
        world, offset = _name_of_the_world(communicator), dist.get_rank() - communicator.rank
    # An offset is alike on many ranks, and equal values travel once.
    told = all_gather_json([own_host(), world, offset, asks], ranks, communicator)
    hosts: list[str | None] = [None] * size
    world_ranks: list[int | None] = [None] * size
    for rank, (host, theirs, their_offset, _) in zip(ranks, told, strict=True):
        hosts[rank] = host
        if world and theirs == world:
            world_ranks[rank] = rank + their_offset
    known: Sequence[int | None] | None = tuple(world_ranks)
    if not (dist and world):
        known = None
    elif on_mesh or world_ranks == list(range(size)):
        known = range(size)
    elif communicator.transport.is_fake:  # there are no peers to ask
        known = tuple(dist.get_process_group_ranks(group))
    return Peers(hosts, known, any(one[-1] for one in told))


def own_job(group: Any, tensors: Any) -> tuple[Communicator, Sequence[int], Peers]:
    """Return a job's communicator and its ranks. With no group at all, it is this process alone."""
    on_mesh = is_device_mesh(group)
    if group is None and not has_a_world():
        communicator = Communicator(Alone(None))
    else:
        communicator = member_of(communicator_of(group) if on_mesh else group)
    ranks = sorted(group.mesh.flatten().tolist()) if on_mesh else range(communicator.size)
    if communicator.rank not in ranks:
        raise ShardplanError("This rank is not in the mesh; call only on its members.")
    check_on_the_device_of(tensors, communicator)
    return communicator, ranks, introduce(communicator, ranks, on_mesh)


def check_on_the_device_of(tensors: Any, communicator: Communicator) -> None:
    """Have ranks check each other on the device of a mapping, a module or a module's method.

    The current device will not do, since every new thread starts on the first.
    """
    torch, owner = sys.modules.get("torch"), getattr(tensors, "__self__", tensors)
    if torch and isinstance(owner, torch.nn.Module):
        owner = dict(owner.named_parameters())
    for value in owner.values() if torch and isinstance(owner, Mapping) else ():
        shards = listed(value[0] if isinstance(value, tuple) and value else value)
        device = getattr(shards[0], "device", None) if shards else None
        if getattr(device, "type", "cpu") not in ("cpu", "meta"):
            with suppress(ShardplanError):  # a later check reports a device that is not served
                communicator.transport.on(device)
            return


def has_a_world() -> bool:
    try:
        return communicator_for(None) is not None
    except ShardplanError:
        return False


def _name_of_the_world(communicator: Communicator) -> str:
    """Return a name that just the ranks of this world share. The first to ask chooses it."""
    if communicator.transport.is_fake:
        return "fake"
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store().compare_set("shardplan/world", "", uuid.uuid4().hex).decode()
