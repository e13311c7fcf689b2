"""Reads from safetensors files, through the safetensors library."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ...ir.errors import ShardplanError
from ..lowering.reads import strides_of
from ..transports.transport import Wait
from .reader import Reader, ReceiveBuffer, box_of

# The system may map so much for a single byte.
_LARGE_PAGE_BYTES = 2**21


class FileReader(Reader):
    """Reads pieces from safetensors files, and keeps about `most_bytes` mapped at a time.

    `tensors` has each tensor's file, and its name in that file.
    """

    stages = False

    def __init__(self, tensors: Sequence[tuple[Path, str]], most_bytes: int) -> None:
        self._tensors, self._most_bytes = tensors, most_bytes
        self._files: dict[Path, Any] = {}
        self._mapped = 0

    def start(self, number: int, buffer: ReceiveBuffer) -> Wait:
        pieces, width = buffer.read.pieces, buffer.read.dtype.size
        strides = (strides_of(pieces.shard_shape) * width).tolist()
        for piece, corner in enumerate(pieces.source_corner.tolist()):
            parts = list(_parts(pieces.size[piece].tolist(), strides[piece], self._most_bytes))
            for place, tensor in enumerate(buffer.read.tensors.tolist()):
                target = buffer.target(piece, place)
                for start, size in parts:
                    lower = [at + skip for at, skip in zip(corner, start, strict=True)]
                    part = box_of(target, start, size) if len(parts) > 1 else target
                    stored = self._stored(tensor, _span(size, strides[piece]))
                    # On a default device, safetensors would upload the whole tensor to slice it.
                    with torch.device("cpu"):
                        sliced = box_of(stored, lower, size)
                    part.copy_(sliced)
                    del stored, sliced  # or they would keep a closed file mapped
        return lambda: None

    def _stored(self, tensor: int, span: int) -> Any:
        """Return a lazy slice of a stored tensor. Files are reopened to unmap the pages read."""
        path, name = self._tensors[tensor]
        span += min(_LARGE_PAGE_BYTES, self._most_bytes // 4)
        if self._mapped + span > self._most_bytes:
            self.close()
        self._mapped += span
        try:
            if path not in self._files:
                self._files[path] = safe_open(path, "pt")
            return self._files[path].get_slice(name)
        except (OSError, SafetensorError) as error:
            raise ShardplanError(
                f"The checkpoint changed while it was read ({error}), so dst is partly written."
            ) from None

    def close(self) -> None:
        self._files, self._mapped = {}, 0


def _span(size: Sequence[int], strides: Sequence[int]) -> int:
    """Return the bytes from a box's first element to its last, all of which the system may map."""
    return 1 + sum((n - 1) * stride for n, stride in zip(size, strides, strict=True))


def _parts(size: list[int], strides: list[int], most: int) -> Iterator[tuple[list[int], list[int]]]:
    """Halve a box until each part spans at most `most` bytes, and yield (corner, size) of each."""
    if _span(size, strides) <= most:
        yield [0] * len(size), size
        return
    dim = next(dim for dim, n in enumerate(size) if n > 1)
    half = size[dim] // 2
    for skip, extent in ((0, half), (half, size[dim] - half)):
        for corner, part in _parts([*size[:dim], extent, *size[dim + 1 :]], strides, most):
            corner[dim] += skip
            yield corner, part
