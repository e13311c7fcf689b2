"""Keeps a checkpoint's files open, so that a load reads one version of it or notices otherwise."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from pickle import UnpicklingError
from typing import BinaryIO

from ...ir.errors import ShardplanError

# What parsing can raise if a file is damaged, or has another form than it should.
DAMAGED = (
    *(UnpicklingError, EOFError, LookupError, ValueError, TypeError, AttributeError),
    *(OverflowError, MemoryError),
)


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class OpenFiles:
    """Files that stay readable even if others are renamed over them."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._files: dict[Path, tuple[BinaryIO, tuple[int, ...]]] = {}

    def open(self, path: Path) -> BinaryIO:
        if path not in self._files:
            file = self._stack.enter_context(path.open("rb"))
            self._files[path] = file, _version(os.fstat(file.fileno()))
        return self._files[path][0]

    def identity(self) -> str:
        """Return text that is equal on two ranks of a host if they have opened the same files."""
        return hashlib.sha256(repr(sorted(v for _, v in self._files.values())).encode()).hexdigest()

    def check_unchanged(self, *, has_read: bool, paths: Iterable[Path] | None = None) -> None:
        """Raise if a file has been written to, or another has taken its name.

        Once a single file has been read, its name no longer matters. Several files that are being
        replaced may have been opened midway through that.
        """
        for path in self._files if paths is None else paths:
            file, version = self._files[path]
            try:
                named = version if has_read and len(self._files) == 1 else _version(path.stat())
            except OSError:
                named = ()
            if not version == named == _version(os.fstat(file.fileno())):
                state = "dst may mix two versions" if has_read else "nothing has been written"
                raise ShardplanError(
                    f"{str(path)!r} changed while it was being read, and {state}; read it "
                    "again once it is complete."
                )

    def close(self) -> None:
        self._stack.close()
