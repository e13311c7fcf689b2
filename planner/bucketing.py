"""The pass that gives many tensors their phases, and their turns over replicas."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..ir.geometry.columns import Ints
from ..ir.limits import MAX_PHASES, at_most
from ..ir.routing import routing_of
from .chunking import slicings
from .courses import Booking, Course
from .edges import Edge, Route
from .loads import Load
from .problem import Problem

# Pricing a rotation takes time in proportion to the ranks.
_RANKS_TO_PRICE = 50_000
_FEWEST_ROTATIONS, _MOST_ROTATIONS = 4, 32

Buckets = dict[tuple[int, Course], list[str]]
"""The tensors that set out together, by their first phase and their course."""


def rotations(route: Route, ranks: int) -> list[Route]:
    """The route from several starting replicas, where that changes who sends."""
    replicas = max(int(edge.load.routing.sender_counts.max(initial=1)) for edge in route)
    most = min(max(_RANKS_TO_PRICE // ranks, _FEWEST_ROTATIONS), _MOST_ROTATIONS)
    found = [route]
    for rotation in range(0, replicas, -(-replicas // most))[1:]:
        turned = [_rotated(edge, rotation) for edge in route]
        if all(
            np.array_equal(a.load.sent, b.load.sent) for a, b in zip(turned, route, strict=True)
        ):
            break
        found.append(turned)
    return found


def _rotated(edge: Edge, rotation: int) -> Edge:
    load, old = edge.load, edge.load.routing
    if old.sender_counts.max(initial=1) < 2:
        return edge
    routing = routing_of(old.source, old.target, load.held_dtype, old.members, old.nodes, rotation)
    return edge._replace(load=Load(routing, load.held_dtype, load.wanted_dtype))


def courses(problem: Problem, route: Route, ranks: int) -> Iterator[Course]:
    """In ever more rounds."""
    yield Course(problem, route, (), ranks)
    for slices in slicings(route, finely=True):
        yield Course(problem, route, slices, ranks)


def fitted(problem: Problem, route: Route, ranks: int, budget: int) -> Course | None:
    """In the fewest rounds that keep to the budget, or failing that to the memory limit."""
    limit = math.inf if problem.memory_limit is None else problem.memory_limit
    within_limit = None
    for course in courses(problem, route, ranks):
        if course.peak <= budget:
            return course
        if within_limit is None and course.peak <= limit:
            within_limit = course
    return within_limit


def fill_buckets(
    tensors: Mapping[Problem, Sequence[str]],
    choices: Mapping[Problem, Sequence[Course]],
    ranks: int,
    budget: int,
) -> Buckets:
    """Each geometry is spread evenly over the phases, so all its ranks are busy throughout."""
    queue = [
        ((place + 0.5) / len(tensors[problem]), name, options)
        for problem, options in choices.items()
        for place, name in enumerate(tensors[problem])
    ]
    buckets: Buckets = defaultdict(list)
    used: dict[int, Ints] = defaultdict(lambda: np.zeros(ranks, np.int64))
    sent, start = np.zeros(ranks), 0
    for _, name, options in sorted(queue, key=lambda entry: entry[0]):
        # The least sum of squares is the most even load.
        course = min(options, key=lambda option: float(np.square(sent + option.sent).sum()))
        sent += course.sent
        phases = range(course.rounds + len(course.legs) - 1)
        needs = [_need(course, phase) for phase in phases]
        room = max(budget, course.peak)
        while any((used[start + phase] + needs[phase]).max() > room for phase in phases):
            used.pop(start)
            start += 1
        at_most(start + len(phases), MAX_PHASES, "The number of phases", "raise the memory limit")
        for phase in phases:
            used[start + phase] += needs[phase]
        buckets[start, course].append(name)
    return buckets


def _need(course: Course, phase: int) -> Ints:
    at_work = [leg.scratch for leg in course.legs if 0 <= phase - leg.depth < course.rounds]
    return sum(at_work[1:], at_work[0])


def bookings(buckets: Buckets) -> Iterator[Booking]:
    for (start, course), names in buckets.items():
        yield from (Booking(leg, start + leg.depth, len(names)) for leg in course.legs)
