"""Runs a plan between real ranks."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..ir.errors import PeerError, ShardplanError
from .arguments import as_named_result, as_result, is_named
from .binding import bind
from .groups import Group, Transport, resolve_group, transport_of
from .handles import complete, make_way, start
from .libraries import Library
from .lowering import Lowering
from .program import Program
from .run import run
from .sharing import Report, compare_notes

logger = logging.getLogger("shardplan")
# The digests of the plans that each group has checked. None is ever dropped.
_confirmed: WeakKeyDictionary[Group, set[str]] = WeakKeyDictionary()


class Ready(NamedTuple):
    """A run whose arguments have passed, with nothing sent or written yet."""

    transport: Transport
    library: Library
    program: Program
    shards: list[Any]
    overwritten: list[Any]
    result: Any


def launch(
    lowering: Lowering,
    local: Any,
    out: Any,
    group: Any,
    check: bool | None,
    fault: str | None = None,
    *,
    blocking: bool = False,
) -> Any:
    """A run's handle, or if `blocking` its result, or None if this rank has no part in it.

    A caller's `fault` is raised as ours are.
    """

    def arguments() -> tuple[Any, Any]:
        if fault:
            raise ShardplanError(fault)
        return local, out

    # Also on a rank with no part in this run, as its peers may have one.
    make_way()
    group = resolve_group(group)
    if group is None:
        return None
    _check_size(lowering, group)
    rank = group.rank()
    if not any(lowering.shards(rank)):
        bind(lowering, rank, None, out)
        return None
    if check or (check is None and lowering.digest not in _confirmed.get(group, ())):
        ready = confirm(lowering, arguments, group, lowering.participants)
    else:
        ready = prepare(lowering, *arguments(), group, rank)
    transport, library, program, shards, overwritten, result = ready
    if overwritten:
        library.mark_written(overwritten)
    try:
        if lowering.communicates:
            transport.connect(lowering.participants)
    except transport.failures as error:
        raise PeerError.during(rank, "the set-up before step 1", error) from error
    logger.debug("Rank %d starts a run over %s", rank, transport.name)
    memories = transport.adopt(shards, library)
    phases, lane = run(program, transport, memories), transport.lane(memories)
    return (complete if blocking else start)(phases, lane, result)


def _check_size(lowering: Lowering, group: Group) -> None:
    if lowering.participants[-1] >= group.size():
        raise ShardplanError(
            f"The plan uses rank {lowering.participants[-1]}, but the process group has only "
            f"{group.size()}; number mesh ranks within the group, or start more processes."
        )


def prepare(lowering: Lowering, local: Any, out: Any, group: Group, rank: int) -> Ready:
    binding, shards = bind(lowering, rank, local, out)
    transport = transport_of(group, binding.device, binding.library)
    library = binding.library or transport.library
    program = lowering.program(rank, binding.strides, transport.natives)
    if out is not None:
        outputs = binding.outputs_among(shards)
        return Ready(transport, library, program, shards, outputs, out if outputs else None)
    outputs = [library.empty(shape, dtype, transport.device) for shape, dtype in binding.fresh]
    named = is_named(lowering, local)
    result = as_named_result(outputs, lowering, rank) if named else as_result(outputs)
    return Ready(transport, library, program, shards + outputs, [], result)


def confirm(
    lowering: Lowering, arguments: Callable[[], tuple[Any, Any]], group: Group, ranks: Sequence[int]
) -> Ready:
    """Prepare, but raise the same error on all of `ranks` if one has a fault or another plan."""
    ready = []

    def report() -> Report:
        _check_size(lowering, group)
        ready.append(prepare(lowering, *arguments(), group, group.rank()))
        return {"plan": lowering.digest, "over": ready[0].transport.name}

    first, reports = ranks[0], compare_notes(report, ranks, group)
    for rank, told in reports.items():
        if told.get("plan") != reports[first].get("plan"):
            raise ShardplanError(
                f"Rank {rank} runs a different plan from rank {first}; "
                "give every rank the same layouts, dtype and options."
            )
        if told["over"] != reports[first]["over"]:
            raise ShardplanError(
                f"Rank {rank}'s tensors would travel over {told['over']} and rank {first}'s over "
                f"{reports[first]['over']}; put them on the same kind of device."
            )
    _confirmed.setdefault(group, set()).add(lowering.digest)
    return ready[0]
