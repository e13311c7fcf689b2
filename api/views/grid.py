"""A tensor of any rank as cells to draw, and who holds each cell."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..ir.geometry.columns import Flags, Ints, distinct, key, spread
from ..ir.geometry.dim_overlap import dim_overlap
from ..ir.geometry.index_sets import interval, packed
from ..ir.geometry.shard_table import Partition
from ..ir.layout.layout import Layout, shard_table
from .units import ranks_text

MARKS = {
    "=": "each of these ranks holds a copy",
    "+": "these ranks hold summands, not yet combined",
    "~": "split among these ranks more finely than drawn",
}
_MOST_FACETS, _MOST_TO_SPELL_OUT = 8, 4
_MOST_FLAGS = 2**25


class Owners(NamedTuple):
    """`tile` is the first tile that meets the cell, and `marks` are keys of MARKS."""

    marks: str
    ranks: str
    tile: int
    holders: int

    def __str__(self) -> str:
        return self.ranks if "+" in self.ranks else f"{self.marks}{self.ranks}"

    @property
    def short(self) -> str:
        return str(self) if len(self.ranks) <= 11 else f"{self.marks}{self.holders} ranks"


class Grid:
    """Two dims run down and across, and any others that are split make facets.

    Cells are numbered by facet, row and column. Where there are too many to draw, bands are
    merged evenly, or if `elide` only those in the middle.
    """

    def __init__(self, layouts: Sequence[Layout], rows: int, columns: int, *, elide: bool) -> None:
        self.shape = shape = layouts[0].shape
        tables = [shard_table(layout) for layout in layouts]
        found = [
            _edges(extent, [table.partitions[dim] for table in tables], max(rows, columns))
            for dim, extent in enumerate(shape)
        ]
        finest = sorted(range(len(shape)), key=lambda dim: -len(found[dim]))
        self.facet_dims = sorted(finest[2:])
        self.down, self.across = [*sorted(finest[:2]), None, None][:2]
        if len(shape) == 1 and len(found[0]) - 1 <= columns:
            self.down, self.across = None, 0
        most, room = {self.down: rows, self.across: columns}, _MOST_FACETS
        for dim in finest[2:]:
            most[dim] = min(len(found[dim]) - 1, 4, room)
            room //= most[dim]
        while math.prod(most.values()) * max(len(t.rank) for t in tables) > _MOST_FLAGS:
            most = {dim: -(-count // 2) for dim, count in most.items()}
        self.edges = [_thinned(edges, most[dim], elide) for dim, edges in enumerate(found)]
        self.order = [*self.facet_dims, *(d for d in (self.down, self.across) if d is not None)]

    def bands(self, dim: int | None) -> list[tuple[int, int]]:
        return [(0, 1)] if dim is None else list(itertools.pairwise(self.edges[dim]))

    def facets(self) -> Iterator[str]:
        """Each facet as an index, such as [0:2, :, :]. A lone facet needs none."""
        places = list(itertools.product(*map(self.bands, self.facet_dims)))
        for place in places:
            cut = {dim: f"{a}:{b}" for dim, (a, b) in zip(self.facet_dims, place, strict=True)}
            index = ", ".join(cut.get(dim, ":") for dim in range(len(self.shape)))
            yield f"[{index}]" if len(places) > 1 else ""

    def held(self, layout: Layout) -> Flags:
        """For each live row of the layout and each cell, whether they meet."""
        table = shard_table(layout)
        meets = np.ones((len(table.live), 1), bool)
        for dim in self.order:
            bands = Partition(packed(interval(*band)) for band in self.bands(dim))
            matrix = dim_overlap(table.partitions[dim], bands)
            along = np.zeros((matrix.height, matrix.width), bool)
            along[matrix.a, matrix.b] = True
            both = meets[:, :, None] & along[table.sets[table.live, dim]][:, None]
            meets = both.reshape(len(meets), meets.shape[1] * matrix.width)
        return meets

    def owners(self, layout: Layout) -> list[Owners]:
        table, known = shard_table(layout), dict[bytes, Owners]()
        owners = []
        for column in np.ascontiguousarray(self.held(layout).T):
            if (alike := column.tobytes()) not in known:
                rows = table.live[column]
                tiles, values = (
                    distinct(table.region_id[rows]),
                    key(table.region_id[rows], table.summand[rows]),
                )
                marks = "~" * (len(tiles) > 1) + "+" * bool(table.op and len(rows))
                marks += "=" * (len(distinct(values)) < len(rows))
                ranks = distinct(table.rank[rows]).tolist()
                text = ranks_text(ranks) or "empty"
                if marks == "+=" and len(ranks) <= _MOST_TO_SPELL_OUT:
                    copies = (table.rank[rows][values == value] for value in distinct(values))
                    teams = sorted(sorted(own.tolist()) for own in copies)
                    text = " + ".join("=".join(map(str, team)) for team in teams)
                tile = int(tiles[0]) if len(rows) else 0
                known[alike] = Owners(marks, text, tile, len(ranks))
            owners.append(known[alike])
        return owners


def _edges(extent: int, cuts: Sequence[Partition], enough: int) -> Ints:
    """Where any shard starts or stops. Of a long strided run, only the ends are listed."""
    found = [np.array([0, extent])]
    for _, start, length, blocks, stride in (own.ranges.T for own in cuts):
        few = np.minimum(blocks, enough)
        for first, stop in ((np.zeros_like(few), few), (blocks - few, blocks)):
            run, block = spread(first, stop)
            found += [start[run] + block * stride[run] + end for end in (0, length[run])]
    return distinct(*found) if extent else np.zeros(2, np.int64)


def _thinned(edges: Ints, bands: int, elide: bool) -> list[int]:
    if len(edges) - 1 <= bands:
        kept = edges
    elif elide and bands > 2:
        kept = np.concatenate([edges[: bands - 1], edges[-2:]])
    else:
        # A power of two tends to fall on every layout's edges at once.
        even = np.linspace(0, edges[-1], 2 ** int(math.log2(bands)) + 1).astype(np.int64)
        nearest = edges[edges.searchsorted(even)]
        kept = distinct(np.where(nearest - even < even[1] / 2, nearest, even))
    return list(map(int, kept))


def legend(owners: Sequence[Owners]) -> list[str]:
    used = {mark for one in owners for mark in one.marks}
    return [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]
