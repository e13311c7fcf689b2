"""Runs a plan as torch's functional collectives, which compilers and dispatch modes can see.

A compiler schedules and recomputes a collective from its data dependencies, on each rank
separately. To keep ranks in step, every member's collective depends on the step's input and the
step's output depends on the collective, even if that member sends or receives nothing.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...ir.caches import cached
from ...ir.geometry.index_sets import StridedRange
from ...ir.layout.layout import Shape
from ..arrays.torch import TORCH_OPS, is_capturing, torch_dtype
from ..arrays.torch_kernels import divide
from ..lowering.functional import FunctionalStep, Selection, ShardSlice
from ..lowering.local_work import scaling
from ..torch_private import functional_collectives as c10d
from ..torch_private import without_dispatch_modes
from .torch_distributed import TorchDistributed

Units = Sequence[Any]
"""For each dim, how many of a tensor's indices one index of the plan stands for.

That is 1, unless a size is symbolic and the plan was made for a smaller shape.
"""
Interval = tuple[int, int]
Placed = tuple[Tensor, Sequence[list[Interval]]]

# Beyond this, one gather by index is cheaper than a slice for each run.
_FEW_RUNS = 16


# The dtypes that every backend moves and sums. Any other travels as bytes.
_COMMON = frozenset(
    {"int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
)


def run_steps(
    steps: Sequence[FunctionalStep],
    buffers: dict[str, dict[int, Tensor]],
    transport: TorchDistributed,
    like: Tensor,
    units: Units | None = None,
) -> None:
    """Run the steps and add their outputs to `buffers`, which maps names and rows to shards.

    New tensors go on the device of `like`.
    """
    for step in steps:
        step_units = units or [1] * len(next(iter(step.shapes.values()), ()))
        running = _Step(step, transport, like, step_units)
        buffers[step.output], like = running.run(buffers[step.input]), running.like


class _Step:
    def __init__(
        self, step: FunctionalStep, transport: TorchDistributed, like: Tensor, units: Units
    ) -> None:
        self.step, self.like, self.units, self.rank = step, like, units, transport.rank
        self.wire = torch_dtype(step.wire.name)
        if step.kind:
            self.members = transport.as_collectives.groups[step.group]
            self.name = transport.process_group(step.group).group_name

    def run(self, shards: dict[int, Tensor]) -> dict[int, Tensor]:
        step = self.step
        parts = {
            peer: [select(shards[part.row], part.selection).to(self.wire) for part in sent]
            for peer, sent in step.sends.items()
            # In these two collectives every member gets the same data, so it is selected once.
            if step.kind not in ("all_gather", "all_reduce") or peer == self.rank
        }
        if step.kind in ("reduce_scatter", "all_reduce"):
            terms = self._reduced(parts)
        else:
            arrived = self._exchanged(parts) if step.kind else parts
            terms = [
                pair for p in arrived for pair in zip(step.receives[p], arrived[p], strict=True)
            ]
        by_result: dict[tuple[int, int], list[tuple[ShardSlice, Tensor]]] = defaultdict(list)
        for part, tensor in sorted(terms, key=lambda term: term[0].term):
            by_result[part.result].append((part, tensor))
        placed: dict[int, list[Any]] = defaultdict(list)
        for (row, _), summands in by_result.items():
            placed[row].append((self._combined(summands), summands[0][0].selection))
        outputs = {row: join(placed[row], shape, self._fill) for row, shape in step.shapes.items()}
        if step.kind == "all_to_all" and not step.receives.keys() - {self.rank}:
            return {row: _after(self.like, shard) for row, shard in outputs.items()}
        if step.kind in (None, "all_to_all"):
            # A shard of just one part, from this rank, would still be a view of the input.
            for row in {part.row for part in step.receives.get(self.rank, [])}:
                if len(placed[row]) == 1:
                    outputs[row] = outputs[row].clone(memory_format=torch.contiguous_format)
        return outputs

    def _exchanged(self, parts: dict[int, list[Tensor]]) -> dict[int, list[Tensor]]:
        """Run an all_gather or an all_to_all, and return the tensors received from each peer."""
        step, others = self.step, [member for member in self.members if member != self.rank]
        width = 1 if step.wire.name in _COMMON else step.wire.size
        if step.kind == "all_gather":
            others, flat = list(self.members), self._flat(parts.get(self.rank, []))
            flat = c10d.all_gather_into_tensor(self._as_sent(flat), len(others), self.name)
        else:
            flat = self._flat([part for member in others for part in parts.get(member, [])])
            splits = (
                [self._size(side.get(m, [])) * width if m != self.rank else 0 for m in self.members]
                for side in (step.receives, step.sends)
            )
            flat = c10d.all_to_all_single(self._as_sent(flat), *splits, self.name)
        self.like = flat = c10d.wait_tensor(flat)
        if step.wire.name not in _COMMON and any(step.receives.get(member) for member in others):
            flat = flat.view(self.wire)
        each = iter(self._split(flat, [p for m in others for p in step.receives.get(m, [])]))
        arrived = {m: [next(each) for _ in step.receives[m]] for m in others if m in step.receives}
        return {self.rank: parts[self.rank]} | arrived if self.rank in parts else arrived

    def _reduced(self, parts: dict[int, list[Tensor]]) -> list[tuple[ShardSlice, Tensor]]:
        """Run a reduce_scatter or an all_reduce, and return each reduced tensor with its slice."""
        step, tensors = self.step, []
        for member in self.members:
            for part, tensor in zip(
                step.sends.get(member, []), parts.get(member, []), strict=False
            ):
                tensors.append(tensor * part.factor if step.scales_first else tensor)
        flat, op = self._flat(tensors), step.op
        if flat.dtype == torch.bool:  # a backend's sum of bools may leave bytes above 1
            flat, op = flat.to(torch.uint8), "max" if op in ("sum", "max") else "min"
        elif flat.is_complex():
            flat = torch.view_as_real(flat).flatten()
        if step.kind == "all_reduce":
            flat = c10d.all_reduce(flat, op, self.name)
        else:
            flat = c10d.reduce_scatter_tensor(flat, op, len(self.members), self.name)
        flat = c10d.wait_tensor(flat)
        flat = (
            torch.view_as_complex(flat.view(-1, 2)) if self.wire.is_complex else flat.to(self.wire)
        )
        results = step.receives.get(self.rank, [])
        if step.scales_first:
            results = [part._replace(factor=1) for part in results]
        return list(zip(results, self._split(flat, results), strict=True))

    def _combined(self, terms: Sequence[tuple[ShardSlice, Tensor]]) -> Tensor:
        """Scale and combine the terms of one result, in the wide dtype, and then cast it."""
        step, factors = self.step, {part.factor for part, _ in terms}
        value = terms[0][1]
        if len(terms) > 1 or factors != {1}:
            accumulator = torch_dtype(step.wire.accumulator(step.dtype).name)
            wide = [tensor.to(accumulator) for _, tensor in terms]
            if len(factors) > 1:
                wide = [term * part.factor for term, (part, _) in zip(wide, terms, strict=True)]
            value = reduce(TORCH_OPS[step.op or "sum"], wide)
            if len(factors) == 1 and factors != {1}:
                by, divides = scaling(factors.pop())
                value = divide(value, by) if divides else value * by
        return value.to(torch_dtype(step.dtype.name))

    def _fill(self, shape: Shape) -> Tensor:
        dtype = torch_dtype(self.step.dtype.name)
        return self.like.new_full(in_units(shape, self.units), self.step.identity, dtype=dtype)

    def _flat(self, tensors: Sequence[Tensor]) -> Tensor:
        if not tensors:
            return _none_of(self.like, self.wire)
        return concatenate([tensor.contiguous().view(-1) for tensor in tensors])

    def _as_sent(self, flat: Tensor) -> Tensor:
        if self.step.wire.name in _COMMON:
            return flat
        # Only a fresh tensor is sure to have the stride of 1 that a view of bytes needs.
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    def _size(self, parts: Sequence[ShardSlice]) -> Any:
        return sum(math.prod(part.shape) for part in parts) * math.prod(self.units)

    def _split(self, flat: Tensor, parts: Sequence[ShardSlice]) -> list[Tensor]:
        if not parts:
            return []
        pieces = flat.split_with_sizes([self._size([part]) for part in parts])
        pairs = zip(pieces, parts, strict=True)
        return [piece.view(in_units(part.shape, self.units)) for piece, part in pairs]


def _none_of(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an empty flat tensor that has a data dependency on `tensor`."""
    return tensor.unsqueeze(0)[:0].reshape(0).to(dtype)


def _after(earlier: Tensor, tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` that also has a data dependency on `earlier`."""
    flat = tensor.reshape(-1).slice_scatter(_none_of(earlier, tensor.dtype), 0, 0, 0)
    return flat.view(tensor.shape)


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
