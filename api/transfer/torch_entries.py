"""Entries for torch's modules, and for its tensors that come without a layout."""

import hashlib
from itertools import chain
from typing import Any

import torch

from ..ir.errors import ShardplanError, brief
from ..pytorch.dtensor.adapters import (
    Adapter,
    ShardTensorAdapter,
    adapter_of,
    is_distributed,
    is_shard_tensor,
)
from ..pytorch.private.modules import base_of, is_unsharded
from ..pytorch.traced import is_watched
from ..pytorch.wrappers import is_wrapper, plain_data, write_into
from .entries import Entry, layout_changed

_REMEDY = "pass (shard, layout), or call reshard() first if FSDP2 has unsharded it"
_SAMPLES = 64


class _TensorEntry(Entry):
    """An entry for a distributed tensor or, with no adapter, for a plain one that is whole."""

    def __init__(self, tensor: Any, adapter: Adapter | None, is_source: bool) -> None:
        self._adapter, self._is_source = adapter, is_source
        self._placed = _placed(tensor) if isinstance(adapter, ShardTensorAdapter) else None
        self.uses_global_ranks, self.is_whole = adapter is not None, adapter is None
        self.device_mesh = adapter and adapter.device_mesh
        where = adapter.layout if adapter else ((0,) * tensor.ndim, tuple(tensor.shape))
        super().__init__(where, tensor)
        self.is_staged = not is_source and is_wrapper(self.shards())
        self._staged = plain_data(self.shards()) if self.is_staged else None

    def shards(self) -> Any:
        return self._adapter.unwrap(self.value) if self._adapter else self.value

    def local(self) -> Any:
        local = super().local()
        return self._staged if self.is_staged else plain_data(local)

    def finish(self) -> None:
        if self._staged is not None:
            write_into(self.shards(), self._staged)

    def renewed(self, value: Any) -> Entry:
        adapter = self._adapter
        if adapter is None:
            if is_distributed(value) or not isinstance(value, torch.Tensor):
                raise layout_changed(type(value).__name__, "a whole tensor")
        elif isinstance(adapter, ShardTensorAdapter) and is_shard_tensor(type(value)):
            # Its layout would take a call between ranks, and its shard's shape is checked later.
            if (now := _placed(value)) != self._placed:
                raise layout_changed(now, self._placed)
        elif (adapter := adapter_of(value, remedy=_REMEDY)).layout != self.where:
            raise layout_changed(adapter.layout, self.where)
        return _TensorEntry(value, adapter, self._is_source)


def _placed(tensor: Any) -> tuple[Any, ...]:
    return tensor.placements, tensor.device_mesh, tensor.shape


def entry_of(tensor: Any, *, is_source: bool, in_module: bool) -> Entry:
    """Return a tensor's entry. As in torch's checkpoints, a module's plain ones are replicas."""
    if is_distributed(tensor) or not in_module:
        return _TensorEntry(tensor, adapter_of(tensor, remedy=_REMEDY), is_source)
    entry = _TensorEntry(tensor, None, is_source)
    if is_source and isinstance(tensor, torch.nn.Parameter) and not is_watched(tensor):
        entry.sample = _sample_of(entry.local())
    return entry


def _sample_of(tensor: torch.Tensor) -> str:
    """Hash evenly spaced elements. Shards that are taken for replicas would differ in those."""
    places = torch.arange(0, tensor.numel(), tensor.numel() // _SAMPLES + 1, device="cpu")
    index = torch.unravel_index(places, tensor.shape or (1,))
    raw = torch.atleast_1d(tensor.detach()).unsqueeze(-1).view(torch.uint8)
    return hashlib.sha256(raw[index].cpu().numpy().tobytes()).hexdigest()[:16]


def tensors_of(module: torch.nn.Module, side: str) -> dict[str, Any]:
    """Return a module's parameters and persistent buffers, by their names in its state dict."""
    for name, part in module.named_modules():
        if is_unsharded(part):
            which = f"The module {brief(name)} of {side}" if name else f"The module in {side}"
            raise ShardplanError(
                f"{which} has its FSDP2 parameters unsharded, as after a forward pass with no "
                "backward; call reshard() on it first."
            )
    state = module.state_dict(keep_vars=True)
    named = {name: value for name, value in state.items() if not name.endswith("_extra_state")}
    if side == "dst":
        own = set(map(id, chain(module.parameters(), module.buffers())))
        for name, value in named.items():
            if own.isdisjoint((id(value), id(base_of(value)))):
                raise ShardplanError(
                    f"The state dict of dst makes {brief(name)} anew, so writing to it would not "
                    "change the module; pass {name: tensor} with the module's own tensors."
                )
    return named
