"""One rank's destination as boxes of whole tensors, for a source that it reads by itself."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

from ..executor import Extent, check_aliasing, dtype_name, listed
from ..ir.dtypes import check_cast, dtype_of
from ..ir.errors import ShardplanError, brief, suggest
from ..ir.garbage import collector_paused
from ..ir.layout.cells import Box
from ..ir.layout.layout import Layout, Shape, shard_table
from ..local_shards import describe_shards
from ..planner import warn_of_unscaled_cast
from .block_scaled import check_scales_go_too
from .box_views import BoxedShards, as_tensor
from .discovery import check_shapes, nothing_wanted
from .entries import Entry
from .loaders import LoaderSide
from .replay import Offered
from .sides import Side, is_loader


class Targets:
    """What a rank wants of the tensors on offer. `rank` is its place in its job."""

    @collector_paused()
    def __init__(self, side: Side, offered: Offered, rank: int) -> None:
        self.side, self._rank = side, rank
        boxed_for = cache(BoxedShards)
        self._boxed: dict[str, BoxedShards] = {}
        self._addresses: list[Extent] = []
        for name in _one_name_each(side, offered):
            if name not in offered:
                raise ShardplanError(
                    f"{brief(name)} is in dst but not in the source{suggest(name, offered)}; "
                    "give both sides the same names."
                )
            with side.about(name):
                self._boxed[name] = boxed_for(*self._layout(side.entries[name], offered[name][0]))
        views = self._views(side.entries)
        self.boxes: dict[str, list[Box]] = {name: self._boxed[name].boxes for name in views}
        self.dtypes = {name: dtype_name(own[0].dtype) for name, own in views.items()}
        for (held, wanted), name in {
            (offered[n][1], own): n for n, own in self.dtypes.items()
        }.items():
            with side.about(name):
                check_cast(dtype_of(held), dtype_of(wanted), stays_pending=False)
            warn_of_unscaled_cast(f"Tensor {brief(name)}", dtype_of(held), dtype_of(wanted))
        self.taken = sorted({*side.taken, *side.entries} & offered.keys())
        """The sources that this rank has a use for, even if it needs none of their elements."""
        dtypes = {name: (offered[name][1], own) for name, own in self.dtypes.items()}
        check_scales_go_too(dtypes, offered.keys() - self.taken)

    def _layout(self, entry: Entry, shape: Shape) -> tuple[Layout, int]:
        """Return a layout in which a rank has just this entry's shards, and that rank."""
        layout, rank = entry.where, self._rank
        if entry.is_in_world:
            rank = sys.modules["torch.distributed"].get_rank()
        elif not isinstance(layout, Layout):
            boxes = describe_shards(layout, None, rank).get("boxes")
            if boxes is None:
                raise ShardplanError("A slab has no place of its own; give its box, or a Layout.")
            if self.side.is_module and boxes[0][1] != shape:
                raise _other_shape(boxes[0][1], shape)
            layout = _layout_of_boxes(shape, boxes or (((0,) * len(shape),) * 2,), rank)
        if layout.shape != shape:
            raise _other_shape(layout.shape, shape)
        if shard_table(layout).op:
            raise ShardplanError(f"It is pending, as {layout}; give a layout of whole values.")
        return layout, rank

    def for_a_run(self) -> tuple[dict[str, list[Tensor]], Callable[[], None] | None]:
        """Return the view of each box as it is now, and what is left to do after writing."""
        entries = self.side.for_a_run(None)
        views = self._views(entries)
        for name, own in views.items():
            if dtype_name(own[0].dtype) != self.dtypes[name]:
                raise ShardplanError(
                    f"Tensor {brief(name)} of dst is no longer {self.dtypes[name]}; keep it so."
                )
        return views, self.side.after_a_run({name: entries[name] for name in self._boxed})

    def _views(self, entries: Mapping[str, Entry]) -> dict[str, list[Tensor]]:
        views = {}
        for name, boxed in self._boxed.items():
            with self.side.about(name):
                local = listed(entries[name].local())
                shards = [as_tensor(one, "Its shard", is_written=True) for one in local]
                if any(shard.is_meta for shard in shards):
                    raise ShardplanError("It has no memory; call to_empty() on its module first.")
                check_shapes(boxed.layout, boxed.local_shape, [s.shape for s in shards])
            if own := boxed.views(shards):
                views[name] = own
        # A loader's views are known to be apart, and its whole tensors are new each time.
        if not isinstance(self.side, LoaderSide):
            self._check_are_apart(views)
        return views

    def _check_are_apart(self, views: Mapping[str, Sequence[Tensor]]) -> None:
        every = (view for own in views.values() for view in own)
        extents = [Extent(v.data_ptr(), v.shape, v.stride(), v.element_size()) for v in every]
        if extents != self._addresses:
            names = [f"Tensor {name!r} of dst" for name, own in views.items() for _ in own]
            check_aliasing(extents, 0, names)
            self._addresses = extents


@lru_cache(maxsize=1024)
def _layout_of_boxes(shape: Shape, boxes: tuple[Box, ...], rank: int) -> Layout:
    return Layout.from_boxes(shape, {rank: boxes}, strict=False)


def _other_shape(own: Shape, source: Shape) -> ShardplanError:
    return ShardplanError(f"It has shape {own}, but its source {source}; make them the same.")


def _one_name_each(side: Side, offered: Offered) -> list[str]:
    """List a side's names. Of a tied weight's, only the first that is on offer counts."""
    chosen = {first: name for name, first in reversed(side.tied.items()) if name in offered}
    return [name for name in side.entries if chosen.get(side.tied.get(name, ""), name) == name]


def side_of(dst: Any, offered: Offered) -> Side:
    return LoaderSide(dst, offered) if is_loader(dst) else Side(dst, "dst")


def check_wanted(
    offered: Offered, taken: Collection[str], tied: Iterable[Sequence[str]], *, strict: bool
) -> None:
    """Refuse to take nothing. If `strict`, each source must be taken under one of its names."""
    if not taken:
        raise nothing_wanted(offered)
    spare = {name for names in tied if any(name in taken for name in names) for name in names}
    if strict and (lone := [name for name in offered if name not in taken and name not in spare]):
        raise ShardplanError(
            f"{brief(lone)[1:-1]} {'is' if len(lone) == 1 else 'are'} in the source but in no "
            "rank's dst; add to dst, or pass strict=False."
        )


def check_ties(side: Side, offered: Offered, tied: Iterable[Sequence[str]]) -> None:
    """Refuse a weight that `side` has tied, if the source has several weights under its names."""
    weight_of = {name: names[0] for names in tied for name in names}
    seen: dict[str, str] = {}
    for name in (name for name in side.tied if name in offered):
        other = seen.setdefault(side.tied[name], name)
        if weight_of.get(name, name) != weight_of.get(other, other):
            raise ShardplanError(
                f"{brief(other)} and {brief(name)} are tied in dst, but not in the source; "
                "tie them on both sides, or list one."
            )
