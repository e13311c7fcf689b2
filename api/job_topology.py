"""The topology that a running job is planned for: its hosts, and the prices of its backend."""

import os
import socket
from collections.abc import Sequence
from dataclasses import replace

from .executor import Communicator
from .ir.caches import cached
from .ir.topology import Nccl, Topology

# The variables for a job's number of ranks and of nodes, which are alike on all its ranks.
# LOCAL_WORLD_SIZE is not, where nodes differ in size.
_LAUNCHERS = (("WORLD_SIZE", "GROUP_WORLD_SIZE"), ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"))
_USUAL_NODES = Topology(ranks_per_node=8)


def job_topology(
    communicator: Communicator,
    on_nccl: bool,
    given: Topology | None = None,
    hosts: Sequence[str | None] | None = None,
) -> Topology | None:
    """Return the topology to plan for on a group. Every rank gets the same.

    The caller's own comes first, then the ranks' `hosts` if the call has exchanged those, and then
    what the launcher's variables say.
    """
    if given is None and hosts and not communicator.transport.is_fake:
        given = _on_hosts(hosts)
    elif given is None:
        given = _as_launched(communicator.size, on_nccl)
    return _for_backend(given, on_nccl, communicator.size)


@cached(256)
def _for_backend(topology: Topology | None, on_nccl: bool, world_size: int) -> Topology | None:
    """Give a topology NCCL's parameters if the job runs on NCCL, and take them away if not."""
    if not on_nccl:
        return topology and replace(topology, nccl=None)
    topology = topology or Topology()
    return replace(topology, nccl=replace(topology.nccl or Nccl(), world_size=world_size))


def _as_launched(world_size: int, on_nccl: bool) -> Topology | None:
    """Return nodes of equal size, if a launcher has started the whole world on several.

    With no word from one, GPUs are taken to come eight to a node.
    """
    for ranks, nodes in _LAUNCHERS:
        count = os.environ.get(nodes, "")
        if count.isdecimal() and os.environ.get(ranks) == str(world_size):
            return _even_nodes(world_size, int(count))
    return _USUAL_NODES if on_nccl and world_size > 8 else None


@cached(16)
def _even_nodes(world_size: int, count: int) -> Topology | None:
    return Topology(ranks_per_node=-(-world_size // count)) if count > 1 else None


def launcher_variables() -> list[str | None]:
    """Return the values of all the variables that a job's topology may depend on."""
    return [os.environ.get(name) for names in _LAUNCHERS for name in names]


def own_host() -> str:
    """Name this rank's node. Each of torchrun's agents counts as one."""
    return f"{socket.gethostname()}/{os.environ.get('GROUP_RANK', '')}"


def _on_hosts(hosts: Sequence[str | None]) -> Topology | None:
    """Return the nodes of ranks on these hosts, or None if there is only one.

    A rank whose host is not known gets a node of its own.
    """
    if len(set(hosts) - {None}) < 2:
        return None
    number: dict[object, int] = {}
    nodes = [number.setdefault(host or rank, len(number)) for rank, host in enumerate(hosts)]
    widest = nodes.count(0)
    if nodes == [rank // widest for rank in range(len(nodes))]:
        return Topology(ranks_per_node=widest)
    return Topology(nodes=nodes)
