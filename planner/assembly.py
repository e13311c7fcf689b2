"""Writes a candidate down as a plan, and verifies its values."""

from collections.abc import Iterator
from typing import Any

from ..ir.chunks import Chunks, count_chunks
from ..ir.dtypes import DType
from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from ..ir.records import Records, Use
from ..ir.routing import Groups
from ..ir.steps import Buffer, Move, Replicas, SharedGroups, Step, Tensor
from ..ir.verify import verify_values
from .candidate import Candidate
from .cost.lower_bound import lower_bound
from .cost.model import Task
from .problem import UNNAMED, Problem, by_problem
from .search.stages import Stages, operations_of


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
    verify_values(plan.model_copy(update=records.fields(block)) if block else plan)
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
