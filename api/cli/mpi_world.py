"""Runs a job as one of the ranks that mpiexec started."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ..executor import Communicator, member_of
from ..executor.arrays.numpy import Array
from ..ir.dtypes import Reduction
from ..ir.routing import Groups
from .world import World

_OPS = {"sum": MPI.SUM, "max": MPI.MAX, "min": MPI.MIN, "product": MPI.PROD}


class MpiWorld:
    device: Any = "cpu"

    def __init__(self) -> None:
        self.group = member_of(MPI.COMM_WORLD)

    def with_groups(self, axes: Sequence[Groups]) -> Communicator:
        return self.group

    def barrier(self) -> None:
        MPI.COMM_WORLD.Barrier()

    def synchronize(self) -> None:
        """The host is the device."""

    def all_reduce(self, values: Array, op: Reduction) -> Array:
        result = np.empty_like(values)
        MPI.COMM_WORLD.Allreduce(values, result, _OPS[op])
        return result


def as_rank(job: Callable[[World], Any]) -> Any:
    try:
        return job(MpiWorld())
    except Exception:
        # MPI has no timeout, so the other ranks would wait for this one for ever.
        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)
