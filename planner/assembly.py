"""Writes a schedule down as a plan, and verifies it."""

import math

from ..ir.kinds import fitting_kinds
from ..ir.layout import Layout
from ..ir.plan import Plan, Tensor
from ..ir.steps import Buffer, Cost, Move, Replicas, Step, route
from ..ir.verify import verify
from .chunking import Schedule
from .edges import name_collective
from .pricing import Pricer
from .problem import Problem

_TENSOR = "tensor"


def assemble(problem: Problem, schedule: Schedule) -> Plan:
    edges, slices = schedule.route, schedule.slices

    def buffer(name: str, layout: Layout) -> Buffer:
        return Buffer(name=name, layout=layout, dtype=problem.dtype.name)

    def cost_of(start: int, stop: int) -> Cost:
        loads = [edge.load for edge in edges[start:stop]]
        pricer = Pricer(loads, problem.topology, first=start == 0, last=stop == len(edges))
        return pricer.cost(slices)

    buffers = [
        buffer("source", problem.source),
        *(buffer(f"stage{number}", edge.source) for number, edge in enumerate(edges[1:], 1)),
        buffer("target", problem.target),
    ]
    steps: list[Step] = []
    for number, edge in enumerate([] if _is_idle(schedule) else edges):
        routing = edge.load.routing
        kind, groups = name_collective(edge.load)
        op = routing.source.op if routing.reduces else None
        held, wanted = buffers[number : number + 2]
        step = Step(
            kind=kind,
            groups=groups,
            moves=(Move(tensor=_TENSOR, input=held, output=wanted, reduce=op, slices=slices),),
            rounds=math.prod(cut.parts for cut in slices),
            replicas=Replicas(nodes=problem.nodes),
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

    nothing = Cost(
        seconds=0, total_bytes=0, inter_node_bytes=0, busiest_rank_bytes=0, scratch_bytes=0
    )
    plan = Plan(
        format_version=1,
        tensors=(Tensor(name=_TENSOR, source=buffers[0], target=buffers[-1]),),
        steps=tuple(steps),
        topology=problem.topology,
        objective=problem.objective,
        memory_limit=problem.memory_limit,
        cost=cost_of(0, len(edges)) if len(steps) > 1 else steps[0].cost if steps else nothing,
        floor=problem.floor,
    )
    verify(plan)
    return plan


def _is_idle(schedule: Schedule) -> bool:
    return len(schedule.route) == 1 and schedule.route[0].load.changes_nothing


def _as_all_reduce(reduction: Step, gathering: Step) -> Move | None:
    """Reducing and then gathering in the same groups is an all_reduce, which backends may have."""
    if (
        reduction.kind not in ("reduce", "reduce_scatter")
        or gathering.kind not in ("broadcast", "all_gather")
        or reduction.groups != gathering.groups
    ):
        return None
    (first,), (second,) = reduction.moves, gathering.moves
    if "all_reduce" not in fitting_kinds(route(reduction, first.input, second.output)):
        return None
    return first.model_copy(update={"via": first.output.layout, "output": second.output})
