"""Gets one process for each rank: from torchrun, or by starting them here."""

import multiprocessing
import os
import sys
import tempfile
from enum import StrEnum
from multiprocessing.connection import Connection, wait
from pathlib import Path

from ..executor.lowering import lowering_of
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError
from ..ir.layout import tiling_of
from ..ir.limits import at_most
from ..ir.plan import Plan
from ..views.units import size
from .outcome import Outcome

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


def check_fits(plan: Plan) -> None:
    """Refuse, before any process starts, what the ranks or the memory cannot hold."""
    lowering = lowering_of(plan)
    ranks = lowering.participants[-1] + 1
    if _under_torchrun():
        if ranks > int(os.environ["WORLD_SIZE"]):
            raise ShardplanError(
                f"The plan uses rank {ranks - 1}, but torchrun started only "
                f"{os.environ['WORLD_SIZE']} ranks; start at least {ranks}."
            )
        return
    at_most(
        ranks, MAX_LOCAL_RANKS, "The number of local processes", "use torchrun on several hosts"
    )
    needed = ranks * (_BYTES_PER_PROCESS + plan.cost.scratch_bytes)
    for end in (lowering.source, lowering.target):
        needed += int(tiling_of(end.layout).size.sum()) * DTYPES[end.dtype].size
    largest = max(int(tiling_of(e.layout).size.sum()) for e in (lowering.source, lowering.target))
    needed += largest * _CHECKING_BYTES_PER_ELEMENT
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ShardplanError(
            f"Running and checking this plan here takes about {size(needed)} of memory, but the "
            f"machine has {size(memory)}; use a smaller shape, or torchrun on several hosts."
        )


def run(plan: Plan, device: Device) -> Outcome:
    if _under_torchrun():
        from .trial import trial

        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK")
        rank, ranks, local_rank = (int(os.environ.get(name, 0)) for name in names)
        return trial(plan, device, "env://", rank, ranks, local_rank)
    with tempfile.TemporaryDirectory() as folder:
        return _run_here(plan, device, Path(folder, "rendezvous").as_uri())


def _run_here(plan: Plan, device: Device, rendezvous: str) -> Outcome:
    # Children fork from one server that has loaded torch, instead of each loading it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.trial"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = plan.participants[-1] + 1
    processes, unheard = [], {}
    try:
        for rank in range(ranks):
            reader, writer = context.Pipe(duplex=False)
            arguments = (writer, plan.to_json(), device, rendezvous, rank, ranks)
            process = context.Process(target=_child, args=arguments)
            process.start()
            processes.append(process)
            writer.close()
            unheard[rank] = reader
        while unheard:
            ready = wait(unheard.values())
            for rank in [rank for rank, reader in unheard.items() if reader in ready]:
                outcome = _report(rank, unheard.pop(rank))
        return outcome
    finally:
        for process in processes:
            process.kill()
            process.join()


def _report(rank: int, reader: Connection) -> Outcome:
    try:
        report: Outcome | ShardplanError = reader.recv()
    except EOFError:
        sys.exit(
            f"Error: Rank {rank} ended early; see any message above, or look for a lack of memory."
        )
    if isinstance(report, ShardplanError):
        raise report
    return report


def _child(
    writer: Connection, saved: str, device: Device, rendezvous: str, rank: int, ranks: int
) -> None:
    import torch

    from .trial import trial

    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    try:
        writer.send(trial(Plan.from_json(saved), device, rendezvous, rank, ranks, rank))
    except ShardplanError as error:
        writer.send(error)
    except KeyboardInterrupt:
        pass
