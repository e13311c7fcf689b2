"""A candidate is a plan before it is written as IR. Passes change it, and the cheapest wins."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..ir.chunks import Chunks, count_chunks
from ..ir.geometry.columns import largest, total
from .cost.memory import Operation
from .cost.model import CostModel, Estimate, Task
from .cost.traffic import PIECES
from .problem import Problem, by_problem
from .search.edges import Edges
from .search.stages import Stages, edges_of, operations_of, stages_of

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
