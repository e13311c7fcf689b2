"""The few sentences that every view of a plan starts with."""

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
        first += f" ({ratio(cost.seconds, plan.floor.seconds)} the floor)"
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
    """Name the rank, link and direction whose bytes take the longest, and its largest peer."""
    topology, flow = view.plan.topology, view.flow
    is_far = flow[1].max() / topology.inter.bandwidth > flow[0].max() / topology.intra.bandwidth
    own = flow[int(is_far)]
    receives = own[1].max() >= own[0].max()
    by_rank = own[int(receives)]
    rank = int(by_rank.argmax())
    steps = (step for tensors in view.tensor_groups for step in tensors.step_views)
    peers = sorted(peers_of(steps, rank)[int(receives)].items())
    on_it = [pair for pair in peers if (view.node[pair[0]] != view.node[rank]) == is_far]
    peer, most = max(on_it or peers, key=lambda pair: pair[1])
    others = int((by_rank == by_rank[rank]).sum()) - 1
    alike = f", as for {counted(others, 'other rank')}" * bool(others)
    link = "between nodes" if is_far else "inside its node"
    return (
        f"Busiest link: {'into' if receives else 'out of'} {facts.rank_title(view, rank)}, "
        f"with {size(int(by_rank[rank]))} {link}{alike}. "
        f"Its largest share is {size(most)} {'from' if receives else 'to'} rank {peer}."
    )
