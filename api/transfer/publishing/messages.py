"""What publishers and subscribers tell each other on the control port."""

import math
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, RootModel, StrictBool, StrictInt, model_validator

from ...ir.limits import MAX_RANKS, MAX_TENSORS
from ...ir.serialize import Frozen, LayoutField, Whole, Wholes
from ...ir.steps import DTypeName

Transport = Literal["gloo", "nixl"]
Hex = Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]
Ranks = Annotated[StrictInt, Field(ge=1, le=MAX_RANKS)]
Slot = Annotated[StrictInt, Field(ge=0, le=1)]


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
    tensors: tuple[TensorGroup, ...]
    ties: tuple[tuple[str, ...], ...]
    is_as_saved: StrictBool = False


class Endpoint(Message):
    """Where NIXL finds one rank's memory: each slot's block, or each of the live shards."""

    metadata: bytes
    device: Annotated[StrictInt, Field(ge=-1)]
    addresses: Wholes


class Endpoints(Message):
    ranks: tuple[Endpoint, ...]


class Joined(Message):
    publisher: Hex
    """A random name, which differs after a restart."""
    timeout: Annotated[float, Field(gt=0)]


class Pinned(Message):
    """A version that stays in its slot until the subscriber has read it, or 0 for none yet."""

    version: Whole = 0
    slot: Slot = 0
    endpoints: Whole = 0
    """How often the endpoints have changed."""


class Answer(Message):
    yes: StrictBool = True
    value: bytes = b""


class Member(Message):
    ranks: Ranks
    reaches: Annotated[str, Field(max_length=64)]
    """The publisher's address that it has connected to."""


class Subscribers(Message):
    changes: Whole
    by_name: dict[Hex, Member]


class Question(Message):
    """One question to the publisher, which answers each before it reads the next."""

    seconds: Annotated[float, Field(ge=0, le=60)] = 0
    """How long the answer may wait for news."""


class Fetch(Question):
    ask: Literal["fetch"] = "fetch"
    what: Literal["offer", "endpoints"]


class Join(Question):
    """Makes this connection one rank of a subscriber."""

    ask: Literal["join"] = "join"
    subscriber: Hex
    rank: Whole
    ranks: Ranks


class Pin(Question):
    """Asks for a version above `after`. All ranks of a subscriber number their pulls alike."""

    ask: Literal["pin"] = "pin"
    pull: Whole
    after: Whole


class Renew(Question):
    """Says that a rank is still reading its pinned version, or has finished."""

    ask: Literal["renew"] = "renew"
    is_done: StrictBool = False


class ListSubscribers(Question):
    """Asks for the subscribers, once they have changed more than `after` times."""

    ask: Literal["subscribers"] = "subscribers"
    after: Whole


class Store(Question):
    """Sets a key of the store in which a gloo group meets, or with no value gets it."""

    ask: Literal["store"] = "store"
    subscriber: Hex
    key: Annotated[str, Field(max_length=256)]
    value: bytes | None = None


class Drain(Question):
    """Withdraws the newest version, and asks whether all pulls have ended."""

    ask: Literal["drain"] = "drain"
    publisher: str
    """The name of the one that is closing. Another may have taken its address."""


class Request(RootModel[Fetch | Join | Pin | Renew | ListSubscribers | Store | Drain]):
    model_config = ConfigDict(defer_build=True, val_json_bytes="base64")
    root: Fetch | Join | Pin | Renew | ListSubscribers | Store | Drain = Field(discriminator="ask")
