"""Gathers all figures of a sync, and shows them on one screen or as data for JSON."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rich.console import Group, RenderableType

from ..ir.plan import Plan
from ..views.comparison import Comparison, compare
from ..views.model import PlanView
from ..views.terminal import lines, table
from ..views.units import BOTTLENECKS, counted, duration, printable, rate, ratio, size
from .changes import Change, best_changes
from .memory import USABLE, Memory, buffers_of, memory_of
from .publishing import Publishing, over_tcp, price_publishing
from .sync import Sync

_NOTABLE = 0.1
_BASELINES = {
    "direct exchange": "each shard sent directly, in buckets",
    "through a replica": "gathered on the trainer, then sent, in buckets",
}


class Answer(NamedTuple):
    """What a sync takes, whether its weights fit, and what would make it faster."""

    sync: Sync
    view: PlanView
    comparison: Comparison
    trainer: Memory
    servers: Memory
    publishing: dict[str, Publishing]
    changes: list[Change]

    @property
    def plan(self) -> Plan:
        return self.view.plan

    @staticmethod
    def of(sync: Sync, view: PlanView, say: Callable[[str], object]) -> "Answer":
        """Price everything around the sync's plan. `say` is told of each stage."""
        say("Pricing the baselines and publishing")
        plan = view.plan
        comparison, publishing = compare(plan), price_publishing(sync)
        memory = memory_of(sync, buffers_of(plan))
        return Answer(sync, view, comparison, *memory, publishing, best_changes(sync, plan, say))

    def as_data(self) -> dict[str, Any]:
        """Return what `--summary` adds for a model."""
        sync = self.sync
        return {
            "model": sync.model.name,
            "parameters": sync.model.parameters,
            "dtype": sync.served_dtype,
            "transport": "nccl" if self.plan.topology.nccl else "messages",
            "train": {"axes": str(sync.train), **self.trainer._asdict()},
            "serve": {"axes": str(sync.serve), **self.servers._asdict()},
            "publishing": {name: way._asdict() for name, way in self.publishing.items()},
            "changes": [change._asdict() for change in self.changes],
        }

    def describe(self) -> RenderableType:
        """Return the screen, which has at most 40 lines of 80 columns."""
        sync, model = self.sync, self.sync.model
        served = sync.served_dtype
        if rule := sync.quantization:
            served += f" in blocks of {'x'.join(map(str, rule.block))}"
        about = f"{printable(model.name)}: {_parameters(model.parameters)}, served as {served}."
        return Group(
            *lines([self._headline()], "bold"),
            *lines([self._busiest(), about, ""]),
            self._memory_table(),
            *lines([*self._memory_notes(), ""]),
            self._times_table(),
            *lines([""]),
            self._changes_table(),
            *lines(["", self._assumptions()]),
        )

    def _headline(self) -> str:
        cost, floor = self.plan.cost, self.plan.floor
        text = f"A sync takes {duration(cost.seconds)}, predicted"
        if floor.seconds:
            text += f": {ratio(cost.seconds, floor.seconds)} the floor of {duration(floor.seconds)}"
        if cost.bottleneck:
            text += f", limited by {BOTTLENECKS[cost.bottleneck]}"
        too_large = False in (self.trainer.fits, self.servers.fits)
        return f"{text}." + " But the weights do not fit." * too_large

    def _busiest(self) -> str:
        sent, received = (size(by_rank.max()) for by_rank in self.view.flow.sum(axis=0))
        return f"A GPU receives up to {received}, and sends up to {sent}."

    def _memory_table(self) -> RenderableType:
        sides = ("train", self.sync.train, self.trainer), ("serve", self.sync.serve, self.servers)
        rows = []
        for side, axes, memory in sides:
            sizes = size(memory.weight_bytes), size(memory.peak_bytes)
            rows.append([side, str(axes), f"{memory.gpus:,}", *sizes, _verdict(memory.fits)])
        return table(("", "", "GPUs", "weights a GPU", "in a sync", ""), rows, 2)

    def _memory_notes(self) -> list[str]:
        capacity, cut = self.servers.gpu_bytes, self.sync.with_cut_blocks
        notes = ["To see whether they fit, add the size of a GPU, like --gpu-memory 80GiB."]
        if capacity:
            limit = f"{USABLE:.0%} of {size(capacity)}"
            notes = [f"The limit is {limit}. Optimizer state and the KV cache come on top."]
        weights = self.sync.model.weights.values()
        whole = sum(math.prod(w.shape) for w in weights if not (w.split or w.is_tied))
        if self.sync.serve["tp"] > 1 and (share := whole / self.sync.model.parameters) > _NOTABLE:
            notes.append(f"transformers' plan for tp leaves {share:.0%} of the weights unsplit.")
        if cut:
            notes.append(
                f"The servers' shards cut fp8 blocks in {counted(len(cut), 'weight')}, which an "
                "engine may refuse."
            )
        return notes

    def _times_table(self) -> RenderableType:
        backend = "NCCL" if self.plan.topology.nccl else "messages"
        rows = [[f"one world, over {backend} (Transfer)", duration(self.plan.cost.seconds), ""]]
        for name, words in _BASELINES.items():
            if route := self.comparison.routes.get(name):
                rows.append([f"  baseline: {words}", duration(route.cost.seconds), ""])
        for name, way in self.publishing.items():
            times = duration(way.pull_seconds), duration(way.snapshot_seconds)
            rows.append([f"separate jobs, over {name} (Publisher)", *times])
        return table(("Transport", "predicted", "snapshot"), rows)

    def _changes_table(self) -> RenderableType:
        if not self.changes:
            return "No change of dtype, parallelism or cluster that was tried would gain."
        rows = [
            [change.options, change.note, duration(change.seconds), _verdict(change.fits)]
            for change in self.changes
        ]
        return table(("Changes that gain most", "", "predicted", ""), rows, 2)

    def _assumptions(self) -> str:
        topology, name = self.plan.topology, self.sync.cluster
        where = printable(name) if isinstance(name, str) else "the topology"
        seconds = (route.cost.seconds for route in self.comparison.routes.values() if route)
        is_beaten = min(seconds, default=math.inf) < 0.97 * self.plan.cost.seconds
        limit = "The baselines may take more scratch than the plan. " * is_beaten
        return (
            f"Assumes {where}: {rate(topology.intra.bandwidth)} inside a node and "
            f"{rate(topology.inter.bandwidth)} a NIC. nixl reads at those rates, and tcp at "
            f"{rate(over_tcp(topology).inter.bandwidth)} a GPU, with all replicas pulling at once. "
            f"The trainer then pauses only for the snapshot. {limit}--explain lists the steps."
        )


def _verdict(fits: bool | None) -> str:
    return {True: "fits", False: "does not fit", None: ""}[fits]


def _parameters(count: int) -> str:
    for power, unit in ((12, "trillion"), (9, "billion"), (6, "million")):
        if count >= 10**power:
            return f"{count / 10**power:.3g} {unit} parameters"
    return counted(count, "parameter")
