"""`patch_dtensor`, which sends the redistributions of DTensor through shardplan, and its report."""

import inspect
import os
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch.compiler import config as compiler_config

from ...ir.plan import Plan
from ...ir.protocol import PROTOCOL
from ...ir.topology import Topology
from ...job_topology import launcher_variables
from ...planner import Problem, checked_options
from ...views.terminal import table
from ...views.units import counted, duration, size
from ..private import dtensor as private
from ..private.dispatch import without_modes
from ..private.dtensor import DTensorSpec
from .dtensor_plans import dtensor_plan
from .moves import MeshMove, Options, UnsupportedMove, move_by_dtensor, move_within_mesh

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    "<string>",  # code that torch generates
    "<eval_with_key>",
)


class Record(NamedTuple):
    """The totals for all calls of one redistribution. Bytes are summed over all ranks."""

    shape: tuple[int, ...]
    dtype: str
    source: str
    target: str
    calls: int
    total_bytes: int
    dtensor_bytes: int | None
    """What DTensor's default plan would have sent, with ideal collectives and no padding."""


class Saving(NamedTuple):
    """A Record for the calls from one line of the user's code, with their predicted time."""

    shape: tuple[int, ...]
    dtype: str
    source: str
    target: str
    calls: int
    total_bytes: int
    dtensor_bytes: int | None
    line: str
    seconds: float
    dtensor_seconds: float | None

    @property
    def saved_seconds(self) -> float:
        return 0 if self.dtensor_seconds is None else self.dtensor_seconds - self.seconds


def users_line() -> str:
    """Return the innermost line on the stack that is neither torch's nor ours."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    # On a GPU, autograd runs in a thread of its own.
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "backward"


def record_of(move: MeshMove, calls: int) -> Record:
    problem = move.problem(on_nccl=False)
    theirs = _dtensor_plan(problem)
    their_bytes = theirs.cost.total_bytes * calls if theirs else None
    if move.delegates and theirs:
        sent = theirs.cost.total_bytes
    else:
        sent = sum(plan.cost.total_bytes * count for plan, count in move.plans_of_all_submeshes())
    source, target = problem.source, problem.target
    names = problem.dtype.name, str(source), str(target)
    return Record(source.shape, *names, calls, sent * calls, their_bytes)


def saving_of(move: MeshMove, calls: int, line: str) -> Saving:
    theirs = _dtensor_plan(move.problem(move.on_nccl))
    their_seconds = theirs.cost.seconds * calls if theirs else None
    if theirs and move.can_delegate:
        seconds = theirs.cost.seconds
    else:
        seconds = max(plan.cost.seconds for plan, _ in move.plans_of_all_submeshes())
    return Saving(*record_of(move, calls), line, seconds * calls, their_seconds)


def _dtensor_plan(problem: Problem) -> Plan | None:
    return dtensor_plan(replace(problem, memory_limit=None), min_cost=False)


def table_of_records(records: Sequence[Record]) -> str:
    rows = [[*_about(record), *_bytes(record)] for record in records]
    rows.append(["total", "", "", *_totals(records)])
    return _text(table(("tensor", "from", "to", "calls", "bytes", "DTensor's plan"), rows, 3))


def table_of_savings(savings: Sequence[Saving]) -> str:
    rows = []
    for saving in savings:
        theirs = "n/a" if saving.dtensor_seconds is None else duration(saving.dtensor_seconds)
        line = os.path.basename(saving.line)
        rows.append([line, *_about(saving), *_bytes(saving), duration(saving.seconds), theirs])
    seconds = sum(saving.seconds for saving in savings)
    saved = sum(saving.saved_seconds for saving in savings)
    rows.append(
        ["total", "", "", "", *_totals(savings), *map(duration, (seconds, seconds + saved))]
    )
    header = ("line", "tensor", "from", "to", "calls", "bytes,\npatched", "bytes,\nDTensor")
    times = ("predicted,\npatched", "predicted,\nDTensor")
    return _text(table((*header, *times), rows, 4)) + "Nothing was changed.\n"


def _about(record: Record | Saving) -> list[str]:
    tensor = f"{'x'.join(map(str, record.shape)) or '0-d'} {record.dtype}"
    return [tensor, record.source, record.target]


def _bytes(record: Record | Saving) -> list[str]:
    theirs = "n/a" if record.dtensor_bytes is None else size(record.dtensor_bytes)
    return [f"{record.calls:,}", size(record.total_bytes), theirs]


def _totals(records: Sequence[Record | Saving]) -> list[str]:
    theirs = sum(r.total_bytes if r.dtensor_bytes is None else r.dtensor_bytes for r in records)
    ours = sum(record.total_bytes for record in records)
    return [f"{sum(record.calls for record in records):,}", size(ours), size(theirs)]


def _text(rows: Table) -> str:
    console = Console(width=160, color_system=None)
    with console.capture() as capture:
        console.print(rows)
    return capture.get()


_active: list["Patch"] = []
_TAG = "+shardplan"
_MOST_RECORDS = 4096


class Patch:
    """The result of `patch_dtensor`. It is active until `undo` or the end of its `with` block."""

    def __init__(self, options: Options, observe: bool = False) -> None:
        self.options, self.observes = options, observe
        self.calls: Counter[tuple[MeshMove, str]] = Counter()
        """How often each move was made. An observing patch counts each line of code apart."""
        self.left_to_dtensor: Counter[str] = Counter()
        """How many calls stayed with DTensor, by reason."""
        self.unrecorded = 0
        """How many calls were of new moves, once the records had become too many."""
        _active.append(self)
        _install()

    def count(self, move: MeshMove) -> None:
        """Count a call. Each record holds a plan, so their number is bounded."""
        key = move, users_line() if self.observes else ""
        if len(self.calls) < _MOST_RECORDS or key in self.calls:
            self.calls[key] += 1
        else:
            self.unrecorded += 1

    def undo(self) -> None:
        """Deactivate this patch. Its records remain."""
        if self in _active:
            _active.remove(self)
        _install()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()

    @property
    def records(self) -> list[Record] | list[Saving]:
        """A record for each distinct move, sorted by bytes, or by time saved when observing."""
        # The same layouts have separate moves for traced tensors and for each symbolic call.
        merged: dict[Hashable, tuple[MeshMove, str, int]] = {}
        for (move, line), calls in self.calls.items():
            first, _, before = merged.get(key := (move.ends, move.dtype, line), (move, line, 0))
            merged[key] = first, line, before + calls
        with without_modes():
            if self.observes:
                savings = [saving_of(move, calls, line) for move, line, calls in merged.values()]
                return sorted(savings, key=lambda s: (-s.saved_seconds, -s.total_bytes))
            records = [record_of(move, calls) for move, _, calls in merged.values()]
        return sorted(records, key=lambda record: -record.total_bytes)

    def report(self) -> str:
        """Return a table of the records, with totals, and the calls that stayed with DTensor."""
        left = [
            f"Left to DTensor: {counted(n, 'call')}, for {why}.\n"
            for why, n in self.left_to_dtensor.items()
        ]
        if self.unrecorded:
            left.append(f"Not listed: {counted(self.unrecorded, 'call')} of further moves.\n")
        tabulate: Any = table_of_savings if self.observes else table_of_records
        return "".join([tabulate(self.records), *left])


def patch_dtensor(
    *,
    topology: Topology | str | None = None,
    memory_limit: int | str | None = None,
    observe: bool = False,
) -> Patch:
    """Route DTensor's explicit and implicit redistributions through shardplan, on every rank.

    Use the result in a `with` block, or call its `undo`. Its `report` shows what was moved. With
    `observe`, DTensor still makes every move, and the report shows what the patch would save.
    """
    return Patch(Options(*checked_options(topology, memory_limit), is_patch=True), observe)


def _install() -> None:
    """Install or remove our function, and tag torch's compile cache with the patch's settings."""
    private.replace_redistribute_local(_redistribute_local if _active else move_by_dtensor)
    tag = compiler_config.cache_key_tag.partition(_TAG)[0]
    if _active:
        patch = _deciding_patch()
        tag += f"{_TAG} {PROTOCOL} {patch.observes} {patch.options} {launcher_variables()}"
    compiler_config.cache_key_tag = tag


def _deciding_patch() -> Patch:
    """Return the innermost patch that does more than observe, or else the innermost."""
    return next((patch for patch in reversed(_active) if not patch.observes), _active[-1])


def _redistribute_local(
    local: torch.Tensor, current: DTensorSpec, wanted: DTensorSpec, **options: Any
) -> Any:
    """Stand in for DTensor's function while a patch is active."""
    # A module that was first imported under the patch keeps this function afterwards.
    if not _active:
        return move_by_dtensor(local, current, wanted, **options)
    deciding = _active[0] if len(_active) == 1 else _deciding_patch()
    try:
        move = move_within_mesh(local, current, wanted, deciding.options)
    except UnsupportedMove as reason:
        for patch in _active:
            patch.left_to_dtensor[str(reason)] += 1
    else:
        for patch in _active:
            patch.count(move)
        if not (move.delegates or deciding.observes):
            return move(local, current, wanted, **options)
    return move_by_dtensor(local, current, wanted, **options)
