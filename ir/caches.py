"""Manages this process's memory: bounded caches that are emptied together, and GC pauses."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., object])

_CLEARERS: list[Callable[[], object]] = []


def on_clear(clear: Function) -> Function:
    """Have `clear_caches` call a function."""
    _CLEARERS.append(clear)
    return clear


def cached(size: int, *, typed: bool = False) -> Callable[[Function], Function]:
    """Cache a function's results for the last `size` distinct arguments."""

    def decorate(function: Function) -> Function:
        wrapper = lru_cache(size, typed)(function)
        on_clear(wrapper.cache_clear)
        return cast(Function, wrapper)

    return decorate


def clear_caches() -> None:
    """Forget all cached plans and programs, and free the scratch memory that idle groups keep.

    It needs no other rank and changes no result. The next call of each kind is slower.
    """
    for clear in _CLEARERS:
        clear()


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause Python's cyclic garbage collector while building very many objects.

    With 100,000 boxes or tensors, its repeated scans would take a third to a half of the time.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
