"""Host scratch kept between runs, as fresh memory costs a page fault a page."""

from collections.abc import Sized
from typing import Generic, TypeVar

Block = TypeVar("Block", bound=Sized)
_MOST_IDLE_BLOCKS = 2


class Pool(Generic[Block]):
    def __init__(self) -> None:
        self.idle: list[Block] = []

    def take(self, size: int) -> Block | None:
        """A block that is too small is dropped, to make room for the one that replaces it."""
        block = self.idle.pop() if size and self.idle else None
        return block if block is not None and len(block) >= size else None

    def give_back(self, block: Block) -> None:
        if len(block) and len(self.idle) < _MOST_IDLE_BLOCKS:
            self.idle.append(block)
