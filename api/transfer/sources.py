"""The source whose tensors are held by the ranks of this job."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ..executor import Reports, agreed, dtype_name, listed
from ..ir.errors import ShardplanError, about, brief
from ..ir.layout.layout import Layout, Shape, placements_of, shard_table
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
from .entries import Entry, as_tensor
from .named_tensors import NamedTensors, about_tensor, local_shards
from .peers import Peers
from .quantizing import Quantize, Rules, checked_rules
from .replicas import ReplicaCheck

if TYPE_CHECKING:
    from torch import Tensor


class _Held(NamedTuple):
    """One rank's part of a tensor. `place` is an index into its report's `places`."""

    place: int
    dtype: str | None
    is_whole: bool
    is_buffer: bool


class _Holdings(NamedTuple):
    """What one rank holds. Ranks on one mesh report the same, so few reports travel."""

    places: tuple[LocalShards, ...]
    tensors: dict[str, _Held]
    ties: tuple[tuple[str, ...], ...]
    rules: Rules | None


class JobSource(Source):
    """The tensors that the ranks pass as `src`. All of them construct this together.

    `held` lists the tensors as they were given, and `catalog` as they are after any transform.
    """

    named: NamedTensors

    def __init__(self, src: SourceLike, quantize: Quantize, peers: Peers) -> None:
        self._peers = peers

        def describe_source() -> _Holdings:
            self.named = NamedTensors(src, "src")
            return self._describe(checked_rules(quantize) or None)

        reports = peers.gather(_Holdings, describe_source)
        self._parts: dict[str, list[Part] | None] = {}
        """The tensors of which this rank has elements, each with its parts if it is cut up."""
        self._shapes: dict[Layout, Sequence[Shape]] = {}
        self._whole: list[str] = []
        self.buffers: set[str] = set()
        """The tensors that are known to be a module's buffers."""
        self.catalog = self.held = self._join(reports)
        self.rules = reports.agreed(lambda one: one.rules, "quantize")  # only holders need them
        self.transform: Transform | None = None
        shards = (one for entry in self.named.entries.values() for one in listed(entry.shards()))
        self.device: Any = next(map(device_of, shards), "cpu")
        # Plain tensors are the likeliest to be shards by mistake, so those are compared at once.
        if self._whole:
            replicas = ReplicaCheck(self.held, self._whole, peers)

            def sample_replicas() -> int:
                return int(replicas.checksum(self.shards_in(self.named.entries)))

            replicas.check(sum(peers.gather(int, sample_replicas).values()))

    def _describe(self, rules: Rules | None) -> _Holdings:
        rank = self._peers.rank
        places: dict[LocalShards, int] = {}
        tensors = {}
        for name, entry in self.named.entries.items():
            with about_tensor(name, "src"):
                where, local = entry.where, entry.local()
                where = self._peers.renumbered(where) if entry.uses_global_ranks else where
                found, own = shard_metadata(local, "Its shard"), describe_shards(where, local, rank)
                if isinstance(own, InLayout):
                    check_shapes(where, shard_table(where).shapes_of(rank), found.shapes)
                elif isinstance(own, InBoxes):
                    check_shapes(where, list(map(size_of, own.boxes)), found.shapes)
            is_whole = entry.is_whole
            if (
                name in self.named.buffers
                and _is_replicated(own)
                and found.shapes == (where.shape,)
            ):
                own, is_whole = InBoxes((((0,) * len(where.shape), where.shape),)), True
            place = places.setdefault(own, len(places))
            is_whole = is_whole and found.device_type != "meta"
            tensors[name] = _Held(place, found.dtype, is_whole, name in self.named.buffers)
        return _Holdings(tuple(places), tensors, self.named.ties, rules)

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
        def joined(places: tuple[tuple[int, int], ...], only_the_first: bool) -> Joined:
            described = {r: distinct[n][0].places[at] for n, at in places for r in distinct[n][1]}
            if only_the_first:
                described = {min(described): described[min(described)]}
            shape = whole_shape(described, self._peers.size, "source")
            if shape is None:
                raise ShardplanError("No rank holds any of it; pass its shards.")
            with about("In the source"):
                return join(described, shape, self._peers.size)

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
                layout, parts = joined(places, is_whole and is_buffer)
                dtype = agreed({r: held.dtype for r, held in by_rank.items()}, "dtype in src")
            tensors[name] = TensorInfo(layout, dtype or "float32")  # an empty one may have none
            if not all(0 in shape for shape in self.local_shapes(layout)):
                self._parts[name] = None if parts is None else parts[rank]
        return Catalog(tensors, _common_ties([report for report, _ in distinct]))

    def local_shapes(self, layout: Layout) -> Sequence[Shape]:
        if layout not in self._shapes:
            self._shapes[layout] = shard_table(layout).shapes_of(self._peers.rank)
        return self._shapes[layout]

    def apply(self, transform: Transform) -> None:
        """Attach a transform, such as quantising, and use its catalog as this source's catalog."""
        self.transform, self.catalog = transform, transform.catalog

    def shards_in(self, entries: Mapping[str, Entry]) -> dict[str, Any]:
        """Return this rank's shards as the layouts of `held` have them, leaving out empty ones."""
        shards = {}
        for name, parts in self._parts.items():
            local = local_shards(entries[name], name, "src")
            shards[name] = local if parts is None else views_of(parts, local)
        return shards

    def shards(self, fresh: SourceLike = None) -> dict[str, Any]:
        """Return this rank's present shards that have elements, or those of `fresh`."""
        return self.shards_in(self.named.current(fresh))

    def tensors(self, fresh: SourceLike = None) -> dict[str, list["Tensor"]]:
        """Return this rank's present shards of all of `held`, as checked torch tensors."""
        shards, tensors = self.shards(fresh), {}
        for name, (layout, dtype) in self.held.items():
            if name not in shards:
                tensors[name] = self.empty(TensorInfo(layout, dtype))
                continue
            what, shapes = f"Tensor {brief(name)} of src", self.local_shapes(layout)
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


def job_source(src: SourceLike, quantize: Quantize, peers: Peers) -> JobSource:
    """Return the source of the ranks' own tensors, quantised if any rank asks for that."""
    source = JobSource(src, quantize, peers)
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
