"""What a job needs of the ranks that it runs on, apart from the code that it tries out."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ..executor import Communicator
from ..executor.arrays.numpy import Array
from ..ir.dtypes import Reduction
from ..ir.routing import Groups

GLOO_AS_NCCL = "gloo_as_nccl"
"""gloo under another name, which gets the calls that NCCL would."""


class World(Protocol):
    group: Communicator
    device: Any

    def with_groups(self, axes: Sequence[Groups]) -> Communicator:
        """Create process groups where the backend gains from them. Every rank calls this."""

    def barrier(self) -> None: ...

    def synchronize(self) -> None:
        """Wait for this rank's device."""

    def all_reduce(self, values: Array, op: Reduction) -> Array: ...


def slowest_seconds(world: World, action: Callable[[], object], repeats: int) -> float:
    """Return the median, over repeats that follow a warm-up, of the slowest rank's time."""
    seconds = []
    for _ in range(repeats + 1):
        world.barrier()
        started = time.perf_counter()
        action()
        world.synchronize()
        seconds.append(time.perf_counter() - started)
    return float(np.median(world.all_reduce(np.array(seconds[1:]), "max")))
