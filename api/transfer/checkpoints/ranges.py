"""Reads a range of a tensor's elements, in row-major order, from files or from local shards."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...executor.arrays.torch import TORCH, torch_dtype
from ...executor.readers.reader import as_bytes
from ...ir.errors import ShardplanError
from ...ir.geometry.index_sets import even_share
from ...ir.geometry.strided_copies import Copy, StridedView, position_of, row_major
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Layout, Shape
from ...shards import size_of
from ...shards.views import copies_by_rank, viewed
from ..catalog import STAGED_BYTES, Checkpoint


class Buffer:
    """Memory that is used again for each range, so that it stays in the processor's cache."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._bytes: Tensor = TORCH.empty((0,), "uint8", device)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        if len(self._bytes) < count * dtype.itemsize:
            self._bytes = TORCH.empty((count * dtype.itemsize,), "uint8", self._bytes.device)
        return self._bytes[: count * dtype.itemsize].view(dtype)


def copy_of_range(start: int, stop: int) -> Copy:
    return Copy.of_all(stop - start)._replace(source=start)


class FileRanges:
    """Reads from a checkpoint. Each result is valid until the next read."""

    def __init__(self, checkpoint: Checkpoint, memory_limit: int | None = None) -> None:
        self._checkpoint, self._reader = checkpoint, checkpoint.reader(memory_limit)
        self._buffer = Buffer()

    def read(self, name: str, start: int, stop: int) -> Tensor:
        checkpoint, info = self._checkpoint, self._checkpoint.catalog[name]
        checkpoint.check_is_readable(name)
        flat = self._buffer.take(stop - start, torch_dtype(info.dtype))
        by_rank = copies_by_rank(copy_of_range(start, stop), info.layout) if len(flat) else {}
        for rank, shard, copy in ((r, *one) for r, own in by_rank.items() for one in own):
            stored, target = copy.views
            try:
                self._reader.read(
                    checkpoint.locate(name, rank, shard), stored, viewed(flat, target)
                )
            except (OSError, EOFError) as error:
                raise ShardplanError(
                    f"{str(checkpoint.path)!r} cannot be read ({error})."
                ) from None
        return flat

    def whole(self, name: str) -> Tensor:
        shape = self._checkpoint.catalog[name].shape
        return self.read(name, 0, math.prod(shape)).view(shape).clone()


def in_steps(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return ((at, min(at + step, stop)) for at in range(start, stop, step))


def are_equal(checkpoint: Checkpoint, first: str, second: str, part: int, parts: int) -> bool:
    """Compare one of so many parts of two tensors, bit for bit."""
    one, other = checkpoint.catalog[first], checkpoint.catalog[second]
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    left, right = FileRanges(checkpoint), FileRanges(checkpoint)
    share = even_share(math.prod(one.shape), parts, part)
    return all(
        as_bytes(left.read(first, *span)).equal(as_bytes(right.read(second, *span)))
        for span in in_steps(*share, STAGED_BYTES // 8)
    )


def from_shards(
    shards: Sequence[Tensor], layout: Layout, rank: int, span: tuple[int, int], buffer: Buffer
) -> Tensor:
    """Return a range that a rank holds, as a view if possible, or else in the buffer."""
    copies = copies_by_rank(copy_of_range(*span), layout)[rank]
    if len({shard for shard, _ in copies}) == 1 and (shard := shards[copies[0][0]]).is_contiguous():
        (shift, *others) = {copy.source - copy.target for _, copy in copies}
        if not others and all(a.source == a.target for _, copy in copies for a in copy.axes):
            return viewed(shard, StridedView((span[1] - span[0],), (1,), shift))  # type: ignore[no-any-return]
    flat = buffer.take(span[1] - span[0], shards[0].dtype)
    for number, copy in copies:
        viewed(flat, copy.views[1]).copy_(viewed(shards[number], copy.views[0]))
    return flat


def range_of(box: Box, shape: Shape) -> tuple[int, int] | None:
    """Return the range of elements that a box is, or None if its elements are not consecutive."""
    (lower, upper), strides = box, row_major(shape)
    first, last = position_of(lower, strides), position_of([n - 1 for n in upper], strides)
    return (first, last + 1) if last + 1 - first == math.prod(size_of(box)) else None
