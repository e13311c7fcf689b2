"""Says on standard error how far `shardplan run` has come, as a large job takes minutes."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 2.0


class Progress:
    """Prints whole lines, which a launcher can pass on and a log can keep."""

    def __init__(self, is_shown: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._is_shown, self._clock, self._printed_at = is_shown, clock, 0.0
        self.bytes_printed = 0

    def say(self, line: str) -> None:
        if self._is_shown:
            self.bytes_printed += sys.stderr.write(line + "\n")
            sys.stderr.flush()
            self._printed_at = self._clock()

    def count(self, what: str, number: int, total: int) -> None:
        """Print the first of a count, and the others only after a silence."""
        if number == 1 or self._clock() - self._printed_at >= _SECONDS_BETWEEN_LINES:
            self.say(f"{what} {number:,} of {total:,}")

    def over(self, what: str, items: Collection[T]) -> Iterator[T]:
        for number, item in enumerate(items, 1):
            self.count(what, number, len(items))
            yield item
