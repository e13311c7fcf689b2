"""What every view says of a plan. All numbers come from here, so the views agree."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..ir.assumed_groups import calls_on_nccl
from ..ir.calls import StepCall
from ..ir.chunks import count_chunks
from ..ir.dtypes import DTYPES
from ..ir.geometry.columns import Ints, ints, total
from ..ir.nodes import node_of
from ..ir.plan import Plan
from ..ir.schedule import Reshard
from ..ir.steps import Buffer, Step, Tensor
from ..ir.topology import node_map
from ..planner import PricedPlan, Volume, traffic_between
from .holdings import whole_shards
from .names import by_form, matching, patterns_of
from .sides import Sides
from .units import counted, printable, shape_text

_MOST_PATTERNS = 3


@dataclass
class StepView:
    """One step of a group of tensors, over all of them. Per-rank arrays count bytes."""

    result: Buffer
    ranks: int
    steps: dict[int, Step] = field(default_factory=dict)
    """By their numbers in the plan."""
    reduce: str | None = None
    calls: dict[StepCall, None] = field(default_factory=dict)
    """The distinct ways in which its steps run on NCCL."""
    seconds: float = 0.0
    volumes: Counter[Volume] = field(default_factory=Counter)
    reshards: dict[Volume, Reshard] = field(default_factory=dict)
    """One reshard of each volume."""

    @cached_property
    def title(self) -> str:
        """The kind, and the names of the mesh axes that the groups span, if they have any."""
        first = next(iter(self.reshards.values()))
        groups, mesh = first.step.groups if first.step else (), first.move.input.layout.mesh
        if not groups or not mesh or not mesh.names:
            return self.kind
        place = {rank: number for number, rank in enumerate(mesh.ranks)}
        if any(rank not in place for group in groups for rank in group):
            return self.kind
        leaders = [place[group[0]] for group in groups for _ in group]
        members = [place[rank] for group in groups for rank in group]
        theirs, own = (np.array(np.unravel_index(n, mesh.shape)) for n in (leaders, members))
        axes = np.flatnonzero((theirs != own).any(axis=1)).tolist()
        return f"{self.kind} over {printable(', '.join(mesh.names[axis] for axis in axes))}"

    @property
    def kind(self) -> str:
        kinds = "/".join(dict.fromkeys(step.kind for step in self.steps.values()))
        return kinds if self.reduce in (None, "sum") else f"{kinds} ({self.reduce})"

    @property
    def groups(self) -> str:
        groups = next(iter(self.steps.values())).groups
        sizes = sorted(set(map(len, groups)))
        fewest = f"{sizes[0]}-" if len(sizes) > 1 else ""
        return f"{len(groups)} x {fewest}{sizes[-1]}" if groups else "-"

    @property
    def rounds(self) -> int:
        return max(step.rounds for step in self.steps.values())

    @property
    def scratch_bytes(self) -> int:
        return max(step.cost.scratch_bytes for step in self.steps.values())

    @cached_property
    def flow(self) -> Ints:
        """By link (inside a node, between nodes), direction (sent, received) and rank."""
        return flow_of(self.volumes, self.ranks)

    @property
    def total_bytes(self) -> int:
        return sum(volume.total_bytes * count for volume, count in self.volumes.items())

    @property
    def busiest_rank_bytes(self) -> int:
        return int(self.flow.sum(axis=0).max())


@dataclass
class TensorGroup:
    """Tensors that pass through the same layouts in the same dtypes."""

    first: Tensor
    step_views: list[StepView]
    names: list[str] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return [
            self.first.source,
            *([step_view.result for step_view in self.step_views] or [self.first.target]),
        ]

    @property
    def total_bytes(self) -> int:
        return sum(step_view.total_bytes for step_view in self.step_views)

    @property
    def size_bytes(self) -> int:
        """Of one whole tensor, at the source."""
        return math.prod(self.first.source.layout.shape) * DTYPES[self.first.source.dtype].size

    @property
    def form(self) -> str:
        source, target = self.first.source, self.first.target
        cast = f" to {target.dtype}" * (source.dtype != target.dtype)
        return f"{shape_text(source.layout.shape)} {source.dtype}{cast}"


class PhaseView(NamedTuple):
    """One phase. `flow` is as for a step, and `scratch` a bound for each rank."""

    seconds: float
    steps: tuple[int, ...]
    flow: Ints
    scratch: Ints
    volumes: dict[Volume, float]
    """How much of each transfer this phase carries, counting all tensors."""


class PlanView:
    """A plan as the views show it. With `in_full`, they cut no list short."""

    def __init__(self, plan: Plan, in_full: bool = False) -> None:
        self.in_full = in_full
        self.priced = PricedPlan(plan)
        self.priced.check_costs()
        self.plan, self.participants = plan, ints(plan.participants)
        self.ranks = int(self.participants[-1]) + 1
        given = plan.topology.nodes
        self.node = node_of(node_map(plan.topology), self.ranks)
        if given:
            self.node = ints(given[: self.ranks])  # as the user numbers them
        self.has_many, self.has_nodes = plan.named, node_map(plan.topology) is not None

    def most(self, count: int) -> int | None:
        """Return the length at which to cut a list, or None."""
        return None if self.in_full else count

    @cached_property
    def reshards(self) -> dict[str, dict[int, list[Reshard]]]:
        """Each tensor's reshards, by the number of their step."""
        reshards: dict[str, dict[int, list[Reshard]]] = defaultdict(lambda: defaultdict(list))
        for reshard in self.priced.schedule.reshards:
            reshards[reshard.move.tensor][reshard.number].append(reshard)
        return reshards

    def seconds_of_a_move(self, number: int) -> float:
        """Return one tensor's share of the time of a step."""
        step = self.plan.steps[number - 1]
        return step.cost.seconds / len(step.moves)

    @cached_property
    def tensor_groups(self) -> list[TensorGroup]:
        """The groups of tensors that travel alike, those that send the most first."""
        return self._grouped(self.plan.tensors)

    def select(self, query: str | None) -> list[TensorGroup]:
        """Group just the tensors that a name or a pattern finds."""
        if query is None:
            return self.tensor_groups
        if cut_short := [own for own in self.tensor_groups if self.title_of(own) == query]:
            return cut_short
        found = matching([tensor.name for tensor in self.plan.tensors], query)
        return self._grouped(tensor for tensor in self.plan.tensors if tensor.name in found)

    def _grouped(self, tensors: Iterable[Tensor]) -> list[TensorGroup]:
        calls = calls_on_nccl(self.plan)
        groups: dict[object, TensorGroup] = {}
        for tensor in tensors:
            by_step = self.reshards[tensor.name]
            results = [own[-1].output for own in by_step.values()]
            alike = tuple((b.layout, b.dtype) for b in (tensor.source, *results, tensor.target))
            if alike not in groups:
                groups[alike] = TensorGroup(tensor, [StepView(one, self.ranks) for one in results])
            groups[alike].names.append(tensor.name)
            for view, (number, own) in zip(groups[alike].step_views, by_step.items(), strict=True):
                view.steps[number] = self.plan.steps[number - 1]
                view.reduce = own[0].move.reduce
                view.calls[calls[number - 1]] = None
                view.seconds += self.seconds_of_a_move(number)
                for reshard in own:
                    view.volumes[volume := self.priced.volume(reshard)] += 1
                    view.reshards.setdefault(volume, reshard)
        return sorted(groups.values(), key=lambda group: -group.total_bytes)

    @cached_property
    def _names_by_form(self) -> dict[str, list[str]]:
        return by_form(tensor.name for tensor in self.plan.tensors)

    def title_of(self, tensors: TensorGroup) -> str:
        """Name a group by patterns that `select` takes back."""
        patterns = patterns_of(tensors.names, self._names_by_form)
        shown = patterns[: self.most(_MOST_PATTERNS)]
        return ", ".join(shown + ["..."] * (len(shown) < len(patterns)))

    @cached_property
    def volumes(self) -> Counter[Volume]:
        return sum(
            (s.volumes for tensors in self.tensor_groups for s in tensors.step_views), Counter()
        )

    @cached_property
    def flow(self) -> Ints:
        return flow_of(self.volumes, self.ranks)

    def held(self, place: int) -> Ints:
        """Count each rank's bytes of all sources if `place` is 0, or of all targets if it is -1."""
        held = np.zeros(self.ranks, np.int64)
        for tensors in self.tensor_groups:
            buffer = tensors.buffers[place]
            table = whole_shards(buffer.layout)
            each = DTYPES[buffer.dtype].size * len(tensors.names)
            held += total(table.rank, table.size * each, self.ranks)
        return held

    @cached_property
    def sides(self) -> Sides:
        return Sides(self.participants, self.node)

    def traffic(self, volumes: Mapping[Volume, float], sides: Sides) -> Ints:
        """Count the bytes from each side to each."""
        matrix = np.zeros((sides.count, sides.count), np.int64)
        for volume, count in volumes.items():
            matrix += ints(_between(volume, sides) * (volume.wire.size * count))
        return matrix

    @cached_property
    def timeline(self) -> list[PhaseView]:
        """Each phase as the cost model prices it."""
        estimate, phases = self.priced.estimate, []
        steps = {
            phase.number: tuple(dict.fromkeys(one.number for one in phase.reshards if one.step))
            for phase in self.priced.schedule.phases
        }
        for (start, stop, running), scratch in zip(
            estimate.intervals, estimate.scratch(), strict=True
        ):
            seconds, shares = (
                float(estimate.model.seconds(running).sum()),
                defaultdict[Volume, float](float),
            )
            for operation, tensors in running:
                shares[operation.volume] += tensors / count_chunks(operation.chunks)
            flow = flow_of(shares, self.ranks)
            for number in range(start, stop):
                own = scratch[0] if number == start else scratch[1]
                phases.append(PhaseView(seconds, steps[number], flow, own, dict(shares)))
        return phases

    @property
    def title(self) -> str:
        if not self.has_many:
            return self.tensor_groups[0].form
        return counted(len(self.plan.tensors), "tensor")


def _between(volume: Volume, sides: Sides) -> Ints:
    routing = volume.routing
    if routing not in sides.matrices:
        sides.matrices[routing] = traffic_between(routing, sides.of, sides.count)
    return sides.matrices[routing].T if volume.adjoint else sides.matrices[routing]


def flow_of(volumes: Mapping[Volume, float], ranks: int) -> Ints:
    """Add up the bytes of so many of each volume, by link, direction and rank."""
    flow = np.zeros((2, 2, ranks), np.int64)
    for volume, count in volumes.items():
        flow[..., : volume.routing.ranks] += ints((volume.bytes * count).round())
    return flow
