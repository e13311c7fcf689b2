"""Moves many named tensors into existing ones within one group, again and again."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from ..compiling import never_compiled
from ..executor import Handle, Run, check_ranks, library_of, listed, prepare_run
from ..ir.layout.layout import Layout, Shape
from ..ir.plan import Plan
from ..ir.routing import Groups
from ..ir.steps import Order
from ..ir.topology import Topology
from ..job_topology import job_topology
from ..planner import checked_options, plan_many
from ..shards import Part, device_of, order_of_shards, views_of
from ..types import DestinationLike, Group, SourceLike
from .match import Match
from .peers import Peers
from .quantizing import Quantize
from .sources import job_source

Shards = dict[str, Any]


class _Setup(NamedTuple):
    """One rank's options, and what its tensors mean for the plan."""

    topology: str
    memory_limit: str
    order: Order | None
    on_nccl: bool
    on_a_gpu: bool
    axes: tuple[tuple[str, Groups], ...]
    """The process groups of its meshes, each with the tensor that it has them from."""


class _Move(NamedTuple):
    """One tensor of the plan, as this rank has it."""

    name: str
    """Its name in `src` and `dst`. The plan has a tensor for each dtype in which it is wanted."""
    parts: list[Part] | None
    """Where this rank's boxes of the target lie in its shards, if they are not those shards."""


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
        src: SourceLike,
        dst: DestinationLike,
        group: Group = None,
        topology: Topology | None = None,
        memory_limit: int | str | None = None,
        *,
        strict: bool = True,
        quantize: Quantize = None,
    ) -> None:
        self._peers, self._dst = Peers(group, src, dst), dst
        self._source = source = job_source(src, quantize, self._peers)
        self._match = Match(source, dst, self._peers, strict=strict)
        self._communicator = self._peers.communicator
        self._results: Shards = {}
        """Memory for what a transform computes."""
        self.plan = self._plan = self._make_plan(topology, memory_limit)
        self._sort_shards()

        def arguments() -> tuple[Shards, Shards]:
            return self._arguments(*self._first_shards())

        check_ranks(self._plan, arguments, self._communicator, self._peers.ranks)
        source.named.release()

    def _first_shards(self) -> tuple[Shards, Shards]:
        """Return the shards that were given at construction, without reading them again."""
        source, match = self._source, self._match
        if source.transform and not self._results:
            self._results = {n: source.empty(source.catalog[n]) for n in source.transform.results}
        inputs = source.shards_in(source.named.entries) | self._results
        return inputs, match.shards_in(match.destination.entries)

    def _make_plan(self, topology: Topology | None, memory_limit: int | str | None) -> Plan:
        peers, axes = self._peers, {}

        def set_up_transfer() -> _Setup:
            options = checked_options(topology, memory_limit)
            if peers.global_ranks and (meshes := self._meshes()):
                from .subgroups import own_axes

                axes.update(own_axes(meshes, peers.global_ranks))
            inputs, outputs = self._first_shards()
            device = _device_type(_any_shard(inputs, outputs))
            return _Setup(
                topology=repr(options[0]),
                memory_limit=str(options[1]),
                order=order_of_shards([*inputs.values(), *outputs.values()]),
                on_nccl=bool(device and peers.communicator.transport.is_like_nccl(device)),
                on_a_gpu=device not in (None, "cpu"),
                axes=tuple(axes),
            )

        setups = peers.gather(_Setup, set_up_transfer)
        setups.check_same("topology", "memory_limit")
        distinct = setups.distinct()
        if any(setup.axes for setup, _ in distinct):
            from .subgroups import with_shared_axes

            brought = [(setup.axes, ranks) for setup, ranks in distinct]
            self._communicator = with_shared_axes(self._communicator, axes, brought)
        on_nccl = any(setup.on_nccl for setup, _ in distinct)
        self._uses_gpus = any(setup.on_nccl and setup.on_a_gpu for setup, _ in distinct)
        is_fortran = {setup.order for setup, _ in distinct} - {None} == {"F"}
        return plan_many(
            *self._problems(),
            job_topology(self._communicator, on_nccl, topology, peers.hosts),
            memory_limit=memory_limit,
            order="F" if is_fortran else "C",
        )

    def _problems(self) -> tuple[dict[str, tuple[Layout, Layout]], dict[str, tuple[str, str]]]:
        """Return the two layouts and the two dtypes of each tensor of the plan."""
        layouts, dtypes, catalog = {}, {}, self._source.catalog
        self._moves: dict[str, _Move] = {}
        for name, dtype, (target, parts) in self._match.layouts():
            key = f"{name} as {dtype}" if name in layouts else name
            layouts[key], dtypes[key] = (catalog[name].layout, target), (catalog[name].dtype, dtype)
            self._moves[key] = _Move(name, (parts or {}).get(self._peers.rank))
        return layouts, dtypes

    def _meshes(self) -> dict[str, Any]:
        """Return each DeviceMesh that this rank has brought, in one order on all ranks."""
        meshes = {"group": self._peers.mesh}
        sides = {"src": self._source.named.entries, "dst": self._match.destination.entries}
        for side, entries in sides.items():
            meshes |= {f"{side} {name}": entries[name].device_mesh for name in sorted(entries)}
        return {origin: mesh for origin, mesh in meshes.items() if mesh is not None}

    def _sort_shards(self) -> None:
        """Note which of the plan's inputs and outputs this rank has, and which are empty."""
        by_tensor = self._communicator.executable(self._plan).shards_by_tensor(self._peers.rank)
        self._filled: tuple[dict[str, _Move], dict[str, _Move]] = {}, {}
        self._empty: list[tuple[int, str, tuple[Shape, ...], str]] = []
        for tensor, shapes in zip(self._plan.tensors, by_tensor, strict=True):
            for side, end in enumerate((tensor.source, tensor.target)):
                if not all(0 in shape for shape in shapes[side]):
                    self._filled[side][tensor.name] = self._moves[tensor.name]
                elif shapes[side]:
                    self._empty.append((side, tensor.name, shapes[side], end.dtype))
        self._only_sends = not any(shapes.outputs for shapes in by_tensor)

    def _arguments(self, inputs: Shards, outputs: Shards) -> tuple[Shards, Shards]:
        """Arrange this rank's shards as the plan takes them. A rank need not list empty ones."""
        sides = (
            {key: inputs[name] for key, (name, _) in self._filled[0].items()},
            {
                key: outputs[name] if parts is None else views_of(parts, outputs[name])
                for key, (name, parts) in self._filled[1].items()
            },
        )
        chooses_the_gpu = self._uses_gpus and self._only_sends
        if self._empty or chooses_the_gpu:
            empty = self._maker_of_empty_shards(_any_shard(inputs, outputs))
            for side, key, shapes, dtype in self._empty:
                sides[side][key] = [empty(shape, dtype) for shape in shapes]
            if chooses_the_gpu:  # a run uses the device of its outputs, and uploads host inputs
                sides[1][self._plan.tensors[0].name] = empty((0,), "uint8")
        return sides

    def _maker_of_empty_shards(self, like: Any) -> Callable[[Shape, str], Any]:
        if like is not None and not (self._uses_gpus and _device_type(like) == "cpu"):
            library, device = library_of(like, "A shard"), device_of(like)
            return lambda shape, dtype: library.for_the_caller(library.empty(shape, dtype, device))
        transport = self._communicator.transport.on(None)
        return partial(transport.library.empty, device=transport.device)

    @never_compiled
    def start(
        self, src: SourceLike = None, dst: DestinationLike = None, *, check: bool = False
    ) -> "Handle[DestinationLike]":
        """Begin a run. Leave all the tensors alone until the handle's `wait()` returns `dst`."""
        run, result = self._prepare(src, dst, check), self._dst if dst is None else dst
        return run.start(result) if run else Handle(None, self._communicator.runs, result)

    @never_compiled
    def run(
        self, src: SourceLike = None, dst: DestinationLike = None, *, check: bool = False
    ) -> DestinationLike:
        """Write the sources' present values into the destinations, and return `dst`.

        `src` and `dst` are fresh tensors for this run alone, with the same names and layouts.
        With `check`, ranks first make sure that they run the same plan on fitting tensors.
        """
        if run := self._prepare(src, dst, check):
            run.complete()
        return self._dst if dst is None else dst

    def _prepare(self, src: SourceLike, dst: DestinationLike, check: bool) -> Run | None:
        """Return a run that has not begun, or None if this rank has no part in the plan."""
        match, finish, fault = self._match, None, None
        try:
            inputs = self._inputs(src)
        except Exception as error:  # the ranks that only receive must hear of it too
            fault = error

        def arguments() -> tuple[Shards, Shards]:
            nonlocal finish
            if fault:
                raise fault
            entries = match.destination.current(dst)
            finish = match.after_writing(entries)
            return self._arguments(inputs, match.shards_in(entries))

        run = prepare_run(self._plan, arguments, self._communicator, check)
        match.destination.before_writing()
        if run:
            run.last_action = finish
        elif finish:  # a loader that takes no element may still fill its padding
            finish()
        return run

    def _inputs(self, fresh: SourceLike) -> Shards:
        """Read the source, and compute any transform of it together with the other ranks."""
        source, given = self._source, {}
        if not source.transform:
            return source.shards_in(source.named.current(fresh))

        def read() -> Shards:
            given.update(source.tensors(fresh))
            return given

        source.transform.run(read, self._results)
        return given | self._results

    def report(self) -> str:
        """Say what a run moves, and name the tensors that a loader must get whole."""
        return self._match.report(self._plan.cost.total_bytes)


def _any_shard(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
    """Return one of a rank's shards, and if possible an output, whose device a run uses."""
    sides = (outputs.values(), inputs.values())
    return next((shard for side in sides for local in side for shard in listed(local)), None)


def _device_type(shard: Any) -> str | None:
    return None if shard is None else getattr(device_of(shard), "type", "cpu")
