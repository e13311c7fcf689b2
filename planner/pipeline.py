"""The planner from end to end: search for routes, run the passes, and write down the cheapest."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ..ir.dtypes import DType, dtypes_of, needs_scaling
from ..ir.errors import LimitError, about, brief, warn
from ..ir.layout.ends import as_a_pair, pasted_dtypes
from ..ir.layout.layout import Layout, shard_table
from ..ir.limits import MAX_PHASES, MAX_PIECES
from ..ir.plan import Objective, Plan
from ..ir.steps import Order
from ..ir.topology import Topology
from .assembly import assemble
from .blocks import Blocks
from .candidate import Candidate, candidate_of
from .cost.model import CostModel
from .cost.plans import check_limit
from .many_routes import routes_of
from .passes import run_passes
from .passes.chunk import OverLimit
from .problem import (
    UNNAMED,
    Problem,
    by_problem,
    checked_options,
    checked_problem,
    checked_problems,
)
from .routes import RouteSearch
from .search.edges import sending_edges

logger = logging.getLogger("shardplan")

CACHED_PLANS = 1024
# The scratch of one phase. At this size, the latency of a phase is lost in its bytes.
PHASE_BYTES = 2**28
_SHARED_ON_NCCL = (
    "launch",
    "message_launch",
    "post",
    "intra_hop",
    "inter_hop",
    "intra_ramp",
    "inter_ramp",
)
_MOST_HALVINGS = 6
_MOST_TRIALS = 24
_WORTH_MORE_PHASES = 0.99


def plan(
    src: Layout,
    dst: Layout,
    dtype: object = None,
    topology: Topology | None = None,
    objective: Objective = "time",
    memory_limit: int | str | None = None,
    *,
    order: Order = "C",
) -> Plan:
    """Return the cheapest verified plan that takes a tensor from layout `src` to layout `dst`.

    `dtype` may be a pair, the source's and the target's. Without it, it is what the layouts were
    pasted with, or float32. `objective` is "time" or "bytes". `topology=None` is one node.
    `memory_limit`, in bytes or as text such as "512MiB", bounds the scratch of every rank.
    With `order="F"`, pieces travel and new results come in Fortran order.
    """
    src, dst = as_a_pair(src, dst)
    dtype = pasted_dtypes(src, dst) if dtype is None else dtype
    # A limit may be an object that changes, such as a tensor, so its value is the key.
    limit = None if memory_limit is None else checked_options(None, memory_limit)[1]
    try:
        found = _as_asked(src, dst, dtype, topology, objective, limit, order)
    except TypeError:  # from an argument that has no hash, such as a list
        found = None
    found = found or _as_asked.__wrapped__(src, dst, dtype, topology, objective, limit, order)
    if isinstance(dtype, (tuple, list)):
        warn_of_unscaled_cast("The tensor", *dtypes_of(dtype))
    return found


def warn_of_unscaled_cast(subject: str, source: DType, target: DType) -> None:
    if needs_scaling(source, target):
        warn(
            f"{subject} is cast from {source.name} to {target.name} with no scale, which rounds "
            "small values to zero and ruins large ones. For weights, quantise them first, and "
            "move the result and its scales."
        )


@lru_cache(maxsize=CACHED_PLANS, typed=True)
def _as_asked(*arguments: Any) -> Plan:
    """Look a plan up by the caller's own arguments, as checking them is a tenth of a small run."""
    return _solve_one(checked_problem(*arguments))


@lru_cache(maxsize=CACHED_PLANS)
def _solve_one(problem: Problem) -> Plan:
    return solve({UNNAMED: problem}, named=False)


def plan_many(
    tensors: Mapping[str, tuple[Layout, Layout]],
    dtype: object = None,
    topology: Topology | None = None,
    objective: Objective = "time",
    memory_limit: int | str | None = None,
    *,
    order: Order = "C",
) -> Plan:
    """Return one verified plan that moves every tensor in {name: (source layout, target layout)}.

    `dtype` is one dtype, or the source's and the target's, or a mapping from names to either.
    The other options are those of `plan`, and `memory_limit` holds for the whole transfer.
    """
    problems = checked_problems(tensors, dtype, topology, objective, memory_limit, order)
    casts = {(one.dtype, one.target_dtype): name for name, one in reversed(problems.items())}
    for dtypes, name in casts.items():
        warn_of_unscaled_cast(f"Tensor {brief(name)}", *dtypes)
    return solve(problems, named=True)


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
    changes = _sharing_phases(alike, phase_bytes) if len(tensors) > 1 else None
    if changes is None:
        ((problem, (name,)),) = alike.items()
        with about(f"Tensor {brief(name)}") if named else nullcontext():
            search = RouteSearch(problem)
            return [candidate_of(tensors, {problem: search.run()}, search.graph.model)]

    routes = routes_of(alike, changes)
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


def _sharing_phases(alike: Mapping[Problem, Sequence[str]], phase_bytes: int) -> dict[str, Any]:
    """Return the options to search with where several tensors share each phase.

    Each pays only its share of the latency and of the messages. The passes see to the memory limit.
    """
    count = sum(map(len, alike.values()))
    arriving = sum(
        int(shard_table(problem.target).size.max(initial=0)) * problem.dtype.size * len(names)
        for problem, names in alike.items()
    )
    sharing = max(1.0, count / (arriving // max(phase_bytes, 1) + 1))
    topology = next(iter(alike)).topology
    intra, inter = (
        replace(link, latency=link.latency / sharing, overhead=link.overhead / sharing)
        for link in (topology.intra, topology.inter)
    )
    nccl = topology.nccl
    if nccl:
        shares: dict[str, Any] = {name: getattr(nccl, name) / sharing for name in _SHARED_ON_NCCL}
        nccl = replace(nccl, **shares)
    return {
        "topology": replace(topology, intra=intra, inter=inter, nccl=nccl),
        "memory_limit": None,
    }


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
