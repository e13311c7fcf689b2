"""Tensor subclasses that wrap their data: reading and writing any of them, and our AsyncTensor."""

import copy
from typing import Any

import torch

from ..executor import Handle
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


class AsyncTensor(torch.Tensor):
    """The local tensor of an asynchronous redistribute. Any operation on it waits for the data."""

    handle: Handle[Any]
    __torch_function__ = dispatch.NO_TORCH_FUNCTION

    def __new__(cls, handle: Handle[Any], like: torch.Tensor) -> "AsyncTensor":
        wrapper: AsyncTensor = dispatch.make_wrapper(cls, like)
        wrapper.handle = handle
        return wrapper

    def trigger_wait(self) -> torch.Tensor:
        result: torch.Tensor = self.handle.wait()
        return result

    wait = trigger_wait

    def numpy(self, **options: Any) -> Any:
        return self.wait().numpy(**options)

    def tolist(self) -> Any:
        return self.wait().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wait().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(self.wait(), memo)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.wait())

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = dispatch.tree_map_only(cls, cls.trigger_wait, (args, kwargs or {}))
        return function(*args, **kwargs)
