"""Reads the headers of a safetensors checkpoint: one file, an index, or a folder."""

import os
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ..ir.errors import ShardplanError, brief
from ..ir.files import PathLike, parse_json, reading
from ..ir.layout.layout import Shape

_INDEX = "*.safetensors.index.json"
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


def read_headers(path: PathLike) -> dict[str, Stored]:
    """Return every tensor of a checkpoint. A file that is missing or cut short raises."""
    if not isinstance(path, str | os.PathLike):
        raise ShardplanError(f"{brief(path)} is no path; name a safetensors file, index or folder.")
    path = Path(path)
    if path.is_dir() and len(indices := sorted(path.glob(_INDEX))) == 1:
        path = indices[0]
    if path.suffix.lower() == ".json":
        return _indexed(path)
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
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
    for name, (_, dtype) in found.items():
        if dtype not in _DTYPES:
            raise ShardplanError(
                f"{brief(name)} in {str(path)!r} is {dtype}, whose elements are no whole bytes; "
                "save it as uint8."
            )
    return {name: Stored(path, shape, _DTYPES[dtype]) for name, (shape, dtype) in found.items()}
