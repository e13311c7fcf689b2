"""Decides how each step travels: as one collective or as messages, and on which process group.

Only the plan and the capabilities decide, so the members of a group always agree.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.calls import NO_GROUP, REDUCING_KINDS, MoveShards, call_for
from ...ir.dtypes import DTYPES, Reduction
from ...ir.kinds import REGULAR_KINDS, Kind
from ...ir.layout.layout import shard_table
from ...ir.schedule import Reshard, Schedule
from ...ir.steps import Order, Step, slowest_first
from .capabilities import Capabilities


class Call(NamedTuple):
    """How one rank runs a step. Steps of one phase with equal calls share them."""

    group: int = 0
    kind: Kind | None = None
    """The collective, or None for messages."""
    op: Reduction | None = None
    root: int | None = None
    scales_first: bool = False
    """Whether an average's factors are applied before the sum, and not after it."""


class Choice(NamedTuple):
    call: Call | None
    """None if the rank is in no process group that the step uses."""
    obstacle: str | None = None
    """Why the step is messages."""


class Selector:
    """Chooses the calls of one plan."""

    def __init__(
        self,
        schedule: Schedule,
        participants: Sequence[int],
        capabilities: Capabilities,
        order: Order = "C",
    ) -> None:
        self._order = order
        self.capabilities, self._groups = capabilities, capabilities.among(participants)
        self._several = len({reshard.move.tensor for reshard in schedule.reshards}) > 1
        self._reshards: dict[int, list[Reshard]] = defaultdict(list)
        for reshard in schedule.reshards:
            if reshard.input is reshard.move.input:
                self._reshards[reshard.number].append(reshard._replace(output=reshard.move.output))
        self._known: dict[Hashable, Choice] = {}

    def choose(self, number: int, rank: int) -> Choice:
        """Choose for the step of that number."""
        reshards = {(r.signature(), r.move.slices): r for r in self._reshards[number]}
        step = self._reshards[number][0].step
        assert step is not None
        if (alike := (rank, step.kind, step.staging, *reshards)) not in self._known:
            self._known[alike] = self._choose(step, list(reshards.values()), rank)
        return self._known[alike]

    def _choose(self, step: Step, reshards: Sequence[Reshard], rank: int) -> Choice:
        if not step.groups:
            return Choice(None)
        capabilities, cover = self.capabilities, self._groups.covering(reshards[0].routing())
        if cover is None:
            return Choice(Call(), NO_GROUP)
        if (group := int(cover.number[rank]) if rank < len(cover.number) else -1) < 0:
            return Choice(None)
        messages, offsets = Call(group), capabilities.takes_offsets
        if group not in capabilities.native or step.kind not in capabilities.kinds:
            return Choice(messages, "messages are as fast on this backend")
        if capabilities.simple_only and not (cover.exact and self._is_simple(step, reshards[0])):
            return Choice(messages, "messages are as fast on this backend")

        calls: set[Call] = set()

        def misfit() -> str | None:
            for reshard in reshards:
                dtypes = DTYPES[reshard.input.dtype], DTYPES[reshard.output.dtype]
                shards = MoveShards(reshard.routing(), *dtypes, reshard.adjoint)
                if obstacle := shards.misfit(step.kind, reshard.move.slices, offsets):
                    return obstacle
                calls.add(self._regular(step.kind, shards, group))
            return "its tensors need different collectives" if len(calls) > 1 else None

        kind, obstacle = call_for(step.kind, step.staging, self._groups, cover, misfit, offsets)
        return Choice(calls.pop() if kind in REGULAR_KINDS else Call(group, kind), obstacle)

    def _is_simple(self, step: Step, reshard: Reshard) -> bool:
        """Tell whether each pair of ranks shares one block, which a message would pack no less."""
        tables = [shard_table(end.layout) for end in (reshard.input, reshard.output)]
        if self._several or step.rounds > 1 or any(np.bincount(t.rank).max() > 1 for t in tables):
            return False
        cuts = tables[0].partitions
        inner = slowest_first(len(cuts), self._order)[1:]
        if step.kind == "all_gather" and any(len(cuts[dim].sets) > 1 for dim in inner):
            return False
        return not any(p.is_strided for table in tables for p in table.partitions)

    def _regular(self, kind: Kind, shards: MoveShards, group: int) -> Call:
        """Return the call to the collective of that kind, with its root and its operation."""
        root = None
        if kind in ("broadcast", "scatter", "gather", "reduce"):
            side = shards.held if kind in ("broadcast", "scatter") else shards.wanted
            (root,) = (member for member in self.capabilities.groups[group] if side.size[member])
        if kind not in REDUCING_KINDS:
            return Call(group, kind, root=root)
        op, factors = shards.routing.reduction(shards.adjoint), shards.routing.src_factor
        if np.ptp(factors):
            # Weights belong to the summands, which an adjoint has at its receiving end.
            return Call(group, kind, op, root, scales_first=not shards.adjoint)
        # A float16 sum can overflow where the average does not.
        overflows = shards.input_dtype.name == "float16" and factors[0] < 1
        return Call(group, kind, op, root, scales_first=bool(overflows))
