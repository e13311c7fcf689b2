"""The shard table defines a layout: which rank holds which elements, as which summand."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..caches import cached
from ..dtypes import Reduction
from .columns import Flags, Floats, Ints, firsts, ints, key, label, largest, total
from .index_sets import IndexSet, MappedRange, StridedRange

Region = tuple[IndexSet, ...]
"""The elements of one shard: an index set on every dim."""


class Partition:
    """The index sets that a layout uses along one dim."""

    def __init__(self, sets: Iterable[IndexSet]) -> None:
        self.sets: Sequence[IndexSet] = tuple(sets)
        self.sizes = total(self.ranges[:, 0], self.ranges[:, 2] * self.ranges[:, 3], len(self.sets))
        self.largest = largest(self.sizes)

    @cached_property
    def ranges(self) -> Ints:
        """A row (set, start, length, blocks, stride) for each strided range."""
        rows = ((n, *mapped.whole) for n, indices in enumerate(self.sets) for mapped in indices)
        return np.fromiter(chain.from_iterable(rows), np.int64).reshape(-1, 5)

    @property
    def rows(self) -> int:
        """The number of strided ranges in all the sets."""
        return len(self.ranges) if self.is_strided else int(np.count_nonzero(self.sizes))

    @cached_property
    def extents(self) -> Ints:
        """Two rows: each set's first index, and one past its last. Both are 0 for an empty set."""
        sets, start, length, blocks, stride = self.ranges.T
        extents = np.zeros((2, len(self.sizes)), np.int64)
        extents[0, sets] = start
        np.minimum.at(extents[0], sets, start)
        np.maximum.at(extents[1], sets, start + (blocks - 1) * stride + length)
        return extents

    @cached_property
    def is_strided(self) -> bool:
        """Whether any set is more than one interval."""
        return sum(self.ranges[:, 3].tolist()) > int(np.count_nonzero(self.sizes))

    @cached_property
    def granularity(self) -> int:
        """The largest number that divides every position at which a set starts or stops."""
        return int(np.gcd.reduce(self.ranges[:, (1, 2, 4)].ravel()))


class _IntervalSets(Sequence[IndexSet]):
    """The index sets of consecutive intervals, built lazily since a rank reads only a few."""

    def __init__(self, sizes: Ints, stops: Ints) -> None:
        self._sizes, self._stops = sizes, stops
        self._built: dict[int, IndexSet] = {}

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, number: int) -> IndexSet:  # type: ignore[override]
        if number not in self._built:
            size = self._sizes.item(number)
            whole = StridedRange(self._stops.item(number) - size, size, 1, size)
            self._built[number] = (
                (MappedRange(whole, StridedRange(0, size, 1, size)),) if size else ()
            )
        return self._built[number]


class Intervals(Partition):
    """A partition into consecutive intervals of given sizes, starting at 0. Some may be empty."""

    def __init__(self, sizes: Ints) -> None:
        self.sizes, self.stops, self.largest = sizes, sizes.cumsum(), largest(sizes)
        self.sets = _IntervalSets(self.sizes, self.stops)
        self.is_strided = False

    @cached_property
    def ranges(self) -> Ints:
        sets = self.sizes.nonzero()[0]
        length = self.sizes[sets]
        return np.array([sets, self.stops[sets] - length, length, np.ones_like(sets), length]).T

    @cached_property
    def extents(self) -> Ints:
        return ints([self.stops - self.sizes, self.stops]) * (self.sizes > 0)

    @cached_property
    def granularity(self) -> int:
        return int(np.gcd.reduce(self.sizes))


@cached(256)
def even_intervals(length: int, count: int) -> Intervals:
    """Return an even partition. Equal ones are one object, so cached overlaps are reused."""
    return Intervals(np.full(count, length))


class Cells(NamedTuple):
    """Maps a table's rows to shards, for a layout whose overlapping shards are cut into cells."""

    shard: Ints
    """Each row's shard. The shards of one rank have consecutive numbers."""
    offsets: Ints
    """For each row and dim, where it starts in its shard."""
    shapes: Ints
    """The shape of each shard."""


class Place(NamedTuple):
    """The location of a table row in its rank's local tensors: which shard, at which offsets."""

    row: int
    shard: int
    offsets: Sequence[int]
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class ShardTable:
    """A table with a row for each shard, stored as columns.

    Any two rows hold the same region or are disjoint. A rank's rows are in the order of its local
    tensors. An element's value is `op` over its summands, each scaled by `weights[summand] /
    denominator`. A layout that is not partial has a single summand, 0.
    """

    partitions: tuple[Partition, ...]
    rank: Ints
    sets: Ints
    """For each row and dim, an index into `partitions[dim].sets`."""
    summand: Ints
    """-1 for a summand of weight 0, which is never read."""
    can_send: Flags
    """False for a private copy, which only its own rank reads."""
    op: Reduction | None
    """The reduction over the summands, or None if the layout is not partial."""
    weights: Floats
    denominator: float = 1.0
    cells: Cells | None = None
    """Set only if shards may overlap, and so are cut into several rows."""
    may_repeat: bool = False
    """Whether one rank may hold a region in several rows."""

    @classmethod
    def of_regions(
        cls, ndim: int, ranks: Sequence[int], regions: Sequence[Region], can_send: Sequence[bool]
    ) -> "ShardTable":
        """Build the table of a layout that is not partial, from each row's rank and region."""
        seen: list[dict[IndexSet, int]] = [{} for _ in range(ndim)]
        sets = [
            [known.setdefault(indices, len(known)) for known, indices in zip(seen, r, strict=True)]
            for r in regions
        ]
        return cls(
            partitions=tuple(Partition(known) for known in seen),
            rank=ints(ranks),
            sets=ints(sets).reshape(len(ranks), ndim),
            summand=np.zeros(len(ranks), np.int64),
            can_send=np.asarray(can_send, dtype=bool),
            op=None,
            weights=np.ones(1),
        )

    @cached_property
    def region_id(self) -> Ints:
        """An id for each row, equal for rows that hold the same region."""
        cut = [self.sets[:, dim] for dim, p in enumerate(self.partitions) if len(p.sizes) > 1]
        return label(key(*cut)) if cut else np.zeros_like(self.rank)

    @cached_property
    def value_id(self) -> Ints:
        """An id for each row, equal for replicas: rows with the same region and summand."""
        if not np.count_nonzero(self.summand):
            return self.region_id
        return label(key(self.region_id, self.summand + 1))

    @cached_property
    def is_disjoint(self) -> bool:
        """Whether no two rows hold the same region, as replicas and summands do."""
        return largest(self.region_id) + 1 >= len(self.rank)

    def first_of_each_region(self, rows: Ints, *keys: Ints) -> Ints:
        """Return the indices of those `rows` that are the first with their region and `keys`."""
        if self.is_disjoint:
            return np.arange(len(rows))
        return firsts(key(*keys, self.region_id[rows]))

    def first_of_each_value(self, rows: Ints, *keys: Ints) -> Ints:
        """Do as `first_of_each_region` does, but count each summand of a region separately."""
        if self.is_disjoint:
            return np.arange(len(rows))
        return firsts(key(*keys, self.value_id[rows]))

    @cached_property
    def size(self) -> Ints:
        """The number of elements in each row."""
        return self.product([partition.sizes for partition in self.partitions])

    def product(self, factors: Sequence[Ints]) -> Ints:
        """Return, for each row, the product over dims of `factors[dim][the row's set on dim]`."""
        if not factors:
            return np.ones_like(self.rank)
        product = factors[0][self.sets[:, 0]]
        for dim in range(1, len(factors)):
            product *= factors[dim][self.sets[:, dim]]
        return product

    @cached_property
    def live(self) -> Ints:
        """The rows that are not empty and have a nonzero weight."""
        return ((self.size > 0) & (self.summand >= 0)).nonzero()[0]

    @cached_property
    def read(self) -> Ints:
        """The live rows that are read from a source: a rank's first with each region."""
        if not self.may_repeat or self.is_disjoint:
            return self.live
        return np.sort(self.live[firsts(key(self.rank, self.region_id)[self.live])])

    @property
    def summands(self) -> int:
        return len(self.weights)

    @cached_property
    def rank_bound(self) -> int:
        """One more than the highest rank."""
        return largest(self.rank) + 1

    def rows_of(self, rank: int) -> list[int]:
        rows: list[int] = (self.rank == rank).nonzero()[0].tolist()
        return rows

    def shapes_of(self, rank: int) -> list[tuple[int, ...]]:
        """Return the shapes of a rank's local tensors."""
        if self.cells is None:
            return list(map(self.shape, self.rows_of(rank)))
        return list(_cells_of(self, rank)[1])

    def places_of(self, rank: int) -> Sequence[Place]:
        """Return where each of a rank's rows lies in its local tensors."""
        if self.cells is not None:
            return _cells_of(self, rank)[0]
        zeros, rows = (0,) * len(self.partitions), self.rows_of(rank)
        return [Place(row, n, zeros, self.shape(row)) for n, row in enumerate(rows)]

    def slices_of(self, place: Place) -> tuple[slice, ...]:
        """Return the slices that select a row from its local tensor."""
        spans = zip(place.offsets, place.shape, strict=True)
        return tuple([slice(start, start + length) for start, length in spans])

    @cached_property
    def covered(self) -> int:
        """The number of distinct elements that the rows hold."""
        return int((self.size if self.is_disjoint else self.size[firsts(self.region_id)]).sum())

    @cached_property
    def corners(self) -> Ints | None:
        """The first index of each row on each dim, or None if some row is not one box."""
        if any(partition.is_strided for partition in self.partitions):
            return None
        corners = np.empty_like(self.sets)
        for dim, partition in enumerate(self.partitions):
            corners[:, dim] = partition.extents[0][self.sets[:, dim]]
        return corners

    def region(self, row: int) -> Region:
        numbers = self.sets[row].tolist()
        return tuple([p.sets[n] for p, n in zip(self.partitions, numbers, strict=True)])

    def shape(self, row: int) -> tuple[int, ...]:
        numbers = self.sets[row].tolist()
        return tuple([p.sizes.item(n) for p, n in zip(self.partitions, numbers, strict=True)])


@cached(64)  # the tensors of a model share their layouts
def _cells_of(table: ShardTable, rank: int) -> tuple[Sequence[Place], Sequence[tuple[int, ...]]]:
    """Return the places of a rank's cells, and the shapes of the local tensors that they make."""
    assert table.cells is not None
    rows = table.rows_of(rank)
    shards, offsets = table.cells.shard[rows].tolist(), table.cells.offsets[rows].tolist()
    sizes = [p.sizes[table.sets[rows, dim]].tolist() for dim, p in enumerate(table.partitions)]
    places = (
        Place(row, shard - shards[0], at, tuple(shape))
        for row, shard, at, *shape in zip(rows, shards, offsets, *sizes, strict=True)
    )
    shapes = table.cells.shapes[list(dict.fromkeys(shards))].tolist()
    return tuple(places), tuple(map(tuple, shapes))
