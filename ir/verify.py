"""The verifier. It trusts nothing from the planner, and reads a plan as the executor will."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import chain

import numpy as np

from .dtypes import DTYPES, check_cast, check_partial
from .errors import LimitError, ShardplanError, brief
from .geometry.columns import firsts, key, label, total
from .geometry.overlap import overlap_totals
from .kinds import MEANING, fitting_kinds
from .layout.layout import pending_ops, shard_table
from .plan import Plan, Tensor
from .routing import Routing
from .steps import Buffer, Move, Step, hops, route
from .timeline import Leg, legs_of


def verify(plan: Plan) -> None:
    """Prove that every target element gets each summand exactly once, or raise ShardplanError."""
    if not isinstance(plan, Plan):
        raise ShardplanError(
            f"{brief(plan)} is no Plan; make one with shardplan.plan() or Plan.from_json()."
        )
    where = "its tensors"
    try:
        written = _sources(plan)
        participants, tensors = set(plan.participants), {t.name: t for t in plan.tensors}
        proven: set[Hashable] = set()
        for number, step in enumerate(plan.steps, 1):
            where = f"step {number} ({step.kind})"
            _check_groups(step, participants)
            _check_buffers(step, written, participants)
            for move in step.moves:
                _check_cast(move, tensors[move.tensor])
                claim = (step.kind, step.groups, step.rounds, step.replicas, _without_names(move))
                if claim not in proven:
                    _check_move(step, move)
                    proven.add(claim)
        writers: dict[str, Leg] = {}
        for leg in legs_of(plan):
            where = f"step {leg.number}"
            _check_turn(leg, writers)
        where = "its end"
        for tensor in plan.tensors:
            _check_arrival(tensor, written)
        _check_totals(plan)
    except LimitError:
        raise
    except ShardplanError as fault:
        cause = str(fault).partition(";")[0]
        raise ShardplanError(
            f"The plan fails verification at {where}: {cause}; plan the move again."
        ) from None


def _require(condition: object, cause: str | Callable[[], str]) -> None:
    """A cause that is slow to put into words comes as a function."""
    if not condition:
        raise ShardplanError(cause() if callable(cause) else cause)


def _describe(buffer: Buffer) -> str:
    return f"{brief(buffer.name)} ({buffer.dtype}, {buffer.layout!r})"


def _sources(plan: Plan) -> dict[str, tuple[str, Buffer]]:
    """The buffers that exist before any step, with their tensors' names."""
    names = [end.name for tensor in plan.tensors for end in (tensor.source, tensor.target)]
    _require(len(set(names)) == len(names), "two of their buffers have one name")
    _require(len({t.name for t in plan.tensors}) == len(plan.tensors), "two have one name")
    return {tensor.source.name: (tensor.name, tensor.source) for tensor in plan.tensors}


def _check_groups(step: Step, participants: set[int]) -> None:
    listed = Counter(chain.from_iterable(step.groups))
    for rank, times in listed.most_common(1):
        _require(times == 1, f"rank {rank} is listed {times} times, so its data would count twice")
    for rank in sorted(listed.keys() - participants):
        raise ShardplanError(f"rank {rank} is in neither the source nor the target")
    _require(all(len(group) > 1 for group in step.groups), "a group has fewer than two ranks")
    _require(len({move.via is None for move in step.moves}) == 1, "only some moves have a via")


def _check_buffers(
    step: Step, written: dict[str, tuple[str, Buffer]], participants: set[int]
) -> None:
    for move in step.moves:
        if written.get(move.input.name) != (move.tensor, move.input):
            raise ShardplanError(
                f"it reads {_describe(move.input)}, which nothing before it has written"
            )
    for move in step.moves:
        for _, buffer in hops(move):
            if buffer.name in written:
                raise ShardplanError(f"it writes {brief(buffer.name)} a second time")
            if not participants.issuperset(buffer.layout.ranks):
                raise ShardplanError(
                    f"{_describe(buffer)} uses ranks in neither the source nor the target"
                )
            written[buffer.name] = (move.tensor, buffer)


def _check_cast(move: Move, tensor: Tensor) -> None:
    """The only cast that loses nothing more than it must is one of final values, done once."""
    before, after = move.input.dtype, move.output.dtype
    if before != after:
        intended = (before, after) == (tensor.source.dtype, tensor.target.dtype)
        _require(intended, f"it casts {before} to {after}, which the tensor's ends do not ask for")
        pending = bool(shard_table(move.output.layout).op)
        _require(
            not pending or move.output == tensor.target, "it casts summands before they are reduced"
        )
        check_cast(DTYPES[before], DTYPES[after], pending)


def _without_names(move: Move) -> Hashable:
    ends = ((end.layout, end.dtype) for end in (move.input, move.output))
    return *ends, move.reduce, move.via, move.slices


def _check_turn(leg: Leg, writers: dict[str, Leg]) -> None:
    """A round reads only what earlier phases have finished."""
    if writer := writers.get(leg.source.name):
        ready = writer.start + (1 if writer.slices == leg.slices else writer.rounds)
        _require(
            leg.start >= ready,
            lambda: (
                f"it starts in phase {leg.start}, but {brief(leg.source.name)} is ready only "
                f"in phase {ready}"
            ),
        )
    writers[leg.target.name] = leg


def _check_move(step: Step, move: Move) -> None:
    _require(move.via is None or step.kind == "all_reduce", "only an all_reduce takes a via")
    dims = [cut.dim for cut in move.slices]
    _require(
        len(set(dims)) == len(dims) and all(dim < len(move.input.layout.shape) for dim in dims),
        f"it slices dims {dims} of shape {move.input.layout.shape}",
    )
    parts = math.prod(cut.parts for cut in move.slices)
    _require(parts == step.rounds, f"its {step.rounds} rounds cannot carry {parts} slices")
    _require(
        move.via is None or not shard_table(move.via).op or move.input.dtype == move.output.dtype,
        "it casts summands before they are reduced",
    )
    routings = [_checked_routing(step, *hop) for hop in hops(move)]
    whole = routings[0] if move.via is None else _checked_routing(step, move.input, move.output)
    needed = whole.source.op if whole.reduces else None
    _require(
        move.reduce == needed,
        lambda: (
            f"it reduces with {move.reduce or 'nothing'}, but going from {move.input.layout} to "
            f"{move.output.layout} takes {needed or 'no reduction'}"
        ),
    )
    _require(
        step.kind in fitting_kinds(whole),
        lambda: (
            f"that kind needs that {MEANING[step.kind]}, which is not so for "
            f"{move.input.layout} to {move.output.layout} in groups {brief(step.groups)}"
        ),
    )


def _checked_routing(step: Step | None, source: Buffer, target: Buffer) -> Routing:
    _require(
        source.layout.shape == target.layout.shape,
        f"shape {source.layout.shape} cannot become {target.layout.shape}",
    )
    for buffer in (source, target):
        for op in pending_ops(buffer.layout):
            check_partial(DTYPES[buffer.dtype], op)
    ops = {shard_table(buffer.layout).op for buffer in (source, target)} - {None}
    _require(
        len(ops) < 2, lambda: f"{source.layout} must be reduced before it becomes {target.layout}"
    )
    routing = route(step, source, target)
    _check_shares(routing)
    _check_delivery(routing)
    return routing


def _check_shares(routing: Routing) -> None:
    """Over the target's summands, each source summand counts with exactly its own weight."""
    source, target = routing.source, routing.target
    value = label(key(source.region_id, source.summand + 1))
    once = firsts(key(value[routing.src_row], routing.src_summand))
    share = routing.src_factor * target.weights[routing.src_summand] / target.denominator
    counted = np.bincount(value[routing.src_row[once]], share[once], len(value))[value]
    if target.op in ("max", "min"):  # these may see a value any number of times
        counted = np.minimum(counted, 1)
    due = source.weights[source.summand] / source.denominator
    _require(
        (np.abs(counted - due) <= 1e-9 * due)[source.live].all(),
        "a summand would not count exactly once",
    )


def _check_delivery(routing: Routing) -> None:
    """Each rank reaches, in its group, all that goes into the shards it must end up with."""
    source, target = routing.source, routing.target
    rows = routing.src_row
    once = firsts(key(routing.src_summand, source.region_id[rows], source.summand[rows]))
    due, _ = overlap_totals(
        *(target, routing.dst_row, routing.dst_summand),
        *(source, rows[once], routing.src_summand[once]),
    )
    if target.op is None:
        _require(
            (due == target.size[routing.dst_row] * source.summands).all(),
            "its input does not hold each summand of each element once",
        )
    offers, needs, elements = routing.local_overlaps
    private = routing.sender_counts[routing.src_replica_set[offers]] == 0
    reached = routing.available[0] + total(needs[private], elements[private], len(due))
    for need in np.flatnonzero(reached != due)[:1]:
        raise ShardplanError(
            f"rank {routing.dst_rank[need]} needs {due[need]} "
            f"{'summands' if source.op else 'elements'} but can get {reached[need]} in its group"
        )


def _check_arrival(tensor: Tensor, written: dict[str, tuple[str, Buffer]]) -> None:
    def missing() -> str:
        return f"no step writes the target {_describe(tensor.target)}"

    if tensor.target.name in written:
        _require(written[tensor.target.name] == (tensor.name, tensor.target), missing)
        return
    try:
        routing = _checked_routing(None, tensor.source, tensor.target)
    except ShardplanError:
        raise ShardplanError(missing()) from None
    held, wanted = (
        total(side.rank[side.live], side.size[side.live], routing.ranks)
        for side in (routing.source, routing.target)
    )
    offers, _, elements = routing.local_overlaps
    kept = total(routing.src_rank[offers], elements, routing.ranks)
    unchanged = (held == kept).all() and (wanted == kept).all() and (routing.src_factor == 1).all()
    _require(unchanged and tensor.source.dtype == tensor.target.dtype, missing)


def _check_totals(plan: Plan) -> None:
    stated, summed = plan.cost.total_bytes, sum(step.cost.total_bytes for step in plan.steps)
    _require(stated == summed, f"it claims to move {stated} bytes, but its steps move {summed}")
    scratch, limit = plan.cost.scratch_bytes, plan.memory_limit
    _require(limit is None or scratch <= limit, f"its scratch of {scratch} is above its limit")
    floor = plan.floor.total_bytes
    _require(stated >= floor, f"it claims to move {stated} bytes, below its floor of {floor}")
