"""A plan as tables for the terminal."""

import math
from collections.abc import Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from ..ir.dtypes import DTYPES
from ..ir.errors import brief
from ..ir.layout import Layout, pending_ops
from ..ir.plan import Plan, Tensor
from ..ir.steps import Step
from ..ir.topology import Link, Topology
from .units import counted, duration, ratio, size

_MOST_RANKS_TO_LIST = 16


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
    heads = [_head(tensor, named=len(plan.tensors) > 1) for tensor in plan.tensors]
    steps: RenderableType = Text("No step is needed: both layouts place every element alike.")
    if plan.steps:
        header = ("", "step", "result", "groups", "bytes", "predicted")
        steps = table(header, map(_step_row, range(1, len(plan.steps) + 1), plan.steps), 4)
    return Group(*heads, "", steps, "", _totals(plan), "", Text(_assumptions(plan.topology)))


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
    if plan.topology.ranks_per_node:
        rows.append(["bytes between nodes", size(cost.inter_node_bytes)])
    if any(pending_ops(tensor.target.layout) for tensor in plan.tensors):
        return table(("", "plan", "floor"), rows)
    rows[0].append(ratio(cost.total_bytes, floor.total_bytes))
    rows[1].append(ratio(cost.seconds, floor.seconds))
    return table(("", "plan", "floor", "ratio"), rows)


def _assumptions(topology: Topology) -> str:
    def speed(link: Link) -> str:
        return f"{link.bandwidth / 1e9:g} GB/s and {duration(link.latency)}"

    if topology.ranks_per_node is None:
        return f"Times are predicted for one node with links of {speed(topology.intra)}."
    return (
        f"Times are predicted for nodes of {counted(topology.ranks_per_node, 'rank')}, with links "
        f"of {speed(topology.intra)} inside and NICs of {speed(topology.inter)}."
    )
