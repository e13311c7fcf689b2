"""Chooses whether each step runs as a collective or as messages, and on which process group.

The choice depends only on the plan and the transport's capabilities, so all members of a group make
the same one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...ir.caches import cached
from ...ir.calls import NO_GROUP, REDUCING_KINDS, MoveShards, ProcessGroups, call_for
from ...ir.dtypes import DTYPES, Reduction
from ...ir.kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from ...ir.layout.layout import shard_table
from ...ir.schedule import Reshard, Schedule
from ...ir.steps import Order, Step, slowest_first


@dataclass(frozen=True, eq=False)
class Capabilities:
    """The process groups and collectives that a transport offers.

    The default offers only point-to-point messages. Every rank must list the same groups.
    """

    groups: Sequence[Sequence[int]] = ((),)
    """The whole group and then any subgroups. Those that hold this rank are in group-rank order."""
    axes: Sequence[range] = (range(1),)
    """Ranges of indices into `groups`. Each has disjoint groups of one size, like a mesh axis."""
    native: Container[int] = frozenset()
    """The indices of the groups that have collectives."""
    kinds: frozenset[Kind] = REGULAR_KINDS | IRREGULAR_KINDS
    """The kinds of step that may run as a collective."""
    takes_offsets: bool = False
    """Whether the collectives take counts and offsets, as MPI's do."""
    simple_only: bool = False
    """Whether to use a collective only for a single tensor, in one round, with unstrided shards."""
    most_bytes: int | None = None
    """The largest count or offset that a collective takes, if there is a limit."""

    @cached_property
    def without_collectives(self) -> "Capabilities":
        return replace(self, native=frozenset(), most_bytes=None)

    @cached_property
    def prefers_collectives(self) -> bool:
        """Whether collectives beat messages for every step that they fit, as on NCCL."""
        return bool(self.native and self.kinds and not self.simple_only)

    def among(self, participants: Sequence[int]) -> ProcessGroups:
        """Return the process groups that can be used when only these ranks make a call."""
        return _groups_among(self, tuple(participants))

    @cached_property
    def digest(self) -> str:
        """A hash of the groups, for ranks to compare."""
        listed = repr([sorted(group) for group in self.groups[1:]])
        return hashlib.sha256(listed.encode()).hexdigest()[:16]


MESSAGES_ONLY = Capabilities()


@cached(16)
def _groups_among(capabilities: Capabilities, participants: tuple[int, ...]) -> ProcessGroups:
    return ProcessGroups.listed(capabilities.groups, capabilities.axes, participants)


class BackendCall(NamedTuple):
    """The call by which a rank runs a step. Steps of one phase with equal calls are merged."""

    group: int = 0
    kind: Kind | None = None
    """The collective, or None for messages."""
    op: Reduction | None = None
    root: int | None = None
    scales_first: bool = False
    """Whether an average's factors are applied before the sum, and not after it."""
    is_even: bool = False
    """Whether it is an all_to_all in which all ranks send equal pieces, also to themselves."""


class _Decision(NamedTuple):
    call: BackendCall | None
    """None if the rank is in no process group that the step uses."""
    obstacle: str | None = None
    """The reason why the step runs as messages, or None if it is a collective."""


class Selector:
    """Chooses the call for each step of a plan."""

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
        self._known: dict[Hashable, _Decision] = {}

    def choose(self, number: int, rank: int) -> _Decision:
        """Return the call that a rank makes for the step with this number."""
        reshards = {(r.signature(), r.move.slices): r for r in self._reshards[number]}
        step = self._reshards[number][0].step
        assert step is not None
        if (key := (rank, step.kind, step.staging, *reshards)) not in self._known:
            self._known[key] = self._choose(step, list(reshards.values()), rank)
        return self._known[key]

    def _choose(self, step: Step, reshards: Sequence[Reshard], rank: int) -> _Decision:
        if not step.groups:
            return _Decision(None)
        capabilities, cover = self.capabilities, self._groups.covering(step.groups)
        if cover is None:
            return _Decision(BackendCall(), NO_GROUP)
        if (group := int(cover.number[rank]) if rank < len(cover.number) else -1) < 0:
            return _Decision(None)
        messages, offsets = BackendCall(group), capabilities.takes_offsets
        if group not in capabilities.native or step.kind not in capabilities.kinds:
            return _Decision(messages, "messages are as fast on this backend")
        if capabilities.simple_only and not (cover.exact and self._is_simple(step, reshards[0])):
            return _Decision(messages, "messages are as fast on this backend")

        calls: set[BackendCall] = set()

        def misfit() -> str | None:
            for reshard in reshards:
                dtypes = DTYPES[reshard.input.dtype], DTYPES[reshard.output.dtype]
                shards = MoveShards(reshard.routing(), *dtypes, reshard.adjoint)
                if obstacle := shards.misfit(step.kind, reshard.move.slices, offsets):
                    return obstacle
                calls.add(self._regular(step.kind, shards, group))
            return "its tensors need different collectives" if len(calls) > 1 else None

        kind, obstacle = call_for(step.kind, step.staging, self._groups, cover, misfit, offsets)
        if kind in REGULAR_KINDS:
            return _Decision(calls.pop())
        is_even = bool(kind) and step.staging == "even" and cover.exact and not offsets
        return _Decision(BackendCall(group, kind, is_even=is_even), obstacle)

    def _is_simple(self, step: Step, reshard: Reshard) -> bool:
        """Tell whether a step moves one tensor in one round, with one block per pair of ranks.

        A collective then needs no more packing than messages would.
        """
        tables = [shard_table(end.layout) for end in (reshard.input, reshard.output)]
        if self._several or step.rounds > 1 or any(np.bincount(t.rank).max() > 1 for t in tables):
            return False
        cuts = tables[0].partitions
        inner = slowest_first(len(cuts), self._order)[1:]
        if step.kind == "all_gather" and any(len(cuts[dim].sets) > 1 for dim in inner):
            return False
        return not any(p.is_strided for table in tables for p in table.partitions)

    def _regular(self, kind: Kind, shards: MoveShards, group: int) -> BackendCall:
        """Return the call for a regular collective, with its root and its reduction."""
        root = None
        if kind in ("broadcast", "scatter", "gather", "reduce"):
            side = shards.held if kind in ("broadcast", "scatter") else shards.wanted
            (root,) = (member for member in self.capabilities.groups[group] if side.size[member])
        if kind not in REDUCING_KINDS:
            return BackendCall(group, kind, root=root)
        op, factors = shards.routing.reduction(shards.adjoint), shards.routing.src_factor
        if np.ptp(factors):
            # Weights belong to the summands, which an adjoint has at its receiving end.
            return BackendCall(group, kind, op, root, scales_first=not shards.adjoint)
        # A float16 sum can overflow where the average does not.
        overflows = shards.input_dtype.name == "float16" and factors[0] < 1
        return BackendCall(group, kind, op, root, scales_first=bool(overflows))
