"""Quantises sharded tensors block by block, as if each were whole on one rank."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ...executor import Communicator
from ...executor.arrays.torch import torch_dtype
from ...executor.arrays.torch_kernels import divide
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Layout, Shape, shard_table
from ...ir.layout.mesh import Mesh
from ...planner import plan_many
from ...shards import parts_of, views_of
from ..catalog import Catalog, TensorInfo, Tensors, Transform
from ..peers import reduced_among_ranks
from . import SCALE_SUFFIX, BlockScaled, Rules, block_in, rules_by_name, shape_of_scales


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
        ends, self._own = {}, {}
        for number, (mesh, names) in enumerate(together.items()):
            shape = (sum(math.prod(self._grids[name]) for name in names),)
            ends[str(number)] = Layout(shape, mesh, "P(max)"), Layout(shape, mesh, "R")
            if communicator.rank in mesh.ranks:
                self._own[str(number)] = names
        self._plan = plan_many(ends, objective="bytes") if ends else None

    @torch.no_grad()
    def run(self, shards: Tensors, out: Tensors) -> None:
        largest = {
            key: torch.cat([self._largest(name, shards[name]).flatten() for name in names])
            for key, names in self._own.items()
        }
        if self._plan and self._plan.steps:
            largest = reduced_among_ranks(self._plan, largest, self._communicator)
        for key, names in self._own.items():
            reduced = largest[key].to(shards[names[0]][0].device)
            grids = reduced.split([math.prod(self._grids[name]) for name in names])
            for name, grid in zip(names, grids, strict=True):
                self._write(name, shards[name], grid.view(self._grids[name]), out)

    def _parts(self, name: str, *shards: Sequence[Tensor]) -> Iterator[tuple[Any, ...]]:
        """Yield each of this rank's boxes, with its view in each list of shards."""
        parts = self._parts_of(self._layouts[name])
        views = (views_of(parts, own) for own in shards)
        return zip((part.box for part in parts), *views, strict=True)

    def _largest(self, name: str, shards: Sequence[Tensor]) -> Tensor:
        """Return the largest magnitude that this rank has in each block, or 0 if it has none."""
        grid = torch.zeros(self._grids[name], dtype=torch.float32, device=shards[0].device)
        block = block_in(self._layouts[name].shape, self.rules[name])
        for box, view in self._parts(name, shards):
            own = grid[_blocks_of(box, block)]
            torch.maximum(own, _largest_in(view, box, block), out=own)
        return grid

    def _write(self, name: str, shards: Sequence[Tensor], largest: Tensor, out: Tensors) -> None:
        scales = divide(largest, _top(torch_dtype(self.catalog[name].dtype)))
        block = block_in(self._layouts[name].shape, self.rules[name])
        out[name + SCALE_SUFFIX][0].copy_(scales)
        for box, view, target in self._parts(name, shards, out[name]):
            _quantize(view, box, block, scales[_blocks_of(box, block)], target)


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
        scales = divide(_largest_in(view, box, self._block), _top(dtype))
        _quantize(view, box, self._block, scales, values := torch.empty_like(view, dtype=dtype))
        first = start // self.unit * self._scales_in_a_unit
        return [
            (self._name, start, values.view(-1)),
            (self._name + SCALE_SUFFIX, first, scales.view(-1)),
        ]


def _top(dtype: torch.dtype) -> float:
    return (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max


def _largest_in(view: Tensor, box: Box, block: Shape) -> Tensor:
    """Return the largest magnitude that a box has in each block that it reaches into."""
    blocks, _ = _in_blocks(view, box, block)
    return blocks.abs_().amax(tuple(range(1, blocks.ndim, 2)))


def _quantize(view: Tensor, box: Box, block: Shape, scales: Tensor, target: Tensor) -> None:
    """Divide a box by the scales of its blocks, and round it into the target."""
    (blocks, padded), top = _in_blocks(view, box, block), _top(target.dtype)
    divisors = scales.masked_fill(scales == 0, 1)
    blocks.div_(divisors.reshape([n for count in scales.shape for n in (count, 1)]))
    blocks.clamp_(-top, top)
    target.copy_(padded if target.is_floating_point() else padded.round_())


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


def _in_blocks(view: Tensor, box: Box, block: Shape) -> tuple[Tensor, Tensor]:
    """Copy a box into whole blocks of float32 zeros.

    Returns them with two dims for each of the tensor's, and the box's own place in them.
    """
    counts = [own.stop - own.start for own in _blocks_of(box, block)]
    pairs = list(zip(counts, block, strict=True))
    blocks = torch.zeros(
        [n for pair in pairs for n in pair], dtype=torch.float32, device=view.device
    )
    edges = zip(box[0], view.shape, block, strict=True)
    place = tuple(slice(low % n, low % n + size) for low, size, n in edges)
    return blocks, blocks.view([count * n for count, n in pairs])[place].copy_(view)
