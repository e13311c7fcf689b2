"""Times `wait()` after the caller has slept through a started transfer, on 4 local ranks."""

import statistics
import time

import torch
import torch.distributed as dist
from timing import on_local_ranks, say

import shardplan as sp

RANKS, TENSORS, SIDE, LAPS = 4, 16, 2048, 7


def timed(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main():
    ends = [sp.Layout((SIDE, SIDE), sp.Mesh((RANKS,)), text) for text in ("S(0)", "S(1)")]
    src, dst = (
        {f"w{n}": (torch.ones(end.local_shape(dist.get_rank())), end) for n in range(TENSORS)}
        for end in ends
    )
    transfer = sp.Transfer(src, dst, memory_limit="16MiB")
    transfer.run()
    laps = []
    for _ in range(LAPS):
        dist.barrier()
        blocking = timed(transfer.run)
        dist.barrier()
        started = time.perf_counter()
        handle = transfer.start()
        starting = time.perf_counter() - started
        time.sleep(2 * blocking)
        laps.append([blocking, starting, timed(handle.wait)])
    slowest = torch.tensor(laps)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    blocking, starting, waiting = (1e3 * statistics.median(own) for own in slowest.T.tolist())
    phases = max(step.start + step.rounds for step in transfer.plan.steps)
    say("| Phases | `run()`, ms | `start()`, ms | `wait()`, ms | `wait()` / `run()` |")
    say("|-:|-:|-:|-:|-:|")
    say(
        f"| {phases} | {blocking:.0f} | {starting:.1f} | {waiting:.2f} | {waiting / blocking:.4f} |"
    )


if __name__ == "__main__":
    on_local_ranks(RANKS, main)
