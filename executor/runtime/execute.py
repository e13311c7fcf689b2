"""Prepares a run: checks the caller's arguments, and has the ranks compare their plans."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import is_
from typing import Any, NamedTuple

from ...ir.calls import NO_GROUP, OTHER_GROUPS, calls_on_nccl
from ...ir.errors import PeerError, ShardplanError, brief, warn
from ...ir.plan import Plan
from ..lowering.aliasing import Overlaps
from ..lowering.builder import Lowering
from ..transports.transport import Transport
from .arguments import Binding, bind, is_named, result_of, signed
from .communicator import Communicator
from .executable import Executable, remember, remember_addresses
from .handles import Prepared, Run
from .handshake import gathering_groups, handshake
from .interpreter import Routine

_PROGRAMS_KEPT = 8
_FORTRAN_ADVICE = (
    "The arrays are in Fortran order, but the plan packs them in C order, which can take several "
    'times as long; plan with order="F".'
)


class Usage(NamedTuple):
    """How autograd and dispatch modes take part in a run. Its ranks must agree on all of this."""

    loss: str | None = None
    """The kind of loss, if autograd tracks the run."""
    backward_of: int = 0
    """In a backward pass, a number above 0 for the forward run. It changes the messages' tag."""
    is_traced: bool = False
    """Whether functional collectives take the place of the calls of an eager run."""


_PLAIN = Usage()


class _Check(NamedTuple):
    """What ranks compare before a run."""

    plan: str
    groups: str
    backend: str
    usage: Usage


Arguments = Callable[[], tuple[Any, Any]]
"""Returns a rank's `local` and `out`. An error that it raises is handled like a bad argument."""


def prepare_run(
    plan: Plan,
    arguments: Arguments,
    communicator: Communicator,
    check: bool | None,
    usage: Usage = _PLAIN,
    *,
    advises: bool = False,
) -> Run | None:
    """Return a run that is ready to start, or None if this rank has no part in the plan.

    `check` is as for `execute`. Set `advises` if the user made the plan, to warn if its order is
    slow for the arrays.
    """
    executable = communicator.executable(plan)
    # Also on a rank with no part in this run, as its peers may wait for an earlier one.
    communicator.runs.flush()
    _check_size(executable, communicator)
    if communicator.rank not in executable.members:
        bind(executable, communicator.rank, None, arguments()[1])
        return None
    number, run = communicator.begin_call(executable), None
    if check or (check is None and not communicator.has_checked(executable)):
        run = check_ranks(plan, arguments, communicator, executable.participants, usage)
    try:
        run = run or _new_run(executable, arguments, communicator)
        if not run.prepared.is_connected:
            _connect(plan, executable, run.prepared, communicator)
    except BaseException as error:
        communicator.record_failed_call(executable, error, number)
        raise
    if advises and run.prepared.wants_fortran_order:
        communicator.warn_once(_FORTRAN_ADVICE)
    run.number, run.tag = number, executable.tag + usage.backward_of
    return run


def _new_run(executable: Executable, arguments: Arguments, communicator: Communicator) -> Run:
    """Check this rank's arguments, and allocate its outputs unless it has passed `out`."""
    (local, out), rank = arguments(), communicator.rank
    shards, of_inputs = signed(local, executable, rank)
    outputs, of_outputs = signed(out, executable, rank)
    shards += outputs
    key = communicator.transport, of_inputs, of_outputs
    if checked := executable.checked_arguments.get(key):
        binding, prepared, addresses = checked
        shards = shards if binding.are_all_shards else list(compress(shards, binding.is_shard))
    else:
        given = shards
        binding, shards = bind(executable, rank, local, out)
        transport = communicator.transport.on(binding.device)
        addresses = tuple(map((binding.library or transport.library).address, shards))
        prepared = _prepared(executable, binding, binding.overlaps(addresses), transport)
        # With no array the run uses the current device, and a converted array is new every time.
        is_as_given = given and all(map(is_, shards, compress(given, binding.is_shard)))
        if is_as_given and None not in key:
            checked = binding, prepared, addresses
            remember_addresses(executable.checked_arguments, key, checked, given)
    if out is not None:
        result = out if len(shards) > binding.inputs else None
        return Run(prepared, executable, communicator, shards, addresses, result, False)
    caller, device, order = prepared.caller, prepared.transport.device, executable.order
    outputs = [caller.empty(shape, dtype, device, order) for shape, dtype in binding.new_outputs]
    addresses += tuple(map(caller.address, outputs))
    result = result_of(outputs, executable, rank, is_named(executable, local))
    return Run(prepared, executable, communicator, shards + outputs, addresses, result, True)


def _prepared(
    executable: Executable, binding: Binding, overlaps: Overlaps, transport: Transport
) -> Prepared:
    """Return what runs on such arrays share, and lower the plan for them if need be."""
    prepared: Prepared | None = binding.prepared.get((transport, overlaps))
    if prepared is not None:
        return prepared
    rank, caller = transport.rank, binding.library or transport.library
    program = executable.program(rank, binding.strides, transport.capabilities, overlaps)
    routine = Routine(program, caller, transport, executable.lowering(rank, transport.capabilities))
    prepared = Prepared(routine, transport, caller, binding.inputs)
    is_slow = binding.is_in_fortran_order and executable.order == "C"
    prepared.wants_fortran_order = is_slow and executable.communicates
    remember(binding.prepared, (transport, overlaps), prepared, _PROGRAMS_KEPT)
    return prepared


def _connect(
    plan: Plan, executable: Executable, prepared: Prepared, communicator: Communicator
) -> None:
    """Set up the process groups on which the program sends messages."""
    transport, groups = prepared.transport, prepared.routine.program.message_groups
    rank = communicator.rank
    if groups and transport.capabilities.prefers_collectives:
        lowering = executable.lowering(rank, transport.capabilities)
        _warn_of_missing_groups(plan, lowering, communicator)
    try:
        for group in groups:
            transport.connect(group, executable.participants)
    except transport.failures as error:
        raise PeerError.during(rank, "the set-up before step 1", error) from error
    prepared.is_connected = True


def _warn_of_missing_groups(plan: Plan, lowering: Lowering, communicator: Communicator) -> None:
    """Warn if a step runs as messages only because the caller has no process group for it.

    The warning names the plan's first such step, and is given once for each set of groups.
    """
    obstacles = lowering.unreported
    forced = [n for n, why in obstacles.items() if why in (NO_GROUP, OTHER_GROUPS)]
    obstacles.clear()
    if not forced:
        return
    assumed = calls_on_nccl(plan)
    lost = [number for number in forced if assumed[number - 1].collective]
    missing = {plan.steps[number - 1].groups for number in lost}
    if missing <= communicator.world.missing_groups:
        return
    communicator.world.missing_groups |= missing
    ranks = list(plan.steps[lost[0] - 1].groups[0])
    warn(
        f"Step {lost[0]} runs as messages and not as one {assumed[lost[0] - 1].collective}, as no "
        f"process group has just the ranks {brief(ranks)}. On NCCL that is slower, and takes "
        "memory for connections; pass a DeviceMesh with that group as group=."
    )


def check_ranks(
    plan: Plan,
    arguments: Arguments,
    communicator: Communicator,
    ranks: Sequence[int],
    usage: Usage = _PLAIN,
) -> Run:
    """Check the arguments on all of `ranks`, and that they have the same plan and groups.

    Any fault raises the same error on all of them. Otherwise this rank's run is returned.
    """
    executable, runs = communicator.executable(plan), []
    digests = executable.digest, communicator.transport.capabilities.digest

    def check_plan() -> _Check:
        _check_size(executable, communicator)
        runs.append(_new_run(executable, arguments, communicator))
        backend = runs[0].prepared.transport.name
        return _Check(*digests, backend, usage if executable.communicates else _PLAIN)

    reports = handshake(_Check, check_plan, ranks, communicator)
    for field, message in _MISMATCHES.items():
        expected = getattr(reports[ranks[0]], field)
        for rank, report in reports.items():
            if (found := getattr(report, field)) != expected:
                raise ShardplanError(
                    message.format(rank=rank, first=ranks[0], found=found, expected=expected)
                )
    _check_usage({rank: report.usage for rank, report in reports.items()})
    communicator.mark_checked(executable)
    return runs[0]


def _check_usage(usages: Mapping[int, Usage]) -> None:
    """Raise if ranks differ in a way that would make this run or its backward pass hang."""
    for field, (state, remedy) in _USAGES.items():
        some = [rank for rank, usage in usages.items() if getattr(usage, field)]
        if 0 < len(some) < len(usages):
            others = sorted(usages.keys() - some)
            raise ShardplanError(
                f"{state} on ranks {brief(some)} but not on {brief(others)}, so {remedy}."
            )
    if len({usage.loss for usage in usages.values()}) > 1:
        raise ShardplanError(
            "Ranks differ in replicated_loss, so a backward pass would hang; make it the same."
        )


_USAGES = {
    "backward_of": ("This is a backward pass", "they are out of step; run backward on all"),
    "loss": (
        "The input requires grad",
        "a backward pass would hang; detach it, or make it the same, with an empty tensor that "
        "requires grad in place of None",
    ),
    "is_traced": ("A dispatch mode is active", "their calls would not match; turn it on for all"),
}
_MISMATCHES = {
    "plan": "Rank {rank} runs a different plan from rank {first}; "
    "give every rank the same layouts, dtype and options.",
    "groups": "Rank {rank} has other process groups than rank {first}; "
    "pass the same mesh or group on every rank.",
    "backend": "Rank {rank}'s tensors would travel over {found} and rank {first}'s over "
    "{expected}; put them on the same kind of device.",
}


def can_run(plan: Plan, communicator: Communicator, device: Any) -> bool:
    """Tell whether a plan and its check are sure to connect.

    All participants get the same answer.
    """
    executable, transport = communicator.executable(plan), communicator.transport.on(device)
    ranks = executable.participants
    if not executable.communicates or transport.surely_connects(0, ranks):
        return True
    checks = communicator.transport.for_checks()
    groups = executable.lowering(communicator.rank, transport.capabilities).message_groups
    if not all(transport.surely_connects(group, ranks) for group in groups):
        return False
    if communicator.has_checked(executable):
        return True
    tree = checks.capabilities.among(ranks).smallest(ranks) or 0
    return checks.surely_connects(tree, ranks) or bool(gathering_groups(checks, ranks))


def _check_size(executable: Executable, communicator: Communicator) -> None:
    if executable.participants[-1] >= communicator.size:
        raise ShardplanError(
            f"The plan uses rank {executable.participants[-1]}, but the process group has only "
            f"{communicator.size}; number mesh ranks within the group, or start more processes."
        )
