"""What a transport offers the lowering: its process groups, and its collectives on them."""

import hashlib
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...ir.kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from ...ir.process_groups import ProcessGroups


@dataclass(frozen=True, eq=False)
class Capabilities:
    """The default offers only messages. Every rank must list the same groups."""

    groups: Sequence[Sequence[int]] = ((),)
    """The whole group, and then any subgroups. A rank's own list their members in order."""
    axes: Sequence[range] = (range(1),)
    """The indices of groups that are disjoint and of one size, as those of a mesh axis are."""
    native: Container[int] = frozenset()
    """The indices of the groups that have collectives."""
    kinds: frozenset[Kind] = REGULAR_KINDS | IRREGULAR_KINDS
    """The kinds of step that may run as a collective."""
    takes_offsets: bool = False
    """Whether the collectives take counts and offsets, as MPI's do."""
    simple_only: bool = False
    """Whether a collective is worth it only for one tensor, in one round and plain blocks."""
    most_bytes: int | None = None
    """The largest count or offset that a collective takes, if there is a limit."""

    @cached_property
    def without_collectives(self) -> "Capabilities":
        return replace(self, native=frozenset(), most_bytes=None)

    @cached_property
    def prefers_collectives(self) -> bool:
        """Whether every step that can be a collective is better as one, as on NCCL."""
        return bool(self.native and self.kinds and not self.simple_only)

    def among(self, participants: Sequence[int]) -> ProcessGroups:
        """Return the groups that a call of these ranks can use."""
        return ProcessGroups.listed(self.groups, self.axes, participants)

    @cached_property
    def digest(self) -> str:
        """A hash of the groups, for ranks to compare."""
        listed = repr([sorted(group) for group in self.groups[1:]])
        return hashlib.sha256(listed.encode()).hexdigest()[:16]


MESSAGES_ONLY = Capabilities()
