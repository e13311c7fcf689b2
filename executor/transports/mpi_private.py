"""shardplan's own MPI communicators, on which no message can meet one of the caller's."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress

from mpi4py import MPI

from ...ir.errors import ShardplanError

# The highest tag that every MPI accepts.
_CREATION_TAG = 32767


def freed() -> ShardplanError:
    return ShardplanError("The communicator has been freed; free it only after its last use.")


class PrivateComms:
    """The communicators that stand in for one of the caller's, each made by just its members.

    Two ranks always talk on the first that held them both. Ranks make their calls in one order, so
    both know which that is, and their messages stay in order.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self._theirs = MPI.Intracomm(comm)
        self._size = comm.Get_size()
        self._made: list[tuple[MPI.Comm, frozenset[int]]] = []
        self._covered: set[tuple[int, ...]] = set()
        self.whole: MPI.Comm | None = None
        """The one with all ranks, once they have all taken part in a call."""
        self.to_peer: dict[int, tuple[MPI.Comm, int]] = {}
        """For each peer, the communicator and its rank there."""

    def cover(self, ranks: Sequence[int]) -> None:
        """Make a communicator for these sorted ranks, unless one holds them all. All call this."""
        if self.whole is not None or tuple(ranks) in self._covered:
            return
        if not self._theirs:
            raise freed()
        if not any(members.issuperset(ranks) for _, members in self._made):
            comm = self._create(ranks)
            comm.Set_errhandler(MPI.ERRORS_RETURN)
            comm.Set_name("shardplan")
            self._made.append((comm, frozenset(ranks)))
            for place, rank in enumerate(ranks):
                self.to_peer.setdefault(rank, (comm, place))
            if len(ranks) == self._size:
                self.whole = comm
        self._covered.add(tuple(ranks))

    def _create(self, ranks: Sequence[int]) -> MPI.Comm:
        everyone = self._theirs.Get_group()
        group = everyone.Incl(ranks)
        try:
            if len(ranks) == self._size:
                return self._theirs.Create(group)  # Dup would copy the caller's attributes
            vendor, version = MPI.get_vendor()
            # Open MPI's Create_group sends messages that a wildcard receive can catch.
            if vendor == "Open MPI" and version >= (5,) and (name := _name_in_the_world(group)):
                with suppress(MPI.Exception, NotImplementedError):  # the launcher must support it
                    return MPI.Intracomm.Create_from_group(group, name)
            return self._theirs.Create_group(group, _CREATION_TAG)
        finally:
            group.Free()
            everyone.Free()

    def free(self) -> None:
        for comm, _ in self._made:
            comm.Free()
        self._theirs, self.whole = MPI.Intracomm(), None
        for kept in (self._made, self._covered, self.to_peer):
            kept.clear()


def _name_in_the_world(group: MPI.Group) -> str | None:
    """Name a group by its members, or return None if they come from several jobs."""
    world = MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    world.Free()
    if MPI.UNDEFINED in ranks:
        return None
    return f"shardplan-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:32]}"
