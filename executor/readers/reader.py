"""The interface of a reader, and the loop that runs a rank's reads on any reader."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ...ir.geometry.columns import Flags, Ints, ints
from ..arrays.torch import TORCH, torch_dtype
from ..lowering.reads import Read, run_lengths, strides_of
from ..transports.transport import Wait

Views = Mapping[int, Sequence[Tensor]]
"""For each tensor's index, the destination of each box that this rank holds of it."""


class ReceiveBuffer:
    """The memory that receives one read: the destination itself where possible, or else staging.

    Staging has room for all of the read, ordered by piece and then by tensor.
    """

    def __init__(self, read: Read, views: Views, staging: Tensor) -> None:
        self.read, self.staging = read, staging
        self._views = [views[tensor] for tensor in read.tensors.tolist()]
        self._dtype = torch_dtype(read.dtype.name)
        self.sizes: Ints = read.pieces.elements * read.dtype.size
        self.starts: Ints = (self.sizes.cumsum() - self.sizes) * len(read.tensors)
        """Each piece's first byte in staging."""

    @cached_property
    def is_direct(self) -> Flags:
        """For each piece and tensor, whether it can be received straight into the destination."""
        pieces, like = self.read.pieces, (self._dtype, self.staging.device)
        fits = [
            [v.is_contiguous() and (v.dtype, v.device) == like for v in views]
            for views in self._views
        ]
        is_flat = run_lengths(pieces.size, strides_of(pieces.box_shape)) == pieces.elements
        direct: Flags = np.array(fits).T[pieces.box] & is_flat[:, None] & (not self.read.is_packed)
        return direct

    def target(self, piece: int, tensor: int) -> Tensor:
        """Return the view of the destination that a piece of a tensor belongs in."""
        pieces = self.read.pieces
        view = self._views[tensor][pieces.box[piece]]
        return box_of(view, pieces.corner[piece].tolist(), pieces.size[piece].tolist())

    def flat(self, piece: int, tensor: int) -> Tensor:
        """Return the flat bytes into which a piece of a tensor is received."""
        if self.is_direct[piece, tensor]:
            return as_bytes(self.target(piece, tensor))
        size = int(self.sizes[piece])
        return self.staging.narrow(0, int(self.starts[piece]) + tensor * size, size)

    def addresses(self) -> Ints:
        """Return the address of `flat`, for each piece and tensor."""
        pieces = self.read.pieces
        boxes = ints([[view.data_ptr() for view in views] for views in self._views]).T[pieces.box]
        skip = (pieces.corner * strides_of(pieces.box_shape)).sum(axis=1) * self.read.dtype.size
        staged = self.starts[:, None] + self.sizes[:, None] * np.arange(len(self._views))
        return np.where(self.is_direct, boxes + skip[:, None], self.staging.data_ptr() + staged)

    def unpack(self) -> None:
        """Copy the staged pieces to their destinations."""
        for piece, tensor in np.argwhere(~self.is_direct).tolist():
            target = self.target(piece, tensor)
            target.copy_(self.flat(piece, tensor).view(self._dtype).view(target.shape))


def box_of(tensor: Tensor, corner: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple([slice(at, at + n) for at, n in zip(corner, size, strict=True)])]


def as_bytes(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


class Reader(ABC):
    """Fetches one rank's reads. A reader that loses its source raises RuntimeError."""

    packs_below = 0
    """Pieces of fewer bytes than this are packed together with others."""
    stages = True
    """Whether it needs staging memory."""

    def staging_device(self, views: Views) -> torch.device:
        return torch.device("cpu")

    def begin(self, views: Views, staging: Sequence[Tensor]) -> None:  # noqa: B027
        """Prepare for all the reads of one run."""

    @abstractmethod
    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        """Start the read with this index, and return a function that waits until it is unpacked."""

    def close(self) -> None:  # noqa: B027
        """Release the source. The reader writes nothing after this."""


class ReadRunner:
    """Runs a rank's reads with double buffering, and keeps the staging memory between runs."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.reads = reads
        sizes = [read.total_bytes for read in reads]
        self.total_bytes, self._largest = sum(sizes), max(sizes, default=0)
        self._staging: list[Tensor] = []

    def run(self, reader: Reader, views: Views, on_progress: Callable[[], object]) -> None:
        """Perform all reads, unpacking each while the next is in flight."""
        if not self.reads:
            return
        device, size = reader.staging_device(views), self._largest * reader.stages
        with torch.inference_mode():
            if not self._staging or self._staging[0].device != device:
                self._staging = [TORCH.empty((size,), "uint8", device) for _ in range(2)]
            TORCH.mark_written([view for boxes in views.values() for view in boxes])
            reader.begin(views, self._staging)
            waits: deque[Wait] = deque()
            for number, read in enumerate(self.reads):
                if len(waits) == 2:
                    waits.popleft()()
                    on_progress()
                waits.append(
                    reader.start(number, ReceiveBuffer(read, views, self._staging[number % 2]))
                )
            for wait in waits:
                wait()
