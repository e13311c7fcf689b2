"""The writers of the two formats. All ranks write slabs, and the first lists them at the end."""

import base64
import json
import math
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ...executor.arrays.torch import torch_dtype
from ...executor.readers.reader import as_bytes
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import source_boxes
from ...ir.layout.layout import Shape
from ...shards import size_of
from ...shards.views import viewed
from ..values import pickled
from . import dcp, safetensors
from .folders import INDEX, METADATA, SINGLE
from .ranges import copy_of_range


class Contents(NamedTuple):
    """What a save writes."""

    tensors: dict[str, tuple[Shape, str]]
    values: dict[str, Any]
    ties: dict[str, str]
    """For a tensor that is the same weight as an earlier one, that one's name."""
    blocks: dict[str, Shape]
    """The block of each quantised tensor."""
    paths: dict[str, tuple[str | int, ...]]
    """The keys under which each name was nested."""

    def sizes(self) -> dict[str, int]:
        return {n: math.prod(shape) * DTYPES[t].size for n, (shape, t) in self.tensors.items()}


class Chunk(NamedTuple):
    """A box of a tensor that a rank has written, and the place of its bytes."""

    name: str
    lower: Shape
    size: Shape
    file: str
    offset: int
    length: int


class Options(NamedTuple):
    folder: Path
    """Where to write."""
    rank: int
    max_file_bytes: int
    only: str | None
    """The name of the one file to write, if the caller has given one."""
    old: frozenset[str]
    """The files of the checkpoint that is being replaced."""
    tag: str
    """Random text that makes a file's name differ from those."""


class Writer(ABC):
    """One rank's writer. The first rank calls `begin` before any writes, and `end` after all."""

    slab_bytes: int
    mark: str
    """The file that readers look for."""

    def __init__(self, contents: Contents, options: Options) -> None:
        self._contents, self._options = contents, options
        self._stack, self._files = ExitStack(), dict[str, BinaryIO]()
        self.chunks: list[Chunk] = []

    def _file(self, name: str, mode: str) -> BinaryIO:
        if name not in self._files:
            self._files[name] = self._stack.enter_context((self._options.folder / name).open(mode))  # type: ignore[assignment]
        return self._files[name]

    def sync(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def close(self) -> None:
        self._stack.close()

    def begin(self) -> None:  # noqa: B027
        """Create what the ranks write into."""

    @abstractmethod
    def write(self, name: str, start: int, flat: Tensor) -> None:
        """Write a range of a tensor and of those that are tied to it, from host memory."""

    @abstractmethod
    def end(self, chunks: Sequence[Chunk]) -> list[str]:
        """Write the mark, given all ranks' chunks, and name the other files."""


class SafetensorsWriter(Writer):
    """Writes whole tensors. Each rank writes its ranges straight into the final files."""

    slab_bytes = 2**22

    def __init__(self, contents: Contents, options: Options) -> None:
        super().__init__(contents, options)
        self._sizes = contents.sizes()
        groups = _in_files(self._sizes, 2**62 if options.only else options.max_file_bytes)
        self.mark = options.only or (INDEX if len(groups) > 1 else SINGLE)
        self._headers: dict[str, bytes] = {}
        self._places: dict[str, tuple[str, int]] = {}
        self._copies: dict[str, list[str]] = {}
        for name in contents.tensors:
            self._copies.setdefault(contents.ties.get(name, name), []).append(name)
        for file, names in zip(self._file_names(len(groups)), groups, strict=True):
            self._lay_out(file, names)

    def _file_names(self, count: int) -> list[str]:
        if count == 1:
            return [self.mark]
        old = self._options.old
        stems = [f"model-{number + 1:05}-of-{count:05}" for number in range(count)]
        # Until the commit, the old index must hide the new shards, and keep its own.
        is_free = not old or (INDEX in old and old.isdisjoint(f"{s}.safetensors" for s in stems))
        return [f"{stem}{'' if is_free else f'-{self._options.tag}'}.safetensors" for stem in stems]

    def _lay_out(self, file: str, names: list[str]) -> None:
        contents, metadata = self._contents, {"format": "pt"}
        if contents.values and not self._headers:
            packed = base64.b64encode(pickled(contents.values)).decode()
            metadata[safetensors.VALUES] = packed
        blocks = {name: contents.blocks[name] for name in names if name in contents.blocks}
        metadata[safetensors.BLOCKS] = json.dumps(blocks)
        header, end = dict[str, Any](__metadata__=metadata), 0
        # With the widest elements first, every tensor is aligned.
        for name in sorted(names, key=lambda name: -DTYPES[contents.tensors[name][1]].size):
            shape, dtype = contents.tensors[name]
            if dtype not in safetensors.NAMES or name == "__metadata__":
                raise ShardplanError(f"safetensors cannot hold {brief(name)} as {dtype}; use dcp.")
            offsets = [end, end := end + self._sizes[name]]
            header[name] = {
                "dtype": safetensors.NAMES[dtype],
                "shape": shape,
                "data_offsets": offsets,
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        self._headers[file] = len(text).to_bytes(8, "little") + text
        self._places |= {n: (file, 8 + len(text) + header[n]["data_offsets"][0]) for n in names}

    def begin(self) -> None:
        for name, header in self._headers.items():
            with (self._options.folder / name).open("xb") as file:
                file.write(header)
                file.flush()
                os.fsync(file.fileno())

    def write(self, name: str, start: int, flat: Tensor) -> None:
        for file, offset in (self._places[copy] for copy in self._copies[name]):
            descriptor, left = self._file(file, "r+b").fileno(), as_bytes(flat).numpy().data
            first = at = offset + start * flat.element_size()
            while left:
                count = os.pwrite(descriptor, left, at)
                left, at = left[count:], at + count
            _start_writing_out(descriptor, first, at)

    def end(self, chunks: Sequence[Chunk]) -> list[str]:
        if self.mark != INDEX:
            return []
        files = {name: self._places[name][0] for name in self._contents.tensors}
        index = {"metadata": {"total_size": sum(self._sizes.values())}, "weight_map": files}
        (self._options.folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
        return list(self._headers)


def _start_writing_out(descriptor: int, start: int, stop: int) -> None:
    """Have Linux send a range to the disk now, and not only once the file is synced."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


def _in_files(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    """Fill files in order. A tensor above the size has one to itself."""
    groups, used = [list[str]()], 0
    for name, size in sizes.items():
        if groups[-1] and used + size > most:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    return groups


class DcpWriter(Writer):
    """Writes a file for each rank, in which each box of a slab is a chunk."""

    slab_bytes = 2**26
    mark = METADATA

    def write(self, name: str, start: int, flat: Tensor) -> None:
        shape = self._contents.tensors[name][0]
        for (lower, upper), view in source_boxes(copy_of_range(start, start + len(flat)), shape):
            # torch saves all of a tensor's storage, so the chunk gets a slice of that.
            first = (flat.storage_offset() + view.offset) * flat.element_size()
            storage = flat.untyped_storage()[first : first + viewed(flat, view).nbytes]
            size = size_of((lower, upper))
            self._append(name, lower, size, flat.new_empty(0).set_(storage).view(size))

    def _append(self, name: str, lower: Shape, size: Shape, value: Any) -> None:
        options = self._options
        path = f"__{options.rank}_0{f'-{options.tag}' if options.old else ''}.distcp"
        file = self._file(path, "xb")
        offset = file.tell()
        torch.save(value, file)
        file.flush()
        _start_writing_out(file.fileno(), offset, file.tell())
        self.chunks.append(Chunk(name, lower, size, path, offset, file.tell() - offset))

    def begin(self) -> None:
        for name, value in self._contents.values.items():
            self._append(name, (), (), value)
        for name, (shape, dtype) in self._contents.tensors.items():
            if 0 in shape:
                empty = torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
                self._append(name, (0,) * len(shape), shape, empty)

    def end(self, chunks: Sequence[Chunk]) -> list[str]:
        metadata = _metadata(self._contents, chunks)
        (self._options.folder / METADATA).write_bytes(pickle.dumps(metadata))
        return sorted({chunk.file for chunk in chunks})


def _metadata(contents: Contents, chunks: Iterable[Chunk]) -> Any:
    from torch.distributed.checkpoint import metadata as classes

    from ...pytorch.private.checkpoint import DCP_VERSION, StorageInfo

    by_name: dict[str, list[Chunk]] = {}
    for chunk in chunks:
        by_name.setdefault(chunk.name, []).append(chunk)
    entries: dict[str, Any] = dict.fromkeys(contents.values, classes.BytesStorageMetadata())
    places = {classes.MetadataIndex(n): StorageInfo(*by_name[n][0][3:]) for n in contents.values}
    for name, (shape, dtype) in contents.tensors.items():
        own = by_name[contents.ties.get(name, name)]
        boxes = [classes.ChunkStorageMetadata(*map(torch.Size, chunk[1:3])) for chunk in own]
        properties = classes.TensorProperties(torch_dtype(dtype))
        entries[name] = classes.TensorStorageMetadata(properties, torch.Size(shape), boxes)
        for number, chunk in enumerate(own):
            places[classes.MetadataIndex(name, chunk.lower, number)] = StorageInfo(*chunk[3:])
    metadata = classes.Metadata(entries, contents.paths, places, classes.StorageMeta(), DCP_VERSION)
    setattr(metadata, dcp.BLOCKS, contents.blocks)
    return metadata


WRITERS: dict[str, type[Writer]] = {"safetensors": SafetensorsWriter, "dcp": DcpWriter}
