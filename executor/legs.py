"""A plan's legs as the executor runs them, forwards or back."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.dtypes import DTYPES, DType, Reduction
from ..ir.plan import Plan
from ..ir.steps import Buffer, route, wire_dtype
from ..ir.timeline import Leg, legs_of
from .pieces import Deals, deals_of


class Dealings(NamedTuple):
    """One rank's part in a leg."""

    deals: Deals
    wire: DType
    op: Reduction | None
    blank: float
    """What the output holds where nothing goes into it."""


def forwards(plan: Plan) -> list[Leg]:
    """With a copy for each tensor that needs no step."""
    legs = legs_of(plan)
    written, first = {leg.target.name for leg in legs}, min((leg.start for leg in legs), default=0)
    idle = (tensor for tensor in plan.tensors if tensor.target.name not in written)
    return legs + [Leg(None, tensor.source, tensor.target, start=first) for tensor in idle]


def backwards(legs: Sequence[Leg], target: Buffer) -> list[Leg]:
    """The way back from `target`, which carries its gradient."""
    end = max(leg.start + leg.rounds for leg in legs)
    back, name = [], target.name
    for leg in reversed(legs):
        if leg.target.name == name:
            name, start = leg.source.name, end - leg.start - leg.rounds
            back.append(leg._replace(source=leg.target, target=leg.source, start=start))
    return back


def dealings(leg: Leg, rank: int, transposed: bool) -> Dealings:
    held, wanted = DTYPES[leg.source.dtype], DTYPES[leg.target.dtype]
    if transposed:
        return Dealings(
            deals_of(route(leg.step, leg.target, leg.source), rank, True), held, "sum", 0
        )
    routing = route(leg.step, leg.source, leg.target)
    blank = wanted.identity(routing.target.op or "sum")
    wire = wire_dtype(routing, held, wanted)
    return Dealings(deals_of(routing, rank, False), wire, routing.source.op, blank)


def handed_on(legs: Sequence[Leg], ends: Sequence[Buffer]) -> set[str]:
    """The buffers that hold a round at a time, as the next phase takes each round away."""
    readers = Counter(leg.source.name for leg in legs)
    readers.update(2 * [end.name for end in ends])
    read_as = {leg.source.name: (leg.slices, leg.start - 1) for leg in legs}
    return {
        leg.target.name
        for leg in legs
        if leg.rounds > 1
        and readers[leg.target.name] == 1
        and read_as[leg.target.name] == (leg.slices, leg.start)
    }
