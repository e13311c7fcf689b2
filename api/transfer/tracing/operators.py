"""Describes the operators that only rearrange elements, as strided copies into their results."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.geometry.columns import Ints
from ...ir.geometry.strided_copies import Axis, Copy, StridedView, check_box_count, row_major
from ...ir.layout.layout import Shape

Copies = Iterator[tuple[Tensor, Copy]]
"""Each copy reads from the storage of its tensor, and writes to the row-major result."""

# A shorter run of evenly spaced indices is most likely chance.
_SHORTEST_STRIDED_RUN = 4


def view_of(tensor: Tensor) -> StridedView:
    return StridedView(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _into(target: StridedView, source: Tensor) -> Copies:
    if source.numel():
        yield source, Copy.between(view_of(source), target)


def _cat(shape: Shape, sources: Sequence[Tensor], dim: int = 0) -> Copies:
    strides, start = row_major(shape), 0
    for source in (source for source in sources if source.numel()):
        yield from _into(StridedView(source.shape, strides, start * strides[dim]), source)
        start += source.shape[dim]


def _stack(shape: Shape, sources: Sequence[Tensor], dim: int = 0) -> Copies:
    strides = list(row_major(shape))
    step = strides.pop(dim)
    for number, source in enumerate(sources):
        yield from _into(StridedView(source.shape, tuple(strides), number * step), source)


def _pad(shape: Shape, source: Tensor, widths: Sequence[int], value: Any = 0) -> Copies:
    """Describe where the tensor goes. The tracer fills the rest of the result with `value`."""
    strides, offset = row_major(shape), 0
    for dim, before, after in zip(range(-1, -99, -1), widths[::2], widths[1::2], strict=False):
        cut, left = max(-before, 0), source.shape[dim] + min(before, 0) + min(after, 0)
        source, offset = source.narrow(dim, cut, left), offset + max(before, 0) * strides[dim]
    return _into(StridedView(source.shape, strides, offset), source)


def _repeat(shape: Shape, source: Tensor, times: Sequence[int]) -> Copies:
    source = source[(None,) * (len(times) - source.ndim)]
    for dim, count in enumerate(times):
        source = source.unsqueeze(2 * dim)
        source = source.expand(*source.shape[: 2 * dim], count, *source.shape[2 * dim + 1 :])
    return _into(StridedView.whole(tuple(source.shape)), source)


def _index(shape: Shape, source: Tensor, indices: Sequence[Tensor | None]) -> Copies:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    offsets = sum(_offsets(source, dim, index) for dim, index in given.items())
    others = [dim for dim in range(source.ndim) if dim not in given]
    # The indices' dims replace those that they index, or come first if those are not adjacent.
    place = min(given) if max(given) - min(given) + 1 == len(given) else 0
    return _selected(source, np.ravel(offsets), others, place)


def _index_select(shape: Shape, source: Tensor, dim: int, index: Tensor) -> Copies:
    return _index(shape, source, [*[None] * (dim % source.ndim), index])


def _gather(shape: Shape, source: Tensor, dim: int, index: Tensor, **_: Any) -> Copies:
    indices = list(torch.meshgrid(*(_counting(n) for n in shape), indexing="ij"))
    indices[dim] = index
    return _index(shape, source, indices)


def _flip(shape: Shape, source: Tensor, dims: Sequence[int]) -> Copies:
    return _along(source, {dim: _counting(shape[dim]).flip(0) for dim in dims})


def _roll(shape: Shape, source: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Copies:
    if not dims:
        flat = _counting(source.numel()).roll(shifts[0])
        return _index(shape, source, torch.unravel_index(flat, shape))
    indices: dict[int, Tensor] = {}
    for dim, shift in zip((dim % source.ndim for dim in dims), shifts, strict=True):
        indices[dim] = indices.get(dim, _counting(shape[dim])).roll(shift)
    return _along(source, indices)


def _along(source: Tensor, indices: dict[int, Tensor]) -> Copies:
    """Select along several dims, each by itself."""
    indices = {dim % source.ndim: index for dim, index in indices.items()}
    first, last = min(indices), max(indices)
    each = [indices.get(dim, _counting(source.shape[dim])) for dim in range(first, last + 1)]
    return _index((), source, [*[None] * first, *torch.meshgrid(*each, indexing="ij")])


def _counting(size: int) -> Tensor:
    return torch.arange(size, device="cpu")


def _offsets(source: Tensor, dim: int, index: Tensor) -> Ints:
    numbers, size = index.cpu().numpy().astype(np.int64), source.shape[dim]
    if numbers.size and not -size <= numbers.min() <= numbers.max() < size:
        raise IndexError(f"an index is out of bounds for dim {dim} with size {size}")
    offsets: Ints = numbers % size * source.stride(dim)
    return offsets


def _selected(source: Tensor, offsets: Ints, others: list[int], place: int) -> Copies:
    """Copy the slices that start at `offsets`, and have the `others` dims, to the dim `place`."""
    shape = [source.shape[dim] for dim in others]
    strides = list(row_major([*shape[:place], len(offsets), *shape[place:]]))
    step = strides.pop(place)
    loops = map(Axis, shape, map(source.stride, others), strides)
    axes = tuple(axis for axis in loops if axis.size > 1)
    for start, first, own in _runs(offsets, step, source.stride()) if math.prod(shape) else ():
        yield source, Copy(int(source.storage_offset()) + start, first, own + axes)


def _runs(offsets: Ints, step: int, usual: Sequence[int]) -> Iterator[Copy]:
    """Describe a list of offsets as few copies, to places that are `step` apart."""
    axes: tuple[Axis, ...] = ()
    while (inner := _repeated_run(offsets)) > 1:
        axes = (Axis(inner, int(offsets[1] - offsets[0]), step), *axes)
        offsets, step = offsets[::inner], step * inner
    gaps, start, count = np.diff(offsets), 0, 0
    ends = np.flatnonzero(np.append(np.diff(gaps), 1)) + 2
    while start < len(offsets):
        size, gap = 1, 0
        if start < len(gaps) and (gap := int(gaps[start])) >= 0:
            size = int(ends[ends.searchsorted(start + 2)]) - start
            size = size if size >= _SHORTEST_STRIDED_RUN or gap in (0, *usual) else 1
        check_box_count(count := count + 1)
        own = (Axis(size, gap, step),) if size > 1 else ()
        yield Copy(int(offsets[start]), start * step, own + axes)
        start += size


def _repeated_run(offsets: Ints) -> int:
    """Return the length of the evenly spaced runs that all offsets fall into, or 1."""
    gaps = np.diff(offsets)
    if not len(gaps) or gaps[0] < 0:
        return 1
    breaks = np.flatnonzero(gaps != gaps[0]) + 1
    return int(np.gcd.reduce(np.append(breaks, len(offsets))))


_ATEN = torch.ops.aten
PAD, INDEX = _ATEN.constant_pad_nd.default, _ATEN.index.Tensor
REARRANGING: dict[Any, Callable[..., Copies]] = {
    _ATEN.cat.default: _cat,
    _ATEN.stack.default: _stack,
    PAD: _pad,
    _ATEN.repeat.default: _repeat,
    INDEX: _index,
    _ATEN.index_select.default: _index_select,
    _ATEN.gather.default: _gather,
    _ATEN.flip.default: _flip,
    _ATEN.roll.default: _roll,
}
"""Each function takes the result's shape, and then the operator's arguments."""
