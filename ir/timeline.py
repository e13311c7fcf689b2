"""When each part of a plan runs. Time passes in phases, each with one set of transfers."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .chunks import Chunking
from .plan import Plan
from .steps import Buffer, Step, hops


class Leg(NamedTuple):
    """One transfer of one tensor. Its round `r` runs in phase `start + r`."""

    step: Step | None
    """None where every rank copies its own shard."""
    source: Buffer
    target: Buffer
    slices: tuple[Chunking, ...] = ()
    start: int = 0
    number: int = 0
    """The step's place in the plan, from 1."""

    @property
    def rounds(self) -> int:
        return self.step.rounds if self.step else 1


def legs_of(plan: Plan) -> list[Leg]:
    """A step with no `start` follows all before it: by one round if it continues a pipeline."""
    readers = Counter(move.input.name for step in plan.steps for move in step.moves)
    readers.update(tensor.target.name for tensor in plan.tensors)
    legs: list[Leg] = []
    handed_on, end = None, 0
    for number, step in enumerate(plan.steps, 1):
        inputs = [(move.input.name, move.slices) for move in step.moves]
        if step.start is not None:
            start = step.start
        elif step.rounds > 1 and inputs == handed_on and all(readers[n] == 1 for n, _ in inputs):
            start = legs[-1].start + 1
        else:
            start = end
        handed_on = [(move.output.name, move.slices) for move in step.moves]
        legs += (
            Leg(step, *hop, move.slices, start + depth, number)
            for move in step.moves
            for depth, hop in enumerate(hops(move))
        )
        end = max(end, legs[-1].start + step.rounds)
    return legs


def by_phase(legs: Iterable[Leg]) -> list[list[tuple[Leg, int]]]:
    """For each phase in which anything runs, the legs at work and their rounds."""
    phases: dict[int, list[tuple[Leg, int]]] = defaultdict(list)
    for leg in legs:
        for turn in range(leg.rounds):
            phases[leg.start + turn].append((leg, turn))
    return [phases[phase] for phase in sorted(phases)]
