"""Adapters for tensor classes: a layout in global ranks, and a way to wrap local shards."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import tensor as dt
from torch.distributed.device_mesh import DeviceMesh

from ...executor import all_gather, member_of
from ...executor.transports.torch_distributed import TorchDistributed
from ...ir.errors import ShardplanError, brief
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
from ...ir.layout.mesh import Mesh, same_grid
from ...ir.layout.placements import Balanced, Replicate, Shard
from ...shards.layouts import layout_of_shapes
from ..private import dtensor as private
from .specs import checked_spec, in_torch, layout_of_spec, mesh_of, meta_of, word_for


@dataclass(frozen=True)
class Adapter:
    """Adapts a plain tensor, or none, on each rank."""

    layout: Layout
    device_mesh: DeviceMesh | None = None

    def unwrap(self, tensor: Any) -> Any:
        return tensor

    def wrap(self, local: Any) -> Any:
        """Build the tensor from this rank's shards, or from an empty one if it holds nothing."""
        return local

    def for_gradient(self, incoming: "Adapter") -> "Adapter":
        """Return where the gradient goes: partial axes replicated, unless it is partial alike."""
        own = placements_of(self.layout)
        same_mesh = same_grid(self.layout.mesh, incoming.layout.mesh)
        theirs = placements_of(incoming.layout) if same_mesh else (Replicate(),) * len(own)
        instead = tuple(a if a == b else Replicate() for a, b in zip(own, theirs, strict=True))
        return replace(self, layout=with_partial(self.layout, instead))


@dataclass(frozen=True)
class DTensorAdapter(Adapter):
    def unwrap(self, tensor: Any) -> Any:
        return private.local_of(tensor)

    def wrap(self, local: Any) -> Any:
        """Build the tensor from this rank's shards, or from an empty one if it holds nothing."""
        return private.make_dtensor(local, self.spec(local.dtype))

    def spec(self, dtype: torch.dtype) -> private.DTensorSpec:
        # Meshes compare equal across process groups, so the very object is part of the key.
        return _dtensor_spec(self, id(self.device_mesh), dtype)


@lru_cache(maxsize=1024)
def _dtensor_spec(adapter: DTensorAdapter, _: int, dtype: torch.dtype) -> private.DTensorSpec:
    assert adapter.device_mesh is not None
    return checked_spec(adapter.layout, adapter.device_mesh, dtype)


@dataclass(frozen=True)
class ShardTensorAdapter(Adapter):
    """Adapts PhysicsNeMo's ShardTensor. `ragged` has the placements if shards form no grid."""

    ragged: tuple[dt.Placement, ...] | None = None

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
        return self.ragged or found

    def wrap(self, local: Any) -> Any:
        """Build the tensor from this rank's shards, or from an empty one if it holds nothing."""
        from physicsnemo.domain_parallel import ShardTensor, ShardTensorSpec

        assert self.device_mesh is not None
        ranks: Any = self.device_mesh.mesh
        place = self.device_mesh.get_coordinate()
        placements = self.placements()
        # A rank outside the mesh describes the first rank's row.
        row = list(place or [0] * ranks.ndim)
        shapes = {
            axis: tuple(
                map(
                    self.layout.local_shape,
                    ranks[(*row[:axis], slice(None), *row[axis + 1 :])].tolist(),
                )
            )
            for axis, placement in enumerate(placements)
            if placement.is_shard()
        }
        meta = meta_of(self.layout, local.dtype)
        spec = ShardTensorSpec(
            self.device_mesh, placements, meta, _local_shape=local.shape, _sharding_shapes=shapes
        )
        return ShardTensor(local, spec, requires_grad=False)


@dataclass(frozen=True)
class ShardedTensorAdapter(Adapter):
    sharding: Any = None
    metadata: Any = None

    def _own(self) -> list[Any]:
        shards = self.metadata.shards_metadata
        return [shard for shard in shards if shard.placement.rank() == dist.get_rank()]

    def unwrap(self, tensor: Any) -> Any:
        shape = self.layout.shape
        held = {_box(s.metadata, shape): s.tensor.detach() for s in tensor.local_shards()}
        return [held[_box(shard, shape)] for shard in self._own()]

    def wrap(self, local: Any) -> Any:
        """Build the tensor from this rank's shards, or from an empty one if it holds nothing."""
        shards = zip(local if isinstance(local, list) else [local], self._own(), strict=False)
        placed = [(tensor.to(shard.placement.device()), shard) for tensor, shard in shards]
        return private.make_sharded_tensor(placed, self.metadata, self.sharding)


def _box(shard: Any, shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    lower = tuple(map(min, shard.shard_offsets, shape))  # torch puts empty chunks past the end
    return lower, tuple(map(sum, zip(lower, shard.shard_sizes, strict=True)))


def sharded_adapter(sharding: Any, metadata: Any) -> ShardedTensorAdapter:
    boxes: dict[int, list[Any]] = {}
    for shard in metadata.shards_metadata:
        if shard.placement.rank() is None:
            raise ShardplanError(
                f"The shard placement {shard.placement} names no rank; write it like rank:0/cpu."
            )
        boxes.setdefault(shard.placement.rank(), []).append(_box(shard, metadata.size))
    return ShardedTensorAdapter(Layout.from_boxes(metadata.size, boxes), None, sharding, metadata)


def is_shard_tensor(cls: Any) -> bool:
    """Tell without loading PhysicsNeMo: whoever has its class has loaded it already."""
    module = sys.modules.get("physicsnemo.domain_parallel")
    return module is not None and isinstance(cls, type) and issubclass(cls, module.ShardTensor)


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, dt.DTensor | private.ShardedTensor) or is_shard_tensor(type(tensor))


def adapter_of(
    tensor: Any,
    also: Sequence[int] = (),
    remedy: str = "build one with Layout() or layout_from_local(), and use execute",
) -> Adapter:
    """Return a tensor's adapter. If a ShardTensor's ranks compare shapes, those in `also` join."""
    if is_shard_tensor(type(tensor)):
        return _shard_tensor_adapter(tensor, also)
    if isinstance(tensor, dt.DTensor):
        spec = private.spec_of(tensor)
        return DTensorAdapter(layout_of_spec(spec), private.mesh_in(spec))
    if isinstance(tensor, private.ShardedTensor):
        return sharded_adapter(tensor.sharding_spec(), tensor.metadata())
    raise ShardplanError(
        f"A {type(tensor).__name__} is no DTensor, ShardTensor or ShardedTensor, so its layout is "
        f"unknown; {remedy}."
    )


def _shard_tensor_adapter(tensor: Any, also: Sequence[int]) -> ShardTensorAdapter:
    spec = private.spec_of(tensor)
    mesh, text = mesh_of(spec.mesh), ",".join(map(word_for, spec.placements))
    axes = [axis for axis, placement in enumerate(spec.placements) if placement.is_shard()]
    own, everyone = tuple(private.local_of(tensor).shape), sorted({*mesh.ranks, *also})
    if len(axes) > 1 or len(everyone) > len(mesh.ranks):
        # A rank knows only the shapes along its own rows of the mesh.
        told = dict(zip(everyone, all_gather(Shape, own, everyone, member_of(None)), strict=True))
        shapes = [tuple(told[rank]) for rank in mesh.ranks]
    elif axes:
        line = spec.sharding_shapes()[axes[0]]
        numbers = torch.arange(len(mesh.ranks), device="cpu")
        places = torch.unravel_index(numbers, mesh.shape)[axes[0]]
        shapes = [tuple(line[place]) for place in places.tolist()]
    else:
        shapes = [own] * len(mesh.ranks)
    layout = _layout_of_shapes(mesh, text, tuple(shapes), None)
    return ShardTensorAdapter(layout, spec.mesh, None if layout.mesh else tuple(spec.placements))


_layout_of_shapes = lru_cache(maxsize=1024)(layout_of_shapes)


def layout_in_group(tensor: Any, group: Any) -> Layout:
    """Return a tensor's layout in the ranks of a group, as c10d's registry lists them."""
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


@lru_cache(maxsize=1024)
def renumbered(layout: Layout, members: Sequence[int | None]) -> Layout:
    """Replace each global rank by its place among `members`, where None is another job's."""
    place = {rank: number for number, rank in enumerate(members)}
    for rank in shard_table(layout).rank.tolist():
        if rank not in place:
            raise ShardplanError(
                f"The tensor is on rank {rank}, which is not in the group of ranks "
                f"{brief([one for one in members if one is not None])}; "
                "pass a group that holds all its ranks."
            )
    if isinstance(layout, BoxLayout):
        return BoxLayout(layout.shape, {place[rank]: own for rank, own in layout.boxes.items()})
    mesh = layout.mesh
    assert mesh is not None
    moved = Mesh(mesh.shape, mesh.names, map(place.__getitem__, mesh.ranks))
    return layout_on(layout.shape, moved, placements_of(layout), nesting_of(layout))
