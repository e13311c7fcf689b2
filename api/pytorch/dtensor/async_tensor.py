"""The local tensor of an asynchronous redistribute."""

import copy
from typing import Any

import torch

from ...executor import Handle
from ..private import dispatch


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
