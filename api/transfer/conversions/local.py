"""Applies an index map to one rank's shards, which gives views of them and moves nothing."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from ...executor import Extent, check_aliasing, dtype_name, library_of, listed
from ...executor.arrays.torch import TORCH
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.strided_copies import Copy, StridedView
from ...ir.layout.boxes import Box
from ...ir.layout.layout import Layout, Shape, shard_table
from ...shards import InBoxes, describe_shards
from ...shards.joining import layout_of, ranks_with_elements
from ...shards.views import (
    ShardView,
    boxes_by_rank,
    cast,
    contiguous,
    local_copies,
    on_the_mesh,
    split_for,
    stored_boxes,
    target_boxes,
    viewed,
)
from ..entries import Entry, Side, Views, about_tensor, extent_of, is_meta, local_shards
from ..tracing.contents import Origin, Part
from .index_map import IndexMap, Result, Signatures, ties_in


class Splitting(NamedTuple):
    """The shape in which a result's boxes are given, and whether its dims may be split further."""

    shape: Shape
    goes_on: bool


class _Held(NamedTuple):
    """A tensor's layout, and this rank's number in it."""

    layout: Layout
    rank: int
    numbering: str | None
    """Which ranks the layout has, the world's or the group's, or None if only this rank's boxes."""


_Parts = Sequence[tuple[_Held | None, Shape | None, Copy]]
"""Each part's origin, if this rank lists it, and its shape, unless it is padding."""


class _Placed(NamedTuple):
    """Where this rank's shards of a result lie in it, and the part that each is a view of."""

    where: Layout | tuple[Box, ...]
    shape: Shape
    views: tuple[tuple[int, ShardView], ...]


class LocalConversion:
    """One rank's shards of the results of an index map."""

    def __init__(
        self,
        index_map: IndexMap,
        entries: Mapping[str, Entry],
        shapes: Signatures,
        splitting: Callable[[str], Splitting],
        side: Side,
        place: tuple[int, int],
        padded: Collection[str] = (),
    ) -> None:
        """`shapes` describes the whole tensors of `entries`. `place` is the rank and group size.

        `padded` names the entries that `local_views` will be asked about.
        """
        self.index_map, self._side = index_map, side
        self._stored_boxes, layouts = cache(stored_boxes), cache(layout_of)

        @cache
        def held(name: str | None) -> _Held | None:
            if name is None or name not in entries:
                return None
            entry, (rank, size) = entries[name], place
            with about_tensor(name, side):
                if entry.is_value:
                    raise ShardplanError("It is no tensor, so a conversion can only rename it.")
                if entry.uses_global_ranks:
                    return _Held(entry.where, sys.modules["torch.distributed"].get_rank(), "world")
                own = describe_shards(entry.where, entry.local(), rank)
                numbering = None if isinstance(own, InBoxes) else "group"
                return _Held(layouts(own, shapes[name][0], rank, size), rank, numbering)

        self._renamed: dict[str, str] = {}
        self._placed: dict[str, _Placed] = {}
        self._elsewhere: dict[str, Entry] = {}
        """The entries of the results that only other ranks hold, which never change."""
        placed = cache(self._place)
        for name, result in index_map.items():
            how = splitting(name)
            if result.copy_of is not None and how.shape == result.shape:
                if result.copy_of in entries:
                    self._renamed[name] = result.copy_of
                continue
            parts = tuple([(held(o.name), _shape_of(o, shapes), copy) for o, copy in result.parts])
            if any(shard_table(one.layout).op for one, _, _ in parts if one):
                self._check_stays_partial(name, result, placed(parts, how))
            if found := placed(parts, how):
                self._placed[name] = found
                if not found.views:
                    self._elsewhere[name] = Applied(entries, side).entry(result, found)
        self._held = {name: held(name) for name in padded}

    def _place(self, parts: _Parts, how: Splitting) -> _Placed | None:
        """Find this rank's shards of a result."""
        shape = split_for(how.shape, [(own or (), copy) for _, own, copy in parts if how.goes_on])
        origins = [held for held, own, _ in parts if own is not None]
        # A rank knows all ranks' shards only if every one of them lists all the origins.
        listers = {held and held.numbering and _listers(held) for held in origins}
        if origins and (first := origins[0]) and first.numbering and len(listers) == 1:
            return self._in_a_layout(parts, first, shape)
        stored = []
        for number, (held, own, copy) in enumerate(parts):
            copies = [(0, copy)] if own is None and self._side == "src" else []
            if held:
                copies += local_copies(copy, held.layout.shape, self._stored_boxes(*held[:2]))
            stored += [(box, (number, view)) for box, view in target_boxes(copies, shape)]
        if 0 in shape:
            stored = [(((0,) * len(shape), shape), (0, ShardView(0, StridedView.whole(shape))))]
        if not stored:
            return None
        return _Placed(tuple(box for box, _ in stored), shape, tuple(view for _, view in stored))

    def _in_a_layout(self, parts: _Parts, first: _Held, shape: Shape) -> _Placed:
        """Work out all ranks' shards, so that they describe the result alike and in few words."""
        if len(parts) == 1 and (found := on_the_mesh(first.layout, parts[0][2], shape)):
            return _Placed(found[0], shape, tuple((0, view) for view in found[1](first.rank)))
        boxes: dict[int, list[Box]] = defaultdict(list)
        views = []
        for number, (held, _, copy) in enumerate(parts):
            if held:
                by_rank = boxes_by_rank(copy, held.layout, shape)
            else:  # every rank of a source has the padding
                ranks = first.layout.ranks if self._side == "src" else ()
                by_rank = dict.fromkeys(ranks, target_boxes([(0, copy)], shape))
            for rank, stored in by_rank.items():
                boxes[rank] += (box for box, _ in stored)
            views += [(number, view) for _, view in by_rank.get(first.rank, ())]
        return _Placed(Layout.from_boxes(shape, boxes, strict=False), shape, tuple(views))

    def _check_stays_partial(self, name: str, result: Result, placed: _Placed | None) -> None:
        is_cast = any(len(origin.dtypes) > 1 for origin, _ in result.parts)
        if is_cast or (placed and not getattr(placed.where, "mesh", None)):
            raise ShardplanError(
                f"{brief(result.origins)[1:-1]} of {self._side} is partial, and {brief(name)} "
                "casts it, joins it to others or cuts through its shards; reduce it first."
            )

    def ties(self, ties: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
        """Return the results that are one weight, given the ties of their origins."""
        listed_here = self._renamed.keys() | self._placed.keys()
        return ties_in({n: one for n, one in self.index_map.items() if n in listed_here}, ties)

    def apply(self, entries: Mapping[str, Entry]) -> "Applied":
        """Return the results' entries, which are views of the present shards of `entries`."""
        applied = Applied(entries, self._side)
        for name, result in self.index_map.items():
            if name in self._renamed:
                applied.entries[name] = entries[self._renamed[name]]
            elif placed := self._placed.get(name):
                applied.entries[name] = self._elsewhere.get(name) or applied.entry(result, placed)
        return applied

    def local_views(self, name: str, part: Part) -> list[ShardView]:
        """Return the views of this rank's shards of a tensor that a part is copied into."""
        if (held := self._held[name]) is None:
            return []
        copies = local_copies(
            part.copy.reversed(), held.layout.shape, self._stored_boxes(*held[:2])
        )
        return [ShardView(shard, copy.views[0]) for shard, copy in copies]


def _listers(held: _Held) -> tuple[str | None, frozenset[int]]:
    """Return the ranks that list a tensor. All ranks of a DTensor's mesh have it, even if empty."""
    is_distributed = held.numbering == "world"
    ranks = held.layout.ranks if is_distributed else ranks_with_elements(held.layout)
    return held.numbering, frozenset(ranks)


def _shape_of(origin: Origin, shapes: Signatures) -> Shape | None:
    return None if origin.name is None else shapes[origin.name][0]


class Applied:
    """The entries of a conversion's results for one run."""

    def __init__(self, held: Mapping[str, Entry], side: Side) -> None:
        self.entries: dict[str, Entry] = {}
        self._held, self._side = held, side
        self._shards: dict[str, list[Any]] = {}
        self._copied: dict[Extent, tuple[Any, Any]] = {}
        """Each shard that is not contiguous, with its copy. A tied one has only one copy."""

    def shards(self, name: str) -> list[Any]:
        """Return a tensor's shards, with a contiguous copy in place of each that is not."""
        if name not in self._shards:
            self._shards[name] = []
            for shard in listed(local_shards(self._held[name], name, self._side)):
                library = library_of(shard, what := f"Tensor {brief(name)} of {self._side}")
                accept = library.accept_input if self._side == "src" else library.accept_output
                own = contiguous(plain := accept(shard, what))
                if own is not plain:
                    own = self._copied.setdefault(extent_of(plain), (plain, own))[1]
                self._shards[name].append(own)
        return self._shards[name]

    def entry(self, result: Result, placed: _Placed) -> Entry:
        views = []
        for number, (shard, view) in placed.views:
            origin = result.parts[number].origin if result.parts else Origin(None, (), 0)
            if origin.name is None:
                views.append(viewed(self._constant(origin.value, result.dtype), view))
                continue
            views.append(viewed(self.shards(origin.name)[shard], view))
            for dtype in origin.dtypes[1:] if self._side == "src" else ():
                views[-1] = cast(views[-1], dtype_name(dtype))
        if any(map(is_meta, views)):  # matching then asks for memory, and takes new views
            views = [view.to("meta") for view in views]
        entry = Views(placed.where, views, placed.shape, result.shape)
        origins = [self._held[name] for name in result.origins if name in self._held]
        entry.is_whole = bool(origins) and all(one.is_whole for one in origins)
        entry.uses_global_ranks = isinstance(placed.where, Layout) and origins[0].uses_global_ranks
        return entry

    def _constant(self, value: Any, dtype: str) -> Any:
        """Return one element, in the library and on the device of this rank's shards."""
        shards = (shard for entry in self._held.values() for shard in listed(entry.shards()))
        like = next(shards, None)
        library = TORCH if like is None else library_of(like, "A shard")
        device = "cpu" if like is None else library.accept_input(like, "A shard").device
        element = library.empty((1,), dtype, device)
        element[...] = value
        return element

    def check_copies_hide_no_overlap(self) -> None:
        """Refuse shards that overlap, which matching cannot see once some have been copied."""
        titles = {
            extent_of(library_of(shard, "A shard").accept_output(shard, "A shard")): name
            for name, entry in (self._held.items() if self._copied else ())
            for shard in listed(entry.local())
            if not is_meta(shard)
        }
        check_aliasing(list(titles), [f"Tensor {name!r} of dst" for name in titles.values()])

    def write_back(self) -> None:
        """Copy what a run has written into the shards that are not contiguous."""
        for shard, written in self._copied.values():
            shard[...] = written
