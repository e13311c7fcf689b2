"""The few sentences that every view of a plan starts with."""

import math

import numpy as np

from ..ir.geometry.columns import total
from . import facts
from .comparison import Comparison, has_floor, verdict
from .model import PlanView, TensorGroup
from .one_rank import peers_of
from .units import BOTTLENECKS, counted, duration, printable, ratio, size


def answer(view: PlanView, comparison: Comparison | None) -> list[str]:
    """Say how long the plan takes, what limits it, and how it stands against the plain route."""
    plan, cost = view.plan, view.plan.cost
    first = f"Takes {duration(cost.seconds)}, predicted"
    if has_floor(plan) and plan.floor.seconds:
        first += f" ({ratio(cost.seconds, plan.floor.seconds)} the floor)".replace(
            ">1x", "just above"
        )
    if cost.bottleneck:
        first += f", limited by {BOTTLENECKS[cost.bottleneck]}"
    lines = [f"{first}."]
    if comparison:
        lines.append(verdict(comparison)[0])
    if len(plan.tensors) > 1 and cost.total_bytes:
        lines += [_costliest(view), _busiest_link(view)]
    return lines


def _costliest(view: PlanView) -> str:
    def share(tensors: TensorGroup) -> str:
        sent = tensors.total_bytes
        count = f"{counted(len(tensors.names), 'tensor')}, " * (len(tensors.names) > 1)
        part = sent / view.plan.cost.total_bytes
        return f"{view.title_of(tensors)} ({count}{size(sent)}, {part:.0%})"

    groups = [tensors for tensors in view.tensor_groups if tensors.total_bytes]
    line = f"Costliest tensors, by bytes sent: {'; then '.join(map(share, groups[:2]))}."
    dearest = max(groups, key=lambda tensors: tensors.total_bytes / len(tensors.names))
    if dearest is groups[0] or (dearest is groups[1] and len(dearest.names) == 1):
        return line
    each = size(dearest.total_bytes / len(dearest.names))
    return f"{line} The costliest single one is {printable(dearest.names[0])} ({each})."


def _busiest_link(view: PlanView) -> str:
    """Name the link and direction whose bytes take the longest, and the largest peer on it."""
    topology, (near, far) = view.plan.topology, view.flow
    by_node = np.array([total(view.node, own, int(view.node.max()) + 1) for own in far])
    nics = topology.nics_per_node or math.inf
    times = [near.max() / topology.intra.bandwidth, far.max() / topology.inter.bandwidth]
    link = int(np.argmax([*times, by_node.max() / nics / topology.inter.bandwidth]))
    sent, received = (near, far, by_node)[link]
    receives = received.max() >= sent.max()
    loads, way = (received, "into") if receives else (sent, "out of")
    busiest, is_far, is_shared = int(loads.argmax()), link > 0, link == 2
    others = int((loads == loads[busiest]).sum()) - 1
    alike = f", as for {counted(others, 'other node' if is_shared else 'other rank')}"
    amount = f"{size(int(loads[busiest]))} {'between nodes' if is_far else 'inside its node'}"
    if is_shared:
        shared = f"node {busiest}, whose ranks share {counted(int(nics), 'NIC')}"
        return f"Busiest link: {way} {shared}, with {amount}{alike * bool(others)}."
    steps = (step for tensors in view.tensor_groups for step in tensors.step_views)
    peers = sorted(peers_of(steps, busiest)[int(receives)].items())
    on_it = [pair for pair in peers if (view.node[pair[0]] != view.node[busiest]) == is_far]
    peer, most = max(on_it or peers, key=lambda pair: pair[1])
    return (
        f"Busiest link: {way} {facts.rank_title(view, busiest)}, with {amount}"
        f"{alike * bool(others)}. "
        f"Its largest share is {size(most)} {'from' if receives else 'to'} rank {peer}."
    )
