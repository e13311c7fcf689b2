"""The interface of a reader, and the loop that runs a rank's reads on any reader."""

import ctypes
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ir.geometry.columns import Ints, ints
from ..arrays.library import copy_all
from ..arrays.torch import TORCH, torch_dtype
from ..lowering.reads import Read, run_lengths, strides_of
from ..transports.transport import Wait

Views = Mapping[int, Sequence[Tensor]]
"""For each tensor's index, the destination of each box that this rank holds of it."""


_WRITABLE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Landing(NamedTuple):
    """Where each piece of each tensor of a read is received. It keeps no memory alive."""

    addresses: Ints
    staged: Sequence[Sequence[int]]
    """The pieces, each with its tensor, that land in staging."""


class ReceiveBuffer:
    """The memory that receives one read: the destination itself where possible, or else staging.

    Staging has room for all of the read, ordered by piece and then by tensor. Without `views`, or
    unless it `may_be_direct`, all of the read goes there.
    """

    def __init__(
        self, read: Read, views: Views, staging: Tensor, *, may_be_direct: bool = True
    ) -> None:
        self.read, self.staging = read, staging
        self._views = [views[tensor] for tensor in read.tensors.tolist()] if views else []
        self._dtype = torch_dtype(read.dtype.name)
        # A GPU's memory is filled from staging, as it may be mapped anew between two runs.
        self.is_all_staged = read.is_packed or not (views and may_be_direct and staging.is_cpu)
        self.sizes: Ints = read.pieces.elements * read.dtype.size
        self.starts: Ints = (self.sizes.cumsum() - self.sizes) * len(read.tensors)
        """Each piece's first byte in staging."""

    @cached_property
    def landing(self) -> Landing:
        pieces, count = self.read.pieces, len(self.read.tensors)
        addresses = self.staging.data_ptr() + self.starts[:, None]
        addresses = addresses + self.sizes[:, None] * np.arange(count)
        if self.is_all_staged:
            return Landing(addresses, list(product(range(len(pieces.peer)), range(count))))
        fits = [
            [view.is_cpu and view.is_contiguous() and view.dtype == self._dtype for view in views]
            for views in self._views
        ]
        strides = strides_of(pieces.box_shape)
        is_flat = run_lengths(pieces.size, strides) == pieces.elements
        is_direct = np.array(fits).T[pieces.box] & is_flat[:, None]
        boxes = ints([[view.data_ptr() for view in views] for views in self._views]).T[pieces.box]
        skip = (pieces.corner * strides).sum(axis=1) * self.read.dtype.size
        addresses = np.where(is_direct, boxes + skip[:, None], addresses)
        return Landing(addresses, np.argwhere(~is_direct).tolist())

    def target(self, piece: int, tensor: int) -> Tensor:
        """Return the view of the destination that a piece of a tensor belongs in."""
        pieces = self.read.pieces
        view = self._views[tensor][pieces.box[piece]]
        return box_of(view, pieces.corner[piece].tolist(), pieces.size[piece].tolist())

    def addresses(self) -> Ints:
        """Return the address at which each piece of each tensor is to be received."""
        return self.landing.addresses

    def unpack(self) -> set[torch.device]:
        """Copy the staged pieces to their destinations, with one upload for each GPU.

        Returns the devices, which may still be reading the staging memory.
        """
        staged: dict[torch.device, list[tuple[Tensor, int]]] = {}
        starts, sizes = self.starts.tolist(), self.sizes.tolist()
        for piece, tensor in self.landing.staged:
            target, start = self.target(piece, tensor), starts[piece] + tensor * sizes[piece]
            staged.setdefault(target.device, []).append((target, start // self._dtype.itemsize))
        used = self.staging[: self.read.total_bytes]
        for device, pairs in staged.items():
            flat = used.to(device, non_blocking=device.type != "cpu").view(self._dtype)
            sources = [flat[start : start + one.numel()].view(one.shape) for one, start in pairs]
            copy_all(TORCH, [target for target, _ in pairs], sources)
        return set(staged)


def box_of(tensor: Tensor, corner: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple([slice(at, at + n) for at, n in zip(corner, size, strict=True)])]


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def memory_at(address: int, size: int) -> memoryview:
    """Return host memory as a buffer. `Tensor.numpy` would make its storage fixed in size."""
    memory: memoryview = _memory_at(address, size, _WRITABLE)
    return memory


def host_memory(size: int, device: Any) -> Tensor:
    """Allocate bytes in host memory, pinned if they are copied to or from this device by CUDA."""
    if torch.device(device).type == "cuda":
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    memory: Tensor = TORCH.empty((size,), "uint8", "cpu")
    return memory


class Reader(ABC):
    """Fetches one rank's reads. A reader that loses its source raises RuntimeError."""

    def staging(self, size: int, device: torch.device) -> Tensor | None:
        """Allocate memory for a read on its way to a device, or none if it fills targets itself."""
        return host_memory(size, device)

    def begin(self, views: Views, staging: Sequence[Tensor]) -> None:  # noqa: B027
        """Prepare for all the reads of one run."""

    @abstractmethod
    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        """Start the read with this index, and return a function that waits until it has arrived."""

    def end(self) -> None:  # noqa: B027
        """Let go of the destination's memory, after a run that has succeeded."""

    def close(self) -> None:  # noqa: B027
        """Release the source. The reader writes nothing after this."""


class ReadRunner:
    """Runs a rank's reads, either into the destination or into a copy in host memory."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads = reads
        sizes = [read.total_bytes for read in reads]
        self.total_bytes, self._largest = sum(sizes), max(sizes, default=0)
        self._staging: list[Tensor | None] = []
        self._staging_is_for: object = None
        self._copy: list[Tensor] = []
        self._landings: dict[int, Landing] = {}

    def forget_the_destination(self) -> None:
        """Call this before a run whose views lie elsewhere than those of the last."""
        self._landings.clear()

    @torch.inference_mode()
    def run(self, reader: Reader, views: Views, on_progress: Callable[[], object]) -> None:
        """Read into the destination, unpacking each read while the next is in flight."""
        if not self.reads:
            return
        device = device_among(views)
        if self._staging_is_for != (type(reader), device):
            self._staging = [reader.staging(self._largest, device) for _ in range(2)]
            self._staging_is_for = type(reader), device
            self._landings.clear()
        staging = [one for one in self._staging if one is not None]
        _mark_written(views)
        reader.begin(views, staging)
        memory = staging or [torch.empty(0, device="cpu")] * 2
        in_flight: deque[tuple[Wait, ReceiveBuffer]] = deque()

        def finish_the_oldest() -> None:
            wait, buffer = in_flight.popleft()
            wait()
            _wait_for(buffer.unpack() if staging else ())
            on_progress()

        for number, read in enumerate(self.reads):
            if len(in_flight) == 2:
                finish_the_oldest()
            buffer = ReceiveBuffer(read, views, memory[number % 2])
            if staging and not buffer.is_all_staged:
                buffer.landing = self._landings.get(number) or buffer.landing
                self._landings[number] = buffer.landing
            in_flight.append((reader.start(number, buffer), buffer))
        while in_flight:
            finish_the_oldest()
        reader.end()

    def fetch(self, reader: Reader, device: Any, on_progress: Callable[[], object]) -> None:
        """Read into a copy that this keeps, for a destination on a device."""
        if not self.reads:
            return
        self._copy = self._copy or [host_memory(read.total_bytes, device) for read in self.reads]
        reader.begin({}, self._copy)
        for number, (read, memory) in enumerate(zip(self.reads, self._copy, strict=True)):
            reader.start(number, ReceiveBuffer(read, {}, memory))()
            on_progress()

    @torch.inference_mode()
    def commit(self, views: Views) -> None:
        """Write the copy into the destination."""
        _mark_written(views)
        devices = set()
        for read, memory in zip(self.reads, self._copy, strict=True):
            devices |= ReceiveBuffer(read, views, memory, may_be_direct=False).unpack()
        _wait_for(devices)


def _wait_for(devices: Iterable[torch.device]) -> None:
    """Wait for the current stream of each GPU, since sockets and NIXL know nothing of streams."""
    for device in devices:
        if device.type != "cpu":
            torch.get_device_module(device).current_stream(device).synchronize()


def device_among(views: Views) -> torch.device:
    """Return the first GPU that has one of the views, or else the host."""
    devices = (view.device for boxes in views.values() for view in boxes if not view.is_cpu)
    return next(devices, torch.device("cpu"))


def _mark_written(views: Views) -> None:
    TORCH.mark_written([view for boxes in views.values() for view in boxes])
