"""The emitter of steps that write no memory in place, as tracing and dispatch modes need.

Each step slices its input, makes one functional collective, and joins what arrives. A step that
would be messages is an all_to_all here, and all of a step's rounds are one.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.calls import NO_GROUP
from ...ir.dtypes import DTYPES, DType, Reduction
from ...ir.geometry.index_sets import StridedRange, shared_ranges
from ...ir.kinds import Kind
from ...ir.layout.layout import Shape, shard_table
from ...ir.schedule import Reshard
from .builder import Lowering
from .selection import Call
from .transfers import ShardPair

Selection = tuple[tuple[StridedRange, ...], ...]
"""For each dim, the positions of some elements in a shard."""

_NATIVE_KINDS = ("all_gather", "reduce_scatter", "all_reduce")


class Part(NamedTuple):
    """What an input shard gives an output shard, and where it lies in this rank's of the two."""

    row: int
    selection: Selection
    factor: float
    result: tuple[int, int]
    """The output row and the input's region. Parts that share these are terms of one reduction."""
    term: int

    @property
    def shape(self) -> Shape:
        return tuple(sum(one.size for one in ranges) for ranges in self.selection)


class FunctionalStep(NamedTuple):
    """One reshard on one rank. `sends` and `receives` are by peer, this rank included."""

    input: str
    output: str
    kind: Kind | None
    """The collective, or None if this rank only works locally."""
    group: int
    scales_first: bool
    sends: dict[int, list[Part]]
    receives: dict[int, list[Part]]
    shapes: dict[int, Shape]
    """The output's shards, by row."""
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
            steps.append(_step(lowering, reshard, Call(call.group, "all_to_all")))
        elif whole := lowering.as_run(reshard):
            steps.append(_step(lowering, whole, call or Call()))
    return steps


def _step(lowering: Lowering, reshard: Reshard, call: Call) -> FunctionalStep:
    transfers, rank = lowering.transfers(reshard), lowering.rank
    held, wanted = shard_table(reshard.input.layout), shard_table(reshard.output.layout)

    def by_peer(pairs: Sequence[ShardPair], side: int) -> dict[int, list[Part]]:
        parts = defaultdict(list)
        for pair in pairs:
            by_dim = map(shared_ranges, held.region(pair.input_row), wanted.region(pair.output_row))
            selection = tuple(tuple(ends[side] for ends in ranges) for ranges in by_dim)
            row, result = (pair.input_row, pair.output_row)[side], (pair.output_row, pair.region)
            parts[pair.peer].append(Part(row, selection, pair.factor, result, pair.term))
        return dict(parts)

    own = [pair for pair in transfers.receives if pair.peer == rank]
    return FunctionalStep(
        reshard.input.name,
        reshard.output.name,
        call.kind,
        call.group,
        call.scales_first,
        sends=by_peer([*transfers.sends, *own], 0),
        receives=by_peer(transfers.receives, 1),
        shapes={row: wanted.shape(row) for row in wanted.rows_of(rank)},
        wire=transfers.wire,
        dtype=DTYPES[reshard.output.dtype],
        op=transfers.op,
        identity=transfers.identity,
    )
