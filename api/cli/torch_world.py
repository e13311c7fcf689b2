"""Runs a task as one rank of a torch process group."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..executor import Communicator, member_of
from ..executor.arrays.numpy import Array
from ..executor.transports.torch_distributed import Axis
from ..ir.dtypes import Reduction
from ..ir.errors import ShardplanError
from ..ir.routing import Groups
from ..pytorch.dtensor.mesh_groups import with_axes
from .world import GLOO_AS_NCCL, Task, World

_TIMEOUT = timedelta(minutes=5)
# The type of device for each backend that does not run on the host.
_ACCELERATORS = {"nccl": "cuda"}


class TorchWorld(World):
    """The ranks of torch's default process group."""

    def __init__(self, device: torch.device) -> None:
        self.group = member_of(None)
        self.device = device

    def with_groups(self, axes: Sequence[Groups]) -> Communicator:
        if dist.get_backend() == "gloo":
            return self.group
        created = []
        for axis in axes:
            groups, mine = [tuple(sorted(group)) for group in axis], None
            if len(groups[0]) < self.group.size:
                for members in groups:
                    group = dist.new_group(members, _TIMEOUT)
                    mine = group if self.group.rank in members else mine
                created.append(Axis(groups, mine))
        return with_axes(self.group, created)

    def barrier(self) -> None:
        dist.barrier()

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def all_reduce(self, values: Array, op: Reduction) -> Array:
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        return tensor.cpu().numpy()


def run_as_rank(
    task: Task, backend: str, rendezvous: str, rank: int, ranks: int, local_rank: int
) -> Any:
    """Join the default process group, run a task in it, and destroy the group."""
    gpu = _claim_gpu(_ACCELERATORS[backend], local_rank) if backend in _ACCELERATORS else None
    if backend == GLOO_AS_NCCL:
        dist.Backend.register_backend(backend, dist.ProcessGroupGloo, devices=["cpu"])
    dist.init_process_group(backend, rendezvous, _TIMEOUT, ranks, rank, device_id=gpu)
    result = task(TorchWorld(gpu or torch.device("cpu")))
    dist.barrier()
    dist.destroy_process_group()
    return result


def _claim_gpu(kind: str, local_rank: int) -> torch.device:
    """Make this rank's GPU the current one, and return it."""
    gpus = torch.get_device_module(kind)
    if local_rank >= gpus.device_count():
        raise ShardplanError(
            f"--device cuda needs a GPU for each local rank, but torch sees "
            f"{gpus.device_count()}; use fewer ranks, or --device cpu."
        )
    device = torch.device(kind, local_rank)
    gpus.set_device(device)
    return device
