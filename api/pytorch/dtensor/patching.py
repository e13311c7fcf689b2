"""Sends DTensor's own redistributions through shardplan, and keeps account of them."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from ...ir.protocol import PROTOCOL
from ...ir.topology import Topology
from ...job_topology import launcher_variables
from ...planner import checked_options
from ...views.units import counted
from ..private import dtensor as private
from ..traced import unwatched
from .mesh_moves import MeshMove, move_for
from .moves import Options
from .savings import Saving, record_of, saving_of, table_of_records, table_of_savings, users_line

_active: list["Patch"] = []
_TAG = "+shardplan"


class Patch:
    """In force from when it is made until `undo`, or the end of a `with` block."""

    def __init__(self, options: Options, observe: bool = False) -> None:
        self._options, self._observes = options, observe
        self._served: Counter[tuple[MeshMove, str]] = Counter()
        self.left_to_dtensor: Counter[str] = Counter()
        """How many calls stayed with DTensor, by reason."""
        _active.append(self)
        _install()

    def undo(self) -> None:
        if self in _active:
            _active.remove(self)
        _install()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *failure: object) -> None:
        self.undo()

    @property
    def records(self) -> list[Any]:
        """What was served, the most bytes first, or what was observed, the largest saving first."""
        # One kind of move has an object for traced tensors, and one for each symbolic call.
        alike: dict[Hashable, tuple[MeshMove, str, int]] = {}
        for (move, line), calls in self._served.items():
            first, _, before = alike.get(kind := (move.ends, move.dtype, line), (move, line, 0))
            alike[kind] = first, line, before + calls
        with unwatched():
            if self._observes:
                savings = [saving_of(move, calls, line) for move, line, calls in alike.values()]
                return sorted(savings, key=_by_saving)
            records = [record_of(move, calls) for move, _, calls in alike.values()]
        return sorted(records, key=lambda record: -record.total_bytes)

    def report(self) -> str:
        """Return a table of the records, with totals, and the calls that stayed with DTensor."""
        left = (
            f"Left to DTensor: {counted(n, 'call')}, for {why}.\n"
            for why, n in self.left_to_dtensor.items()
        )
        tabulate = table_of_savings if self._observes else table_of_records
        return tabulate(self.records) + "".join(left)


def _by_saving(one: Saving) -> tuple[float, int]:
    return -one.saved_seconds, -one.total_bytes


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
    """Put the right function in DTensor's place, and keep compiled graphs of the two apart."""
    private.replace_redistribute_local(
        _redistribute_local if _active else private.dtensor_redistribute_local
    )
    tag = private.compiler_config.cache_key_tag.partition(_TAG)[0]
    if _active:
        patch = _in_charge()
        tag += f"{_TAG} {PROTOCOL} {patch._observes} {patch._options} {launcher_variables()}"
    private.compiler_config.cache_key_tag = tag


def _in_charge() -> Patch:
    """Return the innermost patch that changes anything, or else the innermost."""
    return next((patch for patch in reversed(_active) if not patch._observes), _active[-1])


def _redistribute_local(local: torch.Tensor, current: Any, wanted: Any, **told: Any) -> Any:
    # A module that was first imported under the patch keeps this function.
    if not _active:
        return private.dtensor_redistribute_local(local, current, wanted, **told)
    in_charge = _active[0] if len(_active) == 1 else _in_charge()
    move = move_for(local, current, wanted, in_charge._options)
    if isinstance(move, str):
        for patch in _active:
            patch.left_to_dtensor[move] += 1
        return private.dtensor_redistribute_local(local, current, wanted, **told)
    for patch in _active:
        patch._served[move, users_line() if patch._observes else ""] += 1
    if move.is_dtensors or in_charge._observes:
        return private.dtensor_redistribute_local(local, current, wanted, **told)
    return move(local, current, wanted, **told)
