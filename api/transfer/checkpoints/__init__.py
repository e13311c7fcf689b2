"""Opens checkpoints. Each format is a `Checkpoint` in a file of this folder."""

import os
from collections.abc import Callable
from pathlib import Path

from ...ir.errors import ShardplanError, brief
from ...ir.files import PathLike
from ..catalog import Checkpoint
from .files import OpenFiles
from .safetensors import open_safetensors

FORMATS: list[Callable[[Path, OpenFiles], Checkpoint | None]] = [open_safetensors]
"""Each opens a path, or returns None if that is not in its format. They are tried in order.

safetensors must stay last: it takes a file of any name, and says why one cannot be read.
"""


def open_checkpoint(path: PathLike, files: OpenFiles) -> Checkpoint:
    """Read the catalog of a checkpoint, and leave what it is made of open in `files`."""
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"{brief(path)} is not a path; name a file, an index or a folder.")
    for open_format in FORMATS:
        if checkpoint := open_format(Path(path), files):
            return checkpoint
    raise ShardplanError(f"{str(path)!r} has no tensors in a known format; check the path.")
