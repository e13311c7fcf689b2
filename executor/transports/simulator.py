"""The transport of the simulator, whose ranks all live in one process."""

from collections import defaultdict, deque

from ..arrays.numpy import Array
from .transport import Posting, Transport, Wait

Mail = defaultdict[tuple[int, int], deque[Array]]
"""The queue of messages in flight for each (sender, receiver)."""


class Simulated(Transport):
    """A transport between ranks of one process. All must post a phase before any waits for it."""

    name = "the simulator"

    def __init__(self, mail: Mail, rank: int) -> None:
        super().__init__(mail)
        self.mail, self.rank = mail, rank

    def post(self, group: int, messages: Posting, *, check: bool = False) -> Wait:
        for peer, flat, sends in messages:
            if sends:
                self.mail[self.rank, peer].append(flat.copy())

        def deliver() -> None:
            for peer, flat, sends in messages:
                if not sends:
                    flat[:] = self.mail[peer, self.rank].popleft().reshape(flat.shape)

        return deliver
