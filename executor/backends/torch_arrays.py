"""The local half of a backend, on torch tensors of any device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from ...ir.dtypes import Reduction
from ..footprints import Footprint
from ..libraries.tensors import from_numpy, torch_dtype
from ..program import Region, View
from ..run import Backend
from .pool import Pool

TORCH_OPS: dict[Reduction, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
# Other devices have torch's caching allocator, which also knows when a stream is done with a block.
host_pool: Pool[torch.Tensor] = Pool()


class TorchArrays(Backend[torch.Tensor]):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def unguarded(self) -> AbstractContextManager[object]:
        return torch.inference_mode()

    def adopt(self, array: Any, footprint: Footprint) -> torch.Tensor:
        return array if isinstance(array, torch.Tensor) else from_numpy(array)

    def borrow(self, size: int) -> torch.Tensor:
        block = host_pool.take(size) if self.device.type == "cpu" else None
        return torch.empty(size, dtype=torch.uint8, device=self.device) if block is None else block

    def give_back(self, scratch: torch.Tensor) -> None:
        if scratch.is_cpu:
            host_pool.give_back(scratch)

    def region(self, scratch: torch.Tensor, region: Region) -> torch.Tensor:
        if region.start == region.stop:
            return scratch
        return scratch[region.start : region.stop].view(torch_dtype(region.dtype.name))

    def view(self, memory: torch.Tensor, view: View) -> torch.Tensor:
        return memory.as_strided(view.shape, view.strides, memory.storage_offset() + view.offset)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source)

    def copy_all(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    def fill(self, target: torch.Tensor, value: float) -> None:
        target.fill_(value)

    def scale(self, target: torch.Tensor, source: torch.Tensor, by: float, divide: bool) -> None:
        (torch.div if divide else torch.mul)(source, float(by), out=target)

    def combine(
        self, target: torch.Tensor, left: torch.Tensor, right: torch.Tensor, op: Reduction
    ) -> None:
        TORCH_OPS[op](left, right, out=target)
