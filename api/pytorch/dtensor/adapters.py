"""An adapter for each distributed tensor class, which gives its layout and its local shards."""

import math
import sys
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh

from ...executor import all_gather, member_of
from ...executor.transports.torch_distributed import TorchDistributed
from ...ir.caches import cached
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.columns import Ints, ints
from ...ir.layout.layout import (
    BoxLayout,
    Layout,
    Shape,
    layout_on,
    nesting_of,
    placements_of,
    shard_table,
    with_partial,
)
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Balanced, Replicate, Shard
from ...shards.layouts import layout_of_shapes
from ..private import dtensor as private
from ..private.dispatch import without_modes
from .mesh_groups import check_world_lives
from .specs import in_torch, layout_of_spec, mesh_of, meta_of, word_for

_layout_of_shapes = cached(1024)(layout_of_shapes)


class Adapter:
    """Converts between a tensor class and local shards, for a redistribution's source or target.

    It holds the layout, in global ranks. This base class is for plain tensors.
    """

    def __init__(self, layout: Layout, device_mesh: DeviceMesh | None = None) -> None:
        self.layout, self.device_mesh = layout, device_mesh

    def unwrap(self, tensor: Any) -> Any:
        """Return this rank's shard of a tensor, or a list if the class allows several."""
        return tensor

    def wrap(self, local: Any) -> Any:
        """Build the tensor from this rank's shards, or from an empty one if it holds nothing."""
        return local

    def key(self) -> Hashable:
        """Identify this end in a cache of moves, without referring to the mesh."""
        return self.layout, self.device_mesh and private.identity_of_groups(self.device_mesh)

    def placements(self) -> tuple[dt.Placement, ...]:
        """Return torch's placements. Only the classes that carry gradients have them."""
        raise NotImplementedError

    def for_gradient(self, replicated_axes: list[int], arrived: "Adapter") -> "Adapter":
        """Return the adapter of this tensor's gradient, with these partial axes replicated."""
        raise NotImplementedError


class DTensorAdapter(Adapter):
    """Adapts a DTensor. Its layout is computed on demand, as moves within a mesh use the spec."""

    def __init__(self, spec: private.DTensorSpec) -> None:
        self.spec, self.device_mesh = spec, private.mesh_in(spec)

    @cached_property
    def layout(self) -> Layout:  # type: ignore[override]
        return layout_of_spec(self.spec)

    def unwrap(self, tensor: Any) -> Any:
        return private.local_of(tensor)

    def wrap(self, local: Any) -> Any:
        return private.make_dtensor(local, self.spec)

    def placements(self) -> tuple[dt.Placement, ...]:
        return self.spec.placements

    def for_gradient(self, replicated_axes: list[int], arrived: Adapter) -> Adapter:
        meta = private.meta_in(self.spec)
        # Within a mesh the gradient keeps its strides. From another mesh it comes contiguous.
        if isinstance(arrived, DTensorAdapter) and arrived.device_mesh == self.device_mesh:
            stride = private.meta_in(arrived.spec).stride
        else:
            stride = meta_of(self.layout, meta.dtype).stride
        if not replicated_axes and stride == meta.stride:
            return self
        placements = _replacing(self.placements(), replicated_axes, dt.Replicate())
        return DTensorAdapter(private.respecified(self.spec, placements, stride=stride))


def _replacing(placements: Sequence[Any], axes: list[int], new: Any) -> tuple[Any, ...]:
    return tuple(new if axis in axes else old for axis, old in enumerate(placements))


class ShardTensorAdapter(Adapter):
    """Adapts PhysicsNeMo's ShardTensor.

    If the shards form no grid, the layout is made of boxes, and `ragged` has the placements.
    """

    device_mesh: DeviceMesh

    def __init__(
        self, layout: Layout, mesh: DeviceMesh, ragged: tuple[dt.Placement, ...] | None = None
    ) -> None:
        super().__init__(layout, mesh)
        self._ragged = ragged

    def unwrap(self, tensor: Any) -> Any:
        return private.local_of(tensor)

    def placements(self) -> tuple[Any, ...]:
        plain = (
            Shard(p.dim) if isinstance(p, Shard | Balanced) else p
            for p in placements_of(self.layout)
        )
        found = tuple(map(in_torch, plain))
        in_order = all(list(axes) == sorted(axes) for axes in nesting_of(self.layout))
        if not in_order or any(p is None or isinstance(p, private.StridedShard) for p in found):
            raise ShardplanError(
                f"A ShardTensor cannot describe {brief(str(self.layout))}; "
                "use shardplan.plan and shardplan.execute on the local tensors."
            )
        return self._ragged or found

    def wrap(self, local: Any) -> Any:
        mesh, placements = mesh_of(self.device_mesh), self.placements()
        ranks: Any = np.reshape(mesh.ranks, mesh.shape)
        # A rank outside the mesh describes the shards as the first rank would.
        place = list(self.device_mesh.get_coordinate() or [0] * ranks.ndim)
        shapes = {}
        for axis, placement in enumerate(placements):
            if placement.is_shard():
                along_axis = ranks[(*place[:axis], slice(None), *place[axis + 1 :])]
                shapes[axis] = tuple(map(self.layout.local_shape, along_axis.tolist()))
        meta = meta_of(self.layout, local.dtype)
        return private.make_shard_tensor(local, self.device_mesh, placements, meta, shapes)

    def for_gradient(self, replicated_axes: list[int], arrived: Adapter) -> Adapter:
        placements = _replacing(placements_of(self.layout), replicated_axes, Replicate())
        layout = with_partial(self.layout, placements)
        return ShardTensorAdapter(layout, self.device_mesh, self._ragged)

    def with_sizes_of(self, source: "ShardTensorAdapter") -> "ShardTensorAdapter":
        """Return this target with the source's uneven sizes, wherever `_keeping_sizes` can."""
        before, after = (tuple(map(word_for, end.placements())) for end in (source, self))
        if source.device_mesh == self.device_mesh and ",".join(before) == str(self.layout):
            return source
        source_mesh = mesh_of(source.device_mesh)
        layout = _keeping_sizes(source.layout, source_mesh, before, self.layout, after)
        ragged = None if layout.mesh else self.placements()
        return ShardTensorAdapter(layout, self.device_mesh, ragged)


@cached(1024)
def _keeping_sizes(
    source: Layout, mesh: Mesh, before: tuple[str, ...], target: Layout, after: tuple[str, ...]
) -> Layout:
    """Copy the source's shard sizes to each dim of the target that is split in as many parts.

    Sizes that the target states are left alone. `before` and `after` are the two ends' placements.
    """
    assert target.mesh is not None
    held, wanted = _shapes(source, mesh), _shapes(target, target.mesh)
    for dim, axes in enumerate(nesting_of(target)):
        splitting = [axis for axis, word in enumerate(before) if word == f"S({dim})"]
        parts = math.prod(mesh.shape[axis] for axis in splitting)
        sizes = np.moveaxis(held[..., dim], splitting, range(len(splitting))).reshape(parts, -1)
        chosen = any(placements_of(target)[axis] != Shard(dim) for axis in axes)
        grid = [extent if axis in axes else 1 for axis, extent in enumerate(target.mesh.shape)]
        if not chosen and math.prod(grid) == parts and not np.ptp(sizes, axis=1).any():
            wanted[..., dim] = sizes[:, 0].reshape(grid)
    shapes = wanted.reshape(len(target.mesh.ranks), -1).tolist()
    try:
        return layout_of_shapes(target.mesh, after, shapes, target.shape)
    except ShardplanError:  # nested sizes need boxes, which cannot be partial
        return target


def _shapes(layout: Layout, mesh: Mesh) -> Ints:
    return ints(list(map(layout.local_shape, mesh.ranks))).reshape(*mesh.shape, len(layout.shape))


class ShardedTensorAdapter(Adapter):
    """Adapts torch's ShardedTensor, which has no mesh and any number of shards on a rank."""

    def __init__(self, sharding: Any, metadata: Any) -> None:
        boxes: dict[int, list[Any]] = {}
        for shard in metadata.shards_metadata:
            if shard.placement.rank() is None:
                raise ShardplanError(
                    f"The shard placement {shard.placement} names no rank; "
                    "write it like rank:0/cpu."
                )
            boxes.setdefault(shard.placement.rank(), []).append(_box(shard, metadata.size))
        super().__init__(Layout.from_boxes(metadata.size, boxes))
        self._sharding, self._metadata = sharding, metadata

    def _local_metadata(self) -> list[Any]:
        shards = self._metadata.shards_metadata
        return [shard for shard in shards if shard.placement.rank() == dist.get_rank()]

    def unwrap(self, tensor: Any) -> Any:
        shape = self.layout.shape
        held = {_box(s.metadata, shape): s.tensor.detach() for s in tensor.local_shards()}
        return [held[_box(shard, shape)] for shard in self._local_metadata()]

    def wrap(self, local: Any) -> Any:
        tensors = local if isinstance(local, list) else [local]
        shards = zip(tensors, self._local_metadata(), strict=False)
        placed = [(tensor.to(shard.placement.device()), shard) for tensor, shard in shards]
        return private.make_sharded_tensor(placed, self._metadata, self._sharding)

    def receiving_device(self) -> torch.device:
        """Return the device on which a rank that holds no shard receives data."""
        on_host = self._metadata.shards_metadata[0].placement.device().type == "cpu"
        return torch.device("cpu" if on_host else member_of(None).transport.on(None).device)


def _box(shard: Any, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    lower = tuple(map(min, shard.shard_offsets, shape))  # torch puts empty chunks past the end
    return lower, tuple(map(sum, zip(lower, shard.shard_sizes, strict=True)))


def is_shard_tensor(cls: Any) -> bool:
    """Tell whether a class is PhysicsNeMo's ShardTensor, without importing PhysicsNeMo."""
    module = sys.modules.get("physicsnemo.domain_parallel")
    return module is not None and isinstance(cls, type) and issubclass(cls, module.ShardTensor)


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, dt.DTensor | private.ShardedTensor) or is_shard_tensor(type(tensor))


def adapter_of(
    tensor: Any,
    also: Sequence[int] = (),
    remedy: str = "build one with Layout() or layout_from_local(), and use execute",
) -> Adapter:
    """Return the adapter of a distributed tensor, or raise an error that ends with `remedy`.

    A ShardTensor's ranks may exchange their local shapes. The ranks in `also` then take part too.
    """
    if type(tensor) is not dt.DTensor and is_shard_tensor(type(tensor)):
        with without_modes():
            return _shard_tensor_adapter(tensor, also)
    if isinstance(tensor, dt.DTensor):
        return DTensorAdapter(private.spec_of(tensor))
    if isinstance(tensor, private.ShardedTensor):
        check_world_lives(tensor)
        return ShardedTensorAdapter(tensor.sharding_spec(), tensor.metadata())
    raise ShardplanError(
        f"A {type(tensor).__name__} is no DTensor, ShardTensor or ShardedTensor, so its layout is "
        f"unknown; {remedy}."
    )


def _shard_tensor_adapter(tensor: Any, also: Sequence[int]) -> ShardTensorAdapter:
    spec: Any = private.spec_of(tensor)
    mesh, text = mesh_of(spec.mesh), ",".join(map(word_for, spec.placements))
    axes = [axis for axis, placement in enumerate(spec.placements) if placement.is_shard()]
    shape, everyone = tuple(private.local_of(tensor).shape), sorted({*mesh.ranks, *also})
    if len(axes) > 1 or len(everyone) > len(mesh.ranks):
        # A rank knows only the shapes of the ranks that differ from it along one axis.
        told = dict(zip(everyone, all_gather(Shape, shape, everyone, member_of(None)), strict=True))
        shapes = [tuple(told[rank]) for rank in mesh.ranks]
    elif axes:
        line = spec.sharding_shapes()[axes[0]]
        numbers = torch.arange(len(mesh.ranks), device="cpu")
        places = torch.unravel_index(numbers, mesh.shape)[axes[0]]
        shapes = [tuple(line[place]) for place in places.tolist()]
    else:
        shapes = [shape] * len(mesh.ranks)
    layout = _layout_of_shapes(mesh, text, tuple(shapes), None)
    return ShardTensorAdapter(layout, spec.mesh, None if layout.mesh else tuple(spec.placements))


def layout_in_group(tensor: Any, group: Any) -> Layout:
    """Return a distributed tensor's layout, with ranks numbered as they are within `group`."""
    layout = adapter_of(tensor).layout
    if group is None:
        return layout
    if not isinstance(transport := member_of(group).transport, TorchDistributed):
        raise not_on_torch()
    if transport.group is dist.group.WORLD:
        return layout
    try:
        members = tuple(dist.get_process_group_ranks(transport.group))
    except (KeyError, ValueError):
        members = ()
    if members[transport.rank :][:1] != (dist.get_rank(),):
        raise ShardplanError(
            "The group joins several jobs, so no rank alone knows where the tensor's ranks are in "
            "it; give the tensor to Transfer, or build a Layout in the group's ranks."
        )
    return renumbered(layout, members)


def not_on_torch() -> ShardplanError:
    return ShardplanError(
        "Its ranks are torch's, but the group is MPI's; pass the local shard and a layout."
    )


@cached(1024)
def renumbered(layout: Layout, members: Sequence[int | None]) -> Layout:
    """Replace each global rank by its index in `members`. None marks a rank of another job."""
    place = {rank: number for number, rank in enumerate(members)}
    for rank in shard_table(layout).rank.tolist():
        if rank not in place:
            raise ShardplanError(
                f"The tensor is on rank {rank}, which is not in the group of ranks "
                f"{brief([one for one in members if one is not None])}; "
                "pass a group that holds all its ranks."
            )
    if isinstance(layout, BoxLayout):
        boxes = {place[rank]: own for rank, own in layout.boxes.items()}
        return BoxLayout(layout.shape, boxes, layout.strict)
    mesh = layout.mesh
    assert mesh is not None
    moved = Mesh(mesh.shape, mesh.names, map(place.__getitem__, mesh.ranks))
    return layout_on(layout.shape, moved, placements_of(layout), nesting_of(layout))
