"""Opens checkpoints. Each format is a `Checkpoint` in a file of this folder."""

import os
from collections.abc import Callable
from pathlib import Path

from ...ir.errors import ShardplanError, brief
from ...ir.files import PathLike
from ..catalog import Checkpoint
from .safetensors import open_safetensors

FORMATS: list[Callable[[Path], Checkpoint | None]] = [open_safetensors]
"""Each opens a path, or returns None if that is not in its format. They are tried in order."""


def open_checkpoint(path: PathLike) -> Checkpoint:
    """Read the catalog of a checkpoint. A file that is missing or cut short raises."""
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"{brief(path)} is no path; name a safetensors file, index or folder.")
    for open_format in FORMATS:
        if checkpoint := open_format(Path(path)):
            return checkpoint
    raise ShardplanError(f"{str(path)!r} has no safetensors tensors; check the path.")
