"""Scratch that is kept between runs."""

from typing import Any
from weakref import WeakKeyDictionary, ref

from ..arrays.library import Library

_MOST_IDLE_BLOCKS = 2


class Scratch:
    """A block of scratch memory.

    It caches each program's views of it for that program's next run.
    """

    def __init__(self, memory: Any, size: int, pool: "Pool") -> None:
        self.memory, self.size, self._pool = memory, size, ref(pool)
        self.views: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()

    def give_back(self) -> None:
        if (pool := self._pool()) and len(pool.idle) < _MOST_IDLE_BLOCKS:
            pool.idle.append(self)


class Pool:
    """Keeps the unused scratch blocks of one device and stream."""

    def __init__(self, library: Library, device: Any) -> None:
        self._library, self._device = library, device
        self.idle: list[Scratch] = []

    def take(self, size: int) -> Scratch:
        """Return a block of at least `size` bytes."""
        # A run's thread may give a block back meanwhile, so pop one first and then check its size.
        block = self.idle.pop() if self.idle else None
        if block and block.size >= size:
            return block
        del block  # it is too small, so free it before allocating its replacement
        return Scratch(self._library.empty((size,), "uint8", self._device), size, self)
