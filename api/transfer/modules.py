"""Lists a module's tensors for a transfer."""

from itertools import chain
from typing import Any

import torch

from ..interop import torch_private as private
from ..ir.errors import ShardplanError, brief


def tensors_of(module: torch.nn.Module, side: str) -> dict[str, Any]:
    """Return a module's parameters and persistent buffers, by their names in its state dict."""
    for name, part in module.named_modules():
        if private.is_unsharded(part):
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
            if own.isdisjoint((id(value), id(getattr(value, "_base", None)))):
                raise ShardplanError(
                    f"The state dict of dst makes {brief(name)} anew, so writing to it would not "
                    "change the module; pass {name: tensor} with the module's own tensors."
                )
    return named
