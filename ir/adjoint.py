"""Builds a plan's adjoint, which takes the gradients of its outputs to those of its inputs."""

from .kinds import Kind
from .plan import Plan, buffer_node
from .schedule import Schedule
from .steps import routing_between

ADJOINT_KINDS: dict[Kind, Kind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "broadcast": "reduce",
    "reduce": "broadcast",
    "scatter": "gather",
    "gather": "scatter",
}
"""Every other kind is its own adjoint."""


def transposed(plan: Plan) -> Plan:
    """Reverse a verified plan of one tensor: every piece goes back, and is summed there.

    The result still has the costs of `plan`, so the caller must price it.
    """
    import networkx as nx

    (tensor,) = plan.tensors
    schedule, adjoint = Schedule(plan), not plan.adjoint
    end = max((reshard.stop for reshard in schedule.reshards), default=0)
    stops = {reshard.number: reshard.stop for reshard in schedule.reshards}
    # A buffer that the target does not depend on has no gradient.
    target = buffer_node(tensor.target)
    needed = {target, *nx.ancestors(schedule.graph, target)}
    steps = []
    for number, step in reversed(list(enumerate(plan.steps, 1))):
        moves = [move for move in step.moves if buffer_node(move.output) in needed]
        for move in moves:
            routing = routing_between(step, move.input, move.output, plan.adjoint)
            back = {
                "input": move.output,
                "output": move.input,
                "reduce": routing.reduction(adjoint),
            }
            changes = {
                "kind": ADJOINT_KINDS.get(step.kind, step.kind),
                "moves": (move.model_copy(update=back),),
                "start": end - stops[number],
            }
            steps.append(step.model_copy(update=changes))
    turned = tensor.model_copy(update={"source": tensor.target, "target": tensor.source})
    return plan.model_copy(update={"tensors": (turned,), "steps": tuple(steps), "adjoint": adjoint})
