"""`redistribute` and `distribute`, for DTensor, ShardTensor and ShardedTensor."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from ...compiling import never_compiled
from ...executor import Usage, handshake, member_of
from ...executor.arrays.torch import torch_dtype
from ...ir.errors import ShardplanError, brief, whole_number
from ...ir.layout.layout import Layout
from ...ir.layout.mesh import Mesh, same_grid
from ...ir.topology import Topology
from ...planner import checked_options
from ...shards import ShardMetadata, shard_metadata
from ..private import dtensor as private
from ..private.dispatch import without_modes
from ..private.dtensor import DTensorSpec, ShardingSpec
from ..wrappers import plain_data
from .adapters import (
    Adapter,
    DTensorAdapter,
    ShardedTensorAdapter,
    ShardTensorAdapter,
    adapter_of,
    is_shard_tensor,
)
from .moves import Options, UnsupportedMove, move_between, move_by_dtensor, move_within_mesh
from .specs import cached_layout, checked_spec, is_plain, mesh_of, target_spec, word_for

Placements: TypeAlias = str | Iterable[Placement | str]
"""One placement for each mesh axis: torch's, or in our notation, as in "S(0),R"."""


_UNTRACKED, _TRACKED, _BACKWARD = Usage(), Usage("summed"), Usage(backward_of=1)


class _Arguments(NamedTuple):
    """The arguments of `redistribute` besides the tensor, as the caller gave them."""

    device_mesh: DeviceMesh | None
    placements: Any
    async_op: bool
    forward_dtype: torch.dtype | None
    backward_dtype: torch.dtype | None
    into: type | None
    topology: Topology | str | None
    memory_limit: int | str | None


def redistribute(
    tensor: Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Placements | ShardingSpec | None = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    into: type[Tensor] | None = None,
    topology: Topology | str | None = None,
    memory_limit: int | str | None = None,
) -> Tensor:
    """Redistribute as DTensor.redistribute does, but to any mesh and placements, at least cost.

    `tensor` is a DTensor, a ShardTensor or a ShardedTensor. `placements` are torch's, or our
    notation, or a ShardingSpec for a ShardedTensor result. `into` is DTensor or ShardTensor, and
    defaults to the input's class. The ranks of both meshes call this.
    """
    given: Any = placements
    is_compiling = torch.compiler.is_dynamo_compiling()
    if is_compiling:
        given, async_op = given if isinstance(given, str) or given is None else tuple(given), False
        if isinstance(memory_limit, int):
            # Dynamo makes an int symbolic once it has changed. This makes it a constant again.
            memory_limit = operator.index(memory_limit)
    arguments = _Arguments(
        device_mesh, given, async_op, forward_dtype, backward_dtype, into, topology, memory_limit
    )
    if is_compiling:
        from ..in_graph import in_graph

        result: Tensor = in_graph(_redistribute, tensor, arguments)
        return result
    return _redistribute(tensor, arguments)


def _redistribute(tensor: Any, given: _Arguments) -> Tensor:
    topology, memory_limit = checked_options(given.topology, given.memory_limit)
    for chosen in (given.forward_dtype, given.backward_dtype):
        if chosen is not None and not isinstance(chosen, torch.dtype):
            raise ShardplanError(f"The dtype {brief(chosen)} is no torch dtype; pass one, or None.")
    placements = given.placements
    if isinstance(placements, (list, Iterator)):
        placements = tuple(placements)
    if _stays_on_its_mesh(tensor, given.device_mesh, placements, given.into):
        spec, dtype = private.spec_of(tensor), given.forward_dtype or tensor.dtype
        source: Adapter = DTensorAdapter(spec)
        target: Adapter = DTensorAdapter(target_spec(spec, placements, dtype))
    else:
        if isinstance(tensor, DTensor) and not all(map(is_plain, tensor.placements)):
            tensor = tensor.redistribute(placements=_without_special_partials(tensor.placements))
        with without_modes(), _recording_failures(tensor, given.device_mesh):
            source, target = _ends(tensor, placements, given)
        dtype = given.forward_dtype or tensor.dtype
    backward_dtype = given.backward_dtype or tensor.dtype
    tracks = source.device_mesh and target.device_mesh and torch.is_grad_enabled()
    usage = _TRACKED if tracks and tensor.requires_grad else _UNTRACKED
    options = Options(topology, memory_limit, False, usage)
    return _Call(source, target, dtype, dtype, backward_dtype, given.async_op, options).run(tensor)


def _without_special_partials(placements: Iterable[Placement]) -> list[Placement]:
    """Replace masked, norm and bitwise partials, which only DTensor can reduce, by replicas."""
    return [placement if is_plain(placement) else Replicate() for placement in placements]


def _recording_failures(tensor: Any, device_mesh: Any) -> AbstractContextManager[None]:
    """Record an error in this rank's arguments, as the mesh's other ranks may start the move."""
    mesh = device_mesh or getattr(tensor, "device_mesh", None)
    if not isinstance(mesh, DeviceMesh) or not dist.is_initialized():
        return nullcontext()
    world = member_of(None)
    return world.recording_failures(mesh_of(mesh).ranks)


def _stays_on_its_mesh(tensor: Any, device_mesh: Any, placements: Any, into: type | None) -> bool:
    """Tell whether the input and the result are both DTensors on the same mesh."""
    if type(tensor) is not DTensor and (
        not isinstance(tensor, DTensor) or is_shard_tensor(type(tensor))
    ):
        return False
    if into not in (None, DTensor) or not isinstance(placements, (tuple, str)):
        return False
    return device_mesh is None or device_mesh == private.mesh_in(private.spec_of(tensor))


def _ends(tensor: Any, placements: Any, given: _Arguments) -> tuple[Adapter, Adapter]:
    """Return the source's and the target's adapter, for a move to another mesh or class."""
    if isinstance(placements, ShardingSpec):
        source = adapter_of(tensor, range(dist.get_world_size()))
        dtype = given.forward_dtype or tensor.dtype
        return source, _sharded_target(placements, tensor.size(), dtype)
    mesh = given.device_mesh
    source = adapter_of(tensor, () if mesh is None else mesh_of(mesh).ranks)
    into = given.into or (type(tensor) if isinstance(source, ShardTensorAdapter) else DTensor)
    dtype = given.forward_dtype or tensor.dtype
    target = _target(source.layout, mesh or source.device_mesh, placements, into, dtype)
    if isinstance(source, ShardTensorAdapter) and isinstance(target, ShardTensorAdapter):
        target = target.with_sizes_of(source)
    return source, target


@never_compiled
def distribute(
    tensor: Tensor | None,
    device_mesh: DeviceMesh,
    placements: Placements,
    src: int = 0,
    *,
    into: type[Tensor] = DTensor,
    topology: Topology | str | None = None,
    memory_limit: int | str | None = None,
) -> Tensor | None:
    """Scatter the whole tensor of global rank `src`, sending each rank only its shard.

    That rank and the mesh's ranks call this, and the others among them pass None. The result is
    a leaf, of class DTensor or ShardTensor, that requires grad if the tensor does. Any other rank
    that calls gets None.
    """
    world, src = member_of(None), whole_number(src, "The src")
    if src >= world.size:
        raise ShardplanError(f"The src is {src}, but there are {world.size} ranks; name one.")
    root = private.root_of(device_mesh) if isinstance(device_mesh, DeviceMesh) else device_mesh
    ranks, holds = sorted({src, *mesh_of(root).ranks}), world.rank == src
    if world.rank not in ranks:
        return None
    # The fake backend has no peers to ask, so there each rank describes the tensor it was given.
    known = [tensor] if holds or world.transport.is_fake else []

    def describe_tensor() -> ShardMetadata:
        return _metadata(known, f"Rank {src}'s tensor")

    with without_modes():
        held = handshake(ShardMetadata, describe_tensor, ranks, world)[src]
    (shape,), dtype = held.shapes, torch_dtype(str(held.dtype))
    source = Adapter(Layout(shape, Mesh([1], ranks=[src]), "R"))
    target = _target(source.layout, device_mesh, placements, into, dtype)
    device = torch.device("meta" if held.device_type == "meta" else device_mesh.device_type)
    local = (
        plain_data(tensor.detach()).to(device)
        if holds and tensor is not None
        else torch.empty(0, dtype=dtype, device=device)
    )
    options = Options(*checked_options(topology, memory_limit))
    moved = move_between(source, target, local, options).run(local)
    result: Tensor = target.wrap(
        moved.clone(memory_format=torch.contiguous_format) if moved is local else moved
    )
    return result.requires_grad_() if bool(held.requires_grad) else result


def _metadata(tensors: list[Any], what: str) -> ShardMetadata:
    """Describe the tensor to distribute, which may be a wrapper or have no data."""
    if not tensors or not isinstance(tensors[0], torch.Tensor) or isinstance(tensors[0], DTensor):
        return shard_metadata(tensors, what)
    (tensor,) = tensors
    like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    found = shard_metadata([tensor if tensor.layout != torch.strided else like], what)
    return found._replace(device_type=tensor.device.type, requires_grad=tensor.requires_grad)


def _sharded_target(sharding: Any, shape: torch.Size, dtype: torch.dtype) -> Adapter:
    try:
        metadata = sharding.build_metadata(shape, private.TensorProperties(dtype=dtype))
    except (ValueError, AssertionError, IndexError) as error:
        raise ShardplanError(
            f"The sharding spec does not fit shape {tuple(shape)} ({error}); correct its shards."
        ) from None
    # torch puts empty chunks past the end, and then refuses to build a tensor from them.
    for shard in metadata.shards_metadata:
        shard.shard_offsets = list(map(min, shard.shard_offsets, shape))
    return ShardedTensorAdapter(sharding, metadata)


def _target(
    source: Layout, device_mesh: DeviceMesh | None, placements: Any, into: type, dtype: torch.dtype
) -> Adapter:
    """Return the target's adapter. Raise before any data moves if its class cannot describe it."""
    if device_mesh is None or not isinstance(placements, str | Iterable):
        raise ShardplanError(
            f"The target is mesh {brief(device_mesh)} with placements {brief(placements)}; "
            "give a DeviceMesh and one placement for each of its axes."
        )
    text = placements if isinstance(placements, str) else ",".join(map(word_for, placements))
    layout = cached_layout(source.shape, mesh_of(device_mesh), text)
    if layout.mesh != mesh_of(device_mesh):
        raise ShardplanError(
            f"{brief(text)} needs another mesh than this DeviceMesh; give a placement for each of "
            "its axes."
        )
    if is_shard_tensor(into):
        adapter = ShardTensorAdapter(layout, device_mesh)
        adapter.placements()
        return adapter
    if into is not DTensor:
        raise ShardplanError(f"into={brief(into)} is neither DTensor nor ShardTensor; name one.")
    return DTensorAdapter(checked_spec(layout, device_mesh, dtype))


class _Call(NamedTuple):
    """One redistribution, with all that autograd needs to reverse it."""

    source: Adapter
    target: Adapter
    wire_dtype: torch.dtype
    result_dtype: torch.dtype
    backward_wire_dtype: torch.dtype
    async_op: bool
    options: Options

    def run(self, tensor: Any) -> Tensor:
        """Return the redistributed tensor, recorded for autograd if it needs a gradient."""
        # A ShardedTensor has no mesh, and carries no gradient.
        is_differentiable = self.source.device_mesh and self.target.device_mesh
        if is_differentiable and torch.is_grad_enabled() and tensor.requires_grad:
            return _run_with_autograd(tensor, self)
        return self.forward(tensor)

    def forward(self, tensor: Any) -> Tensor:
        source, target = self.source, self.target
        local = source.unwrap(tensor)
        if (
            isinstance(source, DTensorAdapter)
            and isinstance(target, DTensorAdapter)
            and source.device_mesh == target.device_mesh
        ):
            moved = _cast(self._within_mesh(local, source.spec, target.spec), self.result_dtype)
        else:
            moved = self._between_meshes(local)
        result: Tensor = target.wrap(moved)
        return result

    def _within_mesh(self, local: Tensor, current: DTensorSpec, wanted: DTensorSpec) -> Any:
        """Move a DTensor's local tensor. The result has DTensor's strides and aliasing."""
        if local.dtype != (wire := self.wire_dtype):
            local, current = local.to(wire), private.respecified(current, dtype=wire)
        if private.same_sharding(current, wanted):
            return local
        try:
            move = move_within_mesh(local, current, wanted, self.options)
        except UnsupportedMove:
            pass
        else:
            return move(local, current, wanted, async_op=self.async_op, is_explicit=True)
        # DTensor can do anything but make an axis partial, which is planned as between meshes.
        pairs = zip(current.placements, wanted.placements, strict=True)
        if all(old == new or not new.is_partial() for old, new in pairs):
            return move_by_dtensor(local, current, wanted, async_op=self.async_op)
        if not all(map(is_plain, current.placements)):
            reduced = private.respecified(current, _without_special_partials(current.placements))
            local, current = move_by_dtensor(local, current, reduced), reduced
        return move_between(DTensorAdapter(current), self.target, local, self.options).run(local)

    def _between_meshes(self, local: Any) -> Any:
        """Move shards to another mesh or tensor class. The results are contiguous."""
        if not isinstance(self.source, ShardedTensorAdapter):
            local = _cast(local, self.wire_dtype)
        elif local:
            local = [_cast(shard, self.wire_dtype) for shard in local]
        else:
            local = torch.empty(0, dtype=self.wire_dtype, device=self.source.receiving_device())
        move = move_between(self.source, self.target, local, self.options)
        moved = move.run(local, self.async_op and isinstance(self.target, DTensorAdapter))
        return moved if isinstance(moved, list) else _cast(moved, self.result_dtype).contiguous()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class _Redistribute(torch.autograd.Function):
    """The autograd node of `redistribute`. Its backward pass is another redistribution."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, call: _Call) -> Tensor:
        ctx.call, ctx.dtype = call, tensor.dtype
        return call.forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        call: _Call = ctx.call
        also = call.source.layout.ranks if is_shard_tensor(type(gradient)) else ()
        arrived = adapter_of(gradient, also)
        target = _gradient_target(call.source, arrived)
        dtypes = call.backward_wire_dtype, ctx.dtype, call.wire_dtype
        options = call.options._replace(usage=_BACKWARD)
        return _Call(arrived, target, *dtypes, False, options).run(gradient), None


_run_with_autograd: Callable[[Tensor, _Call], Tensor] = _Redistribute.apply


def _gradient_target(source: Adapter, arrived: Adapter) -> Adapter:
    """Return where an input's gradient goes: to the input's layout, with partial axes replicated.

    An axis stays partial if the gradient has arrived partial on it, with the same operation.
    """
    assert source.device_mesh and arrived.device_mesh
    placements = source.placements()
    axes = [axis for axis, placement in enumerate(placements) if placement.is_partial()]
    if axes and same_grid(mesh_of(source.device_mesh), mesh_of(arrived.device_mesh)):
        axes = [axis for axis in axes if placements[axis] != arrived.placements()[axis]]
    return source.for_gradient(axes, arrived)
