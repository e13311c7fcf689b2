"""What a transport offers the lowering: its process groups, and its collectives on them."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...ir.kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from ...ir.process_groups import ProcessGroups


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
        return ProcessGroups.listed(self.groups, self.axes, participants)

    @cached_property
    def digest(self) -> str:
        """A hash of the groups, for ranks to compare."""
        listed = repr([sorted(group) for group in self.groups[1:]])
        return hashlib.sha256(listed.encode()).hexdigest()[:16]


MESSAGES_ONLY = Capabilities()
