"""A loader as a destination: a function that takes (name, whole tensor) pairs into an engine."""

import gc
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..executor import Extent, check_aliasing
from ..executor.arrays.torch import torch_dtype
from ..ir.errors import ShardplanError, brief
from ..ir.layout.cells import Box
from ..ir.layout.layout import Shape
from .entries import Entry
from .sides import Named, Side
from .tracing import KeepingData, Recorder, Write

logger = logging.getLogger("shardplan")

Loader = Callable[[Iterable[tuple[str, Tensor]]], object]
Offered = Mapping[str, tuple[Shape, str]]
"""The shape and the dtype of each whole tensor."""


class _Place(NamedTuple):
    """A view of the engine's memory. It holds that weakly, and so notices if it is replaced."""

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
    tiles = False

    def __init__(self, boxes: list[Box], views: Callable[[], list[Tensor]]) -> None:
        self.where, self.value, self._views = boxes, views, []

    def shards(self) -> Any:
        return self.value()


class LoaderSide(Side):
    """One rank's loader, as the boxes that it takes. It is traced again for new storage."""

    def __init__(self, loader: Loader, offered: Offered) -> None:
        self.given, self.name, self.is_module, self.tied = loader, "dst", False, {}
        self._offered = offered
        self._trace(loader)
        self._planned = {name: entry.where for name, entry in self.entries.items()}
        if self.whole:
            logger.warning("The loader cannot be traced for %s, which go whole", list(self.whole))

    def _trace(self, loader: Loader) -> None:
        writes, self.whole, self.taken = _traced(loader, self._offered)
        boxes, places = defaultdict(list), defaultdict(list)
        self._fills: tuple[list[tuple[_Place, Any]], ...] = [], []
        """Those that a copy overwrites in part, and the others."""
        by_storage = _by_storage(writes)
        for write in writes:
            if write.box:
                boxes[str(write.name)].append(write.box)
                places[str(write.name)].append(_Place.of(write.target))
            else:
                own = by_storage[id(write.target.untyped_storage())]
                later = own[[id(one) for one in own].index(id(write)) :]
                is_under = any(one.box and _overlap([write, one]) for one in later)
                self._fills[not is_under].append((_Place.of(write.target), write.value))
        self._storages = [
            weakref.ref(own[0].target.untyped_storage()) for own in by_storage.values()
        ]
        self._loader, self._device = loader, writes[0].target.device if writes else "cpu"
        traced = {n: _LoaderEntry(own, partial(_views, places[n])) for n, own in boxes.items()}
        self.entries = traced | self._whole_entries()

    def _whole_entries(self) -> dict[str, Entry]:
        """Return entries whose tensors are made anew whenever they are asked for."""
        entries: dict[str, Entry] = {}
        for name in self.whole:
            shape, dtype = self._offered[name]
            make = partial(_whole, shape, torch_dtype(dtype), self._device)
            entries[name] = _LoaderEntry([((0,) * len(shape), shape)], make)
        return entries

    def for_a_run(self, fresh: Named) -> dict[str, Entry]:
        loader: Any = self.given if fresh is None else fresh
        if not callable(loader):
            raise ShardplanError(f"dst is {brief(fresh)}, but was a loader; pass one again.")
        storages = (storage() for storage in self._storages)
        if loader != self._loader or not all(one is not None and one.nbytes() for one in storages):
            self._trace(loader)
        if {name: entry.where for name, entry in self.entries.items()} != self._planned:
            raise ShardplanError("The loader now takes other slices than before; start anew.")
        entries = dict(self.entries)
        for name in self.whole:
            entries[name] = Entry(entries[name].where, entries[name].shards())
        return entries

    def before_writing(self) -> None:
        for place, value in self._fills[0]:
            place.view().fill_(value)

    def after_a_run(self, entries: Mapping[str, Entry]) -> Callable[[], None]:
        loader = self._loader

        def finish() -> None:
            for place, value in self._fills[1]:
                place.view().fill_(value)
            if self.whole:
                # A run works in inference mode, in which a loader could make no parameter.
                with torch.inference_mode(False), torch.no_grad():
                    loader((name, entries[name].shards()[0]) for name in self.whole)

        return finish


def _views(places: Sequence[_Place]) -> list[Tensor]:
    return [place.view() for place in places]


def _whole(shape: Shape, dtype: torch.dtype, device: Any) -> list[Tensor]:
    return [torch.empty(shape, dtype=dtype, device=device)]


def _traced(loader: Loader, offered: Offered) -> tuple[list[Write], list[str], set[str]]:
    """Return the writes to replay, the tensors that need the real loader, and all that it takes."""
    recorder = _record(loader, offered, offered)
    whole = recorder.untraceable
    writes = _without_overwritten(recorder.writes)
    dtypes = defaultdict(set)
    for write in (write for write in writes if write.box):
        dtypes[write.name].add((write.target.dtype, write.target.device))
    whole |= {name for name, own in dtypes.items() if len(own) > 1}
    for own in _by_storage(write for write in writes if write.box).values():
        if _overlap(own):
            whole |= {write.name for write in own}
    # Some loaders insist on getting every tensor.
    names = [name for name in offered if name in whole]
    if None in whole or (names and None in _record(loader, offered, names).untraceable):
        return [], list(offered), set(offered)
    return (
        [write for write in writes if write.name not in whole],
        names,
        recorder.taken | set(names),
    )


def _record(loader: Loader, offered: Offered, names: Collection[str]) -> Recorder:
    """Run a loader on stand-ins. Where one makes it raise, it goes on with the next."""
    recorder, rest = Recorder(), iter(names)

    def stand_ins() -> Iterator[tuple[str, Tensor]]:
        for name in rest:
            shape, dtype = offered[name]
            yield name, recorder.stand_in(name, shape, torch_dtype(dtype))
        recorder.current = None

    is_complete = len(names) == len(offered)
    with _parameters_restored(loader), torch.no_grad(), KeepingData(recorder), recorder:
        while True:
            try:
                loader(stand_ins())
                break
            except Exception as error:
                name = recorder.current
                if name is None and is_complete:
                    raise _refusal("the tensors", error) from error
            recorder.untraceable.add(name)
            if name is None:
                break
            _try_with_values(loader, name, *offered[name])
            is_complete, recorder.current = False, None
        if recorder.still_held():
            gc.collect()
        recorder.untraceable |= recorder.still_held()
    return recorder


def _try_with_values(loader: Loader, name: str, shape: Shape, dtype: str) -> None:
    """Raise if a loader refuses a real tensor too, and so did not only want its values."""
    is_taken = False

    def one_tensor() -> Iterator[tuple[str, Tensor]]:
        nonlocal is_taken
        yield name, torch.zeros(shape, dtype=torch_dtype(dtype))
        is_taken = True

    try:
        loader(one_tensor())
    except Exception as error:
        if not is_taken:
            raise _refusal(f"{brief(name)} of shape {shape}", error) from error


def _refusal(what: str, error: Exception) -> ShardplanError:
    return ShardplanError(
        f"The loader refuses {what} ({type(error).__name__}: {error}); check that the source is "
        "of the same model."
    )


@contextmanager
def _parameters_restored(loader: Loader) -> Iterator[None]:
    """If the loader is a module's method, put back any parameter or buffer that it replaces."""
    engine = getattr(loader, "__self__", None)
    modules = engine.modules() if isinstance(engine, torch.nn.Module) else ()
    tables: list[dict[str, Any]] = [own for m in modules for own in (m._parameters, m._buffers)]
    saved = list(map(dict, tables))
    try:
        yield
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.update(before)


def _without_overwritten(writes: Sequence[Write]) -> list[Write]:
    """Keep only the last of several writes to the same view, as for a tied weight."""
    last = {(id(w.target.untyped_storage()), _Place.of(w.target).geometry): w for w in writes}
    kept = set(map(id, last.values()))
    return [write for write in writes if id(write) in kept]


def _by_storage(writes: Iterable[Write]) -> dict[int, list[Write]]:
    by_storage = defaultdict(list)
    for write in writes:
        by_storage[id(write.target.untyped_storage())].append(write)
    return by_storage


def _overlap(writes: Sequence[Write]) -> bool:
    views = (write.target for write in writes)
    extents = [Extent(v.data_ptr(), tuple(v.shape), v.stride(), v.element_size()) for v in views]
    try:
        check_aliasing(extents, 0, ["A write"] * len(extents))
    except ShardplanError:
        return True
    return False
