"""Four real ranks of each backend, behind one interface."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from multiprocessing.connection import Client, Listener
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import shardplan as sp

import simulated
from workers import (
    TIMEOUT,
    Workers,
    answer,
    device_mesh,
    each,
    scattered_empty,
    subgroup,
    to_numpy,
    to_torch,
)

MPIEXEC = shutil.which(
    "mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
)

# Open MPI would refuse root, and more ranks than cores.
os.environ.setdefault("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe")
os.environ |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

DEVICES = ("cuda", "sim")


class Place(NamedTuple):
    """One of the four ranks. `kind` is numpy, or the device of its tensors."""

    rank: int
    group: Any
    kind: str
    mesh: Any = None
    """On torch, a 2x2 DeviceMesh of the four."""

    @property
    def is_on_device(self):
        return self.kind in DEVICES

    @property
    def module(self):
        """`torch.cuda`, or its counterpart on the simulated device."""
        return torch.get_device_module(self.kind)

    def give(self, array, strided=False):
        """A copy of the kind under test. If `strided`, it is a transposed view with gaps."""
        if array is None or isinstance(array, list):
            return each(lambda one: self.give(one, strided), array)
        if self.kind != "numpy":
            tensor = to_torch(array).to(self.kind)
            return (
                scattered_empty(tensor.shape, tensor.dtype, self.kind).copy_(tensor)
                if strided
                else tensor
            )
        if not strided:
            return array.copy()
        room = np.zeros((2, *(2 * extent + 1 for extent in array.shape)), array.dtype, order="F")
        view = room[(1, *(slice(1, None, 2) for _ in array.shape), ...)]
        view[...] = array
        return view

    def take(self, result):
        """The result as NumPy, which must be of the kind that was given."""
        if result is None or isinstance(result, list):
            return each(self.take, result)
        if self.kind == "numpy":
            assert type(result) is np.ndarray
            return result.copy()
        assert result.device.type == self.kind
        return to_numpy(result.cpu())

    def execute(self, plan, local, **options):
        local = self.give(np.empty(0) if local is None else local)
        return sp.execute(plan, local, group=self.group, **options)


class Four(NamedTuple):
    workers: Workers
    kind: str

    def run(self, scenario, *arguments):
        """Each rank's result of `scenario(place, *arguments)`.

        On the simulated device, a race or an early free fails it.
        """
        return self.workers.run(at_place, self.kind, scenario, arguments)[:4]


def at_place(rank, kind, scenario, arguments):
    mesh = None
    if kind == "sim":
        simulated.install()  # MPI's ranks have not done so yet
    if dist.is_initialized():
        mesh = device_mesh((2, 2), kind if kind in DEVICES else "cpu")
        group = subgroup(0, 1, 2, 3) if dist.get_world_size() > 4 else dist.group.WORLD
    else:
        group = sys.modules["mpi4py.MPI"].COMM_WORLD
    with simulated.checked() if kind == "sim" else nullcontext():
        return scenario(Place(rank, group, kind, mesh), *arguments) if rank < 4 else None


class MpiWorkers(Workers):
    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        with Listener(str(Path(self.folder.name, "ranks"))) as listener:
            command = [MPIEXEC, "-n", "4", sys.executable, __file__, listener.address]
            paths = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # to find the tests
            self.launcher = subprocess.Popen(command, env=paths, start_new_session=True)
            self.processes = [self.launcher]
            listener._listener._socket.settimeout(TIMEOUT)
            pipes = [listener.accept() for _ in range(4)]
        by_rank = {pipe.recv(): pipe for pipe in pipes}
        self.pipes = [by_rank[rank] for rank in range(4)]

    def stop(self):
        if self.processes:
            os.killpg(self.launcher.pid, signal.SIGTERM)
            self.launcher.wait(TIMEOUT)
            self.folder.cleanup()
        self.processes, self.pipes = [], []


class GpuWorkers(Workers):
    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        gpus = torch.cuda.device_count()
        if gpus < 4:
            # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
            os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        device = torch.device("cuda", rank % gpus)
        torch.cuda.set_device(device)
        dist.init_process_group("nccl", rendezvous, timeout, 4, rank, device_id=device)


class SimWorkers(Workers):
    """Ranks on the simulated device. As on NCCL, their group takes no host tensors."""

    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        simulated.install()
        dist.init_process_group(simulated.BACKEND, rendezvous, timeout, 4, rank)


class GlooSimWorkers(Workers):
    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        simulated.install()
        dist.init_process_group("gloo", rendezvous, timeout, 4, rank)


class LoneSimWorker(Workers):
    """One process with the simulated device and no group."""

    world = 1

    @staticmethod
    def join(rendezvous, rank, timeout):
        simulated.install()


if __name__ == "__main__":
    from mpi4py import MPI

    torch.set_num_threads(1)
    pipe = Client(sys.argv[1])
    pipe.send(MPI.COMM_WORLD.rank)
    answer(pipe, MPI.COMM_WORLD.rank)
