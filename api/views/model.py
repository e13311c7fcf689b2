"""What every view says of a plan. All numbers come from here, so the views agree."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..ir.assumed_groups import calls_on_nccl
from ..ir.calls import StepCall
from ..ir.chunks import count_chunks
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief, suggest
from ..ir.geometry.columns import Ints, ints, total
from ..ir.layout.layout import shard_table
from ..ir.layout.mesh import Mesh
from ..ir.nodes import node_of
from ..ir.plan import Plan
from ..ir.schedule import Reshard
from ..ir.steps import Buffer, Step, Tensor
from ..ir.topology import node_map
from ..planner import PricedPlan, Volume, traffic_between
from .sides import Sides
from .units import counted, printable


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
    def title(self) -> str:
        """Names that differ in just their numbers are given as one, starred where they vary."""
        alike: dict[str, list[list[str]]] = defaultdict(list)
        for name in self.names:
            alike[re.sub(r"\d+", "0", name)].append(re.split(r"(\d+)", name))
        words = [
            "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*names, strict=True))
            for names in alike.values()
        ]
        return printable(", ".join(words[:3] + ["..."] * (len(words) > 3)))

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
    def __init__(self, plan: Plan) -> None:
        self.priced = PricedPlan(plan)
        self.priced.check_costs()
        self.plan, self.participants = plan, ints(plan.participants)
        self.ranks = int(self.participants[-1]) + 1
        given = plan.topology.nodes
        self.node = node_of(node_map(plan.topology), self.ranks)
        if given:
            self.node = ints(given[: self.ranks])  # as the user numbers them
        self.has_many = plan.named

    @cached_property
    def tensor_groups(self) -> list[TensorGroup]:
        """The groups of tensors that travel alike, the costliest first."""
        reshards: dict[str, dict[int, list[Reshard]]] = defaultdict(lambda: defaultdict(list))
        for reshard in self.priced.schedule.reshards:
            reshards[reshard.move.tensor][reshard.number].append(reshard)
        calls = calls_on_nccl(self.plan)
        groups: dict[object, TensorGroup] = {}
        for tensor in self.plan.tensors:
            by_step = reshards[tensor.name]
            results = [own[-1].output for own in by_step.values()]
            alike = tuple((b.layout, b.dtype) for b in (tensor.source, *results, tensor.target))
            if alike not in groups:
                groups[alike] = TensorGroup(tensor, [StepView(one, self.ranks) for one in results])
            groups[alike].names.append(tensor.name)
            for view, (number, own) in zip(groups[alike].step_views, by_step.items(), strict=True):
                step = view.steps[number] = self.plan.steps[number - 1]
                view.reduce = own[0].move.reduce
                view.calls[calls[number - 1]] = None
                view.seconds += step.cost.seconds / len(step.moves)
                view.volumes.update(map(self.priced.volume, own))
        return sorted(groups.values(), key=lambda group: -group.total_bytes)

    def group_of(self, name: str) -> TensorGroup:
        for tensors in self.tensor_groups:
            if name in tensors.names:
                return tensors
        names = [tensor.name for tensor in self.plan.tensors]
        raise ShardplanError(
            f"The plan has no tensor {brief(name)}{suggest(name, names)}; "
            f"name one of {brief(names)}."
        )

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
            table, each = shard_table(buffer.layout), DTYPES[buffer.dtype].size * len(tensors.names)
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


def mesh_text(mesh: Mesh) -> str:
    return shape_text(mesh.shape) + (f" ({printable(', '.join(mesh.names))})" if mesh.names else "")


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "0-d"
