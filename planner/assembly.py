"""Writes a schedule down as a plan, and verifies it."""

import math
from collections.abc import Sequence

from ..ir.kinds import fitting_kinds
from ..ir.layout.layout import shard_table
from ..ir.plan import Plan, Tensor
from ..ir.steps import Buffer, Cost, Floor, Move, Replicas, Step, route
from ..ir.verify import verify
from .chunking import Schedule
from .edges import Route, name_collective
from .pricing import Pricer
from .problem import Problem

_TENSOR = "tensor"
NO_COST = Cost(seconds=0, total_bytes=0, inter_node_bytes=0, busiest_rank_bytes=0, scratch_bytes=0)


def assemble(problem: Problem, schedule: Schedule) -> Plan:
    steps = steps_of(problem, schedule)
    cost = steps[0].cost if steps else NO_COST
    if len(steps) > 1:
        cost = Pricer([e.load for e in schedule.route], problem.topology).cost(schedule.slices)
    return verified(problem, [tensor_of(problem)], steps, cost, problem.floor)


def verified(
    options: Problem, tensors: Sequence[Tensor], steps: Sequence[Step], cost: Cost, floor: Floor
) -> Plan:
    plan = Plan(
        format_version=1,
        tensors=tuple(tensors),
        steps=tuple(steps),
        topology=options.topology,
        objective=options.objective,
        memory_limit=options.memory_limit,
        cost=cost,
        floor=floor,
    )
    verify(plan)
    return plan


def tensor_of(problem: Problem) -> Tensor:
    return Tensor(
        name=_TENSOR,
        source=Buffer(name="source", layout=problem.source, dtype=problem.dtype.name),
        target=Buffer(name="target", layout=problem.target, dtype=problem.target_dtype.name),
    )


def steps_of(problem: Problem, schedule: Schedule) -> list[Step]:
    edges, slices, tensor = schedule.route, schedule.slices, tensor_of(problem)

    def cost_of(start: int, stop: int) -> Cost:
        loads = [edge.load for edge in edges[start:stop]]
        pricer = Pricer(loads, problem.topology, first=start == 0, last=stop == len(edges))
        return pricer.cost(slices)

    stages = (
        Buffer(name=f"stage{number}", layout=edge.source, dtype=edge.load.held_dtype.name)
        for number, edge in enumerate(edges[1:], 1)
    )
    buffers = [tensor.source, *stages, tensor.target]
    steps: list[Step] = []
    for number, edge in enumerate([] if is_idle(edges) else edges):
        routing = edge.load.routing
        kind, groups = name_collective(edge.load)
        op = routing.source.op if routing.reduces else None
        held, wanted = buffers[number : number + 2]
        step = Step(
            kind=kind,
            groups=groups,
            moves=(Move(tensor=_TENSOR, input=held, output=wanted, reduce=op, slices=slices),),
            rounds=math.prod(cut.parts for cut in slices),
            replicas=Replicas(rotation=routing.rotation, nodes=problem.nodes),
            cost=cost_of(number, number + 1),
        )
        if steps and (move := _as_all_reduce(steps[-1], step)):
            merged = {
                "kind": "all_reduce",
                "moves": (move,),
                "cost": cost_of(number - 1, number + 1),
            }
            step = steps.pop().model_copy(update=merged)
        steps.append(step)
    return steps


def is_idle(route: Route) -> bool:
    load = route[0].load
    return len(route) == 1 and load.changes_nothing and load.held_dtype == load.wanted_dtype


def _as_all_reduce(reduction: Step, gathering: Step) -> Move | None:
    """Reducing and then gathering in the same groups is an all_reduce, which backends may have."""
    if (
        reduction.kind not in ("reduce", "reduce_scatter")
        or gathering.kind not in ("broadcast", "all_gather")
        or reduction.groups != gathering.groups
    ):
        return None
    (first,), (second,) = reduction.moves, gathering.moves
    move = first.model_copy(update={"via": first.output.layout, "output": second.output})
    fits = "all_reduce" in fitting_kinds(route(reduction, first.input, second.output))
    casts_early = first.input.dtype != second.output.dtype and shard_table(first.output.layout).op
    return move if fits and not casts_early else None
