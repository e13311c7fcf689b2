"""Reads from safetensors files, through the safetensors library."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from ..transports.transport import Wait
from .reader import Landing, Reader


class FileReader(Reader):
    """`tensors` has each tensor's file and name. About `most_bytes` are mapped at once."""

    def __init__(self, tensors: Sequence[tuple[Path, str]], most_bytes: int) -> None:
        self._tensors, self._most_bytes = tensors, most_bytes
        self._path: Path | None = None
        self._file: Any = None
        self._mapped = 0

    def start(self, number: int, landing: Landing) -> Wait:
        read = landing.read
        corners = read.pieces.source_corner
        ends = zip(corners.tolist(), (corners + read.pieces.size).tolist(), strict=True)
        for piece, (lower, upper) in enumerate(ends):
            # The system maps whole rows for a few of their columns.
            rows = read.pieces.shard_shape[piece, 1:].prod() * read.pieces.size[piece, :1].prod()
            for place, tensor in enumerate(read.tensors.tolist()):
                path, name = self._tensors[tensor]
                stored = self._opened(path, int(rows) * read.dtype.size).get_slice(name)
                landing.target(piece, place).copy_(stored[tuple(map(slice, lower, upper))])
        return lambda: None

    def _opened(self, path: Path, size: int) -> Any:
        """Return an open file. Opening it anew lets go of the pages that have been read."""
        if path != self._path or self._mapped + size > self._most_bytes:
            self.close()
            self._path, self._file = path, safe_open(path, "pt")
        self._mapped += size
        return self._file

    def close(self) -> None:
        self._path, self._file, self._mapped = None, None, 0
