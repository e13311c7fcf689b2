"""Carries a plain value, such as a learning rate, as a small tensor of fixed size."""

import hashlib
import io
import pickle
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..ir.errors import ShardplanError, brief
from .entries import START_AGAIN, Entry

_LEAST_WORDS, _WORD_BYTES = 32, 8
_SCALARS = (bool, int, float, str, bytes, type(None), np.generic)


class Slot(NamedTuple):
    """Where a plain value is kept, so that each run can read or replace it."""

    container: Any
    key: Any


def is_plain(value: object) -> bool:
    """Tell whether a value is a number, text, None, or a container of only those."""
    if isinstance(value, dict):
        return all(map(is_plain, (*value, *value.values())))
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, _SCALARS)


def _builtin(value: Any) -> Any:
    """Return a plain value in Python's own classes, which a pickle holds without naming code."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, dict):
        return {_builtin(key): _builtin(one) for key, one in value.items()}
    for kind in (tuple, list):
        if isinstance(value, kind):
            return kind(map(_builtin, value))
    if type(value) not in _SCALARS:
        raise ShardplanError(f"{brief(value)} is not a tensor, a number or text; leave it out.")
    return value


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ShardplanError(f"A plain value names the code {module}.{name}, which is not run.")


def pickled(value: Any) -> bytes:
    """Return a plain value as bytes, which are equal for equal values."""
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol=4)
    pickler.fast = True  # or the bytes would depend on which parts are the same object
    pickler.dump(_builtin(value))
    return stream.getvalue()


def unpickled(data: bytes) -> Any:
    return _DataOnly(io.BytesIO(data)).load()


def encoded(value: Any, words: int | None = None) -> NDArray[np.int64]:
    """Return a value as so many words, or by default with room to grow.

    The last word is a hash, so that comparing samples of replicas compares the whole value.
    """
    data = pickled(value)
    needed = len(data) // _WORD_BYTES + 2
    words = words or max(_LEAST_WORDS, 2 ** (2 * needed).bit_length())
    if needed > words:
        raise ShardplanError(f"Its value has outgrown the room planned for it; {START_AGAIN}.")
    padded = data.ljust((words - 1) * _WORD_BYTES, b"\0")
    return np.frombuffer(padded + hashlib.sha256(data).digest()[:_WORD_BYTES], np.int64).copy()


def decoded(words: ArrayLike) -> Any:
    return unpickled(np.asarray(words, np.int64).tobytes())


class ValueEntry(Entry):
    """The entry of a plain value. As a destination it has no size until `resize` is called."""

    is_whole = is_value = True

    def __init__(self, slot: Slot, *, is_source: bool, in_numpy: bool, words: int | None) -> None:
        self.value, self.views_to_check = slot, []
        self._is_source, self._in_numpy = is_source, in_numpy
        self._hold(encoded(slot.container[slot.key], words) if is_source else np.zeros(0, np.int64))
        if words and not is_source:
            self.resize(words)

    def _hold(self, words: NDArray[np.int64]) -> None:
        self._words, self.where, self.stated = words, ((0,), words.shape), words.shape

    def resize(self, words: int) -> None:
        self._hold(np.zeros(words, np.int64))
        self.is_staged = True

    def shards(self) -> Any:
        if self._in_numpy:
            return self._words
        import torch

        return torch.from_numpy(self._words)

    def local(self) -> Any:
        if self._is_source:  # in new memory, as a subscriber may still be reading the old
            self._hold(encoded(self.value.container[self.value.key], len(self._words)))
        return self.shards()

    def finish(self) -> None:
        self.value.container[self.value.key] = decoded(self._words)

    def renewed(self, value: Any) -> Entry:
        if not isinstance(value, Slot):
            raise ShardplanError(f"It is now a tensor, but was a plain value; {START_AGAIN}.")
        words = len(self._words) or None
        return ValueEntry(value, is_source=self._is_source, in_numpy=self._in_numpy, words=words)
