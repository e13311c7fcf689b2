"""Reads boxes of tensors from files, with plain reads.

A mapped file would end the process if it were truncated, and is slow on network mounts.
"""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...ir.dtypes import DTYPES
from ...ir.geometry.strided_copies import StridedView
from ..arrays.torch import TORCH, torch_dtype
from ..transports.transport import Wait
from .reader import Reader, ReceiveBuffer, as_bytes, box_of, memory_at

# One more call of the system takes about as long as copying so many bytes.
_SKIPPED_BYTES = 2**12


class InFile(NamedTuple):
    """Where a shard lies in an open file: the elements of `view`, counted from the byte `start`."""

    descriptor: int
    start: int
    view: StridedView
    dtype: str
    casts: tuple[str, ...] = ()
    """The dtypes that its values pass through once they are read."""


Locate = Callable[[int, int, int], InFile | Tensor]
"""Finds a shard by its tensor, its rank and its index there. A constant is given as a tensor."""


class FileReader(Reader):
    """Reads shards from open files, and stages at most `most_bytes` at a time.

    A file that ends too early raises EOFError.
    """

    def __init__(self, locate: Locate, most_bytes: int) -> None:
        self._locate, self._most_bytes = locate, most_bytes
        self._staging = TORCH.empty((most_bytes,), "uint8", "cpu")

    def staging(self, size: int, device: object) -> None:
        return None

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        pieces = buffer.read.pieces
        columns = pieces.peer, pieces.shard, pieces.size, pieces.strides, pieces.offset
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for piece, (peer, shard, size, strides, offset) in enumerate(rows):
            view = StridedView(tuple(size), tuple(strides), offset)
            for place, tensor in enumerate(buffer.read.tensors.tolist()):
                self.read(self._locate(tensor, peer, shard), view, buffer.target(piece, place))
        return lambda: None

    def read(self, shard: InFile | Tensor, view: StridedView, target: Tensor) -> None:
        """Fill a target from a view of a shard, which is given as if the shard were contiguous."""
        if isinstance(shard, Tensor):
            stored = StridedView(shard.shape, shard.stride(), int(shard.storage_offset()))
            target.copy_(shard.as_strided(*view.within(stored)))
            return
        _, strides, offset = view.within(shard.view)
        width = DTYPES[shard.dtype].size
        in_file_order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        steps = [strides[dim] * width for dim in in_file_order]
        self._read_box(shard, shard.start + offset * width, steps, target.permute(in_file_order))

    def _read_box(self, shard: InFile, offset: int, strides: list[int], target: Tensor) -> None:
        """Read a box that starts at `offset` and has these strides in bytes."""
        file, dtype = shard.descriptor, torch_dtype(shard.dtype)
        size, width = list(target.shape), dtype.itemsize
        outer, run = _runs(size, strides, width)
        gap = _span(size, strides, width) // math.prod(size[:outer]) - run
        is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
        if is_direct and not shard.casts and (not outer or gap > _SKIPPED_BYTES):
            _read_runs(file, _starts(offset, size[:outer], strides), run, as_bytes(target))
            return
        for corner, part in _parts(size, strides, width, self._most_bytes):
            start = offset + sum(at * step for at, step in zip(corner, strides, strict=True))
            if outer and gap > _SKIPPED_BYTES:
                dims, length = _runs(part, strides, width)
                flat = self._staging[: math.prod(part) * width]
                _read_runs(file, _starts(start, part[:dims], strides), length, flat)
                staged = flat.view(dtype).view(part)
            else:
                flat = self._staging[: _span(part, strides, width)]
                _read_runs(file, [start], len(flat), flat)
                staged = flat.view(dtype).as_strided(part, [step // width for step in strides])
            for cast in shard.casts:
                staged = staged.to(torch_dtype(cast))
            box_of(target, corner, part).copy_(staged)


def _read_runs(file: int, starts: Sequence[int], length: int, flat: Tensor) -> None:
    """Fill flat bytes with a run of `length` from each offset."""
    memory, read = memory_at(flat.data_ptr(), len(flat)), os.preadv
    for place, start in zip(count(0, length), starts, strict=False):
        done = read(file, (memory[place : place + length],), start)
        while done < length:
            if not (more := read(file, (memory[place + done : place + length],), start + done)):
                raise EOFError("it ends before its tensors do")
            done += more


def _runs(size: Sequence[int], strides: Sequence[int], width: int) -> tuple[int, int]:
    """Return how many leading dims a box's contiguous runs repeat along, and a run's bytes."""
    outer, run = len(size), width
    while outer and (size[outer - 1] == 1 or strides[outer - 1] == run):
        outer -= 1
        run *= size[outer]
    return outer, run


def _starts(offset: int, size: Sequence[int], strides: Sequence[int]) -> list[int]:
    starts = np.array([offset])
    for extent, step in zip(size, strides, strict=False):
        starts = (starts[:, None] + step * np.arange(extent)).ravel()
    listed: list[int] = starts.tolist()
    return listed


def _span(size: Sequence[int], strides: Sequence[int], width: int) -> int:
    """Return the bytes from the start of a box's first element to the end of its last."""
    return width + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))


def _parts(
    size: list[int], strides: list[int], width: int, most: int
) -> Iterator[tuple[list[int], list[int]]]:
    """Halve a box until each part spans at most so many bytes. Yields corners and sizes."""
    if _span(size, strides, width) <= most:
        yield [0] * len(size), size
        return
    dim = next(dim for dim, n in enumerate(size) if n > 1)
    half = size[dim] // 2
    for skip, extent in ((0, half), (half, size[dim] - half)):
        for corner, part in _parts([*size[:dim], extent, *size[dim + 1 :]], strides, width, most):
            corner[dim] += skip
            yield corner, part
