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
    SKIP_LOAD_TENSORS,
    SKIP_TENSORS,
    to_meta_tensor,
)
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs

from ..ir.errors import ShardplanError
from ..pytorch.private.modules import non_persistent_buffers, tensor_tables
from ..transfer.entries import Unwritten
from ..types import Loader

_PLAIN_METHODS = "NoneType", "UnquantizedLinearMethod", "UnquantizedEmbeddingMethod"


class _Staged(NamedTuple):
    layer: Any
    table: dict[str, Any]
    """The layer's parameters, or its buffers."""
    name: str
    copy: Tensor


class Staging:
    """The copy for a model on a device. With no device it is never touched, and costs nothing."""

    def __init__(self, model: Any, loader: Loader, device: torch.device | None) -> None:
        self._model, self._loader = model, loader
        self._staged: list[_Staged] = []
        self._loaded: set[int] = set()
        self._derived: list[tuple[dict[str, Any], str, Tensor]] = []
        """The tensors that the loader's last call has computed and assigned."""
        self._device = device
        self.parameters: dict[str, Tensor] = {}
        """The copy of each parameter, by the model's names."""
        tied: dict[int, Tensor] = {}
        for prefix, layer in model.named_modules():
            if device and device.type == "cpu":
                _prepack_at_every_reload(getattr(layer, "quant_method", None))
            for table, name, meta in _loadable(layer):
                own, is_buffer = table.get(name), table is tensor_tables(layer)[1]
                if id(key := meta if own is None else own) not in tied:
                    tied[id(key)] = copy = _on_the_host(meta, layer, device)
                    # A loader may read a buffer, such as the map of this rank's experts.
                    if is_buffer and own is not None and own.shape == meta.shape:
                        copy.data.copy_(own)
                self._staged.append(_Staged(layer, table, name, tied[id(key)]))
                if not is_buffer:
                    self.parameters[f"{prefix}.{name}".removeprefix(".")] = tied[id(key)]

    def load_weights(self, pairs: Iterable[tuple[str, Tensor]]) -> Any:
        """Run the model's own loader on the copy."""
        tables = (
            own for layer in self._model.modules() for own in (*tensor_tables(layer), vars(layer))
        )
        before, staged = (
            [(table, dict(table)) for table in tables],
            {id(one.copy) for one in self._staged},
        )
        try:
            for _, table, name, copy in self._staged:
                table[name] = copy
            names: Any = self._loader(pairs)
            copies = dict(self._model.named_parameters(remove_duplicate=False))
            # A model that does not say what it has loaded is taken to load every parameter.
            loaded = list(copies if names is None else names)
            copies |= self._model.named_buffers(remove_duplicate=False)
            self._loaded |= {id(copies[name]) for name in loaded if name in copies}
        finally:
            self._derived = []
            for table, old in before:
                for name, new in list(table.items()):
                    if isinstance(new, Tensor) and new is not old.get(name):
                        if id(new) not in staged and not new.is_meta:
                            self._derived.append((table, name, new))
                        if name in old:
                            table[name] = old[name]
                        else:
                            del table[name]
        return names

    def kept_layers(self, kept: Collection[Unwritten]) -> set[int]:
        """Return the layers that a pull has left alone. vLLM cannot reload just a part of one."""
        copies = self.parameters
        is_partial = {
            id(copies[name]): one.is_partly_written
            for one in kept
            for name in one.names
            if name in copies and not is_padding(copies[name], one)
        }
        layers = {id(one.layer) for one in self._staged if id(one.copy) in is_partial}
        for layer, table, _, copy in self._staged:
            is_parameter = table is tensor_tables(layer)[0]
            if id(layer) in layers and is_parameter and is_partial.get(id(copy), True):
                name = next(name for name, one in copies.items() if one is copy)
                raise ShardplanError(
                    f"The source fills only a part of the layer of {name!r}, and vLLM reloads "
                    "whole layers; publish the rest of it."
                )
        return layers

    @torch.no_grad()
    def apply(self, model_config: Any, kept: Collection[Unwritten]) -> None:
        """Have vLLM process each layer's new weights, and copy them into its kernels' memory."""
        skipped = self.kept_layers(kept)
        loaded = [
            one
            for one in self._staged
            if id(one.copy) in self._loaded and id(one.layer) not in skipped
        ]
        sharding: list[tuple[Any, Any]] = []
        layerwise.initialize_layerwise_reload(self._model)
        try:
            # The copy is this rank's shard already, so no loader may cut it again. vLLM calls the
            # loaders once it has a whole layer, or else at the end, so they are put back only then.
            for layer, table, name, _ in loaded:
                if name not in SKIP_LOAD_TENSORS:
                    sharding.append((table[name], _unwrapped(table[name].weight_loader)))
                    table[name].weight_loader = _take_as_it_is
                    table[name].weight_loader = layerwise.make_online_process_loader(layer, name)
            for _, table, name, copy in loaded:
                if name in SKIP_TENSORS:  # which the reload leaves where they are
                    table[name].data.copy_(copy.data)
            for layer, table, name, copy in loaded:
                if name not in SKIP_LOAD_TENSORS and layerwise.get_layerwise_info(layer).can_load():
                    table[name].weight_loader(table[name], copy.data)
        except BaseException:
            for layer in self._model.modules():  # so that vLLM just gives these their tensors back
                layerwise.get_layerwise_info(layer).load_numel = 0
            raise
        finally:
            try:
                layerwise.finalize_layerwise_reload(self._model, model_config)
            finally:
                for tensor, loader in reversed(sharding):
                    tensor.weight_loader = loader
        for table, name, new in self._derived:
            if _form(table.get(name)) == _form(new):  # a CUDA graph may have its address
                table[name].data.copy_(new)
            else:
                table[name] = new.to(self._device)


def is_padding(parameter: Tensor, kept: Unwritten) -> bool:
    """Tell whether a part with no source may be padding, which a reload fills with zeros."""
    return kept.is_partly_written and getattr(parameter, "fill_on_reload", False)


def _prepack_at_every_reload(method: Any) -> None:
    """Mend vLLM on a CPU, which prepacks experts only when it builds their kernel."""

    def process(layer: Any) -> None:
        method.moe_kernel = None  # no graph has captured it
        type(method).process_weights_after_loading(method, layer)

    if type(method).__name__ == "UnquantizedFusedMoEMethod":
        method.process_weights_after_loading = process


def _on_the_host(meta: Tensor, layer: Any, device: torch.device | None) -> Tensor:
    with torch.device("cpu"), torch.inference_mode(False):
        is_pinned = bool(device and device.type == "cuda")
        form = {"dtype": meta.dtype, "pin_memory": is_pinned}
        copy: Any = torch.empty_strided(meta.shape, meta.stride(), **form)  # type: ignore[arg-type]
    copy.__class__, copy.__dict__ = type(meta), vars(meta).copy()
    restore_layer_refs(copy, layer)
    if device:
        copy.data.zero_()
    if hasattr(copy, "weight_loader"):
        copy.weight_loader = _unwrapped(copy.weight_loader)
    return copy  # type: ignore[no-any-return]


def _unwrapped(loader: Any) -> Any:
    """Return a tensor's own loader. A reload leaves its wrapper around it."""
    while getattr(loader, "__name__", "") == "online_process_loader":
        loader = loader.__wrapped__
    return loader


def first_processed_layer(model: Any) -> str | None:
    """Name a layer whose weights vLLM may repack, or derive others from, once they are loaded."""
    for prefix, layer in model.named_modules():
        method = type(getattr(layer, "quant_method", None)).__name__
        has_a_hook = hasattr(layer, "process_weights_after_loading")
        is_plain = method in _PLAIN_METHODS and (
            type(layer).__name__ == "Attention" or not has_a_hook
        )
        if not is_plain or any(
            _form(table.get(n)) != _form(meta) for table, n, meta in _loadable(layer)
        ):
            return str(prefix or type(layer).__name__)
    return None


def _form(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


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
