"""The source whose tensors are held by the ranks of this job."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..executor import Reports, agreed, dtype_name, listed
from ..ir.errors import ShardplanError, about, brief
from ..ir.layout.layout import (
    HaloLayout,
    Layout,
    Shape,
    check_is_a_source,
    placements_of,
    shard_table,
)
from ..ir.layout.placements import Replicate
from ..shards import (
    InBoxes,
    InLayout,
    LocalShards,
    Part,
    check_shapes,
    describe_shards,
    device_of,
    shard_metadata,
    size_of,
    views_of,
)
from ..shards.joining import Joined, join, whole_shape
from ..types import SourceLike
from .catalog import Catalog, Source, TensorInfo, Transform
from .entries import Entry, about_tensor, as_tensor, local_shards
from .listing import path_in
from .named_tensors import NamedTensors
from .patterns import first_match
from .peers import Peers
from .quantizing import Quantize, Rules, checked_rules
from .replicas import ReplicaCheck
from .signatures import Sketches, check_traced_alike, gather_signatures, sketches_of

if TYPE_CHECKING:
    from torch import Tensor

    from .conversions.local import LocalConversion

Spelling = Literal["memory", "checkpoint", "saved"] | Callable[[], dict[str, Shape | None]]
"""The names that a transformers model is to have. "saved" are its checkpoint's without those that
`save_pretrained` leaves out. A function gives what this rank's destination takes."""


class _Held(NamedTuple):
    """One rank's part of a tensor. `place` is an index into its report's `places`."""

    place: int
    dtype: str | None
    is_whole: bool
    is_buffer: bool
    is_value: bool


class _Place(NamedTuple):
    """Where a rank's shards lie, with its entry's `stated` and `split` shapes."""

    shards: LocalShards
    stated: Shape | None
    split: Shape | None


class _Holdings(NamedTuple):
    """What one rank holds. Ranks on one mesh report the same, so few reports travel."""

    places: tuple[_Place, ...]
    tensors: dict[str, _Held]
    ties: tuple[tuple[str, ...], ...]
    rules: Rules | None
    is_as_saved: bool


class JobSource(Source):
    """The tensors that the ranks pass as `src`. All of them construct this together.

    `held` lists the tensors as they were given, and `catalog` as they are after any transform.
    """

    named: NamedTensors

    def __init__(
        self,
        src: SourceLike,
        quantize: Quantize,
        peers: Peers,
        spelling: Spelling,
        *,
        is_reused: bool = True,
    ) -> None:
        self._peers, self._spelling = peers, spelling
        self._conversion: LocalConversion | None = None
        self._is_as_saved = False

        def read_source() -> Sketches:
            self.named = named = NamedTensors(src, "src", is_reused=is_reused)
            is_converted = named.listing.conversions or self._has_models()
            return sketches_of(named.entries, "src", peers.rank) if is_converted else None

        def trace_source() -> tuple[str, str] | None:
            return self._convert(signatures or {}, taken, checked_rules(quantize))

        def describe_source() -> _Holdings:
            return self._describe(checked_rules(quantize) or None)

        signatures, taken = gather_signatures(peers, read_source, "src"), dict[str, Shape | None]()
        if signatures and callable(spelling) and any(peers.gather(bool, self._has_models).values()):
            for shapes, _ in peers.gather(dict[str, Shape | None], spelling).distinct():
                taken |= shapes
        if signatures is not None:
            check_traced_alike(peers, trace_source)
        reports = peers.gather(_Holdings, describe_source)
        self._parts: dict[str, list[Part] | None] = {}
        """The tensors of which this rank has elements, each with its parts if it is cut up."""
        self._shapes: dict[Layout, Sequence[Shape]] = {}
        self._whole: list[str] = []
        self.buffers: set[str] = set()
        self.blocks = {}
        self._frozen: dict[str, Any] | None = None
        self.catalog = self.held = self._join(reports)
        self.rules = reports.agreed(lambda one: one.rules, "quantize")  # only holders need them
        self.transform: Transform | None = None
        shards = (one for entry in self.named.entries.values() for one in listed(entry.shards()))
        self.device: Any = next((d for d in map(device_of, shards) if str(d) != "cpu"), "cpu")
        # Plain tensors are the likeliest to be shards by mistake, so those are compared at once.
        if self._whole:
            replicas = ReplicaCheck(self.held, self._whole, peers)

            def sample_replicas() -> int:
                return int(replicas.checksum(self.shards_in(self.named.entries)))

            replicas.check(sum(peers.gather(int, sample_replicas).values()))

    def _has_models(self) -> bool:
        return self._spelling != "memory" and bool(self.named.models())

    def _convert(
        self,
        signatures: Mapping[str, tuple[Shape, str]],
        wanted: Mapping[str, Shape | None],
        rules: Rules,
    ) -> tuple[str, str] | None:
        """Trace this rank's conversions, and return the fingerprint of their index map."""
        named, peers = self.named, self._peers
        if not (named.listing.conversions or self._has_models()):
            for name in (name for name in named.entries if name in signatures):
                raise ShardplanError(
                    f"Other ranks convert {brief(name)} of src, and this one does not; pass the "
                    "same end on all ranks that hold it."
                )
            return None
        from .conversions.index_map import changes, check_keeps_scales, fingerprint
        from .conversions.local import LocalConversion, Splitting
        from .conversions.sources import map_of_source

        conversions, patterns = named.listing.conversions, dict(rules)
        models, is_saved = named.models() if self._has_models() else {}, self._spelling == "saved"
        index_map, self._is_as_saved = map_of_source(
            conversions, models, signatures, wanted, is_saved
        )
        check_keeps_scales(index_map, signatures)

        def splitting(name: str) -> Splitting:
            """Leave a tensor that is to be quantised in its own shape, in which its blocks lie."""
            is_quantized = patterns.get(first_match(name, patterns) or "")
            return Splitting(index_map[name].shape, not is_quantized)

        self.changes = changes(index_map, signatures, "->")
        if self.changes or len(index_map) > len(signatures):
            place = peers.rank, peers.size
            arguments = index_map, named.entries, signatures, splitting
            self._conversion = LocalConversion(*arguments, "src", place)
        return fingerprint(index_map) if conversions else None

    def casts_of(self, name: str) -> set[tuple[str, ...]]:
        """Return the dtypes through which this rank's conversion takes the parts of a tensor."""
        result = self._conversion.index_map.get(name) if self._conversion else None
        origins = (origin for origin, _ in result.parts if origin.name) if result else ()
        return {tuple(map(dtype_name, origin.dtypes)) for origin in origins}

    def _converted(self, entries: Mapping[str, Entry]) -> Mapping[str, Entry]:
        return self._conversion.apply(entries).entries if self._conversion else entries

    def _describe(self, rules: Rules | None) -> _Holdings:
        rank, named, conversion = self._peers.rank, self.named, self._conversion
        places: dict[_Place, int] = {}
        tensors = {}
        for name, entry in named.entries.items():
            if isinstance(entry.where, HaloLayout):  # a conversion would hide that
                with about_tensor(name, "src"):
                    check_is_a_source(entry.where)
        for name, entry in self._converted(named.entries).items():
            with about_tensor(name, "src"):
                where, local = entry.where, entry.local()
                where = self._peers.renumbered(where) if entry.uses_global_ranks else where
                found, own = shard_metadata(local, "Its shard"), describe_shards(where, local, rank)
                if isinstance(own, InLayout):
                    check_shapes(where, shard_table(where).shapes_of(rank), found.shapes)
                elif isinstance(own, InBoxes):
                    check_shapes(where, list(map(size_of, own.boxes)), found.shapes)
            origins = conversion.index_map[name].origins if conversion else [name]
            is_buffer = bool(origins) and named.buffers.issuperset(origins)
            is_whole = entry.is_whole
            if is_buffer and _is_replicated(own) and found.shapes == (where.shape,):
                own, is_whole = InBoxes((((0,) * len(where.shape), where.shape),)), True
            place = places.setdefault(_Place(own, entry.stated, entry.split), len(places))
            is_whole = is_whole and found.device_type != "meta"
            tensors[name] = _Held(place, found.dtype, is_whole, is_buffer, entry.is_value)
        ties = conversion.ties(named.ties) if conversion else named.ties
        return _Holdings(tuple(places), tensors, tuple(ties), rules, self._is_as_saved)

    def _join(self, reports: Reports[_Holdings]) -> Catalog:
        """Work out each tensor's layout. Tensors that the ranks describe alike are joined once."""
        distinct, rank = reports.distinct(), self._peers.rank
        listing: dict[str, dict[int, _Held]] = defaultdict(dict)
        for number, (report, _) in enumerate(distinct):
            for name, held in report.tensors.items():
                listing[name][number] = held
        if not listing:
            raise ShardplanError("src is empty on every rank; list at least one tensor.")

        @cache
        def joined(
            numbers: tuple[tuple[int, int], ...], only_the_first: bool
        ) -> tuple[Joined, Shape | None]:
            places = {r: distinct[n][0].places[at] for n, at in numbers for r in distinct[n][1]}
            if only_the_first:
                places = {min(places): places[min(places)]}
            described = {rank: place.shards for rank, place in places.items()}
            stated = agreed({rank: place.stated for rank, place in places.items()}, "shape")
            split = agreed({r: place.split or stated for r, place in places.items()}, "conversion")
            shape = whole_shape(described, self._peers.size, "source") if split is None else split
            if shape is None:
                raise ShardplanError("No rank holds any of it; pass its shards.")
            with about("In the source"):
                found = join(described, shape, self._peers.size, may_cut=stated is not None)
            check_is_a_source(found.layout)
            return found, None if stated == shape else stated

        tensors = {}
        for name, by_report in listing.items():
            by_rank = {distinct[number][1][0]: held for number, held in by_report.items()}
            is_whole = all(held.is_whole for held in by_report.values())
            if is_buffer := any(held.is_buffer for held in by_report.values()):
                self.buffers.add(name)
            elif is_whole:
                self._whole.append(name)
            places = tuple((number, held.place) for number, held in by_report.items())
            with about("Tensor {}", name):
                # Buffers may differ between ranks, as batch norm's do, so the lowest rank's count.
                (layout, parts), unsplit = joined(places, is_whole and is_buffer)
                dtype = agreed({r: held.dtype for r, held in by_rank.items()}, "dtype in src")
            is_value = all(held.is_value for held in by_report.values())
            # An empty tensor may have no dtype.
            tensors[name] = TensorInfo(layout, dtype or "float32", unsplit, is_value)
            if not all(0 in shape for shape in self.local_shapes(layout)):
                self._parts[name] = None if parts is None else parts[rank]
        ties = _common_ties([report for report, _ in distinct])
        return Catalog(tensors, ties, is_as_saved=any(one.is_as_saved for one, _ in distinct))

    def local_shapes(self, layout: Layout) -> Sequence[Shape]:
        if layout not in self._shapes:
            self._shapes[layout] = shard_table(layout).shapes_of(self._peers.rank)
        return self._shapes[layout]

    def apply(self, transform: Transform) -> None:
        """Attach a transform, such as quantising, and use its catalog as this source's catalog."""
        self.transform, self.catalog = transform, transform.catalog

    def shards_in(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        """Return this rank's shards as the layouts of `held` have them, leaving out empty ones."""
        shards, entries = {}, self._converted(entries)
        for name, parts in self._parts.items():
            local = local_shards(entries[name], name, "src")
            shards[name] = local if parts is None else views_of(parts, local)
        return shards

    def shards(self, fresh: SourceLike = None) -> dict[str, Any]:
        """Return this rank's present shards that have elements, or those of `fresh`."""
        return self.shards_in(self.named.current(fresh)) if self._frozen is None else self._frozen

    def listed_shards(self) -> dict[str, Any]:
        """Return the shards as they were first listed, without calling a function again."""
        return self.shards_in(self.named.entries) if self._frozen is None else self._frozen

    def freeze(self) -> None:
        """Keep the shards as they were listed, for a caller that reads them at once."""
        self._frozen = self.listed_shards()

    def paths(self, names: Iterable[str]) -> dict[str, tuple[str | int, ...]]:
        reports = self._peers.gather(dict[str, bool], self.named.listing.nesting).distinct()
        nesting = {prefix: is_list for own, _ in reports for prefix, is_list in own.items()}
        return {name: path_in(nesting, name) for name in names}

    def tensors(self, fresh: SourceLike = None) -> dict[str, list["Tensor"]]:
        """Return this rank's present shards of all of `held`, as checked torch tensors."""
        shards, tensors = self.shards(fresh), {}
        for name, info in self.held.items():
            if name not in shards:
                tensors[name] = self.empty(info)
                continue
            what, shapes = f"Tensor {brief(name)} of src", self.local_shapes(info.layout)
            dtype = info.dtype
            tensors[name] = [as_tensor(shard, what) for shard in listed(shards[name])]
            found = [(own.shape, dtype_name(own.dtype)) for own in tensors[name]]
            if found != [(shape, dtype) for shape in shapes]:
                raise ShardplanError(
                    f"{what} is no longer {dtype} in shapes {brief(shapes)}; keep it as it was."
                )
        return tensors

    def empty(self, info: TensorInfo) -> list["Tensor"]:
        """Return uninitialised shards of a tensor for this rank, on the source's device."""
        from ..executor.arrays.torch import TORCH

        return [TORCH.empty(s, info.dtype, self.device) for s in self.local_shapes(info.layout)]


def _is_replicated(own: LocalShards) -> bool:
    return isinstance(own, InLayout) and set(placements_of(own.layout)) == {Replicate()}


def job_source(
    src: SourceLike, quantize: Quantize, peers: Peers, spelling: Spelling = "checkpoint"
) -> JobSource:
    """Return the source of the ranks' own tensors, quantised if any rank asks for that."""
    source = JobSource(src, quantize, peers, spelling)
    if source.rules:
        from .quantizing.block_scaled import Quantizer

        source.apply(Quantizer(source.held, source.rules, peers.communicator))
    return source


def _common_ties(reports: Sequence[_Holdings]) -> list[tuple[str, ...]]:
    """Return the names that are tied on every rank that lists them."""
    firsts = [{name: names[0] for names in report.ties for name in names} for report in reports]
    weights = defaultdict(list)
    for name, first in {name: first for own in firsts for name, first in own.items()}.items():
        pairs = zip(reports, firsts, strict=True)
        if all(own.get(name) == first for report, own in pairs if name in report.tensors):
            weights[first].append(name)
    return [tuple(names) for names in weights.values() if len(names) > 1]
