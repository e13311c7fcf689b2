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
from .units import ranks_legend, ranks_text

MARKS = {
    "=": "each of these ranks holds a copy",
    "+": "these ranks hold summands, not yet combined",
    "~": "split among these ranks more finely than drawn",
}
_MOST_FACETS, _MOST_TO_SPELL_OUT = 8, 4
_MOST_FLAGS = 2**25


class Owners(NamedTuple):
    """The ranks and the regions that meet a cell. `marks` are keys of MARKS.

    Of a few ranks with both summands and copies, `teams` says which are which.
    """

    marks: str
    ranks: tuple[int, ...]
    regions: tuple[int, ...]
    teams: str = ""

    def text(self, most: int | None) -> str:
        return self.teams or f"{self.marks}{ranks_text(self.ranks, most) or 'empty'}"

    def short(self, room: int = 13) -> str:
        """List the ranks if that takes at most `room` characters, and else count them."""
        text = self.text(room // 2 + 1)
        is_whole = len(text) <= max(room, len(self.teams)) and "more" not in text
        return text if is_whole or len(self.ranks) < 2 else f"{self.marks}{len(self.ranks)} ranks"


class Grid:
    """Two dims run down and across, and any others that are split make facets.

    Cells are numbered by facet, row and column. Where there are too many to draw, bands are
    merged evenly, or if `elide` only those in the middle. A strided dim keeps its first bands
    either way, as they show its pattern.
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
        self.is_strided = [
            any(t.partitions[d].is_strided for t in tables) for d in range(len(shape))
        ]
        self.edges = [
            _thinned(edges, most[dim], elide, self.is_strided[dim])
            for dim, edges in enumerate(found)
        ]
        self.order = [*self.facet_dims, *(d for d in (self.down, self.across) if d is not None)]

    def bands(self, dim: int | None) -> list[tuple[int, int]]:
        return [(0, 1)] if dim is None else list(itertools.pairwise(self.edges[dim]))

    def box(self, first: int, last: int) -> list[tuple[int, int]]:
        """Return the start and stop on each dim of the cells from one corner to the other."""
        counts = [len(self.edges[dim]) - 1 for dim in self.order]
        corners = (map(int, np.unravel_index(cell, counts or [1])) for cell in (first, last))
        ends = sorted(zip(self.order, *corners, strict=False))
        return [(self.edges[dim][low], self.edges[dim][high + 1]) for dim, low, high in ends]

    def facets(self) -> Iterator[str]:
        """Each facet as an index, such as [0:2, :, :]. A lone facet needs none."""
        places = list(itertools.product(*map(self.bands, self.facet_dims)))
        for place in places:
            cut = {dim: f"{a}:{b}" for dim, (a, b) in zip(self.facet_dims, place, strict=True)}
            index = ", ".join(cut.get(dim, ":") for dim in range(len(self.shape)))
            yield f"[{index}]" if len(places) > 1 else ""

    def held(self, layout: Layout, wholly: bool = False) -> Flags:
        """Say of each live row of the layout whether it meets each cell, or holds it wholly."""
        table = shard_table(layout)
        meets = np.ones((len(table.live), 1), bool)
        for dim in self.order:
            bands = Partition(packed(interval(*band)) for band in self.bands(dim))
            matrix = dim_overlap(table.partitions[dim], bands)
            along = np.zeros((matrix.height, matrix.width), bool)
            along[matrix.a, matrix.b] = matrix.counts == bands.sizes[matrix.b] if wholly else True
            both = meets[:, :, None] & along[table.sets[table.live, dim]][:, None]
            meets = both.reshape(len(meets), meets.shape[1] * matrix.width)
        return meets

    def owners(self, layout: Layout) -> list[Owners]:
        table, known = shard_table(layout), dict[tuple[bytes, bool], Owners]()
        held, owners = self.held(layout), []
        # A cell that meets just one region may still reach into a gap between boxes.
        in_parts = np.asarray(held.any(axis=0) & ~self.held(layout, wholly=True).any(axis=0))
        for column, is_split in zip(np.ascontiguousarray(held.T), in_parts.tolist(), strict=True):
            if (alike := (column.tobytes(), is_split)) not in known:
                rows = table.live[column]
                tiles, values = (
                    distinct(table.region_id[rows]),
                    key(table.region_id[rows], table.summand[rows]),
                )
                marks = "~" * is_split + "+" * bool(table.op and len(rows))
                marks += "=" * (len(distinct(values)) < len(rows))
                ranks = distinct(table.rank[rows]).tolist()
                text = ""
                if marks == "+=" and len(ranks) <= _MOST_TO_SPELL_OUT:
                    copies = (table.rank[rows][values == value] for value in distinct(values))
                    teams = sorted(sorted(own.tolist()) for own in copies)
                    text = " + ".join("=".join(map(str, team)) for team in teams)
                known[alike] = Owners(marks, tuple(ranks), tuple(tiles.tolist()), text)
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


def _thinned(edges: Ints, bands: int, elide: bool, is_strided: bool = False) -> list[int]:
    if len(edges) - 1 <= bands:
        kept = edges
    elif elide and bands > 2:
        kept = np.concatenate([edges[: bands - 1], edges[-2:]])
    elif is_strided and bands > 4:
        kept = distinct(edges[: bands // 3 + 1], np.array(_thinned(edges, bands // 2, False)))
    else:
        # A power of two tends to fall on every layout's edges at once.
        even = np.linspace(0, edges[-1], 2 ** int(math.log2(bands)) + 1).astype(np.int64)
        nearest = edges[edges.searchsorted(even)]
        kept = distinct(np.where(nearest - even < even[1] / 2, nearest, even))
    return list(map(int, kept))


def index_text(box: Sequence[tuple[int, int]]) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def legend(owners: Sequence[Owners]) -> list[str]:
    used = {mark for one in owners for mark in one.marks}
    lines = [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]
    if teams := next((one.teams for one in owners if one.teams), None):
        lines.append(f"{teams}: ranks joined by = hold copies of one summand")
    return lines + ranks_legend(one.text(6) for one in owners)
