"""Keeps Python's garbage collector from walking a large structure again and again as it grows."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Put off collections during work that makes very many objects, and no garbage in cycles.

    With 100,000 boxes or tensors, they would take a third to a half of the time.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
