"""One rank's share of `shardplan run`."""

import time
from pathlib import Path

import numpy as np

from ..executor.groups import transport_of
from ..ir.plan import Plan
from ..running import execute
from .outcome import Outcome
from .values import Values
from .world import World

_IO_COUNTERS = Path("/proc/self/io")


def trial(plan: Plan, world: World) -> Outcome:
    group, backend = world.group, transport_of(world.group, world.device).name
    values = {t.name: Values(t, group.rank(), world.device, n) for n, t in enumerate(plan.tensors)}
    inputs = {name: own.inputs() or [own.nothing()] for name, own in values.items()}
    # The first run lowers the plan, and is the one that is checked.
    results = execute(plan, inputs, group=group, check=True) or {}
    tallies = [own.check(results.pop(name, None), world) for name, own in values.items()]
    countable = backend == "gloo" and _IO_COUNTERS.exists()

    world.barrier()
    sent, started = bytes_written() if countable else 0, time.perf_counter()
    execute(plan, inputs, group=group, check=False)
    world.synchronize()
    seconds = time.perf_counter() - started
    sent = bytes_written() - sent if countable else 0

    counts = np.array([*np.sum(tallies, axis=0), sent])
    checked, wrong, sent = world.all_reduce(counts, "sum").tolist()
    return Outcome(
        ranks=group.size(),
        backend=backend,
        checked_values=checked,
        wrong_values=wrong,
        predicted_bytes=plan.cost.total_bytes,
        measured_bytes=sent if countable else None,
        measured_seconds=world.all_reduce(np.array([seconds]), "max").item(),
    )


def bytes_written() -> int:
    """What the kernel has seen this process write, to sockets too."""
    counters = dict(line.split(": ") for line in _IO_COUNTERS.read_text().splitlines())
    return int(counters["wchar"])
