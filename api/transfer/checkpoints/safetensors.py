"""The safetensors format: one file, an index of several, or a folder of either.

torch's HuggingFaceStorageWriter also writes a file for each rank, with that rank's chunks.
"""

import base64
import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ...ir.errors import ShardplanError, brief
from ...ir.files import parse_json, reading
from ...ir.geometry.strided_copies import StridedView
from ...ir.layout.boxes import Box, is_filled
from ...ir.layout.layout import Shape
from ..values import unpickled
from .chunks import ChunkedCheckpoint
from .files import DAMAGED, OpenFiles
from .folders import INDEX, SINGLE, TAGGED, is_being_saved

if TYPE_CHECKING:
    from ...executor.readers.files import InFile

# macOS leaves hidden files with the same endings.
_INDEX, _FILE = "[!.]*.safetensors.index.json", "[!.]*.safetensors"
_NUMBERED = re.compile(r"(?!shard-)(.*-)\d+(-of-(\d+)\.safetensors)")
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


NAMES = {dtype: name for name, dtype in _DTYPES.items()}
VALUES, BLOCKS = "shardplan.values", "shardplan.blocks"
"""The keys of a header's metadata under which `save` keeps plain values, and blocks' sizes."""


class Stored(NamedTuple):
    """One tensor in a file, or one chunk of it. `dtype` is the format's own name for it."""

    path: Path
    descriptor: int
    shape: Shape
    dtype: str
    start: int
    corner: Shape | None
    """Where a chunk starts in the whole tensor."""


class _Header(NamedTuple):
    tensors: dict[str, Stored]
    values: dict[str, Any]
    blocks: dict[str, Shape]
    is_ours: bool
    """Whether `save` has written it."""


class Safetensors(ChunkedCheckpoint):
    """The tensors of some safetensors files."""

    def __init__(self, path: Path, stored: dict[str, list[Stored]], headers: list[_Header]) -> None:
        super().__init__(path)
        self._stored: dict[str, list[Stored]] = {}
        for name, chunks in stored.items():
            by_box = {_box_of(chunk): chunk for chunk in chunks}
            filled = {box: chunk for box, chunk in by_box.items() if is_filled(box)} or by_box
            self._stored[name] = list(filled.values())
            # No file states the whole shape of a tensor that is stored in chunks.
            shape = tuple(map(max, zip(*(upper for _, upper in filled), strict=False)))
            if len({chunk.dtype for chunk in chunks}) > 1:
                self.refuse(name, "has chunks of different dtypes; save it again")
            self.add_tensor(name, shape, _DTYPES.get(chunks[0].dtype, chunks[0].dtype), (*filled,))
        for header in headers:
            self.blocks |= header.blocks
            for name, value in header.values.items():
                self.add_value(name, value)
        # torch writes the names that a model has in memory.
        self.finish(is_as_saved=all(chunks[0].corner is None for chunks in stored.values()))

    def locate_chunk(self, name: str, number: int) -> "InFile":
        from ...executor.readers.files import InFile  # loads torch

        one = self._stored[name][number]
        return InFile(one.descriptor, one.start, StridedView.whole(one.shape), _DTYPES[one.dtype])


def _box_of(chunk: Stored) -> Box:
    lower = chunk.corner or (0,) * len(chunk.shape)
    return lower, tuple(low + size for low, size in zip(lower, chunk.shape, strict=False))


def open_safetensors(path: Path, files: OpenFiles) -> Safetensors | None:
    """Read the headers of a file, an index or a folder. Returns None if they list nothing."""
    index = path if path.suffix.lower() == ".json" and not path.is_dir() else None
    if not path.exists():
        raise ShardplanError(f"{str(path)!r} does not exist; check the path.")
    if path.is_dir() and _is_alone(path / SINGLE, files):
        path = path / SINGLE
    elif path.is_dir() and (indices := sorted(path.glob(_INDEX))):
        if len(indices) > 1:
            names = brief([index.name for index in indices])
            raise ShardplanError(f"{str(path)!r} has several indices, {names}; name one.")
        index = indices[0]
    if index:
        stored, headers = _indexed(index, files)
        single = index.with_name(index.name.removesuffix(".index.json"))
        if path != index and single.exists() and all(o[0].path != single for o in stored.values()):
            raise ShardplanError(
                f"{str(path)!r} has both {single.name!r} and an index of other files, so one is "
                "left from an earlier save; name the one that you want."
            )
    else:
        stored, headers = _unindexed(_files_in(path) if path.is_dir() else [path], files)
    found = Safetensors(path, stored, headers)
    return found if found.catalog else None


def _is_alone(single: Path, files: OpenFiles) -> bool:
    """Tell whether a folder's model.safetensors is its checkpoint, whatever else is there."""
    if not single.exists():
        return False
    if is_being_saved(single.parent):
        return True
    others = [*single.parent.glob(_FILE), *single.parent.glob(_INDEX)]
    return (
        len(others) > 1 and not (single.parent / INDEX).exists() and _header(single, files).is_ours
    )


_Found = tuple[dict[str, list[Stored]], list[_Header]]


def _unindexed(paths: list[Path], files: OpenFiles) -> _Found:
    tensors: dict[str, list[Stored]] = {}
    headers = [_header(path, files) for path in paths]
    for name, stored in (pair for header in headers for pair in header.tensors.items()):
        chunks = tensors.setdefault(name, [])
        if chunks and None in (chunks[0].corner, stored.corner):
            raise ShardplanError(
                f"{brief(name)} is in both {chunks[0].path.name!r} and {stored.path.name!r}; "
                "name one file, or an index."
            )
        chunks.append(stored)
    return tensors, headers


def _files_in(folder: Path) -> list[Path]:
    """List the safetensors files of a folder that has no index.

    Raise if numbered names, such as `model-00001-of-00004`, show that some files are missing.
    """
    files = sorted(file for file in folder.glob(_FILE) if not TAGGED.fullmatch(file.name))
    matches = filter(None, (_NUMBERED.fullmatch(file.name) for file in files))
    for (start, end, due), count in Counter(match.groups() for match in matches).items():
        if count < int(due):
            raise ShardplanError(
                f"{str(folder)!r} has only {count} of the files {start}N{end}; fetch the others."
            )
    return files


def _indexed(index: Path, opened: OpenFiles) -> _Found:
    with suppress(OSError):  # which reading it reports
        opened.open(index)
    with reading(index) as content:
        data = parse_json(content, "index", "mend it")
        files = data.get("weight_map") if isinstance(data, dict) else None
        if not (files and isinstance(files, dict) and all(type(f) is str for f in files.values())):
            raise ShardplanError('It has no "weight_map" from names to files; name the index.')
    headers = {file: _header(index.parent / file, opened) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in headers[file].tensors:
            raise ShardplanError(
                f"{str(index)!r} puts {brief(name)} in {brief(file)}, which lacks it; "
                "fetch the checkpoint again."
            )
    return {name: [headers[file].tensors[name]] for name, file in files.items()}, [
        *headers.values()
    ]


def _header(path: Path, files: OpenFiles) -> _Header:
    try:
        descriptor = files.open(path).fileno()
        # The library checks the header, but does not say where each tensor lies.
        with safe_open(path, "numpy") as checked:
            names, metadata = checked.offset_keys(), checked.metadata() or {}
        files.check_unchanged(has_read=False, paths=[path])
        length = int.from_bytes(os.pread(descriptor, 8, 0), "little")
        header = json.loads(os.pread(descriptor, length, 8))
        chunks, stored = json.loads(metadata.get("DCP_SHARDING_INFO", "{}")), {}
        for name in names:
            shape, dtype, (start, _) = (header[name][k] for k in ("shape", "dtype", "data_offsets"))
            corner = tuple(map(int, chunks[name]["saved_offsets"])) if name in chunks else None
            stored[name] = Stored(path, descriptor, tuple(shape), dtype, 8 + length + start, corner)
        values = dict(unpickled(base64.b64decode(metadata[VALUES]))) if VALUES in metadata else {}
        blocks = {n: tuple(block) for n, block in json.loads(metadata.get(BLOCKS, "{}")).items()}
    except (OSError, SafetensorError, *DAMAGED) as error:
        raise ShardplanError(
            f"{str(path)!r} is not a whole safetensors file ({error}); "
            "check the path, or fetch it again."
        ) from None
    return _Header(stored, values, blocks, BLOCKS in metadata)
