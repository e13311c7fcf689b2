"""What a transport must do. A new one needs `resolve`, a constructor and `post`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal
from weakref import WeakKeyDictionary

from ...ir.errors import ShardplanError
from ..arrays.library import Library
from ..arrays.numpy import NUMPY
from ..lowering.capabilities import MESSAGES_ONLY, Capabilities
from ..lowering.program import Collective

Wait = Callable[[], object]
"""Waits for something that was started. It is called once."""
Posting = Sequence[tuple[int, Any, bool]]
"""Messages, each as (peer, flat array, whether to send it)."""
Progress = Literal["at once", "in a thread", "when called"]

NOT_A_MEMBER = object()


class MessagesFailed(RuntimeError):
    """A wait's error from a transport that can tell peers apart. All other messages have ended."""

    def __init__(
        self, cause: Exception, lost: Sequence[int], senders: set[int], *, timed_out: bool
    ) -> None:
        """`senders` are the peers whose data did not arrive. A timeout ends every connection."""
        super().__init__(str(cause))
        self.lost, self.senders, self.timed_out = lost, senders, timed_out


class Transport(ABC):
    """Moves flat arrays between the ranks of one group. The constructor takes that group."""

    name: str
    rank: int
    size: int
    library: Library = NUMPY
    """The kind of array that it moves, which is also what a rank gets that passes none."""
    device: Any = "cpu"
    capabilities: Capabilities = MESSAGES_ONLY
    failures: tuple[type[Exception], ...] = ()
    """What it raises when it loses a peer."""
    progress: Progress = "when called"
    """When an asynchronous run posts its later phases. A thread never posts a collective."""
    is_fake = False
    """Whether there are no real peers, so that checks between ranks are skipped."""

    # Python offers no other way to keep something with an object of another library.
    _states: ClassVar[WeakKeyDictionary[Any, dict[str, Any]]] = WeakKeyDictionary()

    def __init__(self, group: Any) -> None:
        """Hold the group weakly if at all, as its communicator would otherwise keep it alive."""
        self.calls: Counter[str] = Counter()
        """How often it has called each function of its backend, if it counts them."""

    @classmethod
    def resolve(cls, group: Any) -> Any:
        """Return the library's own group, NOT_A_MEMBER, or None if the value is not for it.

        For the value None, return the library's world if it has one.
        """
        return None

    @classmethod
    def state_of(cls, group: Any) -> dict[str, Any]:
        """Return a dict that lives as long as a resolved group does."""
        return cls._states.get(group) or cls._states.setdefault(group, {})

    def on(self, device: Any) -> "Transport":
        """Return the transport for arrays on a device, or for None on the group's usual one."""
        if device is not None and str(device) != "cpu":
            raise ShardplanError(
                f"The tensor is on {device}, but {self.name} is used for host memory only; "
                "move the tensor, or pass a torch process group."
            )
        return self

    def is_like_nccl(self, device_type: str) -> bool:
        """Tell whether arrays on such a device would travel by NCCL's path."""
        return False

    def for_checks(self) -> "Transport":
        """Return the transport over which ranks check each other."""
        return self

    def meet(self, participants: Sequence[int]) -> None:  # noqa: B027
        """Prepare for a call among some ranks. All of them call this before anything can fail."""

    def close(self) -> None:  # noqa: B027
        """Release what it holds, as its group is ending. No run is under way."""

    def connect(self, group: int, participants: Sequence[int]) -> None:  # noqa: B027
        """Prepare a group for messages. Those of `participants` that are in it all call this."""

    def surely_connects(self, group: int, participants: Sequence[int]) -> bool:
        """Tell whether `connect` will succeed. Every rank gives the same answer."""
        return True

    def confirm(self, name: str, peers: Sequence[int], seconds: float) -> bool:
        """Tell whether each peer calls this with the same name, within so many seconds.

        They may be in the middle of a run instead, so it must not use the channels of one.
        """
        return False

    @abstractmethod
    def post(self, group: int, messages: Posting, *, check: bool = False) -> Wait:
        """Start messages. Those between two ranks must match in the order of posting.

        `group` is an index into the capabilities' groups, and peers are ranks of the whole group.
        A check's messages should be kept apart from a run's where the backend can.
        """

    def collective(self, call: Collective, source: Any, target: Any) -> Wait:
        """Start a collective. Only a transport whose capabilities offer any needs this."""
        raise NotImplementedError(f"{self.name} offers no collectives")

    def run_collective(self, call: Collective, source: Any, target: Any) -> None:
        """Make a collective and wait for it, which a backend may do with less overhead."""
        self.collective(call, source, target)()
