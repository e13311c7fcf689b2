"""Reads and writes tensor subclasses that wrap their data, through their own operators."""

import torch

from .private import dtensor as private


def is_wrapper(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not private.is_plain_data(value)


@torch.no_grad()
def write_into(target: torch.Tensor, values: torch.Tensor) -> None:
    target.copy_(values)


def plain_data(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor itself, or a plain copy of a wrapper's values."""
    if type(tensor) is torch.Tensor or not is_wrapper(tensor):
        return tensor
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    write_into(plain, tensor)
    return plain
