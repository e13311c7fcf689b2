"""Fast ways to do many small copies with NumPy: by index, or band by band."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ir.geometry.columns import Ints, spread
from ...ir.geometry.index_sets import StridedRange
from ..lowering.program import IndexedCopy, View
from .library import Work

# The indices and values that are copied at once should fit in the cache.
_BYTES_AT_ONCE = 2**17
_SHORT_ROW = 256
_FEW_PIECES, _SMALL_PIECE = 256, 512
# From these sizes up, a strided copy for each piece is as fast.
_LONG_RUN_BYTES, _LARGE_PIECE_BYTES = 2**10, 2**16


class _Offsets(NamedTuple):
    """The offsets of a view's elements, which are all sums of a row and a column offset."""

    rows: Ints
    columns: Ints
    is_contiguous: bool


class _Indices(NamedTuple):
    unit: np.dtype[Any]
    """A dtype that spans as many elements as the alignment of all contiguous runs allows."""
    target: _Offsets
    source: _Offsets


def has_many_pieces(copy: IndexedCopy) -> bool:
    """Tell whether a copy's pieces are too many, or too small, for a strided copy of each."""
    pieces = math.prod(map(len, copy.target.ranges))
    return pieces > _FEW_PIECES or copy.target.size < pieces * _SMALL_PIECE


def indexed_copy(target: NDArray[Any], source: NDArray[Any], copy: IndexedCopy) -> Work | None:
    """Return a function that copies many small pieces between two flat arrays by indexing.

    Return None if a strided copy for each piece would be faster.
    """
    if _Indices not in copy.prepared:
        copy.prepared[_Indices] = _indices_of(copy, target.itemsize)
    if (indices := copy.prepared[_Indices]) is None:
        return None
    unit, to, fro = indices
    if any(flat.ctypes.data % unit.alignment for flat in (target, source)):
        unit = np.dtype(f"V{unit.itemsize}")  # or `take` would first copy all of the source
    target, source = (
        flat[: len(flat) - len(flat) % (unit.itemsize // flat.itemsize)].view(unit)
        for flat in (target, source)
    )
    return partial(_copy_by_index, target, source, to, fro)


def _copy_by_index(target: NDArray[Any], source: NDArray[Any], to: _Offsets, fro: _Offsets) -> None:
    width = len(to.columns)
    height = max(_BYTES_AT_ONCE // (width * (target.itemsize + 8)), 1)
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


def _indices_of(copy: IndexedCopy, width: int) -> _Indices | None:
    views = copy.target, copy.source
    shape, ranges = copy.target.shape, copy.target.ranges
    run = shape[-1] * width // sum(span.blocks for span in ranges[-1])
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
    """Return the largest element count that divides each contiguous run's length and offset."""
    if view.strides[-1] != 1:
        return 1
    edges = (n for span in view.ranges[-1] for n in (span.start, span.length, span.stride))
    return math.gcd(view.offset, *view.strides[:-1], *edges)


def _offsets(view: View, split: int, together: int) -> _Offsets:
    by_dim = [
        _positions(ranges) * step for ranges, step in zip(view.ranges, view.strides, strict=True)
    ]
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


Pair = tuple[NDArray[Any], NDArray[Any]]

FEW_STRIPS, SMALL_STRIP_BYTES = 3, 2**14
# A CPU's prefetcher follows only about this many rows at once.
_ROWS_IN_A_BAND = 32
_NARROW_BYTES, _LONG_ROW_BYTES, _CACHED_BYTES = 2**11, 2**11, 2**20


def in_bands(pairs: Iterable[Pair]) -> Iterator[Pair]:
    """Split narrow (target, source) copies into bands of rows, and interleave the bands.

    Memory is then read in order. Copying one narrow strip after another would miss the cache on
    every row, and take up to three times as long.
    """
    strips: dict[int, list[Pair]] = defaultdict(list)
    for pair in pairs:
        if pair[0].ndim < 2 or pair[0].nbytes <= SMALL_STRIP_BYTES:
            yield pair
            continue
        # A piece of several blocks has an extra dim for the blocks, before its rows.
        leading = pair[0].shape[:-1]
        dim = leading.index(rows := max(leading))
        target, source = (view.swapaxes(0, dim) for view in pair) if dim else pair
        if rows > 2 * _ROWS_IN_A_BAND and target.nbytes <= rows * _NARROW_BYTES:
            step = max(abs(target.strides[0]), abs(source.strides[0]))
            if step >= _LONG_ROW_BYTES and step * rows > _CACHED_BYTES:
                strips[rows].append((target, source))
                continue
        yield pair
    for rows, same_height in strips.items():
        height = _ROWS_IN_A_BAND if len(same_height) > FEW_STRIPS else rows
        for top in range(0, rows, height):
            band = slice(top, top + height)
            for target, source in same_height:
                yield target[band], source[band]
