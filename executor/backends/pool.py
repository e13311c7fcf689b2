"""Host scratch kept between runs, as fresh memory costs a page fault a page."""

from collections.abc import Callable
from typing import Generic

from ..run import Array, Scratch

_MOST_IDLE_BLOCKS = 2


class Pool(Generic[Array]):
    def __init__(self) -> None:
        self.idle: list[Scratch[Array]] = []

    def take(self, size: int, allocate: Callable[[int], Array]) -> Scratch[Array]:
        if self.idle and self.idle[-1].size >= size:
            return self.idle.pop()
        del self.idle[-1:]  # too small, so it makes room for the one that replaces it
        return Scratch(allocate(size), size)

    def give_back(self, block: Scratch[Array]) -> None:
        if len(self.idle) < _MOST_IDLE_BLOCKS:
            self.idle.append(block)
