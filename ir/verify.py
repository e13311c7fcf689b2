"""Proves that a plan gives the right values. It reads a plan as the executor will."""

import weakref
from collections import Counter
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from functools import partial
from itertools import chain, pairwise

import numpy as np

from .caches import on_clear
from .calls import MoveShards
from .chunks import count_chunks
from .dtypes import DTYPES, check_cast, widens
from .errors import LimitError, ShardplanError, brief
from .geometry.columns import equal, total
from .geometry.overlap import overlap_totals
from .kinds import ADJOINT_KINDS, MEANING, fitting_kinds
from .layout.layout import Layout, check_dtype_fits, shard_table, tiles
from .plan import Plan, check_is_plan
from .routing import Routing
from .schedule import Schedule
from .steps import Buffer, Move, Step, Tensor, buffers_of, routing_between


def verify_values(plan: Plan) -> Schedule:
    """Prove that every target element gets each summand exactly once, or raise ShardplanError.

    An adjoint is checked through the forward plan that it reverses. Returns the plan's schedule.
    """
    check_is_plan(plan)
    where = "its tensors"
    try:
        written = _sources(plan)
        participants, tensors = set(plan.participants), {t.name: t for t in plan.tensors}
        inside: set[Layout] = set()
        proofs: dict[Hashable, set[Hashable]] = {}
        for number, step in enumerate(plan.steps, 1):
            where = f"step {number} ({step.kind})"
            shared = step.kind, step.groups, step.rounds, step.replicas, step.staging
            if shared not in proofs:
                _check_groups(step, participants)
            _check_buffers(step, written, participants, inside)
            proven = proofs.setdefault(shared, set())
            for move in step.moves:
                _check_cast(move, tensors[move.tensor], plan.is_adjoint)
                if (signature := _without_names(move)) not in proven:
                    _check_move(step, move, plan.is_adjoint)
                    proven.add(signature)
        where = "its end"
        for tensor in plan.tensors:
            if written.get(tensor.target.name) != (tensor.name, tensor.target):
                _check_needs_no_step(tensor, written, plan.is_adjoint)
        schedule = Schedule(plan)
        for reshard in schedule.reshards:
            if reshard.start < (ready := schedule.ready(reshard.move)):
                where = f"step {reshard.number}"
                raise ShardplanError(
                    f"it starts in phase {reshard.start}, but {brief(reshard.input.name)} is "
                    f"ready only in phase {ready}"
                )
        return schedule
    except LimitError:
        raise
    except ShardplanError as fault:
        raise verification_error(where, str(fault).partition(";")[0]) from None


_last_proof: dict[int, tuple[Schedule, weakref.ref[Plan]]] = {}
on_clear(_last_proof.clear)


def proven(plan: Plan) -> Schedule:
    """Do as `verify_values` does, unless this very plan was the last one proven here.

    A new plan is often run at once, and would be proven by both the planner and the executor.
    """
    if (known := _last_proof.get(key := id(plan))) is None:
        known = verify_values(plan), weakref.ref(plan, partial(_last_proof.pop, key))
        _last_proof.clear()
        _last_proof[key] = known
    return known[0]


def verification_error(where: str, cause: str) -> ShardplanError:
    return ShardplanError(f"The plan fails verification at {where}: {cause}; plan the move again.")


def _require(condition: object, cause: str | Callable[[], str]) -> None:
    """Raise unless the condition holds. Pass a function as `cause` if formatting it is slow."""
    if not condition:
        raise ShardplanError(cause() if callable(cause) else cause)


def _describe(buffer: Buffer) -> str:
    return f"{brief(buffer.name)} ({buffer.dtype}, {buffer.layout!r})"


def _sources(plan: Plan) -> dict[str, tuple[str, Buffer]]:
    """Check the tensors, and return {buffer name: (tensor name, buffer)} for their sources."""
    names = [end.name for tensor in plan.tensors for end in (tensor.source, tensor.target)]
    _require(len(set(names)) == len(names), "two of their buffers have the same name")
    _require(len({t.name for t in plan.tensors}) == len(plan.tensors), "two have the same name")
    sources = {_forwards(t.source, t.target, plan.is_adjoint)[0].layout for t in plan.tensors}
    _require(all(map(tiles, sources)), "a source's boxes overlap or leave a gap")
    _require(plan.named or len(plan.tensors) == 1, "there are several, but the plan is not named")
    return {tensor.source.name: (tensor.name, tensor.source) for tensor in plan.tensors}


def _check_groups(step: Step, participants: set[int]) -> None:
    listed, sizes = set(chain.from_iterable(step.groups)), list(map(len, step.groups))
    if len(listed) < sum(sizes):
        ((rank, times),) = Counter(chain.from_iterable(step.groups)).most_common(1)
        raise ShardplanError(f"rank {rank} is listed {times} times, so its data would count twice")
    for rank in sorted(listed - participants):
        raise ShardplanError(f"rank {rank} is in neither the source nor the target")
    _require(min(sizes, default=2) > 1, "a group has fewer than two ranks")


def _check_buffers(
    step: Step, written: dict[str, tuple[str, Buffer]], participants: set[int], inside: set[Layout]
) -> None:
    """Check that a step reads only written buffers and writes new ones. Add those to `written`.

    `inside` collects the layouts that are known to use only the participants.
    """
    _require(len({move.via is None for move in step.moves}) == 1, "only some moves have a via")
    for move in step.moves:
        if written.get(move.input.name) != (move.tensor, move.input):
            raise ShardplanError(
                f"it reads {_describe(move.input)}, which nothing before it has written"
            )
    for move in step.moves:
        for buffer in buffers_of(move)[1:]:
            if buffer.name in written:
                raise ShardplanError(f"it writes {brief(buffer.name)} a second time")
            if buffer.layout not in inside and not participants.issuperset(buffer.layout.ranks):
                raise ShardplanError(
                    f"{_describe(buffer)} uses ranks in neither the source nor the target"
                )
            written[buffer.name] = (move.tensor, buffer)
            inside.add(buffer.layout)


def _check_cast(move: Move, tensor: Tensor, adjoint: bool) -> None:
    """Allow one cast, to the target's dtype. It may narrow summands only in the last step."""
    if move.input.dtype == move.output.dtype:
        return
    before, after = _forwards(move.input, move.output, adjoint)
    source, target = _forwards(tensor.source, tensor.target, adjoint)
    _require(
        (before.dtype, after.dtype) == (source.dtype, target.dtype),
        f"it casts {before.dtype} to {after.dtype}, but the tensor's dtypes are other ones",
    )
    dtypes, partial = (DTYPES[before.dtype], DTYPES[after.dtype]), shard_table(after.layout).op
    _require(
        not partial or after == target or widens(*dtypes),
        "it casts summands before they are reduced",
    )
    check_cast(*dtypes, bool(partial) and after == target)


def _forwards(held: Buffer, wanted: Buffer, adjoint: bool) -> tuple[Buffer, Buffer]:
    """Return a pair of buffers in the order of the forward pass."""
    return (wanted, held) if adjoint else (held, wanted)


def _without_names(move: Move) -> Hashable:
    """Return a key that moves share if one proof covers them all."""
    ends = ((end.layout, end.dtype) for end in (move.input, move.output))
    return *ends, move.reduce, move.via, move.slices


def _check_move(step: Step, move: Move, adjoint: bool) -> None:
    """Check a move's chunks, its delivery of every element, its reduction and its kind."""
    _require(move.via is None or step.kind == "all_reduce", "only an all_reduce takes a via")
    dims = [cut.dim for cut in move.slices]
    _require(
        len(set(dims)) == len(dims) and all(dim < len(move.input.layout.shape) for dim in dims),
        f"it slices dims {dims} of shape {move.input.layout.shape}",
    )
    parts = count_chunks(move.slices)
    _require(parts == step.rounds, f"its {step.rounds} rounds cannot carry {parts} slices")
    _require(
        move.via is None or not shard_table(move.via).op or move.input.dtype == move.output.dtype,
        "it casts summands before they are reduced",
    )
    for ends in pairwise(buffers_of(move)) if move.via else ():
        _checked_routing(step, *ends, adjoint)
    whole = _checked_routing(step, move.input, move.output, adjoint)
    needed = whole.reduction(adjoint)
    _require(
        move.reduce == needed,
        lambda: (
            f"it reduces with {move.reduce or 'nothing'}, but going from {move.input.layout} to "
            f"{move.output.layout} takes {needed or 'no reduction'}"
        ),
    )
    _require(
        (ADJOINT_KINDS.get(step.kind, step.kind) if adjoint else step.kind) in fitting_kinds(whole),
        lambda: (
            f"that kind needs that {MEANING[step.kind]}, which is not so for "
            f"{move.input.layout} to {move.output.layout} in groups {brief(step.groups)}"
        ),
    )
    if step.staging == "even":
        shards = MoveShards(whole, DTYPES[move.input.dtype], DTYPES[move.output.dtype])
        _require(
            step.kind == "all_to_all" and not move.slices and shards.has_equal_pieces,
            "its staging is even, which needs an all_to_all of equal pieces in one round",
        )


def _checked_routing(step: Step | None, held: Buffer, wanted: Buffer, adjoint: bool) -> Routing:
    """Return the routing between two buffers, after proving that it delivers the right values."""
    source, target = _forwards(held, wanted, adjoint)
    _require(
        source.layout.shape == target.layout.shape,
        f"shape {source.layout.shape} cannot become {target.layout.shape}",
    )
    for buffer in (source, target):
        check_dtype_fits(buffer.layout, DTYPES[buffer.dtype])
    ops = {shard_table(buffer.layout).op for buffer in (source, target)} - {None}
    _require(
        len(ops) < 2, lambda: f"{source.layout} must be reduced before it becomes {target.layout}"
    )
    routing = routing_between(step, held, wanted, adjoint)
    _require(not adjoint or routing.reduction() in (None, "sum"), "only a sum has an adjoint")
    _check_shares(routing)
    _check_delivery(routing)
    return routing


def _check_shares(routing: Routing) -> None:
    """Check that each source summand, added over the target's summands, keeps its weight."""
    source, target = routing.source, routing.target
    value = source.value_id
    once = source.first_of_each_value(routing.src_row, routing.src_summand)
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
    """Check that each rank's group holds all the data that its target shards need."""
    source, target = routing.source, routing.target
    rows = routing.src_row
    once = source.first_of_each_value(rows, routing.src_summand)
    due, _ = overlap_totals(
        *(target, routing.dst_row, routing.dst_summand),
        *(source, rows[once], routing.src_summand[once]),
    )
    if target.op is None:
        _require(
            equal(due, target.size[routing.dst_row] * source.summands),
            "its input does not hold each summand of each element once",
        )
    srcs, dsts, elements = routing.local_overlaps
    private = routing.sender_counts[routing.src_replica_set[srcs]] == 0
    reached = routing.available[0] + total(dsts[private], elements[private], len(due))
    for dst in (reached != due).nonzero()[0][:1]:
        raise ShardplanError(
            f"rank {routing.dst_rank[dst]} needs {due[dst]} "
            f"{'summands' if source.op else 'elements'} but can get {reached[dst]} in its group"
        )


def _check_needs_no_step(tensor: Tensor, written: Container[str], adjoint: bool) -> None:
    """Check that a tensor whose target no step writes is already placed as it should be."""
    if tensor.target.name not in written and tensor.source.dtype == tensor.target.dtype:
        with suppress(ShardplanError):
            if _checked_routing(None, tensor.source, tensor.target, adjoint).is_identity:
                return
    raise ShardplanError(f"no step writes the target {_describe(tensor.target)}")
