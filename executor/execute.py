"""Runs a plan between real ranks."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from ..ir.errors import PeerError, ShardplanError
from .arguments import INPUTS, OUTPUTS, describe, is_named, listed, new_outputs, read_side
from .footprints import check_apart
from .groups import Group, Transport, notes_of, resolve_group, transport_of
from .handles import Handle, make_way, start
from .libraries import library_of
from .lowering import Lowering
from .program import Program
from .run import run
from .sharing import Report, compare_notes

logger = logging.getLogger("shardplan")


class Ready(NamedTuple):
    """A run whose arguments have passed, with nothing sent or written yet."""

    transport: Transport
    program: Program
    memories: list[Any]
    result: Any
    mark_written: Callable[[], None]


def launch(
    lowering: Lowering,
    local: Any,
    out: Any,
    group: Any,
    check: bool | None,
    fault: str | None = None,
) -> Handle | None:
    """Start a run, unless this rank has no part in it. A caller's `fault` is raised as ours are."""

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
    if not any(lowering.shards(group.rank())):
        if out is not None:
            read_side(out, lowering, group.rank(), OUTPUTS, _accept_any)
        return None
    if check is None:
        check = lowering.digest not in notes_of(group).confirmed
    if check:
        ready = confirm(lowering, arguments, group, lowering.participants)
    else:
        ready = prepare(lowering, *arguments(), group)
    transport, program, memories, result, mark_written = ready
    mark_written()
    try:
        if lowering.communicates:
            transport.connect(lowering.participants)
    except transport.failures as error:
        raise PeerError.during(program.rank, "the set-up before step 1", error) from error
    logger.debug("Rank %d starts a run over %s", program.rank, transport.name)
    return start(run(program, transport, memories), transport.lane(memories), result)


def _check_size(lowering: Lowering, group: Group) -> None:
    if lowering.participants[-1] >= group.size():
        raise ShardplanError(
            f"The plan uses rank {lowering.participants[-1]}, but the process group has only "
            f"{group.size()}; number mesh ranks within the group, or start more processes."
        )


def _accept_any(value: Any, what: str) -> Any:
    return library_of(value, what).accept_output(value, what)


def prepare(lowering: Lowering, local: Any, out: Any, group: Group) -> Ready:
    rank, given = group.rank(), listed(local) + listed(out)
    library = library_of(given[0], f"What rank {rank} passes") if given else None
    transport = transport_of(group, library and library.device_of(given, rank), library)
    library = library or transport.library
    inputs = read_side(local, lowering, rank, INPUTS, library.accept_input)
    if out is None:
        empty = partial(library.empty, device=transport.device)
        outputs, result = new_outputs(lowering, rank, is_named(lowering, local), empty)
    else:
        outputs = read_side(out, lowering, rank, OUTPUTS, library.accept_output)
        result = out if outputs else None
    arrays = inputs + outputs
    footprints = list(map(library.footprint, arrays))
    if out is not None:
        check_apart(footprints, len(inputs), partial(_name_of_shard, lowering, rank))
    program = lowering.program(rank, tuple([one.strides for one in footprints]), transport.natives)
    memories = list(map(transport.adopt, arrays, footprints))
    return Ready(transport, program, memories, result, partial(library.mark_written, outputs))


def _name_of_shard(lowering: Lowering, rank: int, number: int) -> str:
    owners = [
        (side, tensor)
        for side in (INPUTS, OUTPUTS)
        for tensor, shards in enumerate(lowering.by_tensor(rank))
        for _ in shards[side]
    ]
    return describe(lowering, rank, *owners[number])


def confirm(
    lowering: Lowering, arguments: Callable[[], tuple[Any, Any]], group: Group, ranks: Sequence[int]
) -> Ready:
    """Prepare, but raise the same error on all of `ranks` if one has a fault or another plan."""
    ready = []

    def report() -> Report:
        _check_size(lowering, group)
        ready.append(prepare(lowering, *arguments(), group))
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
    notes_of(group).confirmed.add(lowering.digest)
    return ready[0]
