"""The planner from end to end: search for routes, run the passes, and write down the cheapest."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

from ..ir.errors import LimitError, about, brief
from ..ir.layout.layout import shard_table
from ..ir.limits import MAX_PHASES, MAX_PIECES
from ..ir.plan import Plan
from .assembly import assemble
from .blocks import Blocks
from .candidate import Candidate, candidate_of
from .cost.model import CostModel, amortized
from .cost.plans import check_limit
from .many_routes import routes_of
from .passes import run_passes
from .passes.chunk import OverLimit
from .problem import (
    Problem,
    by_problem,
)
from .routes import RouteSearch
from .search.edges import sending_edges

logger = logging.getLogger("shardplan")

CACHED_PLANS = 1024
# The scratch of one phase. At this size, the latency of a phase is lost in its bytes.
PHASE_BYTES = 2**28
_MOST_HALVINGS = 6
_MOST_TRIALS = 24
_WORTH_MORE_PHASES = 0.99


def solve(tensors: Mapping[str, Problem], named: bool) -> Plan:
    """Search, run the passes, and write the cheapest candidate down as a verified plan."""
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
        return min(found, key=lambda one: one.weight), None
    block = min(found, key=lambda one: (blocks.phases(one) > MAX_PHASES, one.weight))
    return blocks.repeated(block), block


def _least_that_runs(tensors: Mapping[str, Problem], named: bool, limit: int) -> int:
    """Raise a memory limit until its plan is also within the limits on phases and pieces."""
    distinct = set(tensors.values())
    for _ in range(_MOST_TRIALS):
        limited = {problem: replace(problem, memory_limit=limit) for problem in distinct}
        try:
            found, _ = _cheapest({name: limited[one] for name, one in tensors.items()}, named)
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
    """Run the passes on each candidate. Those that cannot keep to the memory limit drop out."""
    found: list[Candidate] = []
    refusals = []
    for candidate in candidates(tensors, named):
        try:
            found += _with_smaller_phases(candidate)
        except OverLimit as refusal:
            refusals.append(refusal)
    if not found:
        raise min(refusals, key=lambda refusal: refusal.least)
    return found


def candidates(tensors: Mapping[str, Problem], named: bool) -> list[Candidate]:
    """Search once for each distinct problem, and return the candidates that its routes make."""
    alike = by_problem(tensors)
    topology, limit = next((problem.topology, problem.memory_limit) for problem in alike)
    # Half the limit, so that one phase can be packed while the one before is on the wire.
    phase_bytes = PHASE_BYTES if limit is None else min(limit // 2, PHASE_BYTES)
    if len(tensors) == 1:
        ((problem, (name,)),) = alike.items()
        with about(f"Tensor {brief(name)}") if named else nullcontext():
            search = RouteSearch(problem)
            return [candidate_of(tensors, {problem: search.run()}, search.graph.model)]

    # The search sees one tensor at a time, so the memory limit is left to the passes.
    shared = amortized(topology, _tensors_per_phase(alike, phase_bytes))
    routes = routes_of(alike, {"topology": shared, "memory_limit": None})
    ends = (end for problem in alike for end in (problem.source, problem.target))
    model = CostModel(topology, ends, limit, several_tensors=True)
    # Alone, a tensor may need a detour to use idle links that other tensors keep busy.
    direct = {problem: own.direct for problem, own in routes.items()}
    best = {problem: own.best for problem, own in routes.items()}
    is_new = any(direct[problem].edges != best[problem].edges for problem in alike)
    choices = [direct, best] if is_new else [best]
    found = [replace(candidate_of(tensors, one, model), phase_bytes=phase_bytes) for one in choices]
    # Tensors that share a collective must be packed, which on NCCL can cost more than it saves.
    plain = {problem: own.plain for problem, own in routes.items() if own.plain}
    longest = max((len(route.edges) for route in plain.values()), default=0)
    if len(plain) == len(alike) and longest * len(tensors) < MAX_PHASES:
        found.append(candidate_of(tensors, plain, model))  # each in phases of its own
    return found


def _tensors_per_phase(groups: Mapping[Problem, Sequence[str]], phase_bytes: int) -> float:
    """Estimate how many tensors will share each phase, from the bytes that one rank receives."""
    arriving = sum(
        int(shard_table(problem.target).size.max(initial=0)) * problem.dtype.size * len(names)
        for problem, names in groups.items()
    )
    return max(1.0, sum(map(len, groups.values())) / (arriving // max(phase_bytes, 1) + 1))


def _with_smaller_phases(candidate: Candidate) -> Iterator[Candidate]:
    """Run the passes, and again with half the scratch in each phase while that gains 1% in time.

    Only a route of several steps can gain: one tensor's first step then overlaps another's second.
    """
    best = run_passes(candidate)
    yield best
    has_chain = any(sending_edges(bucket.edges) > 1 for bucket in candidate.buckets)
    for _ in range(_MOST_HALVINGS if has_chain and candidate.phase_bytes else 0):
        peak = max(int(by_rank.max()) for by_rank in best.estimate.own_scratch())
        other = run_passes(replace(candidate, phase_bytes=min(best.phase_bytes, peak) // 2))
        if other.estimate.seconds >= best.estimate.seconds * _WORTH_MORE_PHASES:
            return
        yield (best := other)
