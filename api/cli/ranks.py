"""Runs a job as one rank of a process group."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from ..ir.errors import ShardplanError

Result = TypeVar("Result")
_TIMEOUT = timedelta(minutes=5)


def as_rank(
    job: Callable[[torch.device], Result],
    device_type: str,
    rendezvous: str,
    rank: int,
    ranks: int,
    local_rank: int,
) -> Result:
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
    result = job(device)
    dist.barrier()
    dist.destroy_process_group()
    return result
