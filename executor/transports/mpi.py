"""The transport on mpi4py, for arrays in host memory."""

import hashlib
import sys
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI

from ...ir.errors import ShardplanError
from ...ir.kinds import Kind
from ..arrays.numpy import Array
from ..lowering.capabilities import Capabilities
from ..lowering.program import Collective
from .transport import NOT_A_MEMBER, Posting, Transport, Wait

# MPI's own sums measured slower, need memory of their own, and add in another order.
_NATIVE_KINDS: frozenset[Kind] = frozenset(
    {"all_gather", "all_to_all", "broadcast", "gather", "scatter"}
)
# The highest tags that every MPI accepts.
_CONFIRM_TAG, _DATA_TAG, _CHECK_TAG = 32765, 32766, 32767


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()


class Mpi(Transport):
    name = "MPI"
    failures = (MPI.Exception,)
    # Before MPI 4, a count is a 32-bit integer.
    most_bytes = 2**30

    def __init__(self, group: MPI.Comm) -> None:
        super().__init__(group)
        self.comm = MPI.Intracomm(group)
        self.rank, self.size = group.Get_rank(), group.Get_size()
        self._unanswered: list[MPI.Request] = []
        """Sends that no peer may ever take. They keep their buffers alive."""
        # Only MPI 4's collectives take counts of any size, and two ranks gain nothing from them.
        native = {0} if MPI.Get_version() >= (4, 0) and self.size > 2 else set()
        self.capabilities = Capabilities(
            [range(self.size)],
            native=native,
            kinds=_NATIVE_KINDS,
            takes_offsets=True,
            simple_only=True,
        )
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self.progress = "in a thread"

    @classmethod
    def resolve(cls, group: Any) -> Any:
        if group is None:
            return MPI.COMM_WORLD if MPI.Is_initialized() else None
        nvmath = sys.modules.get("nvmath.distributed.process_group")
        if nvmath and isinstance(group, nvmath.MPIProcessGroup):
            group = group._mpi_comm  # it has no public way to its communicator
        if not isinstance(group, MPI.Comm):
            return None
        if group == MPI.COMM_NULL:
            return NOT_A_MEMBER
        if group.Is_inter():
            raise ShardplanError(
                "The group is an intercommunicator; pass the result of its Merge()."
            )
        return group

    @classmethod
    def state_of(cls, group: MPI.Comm) -> dict[str, Any]:
        """Keep the state inside MPI, since Python may wrap one communicator many times."""
        state = group.Get_attr(_keyval())
        if not isinstance(state, dict):
            state = {}
            group.Set_attr(_keyval(), state)
        return state

    def confirm(self, name: str, peers: Sequence[int], seconds: float) -> bool:
        """Send each peer a hash of the name. MPI has no timeouts, so the answers are polled."""
        own = np.frombuffer(hashlib.sha256(name.encode()).digest(), np.uint8)
        theirs = np.zeros((len(peers), len(own)), np.uint8)
        sends = [self.comm.Isend(own, peer, _CONFIRM_TAG) for peer in peers]
        pairs = zip(theirs, peers, strict=True)
        receives = [self.comm.Irecv(row, peer, _CONFIRM_TAG) for row, peer in pairs]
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
            raw, name = flat.view(np.uint8), "Isend" if sends else "Irecv"
            for offset in range(0, len(raw), most):
                requests.append(
                    self._call(name, [raw[offset : offset + most], MPI.BYTE], peer, tag)
                )
        return lambda: MPI.Request.Waitall(requests)

    def collective(self, call: Collective, source: Array, target: Array) -> Wait:
        def in_bytes(*lists: Sequence[int]) -> tuple[list[int], ...]:
            return tuple([number * target.itemsize for number in own] for own in lists)

        sent, received = source.view(np.uint8), target.view(np.uint8)
        if call.kind == "broadcast":
            return self._call("Ibcast", [received, MPI.BYTE], call.root).Wait
        if call.kind == "all_gather":
            assert call.source and call.target
            own = MPI.IN_PLACE if call.source.memory == call.target.memory else [sent, MPI.BYTE]
            return self._call(
                "Iallgatherv", own, [received, *in_bytes(call.target_counts), MPI.BYTE]
            ).Wait
        return self._call(
            "Ialltoallv",
            [sent, in_bytes(call.source_counts, call.source_offsets), MPI.BYTE],
            [received, in_bytes(call.target_counts, call.target_offsets), MPI.BYTE],
        ).Wait

    def _call(self, name: str, *arguments: Any) -> MPI.Request:
        self.calls[name] += 1
        request: MPI.Request = getattr(self.comm, name)(*arguments)
        return request


TRANSPORT = Mpi
