"""A verified plan with its lowered programs, cached so that a run computes no geometry."""

import hashlib
import logging
from collections.abc import Hashable, Sized
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError
from ...ir.geometry.columns import largest
from ...ir.layout.layout import Layout, Shape, shard_table
from ...ir.plan import Plan
from ...ir.protocol import PROTOCOL
from ...ir.records import are_many, distinct, write_records
from ...ir.routing import Groups
from ...ir.serialize import as_json
from ...ir.steps import Buffer, Move, Step, buffers_of
from ...ir.verify import proven
from ..lowering.aliasing import Overlaps
from ..lowering.builder import Lowering
from ..lowering.functional import FunctionalStep, emit_functional
from ..lowering.program import Program, Strides
from ..lowering.selection import Capabilities

logger = logging.getLogger("shardplan")

Key = TypeVar("Key")
Value = TypeVar("Value")
_CACHED = 64
# A model may run one plan in each of its layers, so a plan remembers many sets of addresses.
_MOST_SETS, _FEWEST_SETS, _MOST_ADDRESSES = 256, 2, 2**14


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
        self._schedule = proven(plan)
        self.tensors, self.steps, self.participants = plan.tensors, plan.steps, plan.participants
        self.members = frozenset(self.participants)
        self.named, self.names = plan.named, [tensor.name for tensor in plan.tensors]
        self.communicates = any(step.groups for step in plan.steps)
        self.titles: dict[Hashable, tuple[str, ...]] = {}
        self.order = plan.order
        self.is_adjoint, self._memory_limit = plan.is_adjoint, plan.memory_limit
        scratch, limit = plan.cost.scratch_bytes, plan.memory_limit
        self._budget = scratch if limit is None else min(scratch, limit)
        self.adjoint: Plan | None = None
        """The plan of the backward pass, once autograd has made it."""
        self.bindings: dict[object, Any] = {}
        """The outcome of checking arrays, by their metadata."""
        self.checked_arguments: dict[Hashable, Any] = {}
        """What a run needs, by its transport and by the addresses and metadata of its arrays."""
        self._shards: dict[int, tuple[ShardShapes, list[ShardShapes]]] = {}
        self._lowerings: dict[tuple[int, Capabilities], Lowering] = {}
        self._functional: dict[Hashable, list[FunctionalStep] | None] = {}
        self._programs: dict[Hashable, Program] = {}

    @cached_property
    def digest(self) -> str:
        """A hash of what moves where. It omits costs, as machines may round them differently."""
        left_out = "strategy", "cost"
        records = are_many(self.tensors) and write_records(self.tensors, self.steps, left_out)
        text = repr([PROTOCOL, self.is_adjoint, self.order, records or self._contents()])
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def _contents(self) -> list[object]:
        """List the tensors and the steps as plain values, with each layout and grouping once."""
        layouts: dict[Layout | None, int] = {None: 0}
        groups: dict[Groups, int] = {}

        def buffer(one: Buffer) -> object:
            return one.name, layouts.setdefault(one.layout, len(layouts)), one.dtype

        def move(one: Move) -> object:
            via = layouts.setdefault(one.via, len(layouts))
            return one.tensor, buffer(one.input), buffer(one.output), one.reduce, via, one.slices

        def step(one: Step) -> object:
            where = groups.setdefault(one.groups, len(groups)), dict(one.replicas)
            return one.kind, where, one.rounds, one.start, one.staging, list(map(move, one.moves))

        tensors = [(t.name, buffer(t.source), buffer(t.target)) for t in self.tensors]
        steps = list(map(step, self.steps))
        return [tensors, steps, list(groups), [layout and as_json(layout) for layout in layouts]]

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


def remember_addresses(
    cached: dict[Key, Value], key: Key, value: Value, addresses: Sized, most: int = _MOST_SETS
) -> Value:
    """Store a value for a set of addresses, of which a dict has the fewer the larger they are.

    It evicts an arbitrary entry, as a loop over a few sets too many would never find the oldest.
    """
    fitting = max(_MOST_ADDRESSES // (len(addresses) or 1), _FEWEST_SETS)
    if len(cached) >= min(fitting, most, _MOST_SETS):
        del cached[next(islice(cached, hash(key) % len(cached), None))]
    cached[key] = value
    return value


def remember(cached: dict[Key, Value], key: Key, value: Value, most: int = _CACHED) -> Value:
    """Store a value in a dict of at most `most` entries, evicting the oldest, and return it."""
    if len(cached) >= most:
        cached.pop(next(iter(cached)), None)
    cached[key] = value
    return value
