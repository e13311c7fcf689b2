"""Quantises sharded tensors block by block, as if each were whole on one rank."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...executor import Communicator, copy_all
from ...executor.arrays.torch import TORCH, torch_dtype
from ...executor.arrays.torch_kernels import divide
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.columns import largest
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Layout, Shape, shard_table
from ...ir.layout.mesh import Mesh
from ...planner import plan_many
from ...shards import parts_of, views_of
from ..catalog import Catalog, TensorInfo, Tensors, Transform
from ..peers import reduced_among_ranks
from . import SCALE_SUFFIX, BlockScaled, Rules, block_in, rules_by_name, shape_of_scales

# Tensors that are alike are quantised together, up to so many elements on a rank.
_BATCH_ELEMENTS = 2**23


class Quantizer(Transform):
    """Replaces tensors by their quantised values and their scales.

    A tensor's ranks reduce the largest magnitude in each block, and each keeps all the scales.
    """

    def __init__(self, held: Catalog, listed: Rules, communicator: Communicator) -> None:
        self.rules = rules = rules_by_name(listed, {name: one.shape for name, one in held.items()})
        self._layouts = layouts = {name: _layout_to_quantize(name, held[name]) for name in rules}
        self._communicator = communicator
        self._parts_of = cache(lambda layout: parts_of(layout, communicator.rank))
        self._grids = {n: shape_of_scales(layouts[n].shape, rule) for n, rule in rules.items()}
        mesh_of = cache(lambda layout: Mesh([len(layout.ranks)], ranks=sorted(layout.ranks)))
        whole = cache(lambda shape, mesh: Layout(shape, mesh, "R"))
        results = {}
        for name, layout in layouts.items():
            scales = whole(self._grids[name], mesh_of(layout))
            results[name] = TensorInfo(layout, str(rules[name].dtype))
            results[name + SCALE_SUFFIX] = TensorInfo(scales, "float32")
        # Names that get different rules are no longer one weight.
        ties = [names for names in held.ties if len({rules.get(name) for name in names}) == 1]
        ties += [tuple(n + SCALE_SUFFIX for n in names) for names in ties if names[0] in rules]
        self.catalog = Catalog(held | results, ties, is_as_saved=held.is_as_saved)
        self.results = results.keys()
        # The scales of all tensors on the same ranks travel as one.
        together = defaultdict(list)
        for name in rules:
            together[mesh_of(layouts[name])].append(name)
        ends, self._own = {}, dict[str, list[list[str]]]()
        for number, (mesh, names) in enumerate(together.items()):
            shape = (sum(math.prod(self._grids[name]) for name in names),)
            ends[str(number)] = Layout(shape, mesh, "P(max)"), Layout(shape, mesh, "R")
            if communicator.rank in mesh.ranks:
                self._own[str(number)] = list(self._batches(names, held))
        self._plan = plan_many(ends, objective="bytes") if ends else None

    def _batches(self, names: list[str], held: Catalog) -> Iterator[list[str]]:
        """Group tensors that are alike, so that each kernel serves several. Ranks group alike."""
        alike = defaultdict(list)
        for name in names:
            alike[held[name], self.rules[name]].append(name)
        for (info, _), own in alike.items():
            count = max(_BATCH_ELEMENTS // max(largest(shard_table(info.layout).size), 1), 1)
            yield from (own[first : first + count] for first in range(0, len(own), count))

    @torch.no_grad()
    def run(self, shards: Tensors, out: Tensors) -> None:
        maxima = {
            key: torch.cat([self._largest(names, shards).flatten() for names in batches])
            for key, batches in self._own.items()
        }
        if self._plan and self._plan.steps:
            maxima = reduced_among_ranks(self._plan, maxima, self._communicator)
        for key, batches in self._own.items():
            reduced = maxima[key].to(shards[batches[0][0]][0].device)
            shapes = [(len(names), *self._grids[names[0]]) for names in batches]
            grids = reduced.split(list(map(math.prod, shapes)))
            for names, grid, shape in zip(batches, grids, shapes, strict=True):
                self._write(names, shards, grid.view(shape), out)

    def _parts(self, names: list[str], *sides: Tensors) -> Iterator[tuple[Any, ...]]:
        """Yield each of this rank's boxes, with the views of it that a batch has on each side."""
        parts = self._parts_of(self._layouts[names[0]])
        views = (zip(*(views_of(parts, side[n]) for n in names), strict=True) for side in sides)
        return zip((part.box for part in parts), *views, strict=True)

    def _largest(self, names: list[str], shards: Tensors) -> Tensor:
        """Return the largest magnitude that this rank has in each block, or 0 if it has none."""
        name = names[0]
        shape, device = (len(names), *self._grids[name]), shards[name][0].device
        grid = torch.zeros(shape, dtype=torch.float32, device=device)
        block = block_in(self._layouts[name].shape, self.rules[name])
        for box, views in self._parts(names, shards):
            own = grid[:, *_blocks_of(box, block)]
            torch.maximum(own, _largest_in(views, box, block), out=own)
        return grid

    def _write(self, names: list[str], shards: Tensors, maxima: Tensor, out: Tensors) -> None:
        name = names[0]
        dtype = torch_dtype(self.catalog[name].dtype)
        scales = divide(maxima, _top(dtype))
        block = block_in(self._layouts[name].shape, self.rules[name])
        _store([out[name + SCALE_SUFFIX][0] for name in names], scales)
        for box, views, targets in self._parts(names, shards, out):
            values = _quantized(views, box, block, scales[:, *_blocks_of(box, block)], dtype)
            _store(targets, values)


class InRanges:
    """Quantises a tensor by ranges of its elements, each of which has whole blocks."""

    def __init__(self, name: str, held: TensorInfo, rule: BlockScaled) -> None:
        _check_is_wide(name, held)
        self._name, self.dtype, self.block = name, str(rule.dtype), rule.block
        shape, block = held.shape, block_in(held.shape, rule)
        self.shape_of_scales = shape_of_scales(shape, rule)
        # Leading dims are merged, unless a block would then span two of their indices.
        dim = next((dim for dim, size in enumerate(block) if size > 1), len(shape) - 1)
        dim -= bool(dim and shape[dim] % block[dim])
        self._rest, self._block = shape[dim + 1 :], block[dim:]
        self.unit = max(block[dim] * math.prod(self._rest), 1)
        """A range starts at a multiple of this."""
        self._scales_in_a_unit = math.prod(self.shape_of_scales[dim + 1 :])

    def quantized(self, start: int, flat: Tensor) -> list[tuple[str, int, Tensor]]:
        """Return the name, the start and the values of a range's part of each of the results."""
        view = flat.view(-1, *self._rest)
        box, dtype = ((0,) * view.ndim, tuple(view.shape)), torch_dtype(self.dtype)
        scales = divide(_largest_in([view], box, self._block), _top(dtype))
        values = _quantized([view], box, self._block, scales, dtype)
        first = start // self.unit * self._scales_in_a_unit
        return [
            (self._name, start, values.view(-1)),
            (self._name + SCALE_SUFFIX, first, scales.view(-1)),
        ]


def _store(targets: Sequence[Tensor], stacked: Tensor) -> None:
    """Copy each result to its target. The caller waits for downloads, once it has begun all."""
    if stacked.is_cpu or not targets[0].is_cpu:
        copy_all(TORCH, list(targets), list(stacked))
        return
    for target, result in zip(targets, stacked, strict=True):
        target.copy_(result, non_blocking=True)


def _top(dtype: torch.dtype) -> float:
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def _largest_in(views: Sequence[Tensor], box: Box, block: Shape) -> Tensor:
    """Return the largest magnitude that each view of a box has in each block that it reaches."""
    blocks, _ = _in_blocks(views, box, block)
    return blocks.abs_().amax(tuple(range(2, blocks.ndim, 2)))


def _quantized(
    views: Sequence[Tensor], box: Box, block: Shape, scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Divide the views of a box by the scales of their blocks, and return them rounded, stacked."""
    (blocks, padded), top = _in_blocks(views, box, block), _top(dtype)
    divisors = scales.masked_fill(scales == 0, 1)
    blocks.div_(divisors.reshape([-1, *(n for count in scales.shape[1:] for n in (count, 1))]))
    blocks.clamp_(-top, top)
    rounded = padded if dtype.is_floating_point else padded.round_()
    return rounded.to(dtype, memory_format=torch.contiguous_format)


def _check_is_wide(name: str, held: TensorInfo) -> None:
    if DTYPES[held.dtype].kind != "float" or DTYPES[held.dtype].size < 2:
        raise ShardplanError(
            f"Tensor {brief(name)} is {held.dtype}, but only floats of 16 bits or more can be "
            "quantised; leave it out."
        )


def _layout_to_quantize(name: str, held: TensorInfo) -> Layout:
    _check_is_wide(name, held)
    if shard_table(held.layout).op:
        raise ShardplanError(
            f"Tensor {brief(name)} is partial, as {held.layout}, and so cannot be quantised; "
            "reduce it first."
        )
    return held.layout


def _blocks_of(box: Box, block: Shape) -> tuple[slice, ...]:
    edges = zip(*box, block, strict=True)
    return tuple(slice(low // n, -(-high // n)) for low, high, n in edges)


def _in_blocks(views: Sequence[Tensor], box: Box, block: Shape) -> tuple[Tensor, Tensor]:
    """Copy the views of a box into whole blocks of float32 zeros, stacked along a first dim.

    Returns them with two dims for each of the tensor's, and the box's own place in them.
    """
    counts = [own.stop - own.start for own in _blocks_of(box, block)]
    pairs = list(zip(counts, block, strict=True))
    shape = [len(views), *(n for pair in pairs for n in pair)]
    blocks = torch.zeros(shape, dtype=torch.float32, device=views[0].device)
    edges = zip(box[0], views[0].shape, block, strict=True)
    place = (slice(low % n, low % n + size) for low, size, n in edges)
    padded = blocks.view([len(views), *(count * n for count, n in pairs)])[:, *place]
    copy_all(TORCH, list(padded), list(views))
    return blocks, padded
