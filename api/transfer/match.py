"""Matches a destination to a source, for `Transfer`, `Subscriber` and `load` alike.

Every check of names, shapes, dtypes and ties is made here, before anything is written,
and raises the same error on all ranks.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from ..executor import Extent, check_aliasing, library_of, listed
from ..ir.caches import collector_paused
from ..ir.errors import ShardplanError, about, brief, suggest
from ..ir.layout.layout import Layout, Shape, shard_table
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
from .casts import (
    check_keeps_values,
    check_precision_is_kept,
    check_scales_go_too,
    is_widened,
    optimizer_state,
)
from .catalog import Source
from .destinations import Destination, Prepared
from .entries import Entry, about_tensor, extent_of, local_shards, other_shape
from .listing import is_loader
from .patterns import Keep, checked_keep, first_match, matches_any
from .peers import Peers
from .signatures import Sketches, check_traced_alike, gather_signatures
from .tensor_destination import TensorDestination


def destination_of(dst: Any, *, is_reused: bool = True) -> Destination:
    """Return the destination for what a caller passes as `dst`."""
    if isinstance(dst, Destination):
        return dst
    if is_loader(dst):
        from .loaders import LoaderDestination

        return LoaderDestination(dst)
    return TensorDestination(dst, is_reused=is_reused)


def destination_among(peers: Peers, dst: Any, *, is_reused: bool = True) -> Destination:
    """Return a destination that is ready to be matched. All ranks call this."""
    made: list[Destination] = []

    def read_destination() -> Sketches:
        made.append(destination_of(dst, is_reused=is_reused))
        return made[0].sketch(peers.rank)

    def trace_destination() -> tuple[str, str] | None:
        return made[0].meet(peers, signatures or {})

    signatures = gather_signatures(peers, read_destination, "dst")
    if signatures is None:
        trace_destination()
    else:
        check_traced_alike(peers, trace_destination)
    return made[0]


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
    shape: Shape
    """That of the source's layout, or one that splits its dims further."""
    dtype: str | None
    numbers: tuple[int, ...]


class _Report(NamedTuple):
    wishes: tuple[Wish, ...]
    used: tuple[int, ...]
    passed_over: tuple[int, ...]
    not_needed: tuple[int, ...]
    whole: tuple[int, ...]
    casts: tuple[tuple[int, str], ...]
    ignored: tuple[int, ...]
    to_compare: tuple[tuple[str, str], ...]
    """Pairs of names that are tied in the destination, but not in the catalog."""
    kept: tuple[str, ...]
    patterns: dict[str, bool]
    """The patterns of `keep`, each with whether it matches a name on this rank."""
    needs_memory: bool
    strict: bool
    names: str
    """A hash of the catalog's names, on which the numbers depend."""


class Match:
    """A destination of which each element has a source that fits, or is named in `keep`.

    All ranks construct this together. Unless `strict`, tensors of the source that no rank wants
    are passed over.
    """

    prepared: Prepared
    """The destination as it was matched, until `release` is called."""

    def __init__(
        self, source: Source, destination: Destination, peers: Peers, *, strict: bool, keep: Keep
    ) -> None:
        self.source, self.destination, self.peers = source, destination, peers
        self.wanted: dict[str, Wanted] = {}
        self._names = list(source.catalog)
        self._on_meta: set[str] = set()
        self._separate: list[Extent] = []

        def match_destination() -> _Report:
            self.keep = checked_keep(keep)
            with collector_paused():
                self.prepared = self.destination.bind(source.catalog, self._is_kept)
                return self._match_this_rank(bool(strict))

        self._reports = reports = peers.gather(_Report, match_destination)
        reports.agreed(lambda report: report.names, "hash of the source's names")
        self._distinct = reports.distinct()
        self._check_patterns()
        self._check_all_pass_over()
        self._check_ties()
        self._check_no_rank_is_absent()
        self.scaled = self._find_scaled()
        """The quantised tensors that are widened, and whose scales the source is to apply."""
        self._scales = {source.scale_of(name) or "" for name in self.scaled}
        self._used = self._check_all_is_wanted(reports.agreed(lambda one: one.strict, "strict"))
        self._check_quantized_and_narrowed()
        if any(report.needs_memory for report, _ in self._distinct):
            peers.together(self._allocate)

    def release(self) -> None:
        """Let go of the tensors that were matched, which may be given new storage."""
        self.prepared = Prepared({})

    def _is_kept(self, name: str) -> bool:
        own = self.destination.own_names(name) or (name,)
        return any(
            all(first_match(one, self.keep) is not None for one in names)
            for names in ((name,), own)
        )

    def _match_this_rank(self, strict: bool) -> _Report:
        """Check this rank's entries against the catalog, and say what it wants."""
        catalog, destination, entries = self.source.catalog, self.destination, self.prepared.entries
        place_of, numbers = cache(self._place), catalog.numbers
        wishes: dict[tuple[Place, str | None], list[int]] = defaultdict(list)
        weights, kept = self._weights_with_a_source()
        passed_over, to_compare = list(destination.passed_over), []
        for name, *other_names in weights:
            self.source.check_is_readable(name)
            entry, shape = entries[name], catalog[name].shape
            with about_tensor(name, "dst"):
                if entry.is_value != catalog[name].is_value:
                    raise ShardplanError("It is a tensor at only one end; make both the same.")
                own = describe_shards(entry.where, entry.local(), self.peers.rank)
                if misfit := other_shape(entry, own, shape):
                    if not any(map(self._is_kept, (name, *other_names))):
                        raise ShardplanError(misfit)
                    kept.append(name)
                    passed_over += (name, *other_names)
                    continue
                place = place_of(own, entry.split or shape, entry.uses_global_ranks)
                dtype = self._check_shards(name, entry, place)
            wishes[place, dtype].append(numbers[name])
            for other in other_names:  # which other ranks may list as weights of their own
                wishes[place, None].append(numbers[other])
                if name in self.wanted and other not in catalog.names_of(name):
                    to_compare.append((name, other))
        for name, dtype in destination.casts:
            with about_tensor(name, "dst"):
                if dtype != catalog[name].dtype:
                    check_keeps_values(catalog[name].dtype, dtype)
        real = {n: local for n, local in self.shards_in(entries).items() if n not in self._on_meta}
        self.check_are_separate(real)
        return _Report(
            wishes=tuple(
                Wish(at.described, at.layout.shape, dtype, tuple(own))
                for (at, dtype), own in wishes.items()
            ),
            used=tuple(sorted(numbers[name] for name in destination.used if name not in entries)),
            passed_over=tuple(sorted(numbers[name] for name in passed_over)),
            not_needed=tuple(numbers[name] for name in destination.not_needed if name in catalog),
            whole=tuple(numbers[name] for name in destination.whole),
            casts=tuple((numbers[name], dtype) for name, dtype in destination.casts),
            ignored=tuple(sorted(numbers[name] for name in destination.ignored)),
            to_compare=tuple(to_compare),
            kept=tuple(kept),
            patterns={pattern: matches_any(pattern, destination.names) for pattern in self.keep},
            needs_memory=bool(self._on_meta),
            strict=strict,
            names=catalog.fingerprint,
        )

    def _weights_with_a_source(self) -> tuple[list[list[str]], list[str]]:
        """Return the names that each of the destination's weights has in the catalog.

        Also returns what `keep` lets go without a source. Anything else that lacks one raises.
        """
        catalog, entries = self.source.catalog, self.prepared.entries
        tied = {name: names for names in self.destination.ties for name in names}
        weights = []
        kept: list[str] = []
        missing: list[str] = []
        for names in dict.fromkeys(tied.get(name, (name,)) for name in entries):
            if offered := [name for name in names if name in catalog]:
                weights.append(sorted(offered, key=catalog.numbers.__getitem__))
            else:
                (kept if any(map(self._is_kept, names)) else missing).append(names[0])
        if missing:
            hint = suggest(missing[0], catalog.keys() - entries.keys())
            raise ShardplanError(
                f"{brief(missing)[1:-1]} {'is' if len(missing) == 1 else 'are'} in dst but not in "
                f"the source{hint}; give both sides the same names, or name it in keep=."
            )
        for names, problem, _ in self.destination.unwritten:
            if not any(map(self._is_kept, names or ("",))):
                raise ShardplanError(f"{problem}, or name it in keep=.")
            kept += names[:1]
        return weights, kept

    def _check_shards(self, name: str, entry: Entry, place: Place) -> str | None:
        """Check an entry's shards, and return their dtype, or None if they have no elements."""
        found, held = shard_metadata(entry.local(), "Its shard"), self.source.catalog[name]
        check_shapes(entry.where, place.shapes, found.shapes)
        if found.device_type == "meta" and not self.peers.is_fake:
            if not self.destination.can_allocate(name):
                raise ShardplanError("It has no memory; pass its module, which then gets some.")
            self._on_meta.add(name)
        if found.dtype and not all(0 in shape for shape in place.shapes):
            if found.dtype != held.dtype:
                check_keeps_values(held.dtype, found.dtype)
            self.wanted[name] = Wanted(place, found.dtype)
            return found.dtype
        return None if math.prod(held.shape) else found.dtype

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

    def _allocate(self) -> None:
        device = self.peers.communicator.transport.on(None).device
        self.destination.allocate(self._on_meta, device)
        self.prepared = self.destination.bind(self.source.catalog, self._is_kept)

    def _check_patterns(self) -> None:
        patterns = [pair for report, _ in self._distinct for pair in report.patterns.items()]
        found = {pattern for pattern, is_found in patterns if is_found}
        for pattern in (pattern for pattern, _ in patterns if pattern not in found):
            raise ShardplanError(
                f"The pattern {brief(pattern)} in keep matches no name of any rank's dst; mend "
                "it, or leave it out."
            )

    def _check_all_pass_over(self) -> None:
        """Refuse a kept tensor whose source of another shape would be written on some ranks."""
        misfits = {number for report, _ in self._distinct for number in report.passed_over}
        for report, ranks in self._distinct if misfits else ():
            wanted = (number for wish in report.wishes if wish.dtype for number in wish.numbers)
            for number in sorted(misfits.intersection(wanted)):
                raise ShardplanError(
                    f"{brief(self._names[number])} fits its source on rank {ranks[0]} but not on "
                    "all ranks, so keep cannot leave it whole; give its shards a Layout, or leave "
                    "it out of the source."
                )

    def _find_scaled(self) -> set[str]:
        """Name the tensors that all ranks take straight into wide floats, without their scales."""
        catalog, listed_numbers = self.source.catalog, set[int]()
        dtypes: dict[int, set[str]] = defaultdict(set)
        for report, _ in self._distinct:
            listed_numbers.update(report.used, *(wish.numbers for wish in report.wishes))
            for wish in (wish for wish in report.wishes if wish.dtype):
                for number in wish.numbers:
                    dtypes[number].add(wish.dtype or "")
        whole = {number for report, _ in self._distinct for number in report.whole}
        return {
            name
            for number, own in dtypes.items()
            if (scale := self.source.scale_of(name := self._names[number]))
            and number not in whole
            and catalog.numbers[scale] not in listed_numbers
            and all(is_widened(catalog[name].dtype, dtype) for dtype in own)
        }

    def _check_quantized_and_narrowed(self) -> None:
        wanted: dict[tuple[str, str], None] = {}
        read: set[int] = set()
        for report, _ in self._distinct:
            # A tensor that a loader gets whole arrives in the source's dtype, whatever it keeps.
            whole, ignored = set(report.whole), set(report.ignored)
            wanted |= dict.fromkeys((self._names[number], dtype) for number, dtype in report.casts)
            for _, _, dtype, numbers in report.wishes:
                names = (self._names[number] for number in numbers if number not in whole)
                wanted |= dict.fromkeys((name, dtype) for name in names if dtype)
            read |= set(report.used).union(*(wish.numbers for wish in report.wishes)) - ignored
        unscaled = [(name, dtype) for name, dtype in wanted if name not in self.scaled]
        taken = {self._names[number] for number in read} | self._scales
        check_scales_go_too(unscaled, self.source.catalog, taken)
        check_precision_is_kept(wanted, self.source.catalog)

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
            for shards, _, _, numbers in report.wishes:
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
        used, catalog = (
            {self._names[number] for number in numbers} | self._scales,
            self.source.catalog,
        )
        if not used:
            raise self._nothing_wanted()
        excused = {n for one, _ in self._distinct for n in (*one.passed_over, *one.not_needed)}
        unused = (n for number, n in enumerate(catalog) if n not in used and number not in excused)
        if strict and (left := [n for n in unused if used.isdisjoint(catalog.names_of(n))]):
            is_state = set(left) <= set(optimizer_state(catalog))
            advice = "pass the optimizer itself, or step it once" if is_state else "add to dst"
            raise ShardplanError(
                f"{brief(left)[1:-1]} {'is' if len(left) == 1 else 'are'} in the source but in no "
                f"rank's dst; {advice}, or pass strict=False."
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
        """Yield each wanted tensor's name, a dtype, and a layout in which ranks want it so."""
        listing: dict[int, dict[tuple[str, Shape], list[tuple[int, int]]]] = defaultdict(dict)
        for index, (report, _) in enumerate(self._distinct):
            for position, (_, shape, dtype, numbers) in enumerate(report.wishes):
                for number in numbers if dtype else ():
                    listing[number].setdefault((dtype or "", shape), []).append((index, position))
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
            for (dtype, shape), wishes in listing[number].items():
                with about("Tensor {} of dst", name):
                    target = joined(tuple(wishes), shape)
                yield name, dtype, target

    def shards_in(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        """Return this rank's shards of the wanted tensors, as it has described them."""
        shards = {}
        for name, (place, _) in self.wanted.items():
            local = local_shards(entries[name], name, "dst")
            shards[name] = views_of(place.parts, local) if place.is_cut else local
        return shards

    def check_are_separate(self, shards: Mapping[str, Any]) -> None:
        """Refuse destinations that share memory. The same addresses pass again at once."""
        if not self.destination.may_overlap or self.peers.is_fake:
            return
        extents, titles = [], []
        for name, local in shards.items():
            for shard in listed(local):
                titles.append(f"Tensor {name!r} of dst")
                array = library_of(shard, titles[-1]).accept_output(shard, titles[-1])
                extents.append(extent_of(array))
        if extents != self._separate:
            check_aliasing(extents, titles)
            self._separate = extents

    def report(self, total_bytes: int) -> str:
        """Say what a run moves, and what is converted, sent whole or kept. All ranks call this."""

        def list_conversions() -> list[str]:
            return [*self.source.changes, *self.destination.changes]

        changes = self.peers.gather(list[str], list_conversions).distinct()
        whole = dict.fromkeys(self._names[n] for report, _ in self._distinct for n in report.whole)
        weights = {self.source.catalog.names_of(name) for name in self._used}
        lines = [f"{counted(len(weights), 'tensor')}, {size(total_bytes)} in each run."]
        lines += (f"Sent whole, as its loader does more than copy: {name}" for name in whole)
        kept = dict.fromkeys(name for report, _ in self._distinct for name in report.kept)
        lines += (f"Kept, wholly or in part, for want of a source: {name}" for name in kept)
        numbers = sorted({number for report, _ in self._distinct for number in report.not_needed})
        unused = (name for n in numbers if (name := self._names[n]) not in self._used)
        lines += (f"Passed over, as dst has no use for it: {name}" for name in unused)
        lines += dict.fromkeys(f"Converted: {line}" for own, _ in changes for line in own)
        return "\n".join(lines) + "\n"
