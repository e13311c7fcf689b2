"""Applies a checkpoint's block scales to weights that have been loaded into a wider dtype."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import small_boxes
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape
from ..catalog import STAGED_BYTES, Checkpoint
from ..quantizing import SCALE_SUFFIX
from ..sharing import part_of
from .ranges import FileRanges

_USUAL_BLOCK = 128


class Scales:
    """The scales of some of a checkpoint's tensors. A scale is read when its tensor needs it."""

    def __init__(self, checkpoint: Checkpoint, names: set[str], memory_limit: int | None) -> None:
        self._checkpoint, self._limit = checkpoint, min(STAGED_BYTES, (memory_limit or 2**62) // 2)
        self._blocks = {name: self._block_of(name) for name in sorted(names)}
        self._files = FileRanges(checkpoint, self._limit) if names else None

    def _block_of(self, name: str) -> Shape:
        """Return a tensor's block as the checkpoint states it, or else as its shapes show it."""
        catalog = self._checkpoint.catalog
        self._checkpoint.check_is_readable(name + SCALE_SUFFIX)
        shape, grid = catalog[name].shape, catalog[name + SCALE_SUFFIX].shape
        if not math.prod(grid) > 1:
            return shape
        stated = self._checkpoint.blocks.get(name, ())
        block = (1,) * (len(shape) - len(stated)) + stated
        if not stated:
            block = tuple(map(_likely_size, shape, grid))
        if len(block) != len(shape) or grid != tuple(map(_count_blocks, shape, block)):
            raise ShardplanError(
                f"{brief(name)} has shape {shape} and its scales {grid}, which does not tell the "
                "size of a block; state quantization_config.weight_block_size in config.json."
            )
        return block

    def apply(self, name: str, split: Shape, box: Box, values: Tensor) -> None:
        """Scale the values of a box in place. The box is given in the shape `split`."""
        if name not in self._blocks or self._files is None:
            return
        shape, block = self._checkpoint.catalog[name].shape, self._blocks[name]
        scales = self._files.whole(name + SCALE_SUFFIX).to(values.device, torch.float32)
        scales = scales.reshape(tuple(map(_count_blocks, shape, block)))
        for part in small_boxes(box, max(self._limit // 16, 1)):
            own = scales
            for dim, indices in reversed(list(enumerate(_indices(part, split, shape)))):
                own = own.index_select(dim, (indices // block[dim]).to(values.device))
            target = part_of(values, box, part)
            target.copy_(target.float() * own.view(target.shape))


def _count_blocks(size: int, block: int) -> int:
    return -(-size // block) if block > 0 else -1


def _likely_size(size: int, count: int) -> int:
    """Return the size of so many blocks, if that is usual or a power of two that divides evenly."""
    if _count_blocks(size, _USUAL_BLOCK) == count:
        return _USUAL_BLOCK
    even = size // count
    return even if count == 1 or (even * count == size and even.bit_count() == 1) else 0


def _indices(box: Box, split: Shape, shape: Shape) -> list[Tensor]:
    """Return the indices that a box has on each dim of a tensor, whose dims `split` has split."""
    found, sizes = [], list(zip(split, *box, strict=True))
    for extent in shape:
        count = 1 + list(accumulate((size for size, _, _ in sizes), int.__mul__)).index(extent)
        indices = torch.zeros((), dtype=torch.int64, device="cpu")
        for size, low, high in sizes[:count]:
            indices = indices[..., None] * size + torch.arange(low, high, device="cpu")
        found.append(indices.flatten())
        sizes = sizes[count:]
    return found
