"""redistribute and distribute: plans on whole tensors, with gradients."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from ...compiling import never_compiled
from ...executor import handshake, member_of
from ...executor.arrays.torch import torch_dtype
from ...ir.errors import ShardplanError, brief, whole_number
from ...ir.layout.layout import Layout
from ...ir.layout.mesh import Mesh
from ...ir.topology import Topology
from ...planner import checked_options
from ...shards import ShardMetadata, shard_metadata
from ..private import dtensor as private
from ..traced import is_watched, unwatched
from ..wrappers import plain_data
from .adapters import (
    Adapter,
    DTensorAdapter,
    ShardTensorAdapter,
    adapter_of,
    is_shard_tensor,
    sharded_adapter,
)
from .kept_sizes import keeping_sizes
from .moves import Options, redistribution_between
from .same_mesh import on_its_mesh
from .specs import cached_layout, is_plain, mesh_of, whole_mesh, word_for


def redistribute(
    tensor: Any,
    device_mesh: DeviceMesh | None = None,
    placements: Any = None,
    *,
    async_op: bool = False,
    forward_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    into: type | None = None,
    topology: Topology | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """As DTensor.redistribute, but to any mesh and any placements, by the cheapest plan.

    `tensor` is a DTensor, a ShardTensor or a ShardedTensor. `placements` are torch's, or our
    notation, or a ShardingSpec for a ShardedTensor result. `into` is DTensor or ShardTensor, and
    defaults to the input's class. The ranks of both meshes call this.
    """
    if torch.compiler.is_dynamo_compiling():
        from ..in_graph import in_graph

        listed = (
            placements if isinstance(placements, str) or placements is None else tuple(placements)
        )
        # Dynamo makes an int symbolic once it has changed, and this fixes it again.
        limit = operator.index(memory_limit) if isinstance(memory_limit, int) else memory_limit
        given = forward_dtype, backward_dtype, into, topology, limit
        return in_graph(_redistribute, tensor, device_mesh, listed, False, *given)
    chosen = forward_dtype, backward_dtype, into, topology, memory_limit
    return _redistribute(tensor, device_mesh, placements, async_op, *chosen)


def _redistribute(
    tensor: Any,
    device_mesh: DeviceMesh | None,
    placements: Any,
    async_op: bool,
    forward_dtype: torch.dtype | None,
    backward_dtype: torch.dtype | None,
    into: type | None,
    topology: Topology | None,
    memory_limit: int | str | None,
) -> Any:
    options = Options(*checked_options(topology, memory_limit))
    for chosen in (forward_dtype, backward_dtype):
        if not isinstance(chosen, torch.dtype | None):
            raise ShardplanError(f"The dtype {brief(chosen)} is no torch dtype; pass one, or None.")
    if isinstance(placements, Iterator):
        placements = tuple(placements)
    if _stays_on_its_mesh(tensor, device_mesh, placements, into):
        own, listed = tensor.dtype, placements if isinstance(placements, str) else tuple(placements)
        dtypes = forward_dtype or own, forward_dtype or own, backward_dtype or own
        return on_its_mesh(tensor, listed, dtypes, async_op, options)
    if isinstance(tensor, DTensor) and not all(map(is_plain, tensor.placements)):
        # Only DTensor knows how to reduce its masked and norm partials.
        plain = [p if is_plain(p) else Replicate() for p in tensor.placements]
        tensor = tensor.redistribute(placements=plain)
    with unwatched() if is_watched(None) else nullcontext(), _watching(tensor, device_mesh):
        source, target = _ends(tensor, device_mesh, placements, into, forward_dtype)
    dtype = forward_dtype or tensor.dtype
    call = _Call(source, target, dtype, dtype, backward_dtype or tensor.dtype, async_op, options)
    carries_gradients = source.device_mesh and not isinstance(placements, private.ShardingSpec)
    if carries_gradients and tensor.requires_grad and torch.is_grad_enabled():
        return _tracked(tensor, call)
    return call.run(tensor)


def _watching(tensor: Any, device_mesh: Any) -> AbstractContextManager[None]:
    """Record a bad argument, as the other ranks of the mesh may go ahead with the move."""
    mesh = device_mesh or getattr(tensor, "device_mesh", None)
    if not isinstance(mesh, DeviceMesh) or not dist.is_initialized():
        return nullcontext()
    world = member_of(None)
    return world.failed_calls.watching(mesh_of(mesh).ranks, world.transport)


def _stays_on_its_mesh(tensor: Any, device_mesh: Any, placements: Any, into: type | None) -> bool:
    """Tell whether a DTensor is to be a DTensor on the mesh that it has."""
    if type(tensor) is not DTensor and (
        not isinstance(tensor, DTensor) or is_shard_tensor(type(tensor))
    ):
        return False
    if into not in (None, DTensor) or not isinstance(placements, list | tuple | str):
        return False
    return device_mesh is None or device_mesh == private.mesh_in(private.spec_of(tensor))


def _ends(
    tensor: Any,
    device_mesh: DeviceMesh | None,
    placements: Any,
    into: type | None,
    forward_dtype: torch.dtype | None,
) -> tuple[Adapter, Adapter]:
    if isinstance(placements, private.ShardingSpec):
        source = adapter_of(tensor, range(dist.get_world_size()))
        target: Adapter = _sharded_target(placements, tensor.size(), forward_dtype or tensor.dtype)
    else:
        source = adapter_of(tensor, () if device_mesh is None else mesh_of(device_mesh).ranks)
        into = into or (type(tensor) if isinstance(source, ShardTensorAdapter) else DTensor)
        target = _target(
            source.layout, device_mesh or source.device_mesh, placements, into, tensor.dtype
        )
        if isinstance(source, ShardTensorAdapter) and isinstance(target, ShardTensorAdapter):
            target = keeping_sizes(source, target)
    return source, target


@never_compiled
def distribute(
    tensor: torch.Tensor | None,
    device_mesh: DeviceMesh,
    placements: Any,
    src: int = 0,
    *,
    into: type = DTensor,
    topology: Topology | None = None,
    memory_limit: int | str | None = None,
) -> Any:
    """Scatter the whole tensor of global rank `src`, sending each rank only its shard.

    That rank and the mesh's ranks call this, and the others among them pass None. The result is
    a leaf, of class DTensor or ShardTensor, that requires grad if the tensor does.
    """
    world, src = member_of(None), whole_number(src, "The src")
    if src >= world.size:
        raise ShardplanError(f"The src is {src}, but there are {world.size} ranks; name one.")
    with unwatched():
        ranks, holds = sorted({src, *mesh_of(whole_mesh(device_mesh)).ranks}), world.rank == src
    if world.rank not in ranks:
        return None
    # With no real peers, a rank can only go by the tensor that it has itself.
    own = [tensor] if holds or world.transport.is_fake else []

    def describe_tensor() -> ShardMetadata:
        return _metadata(own, f"Rank {src}'s tensor")

    with unwatched():
        held = handshake(ShardMetadata, describe_tensor, ranks, world)[src]
    (shape,), dtype = held.shapes, torch_dtype(str(held.dtype))
    source = Adapter(Layout(shape, Mesh([1], ranks=[src]), "R"))
    with unwatched():
        target = _target(source.layout, device_mesh, placements, into, dtype)
    device = torch.device("meta" if held.device_type == "meta" else device_mesh.device_type)
    local = (
        plain_data(tensor.detach()).to(device)
        if holds and tensor is not None
        else torch.empty(0, dtype=dtype, device=device)
    )
    options = Options(*checked_options(topology, memory_limit))
    moved = redistribution_between(source, target, local, options)(local)
    result = target.wrap(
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
            f"The sharding spec does not fit shape {tuple(shape)} ({error}); mend its shards."
        ) from None
    # torch puts empty chunks past the end, and then refuses to build a tensor from them.
    for shard in metadata.shards_metadata:
        shard.shard_offsets = list(map(min, shard.shard_offsets, shape))
    return sharded_adapter(sharding, metadata)


def _target(
    source: Layout, device_mesh: DeviceMesh | None, placements: Any, into: type, dtype: torch.dtype
) -> Adapter:
    """Adapt the target, and refuse what its class cannot describe before anything moves."""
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
    for_dtensor = DTensorAdapter(layout, device_mesh)
    for_dtensor.spec(dtype)
    return for_dtensor


class _Call(NamedTuple):
    """One redistribution of a whole tensor, as autograd keeps it for the backward pass."""

    source: Adapter
    target: Adapter
    wire_dtype: torch.dtype
    result_dtype: torch.dtype
    backward_dtype: torch.dtype
    async_op: bool
    options: Options

    def run(self, tensor: Any) -> Any:
        local = self.source.unwrap(tensor)
        if not isinstance(local, list):
            local = _cast(local, self.wire_dtype)
        elif local:
            local = [_cast(shard, self.wire_dtype) for shard in local]
        else:
            local = torch.empty(0, dtype=self.wire_dtype, device=_device_among(self.source))
        move = redistribution_between(self.source, self.target, local, self.options)
        moved = move(local, self.async_op and isinstance(self.target, DTensorAdapter))
        return self.target.wrap(
            moved if isinstance(moved, list) else _cast(moved, self.result_dtype).contiguous()
        )


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _device_among(adapter: Any) -> torch.device:
    """Return the device on which a rank with no shard of a ShardedTensor receives."""
    on_host = adapter.metadata.shards_metadata[0].placement.device().type == "cpu"
    return torch.device("cpu" if on_host else member_of(None).transport.on(None).device)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, call: _Call) -> Any:
        ctx.call, ctx.dtype = call, tensor.dtype
        return call.run(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        call: _Call = ctx.call
        with unwatched() if is_watched(None) else nullcontext():
            incoming = adapter_of(gradient, call.source.layout.ranks)
        home = call.source.for_gradient(incoming)
        back = _Call(
            incoming, home, call.backward_dtype, ctx.dtype, call.wire_dtype, False, call.options
        )
        return _tracked(gradient, back), None


_tracked: Callable[[Any, _Call], Any] = _Redistribute.apply
