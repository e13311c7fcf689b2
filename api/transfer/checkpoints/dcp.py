"""The format of torch.distributed.checkpoint: `.metadata`, and a `torch.save` of each chunk.

Its pickles are read into inert records, so none of the code that they name is run.
"""

import io
import os
import pickle
import struct
import zipfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...executor.readers.files import InFile
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import StridedView, position_of
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape, shard_table
from ..values import is_plain
from .chunks import ChunkedCheckpoint
from .files import DAMAGED, OpenFiles

Parsed = TypeVar("Parsed")

BLOCKS = "shardplan_blocks"
"""An attribute of the metadata, with the block of each tensor that `save` has quantised."""


class _Record:
    """Stands in for any class or function of a pickle, and keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


@cache
def _record_named(name: str) -> type[_Record]:
    return type("Record", (_Record,), {"name": name})


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        plain = {("torch", "Size"): tuple, ("collections", "OrderedDict"): dict}
        return plain.get((module, name)) or _record_named(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        return identity


class _Blob(NamedTuple):
    """Where one `torch.save` lies."""

    file: str
    offset: int
    length: int


class _Slice(io.RawIOBase):
    """A range of an open file, read without moving that file's position."""

    def __init__(self, descriptor: int, blob: _Blob) -> None:
        self._descriptor, self._blob, self._position = descriptor, blob, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._blob.length)[whence], 0)
        return self._position

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        room = memoryview(buffer)[: max(self._blob.length - self._position, 0)]
        count = os.preadv(self._descriptor, [room], self._blob.offset + self._position)
        self._position += count
        return count


class Dcp(ChunkedCheckpoint):
    """A folder that DCP has written. A chunk's file is opened only if it is needed."""

    def __init__(self, folder: Path, metadata: list[Path], files: OpenFiles) -> None:
        super().__init__(folder)
        self._files, self._located = files, cache(self._read_header)
        self._headers: dict[tuple[int, Shape, str], tuple[bytes, StridedView]] = {}
        self._chunks: dict[str, dict[Box, _Blob]] = defaultdict(dict)
        tensors: dict[str, tuple[Shape, str] | _Blob] = {}
        for path in metadata:
            _parsed(path, "DCP's metadata", lambda p=path: tensors.update(self._listed(p)))  # type: ignore[misc]
        self._blobs = {name: list(chunks.values()) for name, chunks in self._chunks.items()}
        for name, tensor in tensors.items():
            if isinstance(tensor, _Blob):
                self._read_value(name, tensor)
            else:
                self.add_tensor(name, *tensor, tuple(self._chunks[name]))
        self.finish(is_as_saved=False)

    def _listed(self, path: Path) -> dict[str, tuple[Shape, str] | _Blob]:
        """Read one metadata file, and note where its chunks lie."""
        (file := self._files.open(path)).seek(0)
        record = _Inert(file).load()
        if not getattr(record, "name", "").endswith(".Metadata"):
            raise ValueError(f"it holds {getattr(record, 'name', type(record).__name__)}")
        blobs, tensors = {}, dict[str, tuple[Shape, str] | _Blob]()
        for index, stored in record.state["storage_data"].items():
            name, at = index.state["fqn"], stored.state
            blob = _Blob(str(at["relative_path"]), int(at["offset"]), int(at["length"]))
            blobs[name, index.state.get("offset")] = blob
            if transforms := at.get("transform_descriptors"):
                self.refuse(name, f"is stored through {brief(transforms)}; save it uncompressed")
        for name, entry in record.state["state_dict_metadata"].items():
            if not entry.name.endswith("TensorStorageMetadata"):
                tensors[name] = blobs[name, None]
                continue
            dtype = entry.state["properties"].state[0].name.removeprefix("torch.")
            tensors[name] = tuple(entry.state["size"]), dtype
            for chunk in entry.state["chunks"]:
                lower, size = chunk.state["offsets"], chunk.state["sizes"]
                if 0 not in size:
                    upper = tuple(low + n for low, n in zip(lower, size, strict=True))
                    self._chunks[name][lower, upper] = blobs[name, lower]
        self.blocks |= {n: tuple(block) for n, block in record.state.get(BLOCKS, {}).items()}
        return tensors

    def _open(self, blob: _Blob) -> tuple[int, IO[bytes]]:
        path = self.path / blob.file
        if Path(blob.file).name != blob.file:
            raise ValueError("the metadata puts it outside the folder")
        descriptor = self._files.open(path).fileno()
        if os.fstat(descriptor).st_size < blob.offset + blob.length:
            raise EOFError("it ends too early")
        return descriptor, _Slice(descriptor, blob)  # type: ignore[return-value]

    def _read_value(self, name: str, blob: _Blob) -> None:
        def read() -> Any:
            stream = io.BytesIO(self._open(blob)[1].read(blob.length))
            with suppress(pickle.UnpicklingError):
                return torch.load(stream, map_location="cpu", weights_only=True)
            return ...

        try:
            value = _parsed(self.path / blob.file, "a plain value", read)
        except ShardplanError as error:
            self.refuse(name, f"cannot be read: {str(error).removesuffix('.')}")
            value = None
        if not is_plain(value):
            what = "an object whose code would have to be run" if value is ... else brief(value)
            self.refuse(name, f"is {what}; leave it out, as strict=False and --tensor can")
        self.add_value(name, value if is_plain(value) else None)

    def locate_chunk(self, name: str, number: int) -> InFile | Tensor:
        blob, info = self._blobs[name][number], self.catalog[name]
        (shape,) = shard_table(info.layout).shapes_of(number)
        what = f"a chunk of {brief(name)}"
        return _parsed(self.path / blob.file, what, lambda: self._located(blob, shape, info.dtype))

    def _read_header(self, blob: _Blob, shape: Shape, dtype: str) -> InFile:
        """Find a chunk's bytes and strides, which only its own zip file knows.

        All that matters comes before the data, so chunks that start alike are parsed only once.
        """
        descriptor, stream = self._open(blob)
        header, view = self._headers.get((blob.length, shape, dtype), (b"", None))
        if view is None or os.pread(descriptor, len(header), blob.offset) != header:
            start, view = _parse_chunk(stream, shape, dtype)
            header = os.pread(descriptor, start, blob.offset)
            self._headers[blob.length, shape, dtype] = header, view
        return InFile(descriptor, blob.offset + len(header), view, dtype)


def _parse_chunk(stream: IO[bytes], shape: Shape, dtype: str) -> tuple[int, StridedView]:
    """Return where the storage of a saved tensor starts, and the tensor's view of it."""
    with zipfile.ZipFile(stream) as archive:
        root = archive.namelist()[0].partition("/")[0]
        tensor = _Inert(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
        (_, _, key, *_), offset, size, strides, *rest = _arguments_of(tensor)
        member = archive.getinfo(f"{root}/data/{key}")
        order = archive.read(name) if (name := f"{root}/byteorder") in archive.NameToInfo else b""
    if size != shape or min(offset, *strides, 0) < 0 or len(strides) != len(size):
        raise ValueError(f"it has shape {size}, and the metadata says {shape}")
    end = offset + position_of([n - 1 for n in size], strides) + 1
    if member.compress_type or order == b"big" or end * DTYPES[dtype].size > member.file_size:
        raise ValueError("its data is compressed, big-endian or too short")
    if any(isinstance(flags, dict) and any(flags.values()) for flags in rest):
        raise ValueError("it is a conjugated or negated view")
    stream.seek(member.header_offset)
    _, name_length, extra_length = struct.unpack("<26sHH", stream.read(30))
    return stream.tell() + name_length + extra_length, StridedView(size, strides, offset)


def _arguments_of(tensor: _Record) -> tuple[Any, ...]:
    """Return the storage, offset, shape, strides and flags of a pickled tensor."""
    function, arguments = tensor.name, tensor.arguments
    if function.endswith("_rebuild_from_type_v2"):  # a tensor with attributes
        function, arguments = arguments[0].name, arguments[2]
    if "_rebuild_parameter" in function:
        return _arguments_of(arguments[0])
    if "_rebuild_tensor_v" not in function:
        raise ValueError(f"it is made by {function}, and is no plain tensor")
    return arguments


def _parsed(path: Path, what: str, parse: Callable[[], Parsed]) -> Parsed:
    try:
        return parse()
    except (OSError, zipfile.BadZipFile, struct.error, RuntimeError, *DAMAGED) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ShardplanError(
            f"{str(path)!r} cannot be read as {what} ({cause}); fetch or save it again."
        ) from None
