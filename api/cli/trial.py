"""Runs a plan on test values for `shardplan run`, and reports the progress and the results."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from rich.console import Group, RenderableType

from ..executor import all_gather
from ..ir.calls import mesh_axes
from ..ir.plan import Plan
from ..running import execute
from ..views.terminal import lines, table
from ..views.units import counted, duration, rate
from .world import GLOO_AS_NCCL, World

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 2.0
_FAR_APART = 2

_IO_COUNTERS = Path("/proc/self/io")


class RunReport(NamedTuple):
    """The results of `shardplan run`. Its fields are the keys of `run --json`."""

    ranks: int
    backend: str
    checked_values: int
    wrong_values: int
    predicted_bytes: int
    measured_bytes: int | None
    measured_seconds: float
    calls: dict[str, list[int]]
    """For each function of the backend, how often each rank called it in one run."""

    def describe(self, plan: Plan) -> RenderableType:
        values = counted(self.checked_values, "value")
        verdict = f"Checked {values}: all are right."
        if self.wrong_values:
            verdict = f"FAILED: {self.wrong_values:,} of {values} are wrong."
        measured = "not counted" if self.measured_bytes is None else f"{self.measured_bytes:,}"
        note = "Bytes are counted only for gloo on Linux."
        if self.measured_bytes is not None:
            note = "Measured bytes are the kernel's count, and include gloo's message headers."
        if self.measured_bytes is not None and self.backend != "gloo":
            note += "\ngloo's own collectives may send other amounts than NCCL's."
        sent = "bytes sent", f"{self.predicted_bytes:,}", measured
        return Group(
            f"Ran on {counted(self.ranks, 'rank')} over {self.backend} "
            f"in {duration(self.measured_seconds)}.",
            verdict,
            *lines(self._against_the_prediction(plan)),
            "",
            table(("", "predicted", "measured"), [sent]),
            "",
            note,
            "",
            self._describe_calls(),
        )

    def _against_the_prediction(self, plan: Plan) -> list[str]:
        """Say why the measured time is not the predicted one, if they are far apart."""
        predicted, topology = plan.cost.seconds, plan.topology
        if not predicted or 1 / _FAR_APART < self.measured_seconds / predicted < _FAR_APART:
            return []
        why = (
            f"The prediction of {duration(predicted)} is for the topology above, with links of "
            f"{rate(topology.intra.bandwidth)}"
        )
        if self.backend != "nccl":
            why += f", but this ran on CPUs, where data moves over {self.backend}"
        return [
            f"{why}. The measured time is of one run, and includes Python's own. To predict for "
            "this machine, run 'shardplan calibrate' and pass its file to --topology."
        ]

    def _describe_calls(self) -> RenderableType:
        if not self.calls:
            return "No rank called the backend."
        rows = [
            (name, f"{sum(map(bool, counts)):,}", f"{max(counts):,}", f"{sum(counts):,}")
            for name, counts in self.calls.items()
        ]
        return table(("call", "ranks", "most on one", "in all"), rows)


class Progress:
    """Reports progress on standard error, in whole lines so that launchers and logs keep them."""

    def __init__(self, is_shown: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._is_shown, self._clock, self._printed_at = is_shown, clock, 0.0
        self.bytes_printed = 0

    def say(self, line: str) -> None:
        if self._is_shown:
            self.bytes_printed += sys.stderr.write(line + "\n")
            sys.stderr.flush()
            self._printed_at = self._clock()

    def count(self, what: str, number: int, total: int) -> None:
        """Print "`what` `number` of `total`" for the first number, and then every few seconds."""
        if number == 1 or self._clock() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self.say(f"{what} {number:,} of {total:,}")

    def over(self, what: str, items: Collection[T]) -> Iterator[T]:
        """Yield the items, and report how many have been reached."""
        for number, item in enumerate(items, 1):
            self.count(what, number, len(items))
            yield item


def run_and_check(plan: Plan, world: World) -> RunReport:
    """Run a plan twice: once to check every value, and once to time it. Every rank calls this."""
    from .values import Values  # loads torch, which only the ranks need

    group = world.with_groups(mesh_axes(plan))
    transport = group.transport.on(world.device)
    backend = transport.name
    progress = Progress(plan.named and group.rank == plan.participants[0])
    values = {t.name: Values(t, group.rank, world.device, n) for n, t in enumerate(plan.tensors)}
    inputs = {
        name: tensor_values.inputs() or [tensor_values.placeholder()]
        for name, tensor_values in progress.over("Making test values: tensor", values.items())
    }
    # The first run lowers the plan, and is the one that is checked.
    progress.say("Run 1 of 2: preparing")
    group.on_phase = partial(progress.count, "Run 1 of 2: phase")
    results: Any = execute(plan, inputs, group=group, check=True) or {}
    tallies = [
        tensor_values.check(results.pop(name, None), world)
        for name, tensor_values in progress.over("Checking values: tensor", values.items())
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

    made_here = {name: count for name, count in transport.calls.items() if count}
    made = all_gather(dict[str, int], made_here, range(group.size), group)
    calls = {
        name: [of_rank.get(name, 0) for of_rank in made] for name in sorted(set().union(*made))
    }

    counts = np.array([*np.sum(tallies, axis=0), sent])
    checked, wrong, sent = world.all_reduce(counts, "sum").tolist()
    return RunReport(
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
    """Return the bytes that this process has written, to sockets too, by the kernel's count."""
    counters = dict(line.split(": ") for line in _IO_COUNTERS.read_text().splitlines())
    return int(counters["wchar"])
