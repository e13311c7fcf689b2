"""Reads and writes tensor subclasses that wrap their data, through their own operators."""

import torch

from .private import dispatch


def is_wrapper(value: object) -> bool:
    """Tell whether a value is a tensor subclass whose data can be reached only by its operators.

    A compiler's tensors and asynchronous results do not count, as they stand for plain tensors.
    """
    if not isinstance(value, torch.Tensor) or isinstance(value, dispatch.TRACING_TENSORS):
        return False
    if type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    return not hasattr(value, "trigger_wait") or is_wrapper(getattr(value, "elem", None))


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
