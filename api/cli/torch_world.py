"""Runs a job as one rank of a torch process group."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..executor.groups import Group, member_of
from ..executor.libraries.ndarrays import Array
from ..ir.dtypes import Reduction
from ..ir.errors import ShardplanError
from .world import World

_TIMEOUT = timedelta(minutes=5)


class TorchWorld:
    def __init__(self, device: torch.device) -> None:
        self.group: Group = member_of(None)
        self.device: Any = device

    def barrier(self) -> None:
        dist.barrier()

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def all_reduce(self, values: Array, op: Reduction) -> Array:
        tensor = torch.tensor(values, device=self.device)
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        return tensor.cpu().numpy()


def as_rank(
    job: Callable[[World], Any],
    device_type: str,
    rendezvous: str,
    rank: int,
    ranks: int,
    local_rank: int,
) -> Any:
    on_gpu = device_type == "cuda"
    if on_gpu and local_rank >= torch.cuda.device_count():
        raise ShardplanError(
            f"--device cuda needs a GPU for each local rank, but torch sees "
            f"{torch.cuda.device_count()}; use fewer ranks, or --device cpu."
        )
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    backend, device_id = ("nccl", device) if on_gpu else ("gloo", None)
    dist.init_process_group(backend, rendezvous, _TIMEOUT, ranks, rank, device_id=device_id)
    result = job(TorchWorld(device))
    dist.barrier()
    dist.destroy_process_group()
    return result
