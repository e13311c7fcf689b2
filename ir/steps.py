"""The parts of a plan: its tensors, buffers and steps, and their costs."""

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
Staging = Literal["even", "full", "minimal"]
Bytes = Annotated[StrictInt, Field(ge=0, lt=2**80)]
_NUMPY_ONLY = r"^([<>|\[]|(float96|float128|complex192|complex256)$|(datetime|timedelta)64)"
Order = Literal["C", "F"]
DTypeName = Annotated[
    str,
    AfterValidator(lambda name: dtype_of(name).name),
    Field(json_schema_extra={"anyOf": [{"enum": list(DTYPES)}, {"pattern": _NUMPY_ONLY}]}),
]


class Floor(Frozen):
    """Lower bounds on any plan's time and bytes. Both are 0 for a partial target or an adjoint."""

    seconds: Seconds
    total_bytes: Bytes


class Cost(Frozen):
    """The predicted time of a plan or a step, the bytes that it sends, and its memory.

    `total_bytes` and `inter_node_bytes` are sums over all ranks. The other byte counts are those of
    the rank with the most. `connection_bytes` is what NCCL allocates for point-to-point messages.
    """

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
    """One tensor's source and target buffers.

    If no step writes the target, the two layouts place every element on the same ranks. `strategy`
    names the search strategy that found the tensor's route, where that is known.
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
    """How receivers choose among the replicas in their group: round-robin, from `rotation`.

    If `nodes` is given, they prefer replicas on their node. It is the number of ranks on each node,
    or a list of every rank's node.
    """

    rotation: Whole = 0
    nodes: Nodes | None = None


class SharedGroups(tuple[tuple[int, ...], ...]):
    """A step's groups of ranks, as a tuple that is validated and hashed only once."""

    @cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


def _shared(groups: object, validate: ValidatorFunctionWrapHandler) -> SharedGroups:
    return groups if isinstance(groups, SharedGroups) else SharedGroups(validate(groups))


GroupsField = Annotated[tuple[Wholes, ...], WrapValidator(_shared)]


class Step(Frozen):
    """One collective, which each group of ranks runs separately. Other ranks only work locally.

    Consecutive steps that cut a tensor into the same chunks form a pipeline: each forwards one
    chunk while the step before it works on the next. `start` is the phase of the first round;
    without it, a step starts as soon as its inputs allow. Steps in one phase share their messages.

    With "full" `staging`, scratch has room for a collective's buffers and for aligning packed
    pieces. With "minimal", it has room only for messages. "even" is for an all_to_all whose pieces
    all have one size: it adds room for a rank's own piece, so that the call needs no split sizes.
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
    """Return the dtype in which data is sent: `held` for summands, else the narrower one."""
    return held if adjoint or routing.source.op or routing.target.op else narrower(held, wanted)


def routing_between(step: Step | None, held: Buffer, wanted: Buffer, adjoint: bool) -> Routing:
    """Return a step's routing between two buffers. With no step, ranks only copy locally.

    For an adjoint this is the routing of the forward pass, which the caller uses in reverse.
    """
    source, target = (wanted, held) if adjoint else (held, wanted)
    groups, replicas = (step.groups, step.replicas) if step else ((), Replicas())
    tables = shard_table(source.layout), shard_table(target.layout)
    return routing_of(*tables, DTYPES[source.dtype], groups, replicas.nodes, replicas.rotation)
