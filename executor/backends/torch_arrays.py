"""The local half of a backend, on torch tensors of any device."""

from collections.abc import Callable

import torch

from ...ir.dtypes import Reduction
from ..program import Region, View

TORCH_OPS: dict[Reduction, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
_MOST_IDLE_BLOCKS = 2
# Fresh host memory costs a page fault a page. Other devices have torch's caching allocator,
# which also knows when a stream is done with a block.
_idle_host_blocks: list[torch.Tensor] = []


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype


class TorchArrays:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def borrow(self, size: int) -> torch.Tensor:
        if self.device.type == "cpu" and size and _idle_host_blocks:
            block = _idle_host_blocks.pop()
            if len(block) >= size:
                return block
            del block
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def give_back(self, scratch: torch.Tensor) -> None:
        if scratch.is_cpu and len(scratch) and len(_idle_host_blocks) < _MOST_IDLE_BLOCKS:
            _idle_host_blocks.append(scratch)

    def region(self, scratch: torch.Tensor, region: Region) -> torch.Tensor:
        if region.start == region.stop:
            return scratch
        return scratch[region.start : region.stop].view(torch_dtype(region.dtype.name))

    def view(self, memory: torch.Tensor, view: View) -> torch.Tensor:
        return memory.as_strided(view.shape, view.strides, memory.storage_offset() + view.offset)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def fill(self, target: torch.Tensor, value: float) -> None:
        target.fill_(value)

    def scale(self, target: torch.Tensor, source: torch.Tensor, by: float, divide: bool) -> None:
        (torch.div if divide else torch.mul)(source, float(by), out=target)

    def combine(
        self, target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, op: Reduction
    ) -> None:
        TORCH_OPS[op](left, right, out=target)
