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


def on_local_ranks(ranks, main, *arguments, backend="gloo"):
    """The backend "other" is gloo under another name, which gets the calls that NCCL would."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        mp.spawn(as_rank, (ranks, rendezvous, backend, main, arguments), nprocs=ranks)


def as_rank(rank, ranks, rendezvous, backend, main, arguments):
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    device = None
    if backend == "other":
        dist.Backend.register_backend(backend, dist.ProcessGroupGloo, devices=["cpu"])
    elif backend == "nccl":
        if torch.cuda.device_count() < ranks:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, rendezvous, timedelta(minutes=5), ranks, rank, device_id=device
    )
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
    seconds = seconds.to(dist.group.WORLD.bound_device_id or "cpu")
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(runners, map(statistics.median, seconds.flatten(1).tolist()), strict=True))


def say(text=""):
    if dist.get_rank() == 0:
        print(text, flush=True)
