"""Opens checkpoints. Each format is a `Checkpoint` in a file of this folder."""

import os
from collections.abc import Callable
from pathlib import Path

from ...ir.errors import ShardplanError, brief
from ...types import Converted
from ..catalog import Checkpoint
from ..conversions import after
from .files import OpenFiles
from .folders import METADATA, SAFETENSORS, is_being_saved
from .safetensors import open_safetensors


def open_dcp(path: Path, files: OpenFiles) -> Checkpoint | None:
    """Open a DCP folder, or its metadata file. Without collectives, each rank has written one."""
    folder = path.parent if path.name == METADATA else path
    metadata = [*folder.glob(METADATA)] or sorted(folder.glob(f"__*{METADATA}"))
    if not metadata:
        if any(folder.glob("*.distcp")) and not any(folder.glob("*.safetensors")):
            raise ShardplanError(f"{str(path)!r} has no {METADATA}, so its save did not finish.")
        return None
    others = [file.name for file in folder.iterdir() if SAFETENSORS.fullmatch(file.name)]
    if others and path == folder and not is_being_saved(folder):
        raise ShardplanError(
            f"{str(path)!r} has both DCP's {METADATA} and {min(others)!r}; name the file or the "
            "index that you want."
        )
    from .dcp import Dcp  # loads torch

    return Dcp(folder, metadata, files)


FORMATS: list[Callable[[Path, OpenFiles], Checkpoint | None]] = [open_dcp, open_safetensors]
"""Each opens a path, or returns None if that is not in its format. They are tried in order.

safetensors must stay last: it takes a file of any name, and says why one cannot be read.
"""


def path_of(given: object) -> object:
    return path_of(given.end) if isinstance(given, Converted) else given


def open_checkpoint(path: object, files: OpenFiles) -> Checkpoint:
    """Read the catalog of a checkpoint, and leave what it is made of open in `files`."""
    if isinstance(path, Converted):
        from .converted import ConvertedCheckpoint  # loads torch

        end, convert = path.end, path.convert
        while isinstance(end, Converted):
            end, convert = end.end, after({"": end.convert}, convert)
        return ConvertedCheckpoint(open_checkpoint(end, files), convert)
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"{brief(path)} is not a path; name a file, an index or a folder.")
    for open_format in FORMATS:
        if checkpoint := open_format(Path(path), files):
            return checkpoint
    raise ShardplanError(f"{str(path)!r} has no tensors in a known format; check the path.")
