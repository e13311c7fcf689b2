"""A verified plan with its lowered programs, cached so that a run computes no geometry."""

import hashlib
import json
import logging
from collections.abc import Hashable
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError
from ...ir.geometry.columns import largest
from ...ir.layout.layout import Layout, Shape, shard_table
from ...ir.plan import Plan
from ...ir.protocol import PROTOCOL
from ...ir.records import distinct, write_records
from ...ir.steps import buffers_of
from ...ir.verify import verify_values
from ..lowering.aliasing import Overlaps
from ..lowering.builder import Lowering
from ..lowering.functional import FunctionalStep, emit_functional
from ..lowering.program import Program, Strides
from ..lowering.selection import Capabilities

logger = logging.getLogger("shardplan")

Key = TypeVar("Key")
Value = TypeVar("Value")
_CACHED = 64
BUFFERS_KEPT = 8
"""How many sets of buffers a plan remembers. A time step often alternates between a few arrays."""


class ShardShapes(NamedTuple):
    """The shapes of the shards that one rank holds before a plan and after it."""

    inputs: tuple[Shape, ...]
    outputs: tuple[Shape, ...]


class Executable:
    """A verified plan, with caches of all that runs derive from it.

    It holds no reference to the Plan itself, so that it can be freed when the caller drops the
    plan.
    """

    def __init__(self, plan: Plan) -> None:
        self._schedule = verify_values(plan)
        self.tensors, self.steps, self.participants = plan.tensors, plan.steps, plan.participants
        self.named, self.names = plan.named, [tensor.name for tensor in plan.tensors]
        self.communicates = any(step.groups for step in plan.steps)
        self.titles: dict[Hashable, tuple[str, ...]] = {}
        self.order = plan.order
        self.is_adjoint, self._memory_limit = plan.is_adjoint, plan.memory_limit
        scratch, limit = plan.cost.scratch_bytes, plan.memory_limit
        self._budget = scratch if limit is None else min(scratch, limit)
        self.adjoint: Plan | None = None
        """The plan of the backward pass, once autograd has made it."""
        self.bindings: dict[Any, Any] = {}
        self._shards: dict[int, tuple[ShardShapes, list[ShardShapes]]] = {}
        self._lowerings: dict[tuple[int, Capabilities], Lowering] = {}
        self._functional: dict[Hashable, list[FunctionalStep] | None] = {}
        self._programs: dict[Hashable, Program] = {}

    @cached_property
    def digest(self) -> str:
        """A hash of what moves where. It omits costs, as machines may round them differently."""
        parts: Any = write_records(self.tensors, self.steps, leave_out=("strategy", "cost"))
        if parts is None:
            parts = [tensor.model_dump_json(exclude={"strategy"}) for tensor in self.tensors]
            parts += (step.model_dump_json(exclude={"cost"}) for step in self.steps)
        text = json.dumps([PROTOCOL, self.is_adjoint, self.order, parts])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @cached_property
    def tag(self) -> int:
        """A number that tells this plan's messages from those of other plans."""
        return int(self.digest[:15], 16)

    @cached_property
    def ranks_digest(self) -> str:
        """A hash of the participants."""
        return hashlib.sha256(repr(self.participants).encode()).hexdigest()[:16]

    def shards(self, rank: int) -> ShardShapes:
        """Return the shapes of a rank's input and output shards, for all tensors together."""
        return (self._shards.get(rank) or self._shapes_of(rank))[0]

    def shards_by_tensor(self, rank: int) -> list[ShardShapes]:
        return (self._shards.get(rank) or self._shapes_of(rank))[1]

    def _shapes_of(self, rank: int) -> tuple[ShardShapes, list[ShardShapes]]:
        known: dict[int, tuple[Shape, ...]] = {}

        def shapes(layout: Layout) -> tuple[Shape, ...]:
            if id(table := shard_table(layout)) not in known:
                known[id(table)] = tuple(table.shapes_of(rank))
            return known[id(table)]

        each = [ShardShapes(shapes(t.source.layout), shapes(t.target.layout)) for t in self.tensors]
        sides = (tuple(chain.from_iterable(side)) for side in zip(*each, strict=True))
        self._shards[rank] = ShardShapes(*sides), each
        return self._shards[rank]

    def _usable(self, capabilities: Capabilities) -> Capabilities:
        """Return the capabilities, without collectives if a shard exceeds their largest count."""
        most = capabilities.most_bytes
        return capabilities.without_collectives if most and self._largest > most else capabilities

    @cached_property
    def _largest(self) -> int:
        """The size in bytes of the largest shard that any step reads or writes."""
        moves = (step.moves[0] for step in distinct(self.steps))
        buffers = {(b.layout, b.dtype) for move in moves for b in buffers_of(move)}
        sizes = (
            largest(shard_table(layout).size) * DTYPES[dtype].size for layout, dtype in buffers
        )
        return max(sizes, default=0)

    def lowering(self, rank: int, capabilities: Capabilities) -> Lowering:
        capabilities = self._usable(capabilities)
        if (rank, capabilities) not in self._lowerings:
            ends = [t.source for t in self.tensors] + [t.target for t in self.tensors]
            lowering = Lowering(
                self._schedule, ends, self.participants, rank, capabilities, self.order
            )
            remember(self._lowerings, (rank, capabilities), lowering)
        return self._lowerings[rank, capabilities]

    def functional(self, rank: int, capabilities: Capabilities) -> list[FunctionalStep] | None:
        """Return a rank's steps as functional collectives, or None if one has no process group."""
        if (key := (rank, capabilities)) not in self._functional:
            remember(self._functional, key, emit_functional(self.lowering(*key)))
        return self._functional[key]

    def program(
        self,
        rank: int,
        strides: tuple[Strides, ...],
        capabilities: Capabilities,
        overlaps: Overlaps = (),
    ) -> Program:
        """Return a rank's program. `strides` are in elements, for each input and then output."""
        if program := self._programs.get(key := (rank, strides, capabilities, overlaps)):
            return program
        limit = self._memory_limit
        program = self.lowering(rank, capabilities).program(strides, self._budget, overlaps, limit)
        if limit is not None and program.scratch_bytes > limit:
            remedy = "plan the move again"
            if program.changes_input:
                remedy = (
                    "in place it must keep the input that it overwrites before sending it, so "
                    "raise the limit, or pass a separate out"
                )
            raise ShardplanError(
                f"Rank {rank} needs {program.scratch_bytes:,} bytes of scratch, above the plan's "
                f"memory limit of {limit:,}; {remedy}."
            )
        logger.info(
            "Lowered a plan for rank %d: %d phase(s), %d bytes of scratch",
            *(rank, len(program.phases), program.scratch_bytes),
        )
        return remember(self._programs, key, program)


def remember(cached: dict[Key, Value], key: Key, value: Value, most: int = _CACHED) -> Value:
    """Store a value in a dict of at most `most` entries, evicting the oldest, and return it."""
    if len(cached) >= most:
        cached.pop(next(iter(cached)), None)
    cached[key] = value
    return value
