"""Publishes and pulls a model of which 1% has changed, as a delta and whole, over a slow link.

Run it on two hosts of one rank each:

    python benchmarks/rig.py --ranks-per-host 1 --rate 100mbit -- python benchmarks/race_delta.py
"""

import os
import statistics
import time

import psutil
import torch
import torch.distributed as dist
from race_sync import weights
from timing import say

import shardplan as sp

CHANGED, LAPS = 0.01, 3


def step(tensors):
    """Move some weights by one unit in the last place, as a small learning rate does."""
    for tensor in tensors.values():
        bits = tensor.view(torch.int16).view(-1)
        places = torch.randint(len(bits), (round(len(bits) * CHANGED),))
        bits[places] += 2 * torch.randint(2, places.shape, dtype=torch.int16) - 1


def received():
    return sum(link.bytes_recv for link in psutil.net_io_counters(pernic=True).values())


def race(tensors, own, delta):
    """Return the median seconds of a version, and its bytes on the link."""
    is_trainer, results = dist.get_rank() == 0, []
    dst = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    if is_trainer:
        end = sp.Publisher(tensors, f"{os.environ['MASTER_ADDR']}:0", own, token="x", delta=delta)
    dist.broadcast_object_list(address := [end.address if is_trainer else None])
    with end if is_trainer else sp.Subscriber(dst, address[0], own, token="x") as end:
        for _ in range(LAPS + 1 if delta else 2):
            step(tensors)  # both ranks make the same step, so that the server can check
            dist.barrier()
            started, before = time.perf_counter(), received()
            end.publish() if is_trainer else end.pull()
            dist.barrier()
            results.append((time.perf_counter() - started, received() - before))
            assert is_trainer or all(dst[name].equal(tensors[name]) for name in dst)
    dist.broadcast_object_list(results, 1)
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]


def main():
    torch.manual_seed(0)
    tensors = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape, _ in weights()}
    own = dist.new_subgroups(1)[0]
    (whole, size), (seconds, delta) = (race(tensors, own, delta) for delta in (False, True))
    say(
        f"| {sum(t.nbytes for t in tensors.values()) / 2**20:.0f} MiB | Seconds | MiB on the link |"
    )
    say(f"|-|-:|-:|\n| Whole | {whole:.2f} | {size / 2**20:.1f} |")
    say(f"| Delta | {seconds:.2f} | {delta / 2**20:.2f} |")
    say(
        f"\nA delta is {whole / seconds:.1f} times as fast, with 1/{size / delta:.0f} of the bytes."
    )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
