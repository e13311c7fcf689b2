"""Rows of text that the terminal and the page both show."""

from collections.abc import Iterable
from itertools import pairwise

from ..ir.layout.layout import Layout
from ..ir.layout.mesh import same_grid
from ..ir.topology import Link, Topology
from .comparison import has_floor
from .model import Family, PlanView, shape_text
from .units import (
    BOTTLENECKS,
    counted,
    duration,
    printable,
    ranks_text,
    rate,
    ratio,
    size,
    size_in_both,
)

STEP_HEADER = ("", "step", "groups\nx ranks", "result", "busiest\nrank", "scratch", "predicted")
FAMILY_HEADER = ("tensors", "count", "each", "steps", "bytes sent")
_RULES = {
    "owners": "each element is on just one of the ranks that want it",
    "relays": "each element is on one rank of every node that has it",
}
IDLE = "No step is needed: both layouts place every element alike."


def placed(layout: Layout) -> str:
    mesh, where = layout.mesh, ""
    if mesh:
        names = f" ({printable(', '.join(mesh.names))})" if mesh.names else ""
        where = f" on mesh {shape_text(mesh.shape)}{names}"
    return f"{layout}{where}, rank{'s' * (len(layout.ranks) > 1)} {ranks_text(layout.ranks, 16)}"


def heading(view: PlanView) -> list[str]:
    whole = size(sum(family.size_bytes * len(family.names) for family in view.families))
    if not view.has_many:
        (tensor,) = view.plan.tensors
        source, target = placed(tensor.source.layout), placed(tensor.target.layout)
        return [f"{view.title}, {whole}", f"from {source}", f"to   {target}"]
    sources, targets = (
        ranks_text(
            sorted({r for family in view.families for r in family.buffers[end].layout.ranks}), 16
        )
        for end in (0, -1)
    )
    return [f"{view.title}, {whole}", f"from ranks {sources}", f"to   ranks {targets}"]


def spelt(family: Family) -> list[str]:
    """Each layout in turn, with its mesh wherever that is not the one before."""
    layouts = [buffer.layout for buffer in family.buffers]
    texts = [str(layouts[0])]
    for before, layout in pairwise(layouts):
        mesh, where = layout.mesh, ""
        if mesh and not same_grid(mesh, before.mesh):
            where = f" on mesh {shape_text(mesh.shape)}"
            if before.mesh and before.mesh.shape == mesh.shape:
                where = f" on ranks {ranks_text(mesh.ranks)}"
        texts.append(f"{layout}{where}")
    return texts


def step_rows(family: Family) -> list[list[str]]:
    rows = []
    for number, (stage, result) in enumerate(
        zip(family.stages, spelt(family)[1:], strict=False), 1
    ):
        figures = size(stage.busiest_rank_bytes), size(stage.scratch_bytes), duration(stage.seconds)
        rows.append([str(number), stage.kind, stage.groups, result, *figures])
    return rows


def family_row(family: Family) -> list[str]:
    steps = ", ".join(stage.kind for stage in family.stages) or "none"
    return [family.title, f"{len(family.names):,}", family.form, steps, size(family.total_bytes)]


def pace(view: PlanView) -> list[str]:
    """How steps overlap, which is why their times need not add up."""
    if view.has_many:
        phases = max(((s.start or 0) + s.rounds for s in view.plan.steps), default=0)
        return [
            f"Tensors share {counted(phases, 'phase')}, and are timed here as if alone."
        ] * bool(phases)
    stages = view.families[0].stages
    rounds = max((stage.rounds for stage in stages), default=1)
    overlap = " The steps overlap, each a round behind the one before." * (len(stages) > 1)
    return [f"Runs in {rounds:,} rounds.{overlap}"] * (rounds > 1)


def glossary(texts: Iterable[str]) -> list[str]:
    used = {word for text in texts for word in text.split()}
    return [f"{word}: {meaning}." for word, meaning in _RULES.items() if word in used]


def on_the_floor(view: PlanView) -> list[str]:
    plan = view.plan
    if plan.cost.bottleneck not in ("latency", "messages") or not plan.floor.seconds:
        return []
    if plan.memory_limit is not None and any(step.rounds > 1 or step.start for step in plan.steps):
        return ["The floor counts only bytes, and each round under the limit adds latency."]
    return ["The floor counts only bytes, and here latency and messages take longer."]


def totals(view: PlanView) -> list[list[str]]:
    """With the header as the first row."""
    plan, cost, floor = view.plan, view.plan.cost, view.plan.floor
    rows = [
        ["", "plan", "floor"],
        ["bytes sent", size_in_both(cost.total_bytes), size(floor.total_bytes)],
        ["predicted time", duration(cost.seconds), duration(floor.seconds)],
        ["most into one rank", size_in_both(int(view.flow.sum(axis=0)[1].max()))],
        ["scratch per rank, at most", size(cost.scratch_bytes)],
    ]
    if plan.memory_limit is not None:
        rows.append(["memory limit", size(plan.memory_limit)])
    if plan.topology.ranks_per_node or plan.topology.nodes:
        rows.append(["bytes between nodes", size(cost.inter_node_bytes)])
    if has_floor(plan):
        rows[0].append("ratio")
        rows[1].append(ratio(cost.total_bytes, floor.total_bytes))
        rows[2].append(ratio(cost.seconds, floor.seconds))
        return rows
    return [row[:2] for row in rows]


def assumptions(topology: Topology) -> list[list[str]]:
    def speed(link: Link) -> str:
        return (
            f"{rate(link.bandwidth)}, {duration(link.latency)} a step, "
            f"{duration(link.overhead)} a message"
        )

    rows = [["nodes", "one"], ["inside a node", speed(topology.intra)]]
    if topology.ranks_per_node or topology.nodes:
        ranks = counted(topology.ranks_per_node or 0, "rank")
        where = f"{len(set(topology.nodes))}, as mapped" if topology.nodes else f"{ranks} each"
        nics = counted(topology.nics_per_node or 0, "NIC")
        rows[0][1] = f"{where}, {f'{nics} a node' if topology.nics_per_node else 'a NIC a rank'}"
        rows.append(["each NIC", speed(topology.inter)])
    rows.append(["local copies", rate(topology.copy_bandwidth)])
    if topology.note:
        rows.append(["note", printable(topology.note)])
    return rows


def bottleneck(view: PlanView) -> str:
    found = view.plan.cost.bottleneck
    return f"{f'Bottleneck: {BOTTLENECKS[found]}. ' if found else ''}Predictions assume:"
