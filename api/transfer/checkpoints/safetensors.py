"""The safetensors format: one file, an index of several, or a folder of either."""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from safetensors import SafetensorError, safe_open

from ...ir.errors import ShardplanError, brief
from ...ir.files import parse_json, reading
from ...ir.geometry.index_sets import even_share
from ...ir.layout.layout import Layout, Shape
from ...ir.layout.mesh import Mesh
from ..catalog import Catalog, Checkpoint, TensorInfo

if TYPE_CHECKING:
    from ...executor.readers.reader import Reader

_MAPPED_BYTES, _COMPARED_BYTES = 2**28, 2**20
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
            }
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
        with one.path.open("rb") as left, other.path.open("rb") as right:
            left.seek(one.start + start)
            right.seek(other.start + start)
            sizes = (min(_COMPARED_BYTES, stop - at) for at in range(start, stop, _COMPARED_BYTES))
            return all(left.read(size) == right.read(size) for size in sizes)

    def read_bytes(self, memory_limit: int | None) -> int:
        return _MAPPED_BYTES  # its reader stages nothing, and keeps to the limit by itself

    def reader(self, memory_limit: int | None) -> "Reader":
        from ...executor.readers.files import FileReader  # loads torch

        # The other half of the limit is for the system, which maps pages of up to some MiB.
        most_bytes = _MAPPED_BYTES if memory_limit is None else memory_limit // 2
        return FileReader([(one.path, name) for name, one in self._stored.items()], most_bytes)


def open_safetensors(path: Path) -> Safetensors | None:
    """Read the headers of a file, an index or a folder. Returns None if they list no tensor."""
    stored = _headers(path)
    return Safetensors(stored) if stored else None


def _headers(path: Path) -> dict[str, Stored]:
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
        with safe_open(path, "numpy") as checked, path.open("rb") as file:
            # The library checks the header, but does not say where each tensor lies.
            names, length = checked.offset_keys(), int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise ShardplanError(
            f"{str(path)!r} is no whole safetensors file ({error}); "
            "check the path, or fetch it again."
        ) from None
    stored = {}
    for name in names:
        start, stop = (8 + length + offset for offset in header[name]["data_offsets"])
        stored[name] = Stored(
            path, tuple(header[name]["shape"]), header[name]["dtype"], start, stop
        )
    return stored
