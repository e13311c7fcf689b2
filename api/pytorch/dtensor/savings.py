"""The report of `patch_dtensor`: what each move costs with DTensor and with the patch."""

import inspect
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from ...ir.plan import Plan
from ...planner import Problem
from ...views.terminal import table
from ...views.units import duration, size
from .dtensor_plans import dtensor_plan
from .moves import MeshMove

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
