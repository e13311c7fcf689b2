"""A plan as pipelines of transfers."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from ..ir.dtypes import DTYPES, Reduction
from ..ir.plan import Plan
from ..ir.routing import Routing
from ..ir.slices import Slice
from ..ir.steps import Buffer, Step, hops, route


@dataclass(frozen=True, eq=False)
class Transfer:
    """If `transposed`, the adjoint of the step's transfer from `target` to `source`."""

    step: Step | None
    source: Buffer
    target: Buffer
    slices: tuple[Slice, ...] = ()
    transposed: bool = False

    @cached_property
    def routing(self) -> Routing:
        ends = (self.target, self.source) if self.transposed else (self.source, self.target)
        return route(self.step, *ends)

    @property
    def op(self) -> Reduction | None:
        return "sum" if self.transposed else self.routing.source.op

    @property
    def blank(self) -> float:
        """What the output holds where nothing goes into it."""
        op = None if self.transposed else self.routing.target.op
        return DTYPES[self.target.dtype].identity(op or "sum")


class Pipeline:
    """Stages of transfers. Each stage reads what the one before it wrote, a round at a time."""

    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.steps: list[Step] = []
        self.stages: list[list[Transfer]] = []


def pipelines_of(plan: Plan) -> list[Pipeline]:
    readers = Counter(move.input.name for step in plan.steps for move in step.moves)
    readers.update(tensor.target.name for tensor in plan.tensors)
    pipelines: list[Pipeline] = []
    handed_on = None
    for step in plan.steps:
        inputs = [(move.input.name, move.slices) for move in step.moves]
        if step.rounds == 1 or inputs != handed_on or any(readers[name] > 1 for name, _ in inputs):
            pipelines.append(Pipeline(step.rounds))
        handed_on = [(move.output.name, move.slices) for move in step.moves]
        transfers = (
            [Transfer(step, *hop, move.slices) for hop in hops(move)] for move in step.moves
        )
        pipelines[-1].steps.append(step)
        pipelines[-1].stages += map(list, zip(*transfers, strict=True))

    written = {move.output.name for step in plan.steps for move in step.moves}
    copies = [
        Transfer(None, t.source, t.target) for t in plan.tensors if t.target.name not in written
    ]
    if copies:
        pipelines.append(Pipeline(1))
        pipelines[-1].stages.append(copies)
    return pipelines


def transposed(pipelines: list[Pipeline], target: Buffer) -> list[Pipeline]:
    """The way back from `target`, which carries its gradient. It uses messages only."""
    back, name = [], target.name
    for pipeline in reversed(pipelines):
        back.append(Pipeline(pipeline.rounds))
        for transfer in (transfer for stage in reversed(pipeline.stages) for transfer in stage):
            if transfer.target.name == name:
                name = transfer.source.name
                back[-1].stages.append(
                    [
                        Transfer(
                            transfer.step, transfer.target, transfer.source, transfer.slices, True
                        )
                    ]
                )
    return [pipeline for pipeline in back if pipeline.stages]
