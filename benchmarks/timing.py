"""What the benchmarks share: local ranks, and a race that noise treats evenly."""

import logging
import os
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp


def on_local_ranks(ranks, main, *arguments):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        mp.spawn(as_rank, (ranks, rendezvous, main, arguments), nprocs=ranks)


def as_rank(rank, ranks, rendezvous, main, arguments):
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=5), ranks, rank)
    main(*arguments)
    dist.barrier()
    dist.destroy_process_group()


def race(runners, laps, calls=3):
    """Each runner's median seconds a call. They take turns, and the slowest rank counts.

    A runner is a context manager factory that yields the function to time.
    """
    seconds = torch.zeros(len(runners), laps, calls, dtype=torch.float64)
    for lap in range(laps):
        for number, runner in enumerate(runners.values()):
            with runner() as call:
                call()
                for repeat in range(calls):
                    dist.barrier()
                    started = time.perf_counter()
                    call()
                    seconds[number, lap, repeat] = time.perf_counter() - started
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(runners, map(statistics.median, seconds.flatten(1).tolist()), strict=True))


def say(text=""):
    if dist.get_rank() == 0:
        print(text, flush=True)
