"""Ranks tell each other their hosts and their jobs, as a group may join several jobs."""

import sys
import uuid
from collections.abc import Sequence
from typing import NamedTuple

from ..executor import Communicator, all_gather_json
from ..job_topology import own_host


class Peers(NamedTuple):
    """What one rank knows of each rank of a group."""

    hosts: list[str | None]
    world_ranks: Sequence[int | None] | None
    """Each one's rank in this rank's own torch world, if it has one. None if that is not known."""


def introduce(communicator: Communicator, ranks: Sequence[int], *, on_mesh: bool) -> Peers:
    """Have `ranks` meet. If `on_mesh`, the group is the world, and `ranks` may be a part of it."""
    dist, size = sys.modules.get("torch.distributed"), communicator.size
    group = getattr(communicator.transport, "group", None)  # MPI's has none
    world = offset = None
    if dist and group and dist.is_initialized():
        world, offset = _name_of_the_world(communicator), dist.get_rank() - communicator.rank
    # An offset is alike on many ranks, and equal values travel once.
    told = all_gather_json([own_host(), world, offset], ranks, communicator)
    hosts: list[str | None] = [None] * size
    world_ranks: list[int | None] = [None] * size
    for rank, (host, theirs, their_offset) in zip(ranks, told, strict=True):
        hosts[rank] = host
        if world and theirs == world:
            world_ranks[rank] = rank + their_offset
    if not (dist and world):
        return Peers(hosts, None)
    if on_mesh:
        return Peers(hosts, range(size))
    if communicator.transport.is_fake:  # there are no peers to ask
        return Peers(hosts, tuple(dist.get_process_group_ranks(group)))
    return Peers(hosts, range(size) if world_ranks == list(range(size)) else tuple(world_ranks))


def _name_of_the_world(communicator: Communicator) -> str:
    """Return a name that just the ranks of this world share. The first to ask chooses it."""
    if communicator.transport.is_fake:
        return "fake"
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store().compare_set("shardplan/world", "", uuid.uuid4().hex).decode()
