"""Moves many named tensors into existing ones, again and again."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..compiling import never_compiled
from ..executor import (
    INPUTS,
    OUTPUTS,
    Handle,
    Report,
    Run,
    agreed,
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
from ..job_topology import as_launched, for_backend, on_hosts
from ..local_shards import device_of, order_of_shards
from ..planner import checked_options, plan_many
from .discovery import Discovery, describe_sides, views_of_parts
from .entries import Entry
from .peers import check_on_the_device_of, introduce
from .sides import Named, Side, is_loader
from .summary import summary

Entries = Sequence[dict[str, Entry]]
"""One rank's entries of `src` and of `dst`."""


class Transfer:
    """Writes the tensors of `src` into those of `dst` with the same names, in place.

    Each is a mapping or a module, and `src` may be a function that returns the mapping. A module or
    a function is read again at every run. A value is a DTensor, ShardTensor or ShardedTensor, or a
    pair of this rank's shard and its layout. A rank lists only what it holds. `dst` may also be a
    loader: a function that takes an iterable of (name, whole tensor).

    Unless `strict`, sources that nobody wants are passed over. `quantize` maps patterns of names
    to a BlockScaled.

    All ranks of `group`, which may join several jobs, construct this together, and then call `run`
    or `start` any number of times. Collectives use the groups of the tensors' meshes, and of
    `group` if that is a DeviceMesh.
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
        *,
        strict: bool = True,
        quantize: Any = None,
    ) -> None:
        on_mesh = is_device_mesh(group)
        communicator = member_of(communicator_of(group) if on_mesh else group)
        everyone = sorted(group.mesh.flatten().tolist()) if on_mesh else range(communicator.size)
        if communicator.rank not in everyone:
            raise ShardplanError("This rank is not in the mesh; call only on its members.")
        for tensors in (src, dst):
            check_on_the_device_of(tensors, communicator)
        asks = is_loader(dst) or quantize is not None
        hosts, world_ranks, sources_first = introduce(communicator, everyone, on_mesh, asks)
        self._sides: list[Side] = []
        if sources_first:
            from .sources import Sources, sides_after

            sources = Sources(src, quantize, communicator, everyone, world_ranks)
            self._sides = sides_after(sources, dst, communicator, everyone)
        axes = {}

        def describe() -> Report:
            options = checked_options(topology, memory_limit)
            self._sides = self._sides or [Side(src, "src"), Side(dst, "dst")]
            report = describe_sides(self._sides, communicator.rank, world_ranks)
            if world_ranks and (meshes := ({"group": group} if on_mesh else {}) | self._meshes()):
                from .subgroups import own_axes

                axes.update(own_axes(meshes, world_ranks))
            like = _any_shard([side.entries for side in self._sides])
            device = None if like is None else _device_type(like)
            on_nccl = bool(device and communicator.transport.is_like_nccl(device))
            report |= {"axes": list(axes), "on NCCL": on_nccl, "strict": bool(strict)}
            report |= {"on a GPU": device not in (None, "cpu")}
            target = self._sides[OUTPUTS]
            report |= {"dropped": sorted(set(target.taken) - target.entries.keys())}
            own = (one.local() for side in self._sides for one in side.entries.values())
            report |= {"whole": list(target.whole), "order": order_of_shards(own)}
            return report | {"topology": repr(options[0]), "memory limit": str(options[1])}

        reports = handshake(describe, everyone, communicator)
        for option in ("topology", "memory limit", "strict"):
            agreed(reports, option)
        discovery = Discovery(reports, communicator.size)
        dropped, self._whole = (
            dict.fromkeys(name for report, _ in discovery.distinct for name in report[field])
            for field in ("dropped", "whole")
        )
        ends, dtypes = discovery.tensors(strict, dropped)
        if any(report["axes"] for report, _ in discovery.distinct):
            from .subgroups import with_shared_axes

            communicator = with_shared_axes(communicator, axes, discovery.distinct)
        on_nccl = any(report["on NCCL"] for report, _ in discovery.distinct)
        if topology is None and communicator.transport.is_fake:  # there are no peers to ask
            topology = as_launched(communicator.size, on_nccl)
        cluster = for_backend(topology or on_hosts(hosts), on_nccl, communicator.size)
        layouts = {name: (source.layout, target.layout) for name, (source, target) in ends.items()}
        orders = {report["order"] for report, _ in discovery.distinct} - {None}
        self.plan = self._plan = plan_many(
            layouts,
            dtypes,
            cluster,
            memory_limit=memory_limit,
            order="F" if orders == {"F"} else "C",
        )
        self._communicator, self._ends = communicator, list(ends.values())
        self._uses_gpus = on_nccl and any(report["on a GPU"] for report, _ in discovery.distinct)
        entries = [side.entries for side in self._sides]
        check_ranks(self._plan, partial(self._shards, entries), communicator, everyone)
        self._sides[INPUTS].let_go()

    @never_compiled
    def start(self, src: Named = None, dst: Named = None, *, check: bool = False) -> Handle:
        """Begin a run. Leave all the tensors alone until the handle's `wait()` returns."""
        run, result = self._prepare(src, dst, check)
        return run.start(result) if run else Handle(None, self._communicator.runs, result)

    @never_compiled
    def run(self, src: Named = None, dst: Named = None, *, check: bool = False) -> Any:
        """Write the sources' present values into the destinations, and return `dst`.

        `src` and `dst` are fresh tensors for this run alone, with the same names and layouts.
        With `check`, ranks first make sure that they run the same plan on fitting tensors.
        """
        run, result = self._prepare(src, dst, check)
        if run:
            run.complete()
        return result

    def _prepare(self, src: Named, dst: Named, check: bool) -> tuple[Run | None, Any]:
        """Return a run that has not begun, if this rank has a part, and what its caller gets."""
        source, target = self._sides
        finish, fault = None, None
        try:
            source.before_a_run(src)
        except Exception as error:  # the ranks that only receive must not miss it
            fault = error

        def arguments() -> tuple[dict[str, Any], dict[str, Any]]:
            nonlocal finish
            if fault:
                raise fault
            entries = [source.for_a_run(src), target.for_a_run(dst)]
            shards = self._shards(entries)
            written = {
                name: one for name, one in entries[OUTPUTS].items() if name in shards[OUTPUTS]
            }
            finish = target.after_a_run(written)
            return shards

        if run := prepare_run(self._plan, arguments, self._communicator, check):
            target.before_writing()
            run.last_action = finish
        elif finish:  # a loader that takes no element may still fill its padding
            target.before_writing()
            finish()
        return run, target.given if dst is None else dst

    def report(self) -> str:
        """Say what a run moves, and name the tensors that a loader must get whole."""
        return summary(len(self._plan.tensors), self._plan.cost.total_bytes, list(self._whole))

    def _meshes(self) -> dict[str, Any]:
        """Return the mesh of each tensor that has one, in one order on all ranks."""
        return {
            f"{side.name} {name}": entry.device_mesh
            for side in self._sides
            for name, entry in sorted(side.entries.items())
            if entry.device_mesh is not None
        }

    def _shards(self, entries: Entries) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return this rank's inputs and outputs, as the plan has them."""
        sides: tuple[dict[str, Any], dict[str, Any]] = {}, {}
        rank, lacking = self._communicator.rank, []
        by_tensor = self._communicator.executable(self._plan).shards_by_tensor(rank)
        for tensor, ends, shapes in zip(self._plan.tensors, self._ends, by_tensor, strict=True):
            for side in (INPUTS, OUTPUTS):
                entry, parts = entries[side].get(tensor.name), ends[side].parts
                if not shapes[side]:
                    continue
                if all(0 in shape for shape in shapes[side]):
                    dtype = (tensor.source, tensor.target)[side].dtype
                    lacking.append((sides[side], tensor.name, shapes[side], dtype))
                elif entry:
                    try:
                        local = entry.local()
                    except ShardplanError:
                        with self._sides[side].about(tensor.name):  # too slow to enter for each
                            raise
                    sides[side][tensor.name] = (
                        local if parts is None else views_of_parts(local, parts[rank])
                    )
        if lacking or self._uses_gpus:
            empty = self._maker_of_empty_shards(entries)
            for own, name, due, dtype in lacking:
                own[name] = [empty(shape, dtype) for shape in due]
            if self._uses_gpus and not any(shapes.outputs for shapes in by_tensor):
                # An empty output chooses the device, to which sources in host memory are uploaded.
                sides[OUTPUTS][self._plan.tensors[0].name] = empty((0,), "uint8")
        return sides

    def _maker_of_empty_shards(self, entries: Entries) -> Callable[..., Any]:
        """Return a function that makes empty shards, which a rank need not list."""
        like = _any_shard(entries)
        if like is not None and not (self._uses_gpus and _device_type(like) == "cpu"):
            own, device = library_of(like, "A shard"), device_of(like)
            return lambda shape, dtype: own.for_the_caller(own.empty(shape, dtype, device))
        transport = self._communicator.transport.on(None)
        return partial(transport.library.empty, device=transport.device)


def _any_shard(entries: Entries) -> Any:
    """Return one of a rank's shards, and if possible one of `dst`, whose device a run uses."""
    sides = reversed(entries)
    return next((s for own in sides for one in own.values() for s in listed(one.shards())), None)


def _device_type(shard: Any) -> str:
    return getattr(device_of(shard), "type", "cpu")
