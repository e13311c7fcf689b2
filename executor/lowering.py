"""From a plan to one rank's program. It happens once, so a run does no geometry."""

from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from ..ir.errors import ShardplanError, brief
from ..ir.layout import tiling_of
from ..ir.plan import Plan
from ..ir.steps import Buffer
from ..ir.verify import verify
from .builder import Builder
from .collectives import Natives
from .program import Program, Shape, Strides
from .stages import Pipeline, pipelines_of, transposed

_CACHED_PLANS = 1024
_CACHED_PROGRAMS = 32


class Shards(NamedTuple):
    """The shapes that one rank holds before a plan, and after it."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]


class Lowering:
    """A verified plan of one tensor, or its adjoint, and the programs made from it so far."""

    def __init__(
        self, plan: Plan, source: Buffer, target: Buffer, pipelines: list[Pipeline]
    ) -> None:
        self.plan, self.source, self.target, self._pipelines = plan, source, target, pipelines
        self.participants, self.is_adjoint = plan.participants, source != plan.tensors[0].source
        self.shards = cache(self._shards)
        self.program = lru_cache(_CACHED_PROGRAMS)(self._program)

    @cached_property
    def adjoint(self) -> "Lowering":
        """Takes the gradient of every output shard to that of every input shard."""
        way_back = transposed(self._pipelines, self.target)
        adjoint = Lowering(self.plan, self.target, self.source, way_back)
        adjoint.adjoint = self
        return adjoint

    def _shards(self, rank: int) -> Shards:
        tilings = (tiling_of(end.layout) for end in (self.source, self.target))
        return Shards(*(tuple(map(t.shape, t.rows_of(rank))) for t in tilings))

    def _program(self, rank: int, strides: tuple[Strides, ...], natives: Natives) -> Program:
        """`strides` has an entry, in elements, for each input and then each output."""
        return Builder((self.source, self.target), rank, strides).build(
            self._pipelines, natives, self.plan.cost.scratch_bytes
        )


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
    plan = key.plan
    verify(plan)
    if len(plan.tensors) > 1:
        raise ShardplanError(
            f"The plan moves {len(plan.tensors)} tensors, but a run takes one; plan each alone."
        )
    return Lowering(plan, plan.tensors[0].source, plan.tensors[0].target, pipelines_of(plan))


def lowering_of(plan: Plan) -> Lowering:
    if not isinstance(plan, Plan):
        raise ShardplanError(
            f"{brief(plan)} is no Plan; make one with shardplan.plan() or Plan.from_json()."
        )
    return _cached(_ByIdentity(plan))
