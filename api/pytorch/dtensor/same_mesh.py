"""redistribute for a DTensor that stays on its mesh, with DTensor's strides and aliasing."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from ...executor import remember
from ..private import dtensor as private
from ..traced import unwatched
from .adapters import DTensorAdapter
from .mesh_moves import move_for
from .moves import Options, redistribution_between
from .specs import is_plain, layout_of_spec, target_spec

_MOST_SPECS = 4096
_targets: dict[Hashable, Any] = {}


def on_its_mesh(
    tensor: DTensor,
    placements: Any,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    async_op: bool,
    options: Options,
) -> Any:
    """`dtypes` are those in which values travel, of the result, and in which gradients travel."""
    wanted = _spec_for(private.spec_of(tensor), placements, dtypes[1])
    if tensor.requires_grad and torch.is_grad_enabled():
        return _tracked(tensor, wanted, dtypes, async_op, options)
    return _move(tensor, wanted, dtypes[0], async_op, options)


def _spec_for(current: Any, placements: Any, dtype: torch.dtype) -> Any:
    """Return the spec of the result. `placements` are the caller's, or else a spec."""
    if isinstance(placements, private.DTensorSpec):
        return placements
    # The spec keeps its mesh alive, and so the id its own.
    alike = id(current.mesh), placements, current.tensor_meta, dtype
    try:
        found = _targets.get(alike)
    except TypeError:  # a symbolic size has no hash
        with unwatched():
            return target_spec(current, placements, dtype)
    if found is None:
        with unwatched():
            found = remember(_targets, alike, target_spec(current, placements, dtype), _MOST_SPECS)
    return found


def _move(tensor: DTensor, wanted: Any, wire: torch.dtype, async_op: bool, options: Options) -> Any:
    current, local = private.spec_of(tensor), private.local_of(tensor)
    if local.dtype != wire:
        local, current = local.to(wire), private.respecified(current, dtype=wire)
    if current.placements != wanted.placements or current.shard_order != wanted.shard_order:
        move = move_for(local, current, wanted, options)
        if isinstance(move, str):
            local = _without_a_move(local, current, wanted, async_op, options)
        else:
            local = move(local, current, wanted, async_op=async_op, is_explicit=True)
    dtype = wanted.tensor_meta.dtype
    return private.make_dtensor(local if local.dtype == dtype else local.to(dtype), wanted)


def _without_a_move(local: Any, current: Any, wanted: Any, async_op: bool, options: Options) -> Any:
    """Let DTensor do what it can, and plan the rest as a move between two meshes."""
    pairs = list(zip(current.placements, wanted.placements, strict=True))
    if all(old == new or not new.is_partial() for old, new in pairs):
        return private.dtensor_redistribute_local(local, current, wanted, async_op=async_op)
    if not all(map(is_plain, current.placements)):
        plain = [p if is_plain(p) else Replicate() for p in current.placements]
        reduced = private.respecified(current, placements=plain)
        local, current = private.dtensor_redistribute_local(local, current, reduced), reduced
    with unwatched():
        ends = [
            DTensorAdapter(layout_of_spec(one), private.mesh_in(one)) for one in (current, wanted)
        ]
    return redistribution_between(ends[0], ends[1], local, options)(local)


def _home_of_gradient(current: Any, incoming: Sequence[Any]) -> Any:
    """Return where a gradient goes: partial axes replicated, unless it is partial alike."""
    pairs = zip(current.placements, incoming, strict=True)
    placements = tuple(Replicate() if a.is_partial() and a != b else a for a, b in pairs)
    if placements == current.placements:
        return current
    return private.respecified(current, placements=placements)


class _OnItsMesh(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Any, wanted: Any, dtypes: Any, async_op: bool, options: Options
    ) -> Any:
        ctx.home, ctx.options = private.spec_of(tensor), options
        ctx.dtypes = dtypes[2], tensor.dtype, dtypes[0]
        return _move(tensor, wanted, dtypes[0], async_op, options)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        arrived = private.spec_of(gradient)
        home = _home_of_gradient(ctx.home, arrived.placements)
        if home.tensor_meta.stride != arrived.tensor_meta.stride:
            home = private.respecified(home, stride=arrived.tensor_meta.stride)
        return on_its_mesh(gradient, home, ctx.dtypes, False, ctx.options), None, None, None, None


_tracked: Callable[..., Any] = _OnItsMesh.apply
