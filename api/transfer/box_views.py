"""Views a rank's shards as plain torch tensors, box by box."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..executor import dtype_name, library_of
from ..executor.arrays.torch import torch_dtype
from ..ir.errors import ShardplanError
from ..ir.layout.cells import Box, is_filled
from ..ir.layout.layout import Layout


def as_tensor(shard: Any, what: str, *, is_written: bool = False) -> Tensor:
    """Check a shard, and view it as a plain tensor. Only a source may be copied for that."""
    library = library_of(shard, what)
    plain = (library.accept_output if is_written else library.accept_input)(shard, what)
    if isinstance(plain, Tensor):
        return plain
    if is_written and min(plain.strides, default=0) < 0:
        raise ShardplanError(f"{what} runs backwards in memory; pass an array that does not.")
    if not is_written and not (plain.flags.writeable and plain.flags.c_contiguous):
        plain = plain.copy()
    dtype = torch_dtype(dtype_name(plain.dtype))
    # torch takes none of NumPy's narrow floats, so those cross over as integers.
    raw = plain if plain.itemsize > 2 else plain.view(np.dtype(f"i{plain.itemsize}"))
    return torch.from_numpy(raw).view(dtype)


def size_of(box: Box) -> tuple[int, ...]:
    return tuple(high - low for low, high in zip(*box, strict=True))


def part_of(view: Tensor, box: Box, part: Box) -> Tensor:
    """Return the view of `part`, from that of a box around it."""
    if part == box:
        return view
    edges = zip(box[0], *part, strict=True)
    return view[tuple(slice(low - at, high - at) for at, low, high in edges)]


class BoxedShards:
    """The boxes that a rank's shards of a layout consist of, and where each lies in them."""

    def __init__(self, layout: Layout, rank: int) -> None:
        self.layout, self.local_shape = layout, layout.local_shape(rank)
        boxes = layout.local_boxes(rank)
        self.boxes = list(filter(is_filled, boxes))
        self._places: list[tuple[int, Any]] = [
            (n, ...) for n, b in enumerate(boxes) if is_filled(b)
        ]
        if layout.mesh and len(boxes) > 1:
            # A strided shard stores the runs of each dim one after another.
            starts = []
            for dim in range(len(layout.shape)):
                runs = dict.fromkeys((lower[dim], upper[dim]) for lower, upper in boxes)
                stops = np.cumsum([high - low for low, high in runs]).tolist()
                starts.append(dict(zip(runs, map(slice, [0, *stops], stops), strict=False)))
            self._places = [
                (0, tuple(map(dict.get, starts, zip(*box, strict=True)))) for box in boxes
            ]

    def views(self, shards: Sequence[Tensor]) -> list[Tensor]:
        return [shards[n] if index is ... else shards[n][index] for n, index in self._places]
