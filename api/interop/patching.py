"""Sends DTensor's own redistributions through shardplan, and keeps account of them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from rich.console import Console

from ..executor import can_run
from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError
from ..ir.layout.layout import check_dtype_fits
from ..ir.plan import Plan
from ..ir.topology import Topology
from ..planner import checked_options, problems_of
from ..views.terminal import table
from ..views.units import counted, size
from . import torch_private as private
from .adapters import DTensorAdapter
from .dtensor_plans import dtensor_plan
from .moves import Options, Redistribution, redistribution_between
from .specs import layout_of_spec

_active: list["Patch"] = []


class Record(NamedTuple):
    """One kind of redistribution. Bytes are what all ranks send in all its calls."""

    shape: tuple[int, ...]
    dtype: str
    source: str
    target: str
    calls: int
    total_bytes: int
    dtensor_bytes: int | None
    """What DTensor's default plan would have sent, with ideal collectives and no padding."""


class Patch:
    """In force from when it is made until `undo`, or the end of a `with` block."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._served: Counter[int] = Counter()
        self._plans: dict[int, Plan] = {}  # by identity, as hashing a plan is slow
        self.left_to_dtensor: Counter[str] = Counter()
        """How many calls stayed with DTensor, by reason."""
        _active.append(self)
        private.replace_redistribute_local(_redistribute_local)

    def undo(self) -> None:
        if self in _active:
            _active.remove(self)
        if not _active:
            private.replace_redistribute_local(private.dtensor_redistribute_local)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()

    @property
    def records(self) -> list[Record]:
        """What shardplan served, the most bytes first."""
        return sorted(self._records(), key=lambda record: -record.total_bytes)

    def _records(self) -> Iterator[Record]:
        for number, calls in self._served.items():
            plan = self._plans[number]
            (problem,) = problems_of(plan).values()
            source, target, dtype = problem.source, problem.target, problem.dtype.name
            unpadded = replace(problem, topology=replace(problem.topology, nccl=None))
            theirs = dtensor_plan(unpadded, min_cost=False)
            totals = (
                plan.cost.total_bytes * calls,
                theirs.cost.total_bytes * calls if theirs else None,
            )
            yield Record(source.shape, dtype, str(source), str(target), calls, *totals)

    def report(self) -> str:
        """Return a table of the records, with totals, and the calls that stayed with DTensor."""
        records = self.records
        rows = [
            (
                f"{'x'.join(map(str, record.shape)) or '0-d'} {record.dtype}",
                record.source,
                record.target,
                f"{record.calls:,}",
                size(record.total_bytes),
                "n/a" if record.dtensor_bytes is None else size(record.dtensor_bytes),
            )
            for record in records
        ]
        calls, ours = (
            sum(column) for column in ([r.calls for r in records], [r.total_bytes for r in records])
        )
        theirs = sum(r.total_bytes if r.dtensor_bytes is None else r.dtensor_bytes for r in records)
        rows.append(("total", "", "", f"{calls:,}", size(ours), size(theirs)))
        console = Console(width=120, color_system=None)
        with console.capture() as capture:
            console.print(
                table(("tensor", "from", "to", "calls", "bytes", "DTensor's plan"), rows, 3)
            )
        left = (
            f"Left to DTensor: {counted(n, 'call')}, for {why}.\n"
            for why, n in self.left_to_dtensor.items()
        )
        return capture.get() + "".join(left)


def patch_dtensor(
    *, topology: Topology | None = None, memory_limit: int | str | None = None
) -> Patch:
    """Route DTensor's explicit and implicit redistributions through shardplan, on every rank.

    Use the result in a `with` block, or call its `undo`. Its `report` shows what was moved.
    """
    return Patch(Options(*checked_options(topology, memory_limit)))


def _redistribute_local(
    local: torch.Tensor, current: Any, wanted: Any, **options: Any
) -> torch.Tensor:
    # A module that was first imported under the patch keeps this function.
    move = _move_for(local, current, wanted, _active[-1]._options) if _active else "no patch"
    for patch in _active:
        if isinstance(move, str):
            patch.left_to_dtensor[move] += 1
        else:
            patch._served[id(move.plan)] += 1
            patch._plans[id(move.plan)] = move.plan
    if isinstance(move, str):
        return private.dtensor_redistribute_local(local, current, wanted, **options)
    result: torch.Tensor = move(local)
    return result


def _move_for(
    local: torch.Tensor, current: Any, wanted: Any, options: Options
) -> Redistribution | str:
    """Return the move, or why there is none. Every rank of the mesh comes to the same answer."""
    if private.is_tracing():
        return "tracing"
    wraps = type(local).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if (
        local.is_meta
        or local.layout != torch.strided
        or (wraps and not hasattr(local, "trigger_wait"))
    ):
        return "a meta, sparse or wrapped local tensor"
    if current.mesh != wanted.mesh or current.mesh.get_coordinate() is None:
        return "another mesh"
    try:
        source, target = (
            DTensorAdapter(layout_of_spec(spec), spec.mesh) for spec in (current, wanted)
        )
    except ShardplanError:
        return "a masked, norm, bitwise or mixed partial"
    try:
        for end in (source, target):
            check_dtype_fits(end.layout, dtype_of(local.dtype))
    except ShardplanError:
        return "a dtype that cannot be moved or reduced exactly"
    move = redistribution_between(source, target, local.dtype, options)
    try:
        move.communicator.transport.on(local.device)
    except ShardplanError:
        return "a device that the world's group does not serve"
    if not can_run(*move, local.device):
        return "a submesh that NCCL cannot reach yet"
    return move
