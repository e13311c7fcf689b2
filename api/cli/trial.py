"""One rank's share of `shardplan run`."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from ..executor import all_gather
from ..ir.assumed_groups import mesh_axes
from ..ir.plan import Plan
from ..running import execute
from .outcome import Outcome
from .progress import Progress
from .values import Values
from .world import GLOO_AS_NCCL, World

_IO_COUNTERS = Path("/proc/self/io")


def trial(plan: Plan, world: World) -> Outcome:
    group = world.with_groups(mesh_axes(plan))
    transport = group.transport.on(world.device)
    backend = transport.name
    progress = Progress(plan.named and group.rank == plan.participants[0])
    values = {t.name: Values(t, group.rank, world.device, n) for n, t in enumerate(plan.tensors)}
    inputs = {
        name: own.inputs() or [own.nothing()]
        for name, own in progress.over("Making test values: tensor", values.items())
    }
    # The first run lowers the plan, and is the one that is checked.
    progress.say("Run 1 of 2: preparing")
    group.on_phase = partial(progress.count, "Run 1 of 2: phase")
    results = execute(plan, inputs, group=group, check=True) or {}
    tallies = [
        own.check(results.pop(name, None), world)
        for name, own in progress.over("Checking values: tensor", values.items())
    ]
    countable = backend in ("gloo", GLOO_AS_NCCL) and _IO_COUNTERS.exists()

    def bytes_sent() -> int:
        return bytes_written() - progress.bytes_printed if countable else 0

    group.on_phase = partial(progress.count, "Run 2 of 2, timed: phase")
    world.barrier()
    transport.calls.clear()
    sent, started = bytes_sent(), time.perf_counter()
    execute(plan, inputs, group=group, check=False)
    world.synchronize()
    seconds = time.perf_counter() - started
    sent = bytes_sent() - sent

    made = all_gather(dict[str, int], dict(+transport.calls), range(group.size), group)
    calls = {name: [own.get(name, 0) for own in made] for name in sorted(set().union(*made))}

    counts = np.array([*np.sum(tallies, axis=0), sent])
    checked, wrong, sent = world.all_reduce(counts, "sum").tolist()
    return Outcome(
        ranks=group.size,
        backend=backend,
        checked_values=checked,
        wrong_values=wrong,
        predicted_bytes=plan.cost.total_bytes,
        measured_bytes=sent if countable else None,
        measured_seconds=world.all_reduce(np.array([seconds]), "max").item(),
        calls=calls,
    )


def bytes_written() -> int:
    """What the kernel has seen this process write, to sockets too."""
    counters = dict(line.split(": ") for line in _IO_COUNTERS.read_text().splitlines())
    return int(counters["wchar"])
