"""The safetensors format: one file, an index of several, or a folder of either."""

import json
import os
import re
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from ...ir.errors import ShardplanError, brief
from ...ir.files import parse_json, reading
from ...ir.geometry.index_sets import even_share
from ...ir.geometry.strided_copies import StridedView
from ...ir.layout.layout import Layout, Shape
from ...ir.layout.mesh import Mesh
from ..catalog import STAGED_BYTES, Catalog, Checkpoint, TensorInfo
from .files import OpenFiles

if TYPE_CHECKING:
    from ...executor.readers.files import InFile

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
    """One tensor in a file. `dtype` is the format's own name for it."""

    path: Path
    descriptor: int
    shape: Shape
    dtype: str
    start: int
    stop: int


class Safetensors(Checkpoint):
    """The tensors of some safetensors files, each of which is stored whole."""

    def __init__(self, stored: dict[str, Stored]) -> None:
        self._stored = stored
        whole = cache(lambda shape: Layout(shape, Mesh([1]), "R"))
        # Elements of less than a byte are listed as uint8, and refused only if they are wanted.
        self.catalog = Catalog(
            {
                name: TensorInfo(whole(one.shape), _DTYPES.get(one.dtype, "uint8"))
                for name, one in stored.items()
            },
            is_as_saved=True,
        )

    def check_is_readable(self, name: str) -> None:
        if (one := self._stored[name]).dtype not in _DTYPES:
            raise ShardplanError(
                f"{brief(name)} in {str(one.path)!r} is {one.dtype}, whose elements are no whole "
                "bytes; save it as uint8."
            )

    def are_equal(self, first: str, second: str, part: int, parts: int) -> bool:
        one, other = self._stored[first], self._stored[second]
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        start, stop = even_share(one.stop - one.start, parts, part)
        for at in range(start, stop, STAGED_BYTES):
            size = min(STAGED_BYTES, stop - at)
            left, right = (os.pread(own.descriptor, size, own.start + at) for own in (one, other))
            if left != right:
                return False
        return True

    def locate(self, name: str, rank: int, shard: int) -> "InFile":
        from ...executor.readers.files import InFile  # loads torch

        one = self._stored[name]
        return InFile(one.descriptor, one.start, StridedView.whole(one.shape), _DTYPES[one.dtype])


def open_safetensors(path: Path, files: OpenFiles) -> Safetensors | None:
    """Read the headers of a file, an index or a folder. Returns None if they list no tensor."""
    if path.is_dir() and (indices := sorted(path.glob(_INDEX))):
        if len(indices) > 1:
            names = brief([index.name for index in indices])
            raise ShardplanError(f"{str(path)!r} has several indices, {names}; name one.")
        stored = _indexed(indices[0], files)
        single = indices[0].with_name(indices[0].name.removesuffix(".index.json"))
        if single.exists() and all(one.path != single for one in stored.values()):
            raise ShardplanError(
                f"{str(path)!r} has both {single.name!r} and an index of other files, so one is "
                "left from an earlier save; name the one that you want."
            )
    elif path.suffix.lower() == ".json" and not path.is_dir():
        stored = _indexed(path, files)
    else:
        stored = _unindexed(_files_in(path) if path.is_dir() else [path], files)
    return Safetensors(stored) if stored else None


def _unindexed(paths: list[Path], files: OpenFiles) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in paths:
        for name, stored in _header(path, files).items():
            if tensors.setdefault(name, stored) is not stored:
                raise ShardplanError(
                    f"{brief(name)} is in both {tensors[name].path.name!r} and {path.name!r}; "
                    "name one file, or an index."
                )
    return tensors


def _files_in(folder: Path) -> list[Path]:
    """List the safetensors files of a folder that has no index.

    Raise if numbered names, such as `model-00001-of-00004`, show that some files are missing.
    """
    files = sorted(folder.glob(_FILE))
    matches = filter(None, (_NUMBERED.fullmatch(file.name) for file in files))
    for (start, end, due), count in Counter(match.groups() for match in matches).items():
        if count < int(due):
            raise ShardplanError(
                f"{str(folder)!r} has only {count} of the files {start}N{end}; fetch the others."
            )
    return files


def _indexed(index: Path, opened: OpenFiles) -> dict[str, Stored]:
    with suppress(OSError):  # which reading it reports
        opened.open(index)
    with reading(index) as content:
        data = parse_json(content, "index", "mend it")
        files = data.get("weight_map") if isinstance(data, dict) else None
        if not (files and isinstance(files, dict) and all(type(f) is str for f in files.values())):
            raise ShardplanError('It has no "weight_map" from names to files; name the index.')
    headers = {file: _header(index.parent / file, opened) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in headers[file]:
            raise ShardplanError(
                f"{str(index)!r} puts {brief(name)} in {brief(file)}, which lacks it; "
                "fetch the checkpoint again."
            )
    return {name: headers[file][name] for name, file in files.items()}


def _header(path: Path, files: OpenFiles) -> dict[str, Stored]:
    try:
        descriptor = files.open(path).fileno()
        # The library checks the header, but does not say where each tensor lies.
        with safe_open(path, "numpy") as checked:
            names = checked.offset_keys()
        files.check_unchanged(has_read=False, paths=[path])
        length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        header = json.loads(os.pread(descriptor, length, 8))
    except (OSError, SafetensorError, ValueError) as error:
        raise ShardplanError(
            f"{str(path)!r} is not a whole safetensors file ({error}); "
            "check the path, or fetch it again."
        ) from None
    stored = {}
    for name in names:
        shape, dtype, offsets = (header[name][key] for key in ("shape", "dtype", "data_offsets"))
        start, stop = (8 + length + offset for offset in offsets)
        stored[name] = Stored(path, descriptor, tuple(shape), dtype, start, stop)
    return stored
