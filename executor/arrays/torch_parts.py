"""Takes tensors apart and joins them, with operations that write nothing in place.

A shard has two dims here for each of the plan's: its positions, and then the indices that each
position stands for. Those are one, unless a size is symbolic and the plan is for a smaller shape.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ir.caches import cached
from ...ir.geometry.index_sets import StridedRange
from ...ir.layout.layout import Shape
from ..lowering.functional import Selection
from ..torch_private import without_dispatch_modes
from .torch import is_capturing

Units = Sequence[Any]
"""For each dim, how many of a tensor's indices one index of the plan stands for.

That is 1, unless a size is symbolic and the plan was made for a smaller shape.
"""
Interval = tuple[int, int]
Placed = tuple[Tensor, Sequence[list[Interval]]]

# Beyond this, one gather by index is cheaper than a slice for each run.
_FEW_RUNS = 16


def in_units(shape: Shape, units: Units) -> list[Any]:
    """Return a shape in which each dim of the plan is followed by a dim for its unit.

    The functions here take shards of that shape, so dim `d` of the plan is dim `2 * d` of a tensor.
    """
    return [size for pair in zip(shape, units, strict=True) for size in pair]


def select(shard: Tensor, selection: Selection) -> Tensor:
    """Return the selected elements of a shard."""
    for dim, ranges in enumerate(selection):
        shard = _take(shard, 2 * dim, _intervals(ranges))
    return shard


def join(
    parts: Sequence[tuple[Tensor, Selection]], shape: Shape, fill: Callable[[Shape], Tensor]
) -> Tensor:
    """Assemble a shard from disjoint parts. `fill` makes the blocks that no part covers."""
    placed = [(part, list(map(_intervals, selection))) for part, selection in parts]
    return _join(placed, shape, 0, fill)


def _join(
    parts: Sequence[Placed], shape: Shape, dim: int, fill: Callable[[Shape], Tensor]
) -> Tensor:
    """Join parts that each span all of the dims before `dim`."""
    if not parts:
        return fill(shape)
    if dim == len(shape):
        return parts[0][0]
    # Cut the dim wherever a part starts or stops. Runs that the same parts cover go together.
    edges = sorted(
        {0, shape[dim], *(end for _, intervals in parts for run in intervals[dim] for end in run)}
    )
    number = {edge: n for n, edge in enumerate(edges)}
    covering: list[dict[int, int]] = [{} for _ in edges[1:]]
    for index, (_, intervals) in enumerate(parts):
        offset = 0
        for start, stop in intervals[dim]:
            for run in range(number[start], number[stop]):
                covering[run][index] = offset + edges[run] - start
            offset += stop - start
    runs_by_parts: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for run, offsets in enumerate(covering):
        runs_by_parts[tuple(offsets)].append(run)

    blocks, places, length = [], {}, 0
    for indices, runs in runs_by_parts.items():
        sizes = [edges[run + 1] - edges[run] for run in runs]
        inner = []
        for index in indices:
            starts = (covering[run][index] for run in runs)
            taken = [(start, start + size) for start, size in zip(starts, sizes, strict=True)]
            inner.append((_take(parts[index][0], 2 * dim, taken), parts[index][1]))
        blocks.append(_join(inner, (*shape[:dim], sum(sizes), *shape[dim + 1 :]), dim + 1, fill))
        for run, size in zip(runs, sizes, strict=True):
            places[run], length = (length, length + size), length + size
    return _take(concatenate(blocks, 2 * dim), 2 * dim, [places[run] for run in sorted(places)])


def concatenate(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def _intervals(ranges: Sequence[StridedRange]) -> list[Interval]:
    return [
        (start + block * stride, start + block * stride + length)
        for start, length, blocks, stride in ranges
        for block in range(blocks)
    ]


def _take(tensor: Tensor, dim: int, intervals: Sequence[Interval]) -> Tensor:
    """Return the concatenation of these intervals of a dim."""
    runs = list(intervals[:1])
    for start, stop in intervals[1:]:
        if start == runs[-1][1]:
            runs[-1] = runs[-1][0], stop
        else:
            runs.append((start, stop))
    if runs == [(0, tensor.shape[dim])]:
        return tensor
    if len(runs) <= _FEW_RUNS:
        return concatenate([tensor.narrow(dim, a, b - a) for a, b in runs], dim)
    return tensor.index_select(dim, _index_of(tuple(runs), tensor))


def _index_of(runs: tuple[Interval, ...], like: Tensor) -> Tensor:
    """Return a tensor of the indices in some intervals, on the device of `like`."""
    if type(like) is not Tensor or like.is_meta:  # a compiler keeps them as a constant
        return torch.tensor(_listed(runs).tolist(), device=like.device)
    # Selective checkpointing must see the same operations whether or not they were cached.
    with without_dispatch_modes():
        index = _cached_index(runs, like.device)
        if like.is_cpu:
            return index
        if is_capturing(like.device):
            return _captured.setdefault((runs, like.device), index)
        index.record_stream(torch.get_device_module(like.device).current_stream(like.device))
    return index


def _listed(runs: Sequence[Interval]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(*run) for run in runs])


@cached(256)
def _cached_index(runs: tuple[Interval, ...], device: torch.device) -> Tensor:
    """Upload the indices once, since an upload makes the host wait for the stream."""
    with torch.inference_mode(False):
        return torch.from_numpy(_listed(runs)).to(device)


# Never cleared: a captured CUDA graph reads an index by address, and may be replayed at any time.
_captured: dict[tuple[tuple[Interval, ...], torch.device], Tensor] = {}
