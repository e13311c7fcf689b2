"""The cost model. `CostModel.price` is the one function that prices a plan or a part of one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, get_args

import numpy as np

from ...ir.assumed_groups import assumed_groups
from ...ir.chunks import count_chunks
from ...ir.geometry.columns import Floats, Ints
from ...ir.layout.layout import Layout, shard_table
from ...ir.limits import check_rank_bytes
from ...ir.nodes import node_of
from ...ir.steps import Bottleneck, Cost
from ...ir.topology import NCCL_TIMES, Topology, node_map
from .calls import Calls
from .carriers import Carriers
from .copies import copied_elements
from .memory import Operation, Running, add_up, scratch_bytes, shares_of
from .traffic import INTER, SENT
from .volume import Volume

PARTS: tuple[Bottleneck, ...] = get_args(Bottleneck)

_FEW_TASKS = 8


class Task(NamedTuple):
    """An operation, the phase of its first round, and the number of tensors that take it."""

    operation: Operation
    start: int = 0
    tensors: int = 1


class Resident(NamedTuple):
    """The bytes on each rank of a buffer that holds whole shards from phase `start` to `stop`."""

    size: Ints
    start: int
    stop: int


class Load(NamedTuple):
    """The most that any one rank, or all the ranks of one node, must do in a phase."""

    intra_bytes: float
    inter_bytes: float
    node_bytes: float
    intra_messages: float
    inter_messages: float
    copied_bytes: float = 0


def phase_seconds(load: Load, topology: Topology) -> tuple[float, ...]:
    """Return the seconds that each of PARTS adds to a phase. Only the busiest link counts."""
    intra, inter = topology.intra, topology.inter
    latency = max(intra.latency * bool(load.intra_bytes), inter.latency * bool(load.inter_bytes))
    if not (load.intra_bytes or load.inter_bytes):
        latency = intra.overhead  # to start a local step
    messages = load.intra_messages * intra.overhead + load.inter_messages * inter.overhead
    inside, between = load.intra_bytes / intra.bandwidth, load.inter_bytes / inter.bandwidth
    if topology.nics_per_node:
        between = max(between, load.node_bytes / (topology.nics_per_node * inter.bandwidth))
    links = (inside, 0.0) if inside >= between else (0.0, between)
    return latency, messages, *links, load.copied_bytes / topology.copy_bandwidth


def amortized(topology: Topology, tensors: float) -> Topology:
    """Return the prices that one tensor pays when `tensors` of them share every call.

    Each pays for its bytes in full, but only for its share of every fixed time.
    """
    intra, inter = (
        replace(link, latency=link.latency / tensors, overhead=link.overhead / tensors)
        for link in (topology.intra, topology.inter)
    )
    nccl = topology.nccl
    if nccl:
        nccl = replace(nccl, **{name: getattr(nccl, name) / tensors for name in NCCL_TIMES})
    return replace(topology, intra=intra, inter=inter, nccl=nccl)


class CostModel:
    """Prices tasks on one topology, and remembers what it has worked out.

    `ends` are the sources and targets. On NCCL, each axis of their meshes is a process group.
    With `several_tensors`, small pieces share messages, and a phase is packed while the one before
    it is on the wire wherever `memory_limit` leaves room.
    """

    def __init__(
        self,
        topology: Topology,
        ends: Iterable[Layout],
        memory_limit: int | None,
        several_tensors: bool = False,
    ) -> None:
        ends = list(dict.fromkeys(ends))
        ranks = max(shard_table(end).rank_bound for end in ends)
        self.topology, self.ranks = topology, ranks
        self.memory_limit, self.several_tensors = memory_limit, several_tensors
        self._node = node_of(node_map(topology), ranks)
        self.calls = _calls(topology, ends, ranks, several_tensors) if topology.nccl else None
        """What prices phases as NCCL runs them. Without it, every step is priced as messages."""
        self._scratch: dict[Operation, Ints] = {}
        self._phase_scratch: dict[Running, Ints] = {}
        self._copied: dict[Hashable, Ints] = {}
        self._traffic: dict[Hashable, Load] = {}
        self._seconds: dict[Hashable, Floats] = {}
        self._routes: dict[tuple[Task, ...], Estimate] = {}

    def price(self, tasks: Sequence[Task], residents: Sequence[Resident] = ()) -> "Estimate":
        """Return the time, bytes and scratch of tasks that run beside these resident buffers."""
        if residents or len(tasks) > _FEW_TASKS:
            return Estimate(self, tasks, residents)
        # The search, the passes and the assembly price one tensor's route in turn.
        if (alike := tuple(tasks)) not in self._routes:
            self._routes[alike] = Estimate(self, tasks, ())
        return self._routes[alike]

    def padded(self, array: Ints) -> Ints:
        """Extend an array whose last axis is the rank to all the ranks."""
        if array.shape[-1] == self.ranks:
            return array
        result = np.zeros((*array.shape[:-1], self.ranks), np.int64)
        result[..., : array.shape[-1]] = array
        return result

    def scratch(self, operation: Operation) -> Ints:
        """Return each rank's bound for one round of one tensor."""
        if operation not in self._scratch:
            self._scratch[operation] = self.padded(scratch_bytes(operation, self.several_tensors))
        return self._scratch[operation]

    def scratch_of_a_phase(self, running: Running) -> Ints:
        if running not in self._phase_scratch:
            own = np.zeros(self.ranks, np.int64)
            for operation, tensors in running:
                own += self.scratch(operation) * tensors
            if len(running) <= _FEW_TASKS:
                return own
            self._phase_scratch[running] = own
        return self._phase_scratch[running]

    def seconds(self, running: Running) -> Floats:
        """Return the seconds that each of PARTS adds to one phase."""
        # Messages cost the same, whatever a step is named and however it is staged.
        alike = running if self.calls else tuple([(one[:4], n) for one, n in running])
        if alike not in self._seconds:
            self._seconds[alike] = (
                self.calls.seconds(running)
                if self.calls
                else np.array(phase_seconds(self._load(running), self.topology))
            )
        return self._seconds[alike]

    def _load(self, running: Running) -> Load:
        rounds, shares = shares_of(running, self.several_tensors)
        copied = np.zeros(self.ranks)
        for (operation, _), share in zip(running, shares, strict=True):
            if (key := (operation[:4], share.packed)) not in self._copied:
                self._copied[key] = self.padded(copied_elements(operation, None, share.packed))
            copied += self._copied[key] * (share.volume.wire.size * share.weight)
        if shares not in self._traffic:
            moved, messages, by_node = add_up(shares, self._node)
            near, far = messages.reshape(2, -1)
            port = (
                near * self.topology.intra.overhead + far * self.topology.inter.overhead
            ).argmax()
            intra, inter = moved.max(axis=(1, 2)).tolist()
            self._traffic[shares] = Load(intra, inter, by_node, near[port], far[port])
        intra, inter, by_node, inside, between, _ = self._traffic[shares]
        return Load(
            intra / rounds, inter / rounds, by_node / rounds, inside, between, copied.max() / rounds
        )


def _calls(topology: Topology, ends: Sequence[Layout], ranks: int, several_tensors: bool) -> Calls:
    groups = assumed_groups(ends, topology)
    world_size = int(groups.sizes[0])
    # A list of nodes need not go beyond the plan's own ranks.
    listed = max(ranks, min(world_size, len(topology.nodes))) if topology.nodes else world_size
    node = node_of(node_map(topology), listed)
    return Calls(topology, Carriers(groups, node, ranks, topology.nics_per_node), several_tensors)


class Interval(NamedTuple):
    """The phases from `start` up to `stop`, in which the same operations run."""

    start: int
    stop: int
    running: Running


class Estimate:
    """The price of some tasks, phase by phase. Each figure is worked out when first asked for."""

    def __init__(
        self, model: CostModel, tasks: Sequence[Task], residents: Sequence[Resident]
    ) -> None:
        self.model, self.tasks, self._residents = model, tasks, residents
        self.intervals = _intervals(tasks)

    @cached_property
    def parts(self) -> Floats:
        """The seconds that each of PARTS adds in all."""
        parts = np.zeros(len(PARTS))
        for start, stop, running in self.intervals:
            parts += (stop - start) * self.model.seconds(running)
        return parts

    @property
    def seconds(self) -> float:
        return float(self.parts.sum())

    @property
    def total_bytes(self) -> int:
        return sum(task.operation.volume.total_bytes * task.tensors for task in self.tasks)

    @property
    def bottleneck(self) -> Bottleneck | None:
        return PARTS[self.parts.argmax()] if self.parts.any() else None

    @property
    def margin(self) -> float:
        """How many times as fast as plain collectives this must be predicted, to be preferred."""
        calls, nccl = self.model.calls, self.model.topology.nccl
        if not (calls and nccl) or all(
            calls.carriers.is_plain(task.operation) for task in self.tasks
        ):
            return 1
        return 1 + nccl.error

    def own_scratch(self) -> Iterator[Ints]:
        """Yield what each rank needs for a phase of each interval on its own."""
        for start, stop, running in self.intervals:
            own = self.model.scratch_of_a_phase(running)
            for resident in self._residents:
                if resident.start < stop and start < resident.stop:
                    own = own + resident.size
            yield own

    def scratch(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield each rank's scratch with overlap: in an interval's first phase, and in the rest."""
        before = None
        for (start, stop, running), own in zip(self.intervals, self.own_scratch(), strict=True):
            # A phase that reads what the one before it wrote cannot overlap it.
            if self.model.several_tensors and not any(one.input_pipelined for one, _ in running):
                again = own if stop - start > 1 else None
                yield self._overlapped(own, before), self._overlapped(own, again)
            else:
                yield own, own
            before = own

    def _overlapped(self, own: Ints, before: Ints | None) -> Ints:
        if before is None:
            return own
        both, limit = own + before, self.model.memory_limit
        return both if limit is None or int(both.max()) <= limit else own

    @cached_property
    def scratch_bytes(self) -> int:
        return max((int(own.max()) for pair in self.scratch() for own in pair), default=0)

    @property
    def fits(self) -> bool:
        """Whether the scratch is within the memory limit."""
        limit = self.model.memory_limit
        return limit is None or self.scratch_bytes <= limit

    @cached_property
    def cost(self) -> Cost:
        tensors: Counter[Volume] = Counter()
        for task in self.tasks:
            tensors[task.operation.volume] += task.tensors
        check_rank_bytes(sum(volume.busiest_bytes * count for volume, count in tensors.items()))
        moved = np.zeros((2, 2, self.model.ranks), np.int64)
        for volume, count in tensors.items():
            moved += self.model.padded(volume.bytes) * count
        crossing, connections = sum(moved[INTER, SENT].tolist()), 0
        if calls := self.model.calls:
            operations: Counter[Operation] = Counter()
            for task in self.tasks:
                operations[task.operation] += task.tensors
            crossing = sum(calls.inter_node_bytes(one) * n for one, n in operations.items())
            connections = calls.connection_bytes(operations)
        return Cost(
            seconds=self.seconds,
            total_bytes=self.total_bytes,
            inter_node_bytes=crossing,
            busiest_rank_bytes=int(moved.sum(axis=0).max()),
            scratch_bytes=self.scratch_bytes,
            connection_bytes=connections,
            bottleneck=self.bottleneck,
        )


def _intervals(tasks: Sequence[Task]) -> list[Interval]:
    """Cut time wherever a task starts or stops, so that a long pipeline is only a few intervals."""
    changes: dict[int, list[tuple[Operation, int]]] = defaultdict(list)
    for operation, start, tensors in tasks:
        changes[start].append((operation, tensors))
        changes[start + (count_chunks(operation.chunks) if operation.chunks else 1)].append(
            (operation, -tensors)
        )
    running: dict[Operation, int] = {}
    intervals = []
    for start, stop in pairwise(sorted(changes)):
        for operation, tensors in changes[start]:
            running[operation] = running.get(operation, 0) + tensors
            if not running[operation]:
                del running[operation]
        if running:
            intervals.append(Interval(start, stop, tuple(running.items())))
    return intervals
