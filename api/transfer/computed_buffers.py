"""Gives values to the non-persistent buffers of a transformers model built on the meta device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ..pytorch.private import transformers
from ..pytorch.private.modules import non_persistent_buffers, tensor_tables
from .modules import named_parts, outline_of


class ComputedBuffers:
    """The buffers that `from_pretrained` would compute for a module, and that it has yet to get.

    Those are on the meta device, or hold whatever `to_empty()` has left in them.
    """

    def __init__(self, module: nn.Module, is_kept: Callable[[str], bool]) -> None:
        self._module = module
        self._places = {n: (part, key) for n, part, key in _unset(module) if not is_kept(n)}
        self.values: dict[str, Tensor] = {}
        if self._places:
            # Two runs from other starting values show what the model's own rules really write.
            first, second = self._initialized(0), self._initialized(1)
            same = (n for n, one in first.items() if not one.is_meta and one.equal(second[n]))
            self.values = {name: first[name] for name in same}

    def _initialized(self, start: int) -> dict[str, Tensor]:
        outline = outline_of(self._module)
        for name, (_, key) in self._places.items():
            table = tensor_tables(outline.get_submodule(name.rpartition(".")[0]))[1]
            table[key] = torch.full_like(table[key], start, device="cpu")
        with torch.no_grad(), torch.random.fork_rng([]), torch.device("cpu"):
            transformers.initialize(outline)
        return {name: outline.get_buffer(name) for name in self._places}

    @torch.inference_mode(False)
    def install(self) -> None:
        """Put the values in the module, once. A meta buffer goes where the module computes."""
        for name, value in self.values.items():
            owner, key = self._places[name]
            device = tensor_tables(owner)[1][key].device
            if device.type == "meta":
                like = next((one for one in self._module.parameters() if not one.is_meta), value)
                device = (
                    like.device_mesh.device_type if hasattr(like, "device_mesh") else like.device
                )
            tensor_tables(owner)[1][key] = buffer = value.to(device, copy=True)
            transformers.mark_as_initialized(buffer)
        self.values = {}


def _unset(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the name, owner and key of each buffer to which transformers has given no values."""
    models: tuple[str, ...] = ()
    for prefix, part in named_parts(module):
        models += (prefix,) if transformers.is_model(part) else ()
        for key in sorted(non_persistent_buffers(part)) if prefix.startswith(models) else ():
            buffer = tensor_tables(part)[1].get(key)
            is_set = transformers.is_initialized(part) or transformers.is_initialized(buffer)
            if buffer is not None and (buffer.is_meta or not is_set):
                yield prefix + key, part, key
