"""One plan for many named tensors."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from ..ir.errors import ShardplanError, about, brief
from ..ir.layout.layout import Layout, shard_table
from ..ir.limits import MAX_TENSORS, at_most
from ..ir.plan import Objective, Plan, Tensor
from ..ir.steps import Buffer, Cost, Step, hops
from ..ir.topology import Link, Topology
from .assembly import NO_COST, is_idle, steps_of, tensor_of, verified
from .bucketing import Buckets, bookings, courses, fill_buckets, fitted, rotations
from .chunking import Schedule
from .courses import Booking, Course, price
from .edges import Route
from .floor import floor
from .planning import Optimizer, logged, over_limit
from .problem import Problem, checked_options, pose

Tensors = Mapping[str, Problem]
# The scratch of one phase. At this size, the latency of a phase is lost in its bytes.
BUCKET_BYTES = 2**28
_MOST_HALVINGS = 6
_WORTH_MORE_PHASES = 0.99


def plan_many(
    tensors: Mapping[str, tuple[Layout, Layout]],
    dtype: object = "float32",
    topology: Topology | None = None,
    objective: Objective = "time",
    memory_limit: int | str | None = None,
) -> Plan:
    """One verified plan that moves every tensor in {name: (source layout, target layout)}.

    `dtype` is one dtype, or the source's and the target's, or a mapping from names to either.
    The other options are those of `plan`, and `memory_limit` holds for the whole transfer.
    """
    return solve_many(pose_many(tensors, dtype, topology, objective, memory_limit))


def pose_many(
    tensors: Any,
    dtype: object,
    topology: Topology | None,
    objective: Objective,
    memory_limit: int | str | None,
) -> dict[str, Problem]:
    if not isinstance(tensors, Mapping) or not tensors:
        raise ShardplanError(
            f"The tensors are {brief(tensors)}; give at least one, as {{name: (source, target)}}."
        )
    at_most(len(tensors), MAX_TENSORS, "The number of tensors", "move them in several plans")
    topology, limit = checked_options(topology, memory_limit)
    problems = {}
    for name, ends in tensors.items():
        with about(f"Tensor {brief(name)}"):
            if not isinstance(name, str):
                raise ShardplanError("Its name is no string; convert it with str().")
            if not isinstance(ends, tuple | list) or len(ends) != 2:
                raise ShardplanError(f"{brief(ends)} is no pair; give (source, target) layouts.")
            if isinstance(dtype, Mapping) and name not in dtype:
                raise ShardplanError("It has no entry in dtype; give each name one.")
            own = dtype[name] if isinstance(dtype, Mapping) else dtype
            problems[name] = pose(ends[0], ends[1], own, topology, objective, limit)
    return problems


def by_geometry(tensors: Tensors) -> dict[Problem, list[str]]:
    alike: dict[Problem, list[str]] = defaultdict(list)
    for name, problem in tensors.items():
        alike[problem].append(name)
    return dict(alike)


@logged
def solve_many(tensors: Tensors) -> Plan:
    alike = by_geometry(tensors)
    _, _, buckets, cost = Search(alike).run()
    unnamed = {name: tensor_of(problem) for name, problem in tensors.items()}
    named = [
        Tensor(name=name, source=_own(tensor.source, name), target=_own(tensor.target, name))
        for name, tensor in unnamed.items()
    ]
    options = next(iter(alike))
    least = floor({problem.ends: len(names) for problem, names in alike.items()}, options.topology)
    return verified(options, named, _steps(buckets), cost, least)


class Candidate(NamedTuple):
    direct: bool
    budget: int
    buckets: Buckets
    cost: Cost


class Search:
    """Each geometry's best route is found once. Sets of routes are judged after bucketing."""

    def __init__(self, alike: Mapping[Problem, Sequence[str]]) -> None:
        self.alike, self.options = alike, next(iter(alike))
        self.ranks = max(int(problem.ranks[-1]) for problem in alike) + 1
        limit = self.options.memory_limit
        # Half the limit, so that one phase can be packed while the one before is on the wire.
        self.budget = BUCKET_BYTES if limit is None else min(limit // 2, BUCKET_BYTES)

    def run(self) -> Candidate:
        weight = self.options.weight
        return min(
            self.candidates(), key=lambda one: weight(one.cost.seconds, one.cost.total_bytes)
        )

    def candidates(self) -> list[Candidate]:
        best, direct = {}, {}
        topology = self._shared_topology()
        for problem, names in self.alike.items():
            with about(f"Tensor {brief(names[0])}"):
                optimizer = Optimizer(replace(problem, topology=topology, memory_limit=None))
                route = optimizer.run().route
            if not is_idle(route):
                edge = optimizer.graph.edge(problem.source, problem.target)
                best[problem], direct[problem] = route, [edge] if edge else route
        if not best:
            return [Candidate(True, self.budget, {}, NO_COST)]
        # Alone, a tensor may need a detour to use idle links that others here keep busy.
        candidates = [best] if best == direct else [direct, best]
        found = [
            Candidate(routes == direct, *timetable)
            for routes in candidates
            for timetable in self._timetables(routes)
        ]
        if not found:
            raise over_limit(self.options, min(map(self._least_scratch, candidates)))
        return found

    def _shared_topology(self) -> Topology:
        """Tensors in one bucket share its latency and its messages."""
        count = sum(map(len, self.alike.values()))
        arriving = sum(
            int(shard_table(problem.target).size.max(initial=0)) * problem.dtype.size * len(names)
            for problem, names in self.alike.items()
        )
        sharing = max(1.0, count / (arriving // max(self.budget, 1) + 1))
        topology = self.options.topology
        intra, inter = (
            Link(link.bandwidth, link.latency / sharing, link.overhead / sharing)
            for link in (topology.intra, topology.inter)
        )
        return replace(topology, intra=intra, inter=inter)

    def _timetables(self, routes: Mapping[Problem, Route]) -> Iterator[tuple[int, Buckets, Cost]]:
        """Where routes have several stages, smaller buckets let more of them overlap."""
        turned = {problem: rotations(route, self.ranks) for problem, route in routes.items()}
        staged = any(sum(e.load.total_bytes > 0 for e in route) > 1 for route in routes.values())
        budget, to_beat = self.budget, float("inf")
        for _ in range(1 + _MOST_HALVINGS * staged):
            choices = {
                problem: [c for r in own if (c := fitted(problem, r, self.ranks, budget))]
                for problem, own in turned.items()
            }
            if not all(choices.values()):
                return
            buckets = fill_buckets(self.alike, choices, self.ranks, budget)
            cost = price(bookings(buckets), self.options.topology, self.options.memory_limit)
            if cost.seconds >= to_beat:
                return
            yield budget, buckets, cost
            budget = min(budget, cost.scratch_bytes // 2) // 2
            to_beat = cost.seconds * _WORTH_MORE_PHASES

    def _least_scratch(self, routes: Mapping[Problem, Route]) -> int:
        return max(
            min(course.peak for course in courses(problem, route, self.ranks))
            for problem, route in routes.items()
        )


def _steps(buckets: Buckets) -> list[Step]:
    """A course's steps are worked out once, and then stamped with names and phases."""

    @cache
    def template(course: Course) -> list[Step]:
        return steps_of(course.problem, Schedule(course.route, course.slices, 0))

    @cache
    def cost(course: Course, depths: range, tensors: int) -> Cost:
        alone = (Booking(course.legs[depth], depth, tensors) for depth in depths)
        return price(alone, course.problem.topology, course.problem.memory_limit)

    steps = []
    for (start, course), names in buckets.items():
        depths = range(0)
        for step in template(course):
            (move,) = step.moves
            depths = range(depths.stop, depths.stop + len(hops(move)))
            moves = tuple(
                move.model_copy(
                    update={
                        "tensor": name,
                        "input": _own(move.input, name),
                        "output": _own(move.output, name),
                    }
                )
                for name in names
            )
            own = {"moves": moves, "start": start + depths.start}
            steps.append(step.model_copy(update=own | {"cost": cost(course, depths, len(names))}))
    return sorted(steps, key=lambda step: step.start or 0)


def _own(buffer: Buffer, tensor: str) -> Buffer:
    return buffer.model_copy(update={"name": f"{tensor}/{buffer.name}"})
