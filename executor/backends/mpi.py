"""The transport on mpi4py, for arrays in host memory."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from mpi4py import MPI

from ...ir.errors import ShardplanError
from ...ir.kinds import Kind
from ..collectives import Natives
from ..libraries import Library
from ..libraries.ndarrays import Array
from ..run import Wait
from .numpy_arrays import NumpyArrays
from .pool import Pool

# MPI's own sums measured slower, need memory of their own, and add in another order.
NATIVE_KINDS: frozenset[Kind] = frozenset(
    {"all_gather", "all_to_all", "broadcast", "gather", "scatter"}
)
# The highest tags that every MPI accepts.
_DATA_TAG, _NOTES_TAG = 32766, 32767
# Before MPI 4, a count is a 32-bit integer.
_MOST_BYTES = 2**30


@cache
def _keyval() -> int:
    return MPI.Comm.Create_keyval()


def on_communicator(comm: MPI.Comm) -> "Mpi | None":
    """Python may wrap one communicator many times, so its backend is kept inside MPI."""
    if comm == MPI.COMM_NULL:
        return None
    if comm.Is_inter():
        raise ShardplanError("The group is an intercommunicator; pass the result of its Merge().")
    backend = comm.Get_attr(_keyval())
    if not isinstance(backend, Mpi):
        backend = Mpi(comm)
        comm.Set_attr(_keyval(), backend)
    return backend


class Mpi(NumpyArrays):
    name = "MPI"
    device: Any = "cpu"
    failures: tuple[type[Exception], ...] = (MPI.Exception,)
    pool: Pool[Array] = Pool()

    def __init__(self, comm: MPI.Comm) -> None:
        self.comm = MPI.Intracomm(comm)
        # Only MPI 4's collectives take counts and offsets of any size.
        kinds = NATIVE_KINDS if MPI.Get_version() >= (4, 0) else frozenset()
        self.natives = Natives(kinds, self.size(), uneven=True)

    def rank(self) -> int:
        return self.comm.Get_rank()

    def size(self) -> int:
        return self.comm.Get_size()

    def serving(self, library: Library) -> "Mpi":
        if library is self.library:
            return self
        twin = copy.copy(self)
        twin.library = library
        return twin

    def connect(self, participants: Sequence[int]) -> None:
        """Any two ranks of a communicator can talk."""

    def post(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        requests = []
        for peer, flat, sends in batch:
            raw, start = flat.view(np.uint8), self.comm.Isend if sends else self.comm.Irecv
            for offset in range(0, len(raw), _MOST_BYTES):
                requests.append(
                    start([raw[offset : offset + _MOST_BYTES], MPI.BYTE], peer, _DATA_TAG)
                )
        return lambda: MPI.Request.Waitall(requests)

    def post_together(self, batch: Sequence[tuple[int, Array, bool]]) -> Wait:
        sides = (
            self._by_peer({peer: flat for peer, flat, sends in batch if sends == way})
            for way in (True, False)
        )
        return self.comm.Ialltoallv(*sides).Wait

    def _by_peer(self, flats: dict[int, Array]) -> Any:
        """Messages stay where they lie, at offsets from the lowest address among them."""
        counts, offsets = [0] * self.size(), [0] * self.size()
        if not flats:
            return [np.empty(1, np.uint8), (counts, offsets), MPI.BYTE]
        addresses = {peer: flat.ctypes.data for peer, flat in flats.items()}
        lowest = min(addresses.values())
        for peer, flat in flats.items():
            counts[peer], offsets[peer] = flat.nbytes, addresses[peer] - lowest
        span = max(map(sum, zip(counts, offsets, strict=True)))
        return [MPI.buffer.fromaddress(lowest, span), (counts, offsets), MPI.BYTE]

    def collective(
        self, kind: Kind, source: Array, target: Array, root: int, counts: Sequence[int]
    ) -> Wait:
        raw = target.view(np.uint8)
        if kind == "broadcast":
            return self.comm.Ibcast([raw, MPI.BYTE], root).Wait
        sizes = [count * target.itemsize for count in counts]
        return self.comm.Iallgatherv(MPI.IN_PLACE, [raw, sizes, MPI.BYTE]).Wait

    def tell(self, peers: Sequence[int], data: bytes) -> None:
        MPI.Request.Waitall([self.comm.Isend(data, peer, _NOTES_TAG) for peer in peers])

    def hear(self, peer: int, size: int) -> bytes:
        note = bytearray(size)
        self.comm.Recv(note, peer, _NOTES_TAG)
        return bytes(note)
