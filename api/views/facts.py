"""Builds the sentences and table rows that the terminal, the page and the pictures share."""

import math
from collections.abc import Sequence

import numpy as np

from ..ir.calls import StepCall
from ..ir.geometry.columns import total
from ..ir.layout.layout import Layout
from ..ir.plan import Plan
from ..ir.topology import Link, Topology
from .comparison import Comparison, has_floor, verdict
from .model import PlanView, TensorGroup
from .one_rank import peers_of
from .units import (
    BOTTLENECKS,
    counted,
    duration,
    mesh_text,
    printable,
    ranks_text,
    ranks_title,
    rate,
    ratio,
    size,
    size_in_both,
)

STEP_HEADER = ("", "step", "groups\nx ranks", "result", "busiest\nrank", "scratch", "predicted")
ON_NCCL = "That is on NCCL, given a process group for each mesh axis. gloo uses messages."
SCRATCH = "Scratch is the memory that a rank needs beyond its input and output."
PHASE = "A phase is a set of transfers that run at the same time."
_ON_THE_DEFAULT = (
    "These default speeds are a GPU server's. CPUs on gloo or MPI are far slower; "
    "'shardplan calibrate' measures yours."
)
_NEAR_THE_FLOOR = 1.5
NO_STEP = "No step is needed: both layouts place every element alike."


def layout_text(layout: Layout, most: int | None = 16) -> str:
    """Format a layout with its mesh and ranks. `most` limits the entries in the list of ranks."""
    where = f" on mesh {mesh_text(layout.mesh)}" if layout.mesh else ""
    return f"{layout}{where}, {ranks_title(layout.ranks, most)}"


def rank_title(view: PlanView, rank: int) -> str:
    return f"rank {rank}" + f" on node {view.node[rank]}" * view.has_nodes


def heading(view: PlanView) -> list[str]:
    """Return three lines: what is moved, where from and where to."""
    whole = size(sum(tensors.size_bytes * len(tensors.names) for tensors in view.tensor_groups))
    count = counted(len(view.plan.tensors), "tensor")
    lines = [f"{count if view.has_many else view.tensor_groups[0].form}, {whole}"]
    for word, end in (("from", 0), ("to  ", -1)):
        layouts = [tensors.buffers[end].layout for tensors in view.tensor_groups]
        if not view.has_many:
            lines.append(f"{word} {layout_text(layouts[0], view.limit(16))}")
            continue
        mesh, *others = dict.fromkeys(layout.mesh for layout in layouts)
        where = f"mesh {mesh_text(mesh)}, " if mesh and not others else ""
        ranks = sorted(set().union(*(layout.ranks for layout in layouts)))
        lines.append(f"{word} {where}ranks {ranks_text(ranks, view.limit(16))}")
    return lines


def step_rows(tensors: TensorGroup) -> list[list[str]]:
    """Return the rows of the table of steps, whose columns are `STEP_HEADER`."""
    rows = []
    for number, step in enumerate(tensors.step_views, 1):
        figures = size(step.busiest_rank_bytes), size(step.scratch_bytes), duration(step.seconds)
        rows.append([str(number), step.title, step.groups, tensors.layout_texts[number], *figures])
    return rows


def call_text(call: StepCall, rounds: int) -> str:
    """Say whether NCCL runs a step as a collective or as messages. A local step gives ""."""
    if call.collective:
        return f"one {call.collective}{' a round' * (rounds > 1)}"
    return f"messages, as {call.obstacle}" if call.obstacle else ""


def ways_of(tensors: TensorGroup) -> dict[int, str]:
    """Return how NCCL runs each step that communicates, by the step's number."""
    ways = (
        " or ".join(filter(None, (call_text(call, step.rounds) for call in step.calls)))
        for step in tensors.step_views
    )
    return {number: way for number, way in enumerate(ways, 1) if way}


def found_by(view: PlanView) -> list[str]:
    strategies = dict.fromkeys(t.strategy for t in view.plan.tensors if t.strategy)
    return [f"Found by: {printable(', '.join(strategies))}."] if strategies else []


def left_out(
    groups: Sequence[TensorGroup], verb: str, options: str = "--all, or --tensor NAME"
) -> list[str]:
    """Return a line that counts the tensors which were not listed or drawn, if there are any."""
    count = counted(sum(len(tensors.names) for tensors in groups), "more tensor")
    sent = size(sum(tensors.total_bytes for tensors in groups))
    return [f"Not {verb}: {count}, with {sent} sent in all. Use {options}."] if groups else []


def memory_note(view: PlanView) -> str:
    limit = view.plan.memory_limit
    within = "there is no memory limit" if limit is None else f"the memory limit is {size(limit)}"
    return f"Scratch is at most {size(view.plan.cost.scratch_bytes)} a rank; {within}."


def _turns(plan: Plan) -> int:
    """Count the rounds of a plan of one tensor, or the phases of a plan of several."""
    if len(plan.tensors) > 1:
        return max(((step.start or 0) + step.rounds for step in plan.steps), default=0)
    return max((step.rounds for step in plan.steps), default=0)


def overlap_notes(view: PlanView) -> list[str]:
    """Return a note if steps overlap in time, in which case their times do not add up."""
    plan, turns = view.plan, _turns(view.plan)
    if len(plan.tensors) > 1:
        note = (
            "A step's time and scratch are those of its tensors moved alone, one after another. "
            f"In the plan, all tensors share {counted(turns, 'phase')}. {PHASE}"
        )
        return [note] if turns else []
    overlap = " The steps overlap, each a round behind the one before." * (len(plan.steps) > 1)
    return [f"Runs in {turns:,} rounds, each with a part of the tensor.{overlap}"] * (turns > 1)


def floor_notes(view: PlanView) -> list[str]:
    """Define the floor, and explain why a latency-bound plan is far above it, if it is."""
    plan = view.plan
    if not has_floor(plan):
        return []
    note = "The floor is a lower bound: no plan can send less, or be predicted to be faster."
    is_far = plan.floor.seconds and plan.cost.seconds >= _NEAR_THE_FLOOR * plan.floor.seconds
    if is_far and plan.cost.bottleneck in ("latency", "messages"):
        note += " It counts bytes and one step's latency; more rounds, hops and messages add time."
    return [note]


def totals(view: PlanView) -> list[list[str]]:
    """Return the table of the plan's totals beside the floor. The first row is the header."""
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
    """Return a table of what the predictions assume: nodes, link speeds and the backend."""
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
        rows.append(["backend", "point-to-point messages; a GPU preset prices NCCL's calls"])
    if topology == Topology():
        rows.append(["note", _ON_THE_DEFAULT])
    if topology.note:
        rows.append(["note", printable(topology.note)])
    return rows


def headline(view: PlanView, comparison: Comparison | None) -> list[str]:
    """Return sentences on the plan's time, its bottleneck and its gain."""
    plan, cost = view.plan, view.plan.cost
    first = f"Takes {duration(cost.seconds)}, predicted"
    if has_floor(plan) and plan.floor.seconds:
        times = ratio(cost.seconds, plan.floor.seconds).replace(">1x", "just above")
        first += f" ({times} the floor)"
    unlimited = comparison and comparison.without_limit
    if unlimited:
        first += f", limited by the memory limit of {size(plan.memory_limit or 0)}"
        if (turns := _turns(plan)) > 1:
            first += f", which forces {turns:,} {'phases' if len(plan.tensors) > 1 else 'rounds'}"
    elif cost.bottleneck:
        first += f", limited by {BOTTLENECKS[cost.bottleneck]}"
    lines = [f"{first}."]
    if unlimited:
        lines.append(
            f"Without the limit it would take {duration(unlimited.seconds)}, "
            f"with {size(unlimited.scratch_bytes)} of scratch."
        )
    if plan.memory_limit is not None and cost.connection_bytes:
        lines.append(
            f"NCCL's buffers take up to {size(cost.connection_bytes)} more on a GPU, "
            "which the memory limit does not count."
        )
    if comparison:
        lines.append(verdict(comparison)[0])
    return lines


def answer(view: PlanView, comparison: Comparison | None) -> list[str]:
    """Return the sentences that open a view: the headline, and for a model its largest loads."""
    has_loads = len(view.plan.tensors) > 1 and view.plan.cost.total_bytes
    return headline(view, comparison) + (
        [_costliest(view), _busiest_link(view)] if has_loads else []
    )


def _costliest(view: PlanView) -> str:
    """Return a sentence that names the tensors which send the most bytes."""

    def share(tensors: TensorGroup) -> str:
        sent = tensors.total_bytes
        count = f"{counted(len(tensors.names), 'tensor')}, " * (len(tensors.names) > 1)
        part = sent / view.plan.cost.total_bytes
        return f"{view.title_of(tensors)} ({count}{size(sent)}, {part:.0%})"

    groups = [tensors for tensors in view.tensor_groups if tensors.total_bytes]
    line = f"Costliest tensors, by bytes sent: {'; then '.join(map(share, groups[:2]))}."
    costliest = max(groups, key=lambda tensors: tensors.total_bytes / len(tensors.names))
    if costliest is groups[0] or (costliest is groups[1] and len(costliest.names) == 1):
        return line
    each = size(costliest.total_bytes / len(costliest.names))
    return f"{line} The costliest single one is {printable(costliest.names[0])} ({each})."


def _busiest_link(view: PlanView) -> str:
    """Return a sentence on the link that is busy the longest, and the largest peer on it."""
    topology, (near, far) = view.plan.topology, view.flow
    by_node = np.array([total(view.node, per_rank, int(view.node.max()) + 1) for per_rank in far])
    nics = topology.nics_per_node or math.inf
    times = [near.max() / topology.intra.bandwidth, far.max() / topology.inter.bandwidth]
    link = int(np.argmax([*times, by_node.max() / nics / topology.inter.bandwidth]))
    sent, received = (near, far, by_node)[link]
    receives = received.max() >= sent.max()
    loads, way = (received, "into") if receives else (sent, "out of")
    busiest, is_far, is_shared = int(loads.argmax()), link > 0, link == 2
    others = int((loads == loads[busiest]).sum()) - 1
    ties = f", as for {counted(others, 'other node' if is_shared else 'other rank')}"
    amount = f"{size(int(loads[busiest]))} {'between nodes' if is_far else 'inside its node'}"
    if is_shared:
        shared = f"node {busiest}, whose ranks share {counted(int(nics), 'NIC')}"
        return f"Busiest link: {way} {shared}, with {amount}{ties * bool(others)}."
    steps = (step for tensors in view.tensor_groups for step in tensors.step_views)
    peers = sorted(peers_of(steps, busiest)[int(receives)].items())
    on_it = [pair for pair in peers if (view.node[pair[0]] != view.node[busiest]) == is_far]
    peer, most = max(on_it or peers, key=lambda pair: pair[1])
    return (
        f"Busiest link: {way} {rank_title(view, busiest)}, with {amount}"
        f"{ties * bool(others)}. "
        f"Its largest share is {size(most)} {'from' if receives else 'to'} rank {peer}."
    )
