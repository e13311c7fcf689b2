"""The transport on mpi4py, for host memory. `mpi_device.py` extends it to GPUs."""

import ctypes
import hashlib
import os
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from mpi4py import MPI

from ...ir.errors import ShardplanError
from ...ir.kinds import Kind
from ..lowering.program import Collective
from ..lowering.selection import Capabilities
from .transport import CHECK_TAG, NOT_A_MEMBER, Posting, Transport, Wait

# Open MPI and MPICH have these extensions, which mpi4py does not wrap.
_QUERIES = {
    "cuda": ["MPIX_Query_cuda_support"],
    "rocm": ["MPIX_Query_rocm_support", "MPIX_Query_hip_support"],
}
# The highest tag that every MPI accepts.
_CREATION_TAG = 32767
# MPI's reductions are left out: they measured slower, need extra memory, and add in another order.
_NATIVE_KINDS: frozenset[Kind] = frozenset(
    {"all_gather", "all_to_all", "broadcast", "gather", "scatter"}
)
_CONFIRM_TAG = 0
# Before MPI 4, a count is a 32-bit integer.
_LARGEST_COUNT = 2**31 - 1


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_on_free)


def _on_free(comm: MPI.Comm, keyval: int, state: dict[str, Any]) -> None:
    if "communicator" in state and not MPI.Is_finalized():
        state["communicator"].close()


class Mpi(Transport):
    """Moves NumPy arrays over an mpi4py communicator."""

    name = "MPI"
    failures = (MPI.Exception,)
    most_bytes = 2**30
    """The most bytes in one message. Longer ones are split."""

    # A freed communicator equals COMM_NULL, as a non-member's does. This tells the two apart.
    _seen: ClassVar[WeakValueDictionary[int, MPI.Comm]] = WeakValueDictionary()
    # MPI may still use the buffers of a run that was given up. Its traceback keeps them alive.
    _abandoned: ClassVar[list[Exception]] = []

    def __init__(self, group: MPI.Comm) -> None:
        super().__init__(group)
        self.comms = PrivateComms(group)
        self.rank, self.size = group.Get_rank(), group.Get_size()
        self._unanswered: list[MPI.Request] = []
        """Sends that may never be received. They are kept so that their buffers stay alive."""
        self._highest_tag = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or _CREATION_TAG
        self._by_device: dict[Any, Transport] = {}
        self.capabilities = Capabilities(
            [range(self.size)],
            native={0} if self.size > 2 else set(),  # two ranks gain nothing from collectives
            kinds=_NATIVE_KINDS,
            takes_offsets=True,
            simple_only=True,
            most_bytes=None if MPI.Get_version() >= (4, 0) else _LARGEST_COUNT,
        )
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self.progress = "in a thread"

    @classmethod
    def resolve(cls, group: Any) -> Any:
        if group is None:
            return MPI.COMM_WORLD if MPI.Is_initialized() else None
        if not isinstance(group, MPI.Comm):
            nvmath = sys.modules.get("nvmath.distributed.process_group")
            if not (nvmath and isinstance(group, nvmath.MPIProcessGroup)):
                return None
            group = group._mpi_comm  # noqa: SLF001 (nvmath has no public accessor)
        if id(group) not in cls._seen:
            if not group:
                return NOT_A_MEMBER
            if group.Is_inter():
                raise ShardplanError(
                    "The group is an intercommunicator; pass the result of its Merge()."
                )
            cls._seen[id(group)] = group
        elif not group:
            raise _freed()
        return group

    @classmethod
    def state_of(cls, group: MPI.Comm) -> dict[str, Any]:
        """Keep the state in an MPI attribute, since Python may wrap one communicator many times."""
        state: dict[str, Any] | None = group.Get_attr(_keyval())  # type: ignore[assignment]
        if state is None:
            state = {}
            group.Set_attr(_keyval(), state)
        return state

    def on(self, device: Any) -> Transport:
        if device is None or str(device) == "cpu":
            return self
        if device not in self._by_device:
            from .mpi_device import MpiOnDevice  # loads torch

            self._by_device[device] = MpiOnDevice(self, device, direct=reads_memory_of(device))
        return self._by_device[device]

    def meet(self, participants: Sequence[int]) -> None:
        if self.comms.whole is not None:
            return
        self.comms.cover(participants)
        # Collectives need all ranks, so none has been made before this.
        if self.comms.whole is not None and not _collectives_are_safe(self.comms.whole):
            self.capabilities = self.capabilities.without_collectives

    def connect(self, group: int, participants: Sequence[int]) -> None:
        self.meet(participants)

    def close(self) -> None:
        self.comms.free()

    def confirm(self, name: str, peers: Sequence[int], seconds: float) -> bool:
        """Send each peer a hash of the name. MPI has no timeouts, so the answers are polled."""
        if not self.comms.to_peer:
            raise _freed()
        digest = np.frombuffer(hashlib.sha256(name.encode()).digest(), np.uint8)
        answers = np.zeros((len(peers), len(digest)), np.uint8)
        routes = [self.comms.to_peer[peer] for peer in peers]
        sends = [comm.Isend(digest, place, _CONFIRM_TAG) for comm, place in routes]
        pairs = zip(answers, routes, strict=True)
        receives = [comm.Irecv(row, place, _CONFIRM_TAG) for row, (comm, place) in pairs]
        deadline = time.monotonic() + seconds
        while not MPI.Request.Testall(sends + receives):
            if time.monotonic() > deadline:
                for request in filter(None, receives):
                    request.Cancel()
                MPI.Request.Waitall(receives)
                self._unanswered += sends
                return False
            time.sleep(0.001)
        return bool((answers == digest).all())

    def post(self, group: int, messages: Posting, tag: int = CHECK_TAG) -> Wait:
        return self.prepare_messages(group, messages)(tag, False)

    def prepare_messages(self, group: int, messages: Posting) -> Callable[[int, bool], Wait]:
        """Receive any tag and compare it afterwards, since MPI's waits never time out."""
        sends, receives, most, calls = [], [], self.most_bytes, self.calls
        for peer, flat, is_sent in messages:
            comm, place = self.comms.to_peer[peer]
            for part in _cut(MPI.buffer(flat), most):
                if is_sent:
                    sends.append((comm.Isend, (part, MPI.BYTE), place))
                else:
                    receives.append((comm.Irecv, (part, MPI.BYTE), place))

        def start(tag: int, blocks: bool) -> Wait:
            tag, sent, received = 1 + tag % self._highest_tag, [], []
            for send, part, place in sends:
                sent.append(send(part, place, tag))
            for receive, part, place in receives:
                received.append(receive(part, place))
            calls["Irecv"] += len(received)
            calls["Isend"] += len(sent)
            return partial(self._wait_for_messages, sent, received, tag)

        return start

    def _wait_for_messages(
        self, sent: list[MPI.Request], received: list[MPI.Request], tag: int
    ) -> None:
        status = MPI.Status()
        for request in received:
            try:
                request.Wait(status)
                if status.tag == tag:
                    continue
            except MPI.Exception as error:
                if error.Get_error_class() != MPI.ERR_TRUNCATE:
                    raise
            for later in filter(None, received):  # those that have not ended
                later.Cancel()
            raise self._out_of_step()
        for request in sent:
            request.Wait()

    def _out_of_step(self) -> ShardplanError:
        error = ShardplanError(
            "Ranks are out of step: data of another plan or backward pass arrived, so out holds "
            "no result. Make the same calls on every rank, with the same requires_grad."
        )
        self._abandoned.append(error)
        return error

    def collective(self, call: Collective, source: Any, target: Any, tag: int = CHECK_TAG) -> Wait:
        return self.collective_on_bytes(
            call, MPI.buffer(source), MPI.buffer(target), target.itemsize, tag
        )

    def collective_on_bytes(
        self, call: Collective, sent: MPI.buffer, received: MPI.buffer, width: int, tag: int
    ) -> Wait:
        """Start a collective on elements of `width` bytes, and beside it one that compares tags."""
        assert self.comms.whole is not None
        extremes = array("q", (tag, -tag))
        comparison = self.comms.whole.Iallreduce(MPI.IN_PLACE, (extremes, MPI.INT64_T), MPI.MAX)
        request = self._start(call, sent, received, width)

        def wait() -> None:
            comparison.Wait()
            if sum(extremes):
                raise self._out_of_step()
            request.Wait()

        return wait

    def _start(
        self, call: Collective, sent: MPI.buffer, received: MPI.buffer, width: int
    ) -> MPI.Request:
        def in_bytes(*lists: Sequence[int]) -> tuple[list[int], ...]:
            return tuple([number * width for number in numbers] for numbers in lists)

        if call.kind == "broadcast":
            return self._call("Ibcast", [received, MPI.BYTE], call.root)
        if call.kind == "all_gather":
            is_in_place = 0 <= sent.address - received.address < len(received)
            source = MPI.IN_PLACE if is_in_place and len(sent) else [sent, MPI.BYTE]
            return self._call(
                "Iallgatherv", source, [received, *in_bytes(call.target_counts), MPI.BYTE]
            )
        return self._call(
            "Ialltoallv",
            [sent, in_bytes(call.source_counts, call.source_offsets), MPI.BYTE],
            [received, in_bytes(call.target_counts, call.target_offsets), MPI.BYTE],
        )

    def _call(self, name: str, *arguments: Any) -> MPI.Request:
        self.calls[name] += 1
        request: MPI.Request = getattr(self.comms.whole, name)(*arguments)
        return request


def _cut(raw: MPI.buffer, most: int) -> list[MPI.buffer]:
    return [raw[offset : offset + most] for offset in range(0, len(raw), most)]


def _freed() -> ShardplanError:
    """Return the error for a call on a communicator that has been freed."""
    return ShardplanError("The communicator has been freed; free it only after its last use.")


class PrivateComms:
    """The communicators on which shardplan talks, so that its messages never match the caller's.

    Each is created by only the ranks of a call. Two ranks always use the first communicator that
    held them both. They make their calls in the same order, so they agree on which that is, and
    their messages stay in order.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self._parent = MPI.Intracomm(comm)
        self._size = comm.Get_size()
        self._made: list[tuple[MPI.Comm, frozenset[int]]] = []
        self._covered: set[tuple[int, ...]] = set()
        self.whole: MPI.Comm | None = None
        """The communicator of all ranks, or None until a call has involved them all."""
        self.to_peer: dict[int, tuple[MPI.Comm, int]] = {}
        """For each peer, the communicator to use and the peer's rank in it."""

    def cover(self, ranks: Sequence[int]) -> None:
        """Create a communicator for these sorted ranks unless one holds them all. All must call."""
        if self.whole is not None or tuple(ranks) in self._covered:
            return
        if not self._parent:
            raise _freed()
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
        everyone = self._parent.Get_group()
        group = everyone.Incl(ranks)
        try:
            if len(ranks) == self._size:
                return self._parent.Create(group)  # Dup would copy the caller's attributes
            vendor, version = MPI.get_vendor()
            # Open MPI's Create_group sends messages that a wildcard receive can catch.
            if vendor == "Open MPI" and version >= (5,) and (name := _name_in_the_world(group)):
                with suppress(MPI.Exception, NotImplementedError):  # the launcher must support it
                    return MPI.Intracomm.Create_from_group(group, name)
            return self._parent.Create_group(group, _CREATION_TAG)
        finally:
            group.Free()
            everyone.Free()

    def free(self) -> None:
        for comm, _ in self._made:
            comm.Free()
        self._parent, self.whole = MPI.Intracomm(), None
        for kept in (self._made, self._covered, self.to_peer):
            kept.clear()


def _name_in_the_world(group: MPI.Group) -> str | None:
    """Return a name made of a group's world ranks, or None if it spans several jobs."""
    world = MPI.COMM_WORLD.Get_group()
    ranks = group.Translate_ranks(None, world)
    world.Free()
    if MPI.UNDEFINED in ranks:
        return None
    return f"shardplan-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:32]}"


def _takes_pointers_of(platform: str) -> bool:
    """Tell whether MPI supports "cuda" or "rocm" memory, unless the user has forced staging."""
    if os.environ.get("SHARDPLAN_MPI_STAGING", "0") not in ("", "0"):
        return False
    library = ctypes.CDLL(MPI.__file__)
    queries = (getattr(library, name, None) for name in _QUERIES[platform])
    return any(query and query() == 1 for query in queries)


def reads_memory_of(device: Any) -> bool:
    """Tell whether MPI may be given pointers to the memory of a torch device."""
    import torch

    return device.type == "cuda" and _takes_pointers_of("rocm" if torch.version.hip else "cuda")


def _collectives_are_safe(comm: MPI.Comm) -> bool:
    """Tell whether nonblocking collectives can take every rank's arrays. All ranks call this.

    Open MPI supports GPU memory in messages, but not in those collectives.
    """
    if MPI.get_vendor()[0] != "Open MPI":
        return True
    any_direct = np.array([any(map(_takes_pointers_of, _QUERIES))], np.intc)
    comm.Allreduce(MPI.IN_PLACE, any_direct, MPI.MAX)
    return not any_direct[0]


TRANSPORT = Mpi
