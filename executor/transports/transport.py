"""The interface of a transport. A new one needs `resolve`, a constructor and `post`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Literal
from weakref import finalize

from ...ir.errors import ShardplanError
from ..arrays.library import Library
from ..arrays.numpy import NUMPY
from ..lowering.program import Collective
from ..lowering.selection import MESSAGES_ONLY, Capabilities

Wait = Callable[[], object]
"""Waits for something that was started. It is called once."""
Posting = Sequence[tuple[int, Any, bool]]
"""Messages, each as (peer, flat array, whether to send it)."""
Start = Callable[[int, bool], Wait | None]
"""Starts a collective or messages on arrays chosen beforehand, given a tag and if it may block.

It may be called many times. It returns None if it has also ended the call, which a backend may do
faster.
"""
Progress = Literal["at once", "in a thread", "when called"]

NOT_A_MEMBER = object()
CHECK_TAG = 0
"""The tag of a handshake's messages. A run's tag is a hash of its plan."""
# The groups of other libraries may take no attributes, so their state is kept by their id.
_STATES: dict[int, dict[str, Any]] = {}


class MessagesFailed(RuntimeError):
    """Raised by a wait when messages with known peers failed. All other messages have ended."""

    def __init__(
        self, cause: Exception, lost: Sequence[int], senders: set[int], *, timed_out: bool
    ) -> None:
        """Record the `lost` peers, and as `senders` those whose data did not arrive.

        `timed_out` means that all connections have ended.
        """
        super().__init__(str(cause))
        self.lost, self.senders, self.timed_out = lost, senders, timed_out


class Transport(ABC):
    """Moves flat arrays between the ranks of one group. The constructor takes that group."""

    name: str
    rank: int
    size: int
    library: Library = NUMPY
    """The library of the arrays that it moves, and of the result on a rank that passes no array."""
    device: Any = "cpu"
    capabilities: Capabilities = MESSAGES_ONLY
    failures: tuple[type[Exception], ...] = ()
    """The exceptions that its backend raises when a peer is lost."""
    progress: Progress = "when called"
    """When an asynchronous run posts its later phases. A thread never posts a collective."""
    is_fake = False
    """Whether there are no real peers, so that checks between ranks are skipped."""

    def __init__(self, group: Any) -> None:
        """Set up the transport. Hold `group` only weakly, or it could never be freed."""
        self.calls: dict[str, int] = defaultdict(int)
        """How often it has called each function of its backend, if it counts them."""

    @classmethod
    def resolve(cls, group: Any) -> Any:
        """Return this library's group for a caller's value, or None if it is another library's.

        Return NOT_A_MEMBER if this process is outside the group. For the value None, return the
        library's world if it has one.
        """
        return None

    @classmethod
    def state_of(cls, group: Any) -> dict[str, Any]:
        """Return a dict for shardplan's state, which lives as long as the group does."""
        if (state := _STATES.get(id(group))) is None:
            finalize(group, _STATES.pop, id(group)).atexit = False
            state = _STATES[id(group)] = {}
        return state

    def on(self, device: Any) -> "Transport":
        """Return the transport for arrays on a device. None means the group's default device."""
        if device is not None and str(device) != "cpu":
            raise ShardplanError(
                f"The tensor is on {device}, but {self.name} is used for host memory only; "
                "move the tensor, or pass a torch process group."
            )
        return self

    def is_like_nccl(self, device_type: str) -> bool:
        """Tell whether this device type uses NCCL, or a backend that is treated like it."""
        return False

    def for_checks(self) -> "Transport":
        """Return the transport over which ranks check each other."""
        return self

    def meet(self, participants: Sequence[int]) -> None:  # noqa: B027
        """Prepare for a call among some ranks. They all call this before anything that can fail."""

    def close(self) -> None:  # noqa: B027
        """Release the transport's resources as its group ends. No run is in flight."""

    def connect(self, group: int, participants: Sequence[int]) -> None:  # noqa: B027
        """Prepare a group for messages. All of its members among `participants` call this."""

    def surely_connects(self, group: int, participants: Sequence[int]) -> bool:
        """Tell whether `connect` will succeed. Every rank gives the same answer."""
        return True

    def confirm(self, name: str, peers: Sequence[int], seconds: float) -> bool:
        """Wait up to `seconds` for each peer to call this with the same name. Return True if so.

        A peer may be in the middle of a run instead, so this must not use the channels that runs
        use.
        """
        return False

    @abstractmethod
    def post(self, group: int, messages: Posting, tag: int = CHECK_TAG) -> Wait:
        """Start messages. Those between two ranks must match in the order of posting.

        `group` is an index into the capabilities' groups, and peers are ranks of the whole group.
        Where the backend has tags, a message must never pass for one with another `tag`.
        """

    def collective(self, call: Collective, source: Any, target: Any, tag: int = CHECK_TAG) -> Wait:
        """Start a collective. Only a transport whose capabilities offer any needs this."""
        raise NotImplementedError(f"{self.name} offers no collectives")

    def prepare_messages(self, group: int, messages: Posting) -> Start:
        """Return a function that posts messages. Override it to work out their arguments once."""
        return lambda tag, _: self.post(group, messages, tag)

    def prepare(self, call: Collective, source: Any, target: Any) -> Start:
        """Return a function that makes a collective. Override it to work out its arguments once."""
        return lambda tag, _: self.collective(call, source, target, tag)


class Alone(Transport):
    """The transport of a single process that is in no group."""

    name, rank, size = "no group", 0, 1

    def post(self, group: int, messages: Posting, tag: int = CHECK_TAG) -> Wait:
        raise AssertionError("One rank has nobody to send to.")
