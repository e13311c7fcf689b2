"""Checks that boxes tile a tensor, and names the region where they do not."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import ShardplanError, brief, whole_number, whole_numbers
from ..garbage import collector_paused
from ..geometry.columns import Ints, firsts, ints
from ..geometry.index_sets import interval, packed
from ..geometry.overlap import overlap, overlap_totals
from ..geometry.shard_table import Cells, ShardTable
from ..limits import MAX_RUNS, at_most
from .cells import Box, cells_of, is_filled
from .mesh import check_rank_numbers


@collector_paused()
def read_boxes(shape: tuple[int, ...], boxes: object, strict: bool) -> dict[int, tuple[Box, ...]]:
    """Check a caller's {rank: boxes} against a shape, and return it sorted by rank."""
    if not isinstance(boxes, Mapping):
        raise ShardplanError(
            f"The boxes {brief(boxes)} are no mapping; write {{rank: [(lower, upper), ...]}}."
        )
    read = {}
    for key, listed in boxes.items():
        rank = whole_number(key, "A rank among the boxes")
        own = _read_own(shape, rank, listed)
        filled = list(filter(is_filled, own))
        if strict and len(set(filled)) < len(filled):
            twice = max(filled, key=filled.count)
            raise ShardplanError(f"Rank {rank} lists the box {_region(twice)} twice; list it once.")
        if own:
            read[rank] = own
    if not read:
        raise ShardplanError(f"The boxes {brief(boxes)} give no rank a box; list at least one.")
    check_rank_numbers(list(read))
    at_most(sum(map(len, read.values())), MAX_RUNS, "The number of boxes", "merge some")
    return dict(sorted(read.items()))


def read_corners(rank: int, listed: Any) -> tuple[Box, ...]:
    is_nvmath_box = hasattr(listed, "lower") and hasattr(listed, "upper")
    try:
        corners = [(list(low), list(high)) for low, high in ([listed] if is_nvmath_box else listed)]
    except (TypeError, ValueError):
        raise ShardplanError(
            f"Rank {rank} has {brief(listed)}, which is no list of boxes; "
            "write [(lower, upper)], each corner with one index per dim."
        ) from None
    what = f"Rank {rank}'s corner"
    return tuple((whole_numbers(low, what), whole_numbers(high, what)) for low, high in corners)


def _read_own(shape: tuple[int, ...], rank: int, listed: Any) -> tuple[Box, ...]:
    own = read_corners(rank, listed)
    for lower, upper in own:
        if not len(lower) == len(upper) == len(shape) or not all(
            low <= high <= extent for low, high, extent in zip(lower, upper, shape, strict=True)
        ):
            raise ShardplanError(
                f"Rank {rank}'s box from {lower} to {upper} does not fit shape {shape}; "
                "give each corner one index per dim, with lower <= upper <= shape."
            )
    return own


@collector_paused()
def table_of_boxes(
    shape: tuple[int, ...], boxes: Mapping[int, tuple[Box, ...]], strict: bool
) -> ShardTable:
    """Build the shard table of boxes. If `strict`, they are identical or disjoint, with no gap."""
    ranks = [rank for rank, own in boxes.items() for _ in own]
    flat = [box for own in boxes.values() for box in own]
    table = _table(len(shape), ranks, flat)
    corners = ints(flat).reshape(len(flat), 2, len(shape))
    unique = table.live[firsts(table.region_id[table.live])]

    together = np.zeros_like(unique)
    _, meetings = overlap_totals(table, unique, together, table, unique, together)
    if not strict:
        return _in_cells(ranks, flat, corners) if (meetings > 1).any() else table
    if (meetings > 1).any():
        row = unique[np.argmax(meetings > 1)]
        shared = overlap(table, np.full_like(unique, row), table, unique)
        other = unique[(shared > 0) & (unique != row)][0]
        pair = corners[[row, other]]
        a, b = sorted((ranks[row], ranks[other]))
        raise ShardplanError(
            f"Boxes of {f'rank {a}' if a == b else f'ranks {a} and {b}'} overlap in "
            f"{_region((pair[:, 0].max(axis=0), pair[:, 1].min(axis=0)))}; "
            "shrink one, make them identical if they are replicas, or build a target with "
            "from_boxes or layouts_from_boxes and strict=False."
        )
    if table.size[unique].sum() < math.prod(shape):
        gap = _find_gap(shape, corners[unique])
        touching = ((corners[:, 0] <= gap[1]) & (corners[:, 1] >= gap[0])).all(axis=1)
        beside = sorted(set(table.rank[touching & (table.size > 0)].tolist()))
        raise ShardplanError(
            f"No rank holds {_region(gap)} of shape {shape}"
            f"{f', beside the boxes of ranks {brief(beside)}' if beside else ''}; "
            "extend a box or add one to cover it."
        )
    return table


def _table(ndim: int, ranks: Sequence[int], boxes: Sequence[Box]) -> ShardTable:
    regions = [tuple(packed(interval(*ends)) for ends in zip(*box, strict=True)) for box in boxes]
    return ShardTable.of_regions(ndim, ranks, regions, [True] * len(ranks))


def _in_cells(ranks: Sequence[int], boxes: Sequence[Box], corners: Ints) -> ShardTable:
    by_box = cells_of(boxes)
    cells = [cell for own in by_box for cell in own]
    shard = np.arange(len(boxes)).repeat(list(map(len, by_box)))
    offsets = ints([lower for lower, _ in cells]) - corners[shard, 0]
    table = _table(corners.shape[2], ints(ranks)[shard].tolist(), cells)
    return replace(table, cells=Cells(shard, offsets, corners[:, 1] - corners[:, 0]))


def _find_gap(shape: tuple[int, ...], corners: Ints) -> Box:
    """Find a box that nobody holds, by narrowing down dim by dim to an underfilled slab."""
    lower, upper = [], []
    for dim, extent in enumerate(shape):
        edges = np.unique([0, extent, *corners[:, :, dim].ravel()])
        sections = (corners[:, 1] - corners[:, 0])[:, dim + 1 :].prod(axis=1)
        change = np.zeros(len(edges), np.int64)
        np.add.at(change, np.searchsorted(edges, corners[:, 0, dim]), sections)
        np.subtract.at(change, np.searchsorted(edges, corners[:, 1, dim]), sections)
        slab = int(np.argmax(np.cumsum(change) < math.prod(shape[dim + 1 :])))
        lower.append(int(edges[slab]))
        upper.append(int(edges[slab + 1]))
        corners = corners[(corners[:, 0, dim] <= lower[-1]) & (corners[:, 1, dim] >= upper[-1])]
    return tuple(lower), tuple(upper)


def _region(box: Any) -> str:
    return f"[{', '.join(f'{low}:{high}' for low, high in zip(*box, strict=True))}]"
