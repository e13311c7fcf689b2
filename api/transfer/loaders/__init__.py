"""A loader as a destination: a function that takes (name, whole tensor) pairs into an engine."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...executor.arrays.torch import torch_dtype
from ...ir.errors import ShardplanError, brief
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Shape
from ...pytorch.private.modules import tensor_tables
from ...types import Loader
from ..catalog import Catalog
from ..destinations import Destination
from ..entries import Entry
from .replay import call_loader, modules_of, replay_of

logger = logging.getLogger("shardplan")


class _Place(NamedTuple):
    """A view of the engine's memory that does not keep its storage alive."""

    storage: weakref.ref[Any]
    dtype: torch.dtype
    geometry: tuple[int, Shape, tuple[int, ...]]

    @classmethod
    def of(cls, view: Tensor) -> "_Place":
        geometry = int(view.storage_offset()), tuple(view.shape), view.stride()
        return cls(weakref.ref(view.untyped_storage()), view.dtype, geometry)

    def view(self) -> Tensor:
        storage: Any = self.storage()
        offset, shape, strides = self.geometry
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, offset, shape, strides)


class _LoaderEntry(Entry):
    """An entry whose views are made whenever they are asked for, so that it keeps none alive."""

    def __init__(self, boxes: list[Box], views: Callable[[], list[Tensor]]) -> None:
        self.where, self.value, self.views_to_check = boxes, views, []

    def shards(self) -> Any:
        return self.value()


class _Memory:
    """Tells whether an engine still uses the memory that a trace has found. It keeps none alive."""

    def __init__(self, loader: Loader, targets: Sequence[Tensor], used: Sequence[Tensor]) -> None:
        self._loader, self._identities = loader, _identities(loader)
        storages = {id(own): own for own in map(Tensor.untyped_storage, targets)}
        self._storages = list(map(weakref.ref, storages.values()))
        pairs = ((tensor, id(tensor.untyped_storage())) for tensor in used)
        self._owners = [(weakref.ref(tensor), own) for tensor, own in pairs if own in storages]

    def is_that_of(self, loader: Loader) -> bool:
        storages = (storage() for storage in self._storages)
        owners = ((owner(), storage) for owner, storage in self._owners)
        return (
            (loader, _identities(loader)) == (self._loader, self._identities)
            and all(storage is not None and storage.nbytes() for storage in storages)
            and all(t is not None and id(t.untyped_storage()) == own for t, own in owners)
        )


def _identities(loader: Loader) -> list[int]:
    tables = (table for own in modules_of(loader) for table in tensor_tables(own))
    return [id(tensor) for table in tables for tensor in table.values()]


class LoaderDestination(Destination):
    """The boxes that one rank's loader copies, as found by tracing it."""

    may_overlap = False  # tracing has found the overlaps, and whole tensors are new each time

    def __init__(self, loader: Loader) -> None:
        self._given = loader

    def bind(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._trace(self._given)
        self._planned = {name: entry.where for name, entry in self.entries.items()}
        if self.whole:
            logger.warning("The loader cannot be traced for %s, which go whole", list(self.whole))

    def _trace(self, loader: Loader) -> None:
        replay = replay_of(loader, self._catalog)
        self.whole, self.used, self._loader = replay.whole, replay.taken, loader
        self._needs_inference_mode = replay.needs_inference_mode
        self._early_fills, self._late_fills = (
            [(_Place.of(write.target), write.value) for write in fills]
            for fills in (replay.early_fills, replay.late_fills)
        )
        boxes, places = defaultdict(list), defaultdict(list)
        for name, target, box, _ in replay.copies:
            assert name is not None and box is not None
            boxes[name].append(box)
            places[name].append(_Place.of(target))
        targets = [one.target for one in (*replay.copies, *replay.early_fills, *replay.late_fills)]
        self._memory = _Memory(loader, targets, replay.engine_tensors)
        entries = {n: _LoaderEntry(own, partial(_views, places[n])) for n, own in boxes.items()}
        for name in self.whole:
            shape, dtype = self._catalog[name].shape, self._catalog[name].dtype
            make = partial(_whole, shape, dtype, targets[0].device if targets else "cpu")
            entries[name] = _LoaderEntry([((0,) * len(shape), shape)], make)
        self.entries = entries

    def current(self, fresh: Any = None) -> dict[str, Entry]:
        loader = self._given if fresh is None else fresh
        if not callable(loader):
            raise ShardplanError(f"dst is {brief(fresh)}, but was a loader; pass one again.")
        if not self._memory.is_that_of(loader):
            self._trace(loader)
        if {name: entry.where for name, entry in self.entries.items()} != self._planned:
            raise ShardplanError("The loader now takes other slices than before; start anew.")
        entries = dict(self.entries)
        for name in self.whole:
            entries[name] = Entry(entries[name].where, entries[name].shards())
        return entries

    def before_writing(self) -> None:
        _fill(self._early_fills)

    def after_writing(self, entries: Mapping[str, Entry]) -> Callable[[], None]:
        loader, fills = self._loader, self._late_fills

        def finish() -> None:
            _fill(fills)
            if self.whole:
                pairs = ((name, entries[name].shards()[0]) for name in self.whole)
                # A run works in inference mode, in which a loader could make no parameter.
                with torch.inference_mode(self._needs_inference_mode), torch.no_grad():
                    call_loader(loader, pairs)

        return finish


def _fill(fills: Sequence[tuple[_Place, Any]]) -> None:
    for place, value in fills:
        place.view().fill_(value)


def _views(places: Sequence[_Place]) -> list[Tensor]:
    return [place.view() for place in places]


def _whole(shape: Shape, dtype: str, device: Any) -> list[Tensor]:
    return [torch.empty(shape, dtype=torch_dtype(dtype), device=device)]
