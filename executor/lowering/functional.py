"""Emits steps that write no memory in place, as tracing and dispatch modes require.

Each step slices its input, makes one functional collective, and joins what arrives. A step that
would otherwise run as messages becomes an all_to_all, and steps are not split into rounds.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.calls import NO_GROUP
from ...ir.dtypes import DTYPES, DType, Reduction
from ...ir.geometry.index_sets import StridedRange, shared_ranges
from ...ir.kinds import Kind
from ...ir.layout.layout import Shape, shard_table
from ...ir.protocol import ALIGNMENT
from ...ir.schedule import Reshard
from .builder import Lowering
from .selection import BackendCall
from .transfers import ShardPair

Selection = tuple[tuple[StridedRange, ...], ...]
"""For each dim, the positions of some elements in a shard."""

_NATIVE_KINDS = ("all_gather", "reduce_scatter", "all_reduce")


class ShardSlice(NamedTuple):
    """The elements that an input shard gives an output shard.

    `row` and `selection` locate them in the input shard on the sender, and in the output shard on
    the receiver.
    """

    row: int
    selection: Selection
    factor: float
    result: tuple[int, int]
    """The output row and the input's region. Slices that share these are terms of one reduction."""
    term: int

    @property
    def shape(self) -> Shape:
        return tuple(sum(span.size for span in ranges) for ranges in self.selection)


class FunctionalStep(NamedTuple):
    """One rank's part in a reshard. `sends` and `receives` are by peer, this rank included."""

    input: str
    output: str
    kind: Kind | None
    """The collective, or None if this rank only works locally."""
    group: int
    scales_first: bool
    sends: dict[int, list[ShardSlice]]
    receives: dict[int, list[ShardSlice]]
    shapes: dict[int, Shape]
    """The shape of each of this rank's output shards, by its row in the shard table."""
    wire: DType
    dtype: DType
    op: Reduction | None
    identity: float


def emit_functional(lowering: Lowering) -> list[FunctionalStep] | None:
    """Return a rank's steps in order, or None if no process group can carry one of them."""
    if NO_GROUP in lowering.obstacles.values():
        return None
    steps = []
    for reshard in (*lowering.schedule.reshards, *lowering.schedule.copies):
        call = lowering.calls.get(reshard.number)
        if call and call.kind not in _NATIVE_KINDS:
            steps.append(_step(lowering, reshard, BackendCall(call.group, "all_to_all")))
        elif whole := lowering.as_run(reshard):
            steps.append(_step(lowering, whole, call or BackendCall()))
    return steps


def matches_eager(lowering: Lowering, steps: Sequence[FunctionalStep]) -> bool:
    """Tell whether a rank's steps for one tensor make the same calls as its eager program.

    That program may also work in rounds, use other calls, pad pieces or pack them in another order.
    """
    if any(reshard.step and reshard.step.rounds > 1 for reshard in lowering.schedule.reshards):
        return False
    if any(c and c.kind not in (*_NATIVE_KINDS, "all_to_all") for c in lowering.calls.values()):
        return False
    return not any(
        any(len(ranges) > 1 for ranges in part.selection)
        or (step.kind == "all_to_all" and math.prod(part.shape) * step.wire.size % ALIGNMENT)
        for step in steps
        if step.kind
        for parts in (*step.sends.values(), *step.receives.values())
        for part in parts
    )


def _step(lowering: Lowering, reshard: Reshard, call: BackendCall) -> FunctionalStep:
    transfers, rank = lowering.transfers(reshard), lowering.rank
    held, wanted = shard_table(reshard.input.layout), shard_table(reshard.output.layout)

    def by_peer(pairs: Sequence[ShardPair], side: int) -> dict[int, list[ShardSlice]]:
        parts = defaultdict(list)
        for pair in pairs:
            by_dim = map(shared_ranges, held.region(pair.input_row), wanted.region(pair.output_row))
            selection = tuple(tuple(ends[side] for ends in ranges) for ranges in by_dim)
            row, result = (pair.input_row, pair.output_row)[side], (pair.output_row, pair.region)
            parts[pair.peer].append(ShardSlice(row, selection, pair.factor, result, pair.term))
        return dict(parts)

    kept = [pair for pair in transfers.receives if pair.peer == rank]
    return FunctionalStep(
        reshard.input.name,
        reshard.output.name,
        call.kind,
        call.group,
        call.scales_first,
        sends=by_peer([*transfers.sends, *kept], 0),
        receives=by_peer(transfers.receives, 1),
        shapes={row: wanted.shape(row) for row in wanted.rows_of(rank)},
        wire=transfers.wire,
        dtype=DTYPES[reshard.output.dtype],
        op=transfers.op,
        identity=transfers.identity,
    )
