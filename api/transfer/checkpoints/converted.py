"""A checkpoint as a conversion shows it. Each of its shards is a view of what is stored."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from ...executor import dtype_name
from ...executor.arrays.torch import torch_dtype
from ...executor.readers.files import InFile
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import Copy
from ...ir.layout.boxes import is_filled
from ...ir.layout.layout import Layout, Shape
from ...shards.views import ShardView, StoredBoxes, local_copies, split_for, target_boxes
from ...types import Convert
from ..catalog import Catalog, Checkpoint, TensorInfo
from ..conversions.index_map import changes, check_keeps_scales, ties_in, trace
from ..quantizing import SCALE_SUFFIX
from .ranges import are_equal


class ConvertedCheckpoint(Checkpoint):
    def __init__(self, base: Checkpoint, convert: Convert) -> None:
        self._base, self.path, stored = base, base.path, base.catalog
        signatures = {name: (one.shape, one.dtype) for name, one in stored.items()}
        self._map = trace(convert, signatures)
        check_keeps_scales(self._map, signatures)
        self.changes = changes(self._map, stored, "->")
        self._stored, placed = cache(self._stored_boxes), cache(_placed)
        self._views: dict[str, Sequence[tuple[int, ShardView]]] = {}
        tensors = {}
        for name, result in self._map.items():
            if result.copy_of is not None:
                tensors[name] = stored[result.copy_of]
                continue
            parts = [
                ((), None, copy) if one is None else (*self._stored(one)[:2], copy)
                for (one, _, _), copy in result.parts
            ]
            layout, self._views[name] = placed(result.shape, tuple(parts))
            unsplit = None if layout.shape == result.shape else result.shape
            tensors[name] = TensorInfo(layout, result.dtype, unsplit)
        self.catalog = Catalog(tensors, ties_in(self._map, stored.ties), is_as_saved=True)
        renamed = ((name, result.copy_of or "") for name, result in self._map.items())
        self.blocks = {name: base.blocks[old] for name, old in renamed if old in base.blocks}

    def _stored_boxes(self, name: str) -> tuple[Shape, StoredBoxes, list[InFile]]:
        """Return the shape of a stored tensor's layout, its boxes, and the file of each."""
        self._base.check_is_readable(name)
        layout, boxes, files = self._base.catalog[name].layout, [], list[InFile]()
        for rank in layout.ranks:
            for shard, box in enumerate(layout.local_boxes(rank)):
                if not isinstance(file := self._base.locate(name, rank, shard), InFile):
                    raise ShardplanError(f"{brief(name)} is no tensor, so it can only be renamed.")
                if is_filled(box):
                    boxes.append((box, ShardView(len(files), file.view)))
                    files.append(file)
        return layout.shape, tuple(boxes), files

    def check_is_readable(self, name: str) -> None:
        for origin in self._map[name].origins:
            self._base.check_is_readable(origin)

    def locate(self, name: str, rank: int, shard: int) -> InFile | Tensor:
        result = self._map[name]
        if result.copy_of is not None:
            return self._base.locate(result.copy_of, rank, shard)
        number, (file, view) = self._views[name][shard]
        origin, dtypes, value = result.parts[number].origin
        if origin is None:
            dtype = torch_dtype(result.dtype)
            return torch.full((), value, dtype=dtype, device="cpu").expand(view.shape)
        casts = tuple(map(dtype_name, dtypes[1:]))
        return self._stored(origin)[2][file]._replace(view=view, casts=casts)

    def scale_of(self, name: str) -> str | None:
        """Name a tensor's scales only if both are as they were stored, so that the blocks hold."""
        stored, scale = self._map[name].copy_of, self._map.get(name + SCALE_SUFFIX)
        is_as_stored = stored and scale and scale.copy_of == stored + SCALE_SUFFIX
        return name + SCALE_SUFFIX if is_as_stored else None

    def are_equal(self, first: str, second: str, part: int, parts: int) -> bool:
        return are_equal(self, first, second, part, parts)


def _placed(
    shape: Shape, parts: Sequence[tuple[Shape, StoredBoxes | None, Copy]]
) -> tuple[Layout, list[tuple[int, ShardView]]]:
    """Return a result's layout on one rank, and the part and the view that each of its boxes is."""
    shape = split_for(shape, [(own, copy) for own, _, copy in parts])
    boxes, views = [], []
    for number, (own, stored, copy) in enumerate(parts):
        copies = [(0, copy)] if stored is None else local_copies(copy, own, stored)
        for box, view in target_boxes(copies, shape):
            boxes.append(box)
            views.append((number, view))
    return Layout.from_boxes(shape, {0: boxes or [((0,) * len(shape), shape)]}), views
