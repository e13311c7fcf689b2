"""`patch_dtensor`, which sends DTensor's redistributions through shardplan and counts them."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch
from torch.compiler import config as compiler_config

from ...ir.protocol import PROTOCOL
from ...ir.topology import Topology
from ...job_topology import launcher_variables
from ...planner import checked_options
from ...views.units import counted
from ..private import dtensor as private
from ..private.dispatch import without_modes
from ..private.dtensor import DTensorSpec
from .moves import MeshMove, Options, UnsupportedMove, move_by_dtensor, move_within_mesh
from .savings import (
    Record,
    Saving,
    record_of,
    saving_of,
    table_of_records,
    table_of_savings,
    users_line,
)

_active: list["Patch"] = []
_TAG = "+shardplan"


class Patch:
    """The result of `patch_dtensor`. It is active until `undo` or the end of its `with` block."""

    def __init__(self, options: Options, observe: bool = False) -> None:
        self.options, self.observes = options, observe
        self.calls: Counter[tuple[MeshMove, str]] = Counter()
        """How often each move was made. An observing patch counts each line of code apart."""
        self.left_to_dtensor: Counter[str] = Counter()
        """How many calls stayed with DTensor, by reason."""
        _active.append(self)
        _install()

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
        left = (
            f"Left to DTensor: {counted(n, 'call')}, for {why}.\n"
            for why, n in self.left_to_dtensor.items()
        )
        tabulate: Any = table_of_savings if self.observes else table_of_records
        return "".join([tabulate(self.records), *left])


def patch_dtensor(
    *,
    topology: Topology | None = None,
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
            patch.calls[move, users_line() if patch.observes else ""] += 1
        if not (move.delegates or deciding.observes):
            return move(local, current, wanted, **options)
    return move_by_dtensor(local, current, wanted, **options)
