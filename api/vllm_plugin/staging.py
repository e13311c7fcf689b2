"""A copy, in host memory, of a vLLM rank's parameters as its loader expects them.

After loading, vLLM may repack or quantise a layer's weights for its kernels. So a version is pulled
into this copy, and then goes through vLLM's own layer-by-layer reload.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.meta import materialize_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs


class Staging:
    def __init__(self, model: Any, model_config: Any) -> None:
        self._model, self._config = model, model_config
        self._staged: list[tuple[Any, str, Tensor]] = []
        """Each layer, the name of one of its parameters, and the copy of that."""
        self._loaded: set[int] = set()
        tied: dict[int, Tensor] = {}
        for layer in model.modules():
            parameters, _ = layerwise.get_layerwise_info(layer).restore_metadata
            for name, meta in parameters.items():
                own = getattr(layer, name, None)
                if id(key := meta if own is None else own) not in tied:
                    with torch.device("cpu"), torch.inference_mode(False):
                        copy = materialize_meta_tensor(meta)
                    tied[id(key)] = restore_layer_refs(copy, layer)
                    copy.data.zero_()
                self._staged.append((layer, name, tied[id(key)]))

    def load_weights(self, pairs: Iterable[tuple[str, Tensor]]) -> None:
        """Run the model's own loader on the copy."""
        before = [(layer, dict(layer._parameters)) for layer, _, _ in self._staged]
        try:
            for layer, name, copy in self._staged:
                layer._parameters[name] = copy
            names = self._model.load_weights(pairs)
            copies = dict(self._model.named_parameters(remove_duplicate=False))
            # A model that does not say what it has loaded is taken to load everything.
            self._loaded |= {
                id(copies[n]) for n in (copies if names is None else names) if n in copies
            }
        finally:
            for layer, parameters in before:
                layer._parameters.clear()
                layer._parameters.update(parameters)

    @torch.no_grad()
    def apply(self) -> None:
        """Have vLLM process each layer's new weights, and copy them into its kernels' memory."""
        layerwise.initialize_layerwise_reload(self._model)
        for layer, name, copy in self._staged:
            if id(copy) in self._loaded:
                parameter = getattr(layer, name)
                sharding = parameter.weight_loader
                # The copy is this rank's shard already, so the usual loader must not cut it again.
                parameter.weight_loader = _take_as_it_is
                layerwise.make_online_process_loader(layer, name)(parameter, copy.data)
                parameter.weight_loader = sharding
        layerwise.finalize_layerwise_reload(self._model, self._config)


def _take_as_it_is(param: Tensor, loaded_weight: Tensor) -> None:
    param.data.copy_(loaded_weight)
