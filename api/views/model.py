"""Summarises a plan for the views. They all take their numbers from here, so they agree."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..ir.calls import StepCall, calls_on_nccl
from ..ir.chunks import count_chunks
from ..ir.dtypes import DTYPES
from ..ir.geometry.columns import Ints, ints, key, label, total
from ..ir.geometry.index_sets import interval, packed
from ..ir.geometry.shard_table import ShardTable
from ..ir.layout.layout import BoxLayout, Layout, shard_table
from ..ir.layout.mesh import same_grid
from ..ir.plan import Plan
from ..ir.routing import Routing
from ..ir.schedule import Reshard
from ..ir.steps import Buffer, Step, Tensor
from ..ir.topology import node_map, node_of
from ..planner import Estimate, PricedPlan, Volume, traffic_between
from .names import group_by_form, matching, patterns_of
from .units import groups_text, mesh_text, printable, ranks_text, shape_text

_MOST_BINS = 64

_MOST_PATTERNS = 3


class RankBins:
    """Groups ranks into at most about `most` bins, the rows and columns of a traffic matrix.

    On a small mesh each rank is a bin. Bins are ordered by node, and each is either a part of one
    node or a set of whole nodes. `of[rank]` is a rank's bin, and `members[bin]` its ranks.
    """

    def __init__(
        self, ranks: Ints, node: Ints, most: int = _MOST_BINS, by_node: bool = False
    ) -> None:
        nodes = label(node[ranks])
        if by_node or (len(ranks) > most and nodes.max() + 1 >= most // 8):
            bin_of = nodes // -(-(int(nodes.max()) + 1) // most)
        else:
            place = label(key(nodes, ranks))
            bin_of = label(key(nodes, place // -(-len(ranks) // most)))
        self.count = int(bin_of.max()) + 1
        self.of = np.zeros(len(node), np.int64)
        self.of[ranks] = bin_of
        self.members = np.split(
            ranks[bin_of.argsort(kind="stable")], np.bincount(bin_of).cumsum()[:-1]
        )
        self.nodes = [np.unique(node[members]).tolist() for members in self.members]
        self.are_ranks = self.count == len(ranks)
        self._matrices: dict[Routing, Ints] = {}

    def traffic(self, volumes: Mapping[Volume, float]) -> Ints:
        """Return the bytes sent from each bin to each bin, given how often each volume is sent."""
        matrix = np.zeros((self.count, self.count), np.int64)
        for volume, count in volumes.items():
            routing = volume.routing
            if routing not in self._matrices:
                self._matrices[routing] = traffic_between(routing, self.of, self.count)
            elements = self._matrices[routing].T if volume.adjoint else self._matrices[routing]
            matrix += ints(elements * (volume.wire.size * count))
        return matrix


@dataclass
class StepView:
    """One step of a `TensorGroup`, with its figures summed over the group's tensors."""

    result: Buffer
    ranks: int
    steps: dict[int, Step] = field(default_factory=dict)
    """The plan's steps that carry these tensors, by step number."""
    reduce: str | None = None
    calls: dict[StepCall, None] = field(default_factory=dict)
    """The distinct NCCL calls of those steps, as an ordered set."""
    alone: Counter[Estimate] = field(default_factory=Counter)
    """Each price of the step for one tensor moved alone, with the number of such tensors."""
    volumes: Counter[Volume] = field(default_factory=Counter)
    reshards: dict[Volume, Reshard] = field(default_factory=dict)
    """An example reshard for each volume."""

    @cached_property
    def title(self) -> str:
        """The step's kind and the named mesh axes that it runs over, like "all_gather over tp"."""
        first = next(iter(self.reshards.values()))
        groups, mesh = first.step.groups if first.step else (), first.move.input.layout.mesh
        if not groups or not mesh or not mesh.names:
            return self.kind
        place = {rank: number for number, rank in enumerate(mesh.ranks)}
        if any(rank not in place for group in groups for rank in group):
            return self.kind
        leaders = [place[group[0]] for group in groups for _ in group]
        members = [place[rank] for group in groups for rank in group]
        of_leaders, of_members = (
            np.array(np.unravel_index(n, mesh.shape)) for n in (leaders, members)
        )
        axes = np.flatnonzero((of_leaders != of_members).any(axis=1)).tolist()
        return f"{self.kind} over {printable(', '.join(mesh.names[axis] for axis in axes))}"

    @property
    def kind(self) -> str:
        kinds = "/".join(dict.fromkeys(step.kind for step in self.steps.values()))
        return kinds if self.reduce in (None, "sum") else f"{kinds} ({self.reduce})"

    @property
    def groups(self) -> str:
        return groups_text(next(iter(self.steps.values())).groups)

    @property
    def seconds(self) -> float:
        """The predicted time of the step, if its tensors are moved one after another."""
        return sum(estimate.seconds * count for estimate, count in self.alone.items())

    @property
    def rounds(self) -> int:
        return max(step.rounds for step in self.steps.values())

    @property
    def scratch_bytes(self) -> int:
        return max(estimate.scratch_bytes for estimate in self.alone)

    @cached_property
    def flow(self) -> Ints:
        """The step's bytes for each rank, indexed as `flow_of` describes."""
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
        """The first tensor's source, intermediate results and target."""
        results = [step_view.result for step_view in self.step_views]
        return [self.first.source, *(results or [self.first.target])]

    @property
    def buffer_titles(self) -> list[str]:
        return ["source", *(f"after step {n}" for n in range(1, len(self.step_views))), "target"]

    @property
    def layout_texts(self) -> list[str]:
        """Each buffer's layout as text, with its mesh if that differs from the previous one."""
        layouts = [buffer.layout for buffer in self.buffers]
        texts = [str(layouts[0])]
        for before, layout in pairwise(layouts):
            mesh, where = layout.mesh, ""
            if mesh and not same_grid(mesh, before.mesh):
                where = f" on mesh {mesh_text(mesh)}"
                if before.mesh and before.mesh.shape == mesh.shape:
                    where = f" on ranks {ranks_text(mesh.ranks)}"
            texts.append(f"{layout}{where}")
        return texts

    @property
    def total_bytes(self) -> int:
        return sum(step_view.total_bytes for step_view in self.step_views)

    @property
    def size_bytes(self) -> int:
        """The size of one whole tensor in the source's dtype."""
        return math.prod(self.first.source.layout.shape) * DTYPES[self.first.source.dtype].size

    @property
    def form(self) -> str:
        """The shape and dtype as text, like "64x64 float32 to bfloat16"."""
        source, target = self.first.source, self.first.target
        cast = f" to {target.dtype}" * (source.dtype != target.dtype)
        return f"{shape_text(source.layout.shape)} {source.dtype}{cast}"


class PhaseView(NamedTuple):
    """One phase of the schedule. `scratch` bounds each rank's bytes, and `flow` is `flow_of`'s."""

    seconds: float
    steps: tuple[int, ...]
    flow: Ints
    scratch: Ints
    volumes: dict[Volume, float]
    """How often the phase sends each volume. One chunk of a tensor counts as a fraction."""


class PlanView:
    """A verified plan with the figures that the views show. `in_full` turns off truncation."""

    def __init__(self, plan: Plan, in_full: bool = False) -> None:
        self.in_full = in_full
        self.priced = PricedPlan(plan)
        self.priced.check_costs()
        self.plan, self.participants = plan, ints(plan.participants)
        self.ranks = int(self.participants[-1]) + 1
        given = plan.topology.nodes
        self.node = node_of(node_map(plan.topology), self.ranks)
        if given:
            self.node = ints(given[: self.ranks])  # keep the user's node numbers
        self.has_many, self.has_nodes = plan.named, node_map(plan.topology) is not None

    def limit(self, count: int) -> int | None:
        """Return `count` as the limit on the length of a list, or None if nothing is truncated."""
        return None if self.in_full else count

    @cached_property
    def reshards(self) -> dict[str, dict[int, list[Reshard]]]:
        """Each tensor's reshards, by the number of their step."""
        reshards: dict[str, dict[int, list[Reshard]]] = defaultdict(lambda: defaultdict(list))
        for reshard in self.priced.schedule.reshards:
            reshards[reshard.move.tensor][reshard.number].append(reshard)
        return reshards

    @cached_property
    def calls(self) -> Sequence[StepCall]:
        """The call that each step is on NCCL."""
        return calls_on_nccl(self.plan)

    @cached_property
    def tensor_groups(self) -> list[TensorGroup]:
        """All tensors, grouped by their layouts and dtypes. Groups that send most come first."""
        return self._grouped(self.plan.tensors)

    def select(self, query: str | None) -> list[TensorGroup]:
        """Return the tensors that match a name or pattern, in groups. None selects all."""
        if query is None:
            return self.tensor_groups
        if by_title := [group for group in self.tensor_groups if self.title_of(group) == query]:
            return by_title
        found = matching([tensor.name for tensor in self.plan.tensors], query)
        return self._grouped(tensor for tensor in self.plan.tensors if tensor.name in found)

    def _grouped(self, tensors: Iterable[Tensor]) -> list[TensorGroup]:
        groups: dict[object, TensorGroup] = {}
        for tensor in tensors:
            by_step = self.reshards[tensor.name]
            results = [reshards[-1].output for reshards in by_step.values()]
            route = tuple((b.layout, b.dtype) for b in (tensor.source, *results, tensor.target))
            if route not in groups:
                groups[route] = TensorGroup(
                    tensor, [StepView(result, self.ranks) for result in results]
                )
            groups[route].names.append(tensor.name)
            for view, (number, reshards) in zip(
                groups[route].step_views, by_step.items(), strict=True
            ):
                view.steps[number] = self.plan.steps[number - 1]
                view.reduce = reshards[0].move.reduce
                view.calls[self.calls[number - 1]] = None
                view.alone[self.priced.alone(reshards)] += 1
                for reshard in reshards:
                    view.volumes[volume := self.priced.volume(reshard)] += 1
                    view.reshards.setdefault(volume, reshard)
        return sorted(groups.values(), key=lambda group: -group.total_bytes)

    @cached_property
    def _names_by_form(self) -> dict[str, list[str]]:
        return group_by_form(tensor.name for tensor in self.plan.tensors)

    def title_of(self, tensors: TensorGroup) -> str:
        """Return name patterns for a group's tensors. `select` accepts them as a query."""
        patterns = patterns_of(tensors.names, self._names_by_form)
        shown = patterns[: self.limit(_MOST_PATTERNS)]
        return ", ".join(shown + ["..."] * (len(shown) < len(patterns)))

    def caption_of(self, tensors: TensorGroup) -> str:
        return f"{self.title_of(tensors)}: {len(tensors.names):,} x {tensors.form}"

    @cached_property
    def volumes(self) -> Counter[Volume]:
        steps = (step for tensors in self.tensor_groups for step in tensors.step_views)
        return sum((step.volumes for step in steps), Counter())

    @cached_property
    def flow(self) -> Ints:
        return flow_of(self.volumes, self.ranks)

    def held(self, place: int) -> Ints:
        """Return the bytes that each rank holds of all sources (`place` 0) or targets (-1)."""
        held = np.zeros(self.ranks, np.int64)
        for tensors in self.tensor_groups:
            buffer = tensors.buffers[place]
            table = whole_shards(buffer.layout)
            each = DTYPES[buffer.dtype].size * len(tensors.names)
            held += total(table.rank, table.size * each, self.ranks)
        return held

    @cached_property
    def bins(self) -> RankBins:
        return RankBins(self.participants, self.node)

    @cached_property
    def timeline(self) -> list[PhaseView]:
        """The phases in order, each with its predicted time, traffic and scratch."""
        estimate, phases = self.priced.estimate, []
        steps = {
            phase.number: tuple(
                dict.fromkeys(reshard.number for reshard in phase.reshards if reshard.step)
            )
            for phase in self.priced.schedule.phases
        }
        for (start, stop, running), scratch in zip(
            estimate.intervals, estimate.scratch(), strict=True
        ):
            seconds = float(estimate.model.seconds(running).sum())
            shares: dict[Volume, float] = defaultdict(float)
            for operation, tensors in running:
                shares[operation.volume] += tensors / count_chunks(operation.chunks)
            flow = flow_of(shares, self.ranks)
            for number in range(start, stop):
                rank_scratch = scratch[0] if number == start else scratch[1]
                phases.append(PhaseView(seconds, steps[number], flow, rank_scratch, dict(shares)))
        return phases


def whole_shards(layout: Layout) -> ShardTable:
    """Return a shard table with one row for each local tensor.

    `shard_table` differs where boxes overlap, which it cuts into several rows.
    """
    table = shard_table(layout)
    if table.cells is None or not isinstance(layout, BoxLayout):
        return table
    held = [(rank, box) for rank, boxes in layout.boxes.items() for box in boxes]
    regions = [tuple(packed(interval(*ends)) for ends in zip(*box, strict=True)) for _, box in held]
    ranks = [rank for rank, _ in held]
    return ShardTable.of_regions(len(layout.shape), ranks, regions, [True] * len(held))


def flow_of(volumes: Mapping[Volume, float], ranks: int) -> Ints:
    """Return the bytes that each rank moves, given how often each volume is sent.

    The result is indexed by link (inside a node, between nodes), direction (sent, received), rank.
    """
    flow = np.zeros((2, 2, ranks), np.int64)
    for volume, count in volumes.items():
        flow[..., : volume.routing.ranks] += ints((volume.bytes * count).round())
    return flow
