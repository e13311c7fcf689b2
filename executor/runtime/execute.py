"""Takes a caller's arguments in, has ranks check each other, and prepares the run."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...ir.errors import PeerError, ShardplanError
from ...ir.plan import Plan
from ...ir.protocol import PROTOCOL
from ..arrays.library import Library
from ..lowering.program import Program
from ..transports.transport import Transport
from .arguments import is_named, result_of
from .binding import bind
from .communicator import Communicator
from .executable import Executable
from .handles import Run
from .handshake import Report, gathering_groups, handshake
from .interpreter import interpret
from .missing_groups import warn_of_missing_groups

logger = logging.getLogger("shardplan")


class _Prepared(NamedTuple):
    transport: Transport
    caller: Library
    program: Program
    shards: list[Any]
    overwritten: list[Any]
    """The caller's arrays that the run will write."""
    result: Any


def prepare_run(
    plan: Plan,
    local: Any,
    out: Any,
    communicator: Communicator,
    check: bool | None,
    fault: str | None = None,
) -> Run | None:
    """Return a run that has not begun, or None if this rank has no part in the plan.

    A caller's `fault` is raised as ours are: on all ranks, if they check each other.
    """

    def arguments() -> tuple[Any, Any]:
        if fault:
            raise ShardplanError(fault)
        return local, out

    executable, rank = communicator.executable(plan), communicator.rank
    # Also on a rank with no part in this run, as its peers may wait for an earlier one.
    communicator.runs.flush()
    _check_size(executable, communicator)
    if not any(executable.shards(rank)):
        bind(executable, rank, None, out)
        return None
    if check or (check is None and _digests(executable, communicator) not in communicator.checked):
        prepared = check_ranks(plan, arguments, communicator, executable.participants)
    else:
        prepared = _prepare(executable, *arguments(), communicator)
    transport, caller, program, shards, overwritten, result = prepared
    if overwritten:
        caller.mark_written(overwritten)
    if program.message_groups and transport.capabilities.prefers_collectives:
        warn_of_missing_groups(
            plan, executable.lowering(rank, transport.capabilities), communicator
        )
    try:
        for group in program.message_groups:
            transport.connect(group, executable.participants)
    except transport.failures as error:
        raise PeerError.during(rank, "the set-up before step 1", error) from error
    logger.debug("Rank %d starts a run over %s", rank, transport.name)
    library = transport.library.serving(caller)
    memories = library.adopt(shards, caller)
    context = library.context(transport.device, memories)
    pool = communicator.pool(transport, context, program)
    phases = interpret(program, memories, library, transport, pool)
    return Run(phases, context, result, communicator.runs, transport.progress)


def check_ranks(
    plan: Plan,
    arguments: Callable[[], tuple[Any, Any]],
    communicator: Communicator,
    ranks: Sequence[int],
) -> _Prepared:
    """Prepare, but raise the same error on all of `ranks` if one has a fault or another plan."""
    executable, prepared = communicator.executable(plan), []
    digests = _digests(executable, communicator)

    def report() -> Report:
        _check_size(executable, communicator)
        prepared.append(_prepare(executable, *arguments(), communicator))
        over = prepared[0].transport.name
        return {"protocol": PROTOCOL, "plan": digests[0], "groups": digests[1], "backend": over}

    reports = handshake(report, ranks, communicator)
    first = reports[ranks[0]]
    for field, message in _MISMATCHES.items():
        for rank, own in reports.items():
            if own.get(field) != first.get(field):
                values = {"own": own.get(field), "theirs": first.get(field)}
                raise ShardplanError(message.format(rank=rank, first=ranks[0], **values))
    communicator.checked.add(digests)
    return prepared[0]


_MISMATCHES = {
    "protocol": "Rank {rank} speaks protocol {own} and rank {first} {theirs}; "
    "install the same release of shardplan on every rank.",
    "plan": "Rank {rank} runs a different plan from rank {first}; "
    "give every rank the same layouts, dtype and options.",
    "groups": "Rank {rank} has other process groups than rank {first}; "
    "pass the same mesh or group on every rank.",
    "backend": "Rank {rank}'s tensors would travel over {own} and rank {first}'s over {theirs}; "
    "put them on the same kind of device.",
}


def can_run(plan: Plan, communicator: Communicator, device: Any) -> bool:
    """Tell whether a plan and its check surely reach their ranks. All of those answer alike."""
    executable, transport = communicator.executable(plan), communicator.transport.on(device)
    ranks = executable.participants
    if not executable.communicates or transport.surely_connects(0, ranks):
        return True
    checks = communicator.transport.for_checks()
    groups = executable.lowering(communicator.rank, transport.capabilities).message_groups
    if not all(transport.surely_connects(group, ranks) for group in groups):
        return False
    if _digests(executable, communicator) in communicator.checked:
        return True
    tree = checks.capabilities.among(ranks).smallest(ranks) or 0
    return checks.surely_connects(tree, ranks) or bool(gathering_groups(checks, ranks))


def _digests(executable: Executable, communicator: Communicator) -> tuple[str, str]:
    return executable.digest, communicator.transport.capabilities.digest


def _check_size(executable: Executable, communicator: Communicator) -> None:
    if executable.participants[-1] >= communicator.size:
        raise ShardplanError(
            f"The plan uses rank {executable.participants[-1]}, but the process group has only "
            f"{communicator.size}; number mesh ranks within the group, or start more processes."
        )


def _prepare(executable: Executable, local: Any, out: Any, communicator: Communicator) -> _Prepared:
    rank = communicator.rank
    binding, shards = bind(executable, rank, local, out)
    transport = communicator.transport.on(binding.device)
    caller = binding.library or transport.library
    program = executable.program(rank, binding.strides, transport.capabilities)
    if out is not None:
        binding.check_aliasing(shards)
        overwritten = shards[binding.inputs :]
        return _Prepared(
            transport, caller, program, shards, overwritten, out if overwritten else None
        )
    outputs = [caller.empty(shape, dtype, transport.device) for shape, dtype in binding.fresh]
    result = result_of(outputs, executable, rank, is_named(executable, local))
    return _Prepared(transport, caller, program, shards + outputs, [], result)
