"""Defines what `run` and `calibrate` need from their ranks, and implements it for MPI."""

import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..executor import Communicator, member_of
from ..executor.arrays.numpy import Array
from ..ir.dtypes import Reduction
from ..ir.routing import Groups
from ..views import require

GLOO_AS_NCCL = "gloo_as_nccl"
"""gloo registered under another name, so that the executor makes the calls that NCCL would get."""


class World:
    """All ranks of the command. Barriers and sums bypass shardplan, so that they can check it."""

    group: Communicator
    device: Any = "cpu"

    def with_groups(self, axes: Sequence[Groups]) -> Communicator:
        """Return a communicator with these process groups, if the backend gains from them.

        Every rank calls this.
        """
        return self.group

    def synchronize(self) -> None:
        """Wait for the work that is queued on this rank's device."""

    def barrier(self) -> None:
        raise NotImplementedError

    def all_reduce(self, values: Array, op: Reduction) -> Array:
        raise NotImplementedError


Task = Callable[[World], Any]
"""A function that every rank runs. It returns the same JSON value on all of them."""


def load_mpi() -> Any:
    return require("mpi4py.MPI", "mpi", "Running under mpiexec")


class MpiWorld(World):
    """The ranks that mpiexec started."""

    def __init__(self) -> None:
        self.comm = load_mpi().COMM_WORLD
        self.group = member_of(self.comm)

    def barrier(self) -> None:
        self.comm.Barrier()

    def all_reduce(self, values: Array, op: Reduction) -> Array:
        result = np.empty_like(values)
        name = "PROD" if op == "product" else op.upper()
        self.comm.Allreduce(values, result, getattr(load_mpi(), name))
        return result

    def run(self, task: Task) -> Any:
        try:
            return task(self)
        except Exception:
            # MPI has no timeout, so the other ranks would wait for this one forever.
            traceback.print_exc()
            self.comm.Abort(1)


def slowest_seconds(world: World, action: Callable[[], object], repeats: int) -> float:
    """Time an action after a warm-up, and return the median of the slowest rank's times."""
    seconds = []
    for _ in range(repeats + 1):
        world.barrier()
        started = time.perf_counter()
        action()
        world.synchronize()
        seconds.append(time.perf_counter() - started)
    return float(np.median(world.all_reduce(np.array(seconds[1:]), "max")))
