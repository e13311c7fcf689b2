"""Steps: collectives that turn named buffers into others."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictInt

from .chunks import Chunking
from .dtypes import DTYPES, DType, Reduction, dtype_of, narrower
from .kinds import Kind
from .layout.layout import shard_table
from .limits import MAX_PHASES, MAX_ROUNDS
from .routing import Routing, routing_of
from .serialize import Frozen, LayoutField, Nodes, Whole, Wholes

# A piece of this size is a message of its own. Smaller ones for one peer are packed together.
LARGE_PIECE_BYTES = 2**18

Seconds = Annotated[float, Field(ge=0)]
Bottleneck = Literal["latency", "messages", "intra", "inter", "copies"]
Bytes = Annotated[StrictInt, Field(ge=0, lt=2**80)]
DTypeName = Annotated[
    str,
    AfterValidator(lambda name: dtype_of(name).name),
    Field(json_schema_extra={"enum": list(DTYPES)}),
]


class Floor(Frozen):
    """What no plan can beat. Both are 0 where the target is pending."""

    seconds: Seconds
    total_bytes: Bytes


class Cost(Frozen):
    """The predicted time, the bytes that all ranks send, and the most that one rank needs."""

    seconds: Seconds
    total_bytes: Bytes
    inter_node_bytes: Bytes
    busiest_rank_bytes: Bytes
    scratch_bytes: Bytes
    bottleneck: Bottleneck | None = None


class Buffer(Frozen):
    """A tensor's shards on all ranks at one point in a plan. It is written once."""

    name: str
    layout: LayoutField
    dtype: DTypeName


class Move(Frozen):
    """What a step does to one tensor.

    `reduce` is the operation that combines summands, if any are combined. An all_reduce with a
    `via` reduces into that layout and gathers from there. `slices` divide the tensor among the
    step's rounds.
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


class Step(Frozen):
    """One collective, run by each group on its own. Ranks in no group only work locally.

    Steps in a row that slice a tensor alike form a pipeline: each passes one round on while the
    step before it works on the next, and the buffers between them hold a round at a time.
    `start` is the phase of the first round. Steps in one phase share their messages.
    """

    kind: Kind
    groups: tuple[Wholes, ...]
    moves: Annotated[tuple[Move, ...], Field(min_length=1)]
    rounds: Annotated[StrictInt, Field(ge=1, le=MAX_ROUNDS)] = 1
    start: Annotated[StrictInt, Field(ge=0, lt=MAX_PHASES)] | None = None
    replicas: Replicas = Field(default_factory=Replicas)
    cost: Cost


def hops(move: Move) -> list[tuple[Buffer, Buffer]]:
    """The transfers that make up a move, in order."""
    if move.via is None:
        return [(move.input, move.output)]
    dtype = narrower(DTYPES[move.input.dtype], DTYPES[move.output.dtype])
    between = Buffer(name=f"{move.output.name}/via", layout=move.via, dtype=dtype.name)
    return [(move.input, between), (between, move.output)]


def wire_dtype(routing: Routing, held: DType, wanted: DType) -> DType:
    """Final values travel in the narrower dtype. Whatever is computed with is cast after that."""
    return held if routing.source.op or routing.target.op else narrower(held, wanted)


def route(step: Step | None, source: Buffer, target: Buffer) -> Routing:
    """The routing between two buffers under a step, or with every rank on its own."""
    groups, replicas = (step.groups, step.replicas) if step else ((), Replicas())
    source_table, target_table = shard_table(source.layout), shard_table(target.layout)
    return routing_of(
        source_table,
        target_table,
        DTYPES[source.dtype],
        groups,
        replicas.nodes,
        replicas.rotation,
    )
