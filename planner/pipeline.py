"""The planner from end to end: search for routes, run the passes, and keep the cheapest result."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import zip_longest

from ..ir.errors import LimitError, about, brief
from ..ir.layout.layout import shard_table
from ..ir.limits import MAX_PHASES, MAX_PIECES, at_most
from ..ir.plan import Plan
from .candidate import Bucket, Candidate, Pace, assemble, candidate_of
from .cost.model import CostModel, amortized
from .cost.plans import check_limit
from .passes import run_passes
from .passes.chunking import OverLimit
from .passes.pacing import even_phase_seconds
from .problem import (
    Problem,
    by_problem,
)
from .routes import RouteSearch, routes_of
from .search.edges import sending_edges

# Up to this many tensors are scheduled individually. More are split into blocks of about _BLOCK.
_MOST_TO_PLACE = 2**13
_BLOCK = 2**10


class Blocks:
    """Splits a very large set of tensors into `count` blocks with the same mix of problems.

    Only the block `first` goes through the passes, and the others repeat its schedule. It has at
    least as many tensors of each problem as any other. A smaller set is a single block.
    """

    def __init__(self, tensors: Mapping[str, Problem]) -> None:
        self._tensors, self.first, self.count = tensors, tensors, 1
        if len(tensors) <= _MOST_TO_PLACE:
            return
        self._groups = by_problem(tensors)
        sizes = list(map(len, self._groups.values()))
        most = min(len(tensors) // _BLOCK, max(sizes))

        def gaps(count: int) -> int:
            return sum(-size % count for size in sizes)

        self.count = min(range(most, most * 3 // 4, -1), key=gaps)
        self.first = {
            name: problem
            for problem, names in self._groups.items()
            for name in names[:: self.count]
        }

    def phases(self, block: Candidate) -> int:
        """Return the number of phases that all blocks take, if each is scheduled like `block`."""
        return self.count * _length(block)

    def repeated(self, block: Candidate) -> Candidate:
        """Return the candidate for all tensors, in which the blocks run one after another."""
        at_most(self.phases(block), MAX_PHASES, "The number of phases", "raise the memory limit")
        length, buckets = _length(block), []
        in_turn = {
            names[first]: names[first : first + self.count]
            for names in self._groups.values()
            for first in range(0, len(names), self.count)
        }
        for problem, names, stages, chunks, start in block.buckets:
            for number, column in enumerate(zip_longest(*map(in_turn.__getitem__, names))):
                present = tuple([name for name in column if name is not None])
                buckets.append(Bucket(problem, present, stages, chunks, start + number * length))
        return replace(block, tensors=self._tensors, buckets=tuple(buckets))


def _length(block: Candidate) -> int:
    """Return the number of phases that a candidate takes."""
    return max((interval.stop for interval in block.estimate.intervals), default=0)


logger = logging.getLogger("shardplan")

# The scratch of one phase. At this size, the latency of most phases is lost in their bytes.
PHASE_BYTES = 2**28
_MOST_HALVINGS = 6
_MOST_TRIALS = 24
_WORTH_MORE_PHASES = 0.99
_CHUNKS_PER_PHASE = 1, 2, 4
# The gain that is worth more chunks, whose host time the model does not see, or more scratch.
_WORTH_A_CHANGE = 0.95
# A pace this much slower pays for its many phases, and finer chunks only add to that.
_TOO_SLOW_A_PACE = 1.25


def solve(tensors: Mapping[str, Problem], named: bool) -> Plan:
    """Search for routes, run the passes, and return the cheapest candidate as a verified plan."""
    started = time.perf_counter()
    try:
        candidate, block = _cheapest(tensors, named)
    except OverLimit as refusal:
        limit = next(iter(tensors.values())).memory_limit
        raise OverLimit.of(limit, _least_that_runs(tensors, named, refusal.least)) from None
    found = assemble(candidate, named, block)
    check_limit(found)
    logger.info(
        "Planned %d tensor(s) in %.3g s: %d step(s) send %d bytes (floor %d), predicted %.3g s",
        *(len(found.tensors), time.perf_counter() - started, len(found.steps)),
        *(found.cost.total_bytes, found.floor.total_bytes, found.cost.seconds),
    )
    return found


def _cheapest(tensors: Mapping[str, Problem], named: bool) -> tuple[Candidate, Candidate | None]:
    """Return the cheapest candidate, and the block that it repeats, if any."""
    blocks = Blocks(tensors)
    found = finished(blocks.first, named)
    if blocks.count == 1:
        return min(found, key=lambda candidate: candidate.weight), None
    block = min(
        found, key=lambda candidate: (blocks.phases(candidate) > MAX_PHASES, candidate.weight)
    )
    return blocks.repeated(block), block


def _least_that_runs(tensors: Mapping[str, Problem], named: bool, limit: int) -> int:
    """Find a memory limit to suggest, from `limit` up, whose plan is not too large to run."""
    distinct = set(tensors.values())
    for _ in range(_MOST_TRIALS):
        limited = {problem: replace(problem, memory_limit=limit) for problem in distinct}
        try:
            found, _ = _cheapest({name: limited[p] for name, p in tensors.items()}, named)
        except OverLimit as refusal:
            limit = max(refusal.least, limit + 1)
            continue
        except LimitError:
            found = None
        if found and (found.most_pieces <= MAX_PIECES or not any(b.chunks for b in found.buckets)):
            break
        limit *= 2
    return limit


def finished(tensors: Mapping[str, Problem], named: bool) -> list[Candidate]:
    """Run the passes on each candidate, and return those that fit the memory limit."""
    found: list[Candidate] = []
    refusals = []
    for candidate in candidates(tensors, named):
        try:
            found += _with_smaller_phases(candidate)
            found[-1] = without_turns(candidate, found[-1])
            found += _with_larger_phases(candidate, found[-1])
        except OverLimit as refusal:
            refusals.append(refusal)
    if not found:
        raise min(refusals, key=lambda refusal: refusal.least)
    return found


def candidates(tensors: Mapping[str, Problem], named: bool) -> list[Candidate]:
    """Search once for each distinct problem, and return the candidates that its routes make."""
    groups = by_problem(tensors)
    topology, limit = next((problem.topology, problem.memory_limit) for problem in groups)
    # Half the limit, so that one phase can be packed while the one before is on the wire.
    phase_bytes = PHASE_BYTES if limit is None else min(limit // 2, PHASE_BYTES)
    if len(tensors) == 1:
        ((problem, (name,)),) = groups.items()
        with about(f"Tensor {brief(name)}") if named else nullcontext():
            search = RouteSearch(problem)
            return [candidate_of(tensors, {problem: search.run()}, search.graph.model)]

    # The search sees one tensor at a time, so the memory limit is left to the passes.
    shared = amortized(topology, _tensors_per_phase(groups, phase_bytes))
    routes = routes_of(groups, {"topology": shared, "memory_limit": None})
    ends = (end for problem in groups for end in (problem.source, problem.target))
    model = CostModel(topology, ends, limit, several_tensors=True)
    # Alone, a tensor may need a detour to use idle links that other tensors keep busy.
    direct = {problem: options.direct for problem, options in routes.items()}
    best = {problem: options.best for problem, options in routes.items()}
    is_new = any(direct[problem].edges != best[problem].edges for problem in groups)
    choices = [direct, best] if is_new else [best]
    found = [
        replace(candidate_of(tensors, choice, model), phase_bytes=phase_bytes) for choice in choices
    ]
    # Tensors that share a collective must be packed, which on NCCL can cost more than it saves.
    plain = {problem: options.plain for problem, options in routes.items() if options.plain}
    longest = max((len(route.edges) for route in plain.values()), default=0)
    if len(plain) == len(groups) and longest * len(tensors) < MAX_PHASES:
        found.append(candidate_of(tensors, plain, model))  # the tensors run one by one
    return found


def _tensors_per_phase(groups: Mapping[Problem, Sequence[str]], phase_bytes: int) -> float:
    """Estimate how many tensors will share each phase, from the bytes that one rank receives."""
    arriving = sum(
        int(shard_table(problem.target).size.max(initial=0)) * problem.dtype.size * len(names)
        for problem, names in groups.items()
    )
    return max(1.0, sum(map(len, groups.values())) / (arriving // max(phase_bytes, 1) + 1))


def _with_smaller_phases(candidate: Candidate) -> Iterator[Candidate]:
    """Yield the result of the passes, then halve the scratch per phase while that gains 1%.

    Only a route of several steps can gain: one tensor's first step then overlaps another's second.
    """
    best = run_passes(candidate)
    yield best
    has_chain = any(sending_edges(bucket.edges) > 1 for bucket in candidate.buckets)
    for _ in range(_MOST_HALVINGS if has_chain and candidate.phase_bytes else 0):
        peak = max(int(by_rank.max()) for by_rank in best.estimate.scratch_without_overlap())
        other = run_passes(replace(candidate, phase_bytes=min(best.phase_bytes, peak) // 2))
        if other.estimate.seconds >= best.estimate.seconds * _WORTH_MORE_PHASES:
            return
        yield (best := other)


def _with_larger_phases(candidate: Candidate, best: Candidate) -> Iterator[Candidate]:
    """Double the scratch per phase while that gains 5%, if the memory limit offers the room.

    A ring over many ranks reaches its bandwidth only with calls of a GiB or more.
    """
    room = (candidate.model.memory_limit or 0) // 2
    while 0 < 2 * candidate.phase_bytes <= room:
        candidate = replace(candidate, phase_bytes=2 * candidate.phase_bytes)
        other = without_turns(candidate, run_passes(candidate))
        if other.estimate.seconds >= best.estimate.seconds * _WORTH_A_CHANGE:
            return
        yield (best := other)


def without_turns(candidate: Candidate, best: Candidate) -> Candidate:
    """Return `best`, the passes' result for a candidate, unless a pace makes it faster.

    A pace is tried, in ever finer chunks, for as long as ranks take turns.
    """

    for chunks in _CHUNKS_PER_PHASE:
        if (seconds := even_phase_seconds(best)) is None:
            break
        with suppress(LimitError, OverLimit):
            other = run_passes(replace(candidate, pace=Pace(seconds, seconds / chunks)))
            is_faster = other.estimate.seconds < best.estimate.seconds * _WORTH_A_CHANGE
            if is_faster and other.estimate.fits and other.most_pieces <= MAX_PIECES:
                best = other
            elif other.estimate.seconds > best.estimate.seconds * _TOO_SLOW_A_PACE:
                break
    return best
