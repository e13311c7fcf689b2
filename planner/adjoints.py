"""Builds the adjoint of a plan: its backward pass, within the same memory limit."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from ..ir.chunks import Chunks, count_chunks
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, warn
from ..ir.kinds import ADJOINT_KINDS
from ..ir.layout.layout import shard_table
from ..ir.limits import MAX_PHASES, at_most
from ..ir.plan import Plan, buffer_node
from ..ir.schedule import Schedule
from ..ir.steps import Staging, Step, buffers_of, routing_between
from .cost.plans import PricedPlan
from .passes.chunking import chunkings


def adjoint_of(plan: Plan) -> Plan:
    """Return the plan that takes the gradients of a plan's outputs to those of its inputs.

    It sums wherever the forward plan replicates, so it may need more rounds to fit the same limit.
    """
    for move in (move for step in plan.steps for move in step.moves):
        if move.reduce not in (None, "sum"):
            raise ShardplanError(
                f"The plan reduces {move.input.layout} with {move.reduce}, which is not linear, "
                "and only a sum has an adjoint; plan the way back by itself."
            )
    reverse, tried = _reversed(plan), []
    for move in (move for step in reverse.steps for move in step.moves if move.reduce):
        dtype = DTYPES[move.input.dtype]
        # Narrow floats have gradients, which are summed in a wider dtype.
        if not dtype.reducible and not dtype.name.startswith("float8"):
            raise ShardplanError(
                f"The adjoint would add up copies, but {dtype.name} cannot be summed; "
                "use a signed integer or a floating dtype."
            )
    for variant in _variants(reverse):
        tried.append(priced := PricedPlan(variant))
        if priced.estimate.fits:
            return priced.with_costs()
    if len(plan.tensors) > 1:
        return _one_by_one(plan)
    least = min(tried, key=lambda priced: priced.estimate.scratch_bytes)
    warn(
        f"The backward pass may need {least.estimate.scratch_bytes:,} bytes of scratch, above the "
        f"memory limit of {plan.memory_limit:,}, even in many rounds."
    )
    return PricedPlan(least.plan.model_copy(update={"memory_limit": None})).with_costs()


def _reversed(plan: Plan) -> Plan:
    """Reverse a verified plan: every piece is sent back, and summed on arrival.

    The result still has the costs of `plan`, so the caller must price it.
    """
    import networkx as nx

    schedule, adjoint = Schedule(plan), not plan.is_adjoint
    end = max((reshard.stop for reshard in schedule.reshards), default=0)
    stops = {reshard.number: reshard.stop for reshard in schedule.reshards}
    # A buffer that the target does not depend on has no gradient.
    targets = [buffer_node(tensor.target) for tensor in plan.tensors]
    needed = set(chain.from_iterable(nx.bfs_layers(schedule.graph.reverse(copy=False), targets)))
    steps = []
    for number, step in reversed(list(enumerate(plan.steps, 1))):
        moves = [move for move in step.moves if buffer_node(move.output) in needed]
        for move in moves:
            routing = routing_between(step, move.input, move.output, plan.is_adjoint)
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
    turned = tuple(
        tensor.model_copy(update={"source": tensor.target, "target": tensor.source})
        for tensor in plan.tensors
    )
    return plan.model_copy(update={"tensors": turned, "steps": tuple(steps), "is_adjoint": adjoint})


def _one_by_one(plan: Plan) -> Plan:
    """Return the adjoint of many tensors that take turns, each with the whole memory limit."""
    steps_of: dict[str, list[Step]] = defaultdict(list)
    for step in plan.steps:
        for move in step.moves:
            steps_of[move.tensor].append(step.model_copy(update={"moves": (move,), "start": None}))
    parts = [
        adjoint_of(plan.model_copy(update={"tensors": (one,), "steps": tuple(steps_of[one.name])}))
        for one in plan.tensors
    ]
    steps: list[Step] = []
    first = 0
    for part in parts:
        reshards = Schedule(part).reshards
        starts = {reshard.number: first + reshard.start for reshard in reversed(reshards)}
        steps += (s.model_copy(update={"start": starts[n]}) for n, s in enumerate(part.steps, 1))
        first += max((reshard.stop for reshard in reshards), default=0)
    at_most(first, MAX_PHASES, "The number of phases", "raise the memory limit")
    changes = {
        "tensors": tuple(part.tensors[0] for part in parts),
        "steps": tuple(steps),
        "memory_limit": plan.memory_limit if all(part.memory_limit for part in parts) else None,
    }
    return PricedPlan(parts[0].model_copy(update=changes)).with_costs()


def _variants(plan: Plan) -> Iterator[Plan]:
    """Yield a plan with ever less staging. One tensor also takes ever more rounds."""
    moves = [move for step in plan.steps for move in step.moves]
    tables = [shard_table(buffer.layout) for move in moves for buffer in buffers_of(move)]
    rounds = max((step.rounds for step in plan.steps), default=1)
    if any(step.staging == "even" for step in plan.steps):
        yield plan
    stagings: tuple[Staging, ...] = ("full", "minimal")
    for staging in stagings:
        steps = tuple(step.model_copy(update={"staging": staging}) for step in plan.steps)
        yield (staged := plan.model_copy(update={"steps": steps}))
        if len(plan.tensors) > 1:
            continue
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
