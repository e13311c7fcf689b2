"""Moves many named tensors into existing ones within one group, again and again."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from secrets import randbits
from typing import Any, NamedTuple

from ..compiling import never_compiled
from ..executor import Communicator, Handle, Run, check_ranks, library_of, listed, prepare_run
from ..ir.caches import collector_paused
from ..ir.errors import ShardplanError
from ..ir.layout.layout import Layout, Shape
from ..ir.plan import Plan
from ..ir.routing import Groups
from ..ir.steps import Order
from ..ir.topology import Topology
from ..job_topology import job_topology
from ..planner import checked_options, plan_many
from ..shards import Part, device_of, maker_like, order_of_shards, views_of
from ..shards.views import ShardView, viewed, with_split_dims
from ..types import DestinationLike, Group, SourceLike
from .destinations import Destination, Prepared
from .listing import is_loader
from .match import Match, destination_among
from .patterns import Keep
from .peers import Peers
from .quantizing import Quantize
from .replicas import ReplicaCheck
from .reversal import check_all_go_back, check_loses_nothing, check_none_is_replaced
from .sources import JobSource, job_source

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
    key: int
    """From the first rank, a random number that tells this transfer from others."""


class _Move(NamedTuple):
    """One tensor of the plan, as this rank has it."""

    name: str
    """Its name in `src` and `dst`. The plan has a tensor for each dtype in which it is wanted."""
    parts: list[Part] | None
    """Where this rank's boxes of the target lie in its shards, if they are not those shards."""
    views: Sequence[ShardView] | None
    """This rank's shards of the plan's source, if that splits the dims of the tensor's."""


class _Found(NamedTuple):
    """One rank's shards for a run. `prepared` is None if any rank's loader wants others now."""

    inputs: Shards
    outputs: Shards
    prepared: Prepared | None


class Transfer:
    """Writes the tensors of `src` into those of `dst` with the same names, in place.

    Each is a mapping, a module, an optimizer, a function that returns the mapping, or what
    `converted` makes of any of those. All but a mapping are read again at every run. A value is a
    DTensor, ShardTensor or ShardedTensor, a pair of this rank's shard and its layout, a whole plain
    tensor, a plain value, or another such end. A rank lists only what it holds. `dst` may also be a
    loader: a function that takes an iterable of (name, whole tensor).

    Every element of `dst` must have a source, unless a pattern in `keep` matches its name. Unless
    `strict`, sources that nobody wants are passed over. `quantize` maps patterns of names to a
    BlockScaled. The ends may share memory, but a transfer that changes its own source runs once.

    All ranks of `group`, which may join several jobs, construct this together, and then call `run`
    or `start` any number of times. Collectives use the groups of the tensors' meshes, and of
    `group` if that is a DeviceMesh.
    """

    plan: Plan
    _reverse: "Transfer | None" = None
    _way_there: "weakref.ref[Transfer] | None" = None
    """The transfer of which this is the reverse."""

    @never_compiled
    @collector_paused()
    def __init__(
        self,
        src: SourceLike,
        dst: DestinationLike,
        group: Group = None,
        topology: Topology | str | None = None,
        memory_limit: int | str | None = None,
        *,
        strict: bool = True,
        quantize: Quantize = None,
        keep: Keep = (),
    ) -> None:
        self._topology, self._strict = topology, strict
        self._read_ends(src, dst, Peers(group, src, dst), memory_limit, quantize, keep)

    def _read_ends(
        self,
        src: SourceLike,
        dst: DestinationLike,
        peers: Peers,
        memory_limit: int | str | None,
        quantize: Quantize,
        keep: Keep,
    ) -> None:
        destination = destination_among(peers, dst)
        source = job_source(src, quantize, peers, destination.shapes)
        self._src, self._dst = src, dst
        self._join(source, destination, peers, memory_limit, keep)
        source.named.release()

    def _join(
        self,
        source: JobSource,
        destination: Destination,
        peers: Peers,
        memory_limit: int | str | None,
        keep: Keep,
    ) -> None:
        self._source, self._peers, self._memory_limit = source, peers, memory_limit
        computed = source.transform.results if source.transform else ()
        self._results = {name: source.empty(source.catalog[name]) for name in computed}
        """Memory for what a transform computes."""
        self._reading_results: Handle[Any] | None = None
        self._is_in_place = self._has_changed_its_source = False
        self._set_up(destination, keep, source.listed_shards())

    def _set_up(self, dst: Destination, keep: Keep, inputs: Shards) -> None:
        """Match the destination, and make the plan. All ranks call this."""
        source, peers, inputs = self._source, self._peers, inputs | self._results
        self._is_set_up = False
        self._match = match = Match(source, dst, peers, strict=self._strict, keep=keep)
        infos = ((name, source.catalog[name]) for name in match.wanted)
        self._scalars = {name for name, info in infos if info.is_value or not info.shape}
        outputs, _ = self._on_one_device(inputs, match.shards_in(match.prepared.entries))
        self._communicator = peers.communicator
        self.plan = self._plan = self._make_plan(inputs, outputs)
        self._sort_shards()
        self._is_in_place |= check_ranks(
            self._plan, lambda: self._arguments(inputs, outputs), self._communicator, peers.ranks
        ).changes_input
        moved = {move.name for move in self._moves.values()}
        self._replicas = ReplicaCheck(source.held, filter(moved.__contains__, source.held), peers)
        self._report = match.report(self._plan.cost.total_bytes)
        match.release()
        self._is_set_up = True

    def _make_plan(self, inputs: Shards, outputs: Shards) -> Plan:
        peers, topology, memory_limit, axes = self._peers, self._topology, self._memory_limit, {}

        def set_up_transfer() -> _Setup:
            options = checked_options(topology, memory_limit)
            if peers.global_ranks and (meshes := self._meshes()):
                from .subgroups import own_axes

                axes.update(own_axes(meshes, peers.global_ranks))
            device = _device_type(_any_shard(inputs, outputs))
            return _Setup(
                topology=repr(options[0]),
                memory_limit=str(options[1]),
                order=order_of_shards([*inputs.values(), *outputs.values()]),
                on_nccl=bool(device and peers.communicator.transport.is_like_nccl(device)),
                on_a_gpu=device not in (None, "cpu"),
                axes=tuple(axes),
                key=randbits(63) if peers.rank == peers.ranks[0] else 0,
            )

        setups = peers.gather(_Setup, set_up_transfer)
        setups.check_same("topology", "memory_limit")
        topology, _ = checked_options(topology, None)
        distinct, self._key = setups.distinct(), setups[peers.ranks[0]].key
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
            key, source, views = name, catalog[name].layout, None
            while key in layouts:
                key = f"{key} as {dtype}"
            if target.shape != source.shape:
                source, views_of_rank = with_split_dims(source, target.shape)
                views = views_of_rank(self._peers.rank)
            layouts[key], dtypes[key] = (source, target), (catalog[name].dtype, dtype)
            self._moves[key] = _Move(name, (parts or {}).get(self._peers.rank), views)
        return layouts, dtypes

    def _meshes(self) -> dict[str, Any]:
        """Return each DeviceMesh that this rank has brought, in one order on all ranks."""
        meshes = {"group": self._peers.mesh}
        held = {name: entry.device_mesh for name, entry in self._source.named.entries.items()}
        for side, own in (("src", held), ("dst", self._match.destination.meshes())):
            meshes |= {f"{side} {name}": own[name] for name in sorted(own)}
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
            {
                key: inputs[name] if views is None else _views_in(inputs[name], views)
                for key, (name, _, views) in self._filled[0].items()
            },
            {
                key: outputs[name] if parts is None else views_of(parts, outputs[name])
                for key, (name, parts, _) in self._filled[1].items()
            },
        )
        chooses_the_gpu = self._uses_gpus and self._only_sends
        if self._empty or chooses_the_gpu:
            like = _any_shard(inputs, outputs)
            is_uploaded = self._uses_gpus and _device_type(like) == "cpu"
            empty = maker_like(None if is_uploaded else like, self._communicator)
            for side, key, shapes, dtype in self._empty:
                sides[side][key] = [empty(shape, dtype) for shape in shapes]
            if chooses_the_gpu:  # a run uses the device of its outputs, and uploads host inputs
                sides[1][self._plan.tensors[0].name] = empty((0,), "uint8")
        return sides

    def _on_one_device(self, inputs: Shards, outputs: Shards) -> tuple[Shards, Shards]:
        """Stand in for the scalars that a rank keeps on the host beside tensors on a GPU.

        Returns the outputs to run with, and those that they replace. Adam's step is such a scalar.
        """
        if not self._scalars:
            return outputs, {}
        others = (local for name, local in outputs.items() if name not in self._scalars)
        on_gpus = (one for own in inputs.values() for one in listed(own) if _is_on_a_gpu(one))
        like: Any = next(chain((one for local in others for one in listed(local)), on_gpus), None)
        if not _is_on_a_gpu(like):
            return outputs, {}
        scalars = {name: listed(outputs[name]) for name in self._scalars}
        replaced = {n: own for n, own in scalars.items() if not _is_on_a_gpu(own[0])}
        staged = {
            n: [one.new_empty(one.shape, device=like.device) for one in own]
            for n, own in replaced.items()
        }
        return outputs | staged, replaced

    @never_compiled
    def start(
        self, src: SourceLike = None, dst: DestinationLike = None, *, check: bool = False
    ) -> "Handle[DestinationLike]":
        """Begin a run. Leave all the tensors alone until the handle's `wait()` returns `dst`."""
        run, result = self._prepare(src, dst, check), self._dst if dst is None else dst
        handle = run.start(result) if run else Handle(None, self._communicator.runs, result)
        self._reading_results = handle if self._results else None
        return handle

    @never_compiled
    def run(
        self, src: SourceLike = None, dst: DestinationLike = None, *, check: bool = False
    ) -> DestinationLike:
        """Write the sources' present values into the destinations, and return `dst`.

        `src` and `dst` are fresh tensors for this run alone, with the same names and layouts.
        Ranks first compare samples of replicas, and make sure that they run the same transfer.
        With `check`, an array that no longer fits the plan raises on all of them too.
        """
        if run := self._prepare(src, dst, check):
            run.complete()
        return self._dst if dst is None else dst

    def _prepare(self, src: SourceLike, dst: DestinationLike, check: bool) -> Run | None:
        """Return a run that has not begun, or None if this rank has no part in the plan."""
        found = self._read(src, dst)
        if found.prepared is None:
            self._set_up(self._match.destination, self._match.keep, found.inputs)
            found = self._read(src, dst)
        inputs, outputs, prepared = found
        if prepared is None:
            raise ShardplanError(
                "A loader takes other slices at every call, so none can be planned."
            )
        if transform := self._source.transform:
            transform.run(inputs, self._results)
            inputs = inputs | self._results
        outputs, replaced = self._on_one_device(inputs, outputs)
        if replaced:
            prepared = prepared._replace(finish=partial(_copy_back, outputs, replaced, prepared))
        run = prepare_run(
            self._plan, lambda: self._arguments(inputs, outputs), self._communicator, check
        )
        if prepared.before:
            prepared.before()
        if run:
            run.last_action = prepared.finish
            # In place, even a run from a fresh `src` writes over the transfer's own source.
            self._has_changed_its_source |= run.changes_input or (self._is_in_place and dst is None)
            if dst is None and (other := self._way_there() if self._way_there else self._reverse):
                # This run fills the other's source again.
                other._has_changed_its_source = False  # noqa: SLF001
        elif prepared.finish:  # a loader that takes no element may still fill its padding
            prepared.finish()
        return run

    def _read(self, src: SourceLike, dst: DestinationLike) -> _Found:
        """Collect this rank's current source and destination shards, and check them on all ranks.

        One sum over the ranks detects a rank's error, a changed destination, unequal replicas, and
        ranks that are running different Transfers.
        """
        source, match, peers = self._source, self._match, self._peers
        found, checksum, fault = _Found({}, {}, None), 0, None
        is_captured = self._uses_gpus and _is_capturing(peers.communicator)
        try:
            if earlier := self._reading_results:
                self._reading_results = None
                earlier.wait()
            if self._has_changed_its_source and src is None:
                raise ShardplanError(
                    "This Transfer has overwritten its own source, which no longer has the layout "
                    "that it was given; make a new Transfer from the present layout."
                )
            if self._way_there and src is None:
                check_none_is_replaced(source.named.replaced())
            read = source.tensors if source.transform else source.shards
            inputs, prepared = read(src), match.destination.current(dst)
            prepared = prepared if self._is_set_up else None
            found = _Found(inputs, match.shards_in(prepared.entries) if prepared else {}, prepared)
            checksum = 0 if is_captured else self._replicas.checksum(inputs)
        except Exception as error:
            fault = error

        def raise_fault() -> None:
            if fault:
                raise fault

        if is_captured:  # a graph cannot make the host wait, so it goes unchecked
            raise_fault()
            return found
        flags = int(fault is not None), int(found.prepared is None)
        keys, faults, changes, checksums = peers.add_up(self._key, *flags, checksum)
        if keys != self._key * len(peers.ranks) % 2**64:
            raise ShardplanError(
                "Ranks are running different Transfers; run them in the same order on every rank."
            )
        if faults:
            peers.together(raise_fault)
        self._replicas.check(checksums)
        return found._replace(prepared=None) if changes else found

    @never_compiled
    @collector_paused()
    def reverse(self) -> "Transfer":
        """Return the transfer that writes `dst` back into `src`, and into every replica of it.

        It has this transfer's group and options, and leaves alone what this one passes over. All
        ranks make the first call together; later calls return the same object. It is refused where
        `dst` cannot give `src` back: after a narrowing cast, quantising, a loader or a reduction.
        """
        if self._reverse is None:
            source, peers = self._source, self._peers

            def check_reversal() -> None:
                check_loses_nothing(self._plan, source, is_loader(self._dst))
                check_none_is_replaced(source.named.replaced() + self._match.destination.replaced())

            peers.together(check_reversal)
            back = _Reverse(self._dst, self._src, peers, self._topology, self._memory_limit)
            check_all_go_back(self._plan, back.plan, source.catalog)
            self._reverse, back._way_there = back, weakref.ref(self)  # noqa: SLF001
        return self._reverse

    def report(self) -> str:
        """Say what a run moves, and what is converted, sent whole or kept."""
        return self._report


class _Reverse(Transfer):
    """The way back of a transfer, among the same peers. What has no source is left alone."""

    def __init__(
        self,
        src: Any,
        dst: DestinationLike,
        peers: Peers,
        topology: Topology | str | None,
        memory_limit: int | str | None,
    ) -> None:
        self._topology, self._strict = topology, False
        self._read_ends(src, dst, peers, memory_limit, None, "*")


class TransferOfParts(Transfer):
    """A transfer between ends that have been read already, of whatever the destination wants."""

    def __init__(
        self, source: JobSource, destination: Destination, peers: Peers, memory_limit: int | None
    ) -> None:
        self._dst, self._topology, self._strict = None, None, False
        self._join(source, destination, peers, memory_limit, ())


def _views_in(local: Any, views: Sequence[ShardView]) -> list[Any]:
    shards = [library_of(one, "A shard").accept_input(one, "A shard") for one in listed(local)]
    return [viewed(shards[shard], view) for shard, view in views]


def _copy_back(outputs: Shards, replaced: Shards, prepared: Prepared) -> None:
    for name, own in replaced.items():
        for shard, written in zip(own, outputs[name], strict=True):
            shard.detach().copy_(written)
    if prepared.finish:
        prepared.finish()


def _any_shard(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
    """Return one of a rank's shards, and if possible an output, whose device a run uses."""
    sides = (outputs.values(), inputs.values())
    return next((shard for side in sides for local in side for shard in listed(local)), None)


def _is_capturing(communicator: Communicator) -> bool:
    from ..executor.arrays.torch import is_capturing

    return is_capturing(communicator.transport.on(None).device)


def _device_type(shard: Any) -> str | None:
    return None if shard is None else getattr(device_of(shard), "type", "cpu")


def _is_on_a_gpu(shard: Any) -> bool:
    return _device_type(shard) not in (None, "cpu")
