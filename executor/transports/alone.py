"""The transport of a process that is in no group."""

from .transport import Posting, Transport, Wait


class Alone(Transport):
    """The transport of a single process that is in no group."""

    name, rank, size = "no group", 0, 1

    def post(self, group: int, messages: Posting, *, check: bool = False) -> Wait:
        raise AssertionError("One rank has nobody to send to.")
