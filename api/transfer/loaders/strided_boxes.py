"""Finds the boxes of a whole tensor that a strided view of it consists of."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...executor.lowering.program import row_major
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape


class Strided(NamedTuple):
    """Where a view starts in a row-major tensor, and its stride on each of its dims."""

    offset: int
    strides: tuple[int, ...]

    def from_on(self, corner: tuple[int, ...]) -> "Strided":
        skip = sum(index * stride for index, stride in zip(corner, self.strides, strict=True))
        return Strided(self.offset + skip, self.strides)


def boxes_of(view: Strided, target: Tensor, shape: Shape) -> Iterator[tuple[Box, Tensor]]:
    """Split the copy of a strided view into `target` into copies of boxes.

    Yields boxes of the whole tensor, each with the part of the target that it goes into, arranged
    in the box's own shape.
    """
    if not target.numel():
        return
    dims = sorted((d for d, n in enumerate(target.shape) if n > 1), key=lambda d: -view.strides[d])
    steps = [(target.shape[d], view.strides[d], target.stride(d)) for d in dims]
    for offset, start, own in _parts(view.offset, int(target.storage_offset()), steps, shape):
        lower = tuple(map(int, np.unravel_index(offset, shape))) if shape else ()
        size, strides = ([own.get(d, (1, 1))[field] for d in range(len(shape))] for field in (0, 1))
        upper = tuple(low + n for low, n in zip(lower, size, strict=True))
        yield (lower, upper), target.as_strided(size, strides, start)


_Step = tuple[int, int, int]
"""One dim of a copy: its size, its stride in the source, and its stride in the target."""


def _parts(
    offset: int, start: int, steps: list[_Step], shape: Shape
) -> Iterator[tuple[int, int, dict[int, tuple[int, int]]]]:
    """Yield each box's offset in the source and in the target, with its size and stride by dim."""
    steps, whole_strides = _merged(steps, shape), row_major(shape)
    dim_of = {stride: dim for dim, stride in enumerate(whole_strides) if shape[dim] > 1}
    found: dict[int, tuple[int, int]] = {}
    for number, (size, stride, step) in reversed(list(enumerate(steps))):
        dim, before, after = dim_of.get(stride), steps[:number], steps[number + 1 :]
        if dim is None or dim in found:  # it skips indices, so each of its own is a box
            for index in range(size):
                yield from _parts(
                    offset + index * stride, start + index * step, before + after, shape
                )
            return
        room = shape[dim] - offset // stride % shape[dim]
        if size <= room:
            found[dim] = size, step
            continue
        # It wraps around into the dim before. Complete wraps become a dim of their own.
        turns = size // room if room == shape[dim] else 1
        head, done = [(turns, room * stride, room * step), (room, stride, step)], turns * room
        yield from _parts(offset, start, before + head + after, shape)
        if size > done:
            tail = [*before, (size - done, stride, step), *after]
            yield from _parts(offset + done * stride, start + done * step, tail, shape)
        return
    yield offset, start, found


def _merged(steps: list[_Step], shape: Shape) -> list[_Step]:
    """Join dims that a view has split one of the tensor's into, where the target allows it."""
    merged: list[_Step] = []
    for size, stride, step in (one for one in steps if one[0] > 1):
        outer = merged[-1] if merged else (1, 0, 0)
        if (
            outer[1:] == (size * stride, size * step)
            and merged
            and outer[1] not in row_major(shape)
        ):
            merged[-1] = outer[0] * size, stride, step
        else:
            merged.append((size, stride, step))
    return merged
