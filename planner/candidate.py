"""A candidate is a plan under construction. Passes change it, and `assemble` makes it a Plan."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..ir.chunks import Chunks, count_chunks
from ..ir.dtypes import DType
from ..ir.geometry.columns import largest, total
from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from ..ir.records import Records, Use
from ..ir.routing import Groups
from ..ir.steps import Buffer, Move, Replicas, SharedGroups, Step, Tensor
from ..ir.verify import proven
from .cost.lower_bound import lower_bound
from .cost.memory import Operation
from .cost.model import CostModel, Estimate, Task
from .cost.volume import PIECES
from .problem import UNNAMED, Problem, by_problem
from .search.edges import Edges, Stages, edges_of, operations_of, stages_of

Result = TypeVar("Result")


class Bucket(NamedTuple):
    """Tensors of one problem that take the same stages together, from phase `start` on."""

    problem: Problem
    names: tuple[str, ...]
    stages: Stages
    chunks: Chunks = ()
    start: int = 0

    @property
    def edges(self) -> Edges:
        return edges_of(self.stages)

    def operations(self) -> list[list[Operation]]:
        """Return the cost model's operations for each stage."""
        return operations_of(self.stages, self.chunks)


class Pace(NamedTuple):
    """How long a rank may send, or receive, on one link in one phase."""

    phase_seconds: float
    """For all tensors together."""
    chunk_seconds: float
    """For one tensor."""


@dataclass(frozen=True)
class Candidate:
    """A plan under construction, which passes transform and the cost model prices.

    Each tensor is in one bucket, or in none if it needs no step.
    """

    tensors: Mapping[str, Problem]
    buckets: tuple[Bucket, ...]
    strategies: Mapping[Problem, str]
    model: CostModel
    phase_bytes: int = 0
    """The scratch that several tensors may fill in one phase. With 0, they run one by one."""
    pace: "Pace | None" = None
    """Set for tensors that keep different ranks busy, so that each phase has work for all."""
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    def with_buckets(self, buckets: Iterable[Bucket]) -> "Candidate":
        """Return a copy with other buckets, or this candidate if they are the same."""
        changed = tuple(buckets)
        return self if changed == self.buckets else replace(self, buckets=changed)

    def cached(self, function: Callable[..., Result], *arguments: Hashable) -> Result:
        """Call a function, with its result cached for this candidate and all copies of it."""
        if (call := (function, arguments)) not in self._memo:
            self._memo[call] = function(*arguments)
        return cast(Result, self._memo[call])

    def interleaved(self) -> Iterator[tuple[str, Bucket]]:
        """Yield each tensor's name and bucket, mixing the problems evenly through the sequence."""
        bucket_of = {name: bucket for bucket in self.buckets for name in bucket.names}
        placed = [
            ((place + 0.5) / len(names), name)
            for names in by_problem(self.tensors).values()
            for place, name in enumerate(names)
            if name in bucket_of
        ]
        for _, name in sorted(placed, key=lambda entry: entry[0]):
            yield name, bucket_of[name]

    @cached_property
    def estimate(self) -> Estimate:
        """The predicted time, bytes and scratch of all buckets together."""
        tasks: list[Task] = []
        for _, names, stages, chunks, start in self.buckets:
            operations = self.cached(_in_turn, stages, chunks)
            tasks += (Task(op, phase, len(names)) for phase, op in enumerate(operations, start))
        return self.model.price(tasks)

    @property
    def most_pieces(self) -> int:
        """The most pieces that one rank sends, receives and keeps, over all rounds."""
        pieces = np.zeros(self.model.ranks, np.int64)
        for bucket in self.buckets:
            for edge in bucket.edges:
                routing = edge.volume.routing
                by_rank = total(routing.src_rank[routing.local_overlaps[0]], 1, routing.ranks)
                by_rank += edge.volume.traffic[:, PIECES].sum(axis=(0, 1))
                pieces += (
                    self.model.padded(by_rank) * count_chunks(bucket.chunks) * len(bucket.names)
                )
        return largest(pieces)

    @property
    def weight(self) -> int:
        """The sort key under the objective: the candidate with the lowest wins."""
        problem = next(iter(self.tensors.values()))
        return problem.weight(
            self.estimate.seconds * self.estimate.margin, self.estimate.total_bytes
        )


def _in_turn(stages: Stages, chunks: Chunks) -> list[Operation]:
    """Return the operations of all stages as one list. Each starts a phase after the last."""
    return list(chain.from_iterable(operations_of(stages, chunks)))


def candidate_of(
    tensors: Mapping[str, Problem], routes: Mapping[Problem, tuple[Edges, str]], model: CostModel
) -> Candidate:
    """Build the first candidate from each problem's route and strategy, without chunks."""
    buckets = []
    for problem, names in by_problem(tensors).items():
        edges, _ = routes[problem]
        volume = edges[0].volume
        if len(edges) > 1 or not volume.is_identity or volume.input_dtype != volume.output_dtype:
            buckets.append(Bucket(problem, tuple(names), stages_of(edges, model)))
    strategies = {problem: strategy for problem, (_, strategy) in routes.items()}
    return Candidate(tensors, tuple(buckets), strategies, model)


def assemble(candidate: Candidate, named: bool = False, block: Candidate | None = None) -> Plan:
    """Convert a finished candidate to a Plan, and verify its values.

    If `named`, each buffer's name starts with its tensor's. If the candidate only repeats a `block`
    under other names, the block is verified in its place, which is much faster.
    """
    records = _Recorder(candidate, named)
    groups = by_problem(candidate.tensors)
    options = next(iter(groups))
    counts = {problem.ends: len(names) for problem, names in groups.items()}
    bound = options.bound if len(candidate.tensors) == 1 else lower_bound(counts, options.topology)
    plan = Plan(
        format_version=2,
        named=named,
        order=options.order,
        **records.fields(candidate),
        topology=options.topology,
        objective=options.objective,
        memory_limit=options.memory_limit,
        cost=candidate.estimate.cost,
        floor=bound.floor(),
    )
    proven(plan.model_copy(update=records.fields(block)) if block else plan)
    return plan


class _Recorder:
    """Builds the Tensor and Step records of a candidate, each distinct one only once."""

    def __init__(self, candidate: Candidate, named: bool) -> None:
        self._model, self._strategies, self._named = candidate.model, candidate.strategies, named
        self._buffers: dict[tuple[str, Layout, DType], Buffer] = {}
        self._groups: dict[Groups, SharedGroups] = {}
        self._tensors: dict[Problem, Tensor] = {}
        self._steps: dict[tuple[Problem, Stages, Chunks, int], list[tuple[int, Step]]] = {}

    def fields(self, candidate: Candidate) -> dict[str, Any]:
        """Return a plan's `tensors` and `steps`."""
        uses = []
        for problem, names, stages, chunks, start in candidate.buckets:
            if (signature := (problem, stages, chunks, len(names))) not in self._steps:
                self._steps[signature] = list(self._stages(*signature))
            for depth, record in self._steps[signature]:
                # One tensor's phases follow from the graph. Several are placed in their buckets.
                first = start + depth if len(candidate.tensors) > 1 else None
                uses.append(Use(record, first, names))
        tensors = [(name, self._tensor(problem)) for name, problem in candidate.tensors.items()]
        if not self._named:
            return {"tensors": (tensors[0][1],), "steps": tuple(use.record for use in uses)}
        return Records(tensors, sorted(uses, key=lambda use: use.start or 0)).fields()

    @property
    def _name(self) -> str:
        return "" if self._named else UNNAMED

    def _buffer(self, name: str, layout: Layout, dtype: DType) -> Buffer:
        if (signature := (name, layout, dtype)) not in self._buffers:
            name = f"/{name}" if self._named else name
            self._buffers[signature] = Buffer(name=name, layout=layout, dtype=dtype.name)
        return self._buffers[signature]

    def _tensor(self, problem: Problem) -> Tensor:
        if problem not in self._tensors:
            self._tensors[problem] = Tensor(
                name=self._name,
                source=self._buffer("source", problem.source, problem.dtype),
                target=self._buffer("target", problem.target, problem.target_dtype),
                strategy=self._strategies[problem],
            )
        return self._tensors[problem]

    def _stages(
        self, problem: Problem, stages: Stages, chunks: Chunks, count: int
    ) -> Iterator[tuple[int, Step]]:
        """Yield each stage's first phase, relative to the bucket's, and its Step record.

        The record is priced for `count` tensors.
        """
        tensor = self._tensor(problem)
        held, depth = tensor.source, 0
        for stage, operations in zip(stages, operations_of(stages, chunks), strict=True):
            first, last, after = stage.edges[0], stage.edges[-1], depth + len(stage.edges)
            wanted = tensor.target
            if stage is not stages[-1]:
                wanted = self._buffer(f"stage{after}", last.target, last.volume.output_dtype)
            routing, groups = first.volume.routing, SharedGroups(stage.groups)
            move = Move(
                tensor=self._name,
                input=held,
                output=wanted,
                reduce=routing.reduction(),
                via=first.target if len(stage.edges) > 1 else None,
                slices=chunks,
            )
            tasks = [Task(op, phase, count) for phase, op in enumerate(operations)]
            record = Step(
                kind=stage.kind,
                groups=self._groups.setdefault(groups, groups),
                moves=(move,),
                rounds=count_chunks(chunks),
                start=None,
                replicas=Replicas(rotation=routing.rotation, nodes=routing.nodes),
                staging=stage.staging,
                cost=self._model.price(tasks).cost,
            )
            yield depth, record
            held, depth = wanted, after
