"""A copy, in host memory, of a vLLM rank's weights as its loader expects them.

After loading, vLLM may repack or quantise a layer's weights for its kernels. So a version is pulled
into this copy, and then goes through vLLM's own layer-by-layer reload.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.meta import (
    SKIP_TENSORS,
    materialize_meta_tensor,
    to_meta_tensor,
)
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from ..ir.errors import ShardplanError
from ..pytorch.private.modules import non_persistent_buffers, tensor_tables
from ..transfer.entries import Unwritten


class _Staged(NamedTuple):
    layer: Any
    table: dict[str, Any]
    """The layer's parameters, or its buffers."""
    name: str
    copy: Tensor


class Staging:
    def __init__(self, model: Any, model_config: Any) -> None:
        self._model, self._config = model, model_config
        self._staged: list[_Staged] = []
        self._loaded: set[int] = set()
        tied: dict[int, Tensor] = {}
        for layer in model.modules():
            for table, name, meta in _loadable(layer):
                own = table.get(name)
                if id(key := meta if own is None else own) not in tied:
                    with torch.device("cpu"), torch.inference_mode(False):
                        copy = materialize_meta_tensor(meta)
                    tied[id(key)] = restore_layer_refs(copy, layer)
                    # A loader may read a buffer, such as the map of this rank's experts.
                    is_buffer = table is tensor_tables(layer)[1]
                    keeps = is_buffer and own is not None and own.shape == meta.shape
                    copy.data.copy_(own if keeps else 0)
                self._staged.append(_Staged(layer, table, name, tied[id(key)]))

    def named_parameters(self, remove_duplicate: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield the copy of each parameter, all of which a pull must fill, by the model's names."""
        prefixes = {id(layer): name for name, layer in self._model.named_modules()}
        for layer, table, name, copy in self._staged:
            if table is tensor_tables(layer)[0]:
                yield f"{prefixes[id(layer)]}.{name}".removeprefix("."), copy

    def load_weights(self, pairs: Iterable[tuple[str, Tensor]]) -> Any:
        """Run the model's own loader on the copy."""
        before = [(one.table, dict(one.table)) for one in self._staged]
        try:
            for _, table, name, copy in self._staged:
                table[name] = copy
            names = self._model.load_weights(pairs)
            copies = dict(self._model.named_parameters(remove_duplicate=False))
            # A model that does not say what it has loaded is taken to load every parameter.
            loaded = list(copies if names is None else names)
            copies |= self._model.named_buffers(remove_duplicate=False)
            self._loaded |= {id(copies[name]) for name in loaded if name in copies}
        finally:
            for table, tensors in before:
                table.clear()
                table.update(tensors)
        return names

    def _kept_layers(self, kept: Collection[Unwritten]) -> set[int]:
        """Return the layers that a pull has left alone. vLLM cannot reload just a part of one."""
        copies = dict(self.named_parameters())
        is_partial = {
            id(copies[name]): one.is_partly_written
            for one in kept
            for name in one.names
            if name in copies
        }
        layers = {id(one.layer) for one in self._staged if id(one.copy) in is_partial}
        for layer, table, _, copy in self._staged:
            is_parameter = table is tensor_tables(layer)[0]
            if id(layer) in layers and is_parameter and is_partial.get(id(copy), True):
                name = next(name for name, one in copies.items() if one is copy)
                raise ShardplanError(
                    f"The source fills only a part of the layer of {name!r}, and vLLM reloads "
                    "whole layers; publish the rest, or set in_place."
                )
        return layers

    @torch.no_grad()
    def apply(self, kept: Collection[Unwritten]) -> None:
        """Have vLLM process each layer's new weights, and copy them into its kernels' memory."""
        skipped = self._kept_layers(kept)
        loaded = [
            one
            for one in self._staged
            if id(one.copy) in self._loaded and id(one.layer) not in skipped
        ]
        for _, table, name, copy in loaded:
            if name in SKIP_TENSORS:  # which the reload leaves where they are
                table[name].data.copy_(copy.data)
        layerwise.initialize_layerwise_reload(self._model)
        for layer, table, name, copy in loaded:
            if name not in SKIP_TENSORS:
                tensor = table[name]
                sharding = tensor.weight_loader
                # The copy is this rank's shard already, so the usual loader must not cut it again.
                tensor.weight_loader = _take_as_it_is
                layerwise.make_online_process_loader(layer, name)(tensor, copy.data)
                tensor.weight_loader = sharding
        layerwise.finalize_layerwise_reload(self._model, self._config)


def _loadable(layer: Any) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    """Yield a layer's parameters and persistent buffers as they were before any repacking."""
    recorded = layerwise.get_layerwise_info(layer).restore_metadata
    for table, metas in zip(tensor_tables(layer), recorded, strict=True):
        skipped = {n: to_meta_tensor(table[n]) for n in SKIP_TENSORS if table.get(n) is not None}
        for name, meta in (metas | skipped).items():
            if name not in non_persistent_buffers(layer):
                yield table, name, meta


def _take_as_it_is(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)
