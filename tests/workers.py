"""Pools of real ranks, which tests share."""

import gc
import math
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from multiprocessing.connection import wait
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

import shardplan as sp

from oracle import numpy_dtype

WORLD = 8
TIMEOUT = 60
# Loaded once, before the ranks fork. After torch, ml_dtypes alone would cost each rank a second.
PRELOADED = [
    "ml_dtypes",
    "networkx",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "shardplan.cli",
    "shardplan.collectives",
    "shardplan.pytorch.dtensor.patching",
    "shardplan.pytorch.dtensor.redistribution",
    "pytest",
    "hypothesis",
]
# The pools of all fixtures, so that idle ones can be stopped.
POOLS = []


class Workers:
    world = WORLD

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.init_process_group("gloo", rendezvous, timeout, WORLD, rank)

    def __init__(self):
        self.processes, self.pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
        self.folder = tempfile.TemporaryDirectory()
        rendezvous = Path(self.folder.name, "rendezvous").as_uri()
        for rank in range(self.world):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=serve, args=(theirs, self.join, rendezvous, rank), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes, self.pipes = [], []

    def count_threads(self):
        """Those of the first rank, or 0 if it is not running or the system does not tell."""
        return sum(len([*Path(f"/proc/{one.pid}/task").glob("*")]) for one in self.processes[:1])

    def close(self):
        """Stop the ranks. A killed process saves no coverage, so they are first asked to."""
        for pipe in self.pipes if "COVERAGE_PROCESS_CONFIG" in os.environ else ():
            with suppress(OSError):  # some tests leave a rank dead or frozen
                pipe.send((save_coverage, ()))
                pipe.poll(10)
        self.stop()

    def run(self, function, *arguments, timeout=TIMEOUT):
        """Each rank's result of `function(rank, *arguments)`."""
        if not self.processes:
            self.start()
        results = {}
        try:
            for pipe in self.pipes:
                pipe.send((function, arguments))
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, timeout)
                assert ready, f"ranks {list(map(self.pipes.index, waiting))} timed out"
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    assert not failure, f"rank {self.pipes.index(pipe)}: {failure}"
        except BaseException:
            self.stop()  # the group is unusable after a rank has dropped out
            raise
        return [results[pipe] for pipe in self.pipes]

    def execute(self, plan, inputs, strided=False):
        """As `simulate`, on gloo. If `strided`, neither input nor output is contiguous."""
        results = self.run(execute_arrays, plan.to_json(), inputs, strided)
        return {rank: result for rank, result in enumerate(results) if result is not None}


class Job(Workers):
    """A gloo world of any size."""

    def __init__(self, world, patience=1):
        super().__init__()
        self.world, self.join = world, partial(join_world, world, patience)


def join_world(world, patience, rendezvous, rank, timeout):
    dist.init_process_group("gloo", rendezvous, timeout * patience, world, rank)


class NcclPathWorkers(Workers):
    """gloo under another name, which gets the calls that NCCL would."""

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
        dist.init_process_group("other", rendezvous, timeout, WORLD, rank)


def pooled(pool):
    """The body of a pool's fixture. The ranks start on first use."""
    POOLS.append(pool)
    with pool:
        yield pool
    POOLS.remove(pool)


def eventually(condition):
    """Wait for something that another thread or process does."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def save_coverage(rank):
    sys.modules["coverage"].Coverage.current().save()


def serve(pipe, join, rendezvous, rank):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    join(rendezvous, rank, timedelta(seconds=TIMEOUT))
    answer(pipe, rank)


def answer(pipe, rank):
    gc.freeze()
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((None, function(rank, *arguments)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


@cache
def subgroup(*ranks):
    return dist.new_group(list(ranks), timedelta(seconds=TIMEOUT))


@cache
def device_mesh(shape, device="cpu", flattened=()):
    """A mesh on the first ranks, with axes a, b and c. Every rank must ask for it."""
    grid, names = torch.arange(math.prod(shape)).view(shape), tuple("abc"[: len(shape)])
    mesh = DeviceMesh(device, grid, mesh_dim_names=names)
    if flattened:
        mesh[flattened]._flatten()
    return mesh


def each(function, shards):
    if isinstance(shards, list):
        return list(map(function, shards))
    return None if shards is None else function(shards)


def raw_bytes(tensor):
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def to_torch(array):
    tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
    raw_bytes(tensor).numpy()[:] = np.frombuffer(array.tobytes(), np.uint8)
    return tensor


def to_numpy(tensor):
    dtype = numpy_dtype(str(tensor.dtype).removeprefix("torch."))
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return np.frombuffer(raw_bytes(packed).numpy().tobytes(), dtype).reshape(tensor.shape)


def scattered_empty(shape, dtype, device="cpu"):
    """A transposed view with gaps and an offset."""
    room = torch.zeros(
        (*(2 * extent + 1 for extent in reversed(shape)), 2), dtype=dtype, device=device
    )
    view = room[(*(slice(1, None, 2) for _ in shape), 1)]
    return view.permute(tuple(reversed(range(len(shape)))))


def execute_arrays(rank, saved, inputs, strided, group=None):
    plan = sp.Plan.from_json(saved)
    local, out = each(to_torch, inputs.get(rank)), None
    if strided:
        local = each(lambda t: scattered_empty(t.shape, t.dtype).copy_(t), local)
        target = plan.tensors[0].target
        dtype = getattr(torch, target.dtype)
        out = each(lambda shape: scattered_empty(shape, dtype), target.layout.local_shape(rank))
    result = sp.execute(plan, local, out=out, group=group)
    if strided:
        assert result is out
    else:
        assert each(torch.Tensor.is_contiguous, result) == each(lambda _: True, result)
    unchanged = each(lambda t: to_numpy(t).tobytes(), local)
    assert unchanged == each(np.ndarray.tobytes, inputs.get(rank))
    return each(to_numpy, result)
