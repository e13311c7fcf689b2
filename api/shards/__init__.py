"""Describes one rank's shards of a tensor, in a form that can be sent to the other ranks."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import EllipsisType
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from ..executor import Communicator, dtype_name, library_of, listed, order_of
from ..ir.errors import ShardplanError, brief
from ..ir.layout.boxes import Box, is_filled, pieces_of, read_corners
from ..ir.layout.layout import Layout, Shape, local_runs
from ..ir.layout.notation.nvmath import read_distribution
from ..ir.serialize import LayoutField
from ..ir.steps import Order


@dataclass(frozen=True)
class InLayout:
    """The rank's shards are those that a layout gives it."""

    layout: LayoutField
    kind: Literal["layout"] = "layout"


@dataclass(frozen=True)
class InBoxes:
    """The rank has one shard for each of these boxes."""

    boxes: tuple[Box, ...]
    kind: Literal["boxes"] = "boxes"


@dataclass(frozen=True)
class InSlab:
    """The rank has its part of an even split along `dim`. The whole shape is not known yet."""

    dim: int
    ndim: int | None
    shapes: tuple[Shape, ...]
    kind: Literal["slab"] = "slab"


@dataclass(frozen=True)
class InDistribution:
    """The rank has its part of a `Distribution` of nvmath. The whole shape is not known yet."""

    grid: tuple[int, ...]
    ranks: tuple[int, ...]
    blocks: tuple[int, ...] | None
    shapes: tuple[Shape, ...]
    kind: Literal["distribution"] = "distribution"


LocalShards = Annotated[InLayout | InBoxes | InSlab | InDistribution, Field(discriminator="kind")]


def describe_shards(where: Any, local: Any, rank: int) -> LocalShards:
    """Describe a Layout, a distribution of nvmath, or one or more boxes. `local` may be None."""
    if isinstance(where, Layout):
        return InLayout(where)
    if isinstance(where, str | Mapping):
        raise ShardplanError(f"{brief(where)} is not a Layout, box or Slab; use Layout().")
    nvmath = sys.modules.get("nvmath.distributed.distribution")
    if nvmath and isinstance(where, nvmath.Slab):
        shapes = shapes_of(local)
        if any(len(shape) <= where.partition_dim for shape in shapes):
            raise ShardplanError(
                f"The slab splits dim {where.partition_dim}, which shape {shapes[0]} lacks; "
                "name another."
            )
        return InSlab(where.partition_dim, where.ndim, shapes)
    # Only the group knows over how many ranks a tensor is fully replicated, so that is left at 0.
    if distribution := read_distribution(where, 0):
        grid, ranks, blocks = distribution
        sizes = None if blocks is None else tuple(blocks)
        return InDistribution(tuple(grid), tuple(ranks), sizes, shapes_of(local))
    return InBoxes(read_corners(rank, _as_boxes(where)))


def _as_boxes(where: Any) -> Any:
    """Put a single box in a list. A box is a pair of corners, each of which holds numbers."""
    where = list(where) if isinstance(where, Iterator) else where
    try:
        lower, _ = where
        return [where] if all(np.ndim(index) == 0 for index in lower) else where
    except (TypeError, ValueError):
        return [] if where is None else where


class ShardMetadata(NamedTuple):
    """The shapes of a rank's shards of one tensor, and what they share. None if there are none."""

    shapes: tuple[Shape, ...]
    dtype: str | None
    device_type: str | None
    requires_grad: bool | None


def shard_metadata(local: Any, what: str) -> ShardMetadata:
    """Check a rank's shards of one tensor, which errors call `what`, and describe them."""
    given = listed(local)
    shards = [library_of(shard, what).accept_input(shard, what) for shard in given]

    def common(field: str, values: set[Any]) -> Any:
        if len(values) > 1:
            raise ShardplanError(f"{what} has shards that differ in {field}; make it the same.")
        return next(iter(values), None)

    return ShardMetadata(
        shapes_of(shards),
        common("dtype", {dtype_name(shard.dtype) for shard in shards}),
        common("device type", {getattr(shard.device, "type", "cpu") for shard in shards}),
        common("requires_grad", {getattr(shard, "requires_grad", False) for shard in given}),
    )


def shapes_of(local: Any) -> tuple[Shape, ...]:
    return tuple([tuple(getattr(shard, "shape", ())) for shard in listed(local)])


def check_shapes(where: Any, expected: Sequence[Shape], found: Sequence[Shape]) -> None:
    """Refuse shards that do not have the shapes that `where` gives a rank, unless all are empty."""
    if tuple(found) != tuple(expected) and not all(0 in shape for shape in (*found, *expected)):
        has, needs = (own[0] if len(own) == 1 else list(own) or None for own in (found, expected))
        raise ShardplanError(
            f"Its shard has shape {has}, but {brief(where)} gives that rank {needs}; "
            "pass a shard of that shape."
        )


def order_of_shards(tensors: Iterable[Any]) -> Order | None:
    """Return the order, C or Fortran, in which most elements of some tensors' shards lie."""
    arrays = (_plain(shard) for local in tensors for shard in listed(local))
    return order_of(library_of(array, "A shard").metadata(array) for array in arrays)


def device_of(shard: Any) -> Any:
    return _plain(shard).device


def maker_like(shard: Any, communicator: Communicator) -> Callable[[Shape, str], Any]:
    """Return a function that allocates arrays of a shard's kind, on its device.

    If the shard is None, they are of the group's kind and on its usual device.
    """
    if shard is None:
        transport = communicator.transport.on(None)
        return partial(transport.library.empty, device=transport.device)
    library, device = library_of(shard, "A shard"), device_of(shard)
    return lambda shape, dtype: library.for_the_caller(library.empty(shape, dtype, device))


def _plain(shard: Any) -> Any:
    """Return a shard as a NumPy array or a torch tensor, both of which have a `device`."""
    if hasattr(shard, "__torch_function__"):
        return shard
    return library_of(shard, "A shard").accept_input(shard, "A shard")


class Part(NamedTuple):
    """A box of the whole tensor, and the view of one of a rank's shards that holds it."""

    box: Box
    shard: int
    slices: tuple[slice, ...] | EllipsisType = ...

    def narrowed(self, box: Box) -> "Part":
        """Return the part that holds a box inside this one."""
        starts = [0] * len(box[0]) if self.slices is ... else [own.start for own in self.slices]
        edges = zip(starts, self.box[0], *box, strict=True)
        slices = tuple(
            slice(at + low - corner, at + high - corner) for at, corner, low, high in edges
        )
        return self if box == self.box else Part(box, self.shard, slices)


def parts_of(layout: Layout, rank: int) -> list[Part]:
    """Return the boxes with elements that a layout gives a rank, and where it stores each."""
    parts = []
    for shard, runs in enumerate(local_runs(layout, rank)):
        pieces = pieces_of(runs)
        for box, offsets in pieces:
            slices = tuple(slice(at, at + n) for at, n in zip(offsets, size_of(box), strict=True))
            parts.append(Part(box, shard, slices if len(pieces) > 1 else ...))
    return [part for part in parts if is_filled(part.box)]


def views_of(parts: Iterable[Part], local: Any) -> list[Any]:
    """Return the view of each part, from the shards that a rank holds."""
    shards = listed(local)
    return [shards[n] if slices is ... else shards[n][slices] for _, n, slices in parts]


def size_of(box: Box) -> Shape:
    return tuple(high - low for low, high in zip(*box, strict=False))
