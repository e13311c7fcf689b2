"""Entries for torch tensors that come without a layout: distributed ones, and plain whole ones."""

from typing import Any

import torch

from ..ir.errors import ShardplanError
from ..pytorch.dtensor.adapters import (
    Adapter,
    ShardTensorAdapter,
    adapter_of,
    is_distributed,
    is_shard_tensor,
)
from ..pytorch.private.dispatch import no_torch_function
from ..pytorch.private.modules import base_of, storage_of
from ..pytorch.wrappers import is_wrapper, plain_data, write_into
from .entries import Entry, layout_changed


class _TensorEntry(Entry):
    """An entry for a distributed tensor or, with no adapter, for a plain one that is whole."""

    def __init__(
        self, tensor: Any, adapter: Adapter | None, is_source: bool, is_kept: bool
    ) -> None:
        self._adapter, self._is_source = adapter, is_source
        with no_torch_function():  # ShardedTensor refuses the attributes that it does not know
            base = base_of(tensor) if adapter and (is_kept or not is_source) else None
        self._base = base if is_distributed(base) else None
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
        if (
            self._base is not None
            and local.numel()
            and storage_of(self._base) is not storage_of(local)
        ):
            raise ShardplanError(
                "It looks like a view of a DTensor but does not share its memory, as a slice along "
                "a sharded dim is a gathered copy; pass views of the local tensor with their "
                "boxes, or as src a function that takes the slices anew."
            )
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
        elif (adapter := adapter_of(value)).layout != self.where:
            raise layout_changed(adapter.layout, self.where)
        return _TensorEntry(value, adapter, self._is_source, is_kept=False)


def _placed(tensor: Any) -> tuple[Any, ...]:
    return tensor.placements, tensor.device_mesh, tensor.shape


def entry_of(tensor: Any, *, is_source: bool, is_kept: bool) -> Entry:
    """Return a tensor's entry. If it `is_kept`, later runs use this very tensor again."""
    adapter = adapter_of(tensor) if is_distributed(tensor) else None
    return _TensorEntry(tensor, adapter, is_source, is_kept)
