"""Lists a module's tensors, and gives memory to those that are on the meta device."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.errors import ShardplanError, brief
from ..pytorch.private.modules import base_of, is_unsharded, tensor_tables
from .entries import Entry


def tensors_of(module: nn.Module, side: str) -> dict[str, Any]:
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


def unlisted_tensors(module: nn.Module, entries: Mapping[str, Entry]) -> Iterator[tuple[str, str]]:
    """Name what a module needs values for and its state dict lacks, each with the problem."""
    values = [entry.value for entry in entries.values()]
    listed = {id(tensor) for value in values for tensor in (value, base_of(value))}
    for name, parameter in module.named_parameters():
        if id(parameter) not in listed:
            yield (
                name,
                f"The parameter {brief(name)} is not in the state dict of dst; list it there",
            )
    for prefix, part in module.named_modules():
        for key, tensor in chain(part.named_buffers(recurse=False), vars(part).items()):
            if isinstance(tensor, Tensor) and tensor.is_meta and id(tensor) not in listed:
                name = f"{prefix}.{key}" if prefix else key
                advice = "set it first, on a real device"
                yield (
                    name,
                    f"{brief(name)} of dst is on the meta device and in no state dict; {advice}",
                )


def allocate(module: nn.Module, tensors: Iterable[Tensor], usual_device: Any) -> None:
    """Give some of a module's meta tensors memory, in place, so that tied ones stay tied.

    A DTensor goes to its mesh's device. Any other goes where the module's real parameters are, or
    to the default device if one is set, or else to `usual_device`.
    """
    default = torch.get_default_device()
    chosen = usual_device if default.type in ("cpu", "meta") else default
    plain_device = next((p.device for p in module.parameters() if not p.is_meta), chosen)
    with torch.no_grad(), torch.inference_mode(False):
        for tensor in tensors:
            owner = tensor if (base := base_of(tensor)) is None else base
            if owner.is_meta:
                mesh = getattr(owner, "device_mesh", None)
                new = torch.empty_like(owner, device=mesh.device_type if mesh else plain_device)
                if isinstance(owner, nn.Parameter):
                    new = nn.Parameter(new, owner.requires_grad)
                vars(new).update(vars(owner))
                _replace(module, owner, new)
    module.to()  # FSDP2 looks its parameters' memory up again after any conversion


def _replace(module: nn.Module, old: Tensor, new: Tensor) -> None:
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # something holds a weak reference to it, as an RNN does
        for part in module.modules():
            for table in tensor_tables(part):
                for name in [name for name, tensor in table.items() if tensor is old]:
                    setattr(part, name, new)
