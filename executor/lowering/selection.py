"""Decides how each step travels: as one collective or as messages, and on which process group.

Only the plan and the capabilities decide, so the members of a group always agree.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ...ir.chunks import Chunks, is_aligned
from ...ir.dtypes import DTYPES, Reduction
from ...ir.geometry.columns import firsts, key, total
from ...ir.geometry.shard_table import ShardTable
from ...ir.kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from ...ir.layout.layout import shard_table
from ...ir.routing import Routing
from ...ir.schedule import Reshard, Schedule
from ...ir.steps import Step
from .capabilities import Capabilities, GroupFinder

# The dtypes that every backend can reduce. A bool travels as a byte, a complex as two floats.
_REDUCED_NATIVELY = frozenset(
    {"bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
)
# An all_to_all is a send and a receive for each member, and NCCL has hung on 24,000 of those.
_WIDEST_ALL_TO_ALL = 2048
# The kinds in which the input, and the output, is split among the members.
_SPLIT_INPUT, _SPLIT_OUTPUT = ("all_gather", "gather"), ("reduce_scatter", "scatter")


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
        self, schedule: Schedule, participants: Sequence[int], capabilities: Capabilities
    ) -> None:
        self.capabilities, self._finder = capabilities, GroupFinder(capabilities, participants)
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
        capabilities, members = self.capabilities, self._finder.members
        covering = self._finder.covering(step.groups)
        if covering is None:
            return Choice(Call(), "only some ranks of its process group take part")
        group = next((number for number in covering if rank in members[number]), None)
        if group is None:
            return Choice(None)
        exact = {members[number] for number in covering} == set(map(frozenset, step.groups))
        messages = Call(group)
        if group not in capabilities.native or step.kind not in capabilities.kinds:
            return Choice(messages, "messages are as fast on this backend")
        if capabilities.simple_only and not (exact and self._is_simple(step, reshards[0])):
            return Choice(messages, "messages are as fast on this backend")
        if step.staging != "full":
            return Choice(messages, "the memory limit leaves no room for a collective's buffer")

        obstacle = "its groups are not process groups"
        if exact and step.kind in REGULAR_KINDS:
            calls = {self._regular(step, reshard, group, rank) for reshard in reshards}
            reasons = sorted(call for call in calls if isinstance(call, str))
            if len(calls) == 1 and isinstance(call := calls.pop(), Call):
                return Choice(call)
            obstacle = reasons[0] if reasons else "its tensors need different collectives"
        if step.kind not in IRREGULAR_KINDS:
            return Choice(messages, obstacle)
        if len(members[group]) > _WIDEST_ALL_TO_ALL and not capabilities.takes_offsets:
            return Choice(messages, f"its process group has over {_WIDEST_ALL_TO_ALL:,} ranks")
        return Choice(Call(group, "all_to_all"))

    def _is_simple(self, step: Step, reshard: Reshard) -> bool:
        """Tell whether each pair of ranks shares one block, which a message would pack no less."""
        tables = [shard_table(end.layout) for end in (reshard.input, reshard.output)]
        if self._several or step.rounds > 1 or any(np.bincount(t.rank).max() > 1 for t in tables):
            return False
        if step.kind == "all_gather" and any(len(p.sets) > 1 for p in tables[0].partitions[1:]):
            return False
        return not any(p.is_strided for table in tables for p in table.partitions)

    def _regular(self, step: Step, reshard: Reshard, group: int, rank: int) -> Call | str:
        """Return the call to the collective of the step's kind, or what stands in its way."""
        routing, kind = reshard.routing(), step.kind
        if self.capabilities.takes_offsets and kind in IRREGULAR_KINDS:
            return "an all_to_all does the same"
        held, wanted = (
            _Shards(routing, shard_table(b.layout)) for b in (reshard.input, reshard.output)
        )
        if obstacle := _misfit(
            kind, held, wanted, reshard.move.slices, self.capabilities.takes_offsets
        ):
            return obstacle
        root = None
        if kind in ("broadcast", "scatter", "gather", "reduce"):
            side = held if kind in ("broadcast", "scatter") else wanted
            (root,) = (member for member in self._finder.members[group] if side.size[member])
        if kind not in ("reduce", "reduce_scatter", "all_reduce"):
            return Call(group, kind, root=root)

        op = routing.reduction(reshard.adjoint)
        dtype, after = DTYPES[reshard.input.dtype], DTYPES[reshard.output.dtype]
        if op in ("max", "min") and dtype.kind == "float":
            return f"the backend's {op} would lose NaN"
        if dtype.name not in _REDUCED_NATIVELY and not (dtype.kind == "complex" and op == "sum"):
            return f"the backend has no {op} of {dtype.name}"
        if after.size > dtype.size:
            return "the backend would sum in the narrower dtype"
        factors = routing.src_factor
        if np.ptp(factors):
            # Weights belong to the summands, which an adjoint has at its receiving end.
            return Call(group, kind, op, root, scales_first=not reshard.adjoint)
        # A float16 sum can overflow where the average does not.
        return Call(group, kind, op, root, bool(dtype.name == "float16" and factors[0] < 1))


class _Shards:
    """What each rank has of a step's input or output."""

    def __init__(self, routing: Routing, table: ShardTable) -> None:
        self.table, self.members = table, np.flatnonzero(routing.group_of < len(routing.groups))
        ranks = table.rank[table.live]
        self.size = total(ranks, table.size[table.live], routing.ranks)
        self.counts = total(ranks, 1, routing.ranks)[self.members]
        self.has_private_copies = bool(np.isin(table.rank[~table.can_send], self.members).any())
        groups = routing.group_of[self.members]
        self.is_even = len(firsts(key(groups, self.size[self.members]))) == len(routing.groups)


def _misfit(
    kind: Kind, held: _Shards, wanted: _Shards, chunks: Chunks, takes_offsets: bool
) -> str | None:
    """Say why shards of a step of this kind do not make up the collective's buffers."""
    if held.has_private_copies or wanted.has_private_copies:
        return "some ranks already hold what the collective would send them"
    split = held if kind in _SPLIT_INPUT else wanted if kind in _SPLIT_OUTPUT else None
    if split and not takes_offsets:
        aligned = all(is_aligned(cut, (held.table, wanted.table)) for cut in chunks)
        if not (split.is_even and aligned):
            return "uneven shards would need padding"
    if any(side.counts.max() > 1 for side in (held, wanted) if side is not split):
        return "a rank has several shards"
    if kind in ("reduce", "reduce_scatter", "all_reduce") and not held.counts.all():
        return "a rank of the group has no summand"
    if not (held.counts + wanted.counts).all():
        return "a rank of the group has no part in it"
    return None
