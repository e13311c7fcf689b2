"""Gets one process for each rank: from torchrun, or by starting them here."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any, TypeVar

from ..executor.lowering import lowering_of
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.layout import tiling_of
from ..ir.limits import at_most
from ..ir.plan import Plan
from ..ir.topology import Topology
from ..views.units import size
from .outcome import Outcome

if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")
MAX_LOCAL_RANKS = 64
_BYTES_PER_PROCESS = 2**26
_CHECKING_BYTES_PER_ELEMENT = 48


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


def _under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def is_leader() -> bool:
    return not _under_torchrun() or os.environ["RANK"] == "0"


def run_plan(plan: Plan, device: Device) -> Outcome:
    return _run(partial(_trial, plan.to_json()), plan.participants[-1] + 1, device)


def calibrate(ranks: int | None, device: Device) -> Topology:
    if _under_torchrun() and ranks is not None:
        raise ShardplanError("--ranks starts local processes, but torchrun did that; leave it out.")
    ranks = int(os.environ["WORLD_SIZE"]) if _under_torchrun() else 2 if ranks is None else ranks
    if ranks < 2:
        raise ShardplanError(f"A link cannot be measured with {ranks} as the ranks; use 2 or more.")
    _check_ranks(ranks)
    return _run(_calibration, ranks, device)


def _trial(saved: str, device: "torch.device") -> Outcome:
    from .trial import trial

    return trial(Plan.from_json(saved), device)


def _calibration(device: "torch.device") -> Topology:
    from .calibration import calibrate

    return calibrate(device)


def check_fits(plan: Plan) -> None:
    """Refuse, before any process starts, what the ranks or the memory cannot hold."""
    lowering = lowering_of(plan)
    ranks = lowering.participants[-1] + 1
    _check_ranks(ranks)
    if _under_torchrun():
        return
    elements = [int(tiling_of(end.layout).size.sum()) for end in (lowering.source, lowering.target)]
    needed = ranks * (_BYTES_PER_PROCESS + plan.cost.scratch_bytes)
    needed += sum(elements) * DTYPES[lowering.source.dtype].size
    needed += max(elements) * _CHECKING_BYTES_PER_ELEMENT
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ShardplanError(
            f"Running and checking this plan here takes about {size(needed)} of memory, but the "
            f"machine has {size(memory)}; use a smaller shape, or torchrun on several hosts."
        )


def _check_ranks(ranks: int) -> None:
    if not _under_torchrun():
        at_most(ranks, MAX_LOCAL_RANKS, "The number of local processes", "use torchrun")
    elif ranks > int(os.environ["WORLD_SIZE"]):
        raise ShardplanError(
            f"The plan uses rank {ranks - 1}, but torchrun started only "
            f"{os.environ['WORLD_SIZE']} ranks; start at least {ranks}."
        )


def _run(job: "Callable[[torch.device], Result]", ranks: int, device: Device) -> Result:
    """Run a job that gives the same result on every rank."""
    if _under_torchrun():
        from .ranks import as_rank

        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        rank, ranks, local_rank = (int(os.environ.get(name, 0)) for name in names)
        return as_rank(job, device, "env://", rank, ranks, local_rank)

    # Children fork from one server that has loaded torch, instead of each loading it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.ranks"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    processes, unheard = [], {}
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/rendezvous"
        try:
            for rank in range(ranks):
                unheard[rank], writer = context.Pipe(duplex=False)
                arguments = (writer, job, device, rendezvous, rank, ranks)
                process = context.Process(target=_child, args=arguments)
                process.start()
                processes.append(process)
                writer.close()
            while unheard:
                ready = wait(unheard.values())
                for rank in [rank for rank, reader in unheard.items() if reader in ready]:
                    result: Result = _report(rank, unheard.pop(rank))
            return result
        finally:
            for process in processes:
                process.kill()
                process.join()


def _report(rank: int, reader: Connection) -> Any:
    try:
        report = reader.recv()
    except EOFError:
        sys.exit(
            f"Error: Rank {rank} ended early; see any message above, or check for free memory."
        )
    if isinstance(report, ShardplanError):
        raise report
    return report


def _child(
    writer: Connection, job: Any, device: Device, rendezvous: str, rank: int, ranks: int
) -> None:
    import torch

    from .ranks import as_rank

    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    try:
        writer.send(as_rank(job, device, rendezvous, rank, ranks, rank))
    except ShardplanError as error:
        writer.send(error)
    except KeyboardInterrupt:
        pass
