"""Runs a plan between real ranks."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..ir.errors import PeerError, ShardplanError
from .arguments import is_named, result_of
from .binding import bind
from .groups import Group, Transport, resolve_group, transport_of
from .handles import Handle, Work, complete, make_way, start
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
    memories: list[Any]
    overwritten: list[Any]
    result: Any


def launch(
    lowering: Lowering,
    local: Any,
    out: Any,
    group: Any,
    check: bool | None,
    fault: str | None = None,
) -> Handle | None:
    """Start a run, unless this rank has no part in it. A caller's `fault` is raised as ours are."""
    work = _admit(lowering, local, out, group, check, fault)
    return work and start(work)


def carry_out(lowering: Lowering, local: Any, out: Any, group: Any, check: bool | None) -> Any:
    """The result of a run, for a caller that would only wait for its handle."""
    work = _admit(lowering, local, out, group, check, None)
    return work and complete(work)


def _admit(
    lowering: Lowering, local: Any, out: Any, group: Any, check: bool | None, fault: str | None
) -> Work | None:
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
    transport, library, program, memories, overwritten, result = ready
    if overwritten:
        library.mark_written(overwritten)
    try:
        if lowering.communicates:
            transport.connect(lowering.participants)
    except transport.failures as error:
        raise PeerError.during(rank, "the set-up before step 1", error) from error
    logger.debug("Rank %d starts a run over %s", rank, transport.name)
    return Work(run(program, transport, memories), transport.lane(memories), result)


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
    if out is None:
        outputs = [library.empty(shape, dtype, transport.device) for shape, dtype in binding.fresh]
        result = result_of(outputs, lowering, rank, is_named(lowering, local))
        shards, overwritten = shards + outputs, []
    else:
        binding.check_apart(shards)
        overwritten = shards[binding.inputs :]
        result = out if overwritten else None
    memories = transport.adopt(shards, library)
    return Ready(transport, library, program, memories, overwritten, result)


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
