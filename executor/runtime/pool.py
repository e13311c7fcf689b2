"""Scratch that is kept between runs."""

from typing import Any
from weakref import WeakKeyDictionary

from ..arrays.library import Library
from ..lowering.program import Program, View

_MOST_IDLE_BLOCKS = 2


class Scratch:
    """A block of bytes. It keeps the views that each program took of it, for its next run."""

    def __init__(self, memory: Any, size: int) -> None:
        self.memory, self.size = memory, size
        self.views: WeakKeyDictionary[Program, dict[View, Any]] = WeakKeyDictionary()


class Pool:
    """The idle blocks of one device and stream."""

    def __init__(self, library: Library, device: Any) -> None:
        self._library, self._device = library, device
        self.idle: list[Scratch] = []

    def take(self, size: int) -> Scratch:
        """Return a block of at least `size` bytes."""
        if self.idle and self.idle[-1].size >= size:
            return self.idle.pop()
        del self.idle[-1:]  # too small, so it makes room for the one that replaces it
        return Scratch(self._library.empty((size,), "uint8", self._device), size)

    def give_back(self, block: Scratch) -> None:
        if len(self.idle) < _MOST_IDLE_BLOCKS:
            self.idle.append(block)
