"""A plan as tables for the terminal."""

import math
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..ir.dtypes import DTYPES
from ..ir.errors import brief
from ..ir.layout import Layout, pending_ops
from ..ir.plan import Plan, Tensor
from ..ir.steps import Step
from ..ir.topology import Link, Topology
from .units import counted, duration, rate, ratio, size

_MOST_RANKS_TO_LIST = 16
_BOTTLENECKS = {
    "latency": "the latency of each step",
    "messages": "the number of messages",
    "intra": "the links inside a node",
    "inter": "the NICs between nodes",
    "copies": "local copies",
}


def table(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    """Columns past the first `text_columns` hold numbers. Cells are never read as markup."""
    result = Table(box=None, pad_edge=False)
    for number, title in enumerate(header):
        result.add_column(
            title, justify="left" if number < text_columns else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*map(Text, row))
    return result


def describe(plan: Plan) -> RenderableType:
    steps: list[RenderableType] = ["No step is needed: both layouts place every element alike."]
    if plan.steps:
        header = ("", "step", "result", "groups", "bytes", "predicted")
        steps = [table(header, map(_step_row, range(1, len(plan.steps) + 1), plan.steps), 4)]
    if (rounds := max((step.rounds for step in plan.steps), default=1)) > 1:
        overlap = " The steps overlap, each a round behind the one before." * (len(plan.steps) > 1)
        steps.append(f"Runs in {rounds:,} rounds.{overlap}")
    return Group(*_heads(plan), "", *steps, "", _totals(plan), "", *_estimate(plan))


def describe_comparison(ours: Plan, others: Mapping[str, Plan | None]) -> RenderableType:
    floor, rows = ours.floor, []
    for name, plan in {"shardplan": ours, **others}.items():
        if plan is None:
            rows.append([name, "n/a"])
            continue
        cost = plan.cost
        sizes = map(size, (cost.total_bytes, cost.inter_node_bytes, cost.scratch_bytes))
        times = duration(cost.seconds), ratio(cost.seconds, floor.seconds)
        rows.append([name, str(len(plan.steps)), *sizes, *times])
    rows.append(["floor", "", size(floor.total_bytes), "", "", duration(floor.seconds)])
    header = ("route", "steps", "bytes", "off node", "scratch", "predicted", "/ floor")
    notes = ["n/a: that route cannot join these layouts."] * (None in others.values())
    if ours.memory_limit is not None:
        notes.append(f"The memory limit of {size(ours.memory_limit)} applies only to shardplan.")
    return Group(*_heads(ours), "", table(header, rows), "", *notes, *_estimate(ours))


def describe_topology(topology: Topology) -> RenderableType:
    def speed(link: Link) -> str:
        return (
            f"{rate(link.bandwidth)}, {duration(link.latency)} a step, "
            f"{duration(link.overhead)} a message"
        )

    rows = [("nodes", "one"), ("inside a node", speed(topology.intra))]
    if topology.ranks_per_node or topology.nodes:
        ranks = counted(topology.ranks_per_node or 0, "rank")
        where = f"{len(set(topology.nodes))}, as mapped" if topology.nodes else f"{ranks} each"
        nics = counted(topology.nics_per_node or 0, "NIC")
        rows[0] = (
            "nodes",
            f"{where}, {f'{nics} a node' if topology.nics_per_node else 'a NIC a rank'}",
        )
        rows.append(("each NIC", speed(topology.inter)))
    rows.append(("local copies", rate(topology.copy_bandwidth)))
    if topology.note:
        rows.append(("note", "".join(c if c.isprintable() else " " for c in topology.note)))
    result = table(("", ""), rows, 2)
    result.show_header = False
    return result


def _estimate(plan: Plan) -> list[RenderableType]:
    bottleneck = plan.cost.bottleneck
    lead = f"Bottleneck: {_BOTTLENECKS[bottleneck]}. " if bottleneck else ""
    return [f"{lead}Predictions assume:", describe_topology(plan.topology)]


def _heads(plan: Plan) -> list[Text]:
    return [_head(tensor, named=len(plan.tensors) > 1) for tensor in plan.tensors]


def _head(tensor: Tensor, named: bool) -> Text:
    shape, dtype = tensor.source.layout.shape, DTYPES[tensor.source.dtype]
    return Text(
        f"{f'{brief(tensor.name)}: ' if named else ''}"
        f"{'x'.join(map(str, shape)) or '0-d'} {dtype.name}, "
        f"{size(math.prod(shape) * dtype.size)}\n"
        f"from {_placed(tensor.source.layout)}\n"
        f"to   {_placed(tensor.target.layout)}"
    )


def _placed(layout: Layout) -> str:
    mesh = f" on mesh {'x'.join(map(str, layout.mesh.shape))}" if layout.mesh else ""
    return f"{layout}{mesh}, {_ranks(layout.ranks)}"


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    if list(ranks) == list(range(ranks[0], ranks[0] + len(ranks))):
        return f"ranks {ranks[0]}-{ranks[-1]}"
    more = ",..." if len(ranks) > _MOST_RANKS_TO_LIST else ""
    return f"ranks {','.join(map(str, ranks[:_MOST_RANKS_TO_LIST]))}{more}"


def _step_row(number: int, step: Step) -> tuple[str, ...]:
    move, sizes = step.moves[0], sorted({len(group) for group in step.groups})
    groups = "-"
    if sizes:
        fewest = f"{sizes[0]}-" if len(sizes) > 1 else ""
        groups = f"{len(step.groups)} of {fewest}{sizes[-1]} ranks"
    return (
        str(number),
        f"{step.kind} ({move.reduce})" if move.reduce else step.kind,
        str(move.output.layout) if len(step.moves) == 1 else counted(len(step.moves), "tensor"),
        groups,
        size(step.cost.total_bytes),
        duration(step.cost.seconds),
    )


def _totals(plan: Plan) -> Table:
    cost, floor = plan.cost, plan.floor
    rows = [
        ["bytes sent", size(cost.total_bytes), size(floor.total_bytes)],
        ["predicted time", duration(cost.seconds), duration(floor.seconds)],
        ["scratch per rank, at most", size(cost.scratch_bytes)],
    ]
    if plan.memory_limit is not None:
        rows.append(["memory limit", size(plan.memory_limit)])
    if plan.topology.ranks_per_node or plan.topology.nodes:
        rows.append(["bytes between nodes", size(cost.inter_node_bytes)])
    if any(pending_ops(tensor.target.layout) for tensor in plan.tensors):
        return table(("", "plan", "floor"), rows)
    rows[0].append(ratio(cost.total_bytes, floor.total_bytes))
    rows[1].append(ratio(cost.seconds, floor.seconds))
    return table(("", "plan", "floor", "ratio"), rows)
