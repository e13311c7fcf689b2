"""Prepares a run: checks the caller's arguments, and has the ranks compare their plans."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...ir.calls import NO_GROUP, OTHER_GROUPS, calls_on_nccl
from ...ir.errors import PeerError, ShardplanError, brief, warn
from ...ir.plan import Plan
from ..arrays.library import Library, StreamContext
from ..arrays.numpy import NUMPY
from ..lowering.builder import Lowering
from ..lowering.program import Program
from ..transports.transport import Transport
from .arguments import bind, is_named, result_of
from .communicator import Communicator
from .executable import Executable
from .handles import Run
from .handshake import gathering_groups, handshake
from .interpreter import interpret
from .repeats import prepare_repeat

logger = logging.getLogger("shardplan")


_FORTRAN_ADVICE = (
    "The arrays are in Fortran order, but the plan packs them in C order, which can take several "
    'times as long; plan with order="F".'
)
_SPOILED = "The run was in place, so its input is spoiled: it may be partly overwritten."


class _Prepared(NamedTuple):
    """What a run needs, once this rank's arguments have been checked."""

    transport: Transport
    caller: Library
    program: Program
    shards: list[Any]
    overwritten: list[Any]
    """The caller's arrays that the run will write."""
    result: Any
    wants_fortran_order: bool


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
    executable, rank = communicator.executable(plan), communicator.rank
    # Also on a rank with no part in this run, as its peers may wait for an earlier one.
    communicator.runs.flush()
    _check_size(executable, communicator)
    if not any(executable.shards(rank)):
        bind(executable, rank, None, arguments()[1])
        return None
    number, prepared = communicator.begin_call(executable), None
    if check or (check is None and not communicator.has_checked(executable)):
        ranks = executable.participants
        prepared = check_ranks(plan, arguments, communicator, ranks, usage)
    try:
        prepared = prepared or _prepare(executable, *arguments(), communicator)
        _connect(plan, executable, prepared, communicator)
    except BaseException as error:
        communicator.record_failed_call(executable, error, number)
        raise
    if advises and prepared.wants_fortran_order:
        communicator.warn_once(_FORTRAN_ADVICE)
    return _new_run(executable, prepared, communicator, number, executable.tag + usage.backward_of)


def _new_run(
    executable: Executable, prepared: _Prepared, communicator: Communicator, number: int, tag: int
) -> Run:
    on_failure = partial(communicator.record_failed_call, executable)

    def begin(in_background: bool) -> tuple[Iterator[bool], StreamContext]:
        try:
            return _begin(executable, prepared, communicator, in_background, tag)
        except BaseException as error:
            on_failure(error, number)
            raise

    progress = prepared.transport.progress
    if progress == "in a thread" and prepared.program.has_later_collectives:
        progress = "when called"
    run = Run(begin, on_failure, prepared.result, communicator.runs, progress, communicator)
    run.number, run.changes_input = number, prepared.program.changes_input
    if not prepared.overwritten:
        run.library = prepared.caller
    return run


def _connect(
    plan: Plan, executable: Executable, prepared: _Prepared, communicator: Communicator
) -> None:
    """Set up the process groups on which the program sends messages."""
    transport, groups = prepared.transport, prepared.program.message_groups
    if not groups:
        return
    rank = communicator.rank
    if transport.capabilities.prefers_collectives:
        lowering = executable.lowering(rank, transport.capabilities)
        _warn_of_missing_groups(plan, lowering, communicator)
    try:
        for group in groups:
            transport.connect(group, executable.participants)
    except transport.failures as error:
        raise PeerError.during(rank, "the set-up before step 1", error) from error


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


def _begin(
    executable: Executable,
    prepared: _Prepared,
    communicator: Communicator,
    in_background: bool,
    tag: int,
) -> tuple[Iterator[bool], StreamContext]:
    """Take a run's scratch. Return a generator of its phases, and the context to run them in."""
    transport, caller, program, shards, overwritten, _, _ = prepared
    if overwritten:
        caller.mark_written(overwritten)
    logger.debug("Rank %d starts a run over %s", program.rank, transport.name)
    library = transport.library.serving(caller)
    memories = library.adopt(shards, caller)
    side = communicator.side_stream(transport) if in_background else None
    inputs = len(executable.shards(program.rank).inputs)
    context = library.context(transport.device, memories[:inputs], memories[inputs:], side)
    pool = communicator.pool(transport, context, program)
    if context.stream is None:
        scratch = pool.take(program.scratch_bytes)
    else:
        with context.entered():  # an allocator's block belongs to the stream that takes it
            scratch = pool.take(program.scratch_bytes)
    lowering = partial(executable.lowering, program.rank, transport.capabilities)
    inline = context.stream is not None and not in_background
    phases = interpret(program, memories, library, transport, scratch, lowering, inline, tag)
    if program.changes_input:
        phases = _spoiling(phases)
    if communicator.on_phase:
        phases = _reported(phases, len(program.phases), communicator.on_phase)
    return phases, context


def _spoiling(phases: Iterator[bool]) -> Iterator[bool]:
    """Add to any error of a run in place that its input is spoiled."""
    try:
        yield from phases
    except ShardplanError as error:
        error.args = (f"{error} {_SPOILED}",)
        raise
    except (Exception, KeyboardInterrupt) as error:
        error.add_note(_SPOILED)
        raise


def _reported(
    phases: Iterator[bool], count: int, report: Callable[[int, int], None]
) -> Iterator[bool]:
    for number, is_last in enumerate(phases, 1):
        report(number, count)
        yield is_last


def check_ranks(
    plan: Plan,
    arguments: Arguments,
    communicator: Communicator,
    ranks: Sequence[int],
    usage: Usage = _PLAIN,
) -> _Prepared:
    """Check the arguments on all of `ranks`, and that they have the same plan and groups.

    Any fault raises the same error on all of them.
    """
    executable, prepared = communicator.executable(plan), []
    digests = executable.digest, communicator.transport.capabilities.digest

    def check_plan() -> _Check:
        _check_size(executable, communicator)
        prepared.append(_prepare(executable, *arguments(), communicator))
        return _Check(
            *digests, prepared[0].transport.name, usage if executable.communicates else _PLAIN
        )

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
    return prepared[0]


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


def _prepare(executable: Executable, local: Any, out: Any, communicator: Communicator) -> _Prepared:
    rank = communicator.rank
    binding, shards = bind(executable, rank, local, out)
    transport = communicator.transport.on(binding.device)
    caller = binding.library or transport.library
    overlaps = () if out is None else binding.overlaps(shards)
    program = executable.program(rank, binding.strides, transport.capabilities, overlaps)
    device, order = transport.device, executable.order
    is_slow = binding.is_in_fortran_order and order == "C" and executable.communicates
    if out is not None:
        overwritten = shards[binding.inputs :]
        result = out if overwritten else None
        if (
            transport.library is NUMPY
            and not program.changes_input
            and len(shards) == 2
            and shards[0] is local
        ):
            prepare_repeat(executable, program, transport, local, out)
        return _Prepared(transport, caller, program, shards, overwritten, result, is_slow)
    outputs = [caller.empty(shape, dtype, device, order) for shape, dtype in binding.new_outputs]
    result = result_of(outputs, executable, rank, is_named(executable, local))
    return _Prepared(transport, caller, program, shards + outputs, [], result, is_slow)
