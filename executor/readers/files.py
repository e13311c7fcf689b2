"""Reads boxes of row-major tensors from files, with plain reads.

A mapped file would end the process if it were truncated, and is slow on network mounts.
"""

import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..arrays.torch import TORCH, torch_dtype
from ..lowering.reads import strides_of
from ..transports.transport import Wait
from .reader import Reader, ReceiveBuffer, as_bytes, box_of

# One more call of the system takes about as long as copying so many bytes.
_SKIPPED_BYTES = 2**13


class FileReader(Reader):
    """Reads tensors that each start at an offset of an open file, staging `most_bytes` at a time.

    A file that ends too early raises EOFError.
    """

    stages = False

    def __init__(self, tensors: Sequence[tuple[int, int]], most_bytes: int) -> None:
        """`tensors` has each tensor's file descriptor and offset."""
        self._tensors, self._most_bytes = tensors, most_bytes
        self._staging = TORCH.empty((most_bytes,), "uint8", "cpu")

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        pieces, dtype = buffer.read.pieces, torch_dtype(buffer.read.dtype.name)
        strides = strides_of(pieces.shard_shape) * dtype.itemsize
        skips = (pieces.source_corner * strides).sum(axis=1).tolist()
        for piece, (skip, steps) in enumerate(zip(skips, strides.tolist(), strict=True)):
            for place, tensor in enumerate(buffer.read.tensors.tolist()):
                file, offset = self._tensors[tensor]
                self._read_box(file, offset + skip, steps, dtype, buffer.target(piece, place))
        return lambda: None

    def _read_box(
        self, file: int, offset: int, strides: list[int], dtype: torch.dtype, target: Tensor
    ) -> None:
        """Read a box that starts at `offset` and has these strides in bytes."""
        size, width = list(target.shape), dtype.itemsize
        outer, run = _runs(size, strides, width)
        gap = _span(size, strides, width) // math.prod(size[:outer]) - run
        is_direct = target.is_cpu and target.is_contiguous() and target.dtype == dtype
        if is_direct and (not outer or gap > _SKIPPED_BYTES):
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
            box_of(target, corner, part).copy_(staged)


def _read_runs(file: int, starts: Sequence[int], length: int, flat: Tensor) -> None:
    """Fill flat bytes with a run of `length` from each offset."""
    memory = flat.numpy().data
    for number, start in enumerate(starts):
        done, place = 0, number * length
        while done < length:
            count = os.preadv(file, [memory[place + done : place + length]], start + done)
            if not count:
                raise EOFError("it ends before its tensors do")
            done += count


def _runs(size: Sequence[int], strides: Sequence[int], width: int) -> tuple[int, int]:
    """Return how many leading dims a box's contiguous runs repeat along, and a run's bytes."""
    outer, run = len(size), width
    while outer and (size[outer - 1] == 1 or strides[outer - 1] == run):
        outer -= 1
        run *= size[outer]
    return outer, run


def _starts(offset: int, size: Sequence[int], strides: Sequence[int]) -> list[int]:
    starts = np.array([offset])
    for count, step in zip(size, strides, strict=False):
        starts = (starts[:, None] + step * np.arange(count)).ravel()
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
