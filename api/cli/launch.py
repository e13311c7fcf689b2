"""Gets one process for each rank: from torchrun or mpiexec, or by starting them here."""

import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from enum import StrEnum
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from ..executor import handshake, member_of
from ..extras import require
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.layout.layout import shard_table
from ..ir.limits import at_most
from ..ir.plan import Plan
from ..ir.topology import Topology, topology_from_data
from ..views.units import counted, size
from .local_ranks import on_local_ranks
from .outcome import Outcome
from .progress import Progress
from .world import GLOO_AS_NCCL, World

MAX_LOCAL_RANKS = 64
_BYTES_PER_PROCESS = 2**26
_CHECKING_BYTES_PER_ELEMENT = 48
# Where MPICH and its kin, and Open MPI, put a process's rank and the number of ranks.
_MPI_VARIABLES = ("PMI_RANK", "PMI_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
_PMIX_RANK = "PMIX_RANK"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class _Launcher(NamedTuple):
    name: str
    rank: int
    ranks: int


def _launcher() -> _Launcher | None:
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
    # An MPI that does not speak PMIx aborts, so a process that is surely alone starts none.
    can_meet = sum(name.startswith("PMI") for name in os.environ) > 1 or "mpi4py" in sys.modules
    is_alone = os.environ.get("SLURM_STEP_NUM_TASKS") == "1" or not can_meet
    if rank == 0 and (is_alone or find_spec("mpi4py") is None):
        return None
    ranks = max(_mpi().COMM_WORLD.Get_size(), rank + 1)
    return _Launcher("mpiexec", rank, ranks) if ranks > 1 else None


def is_leader() -> bool:
    if _PMIX_RANK in os.environ and "RANK" not in os.environ:  # so that planning starts no MPI
        return os.environ[_PMIX_RANK] == "0"
    launcher = _launcher()
    return launcher is None or launcher.rank == 0


def on_leader(action: Callable[[], None]) -> None:
    """torchrun ends all ranks when one fails. Under mpiexec, the others must be told."""

    def lead() -> None:
        if is_leader():
            action()

    launcher = _launcher()
    if launcher and launcher.name == "mpiexec":
        world = member_of(_mpi().COMM_WORLD)
        handshake(type(None), lead, range(world.size), world)
    else:
        lead()


def _mpi() -> Any:
    return require("mpi4py.MPI", "mpi", "Running under mpiexec")


def run_plan(plan: Plan, device: Device, nccl_path: bool) -> Outcome:
    backend = _backend(device, nccl_path)
    ranks = plan.participants[-1] + 1
    Progress(plan.named and is_leader()).say(f"Starting {counted(ranks, 'rank')}")
    return Outcome(*_run(partial(_trial, plan.to_json()), ranks, backend))


def _backend(device: Device, nccl_path: bool) -> str:
    if device == Device.cuda:
        return "nccl"
    launcher = _launcher()
    if nccl_path and launcher and launcher.name == "mpiexec":
        raise ShardplanError("--nccl-path needs torch.distributed; use torchrun, or no launcher.")
    return GLOO_AS_NCCL if nccl_path else "gloo"


def calibrate(ranks: int | None, device: Device, nccl_path: bool) -> Topology:
    launcher = _launcher()
    if launcher and ranks is not None:
        raise ShardplanError(
            f"--ranks starts local processes, but {launcher.name} did that; leave it out."
        )
    ranks = launcher.ranks if launcher else 2 if ranks is None else ranks
    if ranks < 2:
        raise ShardplanError(f"A link cannot be measured with {ranks} as the ranks; use 2 or more.")
    _check_ranks(ranks)
    return topology_from_data(_run(_calibration, ranks, _backend(device, nccl_path)))


def _trial(saved: str, world: World) -> Outcome:
    from .trial import trial

    return trial(Plan.from_json(saved), world)


def _calibration(world: World) -> dict[str, Any]:
    from .calibration import calibrate

    return asdict(calibrate(world))


def check_fits(plan: Plan) -> None:
    """Refuse, before any process starts, what the ranks or the memory cannot hold."""
    ranks = plan.participants[-1] + 1
    _check_ranks(ranks)
    ends = [end for tensor in plan.tensors for end in (tensor.source, tensor.target)]
    for dtype in {end.dtype for end in ends} - DTYPES.keys():
        raise ShardplanError(
            f"The test values are made with torch, which has no {dtype}; try a dtype of like width."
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


def _run(job: Callable[[World], Any], ranks: int, backend: str) -> Any:
    """Run a job that gives the same JSON value on every rank."""
    launcher = _launcher()
    if launcher is None:
        return on_local_ranks(job, ranks, backend)
    if launcher.name == "torchrun":
        from . import torch_world

        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        return torch_world.as_rank(
            job, backend, "env://", launcher.rank, launcher.ranks, local_rank
        )
    if backend == "nccl":
        raise ShardplanError(
            "Under mpiexec this command uses the CPU; use torchrun for --device cuda."
        )
    if (found := _mpi().COMM_WORLD.Get_size()) != launcher.ranks:
        raise ShardplanError(
            f"mpiexec started {launcher.ranks} ranks, but mpi4py sees {found}; "
            "use the mpiexec of the MPI that mpi4py loads."
        )
    from . import mpi_world

    return mpi_world.as_rank(job)
