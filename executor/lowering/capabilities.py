"""What a transport offers the lowering: its process groups, and its collectives on them."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...ir.kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from ...ir.routing import Groups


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

    @cached_property
    def digest(self) -> str:
        """A hash of the groups, for ranks to compare."""
        listed = repr([sorted(group) for group in self.groups[1:]])
        return hashlib.sha256(listed.encode()).hexdigest()[:16]


MESSAGES_ONLY = Capabilities()


class GroupFinder:
    """Looks up the process groups whose members all take part in a call."""

    def __init__(self, capabilities: Capabilities, participants: Iterable[int]) -> None:
        present = set(participants)
        self.members = {
            number: frozenset(group)
            for number, group in enumerate(capabilities.groups)
            if group and len(group) <= len(present) and present.issuperset(group)
        }
        self._of_rank: dict[int, list[int]] = defaultdict(list)
        # Of two equal groups, a mesh's own is the one that its owner chose for it.
        for number in sorted(self.members, key=lambda n: (len(self.members[n]), n == 0)):
            for rank in self.members[number]:
                self._of_rank[rank].append(number)

    def smallest(self, ranks: Sequence[int]) -> int | None:
        """Return the smallest group that holds these ranks."""
        own = self._of_rank.get(ranks[0], ())
        return next((number for number in own if self.members[number].issuperset(ranks)), None)

    def covering(self, groups: Groups) -> list[int] | None:
        """Return the smallest disjoint groups of which one holds each of a step's groups."""
        found = dict.fromkeys(map(self.smallest, groups))
        numbers = [number for number in found if number is not None]
        if len(numbers) < len(found):
            return None
        ranks = [rank for number in numbers for rank in self.members[number]]
        if len(set(ranks)) == len(ranks):
            return numbers
        whole = self.smallest([rank for group in groups for rank in group])
        return None if whole is None else [whole]
