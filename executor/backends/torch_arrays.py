"""The local half of a backend, on torch tensors of any device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ...ir.dtypes import Reduction
from ..libraries import Library, tensors
from ..libraries.tensors import empty, from_numpy, torch_dtype
from ..program import Allocation, View
from ..run import Backend, Lane, Scratch
from .pool import Pool

TORCH_OPS: dict[Reduction, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
# Other devices have torch's caching allocator, which also knows when a stream is done with a block.
host_pool: Pool[torch.Tensor] = Pool()


# What torch.inference_mode() enters, without its four calls in Python.
_ON_THE_HOST = Lane(partial(torch._C._InferenceMode, True))
# Common dtypes, which torch's fused copy takes. One strided piece would unfuse a whole list.
_FUSED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def _on_this_stream(device: torch.device, shards: Sequence[torch.Tensor]) -> Lane:
    """All of a run, its scratch too, stays on the device and the stream that it starts on."""
    streams = torch.get_device_module(device)
    own = streams.current_stream(device)

    @contextmanager
    def entered() -> Iterator[None]:
        with streams.device(device), streams.stream(own), torch.inference_mode():
            yield

    def hand_over() -> None:
        if (theirs := streams.current_stream(device)) != own:
            theirs.wait_stream(own)
            for shard in shards:
                shard.record_stream(theirs)

    return Lane(entered, hand_over)


class TorchArrays(Backend[torch.Tensor]):
    def __init__(self, device: torch.device) -> None:
        self.device, self.on_host = device, device.type == "cpu"

    def lane(self, shards: Sequence[torch.Tensor]) -> Lane:
        return _ON_THE_HOST if self.on_host else _on_this_stream(self.device, shards)

    def adopt(self, shards: list[Any], library: Library) -> list[torch.Tensor]:
        return shards if library is tensors else list(map(from_numpy, shards))

    def borrow(self, size: int) -> Scratch[torch.Tensor]:
        if self.on_host:
            return host_pool.take(size, self._bytes)
        return Scratch(self._bytes(size), size)

    def _bytes(self, size: int) -> torch.Tensor:
        return empty((size,), "uint8", self.device)

    def give_back(self, scratch: Scratch[torch.Tensor]) -> None:
        if self.on_host:
            host_pool.give_back(scratch)

    def region(self, scratch: torch.Tensor, region: Allocation) -> torch.Tensor:
        return scratch[region.start : region.stop].view(torch_dtype(region.dtype.name))

    def view(self, memory: torch.Tensor, view: View) -> torch.Tensor:
        return memory.as_strided(view.shape, view.strides, memory.storage_offset() + view.offset)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def copy_all(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        """On a GPU, contiguous pieces of like dtypes share one launch."""
        if self.on_host:
            torch._foreach_copy_(list(targets), list(sources))
            return
        alike: dict[tuple[torch.dtype, torch.dtype], list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for pair in zip(targets, sources, strict=True):
            target, source = pair
            if all(t.dtype in _FUSED and t.is_contiguous() for t in pair):
                alike.setdefault((target.dtype, source.dtype), []).append(pair)
            else:
                target.copy_(source)
        for pairs in alike.values():
            torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])

    def fill(self, target: torch.Tensor, value: float) -> None:
        target.fill_(value)

    def scale(self, target: torch.Tensor, source: torch.Tensor, by: float, divide: bool) -> None:
        (torch.div if divide else torch.mul)(source, float(by), out=target)

    def combine(
        self, target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, op: Reduction
    ) -> None:
        TORCH_OPS[op](left, right, out=target)
