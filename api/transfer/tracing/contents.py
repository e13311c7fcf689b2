"""Says where each element of a traced tensor comes from."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import torch

from ...executor import Extent, overlapping_pairs
from ...ir.caches import cached
from ...ir.geometry.columns import Ints, ints
from ...ir.geometry.strided_copies import (
    Axis,
    Copy,
    StridedView,
    bounds_of,
    from_box,
    position_of,
    row_major,
    source_boxes,
    split_shape,
    without_carries,
)
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape

_FEW_BLOCKS = 16


class Origin(NamedTuple):
    """One of the function's tensors, or with no name a constant `value`."""

    name: str | None
    dtypes: tuple[torch.dtype, ...]
    """The tensor's own dtype, and each that it has been cast to since."""
    value: Any = None

    def cast_to(self, dtype: torch.dtype) -> "Origin":
        if dtype == self.dtypes[-1]:
            return self
        if self.name is None:
            value = torch.tensor(self.value, dtype=self.dtypes[-1], device="cpu").to(dtype)
            return Origin(None, (dtype,), value.item())
        return Origin(self.name, (*self.dtypes, dtype))

    def rounds_once(self, target: torch.dtype) -> bool:
        """Tell whether its casts and then one to `target` equal a single cast to that."""
        first, *later = self.dtypes
        is_narrow = first.is_floating_point and first.itemsize < 4
        exact = (first, torch.float32) if is_narrow else (first,)
        return all(dtype == target for dtype in dropwhile(exact.__contains__, later))


class Part(NamedTuple):
    """Elements of an origin, and the copy that takes them from there into some tensor."""

    origin: Origin
    copy: Copy


class _Block(NamedTuple):
    """A box of a storage, and the view of its origin that it holds."""

    box: Box
    origin: Origin
    view: StridedView


@dataclass
class Content:
    """What a storage holds, as disjoint boxes of a row-major array. A gap has no known values.

    A stand-in has no boxes, and holds all of the tensor `name`.
    """

    shape: Shape
    dtype: torch.dtype
    name: str | None = None
    blocks: Sequence[_Block] = ()

    @classmethod
    def of(cls, shape: Shape, dtype: torch.dtype, parts: Sequence[Part]) -> "Content":
        """Return the content of a new tensor into which these parts are copied."""
        shape = _split_for(shape, parts)
        return cls(shape, dtype, None, _blocks_of(parts, shape, dtype))

    @cached_property
    def names(self) -> frozenset[str]:
        """The tensors of which it holds elements."""
        names = (self.name, *(block.origin.name for block in self.blocks))
        return frozenset(name for name in names if name is not None)

    def read(self, copy: Copy) -> list[Part]:
        """Return where the elements come from that a copy takes from this storage."""
        if self.name is not None:
            return [Part(Origin(self.name, (self.dtype,)), copy)]
        if len(self.blocks) == 1:
            ((box, origin, view),) = self.blocks
            return [Part(origin, one) for one in _read_from_box(copy, self.shape, box, view)]
        return [
            Part(origin, found)
            for piece in without_carries(copy.merged(), self.shape)
            for box, origin, view in self._blocks_near(bounds_of(piece, self.shape))
            for found in from_box(piece, self.shape, box, view)
        ]

    def _blocks_near(self, box: Box) -> Iterable[_Block]:
        if len(self.blocks) <= _FEW_BLOCKS:
            return self.blocks
        lowers, uppers = self._corners
        is_near = ((lowers < box[1]) & (uppers > box[0])).all(axis=1)
        return [self.blocks[number] for number in np.flatnonzero(is_near).tolist()]

    @cached_property
    def _corners(self) -> Ints:
        return ints([block.box for block in self.blocks]).swapaxes(0, 1)

    def overwritten(self, parts: Sequence[Part]) -> "Content":
        """Return the content after some parts have been copied into the storage."""
        shape = _split_for(self.shape, parts)
        if self.name is None and shape == self.shape:
            blocks = list(self.blocks)
        else:
            blocks = _blocks_of(self.read(Copy.of_all(math.prod(shape))), shape, self.dtype)
        new = _blocks_of(parts, shape, self.dtype)
        if sum(copy.size for _, copy in parts) == math.prod(shape) and _are_apart(new, shape):
            return Content(shape, self.dtype, None, new)
        for one in new:
            blocks = [*(rest for old in blocks for rest in _outside(old, one.box)), one]
        return Content(shape, self.dtype, None, blocks)


def constant(value: Any, dtype: torch.dtype, target: StridedView) -> list[Part]:
    """Return the parts that fill a view with one value."""
    if 0 in target.shape:
        return []
    axes = (Axis(size, 0, stride) for size, stride in zip(*target[:2], strict=True) if size > 1)
    return [Part(Origin(None, (dtype,), value), Copy(0, target.offset, tuple(axes)))]


@cached(2**12)
def _read_from_box(copy: Copy, shape: Shape, box: Box, view: StridedView) -> list[Copy]:
    """Cut a copy to a box. Every layer of a model asks for the same."""
    pieces = without_carries(copy.merged(), shape)
    return [found for piece in pieces for found in from_box(piece, shape, box, view)]


def _split_for(shape: Shape, parts: Sequence[Part]) -> Shape:
    return split_shape(shape, (copy.merged().reversed() for _, copy in parts)) if parts else shape


def _blocks_of(parts: Iterable[Part], shape: Shape, dtype: torch.dtype) -> list[_Block]:
    return [
        _Block(box, origin.cast_to(dtype), view)
        for origin, copy in parts
        for box, view in source_boxes(copy.reversed(), shape)
    ]


def _are_apart(blocks: Sequence[_Block], shape: Shape) -> bool:
    strides = row_major(shape)
    # NumPy compares the extents, and takes address 0 for a null pointer.
    extents = [Extent(position_of(b.box[0], strides) + 1, b.view.shape, strides, 1) for b in blocks]
    return next(overlapping_pairs(extents), None) is None


def _outside(block: _Block, hole: Box) -> Iterator[_Block]:
    """Yield the parts of a block that lie outside a box."""
    edges = list(zip(*block.box, *hole, strict=True))
    if any(high <= start or stop <= low for low, high, start, stop in edges):
        yield block
        return
    for dim, (low, high, start, stop) in enumerate(edges):
        if low < start:
            yield _narrowed(block, dim, low, start)
        if stop < high:
            yield _narrowed(block, dim, stop, high)
        block = _narrowed(block, dim, max(low, start), min(high, stop))


def _narrowed(block: _Block, dim: int, start: int, stop: int) -> _Block:
    (lower, upper), origin, (shape, strides, offset) = block

    def replaced(numbers: Shape, number: int) -> Shape:
        return (*numbers[:dim], number, *numbers[dim + 1 :])

    offset += (start - lower[dim]) * strides[dim]
    view = StridedView(replaced(shape, stop - start), strides, offset)
    return _Block((replaced(lower, start), replaced(upper, stop)), origin, view)
