"""Divides a tensor into a grid of cells for drawing, and finds the ranks that hold each cell."""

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
    """The ranks and regions that overlap one cell.

    `marks` holds keys of `MARKS`. If a few ranks hold both summands and replicas, `summands` says
    which hold which, like "0=1 + 2=3".
    """

    marks: str
    ranks: tuple[int, ...]
    regions: tuple[int, ...]
    summands: str = ""

    def text(self, most: int | None) -> str:
        return self.summands or f"{self.marks}{ranks_text(self.ranks, most) or 'empty'}"

    def short(self, room: int = 13) -> str:
        """List the ranks if that takes at most `room` characters, and else count them."""
        text = self.text(room // 2 + 1)
        is_whole = len(text) <= max(room, len(self.summands)) and "more" not in text
        return text if is_whole or len(self.ranks) < 2 else f"{self.marks}{len(self.ranks)} ranks"


class Grid:
    """A grid over a tensor, cut wherever a shard of one of the layouts starts or stops.

    A band is the interval between two cuts of a dim. The two dims with the most bands run down and
    across. The other dims select a facet, which is a small grid of its own. Cells are numbered by
    facet, row and column.

    Bands beyond `rows` or `columns` are merged evenly, or with `elide` only in the middle. A
    strided dim always keeps its first bands, which show its pattern.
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
        """Return each dim's start and stop for the rectangle from cell `first` to cell `last`."""
        counts = [len(self.edges[dim]) - 1 for dim in self.order]
        corners = (map(int, np.unravel_index(cell, counts or [1])) for cell in (first, last))
        ends = sorted(zip(self.order, *corners, strict=False))
        return [(self.edges[dim][low], self.edges[dim][high + 1]) for dim, low, high in ends]

    def facets(self) -> Iterator[str]:
        """Yield each facet's title, such as "[0:2, :, :]", or "" if there is only one facet."""
        places = list(itertools.product(*map(self.bands, self.facet_dims)))
        for place in places:
            cut = {dim: f"{a}:{b}" for dim, (a, b) in zip(self.facet_dims, place, strict=True)}
            index = ", ".join(cut.get(dim, ":") for dim in range(len(self.shape)))
            yield f"[{index}]" if len(places) > 1 else ""

    def held(self, layout: Layout, wholly: bool = False) -> Flags:
        """Return a (shard, cell) matrix of whether they overlap, for the nonempty shards.

        With `wholly`, the shard must contain the cell.
        """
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
        """Return the owners of each cell in a layout."""
        table, known = shard_table(layout), dict[tuple[bytes, bool], Owners]()
        held, owners = self.held(layout), []
        # A cell may overlap only one region and still be split, if it covers a gap between boxes.
        in_parts = np.asarray(held.any(axis=0) & ~self.held(layout, wholly=True).any(axis=0))
        for column, is_split in zip(np.ascontiguousarray(held.T), in_parts.tolist(), strict=True):
            if (holders := (column.tobytes(), is_split)) not in known:
                rows = table.live[column]
                tiles = distinct(table.region_id[rows])
                values = key(table.region_id[rows], table.summand[rows])
                marks = "~" * is_split + "+" * bool(table.op and len(rows))
                marks += "=" * (len(distinct(values)) < len(rows))
                ranks = distinct(table.rank[rows]).tolist()
                text = ""
                if marks == "+=" and len(ranks) <= _MOST_TO_SPELL_OUT:
                    copies = (table.rank[rows][values == value] for value in distinct(values))
                    summands = sorted(sorted(replicas.tolist()) for replicas in copies)
                    text = " + ".join("=".join(map(str, group)) for group in summands)
                known[holders] = Owners(marks, tuple(ranks), tuple(tiles.tolist()), text)
            owners.append(known[holders])
        return owners


def _edges(extent: int, cuts: Sequence[Partition], enough: int) -> Ints:
    """Return the indices of a dim at which any shard starts or stops.

    Of a strided range, only the first and the last `enough` blocks count.
    """
    found = [np.array([0, extent])]
    for _, start, length, blocks, stride in (partition.ranges.T for partition in cuts):
        few = np.minimum(blocks, enough)
        for first, stop in ((np.zeros_like(few), few), (blocks - few, blocks)):
            run, block = spread(first, stop)
            found += [start[run] + block * stride[run] + end for end in (0, length[run])]
    return distinct(*found) if extent else np.zeros(2, np.int64)


def _thinned(edges: Ints, bands: int, elide: bool, is_strided: bool = False) -> list[int]:
    """Drop edges until at most `bands` bands are left, in the way that `Grid` describes."""
    if len(edges) - 1 <= bands:
        kept = edges
    elif elide and bands > 2:
        kept = np.concatenate([edges[: bands - 1], edges[-2:]])
    elif is_strided and bands > 4:
        kept = distinct(edges[: bands // 3 + 1], np.array(_thinned(edges, bands // 2, False)))
    else:
        # A power-of-two number of bands tends to line up with the shards of every layout.
        even = np.linspace(0, edges[-1], 2 ** int(math.log2(bands)) + 1).astype(np.int64)
        nearest = edges[edges.searchsorted(even)]
        kept = distinct(np.where(nearest - even < even[1] / 2, nearest, even))
    return list(map(int, kept))


def index_text(box: Sequence[tuple[int, int]]) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"


def legend(owners: Sequence[Owners]) -> list[str]:
    """Return lines that explain the marks and abbreviations that these cells use."""
    used = {mark for cell in owners for mark in cell.marks}
    lines = [f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used]
    if summands := next((cell.summands for cell in owners if cell.summands), None):
        lines.append(f"{summands}: ranks joined by = hold copies of one summand")
    return lines + ranks_legend(cell.text(6) for cell in owners)
