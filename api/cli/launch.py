"""Runs a task with one process for each rank: under torchrun or mpiexec, or started locally."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from ..executor import handshake
from ..ir.dtypes import DTYPES
from ..ir.errors import PeerError, ShardplanError
from ..ir.layout.layout import shard_table
from ..ir.limits import at_most
from ..ir.plan import Plan
from ..ir.topology import Topology, topology_from_data
from ..views.units import counted, size
from . import calibration
from .trial import Progress, RunReport, run_and_check
from .world import GLOO_AS_NCCL, MpiWorld, Task, World, load_mpi

MAX_LOCAL_RANKS = 64
_BYTES_PER_PROCESS = 2**26
_CHECKING_BYTES_PER_ELEMENT = 48
# The variables for a process's rank and the number of ranks: in MPICH's family, and in Open MPI.
_MPI_VARIABLES = ("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_PMIX_RANK = "PMIX_RANK"


def _run_locally(task: Task, ranks: int, backend: str) -> Any:
    """Run a task in a new local process for each rank, and kill them all afterwards."""
    # Children fork from one server that has loaded torch, instead of each loading it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.torch_world"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    processes, readers = [], {}
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/rendezvous"
        try:
            for rank in range(ranks):
                readers[rank], writer = context.Pipe(duplex=False)
                arguments = (writer, task, backend, rendezvous, rank, ranks)
                process = context.Process(target=_local_rank_main, args=arguments)
                process.start()
                processes.append(process)
                writer.close()
            while readers:
                ready = wait(readers.values())
                for rank in [rank for rank, reader in readers.items() if reader in ready]:
                    result = _receive_result(rank, readers.pop(rank))
            return result
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _receive_result(rank: int, reader: Connection) -> Any:
    """Return the result that a local rank sent, or raise the error that it reported."""
    try:
        report = json.loads(reader.recv_bytes())
    except EOFError:
        sys.exit(
            f"Error: Rank {rank} ended early; see any message above, or check for free memory."
        )
    if "error" in report:
        raise ShardplanError(report["error"])
    return report["result"]


def _local_rank_main(
    writer: Connection, task: Task, backend: str, rendezvous: str, rank: int, ranks: int
) -> None:
    # On Ctrl-C the parent kills its ranks. If the parent is killed, this thread ends the rank.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import torch

    from .torch_world import run_as_rank

    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    try:
        report = {"result": run_as_rank(task, backend, rendezvous, rank, ranks, rank)}
    except PeerError as error:
        sys.exit(f"Error: {error}")
    except ShardplanError as error:
        report = {"error": str(error)}
    writer.send_bytes(json.dumps(report).encode())


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class _Launcher(NamedTuple):
    name: str
    rank: int
    ranks: int


def _launcher() -> _Launcher | None:
    """Return the launcher that started this process, judging by the environment, or None."""
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return _Launcher("torchrun", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    for rank, ranks in _MPI_VARIABLES:
        # A batch system may start a lone process through MPI too.
        if rank in os.environ and int(os.environ.get(ranks, 1)) > 1:
            return _Launcher("mpiexec", int(os.environ[rank]), int(os.environ[ranks]))
    if _PMIX_RANK in os.environ and not any(size in os.environ for _, size in _MPI_VARIABLES):
        return _pmix_launcher(int(os.environ[_PMIX_RANK]))
    return None


def _pmix_launcher(rank: int) -> _Launcher | None:
    """Ask MPI for the number of ranks, which PMIx does not put in the environment."""
    # An MPI without PMIx support aborts on start, so avoid starting MPI in a lone process.
    may_have_peers = (
        sum(name.startswith("PMI") for name in os.environ) > 1 or "mpi4py" in sys.modules
    )
    is_alone = os.environ.get("SLURM_STEP_NUM_TASKS") == "1" or not may_have_peers
    if rank == 0 and (is_alone or find_spec("mpi4py") is None):
        return None
    ranks = max(load_mpi().COMM_WORLD.Get_size(), rank + 1)
    return _Launcher("mpiexec", rank, ranks) if ranks > 1 else None


def is_leader() -> bool:
    """Tell whether this process prints and writes files: it is rank 0, or has no launcher."""
    if _PMIX_RANK in os.environ and "RANK" not in os.environ:  # answer without starting MPI
        return os.environ[_PMIX_RANK] == "0"
    launcher = _launcher()
    return launcher is None or launcher.rank == 0


def on_leader(action: Callable[[], None]) -> None:
    """Run an action on the leader only, such that its failure stops all ranks.

    torchrun ends all ranks when one fails. Under mpiexec a handshake passes the error on.
    """

    def lead() -> None:
        if is_leader():
            action()

    if _is_under_mpiexec():
        world = MpiWorld().group
        handshake(type(None), lead, range(world.size), world)
    else:
        lead()


def _is_under_mpiexec() -> bool:
    launcher = _launcher()
    return launcher is not None and launcher.name == "mpiexec"


def run_plan(plan: Plan, device: Device, nccl_path: bool) -> RunReport:
    """Run a plan on test values, on the launcher's ranks or on new local processes."""
    backend = _backend(device, nccl_path)
    ranks = plan.participants[-1] + 1
    Progress(plan.named and is_leader()).say(f"Starting {counted(ranks, 'rank')}")
    return RunReport(*_run(partial(_run_task, plan.to_json()), ranks, backend))


def _backend(device: Device, nccl_path: bool) -> str:
    if device == Device.cuda:
        return "nccl"
    if nccl_path and _is_under_mpiexec():
        raise ShardplanError("--nccl-path needs torch.distributed; use torchrun, or no launcher.")
    return GLOO_AS_NCCL if nccl_path else "gloo"


def calibrate(ranks: int | None, device: Device, nccl_path: bool) -> Topology:
    """Measure a topology, on the launcher's ranks or on `ranks` new local processes."""
    launcher = _launcher()
    if launcher and ranks is not None:
        raise ShardplanError(
            f"--ranks starts local processes, but {launcher.name} did that; leave it out."
        )
    ranks = launcher.ranks if launcher else 2 if ranks is None else ranks
    if ranks < 2:
        raise ShardplanError(f"Measuring a link needs 2 or more ranks, not {ranks}.")
    _check_ranks(ranks)
    return topology_from_data(_run(_calibrate_task, ranks, _backend(device, nccl_path)))


def _run_task(plan_json: str, world: World) -> RunReport:
    return run_and_check(Plan.from_json(plan_json), world)


def _calibrate_task(world: World) -> dict[str, Any]:
    return asdict(calibration.calibrate(world))


def check_fits(plan: Plan) -> None:
    """Refuse a plan that needs more ranks or memory than there are, before any process starts."""
    ranks = plan.participants[-1] + 1
    _check_ranks(ranks)
    ends = [end for tensor in plan.tensors for end in (tensor.source, tensor.target)]
    for dtype in {end.dtype for end in ends} - DTYPES.keys():
        raise ShardplanError(
            f"The test values are made with torch, which has no {dtype}; try another of that size."
        )
    if _launcher():
        return
    elements = [int(shard_table(end.layout).size.sum()) for end in ends]
    needed = ranks * (_BYTES_PER_PROCESS + plan.cost.scratch_bytes)
    needed += sum(count * DTYPES[end.dtype].size for count, end in zip(elements, ends, strict=True))
    needed += max(elements) * _CHECKING_BYTES_PER_ELEMENT
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ShardplanError(
            f"Running and checking this plan here takes about {size(needed)} of memory, but the "
            f"machine has {size(memory)}; use a smaller shape, or torchrun on several hosts."
        )


def _check_ranks(ranks: int) -> None:
    launcher = _launcher()
    if launcher is None:
        at_most(ranks, MAX_LOCAL_RANKS, "The number of local processes", "use torchrun")
    elif ranks > launcher.ranks:
        raise ShardplanError(
            f"The plan uses rank {ranks - 1}, but {launcher.name} started only "
            f"{launcher.ranks} ranks; start at least {ranks}."
        )


def _run(task: Task, ranks: int, backend: str) -> Any:
    """Run a task on every rank, starting local processes unless a launcher has started ranks."""
    launcher = _launcher()
    if launcher is None:
        return _run_locally(task, ranks, backend)
    if launcher.name == "torchrun":
        from .torch_world import run_as_rank

        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return run_as_rank(task, backend, "env://", launcher.rank, launcher.ranks, local_rank)
    if backend == "nccl":
        raise ShardplanError(
            "Under mpiexec this command uses the CPU; use torchrun for --device cuda."
        )
    if (found := load_mpi().COMM_WORLD.Get_size()) != launcher.ranks:
        raise ShardplanError(
            f"mpiexec started {launcher.ranks} ranks, but mpi4py sees {found}; "
            "use the mpiexec of the MPI that mpi4py loads."
        )
    return MpiWorld().run(task)
