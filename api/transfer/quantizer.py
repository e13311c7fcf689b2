"""Quantises sharded tensors block by block, as if each were whole on one rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..executor import Communicator, prepare_run
from ..executor.arrays.torch import torch_dtype
from ..executor.arrays.torch_kernels import divide
from ..ir.layout.cells import Box
from ..ir.layout.layout import Layout, Shape
from ..ir.layout.mesh import Mesh
from ..planner import plan_many
from .block_scaled import SCALE_SUFFIX, BlockScaled, block_in, shape_of_scales
from .box_views import BoxedShards

Shards = Mapping[str, Sequence[Tensor]]


class Quantizer:
    """A tensor's ranks share the largest magnitude in each block, and each keeps all its scales."""

    def __init__(
        self,
        rules: Mapping[str, BlockScaled],
        layouts: Mapping[str, Layout],
        communicator: Communicator,
    ) -> None:
        self.rules, self._layouts, self._communicator = rules, layouts, communicator
        self._boxed = cache(lambda layout: BoxedShards(layout, communicator.rank))
        self._grids = {n: shape_of_scales(layouts[n].shape, rule) for n, rule in rules.items()}
        mesh_of = cache(lambda layout: Mesh([len(layout.ranks)], ranks=sorted(layout.ranks)))
        whole = cache(lambda shape, mesh: Layout(shape, mesh, "R"))
        self.scale_layouts = {
            n: whole(grid, mesh_of(layouts[n])) for n, grid in self._grids.items()
        }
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
        self._plan = plan_many(ends, objective="bytes")

    @torch.no_grad()
    def run(self, read: Callable[[], Shards], out: Shards) -> None:
        """Quantise the shards that `read` gives, and write them and their scales into `out`."""
        shards: Shards = {}
        largest: dict[str, Tensor] = {}

        def arguments() -> tuple[dict[str, Tensor], None]:
            nonlocal shards
            shards = read()
            for key, names in self._own.items():
                largest[key] = torch.cat([self._largest(n, shards[n]).flatten() for n in names])
            return largest, None

        if self._plan.steps:
            run = prepare_run(self._plan, arguments, self._communicator, check=False)
            largest = run.complete() if run else {}
        else:
            arguments()
        for key, names in self._own.items():
            grids = largest[key].split([math.prod(self._grids[name]) for name in names])
            for name, grid in zip(names, grids, strict=True):
                self._write(name, shards[name], grid.view(self._grids[name]), out)

    def _parts(self, name: str, *shards: Sequence[Tensor]) -> Iterator[tuple[Any, ...]]:
        """Yield each of this rank's boxes, with its view in each list of shards."""
        boxed = self._boxed(self._layouts[name])
        return zip(boxed.boxes, *map(boxed.views, shards), strict=True)

    def _largest(self, name: str, shards: Sequence[Tensor]) -> Tensor:
        """Return the largest magnitude that this rank has in each block, or 0 if it has none."""
        grid = torch.zeros(self._grids[name], dtype=torch.float32, device=shards[0].device)
        block = block_in(self._layouts[name].shape, self.rules[name])
        for box, view in self._parts(name, shards):
            blocks, _ = _in_blocks(view, box, block)
            own = grid[_blocks_of(box, block)]
            torch.maximum(own, blocks.abs_().amax(tuple(range(1, blocks.ndim, 2))), out=own)
        return grid

    def _write(self, name: str, shards: Sequence[Tensor], largest: Tensor, out: Shards) -> None:
        dtype = torch_dtype(self.rules[name].dtype)
        top = (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype).max
        scales, block = divide(largest, top), block_in(self._layouts[name].shape, self.rules[name])
        out[name + SCALE_SUFFIX][0].copy_(scales)
        divisors = scales.masked_fill(scales == 0, 1)
        for box, view, target in self._parts(name, shards, out[name]):
            blocks, padded = _in_blocks(view, box, block)
            own = divisors[_blocks_of(box, block)]
            blocks.div_(own.reshape([n for count in own.shape for n in (count, 1)])).clamp_(
                -top, top
            )
            target.copy_(padded if dtype.is_floating_point else padded.round())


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
