"""Copies many small pieces at once, with NumPy's indexing."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ir.geometry.columns import Ints, spread
from ...ir.geometry.index_sets import StridedRange
from ..lowering.program import IndexedCopy, View

# The indices and values of one turn stay in the cache.
_BYTES_AT_ONCE = 2**17
_SHORT_ROW = 256
# From here on, a strided copy for each piece is as fast.
_LONG_RUN_BYTES, _LARGE_PIECE_BYTES = 2**10, 2**16


class _Offsets(NamedTuple):
    """A view's elements lie at each of `rows` plus each of `columns`."""

    rows: Ints
    columns: Ints
    is_contiguous: bool


class _Indices(NamedTuple):
    unit: np.dtype[Any]
    """Several elements, where all runs start and stop on a multiple of that many."""
    target: _Offsets
    source: _Offsets


def copy_by_index(target: NDArray[Any], source: NDArray[Any], copy: IndexedCopy) -> bool:
    """Do a copy between two flat memories, unless strided copies are faster. Tell which."""
    if _Indices not in copy.prepared:
        copy.prepared[_Indices] = _indices_of(copy, target.itemsize)
    if (indices := copy.prepared[_Indices]) is None:
        return False
    unit, to, fro = indices
    if any(flat.ctypes.data % unit.alignment for flat in (target, source)):
        unit = np.dtype(f"V{unit.itemsize}")  # or `take` would first copy all of the source
    target, source = (
        flat[: len(flat) - len(flat) % (unit.itemsize // flat.itemsize)].view(unit)
        for flat in (target, source)
    )
    width = len(to.columns)
    height = max(_BYTES_AT_ONCE // (width * (unit.itemsize + 8)), 1)
    for top in range(0, len(to.rows), height):
        to_rows, from_rows = to.rows[top : top + height], fro.rows[top : top + height]
        size = len(to_rows) * width
        # Clipping never happens, but spares `take` its checks and a copy of its output.
        if to.is_contiguous:
            out = target[to_rows[0] + to.columns[0] :][:size].reshape(-1, width)
            source.take(from_rows[:, None] + fro.columns, out=out, mode="clip")
            continue
        if fro.is_contiguous:
            values = source[from_rows[0] + fro.columns[0] :][:size]
        else:
            values = source.take((from_rows[:, None] + fro.columns).ravel(), mode="clip")
        target[(to_rows[:, None] + to.columns).ravel()] = values
    return True


def _indices_of(copy: IndexedCopy, width: int) -> _Indices | None:
    views = copy.target, copy.source
    shape, ranges = copy.target.shape, copy.target.ranges
    run = shape[-1] * width // sum(one.blocks for one in ranges[-1])
    piece = math.prod(shape) * width // math.prod(map(len, ranges))
    if run >= _LONG_RUN_BYTES and piece >= _LARGE_PIECE_BYTES:
        return None
    together = math.gcd(*map(_granularity, views))
    split = len(shape) - 1
    while split > 1 and math.prod(shape[split:]) < _SHORT_ROW * together:
        split -= 1
    size = width * together
    unit = np.dtype({1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(size, f"V{size}"))
    return _Indices(unit, *(_offsets(view, split, together) for view in views))


def _granularity(view: View) -> int:
    """Return a number of elements that divides every run, and the offset of each."""
    if view.strides[-1] != 1:
        return 1
    edges = (n for one in view.ranges[-1] for n in (one.start, one.length, one.stride))
    return math.gcd(view.offset, *view.strides[:-1], *edges)


def _offsets(view: View, split: int, together: int) -> _Offsets:
    by_dim = [_positions(own) * step for own, step in zip(view.ranges, view.strides, strict=True)]
    by_dim[-1] = by_dim[-1][::together]
    rows = (sum(np.ix_(*by_dim[:split]), np.int64(view.offset)) // together).ravel()
    columns = (sum(np.ix_(*by_dim[split:]), np.int64(0)) // together).ravel()
    is_contiguous = (np.diff(columns) == 1).all() and (np.diff(rows) == len(columns)).all()
    return _Offsets(rows, columns, bool(is_contiguous))


def _positions(ranges: Sequence[StridedRange]) -> Ints:
    start, length, blocks, stride = np.array(ranges).T
    number, block = spread(np.zeros_like(blocks), blocks)
    first = start[number] + block * stride[number]
    return spread(first, first + length[number])[1]
