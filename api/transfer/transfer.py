"""Moves many named tensors into existing ones, again and again."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from ..compiling import never_compiled
from ..executor import (
    INPUTS,
    OUTPUTS,
    Communicator,
    Handle,
    Report,
    agreed,
    all_gather_json,
    check_ranks,
    handshake,
    library_of,
    listed,
    member_of,
    prepare_run,
)
from ..groups import communicator_of, is_device_mesh
from ..ir.errors import ShardplanError
from ..ir.plan import Plan
from ..ir.topology import Topology
from ..job_topology import as_launched, for_backend, on_hosts, own_host
from ..local_shards import Part
from ..planner import checked_options, plan_many
from .discovery import SIDES, Discovery, Entry, Named, describe_entries, entries_of_side


class Transfer:
    """Writes the tensors of `src` into those of `dst` with the same names, in place.

    A value is a DTensor, ShardTensor or ShardedTensor, or a pair of this rank's shard and its
    layout. A rank lists only what it holds. All ranks of `group` construct this together, and
    then call `run` or `start` any number of times. Collectives use the groups of the tensors'
    meshes, and of `group` if that is a DeviceMesh.
    """

    plan: Plan

    @never_compiled
    def __init__(
        self,
        src: Named,
        dst: Named,
        group: Any = None,
        topology: Topology | None = None,
        memory_limit: int | str | None = None,
    ) -> None:
        on_mesh = is_device_mesh(group)
        communicator = member_of(communicator_of(group) if on_mesh else group)
        everyone = sorted(group.mesh.flatten().tolist()) if on_mesh else range(communicator.size)
        if communicator.rank not in everyone:
            raise ShardplanError("This rank is not in the mesh; call only on its members.")
        self._entries: list[dict[str, Entry]] = []
        self._dst, axes = dst, {}

        def describe() -> Report:
            options = checked_options(topology, memory_limit)
            sides = zip((src, dst), SIDES, strict=True)
            self._entries = [entries_of_side(*side, communicator) for side in sides]
            if meshes := ({"group": group} if on_mesh else {}) | self._meshes():
                from .subgroups import own_axes

                axes.update(own_axes(meshes, communicator))
            report = describe_entries(self._entries, communicator.rank) | {"axes": list(axes)}
            return report | {"topology": repr(options[0]), "memory limit": str(options[1])}

        reports = handshake(describe, everyone, communicator)
        for option in ("topology", "memory limit"):
            agreed(reports, option)
        discovery = Discovery(reports, communicator.size)
        ends, dtypes = discovery.tensors()
        if any(report["axes"] for report, _ in discovery.distinct):
            from .subgroups import with_shared_axes

            communicator = with_shared_axes(communicator, axes, discovery.distinct)
        layouts = {name: (source.layout, target.layout) for name, (source, target) in ends.items()}
        cluster = self._topology(topology, communicator, everyone)
        self.plan = self._plan = plan_many(layouts, dtypes, cluster, memory_limit=memory_limit)
        self._communicator, self._ends = communicator, list(ends.values())
        self._finishers = [e.finish for e in self._entries[OUTPUTS].values() if e.finish]
        check_ranks(self._plan, self._shards, communicator, everyone)

    @never_compiled
    def start(self, *, check: bool = False) -> Handle:
        """Begin a run. Leave all the tensors alone until the handle's `wait()` returns."""
        run = prepare_run(self._plan, *self._shards(), self._communicator, check)
        if run and self._finishers:
            run.then(self._finish)
        return run.start(self._dst) if run else Handle(None, self._communicator.runs, self._dst)

    @never_compiled
    def run(self, *, check: bool = False) -> Any:
        """Write the sources' present values into `dst`, and return that.

        With `check`, ranks first make sure that they run the same plan on fitting tensors.
        """
        if run := prepare_run(self._plan, *self._shards(), self._communicator, check):
            run.complete()
            self._finish()
        return self._dst

    def _finish(self) -> None:
        for finish in self._finishers:
            finish()

    def _topology(
        self, given: Topology | None, communicator: Communicator, everyone: Sequence[int]
    ) -> Topology | None:
        """Agree on the ranks' hosts, and on whether their tensors travel as on NCCL."""
        entries = (entry for side in self._entries for entry in side.values())
        shards = (shard for entry in entries for shard in listed(entry.local()))
        devices = {getattr(shard.device, "type", "cpu") for shard in islice(shards, 1)}
        on_nccl = any(map(communicator.transport.is_like_nccl, devices))
        told = all_gather_json([own_host(), on_nccl], everyone, communicator)
        hosts = {rank: host for rank, (host, _) in zip(everyone, told, strict=True)}
        if given is None and communicator.transport.is_fake:  # there are no peers to ask
            given = as_launched(communicator.size, on_nccl)
        elif given is None:
            given = on_hosts([hosts.get(rank) for rank in range(communicator.size)])
        return for_backend(given, any(on_nccl for _, on_nccl in told), communicator.size)

    def _meshes(self) -> dict[str, Any]:
        """Return the mesh of each tensor that has one, in one order on all ranks."""
        return {
            f"{side} {name}": entries[name].device_mesh
            for side, entries in zip(SIDES, self._entries, strict=True)
            for name in sorted(entries)
            if entries[name].device_mesh is not None
        }

    def _shards(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return this rank's inputs and outputs, as the plan has them."""
        sides: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        rank, lacking = self._communicator.rank, []
        by_tensor = self._communicator.executable(self._plan).shards_by_tensor(rank)
        for tensor, ends, shapes in zip(self._plan.tensors, self._ends, by_tensor, strict=True):
            for side in (INPUTS, OUTPUTS):
                entry, parts = self._entries[side].get(tensor.name), ends[side].parts
                if not shapes[side]:
                    continue
                if all(0 in shape for shape in shapes[side]):
                    dtype = (tensor.source, tensor.target)[side].dtype
                    lacking.append((sides[side], tensor.name, shapes[side], dtype))
                elif entry:
                    local = entry.local()
                    sides[side][tensor.name] = (
                        local if parts is None else _views(local, parts[rank])
                    )
        if lacking:
            empty = self._maker_of_empty_shards()
            for own, name, due, dtype in lacking:
                own[name] = [empty(shape, dtype) for shape in due]
        return sides

    def _maker_of_empty_shards(self) -> Callable[..., Any]:
        """Return a function that makes empty shards, which a rank need not list."""
        entries = (entry for side in self._entries for entry in side.values())
        for like in (shard for entry in entries for shard in listed(entry.local())):
            return partial(library_of(like, "A shard").empty, device=like.device)
        transport = self._communicator.transport.on(None)
        return partial(transport.library.empty, device=transport.device)


def _views(local: Any, parts: list[Part]) -> list[Any]:
    shards = listed(local)
    return [shards[shard][(*slices, ...)] for shard, slices in parts]
