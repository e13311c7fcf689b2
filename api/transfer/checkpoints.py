"""Reads the headers of a safetensors checkpoint: one file, an index, or a folder."""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ..ir.errors import ShardplanError, brief
from ..ir.files import PathLike, parse_json, reading
from ..ir.layout.layout import Shape

# macOS leaves hidden files with the same endings.
_INDEX, _FILE = "[!.]*.safetensors.index.json", "[!.]*.safetensors"
_NUMBERED = re.compile(r"(.*-)\d+(-of-(\d+)\.safetensors)")
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class Stored(NamedTuple):
    path: Path
    shape: Shape
    dtype: str
    unreadable_as: str | None = None
    """The file's own dtype, if its elements are no whole bytes. `dtype` is then uint8."""

    def check_is_readable(self, name: str) -> None:
        """Refuse a tensor whose elements are no whole bytes."""
        if self.unreadable_as:
            raise ShardplanError(
                f"{brief(name)} in {str(self.path)!r} is {self.unreadable_as}, whose elements are "
                "no whole bytes; save it as uint8."
            )


def read_headers(path: PathLike) -> dict[str, Stored]:
    """Return every tensor of a checkpoint. A file that is missing or cut short raises."""
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"{brief(path)} is no path; name a safetensors file, index or folder.")
    path = Path(path)
    if path.is_dir() and (indices := sorted(path.glob(_INDEX))):
        if len(indices) > 1:
            names = brief([index.name for index in indices])
            raise ShardplanError(f"{str(path)!r} has several indices, {names}; name one.")
        path = indices[0]
    if path.suffix.lower() == ".json":
        return _indexed(path)
    files = _files_in(path) if path.is_dir() else [path]
    tensors: dict[str, Stored] = {}
    for file in files:
        for name, stored in _header(file).items():
            if tensors.setdefault(name, stored) is not stored:
                raise ShardplanError(
                    f"{brief(name)} is in both {tensors[name].path.name!r} and {file.name!r}; "
                    "name one file, or an index."
                )
    if not tensors:
        raise ShardplanError(f"{str(path)!r} has no safetensors tensors; check the path.")
    return tensors


def _files_in(folder: Path) -> list[Path]:
    """List the files of a folder with no index. Their names may tell that some are missing."""
    files = sorted(folder.glob(_FILE))
    matches = filter(None, (_NUMBERED.fullmatch(file.name) for file in files))
    for (start, end, due), count in Counter(match.groups() for match in matches).items():
        if count < int(due):
            raise ShardplanError(
                f"{str(folder)!r} has only {count} of the files {start}N{end}; fetch the others."
            )
    return files


def _indexed(index: Path) -> dict[str, Stored]:
    with reading(index) as content:
        data = parse_json(content, "index", "mend it")
        files = data.get("weight_map") if isinstance(data, dict) else None
        if not (files and isinstance(files, dict) and all(type(f) is str for f in files.values())):
            raise ShardplanError('It has no "weight_map" from names to files; name the index.')
    headers = {file: _header(index.parent / file) for file in set(files.values())}
    for name, file in files.items():
        if name not in headers[file]:
            raise ShardplanError(
                f"{str(index)!r} puts {brief(name)} in {brief(file)}, which lacks it; "
                "fetch the checkpoint again."
            )
    return {name: headers[file][name] for name, file in files.items()}


def _header(path: Path) -> dict[str, Stored]:
    try:
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            found = {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except (OSError, SafetensorError) as error:
        raise ShardplanError(
            f"{str(path)!r} is no whole safetensors file ({error}); "
            "check the path, or fetch it again."
        ) from None
    return {
        name: Stored(path, shape, _DTYPES.get(dtype, "uint8"), None if dtype in _DTYPES else dtype)
        for name, (shape, dtype) in found.items()
    }
