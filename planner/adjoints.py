"""Builds the adjoint of a plan: its backward pass, within the same memory limit."""

from collections.abc import Iterator

from ..ir.chunks import Chunks, count_chunks
from ..ir.errors import warn
from ..ir.kinds import ADJOINT_KINDS
from ..ir.layout.layout import shard_table
from ..ir.plan import Plan, buffer_node
from ..ir.schedule import Schedule
from ..ir.steps import Staging, buffers_of, routing_between
from .cost.plans import PricedPlan
from .passes.chunking import chunkings


def adjoint_of(plan: Plan) -> Plan:
    """Return the plan that takes the gradients of a plan's outputs to those of its inputs.

    It sums wherever the forward plan replicates, so it may need more rounds to fit the same limit.
    """
    tried = []
    for variant in _variants(_reversed(plan)):
        tried.append(priced := PricedPlan(variant))
        if priced.estimate.fits:
            return priced.with_costs()
    least = min(tried, key=lambda priced: priced.estimate.scratch_bytes)
    warn(
        f"The backward pass may need {least.estimate.scratch_bytes:,} bytes of scratch, above the "
        f"memory limit of {plan.memory_limit:,}, even in many rounds."
    )
    return PricedPlan(least.plan.model_copy(update={"memory_limit": None})).with_costs()


def _reversed(plan: Plan) -> Plan:
    """Reverse a verified plan of one tensor: every piece is sent back, and summed on arrival.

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


def _variants(plan: Plan) -> Iterator[Plan]:
    """Yield a plan in more and more rounds, first with full staging and then with minimal."""
    moves = [move for step in plan.steps for move in step.moves]
    tables = [shard_table(buffer.layout) for move in moves for buffer in buffers_of(move)]
    rounds = max((step.rounds for step in plan.steps), default=1)
    stagings: tuple[Staging, ...] = ("full", "minimal")
    for staging in stagings:
        steps = tuple(step.model_copy(update={"staging": staging}) for step in plan.steps)
        yield (staged := plan.model_copy(update={"steps": steps}))
        for chunks in chunkings(tables, plan.order, finely=False):
            if count_chunks(chunks) > rounds:
                yield _in_chunks(staged, chunks)


def _in_chunks(plan: Plan, chunks: Chunks) -> Plan:
    steps = []
    for step in plan.steps:
        moves = tuple(move.model_copy(update={"slices": chunks}) for move in step.moves)
        changes = {"moves": moves, "rounds": count_chunks(chunks), "start": None}
        steps.append(step.model_copy(update=changes))
    return plan.model_copy(update={"steps": tuple(steps)})
