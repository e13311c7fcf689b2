"""What publishers and subscribers tell each other on the control port and the data ports."""

import math
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, RootModel, StrictBool, StrictInt, model_validator

from ...ir.limits import MAX_RANKS, MAX_TENSORS
from ...ir.serialize import Frozen, LayoutField, Whole, Wholes
from ...ir.steps import DTypeName

Transport = Literal["tcp", "nixl"]
Hex = Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]
Ranks = Annotated[StrictInt, Field(ge=1, le=MAX_RANKS)]
Slot = Annotated[StrictInt, Field(ge=0, le=2)]


class Message(Frozen):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Greeting(Message):
    """Opens a connection, from each side. Later releases must keep to this form."""

    protocol: Annotated[str, Field(max_length=64)]
    nonce: Hex
    proof: Hex | None = None
    """Shows that the sender has the token."""


class Refusal(Message):
    refusal: Annotated[str, Field(max_length=1000)]


class TensorGroup(Message):
    """Tensors with one layout and dtype."""

    layout: LayoutField
    dtype: DTypeName
    unsplit: Wholes | None = None
    """The tensors' shape, if the layout splits some of its dims."""
    is_value: StrictBool = False
    narrowed_from: DTypeName | None = None
    """The trainer's own dtype, if that is wider."""
    names: Annotated[tuple[str, ...], Field(min_length=1, max_length=MAX_TENSORS)]
    positions: Wholes
    """The position of each in the source's catalog."""

    @model_validator(mode="after")
    def _has_a_position_for_each(self) -> Self:
        if len(self.positions) != len(self.names):
            raise ValueError("names and positions differ in number")
        if self.unsplit is not None and math.prod(self.unsplit) != math.prod(self.layout.shape):
            raise ValueError("the shape does not fit the layout")
        return self


class Offer(Message):
    """A publisher's tensors. Their numbers follow the order of `tensors` and its names."""

    ranks: Ranks
    transport: Transport
    is_zero_copy: StrictBool
    has_deltas: StrictBool = False
    is_on_a_gpu: StrictBool = False
    """Whether the memory that subscribers read is a GPU's."""
    tensors: tuple[TensorGroup, ...]
    ties: tuple[tuple[str, ...], ...]
    is_as_saved: StrictBool = False


class Endpoint(Message):
    """Where NIXL finds a version on one rank."""

    metadata: bytes
    device: Annotated[StrictInt, Field(ge=-1)]
    addresses: Wholes
    """That of the snapshot, or without one those of the live shards."""
    packed: Wholes
    """Where the pieces of each order lie back to back."""


class DataPorts(Message):
    """Each rank's host and port. A rank on the first rank's host has no host here."""

    ranks: tuple[tuple[str | None, Whole], ...]


class Joined(Message):
    publisher: Hex
    """A random name, which differs after a restart."""
    timeout: Annotated[float, Field(gt=0)]


class Pinned(Message):
    """A version that stays in its slot until the subscriber has read it."""

    version: Whole
    serial: Whole
    """Its position among the publisher's versions, from 1."""
    slot: Slot


class Outcome(Message):
    """How a wait for a version stands."""

    state: Literal["waiting", "pinned", "timed out", "gone"]
    pinned: Pinned | None = None
    """The version that is pinned, or the last one if the wanted one is gone."""


class Answer(Message):
    yes: StrictBool = True


class Question(Message):
    """One question to the publisher, which answers each before it reads the next."""

    seconds: Annotated[float, Field(ge=0, le=60)] = 0
    """How long the answer may wait for news."""


class Fetch(Question):
    ask: Literal["fetch"] = "fetch"
    what: Literal["offer", "ports"]


class Join(Question):
    """Makes this connection one rank of a subscriber."""

    ask: Literal["join"] = "join"
    subscriber: Hex
    rank: Whole
    ranks: Ranks


class Pin(Question):
    """Asks for a version. All ranks of a subscriber number their pulls alike."""

    ask: Literal["pin"] = "pin"
    pull: Whole
    version: Whole | None
    after: Whole
    """Without a version, the newest is wanted once its serial number is above this."""
    is_last: StrictBool
    """Whether the pull ends on all its ranks if this question gets no version."""


class Renew(Question):
    """Says that a rank is still reading its pinned version, or has finished."""

    ask: Literal["renew"] = "renew"
    is_done: StrictBool = False


class Holds(Question):
    """Says that all ranks of a subscriber have written a version into their destinations."""

    ask: Literal["holds"] = "holds"
    publisher: Hex
    subscriber: Hex
    """A name that stays the same when the subscriber connects again."""
    serial: Whole


class Drain(Question):
    """Withdraws the newest version, and asks whether all pulls have ended."""

    ask: Literal["drain"] = "drain"
    publisher: str
    """The name of the one that is closing. Another may have taken its address."""


class Request(RootModel[Fetch | Join | Pin | Renew | Holds | Drain]):
    model_config = ConfigDict(defer_build=True)
    root: Fetch | Join | Pin | Renew | Holds | Drain = Field(discriminator="ask")


class Order(Message):
    """One rank's part of a read. Each piece is a shard's index, a shape, strides and an offset."""

    tensors: Wholes
    pieces: tuple[tuple[Whole, Wholes, Wholes, Whole], ...]


class DataRequest(Question):
    """Asks a rank to send the pieces of a version, or to say where NIXL can read them."""

    ask: Literal["send", "locate"]
    slot: Slot
    orders: tuple[Order, ...] | None
    """None stands for those of the connection's last request."""
    base: Whole | None = None
    """The serial number of a version that the subscriber has, if it wants only the changes."""
