"""From a plan to one rank's program. It happens once, so a run does no geometry."""

import hashlib
import json
import logging
from collections import OrderedDict
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Layout, shard_table
from ..ir.plan import Plan, Tensor, has_names
from ..ir.timeline import Leg
from ..ir.verify import verify
from .builder import Builder
from .collectives import Natives
from .legs import backwards, forwards
from .program import Program, Shape, Strides

logger = logging.getLogger("shardplan")
_CACHED_PLANS = 1024
_CACHED_PROGRAMS = 32


class Shards(NamedTuple):
    """The shapes that one rank holds before a plan, and after it."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]


class Lowering:
    """A verified plan, or its adjoint, and the programs made from it so far."""

    def __init__(
        self, plan: Plan, tensors: Sequence[Tensor], legs: Sequence[Leg], is_adjoint: bool = False
    ) -> None:
        self.plan, self.tensors, self._legs, self.is_adjoint = plan, tensors, legs, is_adjoint
        self.source, self.target = tensors[0].source, tensors[0].target
        self.participants, self.has_names = plan.participants, has_names(plan)
        self.names = [tensor.name for tensor in tensors]
        self.communicates = any(step.groups for step in plan.steps)
        self.shards, self.by_tensor = cache(self._shards), cache(self._by_tensor)
        self.program = lru_cache(_CACHED_PROGRAMS)(self._program)

    @cached_property
    def adjoint(self) -> "Lowering":
        """Takes the gradient of every output shard to that of every input shard."""
        (tensor,) = self.tensors
        turned = Tensor(name=tensor.name, source=tensor.target, target=tensor.source)
        adjoint = Lowering(self.plan, [turned], backwards(self._legs, self.target), True)
        adjoint.adjoint = self
        return adjoint

    @cached_property
    def digest(self) -> str:
        """Of what moves where. Prices stay out, as machines may round them differently."""
        moves = self.plan.model_dump(
            mode="json", include={"tensors", "steps"}, exclude={"steps": {"__all__": {"cost"}}}
        )
        return hashlib.sha256(json.dumps([moves, self.is_adjoint]).encode()).hexdigest()[:32]

    def _by_tensor(self, rank: int) -> list[Shards]:
        @cache
        def shapes(layout: Layout) -> tuple[Shape, ...]:
            table = shard_table(layout)
            return tuple(map(table.shape, table.rows_of(rank)))

        return [Shards(shapes(t.source.layout), shapes(t.target.layout)) for t in self.tensors]

    def _shards(self, rank: int) -> Shards:
        sides = zip(*self.by_tensor(rank), strict=True)
        return Shards(*(tuple(shape for own in side for shape in own) for side in sides))

    def _program(self, rank: int, strides: tuple[Strides, ...], natives: Natives) -> Program:
        """`strides` has an entry, in elements, for each input and then each output."""
        ends = [t.source for t in self.tensors] + [t.target for t in self.tensors]
        builder = Builder(ends, self._legs, rank, strides, natives, transposed=self.is_adjoint)
        program = builder.build(self.plan.cost.scratch_bytes)
        logger.info(
            "Lowered a plan for rank %d: %d phase(s), %d bytes of scratch",
            *(rank, len(program.phases), program.scratch_bytes),
        )
        return program


_lowerings: OrderedDict[int, Lowering] = OrderedDict()


def lowering_of(plan: Plan) -> Lowering:
    """Plans are told apart by identity, as hashing one would take longer than a small run."""
    if lowering := _lowerings.get(id(plan)):
        _lowerings.move_to_end(id(plan))
        return lowering
    if not isinstance(plan, Plan):
        raise ShardplanError(
            f"{brief(plan)} is no Plan; make one with shardplan.plan() or Plan.from_json()."
        )
    verify(plan)
    # A lowering keeps its plan alive, so no other object can get that id.
    lowering = _lowerings[id(plan)] = Lowering(plan, plan.tensors, forwards(plan))
    if len(_lowerings) > _CACHED_PLANS:
        _lowerings.popitem(last=False)
    return lowering
