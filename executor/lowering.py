"""From a plan to one rank's program. It happens once, so a run does no geometry."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from ..ir.dtypes import DTYPES, DType
from ..ir.errors import ShardplanError, brief
from ..ir.layout import tiling_of
from ..ir.plan import Plan
from ..ir.routing import Routing
from ..ir.steps import Buffer, Step, hops, route
from ..ir.verify import verify
from .arena import Arena, Temporary
from .collectives import Natives, collective, runs_natively
from .exchange import Hop, exchange
from .program import Phase, Program, Shape, Strides, View

_CACHED_PLANS = 1024
_CACHED_PROGRAMS = 32


class Shards(NamedTuple):
    """The shapes that one rank holds before a plan, and after it."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]


class Lowering:
    """A verified plan of one tensor, and the programs made from it so far."""

    def __init__(self, plan: Plan) -> None:
        verify(plan)
        if len(plan.tensors) > 1:
            raise ShardplanError(
                f"The plan moves {len(plan.tensors)} tensors, but a run takes one; "
                "plan each on its own."
            )
        self.plan = plan
        self.source, self.target = plan.tensors[0].source, plan.tensors[0].target
        self.participants = plan.participants
        self.shards = cache(self._shards)
        self.program = lru_cache(_CACHED_PROGRAMS)(self._program)
        self._routings: dict[str, Routing] = {}

    def routing(self, step: Step | None, source: Buffer, target: Buffer) -> Routing:
        if target.name not in self._routings:
            self._routings[target.name] = route(step, source, target)
        return self._routings[target.name]

    def _shards(self, rank: int) -> Shards:
        tilings = (tiling_of(end.layout) for end in (self.source, self.target))
        return Shards(*(tuple(map(t.shape, t.rows_of(rank))) for t in tilings))

    def _program(self, rank: int, strides: tuple[Strides, ...], natives: Natives) -> Program:
        """`strides` has an entry, in elements, for each input and then each output."""
        return _Builder(self, rank, strides).build(natives)


class _ByIdentity:
    """Hashing a plan by value would take longer than a small run."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __hash__(self) -> int:
        return id(self.plan)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.plan is other.plan


@lru_cache(_CACHED_PLANS)
def _cached(key: _ByIdentity) -> Lowering:
    return Lowering(key.plan)


def lowering_of(plan: Plan) -> Lowering:
    if not isinstance(plan, Plan):
        raise ShardplanError(
            f"{brief(plan)} is no Plan; make one with shardplan.plan() or Plan.from_json()."
        )
    return _cached(_ByIdentity(plan))


class _Builder:
    def __init__(self, lowering: Lowering, rank: int, strides: Sequence[Strides]) -> None:
        self.lowering, self.rank = lowering, rank
        inputs, outputs = lowering.shards(rank)
        given = enumerate(zip(inputs + outputs, strides, strict=True))
        views = iter(View(memory, 0, shape, steps) for memory, (shape, steps) in given)
        self.shards = {
            end.name: {row: next(views) for row in tiling_of(end.layout).rows_of(rank)}
            for end in (lowering.source, lowering.target)
        }
        self.arena = Arena(len(strides))
        self.phases: list[Phase] = []
        self.high = False

    def build(self, natives: Natives) -> Program:
        lowering = self.lowering
        for step in lowering.plan.steps:
            if runs_natively(step, natives):
                self._add_collective(step)
            else:
                for together in zip(*map(hops, step.moves), strict=True):
                    self._add_exchange(step, together)
        written = {move.output.name for step in lowering.plan.steps for move in step.moves}
        if lowering.target.name not in written:
            self._add_exchange(None, [(lowering.source, lowering.target)])
        return Program(tuple(self.phases), *self.arena.pack())

    def _add_collective(self, step: Step) -> None:
        (move,) = step.moves
        ((held, wanted),) = self._prepare([(move.input, move.output)], rounds=1)
        staging = self._temporary(DTYPES[move.input.dtype])
        (output,) = wanted.values()
        self.phases.append(
            collective(step, self.rank, next(iter(held.values()), None), output, staging)
        )

    def _add_exchange(self, step: Step | None, ends: Sequence[tuple[Buffer, Buffer]]) -> None:
        rounds = step.rounds if step else 1
        shards = list(self._prepare(ends, rounds))
        dtypes = dict.fromkeys(DTYPES[source.dtype] for source, _ in ends)
        for turn in range(rounds):
            staging = {dtype: self._temporary(dtype) for dtype in dtypes}
            # A wider dtype goes on the low stack, whose alignment does not depend on the total.
            work = {d: self.arena.new(d.accumulator, len(self.phases), high=False) for d in dtypes}
            parts = []
            for (source, target), (held, wanted) in zip(ends, shards, strict=True):
                routing = self.lowering.routing(step, source, target)
                dtype, cast = DTYPES[source.dtype], DTYPES[target.dtype]
                parts.append(Hop(routing, held, wanted, dtype, cast, staging[dtype], work[dtype]))
            self.phases.append(exchange(parts, self.rank, turn, rounds))

    def _prepare(
        self, ends: Sequence[tuple[Buffer, Buffer]], rounds: int
    ) -> Iterator[tuple[dict[int, View], dict[int, View]]]:
        """Each hop's input and output shards, with room made for those that are scratch."""
        self.high = not self.high
        for source, target in ends:
            if target.name not in self.shards:
                tiling, room = tiling_of(target.layout), self._temporary(DTYPES[target.dtype])
                rows = tiling.rows_of(self.rank)
                self.shards[target.name] = {row: room.take(tiling.shape(row)) for row in rows}
            held, wanted = self.shards[source.name], self.shards[target.name]
            for view in (*held.values(), *wanted.values()):
                self.arena.keep(view, len(self.phases) + rounds - 1)
            yield held, wanted

    def _temporary(self, dtype: DType) -> Temporary:
        return self.arena.new(dtype, len(self.phases), high=self.high)
