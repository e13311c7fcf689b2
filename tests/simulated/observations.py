"""What the device has counted, and the faults that it has found."""

import gc
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

_NOT_CALLERS = (str(Path(__file__).parent), str(Path(torch.__file__).parent))
_open_counts, _faults = [], []
_has_data = True


@dataclass(eq=False)
class Counts:
    launches: int = 0
    """Kernels and copies within a device. A fused copy counts as CUDA would split it."""
    host_syncs: int = 0
    stream_waits: int = 0
    allocations: int = 0
    uploads: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0
    elements_cast_on_the_host: int = 0
    backend_calls: Counter = field(default_factory=Counter)
    """By name. Each message of a batch counts as a "send" or a "recv"."""


def count(**amounts):
    for counts in _open_counts:
        for name, amount in amounts.items():
            setattr(counts, name, getattr(counts, name) + amount)


@contextmanager
def counting():
    """Count what all threads do within the block."""
    _open_counts.append(counts := Counts())
    try:
        yield counts
    finally:
        _open_counts.remove(counts)


def report(fault):
    _faults.append(fault)


def take_faults():
    """Return the faults since the last call, and forget them."""
    found = list(dict.fromkeys(_faults))
    _faults.clear()
    return found


@contextmanager
def checked():
    """Fail if the block has a race or frees memory early."""
    yield
    gc.collect()
    faults = take_faults()
    assert not faults, "\n".join(faults[:10])


@contextmanager
def without_data():
    """Only count. Kernels compute nothing, and groups made within the block have no peers.

    Memory is mapped but never touched, so one process can stand for one rank of a large job.
    """
    global _has_data
    before, _has_data = _has_data, False
    try:
        yield
    finally:
        _has_data = before


def has_data():
    return _has_data


def call_site():
    """Return the innermost line that is in neither torch nor this package."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
