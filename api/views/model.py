"""What every view says of a plan. All numbers come from here, so the views agree."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief, suggest
from ..ir.geometry.columns import Ints, ints, total
from ..ir.layout.layout import shard_table
from ..ir.nodes import node_of
from ..ir.plan import Plan, Tensor, has_names
from ..ir.routing import Routing
from ..ir.steps import Buffer, Move, Step, hops, route
from ..ir.timeline import Leg, by_phase, legs_of
from ..ir.topology import node_map
from ..ir.verify import verify
from ..planner.loads import Load
from ..planner.pricing import summed, wire_parts
from ..planner.traffic import ELEMENTS, between
from .sides import Sides
from .units import counted, printable


@dataclass
class Stage:
    """One step of a family, over all its tensors. Per-rank arrays count bytes."""

    result: Buffer
    ranks: int
    steps: dict[int, Step] = field(default_factory=dict)
    """By their numbers in the plan."""
    reduce: str | None = None
    seconds: float = 0.0
    loads: Counter[Load] = field(default_factory=Counter)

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
        return flow_of(self.loads, self.ranks)

    @property
    def total_bytes(self) -> int:
        return sum(load.total_bytes * count for load, count in self.loads.items())

    @property
    def busiest_rank_bytes(self) -> int:
        return int(self.flow.sum(axis=0).max())


@dataclass
class Family:
    """Tensors that pass through the same layouts in the same dtypes."""

    first: Tensor
    stages: list[Stage]
    names: list[str] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        return [
            self.first.source,
            *([stage.result for stage in self.stages] or [self.first.target]),
        ]

    @property
    def total_bytes(self) -> int:
        return sum(stage.total_bytes for stage in self.stages)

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


class Moment(NamedTuple):
    """One phase. `flow` is as for a stage, and `scratch` a bound for each rank."""

    seconds: float
    steps: tuple[int, ...]
    flow: Ints
    scratch: Ints
    loads: dict[Load, float]
    """How much of each transfer this phase carries, counting all tensors."""


class PlanView:
    def __init__(self, plan: Plan) -> None:
        verify(plan)
        self.plan, self.participants = plan, ints(plan.participants)
        self.ranks = int(self.participants[-1]) + 1
        given = plan.topology.nodes
        self.node = node_of(node_map(plan.topology), self.ranks)
        if given:
            self.node = ints(given[: self.ranks])  # as the user numbers them
        self.has_many = has_names(plan)
        self._loads: dict[object, Load] = {}

    @cached_property
    def families(self) -> list[Family]:
        """The costliest first."""
        moves: dict[str, list[tuple[int, Step, Move]]] = defaultdict(list)
        for number, step in enumerate(self.plan.steps, 1):
            for move in step.moves:
                moves[move.tensor].append((number, step, move))
        families: dict[object, Family] = {}
        for tensor in self.plan.tensors:
            results = [move.output for _, _, move in moves[tensor.name]]
            alike = tuple((b.layout, b.dtype) for b in (tensor.source, *results, tensor.target))
            if alike not in families:
                families[alike] = Family(tensor, [Stage(result, self.ranks) for result in results])
            families[alike].names.append(tensor.name)
            for stage, (number, step, move) in zip(
                families[alike].stages, moves[tensor.name], strict=True
            ):
                stage.steps[number], stage.reduce = step, move.reduce
                stage.seconds += step.cost.seconds / len(step.moves)
                stage.loads.update(self._load(step, *hop) for hop in hops(move))
        return sorted(families.values(), key=lambda family: -family.total_bytes)

    def family_of(self, name: str) -> Family:
        for family in self.families:
            if name in family.names:
                return family
        names = [tensor.name for tensor in self.plan.tensors]
        raise ShardplanError(
            f"The plan has no tensor {brief(name)}{suggest(name, names)}; "
            f"name one of {brief(names)}."
        )

    @cached_property
    def loads(self) -> Counter[Load]:
        return sum((s.loads for family in self.families for s in family.stages), Counter())

    @cached_property
    def flow(self) -> Ints:
        return flow_of(self.loads, self.ranks)

    def held(self, place: int) -> Ints:
        """Each rank's bytes of all tensors: of the sources at place 0, of the targets at -1."""
        held = np.zeros(self.ranks, np.int64)
        for family in self.families:
            buffer = family.buffers[place]
            table, each = shard_table(buffer.layout), DTYPES[buffer.dtype].size * len(family.names)
            held += total(table.rank, table.size * each, self.ranks)
        return held

    @cached_property
    def sides(self) -> Sides:
        return Sides(self.participants, self.node)

    def traffic(self, loads: Mapping[Load, float], sides: Sides) -> Ints:
        """The bytes from each side to each."""
        matrix = np.zeros((sides.count, sides.count), np.int64)
        for load, count in loads.items():
            matrix += ints(_between(load.routing, sides) * (load.dtype.size * count))
        return matrix

    @cached_property
    def timeline(self) -> list[Moment]:
        """Phases share the plan's predicted time as the cost model weighs them."""
        plan, moments = self.plan, []
        sources = {tensor.source.name for tensor in plan.tensors}
        targets = {tensor.target.name for tensor in plan.tensors}

        def alike(leg: Leg) -> tuple[Any, ...]:
            assert leg.step is not None
            load = self._load(leg.step, leg.source, leg.target)
            ends = leg.source.name in sources, leg.target.name in targets
            return load, leg.slices, leg.rounds, *ends, leg.step.start is not None

        @cache
        def weighed(legs: frozenset[tuple[tuple[Any, ...], int]]) -> Moment:
            flow, copied = np.zeros((2, 2, 2, self.ranks)), np.zeros(self.ranks)
            scratch, loads = np.zeros(self.ranks, np.int64), defaultdict[Load, float](float)
            for (load, slices, rounds, first, last, bucketed), count in legs:
                loads[load] += count / rounds
                flow += summed([load.flow], self.ranks) * [[[count / rounds]], [[1]]]
                copies = load.copied(slices if first else (), slices if last else ())
                copied += summed([copies], self.ranks) * (count / rounds)
                needed = load.scratch_bytes(slices, first=first, last=last, bucketed=bucketed)
                scratch += summed([needed], self.ranks) * count
            seconds = wire_parts(ints(np.ceil(flow)), plan.topology).sum()
            seconds += copied.max() / plan.topology.copy_bandwidth
            return Moment(float(seconds), (), ints(flow[:, ELEMENTS].round()), scratch, loads)

        for at_work in by_phase(legs_of(plan)):
            moment = weighed(frozenset(Counter(alike(leg) for leg, _ in at_work).items()))
            moments.append(
                moment._replace(steps=tuple(dict.fromkeys(g.number for g, _ in at_work)))
            )
        # A bucket is packed while the one before it is on the wire.
        for number in range(len(moments) - 1, 0, -1) if self.has_many else ():
            both = np.minimum(
                moments[number].scratch + moments[number - 1].scratch, plan.cost.scratch_bytes
            )
            moments[number] = moments[number]._replace(scratch=both)
        scale = plan.cost.seconds / (sum(moment.seconds for moment in moments) or 1)
        return [moment._replace(seconds=moment.seconds * scale) for moment in moments]

    @property
    def title(self) -> str:
        if not self.has_many:
            return self.families[0].form
        return counted(len(self.plan.tensors), "tensor")

    def _load(self, step: Step, source: Buffer, target: Buffer) -> Load:
        ends = source.layout, source.dtype, target.layout, target.dtype
        if (alike := (*ends, step.groups, step.replicas)) not in self._loads:
            dtypes = DTYPES[source.dtype], DTYPES[target.dtype]
            self._loads[alike] = Load(route(step, source, target), *dtypes)
        return self._loads[alike]


def _between(routing: Routing, sides: Sides) -> Ints:
    if routing not in sides.matrices:
        sides.matrices[routing] = between(routing, sides.of, sides.count)
    return sides.matrices[routing]


def flow_of(loads: Counter[Load], ranks: int) -> Ints:
    flows = [load.flow[:, ELEMENTS] * count for load, count in loads.items()]
    return summed(flows or [np.zeros((2, 2, ranks), np.int64)], ranks)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "0-d"
