"""The ranks that move a model together, and what they know of each other."""

import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from ..executor import (
    Communicator,
    Reports,
    communicator_for,
    handshake,
    listed,
    member_of,
    prepare_run,
    sum_over_ranks,
)
from ..executor.transports.transport import Alone
from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from ..job_topology import own_host
from ..running import communicator_of, is_device_mesh
from ..types import Converted, Group
from .entries import is_module

Report = TypeVar("Report")


class _Introduction(NamedTuple):
    host: str
    world: str | None
    """A name for its torch world, as a group may join several jobs."""
    offset: int
    """Its global rank less its rank in the group. Many ranks share that, so few reports differ."""


class Peers:
    """The ranks of a group or a DeviceMesh, all of which construct this together.

    With no group and no world, the only rank is this process. `tensors` are the caller's `src` or
    `dst`, on whose device the ranks exchange their reports.
    """

    def __init__(self, group: Group, *tensors: object) -> None:
        mesh: Any = group if is_device_mesh(group) else None
        self.mesh = mesh
        if group is None and not _has_a_world():
            self.communicator = Communicator(Alone(None))
        else:
            self.communicator = member_of(communicator_of(group))
        self.rank, self.size = self.communicator.rank, self.communicator.size
        self.ranks: Sequence[int] = range(self.size)
        """The ranks that take part. With a mesh they are global ranks, and may be fewer."""
        if mesh is not None:
            self.ranks = sorted(mesh.mesh.flatten().tolist())
        if self.rank not in self.ranks:
            raise ShardplanError("This rank is not in the mesh; call only on its members.")
        self.is_fake = self.communicator.transport.is_fake
        for device in filter(None, map(_device_in, tensors)):
            # The current device will not do, since every new thread starts on the first.
            with suppress(ShardplanError):  # a later check reports a device that is not served
                self.communicator.transport.on(device)
        told = self.gather(_Introduction, self._introduce)
        self.hosts = [told[rank].host if rank in told else None for rank in range(self.size)]
        self._renumbered: dict[Layout, Layout] = {}
        self.global_ranks = self._global_ranks(told)
        """Each one's rank in this rank's torch world, if it is in that. None if there is none."""

    def gather(self, kind: type[Report], step: Callable[[], Report]) -> Reports[Report]:
        """Take a step on every rank, and return their reports. If one rank raises, all do."""
        return handshake(kind, step, self.ranks, self.communicator)

    def together(self, step: Callable[[], None]) -> None:
        """Take a step on every rank. If one rank raises, all do."""
        self.gather(type(None), step)

    def add_up(self, *numbers: Any) -> list[int]:
        """Return the sum over all ranks of each number or 0-d array, modulo 2**64."""
        return sum_over_ranks(numbers, self.ranks, self.communicator)

    def renumbered(self, layout: Layout) -> Layout:
        """Return a layout of global ranks in the ranks of the group, or raise if it has others."""
        if isinstance(self.global_ranks, range):
            return layout
        from ..pytorch.dtensor.adapters import not_on_torch, renumbered

        if self.global_ranks is None:
            raise not_on_torch()
        if layout not in self._renumbered:
            self._renumbered[layout] = renumbered(layout, self.global_ranks)
        return self._renumbered[layout]

    def _introduce(self) -> _Introduction:
        dist = sys.modules.get("torch.distributed")
        if not (dist and dist.is_initialized() and hasattr(self.communicator.transport, "group")):
            return _Introduction(own_host(), None, 0)
        world = "fake" if self.is_fake else _name_of_the_world()
        return _Introduction(own_host(), world, dist.get_rank() - self.rank)

    def _global_ranks(self, told: Mapping[int, _Introduction]) -> Sequence[int | None] | None:
        world = told[self.rank].world
        if world is None:
            return None
        if self.mesh is not None:
            return range(self.size)
        found = tuple(
            rank + one.offset if one.world == world else None for rank, one in told.items()
        )
        if found == tuple(range(self.size)):
            return range(self.size)
        if self.is_fake:  # there are no peers to ask
            group = getattr(self.communicator.transport, "group", None)
            return tuple(sys.modules["torch.distributed"].get_process_group_ranks(group))
        return found


def reduced_among_ranks(
    plan: Plan, summands: Mapping[str, Any], communicator: Communicator
) -> dict[str, Any]:
    """Run a plan that reduces torch tensors, and return this rank's results.

    A group may serve only GPUs, so those of an offloaded trainer are uploaded for it.
    """
    device = communicator.transport.for_checks().device
    local = {n: t.to(device, non_blocking=True) if t.is_cpu else t for n, t in summands.items()}
    run = prepare_run(plan, lambda: (local, None), communicator, check=False)
    results: dict[str, Any] = run.complete() if run else {}
    return results


def _device_in(tensors: Any) -> Any:
    """Return the GPU of a mapping, a module or a module's method, if it has one."""
    if isinstance(tensors, Converted):
        return _device_in(tensors.end)
    owner = getattr(tensors, "__self__", tensors)
    if is_module(owner):
        owner = dict(owner.named_parameters())
    for value in owner.values() if isinstance(owner, Mapping) else ():
        if isinstance(value, Mapping | Converted) or is_module(value):
            if device := _device_in(value):
                return device
            continue
        for shard in listed(value[0] if isinstance(value, tuple | list) and value else value):
            if getattr(getattr(shard, "device", None), "type", "cpu") not in ("cpu", "meta"):
                return shard.device
    return None


def _has_a_world() -> bool:
    try:
        return communicator_for(None) is not None
    except ShardplanError:
        return False


def _name_of_the_world() -> str:
    """Return a name that just the ranks of this torch world share. The first to ask chooses it."""
    from ..executor.torch_private import default_store

    return default_store().compare_set("shardplan/world", "", uuid.uuid4().hex).decode()
