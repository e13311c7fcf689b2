"""The transport on mpi4py. This class moves host memory, and `mpi_device.py` a GPU's."""

import hashlib
import sys
import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
from mpi4py import MPI

from ...ir.errors import ShardplanError
from ...ir.kinds import Kind
from ..lowering.capabilities import Capabilities
from ..lowering.program import Collective
from .mpi_private import PrivateComms, freed
from .mpi_support import collectives_are_safe
from .transport import NOT_A_MEMBER, Posting, Transport, Wait

# MPI's own sums measured slower, need memory of their own, and add in another order.
_NATIVE_KINDS: frozenset[Kind] = frozenset(
    {"all_gather", "all_to_all", "broadcast", "gather", "scatter"}
)
_CONFIRM_TAG, _DATA_TAG, _CHECK_TAG = range(3)
# Before MPI 4, a count is a 32-bit integer.
_LARGEST_COUNT = 2**31 - 1


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_on_free)


def _on_free(comm: MPI.Comm, keyval: int, state: dict[str, Any]) -> None:
    if "communicator" in state and not MPI.Is_finalized():
        state["communicator"].close()


class Mpi(Transport):
    name = "MPI"
    failures = (MPI.Exception,)
    most_bytes = 2**30
    """The size of the longest message."""

    # Free() turns a communicator into COMM_NULL, as which it looks like that of a non-member.
    _seen: ClassVar[WeakValueDictionary[int, MPI.Comm]] = WeakValueDictionary()

    def __init__(self, group: MPI.Comm) -> None:
        super().__init__(group)
        self.comms = PrivateComms(group)
        self.rank, self.size = group.Get_rank(), group.Get_size()
        self._unanswered: list[MPI.Request] = []
        """Sends that no peer may ever take. They keep their buffers alive."""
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
            group = group._mpi_comm  # noqa: SLF001, RUF100 (nvmath has no public accessor)
        if id(group) not in cls._seen:
            if not group:
                return NOT_A_MEMBER
            if group.Is_inter():
                raise ShardplanError(
                    "The group is an intercommunicator; pass the result of its Merge()."
                )
            cls._seen[id(group)] = group
        elif not group:
            raise freed()
        return group

    @classmethod
    def state_of(cls, group: MPI.Comm) -> dict[str, Any]:
        """Keep the state inside MPI, since Python may wrap one communicator many times."""
        state = group.Get_attr(_keyval())
        if not isinstance(state, dict):
            state = {}
            group.Set_attr(_keyval(), state)
        return state

    def on(self, device: Any) -> Transport:
        if device is None or str(device) == "cpu":
            return self
        if device not in self._by_device:
            from .mpi_device import MpiOnDevice, reads_memory_of  # loads torch

            self._by_device[device] = MpiOnDevice(self, device, direct=reads_memory_of(device))
        return self._by_device[device]

    def meet(self, participants: Sequence[int]) -> None:
        if self.comms.whole is not None:
            return
        self.comms.cover(participants)
        # Collectives need all ranks, so none has been made before this.
        if self.comms.whole is not None and not collectives_are_safe(self.comms.whole):
            self.capabilities = self.capabilities.without_collectives

    def connect(self, group: int, participants: Sequence[int]) -> None:
        self.meet(participants)

    def close(self) -> None:
        self.comms.free()

    def confirm(self, name: str, peers: Sequence[int], seconds: float) -> bool:
        """Send each peer a hash of the name. MPI has no timeouts, so the answers are polled."""
        if not self.comms.to_peer:
            raise freed()
        own = np.frombuffer(hashlib.sha256(name.encode()).digest(), np.uint8)
        theirs = np.zeros((len(peers), len(own)), np.uint8)
        ways = [self.comms.to_peer[peer] for peer in peers]
        sends = [comm.Isend(own, place, _CONFIRM_TAG) for comm, place in ways]
        pairs = zip(theirs, ways, strict=True)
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
        return bool((theirs == own).all())

    def post(self, group: int, messages: Posting, *, check: bool = False) -> Wait:
        requests, tag, most = [], _CHECK_TAG if check else _DATA_TAG, self.most_bytes
        for peer, flat, sends in messages:
            comm, place = self.comms.to_peer[peer]
            start, name = (comm.Isend, "Isend") if sends else (comm.Irecv, "Irecv")
            for part in (flat,) if flat.nbytes <= most else _cut(MPI.buffer(flat), most):
                self.calls[name] += 1
                requests.append(start((part, MPI.BYTE), place, tag))
        return partial(MPI.Request.Waitall, requests)

    def collective(self, call: Collective, source: Any, target: Any) -> Wait:
        return self.collective_on_bytes(
            call, MPI.buffer(source), MPI.buffer(target), target.itemsize
        )

    def collective_on_bytes(
        self, call: Collective, sent: MPI.buffer, received: MPI.buffer, width: int
    ) -> Wait:
        """Start a collective whose elements have `width` bytes."""

        def in_bytes(*lists: Sequence[int]) -> tuple[list[int], ...]:
            return tuple([number * width for number in own] for own in lists)

        if call.kind == "broadcast":
            return self._call("Ibcast", [received, MPI.BYTE], call.root)
        if call.kind == "all_gather":
            is_in_place = 0 <= sent.address - received.address < len(received)
            own = MPI.IN_PLACE if is_in_place and len(sent) else [sent, MPI.BYTE]
            return self._call(
                "Iallgatherv", own, [received, *in_bytes(call.target_counts), MPI.BYTE]
            )
        return self._call(
            "Ialltoallv",
            [sent, in_bytes(call.source_counts, call.source_offsets), MPI.BYTE],
            [received, in_bytes(call.target_counts, call.target_offsets), MPI.BYTE],
        )

    def _call(self, name: str, *arguments: Any) -> Wait:
        self.calls[name] += 1
        request: MPI.Request = getattr(self.comms.whole, name)(*arguments)
        return request.Wait


def _cut(raw: MPI.buffer, most: int) -> list[MPI.buffer]:
    return [raw[offset : offset + most] for offset in range(0, len(raw), most)]


TRANSPORT = Mpi
