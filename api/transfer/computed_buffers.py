"""Gives values to the non-persistent buffers of a transformers model built on the meta device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from ..pytorch.private import transformers
from ..pytorch.private.modules import non_persistent_buffers, tensor_tables, version_of
from .modules import named_parts, outline_of

_HAS_VALUES, _HUGE = "_shardplan_has_buffers", 1e15


class ComputedBuffers:
    """The buffers that `from_pretrained` would compute for a module, and that it has yet to get.

    Those are on the meta device, or hold whatever `to_empty()` has left in them.
    """

    def __init__(self, module: nn.Module, prefix: str, is_kept: Callable[[str], bool]) -> None:
        self._module = module
        buffers = list(_non_persistent(module))
        self._owners = [part for _, part, _ in buffers]
        # Beside meta parameters, a real buffer is one that the caller has set.
        has_memory = bool(buffers) and not any(one.is_meta for one in module.parameters())
        self._places = {
            name: (part, key)
            for name, part, key in buffers
            if not is_kept(prefix + name)
            and _is_unset(part, tensor_tables(part)[1][key], has_memory)
        }
        self.names = [name for name, _, _ in buffers]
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
            tensor_tables(owner)[1][key] = value.to(device, copy=True)
        for owner in self._owners:
            setattr(owner, _HAS_VALUES, True)
        self.values, self._owners = {}, []


def _non_persistent(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the name, the owner and the key of each such buffer in a transformers model."""
    models: tuple[str, ...] = ()
    for prefix, part in named_parts(module):
        models += (prefix,) if transformers.is_model(part) else ()
        for key in sorted(non_persistent_buffers(part)) if prefix.startswith(models) else ():
            if tensor_tables(part)[1].get(key) is not None:
                yield prefix + key, part, key


def _is_unset(owner: nn.Module, buffer: Tensor, has_memory: bool) -> bool:
    """Tell whether a buffer is on the meta device, or holds what `to_empty()` has left."""
    if buffer.is_meta:
        return True
    if version_of(buffer) or not buffer.numel():  # something has written to it
        return False
    if not (transformers.is_initialized(owner) or hasattr(owner, _HAS_VALUES)) and has_memory:
        return True
    if not buffer.is_floating_point():
        return not buffer.any()
    # Its module has had values, so only what no model computes shows that they are gone.
    sizes = buffer.float().abs()
    return bool(~sizes.any() | (~(sizes < _HUGE) | ((sizes > 0) & (sizes < 1 / _HUGE))).any())
