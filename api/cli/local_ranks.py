"""Starts a process for each rank on this machine, and leaves none behind."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

from ..ir.errors import PeerError, ShardplanError
from .world import World


def on_local_ranks(job: Callable[[World], Any], ranks: int, backend: str) -> Any:
    # Children fork from one server that has loaded torch, instead of each loading it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.torch_world"])
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    processes, unheard = [], {}
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = f"file://{folder}/rendezvous"
        try:
            for rank in range(ranks):
                unheard[rank], writer = context.Pipe(duplex=False)
                arguments = (writer, job, backend, rendezvous, rank, ranks)
                process = context.Process(target=_child, args=arguments)
                process.start()
                processes.append(process)
                writer.close()
            while unheard:
                ready = wait(unheard.values())
                for rank in [rank for rank, reader in unheard.items() if reader in ready]:
                    result = _report(rank, unheard.pop(rank))
            return result
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()


def _report(rank: int, reader: Connection) -> Any:
    try:
        report = json.loads(reader.recv_bytes())
    except EOFError:
        sys.exit(
            f"Error: Rank {rank} ended early; see any message above, or check for free memory."
        )
    if "fault" in report:
        raise ShardplanError(report["fault"])
    return report["result"]


def _child(
    writer: Connection, job: Any, backend: str, rendezvous: str, rank: int, ranks: int
) -> None:
    # The command ends its ranks on Ctrl-C. If it is killed instead, they end themselves.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import torch

    from .torch_world import as_rank

    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    try:
        report = {"result": as_rank(job, backend, rendezvous, rank, ranks, rank)}
    except PeerError as error:
        sys.exit(f"Error: {error}")
    except ShardplanError as error:
        report = {"fault": str(error)}
    writer.send_bytes(json.dumps(report).encode())


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
