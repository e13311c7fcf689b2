"""The cost model. `CostModel.price` is the one function that prices a plan or a part of one."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, get_args

import numpy as np

from ...ir.calls import assumed_groups
from ...ir.chunks import count_chunks
from ...ir.geometry.columns import Floats, Ints
from ...ir.layout.layout import Layout, shard_table
from ...ir.limits import check_rank_bytes
from ...ir.steps import Bottleneck, Cost
from ...ir.topology import NCCL_TIMES, Topology, node_map, node_of
from .calls import Calls, Carriers
from .memory import Operation, Running, add_up, copied_elements, scratch_bytes, shares_of
from .volume import INTER, SENT, Volume

PARTS: tuple[Bottleneck, ...] = get_args(Bottleneck)

_FEW_TASKS = 8


class Task(NamedTuple):
    """An operation, the phase of its first round, and the number of tensors that take it."""

    operation: Operation
    start: int = 0
    tensors: int = 1


class Resident(NamedTuple):
    """An intermediate buffer that holds whole shards from phase `start` up to `stop`.

    `size` is its bytes on each rank.
    """

    size: Ints
    start: int
    stop: int


class Load(NamedTuple):
    """The bytes, messages and copies of the busiest rank, or node, in one phase."""

    intra_bytes: float
    inter_bytes: float
    node_bytes: float
    intra_messages: float
    inter_messages: float
    copied_bytes: float = 0


def phase_seconds(load: Load, topology: Topology) -> tuple[float, ...]:
    """Return the time of a phase of messages, split into PARTS. Only the slower link counts."""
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
    """Predicts the time, bytes and scratch of tasks on one topology, and caches its results.

    `ends` are the source and target layouts. On NCCL, each axis of their meshes is taken to be a
    process group. With `several_tensors`, small pieces share messages, and a phase is packed while
    the one before it is in flight wherever `memory_limit` leaves room.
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
        """Prices phases as NCCL calls. If it is None, every step is priced as messages."""
        self._scratch: dict[Operation, Ints] = {}
        self._ports: dict[Volume, Floats] = {}
        self._phase_scratch: dict[Running, Ints] = {}
        self._copied: dict[Hashable, Ints] = {}
        self._traffic: dict[Hashable, Load] = {}
        self._seconds: dict[Hashable, Floats] = {}
        self._routes: dict[tuple[Task, ...], Estimate] = {}

    def price(self, tasks: Sequence[Task], residents: Sequence[Resident] = ()) -> "Estimate":
        """Return the time, bytes and scratch of tasks. `residents` add to the scratch."""
        if residents or len(tasks) > _FEW_TASKS:
            return Estimate(self, tasks, residents)
        # The search, the passes and the assembly price one tensor's route in turn.
        if (cache_key := tuple(tasks)) not in self._routes:
            self._routes[cache_key] = Estimate(self, tasks, ())
        return self._routes[cache_key]

    def padded(self, array: Ints) -> Ints:
        """Pad an array's last axis, which is indexed by rank, with zeros to cover all ranks."""
        if array.shape[-1] == self.ranks:
            return array
        result = np.zeros((*array.shape[:-1], self.ranks), np.int64)
        result[..., : array.shape[-1]] = array
        return result

    def scratch(self, operation: Operation) -> Ints:
        """Return an upper bound on each rank's scratch for one round of one tensor."""
        if operation not in self._scratch:
            self._scratch[operation] = self.padded(scratch_bytes(operation, self.several_tensors))
        return self._scratch[operation]

    def port_seconds(self, volume: Volume) -> Floats:
        """Return how long a reshard occupies each port, by link, direction and rank, flattened."""
        if volume not in self._ports:
            bandwidths = np.array([self.topology.intra.bandwidth, self.topology.inter.bandwidth])
            self._ports[volume] = (self.padded(volume.bytes) / bandwidths[:, None, None]).ravel()
        return self._ports[volume]

    def scratch_of_a_phase(self, running: Running) -> Ints:
        """Return an upper bound on each rank's scratch for all the operations of a phase."""
        if running not in self._phase_scratch:
            scratch = np.zeros(self.ranks, np.int64)
            for operation, tensors in running:
                scratch += self.scratch(operation) * tensors
            if len(running) <= _FEW_TASKS:
                return scratch
            self._phase_scratch[running] = scratch
        return self._phase_scratch[running]

    def seconds(self, running: Running) -> Floats:
        """Return the time of one phase, split into PARTS."""
        # Messages cost the same, whatever a step is named and however it is staged.
        cache_key = running if self.calls else tuple([(op[:4], n) for op, n in running])
        if cache_key not in self._seconds:
            self._seconds[cache_key] = (
                self.calls.seconds(running)
                if self.calls
                else np.array(phase_seconds(self._load(running), self.topology))
            )
        return self._seconds[cache_key]

    def _load(self, running: Running) -> Load:
        """Add up the operations of a phase, when they run as messages."""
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
    """Set up NCCL's prices for the process groups that these layouts' meshes would have."""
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
    """The predicted cost of some tasks. Each figure is computed when it is first read."""

    def __init__(
        self, model: CostModel, tasks: Sequence[Task], residents: Sequence[Resident]
    ) -> None:
        self.model, self.tasks, self._residents = model, tasks, residents
        self.intervals = _intervals(tasks)

    @cached_property
    def parts(self) -> Floats:
        """The total time, split into PARTS."""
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
        """The factor by which the time is raised when routes are compared.

        On NCCL, anything but native collectives must win by more than the model's error. A detour
        that gathers data only to drop some of it must win by the errors of both prices.
        """
        calls, nccl = self.model.calls, self.model.topology.nccl
        if not (calls and nccl):
            return 1
        if self.drops_what_it_gathers:
            return 1 + 2 * nccl.error
        is_plain = all(calls.carriers.is_plain(task.operation) for task in self.tasks)
        return 1 if is_plain else 1 + nccl.error

    @property
    def drops_what_it_gathers(self) -> bool:
        """Whether an all_gather is followed by a local step that keeps only part of its result."""
        return any(
            (first.kind, second.kind) == ("all_gather", "local")
            and second.input_pipelined
            and second.volume.routing.kept.sum() < second.volume.input.size.sum()
            for first, second in pairwise(task.operation for task in self.tasks)
        )

    def scratch_without_overlap(self) -> Iterator[Ints]:
        """Yield each rank's scratch for one phase of each interval, if phases do not overlap."""
        for start, stop, running in self.intervals:
            scratch = self.model.scratch_of_a_phase(running)
            for resident in self._residents:
                if resident.start < stop and start < resident.stop:
                    scratch = scratch + resident.size
            yield scratch

    def scratch(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield each rank's scratch in an interval's first phase, and in its later phases.

        This includes the previous phase's scratch, where the executor would overlap the two.
        """
        before = None
        for (start, stop, running), scratch in zip(
            self.intervals, self.scratch_without_overlap(), strict=True
        ):
            # A phase that reads what the one before it wrote cannot overlap it.
            if self.model.several_tensors and not any(op.input_pipelined for op, _ in running):
                again = scratch if stop - start > 1 else None
                yield self._overlapped(scratch, before), self._overlapped(scratch, again)
            else:
                yield scratch, scratch
            before = scratch

    def _overlapped(self, scratch: Ints, before: Ints | None) -> Ints:
        """Add the previous phase's scratch, unless the sum would break the memory limit."""
        if before is None:
            return scratch
        both, limit = scratch + before, self.model.memory_limit
        return both if limit is None or int(both.max()) <= limit else scratch

    @cached_property
    def scratch_bytes(self) -> int:
        return max((int(scratch.max()) for pair in self.scratch() for scratch in pair), default=0)

    @property
    def fits(self) -> bool:
        """Whether the scratch is within the memory limit."""
        limit = self.model.memory_limit
        return limit is None or self.scratch_bytes <= limit

    @cached_property
    def cost(self) -> Cost:
        """All the figures, in the form that a plan stores."""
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
            crossing = sum(calls.inter_node_bytes(op) * n for op, n in operations.items())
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
    """Group the phases into intervals in which the same operations run.

    A pipeline of many rounds is then only a few intervals to price.
    """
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
