"""Rows of text that the terminal and the page both show."""

from collections.abc import Iterable
from itertools import pairwise

from ..ir.layout.layout import Layout
from ..ir.layout.mesh import same_grid
from ..ir.topology import Link, Topology
from .comparison import has_floor
from .model import PlanView, TensorGroup
from .units import (
    counted,
    duration,
    mesh_text,
    printable,
    ranks_text,
    rate,
    ratio,
    size,
    size_in_both,
)

STEP_HEADER = ("", "step", "groups\nx ranks", "result", "busiest\nrank", "scratch", "predicted")
_RULES = {
    "owners": "each element is on just one of the ranks that want it",
    "relays": "each element is on one rank of every node that has it",
}
ON_NCCL = "That is on NCCL, given a process group for each mesh axis. gloo uses messages."
_NEAR_THE_FLOOR = 1.5
IDLE = "No step is needed: both layouts place every element alike."


def placed(layout: Layout, most: int | None = 16) -> str:
    where = f" on mesh {mesh_text(layout.mesh)}" if layout.mesh else ""
    return f"{layout}{where}, rank{'s' * (len(layout.ranks) > 1)} {ranks_text(layout.ranks, most)}"


def rank_title(view: PlanView, rank: int) -> str:
    return f"rank {rank}" + f" on node {view.node[rank]}" * view.has_nodes


def heading(view: PlanView) -> list[str]:
    whole = size(sum(tensors.size_bytes * len(tensors.names) for tensors in view.tensor_groups))
    lines = [f"{view.title}, {whole}"]
    for word, end in (("from", 0), ("to  ", -1)):
        layouts = [tensors.buffers[end].layout for tensors in view.tensor_groups]
        if not view.has_many:
            lines.append(f"{word} {placed(layouts[0], view.most(16))}")
            continue
        mesh, *others = dict.fromkeys(layout.mesh for layout in layouts)
        where = f"mesh {mesh_text(mesh)}, " if mesh and not others else ""
        ranks = sorted(set().union(*(layout.ranks for layout in layouts)))
        lines.append(f"{word} {where}ranks {ranks_text(ranks, view.most(16))}")
    return lines


def spelt(tensors: TensorGroup) -> list[str]:
    """Each layout in turn, with its mesh wherever that is not the one before."""
    layouts = [buffer.layout for buffer in tensors.buffers]
    texts = [str(layouts[0])]
    for before, layout in pairwise(layouts):
        mesh, where = layout.mesh, ""
        if mesh and not same_grid(mesh, before.mesh):
            where = f" on mesh {mesh_text(mesh)}"
            if before.mesh and before.mesh.shape == mesh.shape:
                where = f" on ranks {ranks_text(mesh.ranks)}"
        texts.append(f"{layout}{where}")
    return texts


def step_rows(tensors: TensorGroup) -> list[list[str]]:
    rows = []
    for number, (step_view, result) in enumerate(
        zip(tensors.step_views, spelt(tensors)[1:], strict=False), 1
    ):
        figures = (
            size(step_view.busiest_rank_bytes),
            size(step_view.scratch_bytes),
            duration(step_view.seconds),
        )
        rows.append([str(number), step_view.title, step_view.groups, result, *figures])
    return rows


def how_steps_run(tensors: TensorGroup) -> list[str]:
    """Say of each step that sends anything whether NCCL runs it as one collective."""
    lines = []
    for number, view in enumerate(tensors.step_views, 1):
        each = " a round" * (view.rounds > 1)
        ways = [
            f"one {call.collective}{each}" if call.collective else f"messages, as {call.obstacle}"
            for call in view.calls
            if call.collective or call.obstacle
        ]
        if ways:
            lines.append(f"Step {number} is {' or '.join(ways)}.")
    return lines


def found_by(view: PlanView) -> list[str]:
    strategies = dict.fromkeys(t.strategy for t in view.plan.tensors if t.strategy)
    return [f"Found by: {printable(', '.join(strategies))}."] if strategies else []


def left_out(groups: Iterable[TensorGroup]) -> str:
    """Count tensors that a view has no room for, with their bytes."""
    rest = list(groups)
    count, sent = sum(len(one.names) for one in rest), sum(one.total_bytes for one in rest)
    return f"{counted(count, 'more tensor')}, with {size(sent)} sent in all"


def memory(view: PlanView) -> str:
    limit = view.plan.memory_limit
    within = "there is no memory limit" if limit is None else f"the memory limit is {size(limit)}"
    return f"Scratch is at most {size(view.plan.cost.scratch_bytes)} a rank; {within}."


def pace(view: PlanView) -> list[str]:
    """How steps overlap, which is why their times need not add up."""
    if view.has_many:
        phases = max(((s.start or 0) + s.rounds for s in view.plan.steps), default=0)
        return [
            f"Tensors share {counted(phases, 'phase')}, and are timed here as if alone."
        ] * bool(phases)
    step_views = view.tensor_groups[0].step_views
    rounds = max((step_view.rounds for step_view in step_views), default=1)
    overlap = " The steps overlap, each a round behind the one before." * (len(step_views) > 1)
    return [f"Runs in {rounds:,} rounds.{overlap}"] * (rounds > 1)


def glossary(texts: Iterable[str]) -> list[str]:
    used = {word for text in texts for word in text.split()}
    return [f"{word}: {meaning}." for word, meaning in _RULES.items() if word in used]


def on_the_floor(view: PlanView) -> list[str]:
    plan, start = view.plan, "The floor counts bytes and one step's latency"
    if plan.cost.bottleneck not in ("latency", "messages") or not plan.floor.seconds:
        return []
    if plan.cost.seconds < _NEAR_THE_FLOOR * plan.floor.seconds:
        return []
    if plan.memory_limit is not None and any(step.rounds > 1 or step.start for step in plan.steps):
        return [f"{start}; each round under the limit adds more."]
    return [f"{start}; here hops and messages add more."]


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
    if cost.connection_bytes:
        rows.append(["NCCL's buffers, at most", size(cost.connection_bytes)])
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
    nccl = topology.nccl

    def speed(link: Link, hop: float) -> str:
        if nccl:
            return f"{rate(link.bandwidth)}, {duration(hop)} a hop"
        return (
            f"{rate(link.bandwidth)}, {duration(link.latency)} a step, "
            f"{duration(link.overhead)} a message"
        )

    hops = (nccl.intra_hop, nccl.inter_hop) if nccl else (0, 0)
    rows = [["nodes", "one"], ["inside a node", speed(topology.intra, hops[0])]]
    if topology.ranks_per_node or topology.nodes:
        ranks = counted(topology.ranks_per_node or 0, "rank")
        where = f"{len(set(topology.nodes))}, as mapped" if topology.nodes else f"{ranks} each"
        nics = counted(topology.nics_per_node or 0, "NIC")
        rows[0][1] = f"{where}, {f'{nics} a node' if topology.nics_per_node else 'a NIC a rank'}"
        rows.append(["each NIC", speed(topology.inter, hops[1])])
    rows.append(["local copies", rate(topology.copy_bandwidth)])
    if nccl:
        launch = f"{duration(nccl.launch)} to start a call"
        rows.append(["backend", f"NCCL, with a process group for each mesh axis; {launch}"])
    else:
        rows.append(["backend", "messages, as on gloo and MPI; a GPU preset prices NCCL's calls"])
    if topology.note:
        rows.append(["note", printable(topology.note)])
    return rows
