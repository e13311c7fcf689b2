"""Says whether the weights of a trainer and of its servers fit in their GPUs."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.dtypes import DTYPES
from ..ir.geometry.columns import Ints
from ..ir.plan import Plan
from .sync import Sync

GPU_MEMORY = {"a100": 80, "ethernet": 80, "h100": 80, "h200": 140, "b200": 179, "gb200": 185}
"""The memory of each preset's GPU, to the nearest GiB."""
USABLE = 0.9
"""The share of a GPU that weights and buffers may fill."""


class Memory(NamedTuple):
    """The bytes on the fullest GPU of one side. `fits` is None if the GPU's size is not known."""

    gpus: int
    weight_bytes: int
    peak_bytes: int
    """With the buffers of the sync, and the other side's weights where both share a GPU."""
    gpu_bytes: int | None
    fits: bool | None


def memory_of(sync: Sync, buffer_bytes: int = 0) -> tuple[Memory, Memory]:
    """Return the memory of the trainer and that of the servers."""
    capacity = sync.gpu_memory
    if capacity is None and isinstance(sync.cluster, str):
        capacity = GPU_MEMORY.get(sync.cluster.lower(), 0) * 2**30 or None
    held, served = sync.weight_bytes
    quantized = (end for end, _ in sync.tensors.values() if DTYPES[end.dtype].size == 1)
    both = held + served + sync.bytes_by_rank(quantized)

    def of_side(ranks: Sequence[int], own: Ints) -> Memory:
        peak = int(both[list(ranks)].max()) + buffer_bytes
        fits = None if capacity is None else peak <= USABLE * capacity
        return Memory(len(ranks), int(own.max()), peak, capacity, fits)

    return of_side(sync.trainers, held), of_side(sync.servers, served)


def fits(sync: Sync, buffer_bytes: int = 0) -> bool | None:
    """Tell whether both sides fit, or return None if the GPU's size is not known."""
    trainer, servers = memory_of(sync, buffer_bytes)
    return trainer.fits and servers.fits


def buffers_of(plan: Plan) -> int:
    """Return the most that a plan's scratch and NCCL's buffers take on one GPU."""
    return plan.cost.scratch_bytes + plan.cost.connection_bytes
