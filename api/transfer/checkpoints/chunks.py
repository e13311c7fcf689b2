"""What the formats share: tensors that are stored in chunks, and plain values."""

import json
from abc import abstractmethod
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Layout, Shape
from ...ir.layout.mesh import Mesh
from ..catalog import Catalog, Checkpoint, TensorInfo
from ..quantizing import SCALE_SUFFIX
from ..values import encoded

if TYPE_CHECKING:
    from torch import Tensor

    from ...executor.readers.files import InFile


class ChunkedCheckpoint(Checkpoint):
    """A format adds its tensors and values, and then calls `finish`. A chunk is a rank of a layout.

    A tensor that cannot be read is still listed, and is refused only if it is wanted.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.blocks = path, {}
        self._tensors: dict[str, TensorInfo] = {}
        self._values: dict[str, Any] = {}
        self._problems: dict[str, str] = {}
        self._layout = cache(_layout_of)

    def add_tensor(self, name: str, shape: Shape, dtype: str, chunks: tuple[Box, ...]) -> None:
        if dtype not in DTYPES:
            self.refuse(name, f"is {dtype}, whose elements cannot be moved; save it as uint8")
        try:
            layout = self._layout(shape, chunks)
        except ShardplanError as error:
            layout = self._layout(shape, None)
            self.refuse(name, f"lacks chunks, or has some that overlap ({error}); save it again")
        self._tensors[name] = TensorInfo(layout, dtype if dtype in DTYPES else "uint8")

    def add_value(self, name: str, value: Any) -> None:
        self._values[name] = words = encoded(value)
        self._tensors[name] = TensorInfo(self._layout(words.shape, None), "int64", is_value=True)

    def refuse(self, name: str, problem: str) -> None:
        self._problems.setdefault(name, problem)

    def finish(self, *, is_as_saved: bool) -> None:
        self.catalog = Catalog(self._tensors, is_as_saved=is_as_saved)
        scaled = [name for name in self.catalog if self.scale_of(name)]
        if scaled and (block := _configured_block(self.path)):
            self.blocks = dict.fromkeys(scaled, block) | self.blocks

    def scale_of(self, name: str) -> str | None:
        return scale if (scale := name + SCALE_SUFFIX) in self.catalog else None

    def are_equal(self, first: str, second: str, part: int, parts: int) -> bool:
        from .ranges import are_equal  # loads torch

        return are_equal(self, first, second, part, parts)

    def check_is_readable(self, name: str) -> None:
        if name in self._problems:
            raise ShardplanError(f"{brief(name)} in {str(self.path)!r} {self._problems[name]}.")

    def locate(self, name: str, rank: int, shard: int) -> "InFile | Tensor":
        if name in self._values:
            import torch

            return torch.from_numpy(self._values[name])
        return self.locate_chunk(name, rank)

    @abstractmethod
    def locate_chunk(self, name: str, number: int) -> "InFile | Tensor":
        """Say where one of the chunks that were given to `add_tensor` is stored."""


def _layout_of(shape: Shape, chunks: tuple[Box, ...] | None) -> Layout:
    if chunks is None or 0 in shape or chunks == (((0,) * len(shape), shape),):
        return Layout(shape, Mesh([1]), "R")
    return Layout.from_boxes(shape, {number: [box] for number, box in enumerate(chunks)})


def _configured_block(path: Path) -> Shape:
    """Return the block that a transformers configuration beside a checkpoint states, or ()."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
        return tuple(map(int, config["quantization_config"]["weight_block_size"]))
    return ()
