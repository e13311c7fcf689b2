"""Runs a job as one rank of a torch process group."""

from collections.abc import Callable, Sequence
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
from .world import GLOO_AS_NCCL, World

_TIMEOUT = timedelta(minutes=5)
# The type of device for each backend that does not run on the host.
_ACCELERATORS = {"nccl": "cuda"}


class TorchWorld:
    def __init__(self, device: torch.device) -> None:
        self.group = member_of(None)
        self.device: Any = device

    def with_groups(self, axes: Sequence[Groups]) -> Communicator:
        if dist.get_backend() == "gloo":
            return self.group
        created = []
        for axis in axes:
            groups, own = [tuple(sorted(group)) for group in axis], None
            if len(groups[0]) < self.group.size:
                for members in groups:
                    group = dist.new_group(members, _TIMEOUT)
                    own = group if self.group.rank in members else own
                created.append(Axis(groups, own))
        return with_axes(self.group, created)

    def barrier(self) -> None:
        dist.barrier()

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()

    def all_reduce(self, values: Array, op: Reduction) -> Array:
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        return tensor.cpu().numpy()


def as_rank(
    job: Callable[[World], Any],
    backend: str,
    rendezvous: str,
    rank: int,
    ranks: int,
    local_rank: int,
) -> Any:
    gpu = _claim_gpu(_ACCELERATORS[backend], local_rank) if backend in _ACCELERATORS else None
    if backend == GLOO_AS_NCCL:
        dist.Backend.register_backend(backend, dist.ProcessGroupGloo, devices=["cpu"])
    dist.init_process_group(backend, rendezvous, _TIMEOUT, ranks, rank, device_id=gpu)
    result = job(TorchWorld(gpu or torch.device("cpu")))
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
