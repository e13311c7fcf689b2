"""Matches a destination to a source, for `Transfer`, `Subscriber` and `load` alike.

Every check of names, shapes, dtypes, ties and replicas is made here, before anything is written,
and raises the same error on all ranks.
"""

import hashlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from ..executor import Extent, check_aliasing, library_of, listed
from ..ir.caches import collector_paused
from ..ir.dtypes import check_cast, dtype_of
from ..ir.errors import ShardplanError, about, brief, suggest
from ..ir.layout.layout import Layout, Shape, shard_table
from ..planner import warn_of_unscaled_cast
from ..shards import (
    InBoxes,
    InLayout,
    LocalShards,
    Part,
    check_shapes,
    describe_shards,
    parts_of,
    shard_metadata,
    views_of,
)
from ..shards.joining import Joined, absent_rank, join, layout_of, ranks_with_elements
from ..views.units import counted, size
from .catalog import Catalog, Source
from .destinations import Destination, TensorDestination
from .entries import Entry
from .named_tensors import about_tensor, is_module, local_shards
from .peers import Peers
from .quantizing import check_scales_go_too


def destination_of(dst: Any) -> Destination:
    """Return the destination for what a caller passes as `dst`."""
    if isinstance(dst, Destination):
        return dst
    if callable(dst) and not is_module(dst):
        from .loaders import LoaderDestination

        return LoaderDestination(dst)
    return TensorDestination(dst)


class Place:
    """Where this rank's shards of a destination lie. Tensors of one shape and layout share it."""

    def __init__(self, layout: Layout, rank: int, described: LocalShards | None) -> None:
        """`described` is None if the group cannot express the layout, which has other ranks."""
        self.layout, self.rank, self.is_cut = layout, rank, described is None
        self.shapes = tuple(shard_table(layout).shapes_of(rank))
        if self.is_cut and shard_table(layout).op:
            raise ShardplanError(f"It is partial, as {layout!r}; pass a group with all its ranks.")
        self.described = described or InBoxes(tuple(part.box for part in self.parts))

    @cached_property
    def parts(self) -> list[Part]:
        return parts_of(self.layout, self.rank)


class Wanted(NamedTuple):
    """A tensor of which this rank wants elements."""

    place: Place
    dtype: str


class Wish(NamedTuple):
    """The tensors, by their numbers, that a rank wants in one place and dtype.

    The dtype is None if the rank only lists them, and has none of their elements.
    """

    shards: LocalShards
    dtype: str | None
    numbers: tuple[int, ...]


class _Report(NamedTuple):
    wishes: tuple[Wish, ...]
    used: tuple[int, ...]
    whole: tuple[int, ...]
    to_compare: tuple[tuple[str, str], ...]
    """Pairs of names that are tied in the destination, but not in the catalog."""
    strict: bool
    names: str
    """A hash of the catalog's names, on which the numbers depend."""


class Match:
    """A destination whose tensors all have a source that fits. All ranks construct this together.

    Unless `strict`, tensors of the source that no rank wants are passed over.
    """

    destination: Destination

    def __init__(self, source: Source, dst: Any, peers: Peers, *, strict: bool) -> None:
        self.source, self.peers = source, peers
        self.wanted: dict[str, Wanted] = {}
        self._names = list(source.catalog)
        self._separate: list[Extent] = []

        def match_destination() -> _Report:
            self.destination = destination_of(dst)
            self.destination.bind(source.catalog)
            with collector_paused():
                return self._match_own(bool(strict))

        self._reports = peers.gather(_Report, match_destination)
        self._reports.agreed(lambda one: one.names, "hash of the source's names")
        self._distinct = self._reports.distinct()
        self._check_ties()
        self._check_no_rank_is_absent()
        self._used = self._check_all_is_wanted(
            self._reports.agreed(lambda one: one.strict, "strict")
        )

    def _match_own(self, strict: bool) -> _Report:
        """Check this rank's entries against the catalog, and say what it wants."""
        catalog, destination = self.source.catalog, self.destination
        names, to_compare = _one_name_each(destination, catalog)
        place_of = cache(self._place)
        wishes: dict[tuple[Place, str | None], list[int]] = defaultdict(list)
        for name, other_names in names.items():
            self.source.check_is_readable(name)
            entry, shape = destination.entries[name], catalog[name].shape
            with about_tensor(name, "dst"):
                local = entry.local()
                found = shard_metadata(local, "Its shard")
                own = describe_shards(entry.where, local, self.peers.rank)
                _check_whole_shape(entry, own, shape)
                place = place_of(own, shape, entry.uses_global_ranks)
                check_shapes(entry.where, place.shapes, found.shapes)
                if found.device_type == "meta" and not self.peers.is_fake:
                    raise ShardplanError("It has no memory; call to_empty() on its module first.")
            has_elements = not all(0 in own for own in place.shapes)
            if has_elements and found.dtype:
                self.wanted[name] = Wanted(place, found.dtype)
            dtype = found.dtype if has_elements or not math.prod(shape) else None
            wishes[place, dtype].append(catalog.numbers[name])
            for other in other_names:  # which other ranks may list as weights of their own
                wishes[place, None].append(catalog.numbers[other])
        used = {*destination.used, *destination.entries} & catalog.keys()
        self._check_casts(used)
        self.check_are_separate(self.shards_in(destination.entries))
        return _Report(
            tuple(
                Wish(place.described, dtype, tuple(own)) for (place, dtype), own in wishes.items()
            ),
            tuple(sorted(catalog.numbers[name] for name in set(destination.used) - names.keys())),
            tuple(catalog.numbers[name] for name in destination.whole),
            tuple(to_compare),
            strict,
            hashlib.sha256(repr(self._names).encode()).hexdigest()[:12],
        )

    def _place(self, own: LocalShards, shape: Shape, uses_global_ranks: bool) -> Place:
        peers = self.peers
        if not (uses_global_ranks and isinstance(own, InLayout)):
            layout = layout_of(own, shape, peers.rank, peers.size)
            return Place(layout, peers.rank, own if isinstance(own, InBoxes) else InLayout(layout))
        with suppress(ShardplanError):
            if set((layout := peers.renumbered(own.layout)).ranks) <= set(peers.ranks):
                return self._place(InLayout(layout), shape, uses_global_ranks=False)
        # The other ranks of a DTensor may be in a group of their own, as replicas often are.
        return Place(own.layout, sys.modules["torch.distributed"].get_rank(), None)

    def _check_casts(self, used: Collection[str]) -> None:
        catalog = self.source.catalog
        dtypes = {name: (catalog[name].dtype, own.dtype) for name, own in self.wanted.items()}
        examples = {pair: name for name, pair in dtypes.items() if pair[0] != pair[1]}
        for (held, wanted), name in examples.items():
            with about_tensor(name, "dst"):
                check_cast(dtype_of(held), dtype_of(wanted), stays_partial=False)
            warn_of_unscaled_cast(f"Tensor {brief(name)}", dtype_of(held), dtype_of(wanted))
        check_scales_go_too(dtypes, catalog.keys() - used)

    def _check_ties(self) -> None:
        """Refuse a weight that is tied in the destination, if its names have different sources."""
        pairs = sorted({pair for report, _ in self._distinct for pair in report.to_compare})
        part = self.peers.ranks.index(self.peers.rank), len(self.peers.ranks)

        def compare_tied_weights() -> list[bool]:
            return [self.source.are_equal(*pair, *part) for pair in pairs]

        results = self.peers.gather(list[bool], compare_tied_weights) if pairs else {}
        for number, (first, second) in enumerate(pairs):
            if not all(own[number] for own in results.values()):
                raise ShardplanError(
                    f"{brief(first)} and {brief(second)} are tied in dst, but not in the source; "
                    "tie them on both sides, or list one."
                )

    def _check_no_rank_is_absent(self) -> None:
        """Refuse a layout whose ranks do not all list the tensor, as a shard would go stale."""
        listing: dict[Layout, dict[int, set[int]]] = defaultdict(lambda: defaultdict(set))
        for report, _ in self._distinct:
            for shards, _, numbers in report.wishes:
                if isinstance(shards, InLayout):
                    listing[shards.layout][id(report)].update(numbers)
        for layout, by_report in listing.items():
            numbers_in_all = set().union(*by_report.values())
            for rank in sorted(ranks_with_elements(layout)):
                own = by_report.get(id(self._reports.get(rank)), set())
                if len(own) < len(numbers_in_all):
                    with about_tensor(self._names[min(numbers_in_all - own)], "dst"):
                        raise absent_rank(rank, layout)

    def _check_all_is_wanted(self, strict: bool | None) -> set[str]:
        """Return the tensors that some rank wants. If `strict`, that must be all of them."""
        numbers: set[int] = set()
        for report, _ in self._distinct:
            numbers.update(report.used, *(wish.numbers for wish in report.wishes))
        used, catalog = {self._names[number] for number in numbers}, self.source.catalog
        if not used:
            raise self._nothing_wanted()
        unused = (name for name in catalog if name not in used)
        if strict and (left := [n for n in unused if used.isdisjoint(catalog.names_of(n))]):
            raise ShardplanError(
                f"{brief(left)[1:-1]} {'is' if len(left) == 1 else 'are'} in the source but in no "
                "rank's dst; add to dst, or pass strict=False."
            )
        return used

    def _nothing_wanted(self) -> ShardplanError:
        return ShardplanError(
            f"No rank's dst takes any of {brief(self._names)}; give both sides the same names."
        )

    def wishes_of(self, rank: int) -> Iterator[Wish]:
        """Yield what a rank wants elements of."""
        return (wish for wish in self._reports[rank].wishes if wish.dtype)

    def layouts(self) -> Iterator[tuple[str, str, Joined]]:
        """Yield each wanted tensor's name, a dtype, and the layout in which ranks want it so."""
        listing: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(dict)
        for index, (report, _) in enumerate(self._distinct):
            for position, (_, dtype, numbers) in enumerate(report.wishes):
                for number in numbers if dtype else ():
                    listing[number].setdefault(dtype or "", []).append((index, position))
        if not listing:
            raise self._nothing_wanted()

        @cache
        def joined(wishes: tuple[tuple[int, int], ...], shape: Shape) -> Joined:
            described = {
                rank: self._distinct[index][0].wishes[position].shards
                for index, position in wishes
                for rank in self._distinct[index][1]
            }
            return join(described, shape, self.peers.size, must_tile=False)

        for number in sorted(listing):
            name = self._names[number]
            for dtype, wishes in listing[number].items():
                with about("Tensor {} of dst", name):
                    target = joined(tuple(wishes), self.source.catalog[name].shape)
                yield name, dtype, target

    def shards_in(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        """Return this rank's shards of the wanted tensors, as it has described them."""
        shards = {}
        for name, (place, _) in self.wanted.items():
            local = local_shards(entries[name], name, "dst")
            shards[name] = views_of(place.parts, local) if place.is_cut else local
        return shards

    def after_writing(self, entries: Mapping[str, Entry]) -> Callable[[], None] | None:
        """Return what is left to do once a run has written these entries, if anything."""
        written = self.wanted.keys() | self.destination.whole
        return self.destination.after_writing({name: entries[name] for name in written})

    def check_are_separate(self, shards: Mapping[str, Any]) -> None:
        """Refuse destinations that share memory. The same addresses pass again at once."""
        if not self.destination.may_overlap or self.peers.is_fake:
            return
        extents, titles = [], []
        for name, local in shards.items():
            for shard in listed(local):
                titles.append(f"Tensor {name!r} of dst")
                library = library_of(shard, titles[-1])
                array = library.accept_output(shard, titles[-1])
                shape, strides, dtype, _ = library.metadata(array)
                extents.append(Extent.of(library.address(array), shape, strides, dtype.itemsize))
        if extents != self._separate:
            check_aliasing(extents, 0, titles)
            self._separate = extents

    def report(self, total_bytes: int) -> str:
        """Say what a run moves, and name the tensors that a loader must get whole."""
        whole = dict.fromkeys(self._names[n] for report, _ in self._distinct for n in report.whole)
        weights = {self.source.catalog.names_of(name) for name in self._used}
        lines = [f"{counted(len(weights), 'tensor')}, {size(total_bytes)} in each run."]
        lines += (f"Sent whole, as its loader does more than copy: {name}" for name in whole)
        return "\n".join(lines) + "\n"


def _one_name_each(
    destination: Destination, catalog: Catalog
) -> tuple[dict[str, list[str]], list[tuple[str, str]]]:
    """Choose one name for each of a destination's weights, and check that the source has it.

    Returns those names, each with its weight's other names in the catalog, and the pairs of names
    that are tied in the destination alone.
    """
    chosen: dict[str, list[str]] = {name: [] for name in destination.entries}
    to_compare = []
    for names in destination.ties:
        if offered := sorted(catalog.keys() & set(names), key=catalog.numbers.__getitem__):
            first, *others = offered
            for name in set(names) - {first}:
                del chosen[name]
            chosen[first] = others
            to_compare += [(first, name) for name in others if name not in catalog.names_of(first)]
    if missing := [name for name in chosen if name not in catalog]:
        hint = suggest(missing[0], catalog.keys() - destination.entries.keys())
        raise ShardplanError(
            f"{brief(missing)[1:-1]} {'is' if len(missing) == 1 else 'are'} in dst but not in the "
            f"source{hint}; give both sides the same names."
        )
    return chosen, to_compare


def _check_whole_shape(entry: Entry, own: LocalShards, shape: Shape) -> None:
    """Refuse an entry that states another shape of the whole tensor than its source has."""
    stated = shape
    if isinstance(own, InLayout):
        stated = own.layout.shape
    elif isinstance(own, InBoxes) and entry.is_whole:
        stated = own.boxes[0][1]
    if stated != shape:
        raise ShardplanError(f"It has shape {stated}, but its source {shape}; make them the same.")
