"""How tensors of one geometry travel in a plan of many, and what they cost together."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..ir.chunks import Chunking
from ..ir.geometry.columns import Floats, Ints
from ..ir.steps import LARGE_PIECE_BYTES, Cost
from ..ir.topology import Topology
from .edges import Route
from .loads import ALIGNMENT_SLACK
from .pricing import PARTS, cost_from, summed, wire_parts
from .problem import Problem
from .traffic import ELEMENTS, PIECES, SENT


class Course:
    """A route and its slices. Each leg runs one phase behind the leg before it."""

    def __init__(
        self, problem: Problem, route: Route, slices: tuple[Chunking, ...], ranks: int
    ) -> None:
        self.problem, self.route, self.slices, self.ranks = problem, route, slices, ranks
        self.rounds = math.prod(cut.parts for cut in slices)
        self.legs = [Leg(self, depth) for depth in range(len(route))]

    @cached_property
    def peak(self) -> int:
        """The most scratch that one tensor needs on its own."""
        each = np.array([leg.scratch for leg in self.legs])
        return int((each.sum(axis=0) if self.slices else each).max())

    @cached_property
    def sent(self) -> Floats:
        return sum((leg.flow[:, ELEMENTS, SENT].sum(axis=0) for leg in self.legs), np.zeros(1))


class Leg:
    """One transfer of a course. Arrays count bytes, and have an entry for every rank."""

    def __init__(self, course: Course, depth: int) -> None:
        self.course, self.depth, self.load = course, depth, course.route[depth].load
        self.first, self.last = depth == 0, depth == len(course.route) - 1

    @cached_property
    def scratch(self) -> Ints:
        """For one round."""
        needed = self.load.scratch_bytes(
            self.course.slices, first=self.first, last=self.last, bucketed=True
        )
        # Tensors of other dtypes may lie beside this one.
        return summed([needed + 2 * ALIGNMENT_SLACK * (needed > 0)], self.course.ranks)

    @cached_property
    def flow(self) -> Ints:
        return summed([self.load.flow], self.course.ranks)

    @cached_property
    def has_small_pieces(self) -> bool:
        pieces = int(self.flow[:, PIECES, SENT].sum()) * self.course.rounds
        return self.load.total_bytes < pieces * LARGE_PIECE_BYTES

    def copied(self, packed: bool) -> Ints:
        load, slices = self.load, self.course.slices
        if packed:
            copied = (load.kept + load.sent + load.received) * load.dtype.size
        else:
            copied = load.copied(slices if self.first else (), slices if self.last else ())
        return summed([copied], self.course.ranks)


class Booking(NamedTuple):
    """So many tensors take a leg together, with their first round in phase `start`."""

    leg: Leg
    start: int
    tensors: int


def price(bookings: Iterable[Booking], topology: Topology, memory_limit: int | None) -> Cost:
    """The scratch covers two phases where the limit allows, so that one can overlap the next."""
    phases: dict[int, Counter[Leg]] = defaultdict(Counter)
    in_all: Counter[Leg] = Counter()
    for leg, start, tensors in bookings:
        in_all[leg] += tensors
        for turn in range(leg.course.rounds):
            phases[start + turn][leg] += tensors
    priced: dict[frozenset[tuple[Leg, int]], tuple[Floats, int]] = {}
    parts, scratch = np.zeros(len(PARTS)), [0]
    for _, legs in sorted(phases.items()):
        alike = frozenset(legs.items())
        if alike not in priced:
            needed = np.sum([leg.scratch * tensors for leg, tensors in legs.items()], axis=0)
            priced[alike] = _phase_parts(legs, topology), int(needed.max())
        parts += priced[alike][0]
        scratch.append(priced[alike][1])
    overlapping = max(map(sum, pairwise(scratch)))
    flow = sum(leg.flow * tensors for leg, tensors in in_all.items())
    assert not isinstance(flow, int)
    return cost_from(parts, flow, min(overlapping, memory_limit or overlapping))


def _phase_parts(legs: Mapping[Leg, int], topology: Topology) -> Floats:
    """Large pieces are messages of their own, and the small ones for a peer make one."""
    ranks, shared = next(iter(legs)).course.ranks, sum(legs.values()) > 1
    flow, peers = np.zeros((2, 2, 2, ranks), np.int64), np.zeros((2, 2, ranks), np.int64)
    copied = np.zeros(ranks)
    for leg, tensors in legs.items():
        packed, rounds = shared and leg.has_small_pieces, leg.course.rounds
        flow[:, ELEMENTS] += -(-leg.flow[:, ELEMENTS] * tensors // rounds)
        if packed:
            peers += leg.flow[:, PIECES]
        else:
            flow[:, PIECES] += leg.flow[:, PIECES] * tensors
        copied += leg.copied(packed) * (tensors / rounds)
    flow[:, PIECES] += np.minimum(peers, ranks - 1)
    return np.append(wire_parts(flow, topology), copied.max() / topology.copy_bandwidth)
