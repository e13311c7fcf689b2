"""One rank's share of `shardplan run`."""

import time
from pathlib import Path

import torch
import torch.distributed as dist

from ..autograd import execute
from ..ir.plan import Plan
from .outcome import Outcome
from .values import Values

_IO_COUNTERS = Path("/proc/self/io")


def trial(plan: Plan, device: torch.device) -> Outcome:
    values = Values(plan.tensors[0], dist.get_rank(), device)
    inputs = values.inputs()
    # The first run lowers the plan, and is the one that is checked.
    checked, wrong = values.check(execute(plan, inputs, check=True))
    countable = device.type == "cpu" and _IO_COUNTERS.exists()

    dist.barrier()
    sent, started = bytes_written() if countable else 0, time.perf_counter()
    execute(plan, inputs, check=False)
    if device.type == "cuda":
        torch.cuda.synchronize()
    seconds = torch.tensor(time.perf_counter() - started, device=device)
    sent = bytes_written() - sent if countable else 0

    counts = torch.tensor([checked, wrong, sent], device=device)
    dist.all_reduce(counts)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    checked, wrong, sent = counts.tolist()
    return Outcome(
        ranks=dist.get_world_size(),
        backend=str(dist.get_backend()),
        checked_values=checked,
        wrong_values=wrong,
        predicted_bytes=plan.cost.total_bytes,
        measured_bytes=sent if countable else None,
        measured_seconds=float(seconds),
    )


def bytes_written() -> int:
    """What the kernel has seen this process write, to sockets too."""
    counters = dict(line.split(": ") for line in _IO_COUNTERS.read_text().splitlines())
    return int(counters["wchar"])
