"""Steps: collectives that turn named buffers into others."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictInt, ValidatorFunctionWrapHandler, WrapValidator

from .chunks import Chunking
from .dtypes import DTYPES, DType, Reduction, dtype_of, narrower
from .kinds import Kind
from .layout.layout import shard_table
from .limits import MAX_PHASES, MAX_ROUNDS
from .routing import Routing, routing_of
from .serialize import Frozen, LayoutField, Nodes, Whole, Wholes

Seconds = Annotated[float, Field(ge=0)]
Bottleneck = Literal["latency", "messages", "intra", "inter", "copies"]
Staging = Literal["full", "minimal"]
Bytes = Annotated[StrictInt, Field(ge=0, lt=2**80)]
_NUMPY_ONLY = r"^([<>|\[]|(float96|float128|complex192|complex256)$|(datetime|timedelta)64)"
Order = Literal["C", "F"]
DTypeName = Annotated[
    str,
    AfterValidator(lambda name: dtype_of(name).name),
    Field(json_schema_extra={"anyOf": [{"enum": list(DTYPES)}, {"pattern": _NUMPY_ONLY}]}),
]


class Floor(Frozen):
    """What no plan can beat. Both are 0 for a partial target, and for an adjoint."""

    seconds: Seconds
    total_bytes: Bytes


class Cost(Frozen):
    """The predicted time, the bytes that all ranks send, and the most that one rank needs."""

    seconds: Seconds
    total_bytes: Bytes
    inter_node_bytes: Bytes
    busiest_rank_bytes: Bytes
    scratch_bytes: Bytes
    connection_bytes: Bytes = 0
    bottleneck: Bottleneck | None = None


class Buffer(Frozen):
    """A tensor's shards on all ranks at one point in a plan. It is written once."""

    name: str
    layout: LayoutField
    dtype: DTypeName


class Tensor(Frozen):
    """One tensor's source and target. If no step writes the target, they place elements alike.

    `strategy` names the search strategy that found its route, where that is known.
    """

    name: str
    source: Buffer
    target: Buffer
    strategy: str | None = None


class Move(Frozen):
    """What a step does to one tensor.

    `reduce` is the operation that combines summands, if any are combined. An all_reduce with a
    `via` reduces into that layout and gathers from there. `slices` cut the tensor into a
    chunk for each of the step's rounds.
    """

    tensor: str
    input: Buffer
    output: Buffer
    reduce: Reduction | None = None
    via: LayoutField | None = None
    slices: tuple[Chunking, ...] = ()


class Replicas(Frozen):
    """Receivers take turns over the replicas in their group, starting at `rotation`.

    With `nodes`, the ranks to a node or each rank's node, those on their own node come first.
    """

    rotation: Whole = 0
    nodes: Nodes | None = None


class SharedGroups(tuple[tuple[int, ...], ...]):
    """A step's groups. Many steps may share them, so they are checked and hashed only once."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


def _shared(groups: object, validate: ValidatorFunctionWrapHandler) -> SharedGroups:
    return groups if isinstance(groups, SharedGroups) else SharedGroups(validate(groups))


GroupsField = Annotated[tuple[Wholes, ...], WrapValidator(_shared)]


class Step(Frozen):
    """One collective, run by each group on its own. Ranks in no group only work locally.

    Steps in a row that cut a tensor into the same chunks form a pipeline: each passes one chunk on
    while the step before it works on the next. `start` is the phase of the first round; without
    it, a step starts as soon as its inputs allow. Steps in one phase share their messages.

    With "full" `staging`, scratch has room for a collective's buffers and for aligning packed
    pieces. With "minimal", it has room only for messages.
    """

    kind: Kind
    groups: GroupsField
    moves: Annotated[tuple[Move, ...], Field(min_length=1)]
    rounds: Annotated[StrictInt, Field(ge=1, le=MAX_ROUNDS)] = 1
    start: Annotated[StrictInt, Field(ge=0, lt=MAX_PHASES)] | None = None
    replicas: Replicas = Field(default_factory=Replicas)
    staging: Staging = "minimal"
    cost: Cost


def slowest_first(ndim: int, order: Order) -> range:
    """List the dims from the one that varies slowest in memory to the one that varies fastest."""
    return range(ndim) if order == "C" else range(ndim)[::-1]


def buffers_of(move: Move) -> list[Buffer]:
    """List the buffers that a move passes through, from its input to its output."""
    if move.via is None:
        return [move.input, move.output]
    dtype = narrower(DTYPES[move.input.dtype], DTYPES[move.output.dtype])
    between = Buffer(name=f"{move.output.name}/via", layout=move.via, dtype=dtype.name)
    return [move.input, between, move.output]


def wire_dtype(routing: Routing, held: DType, wanted: DType, adjoint: bool = False) -> DType:
    """Return the dtype that travels. Summands travel as held, and other values the narrower."""
    return held if adjoint or routing.source.op or routing.target.op else narrower(held, wanted)


def routing_between(step: Step | None, held: Buffer, wanted: Buffer, adjoint: bool) -> Routing:
    """Return the routing between two buffers under a step, or with every rank on its own.

    An adjoint has the routing of the way there, and uses it backwards.
    """
    source, target = (wanted, held) if adjoint else (held, wanted)
    groups, replicas = (step.groups, step.replicas) if step else ((), Replicas())
    tables = shard_table(source.layout), shard_table(target.layout)
    return routing_of(*tables, DTYPES[source.dtype], groups, replicas.nodes, replicas.rotation)
