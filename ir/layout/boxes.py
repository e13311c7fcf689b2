"""Builds shard tables from boxes, and reports where boxes overlap or leave a gap."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, product
from typing import Any

import numpy as np

from ..caches import collector_paused
from ..errors import ShardplanError, brief, whole_number, whole_numbers
from ..geometry.columns import Ints, firsts, ints
from ..geometry.grids import Runs
from ..geometry.index_sets import IndexSet, MappedRange, interval, packed, size_of, within
from ..geometry.overlap import overlap, overlap_totals
from ..geometry.shard_table import Cells, Partition, Region, ShardTable
from ..limits import MAX_RUNS, at_most
from .mesh import check_rank_numbers

Box = tuple[tuple[int, ...], tuple[int, ...]]


def is_filled(box: Box) -> bool:
    """Tell whether a box has at least one element."""
    return all(low < high for low, high in zip(*box, strict=True))


def cells_of(boxes: Sequence[Box]) -> list[list[Box]]:
    """Cut overlapping boxes into smaller boxes (cells), any two of them identical or disjoint.

    Returns each box's cells, sorted by lower corner. An empty box is returned whole. Space is
    bisected until the boxes in each part are identical. Each cut is at the median box edge inside
    the part, on the first dim that has the most such edges. This rule is part of the plan format,
    so changing it needs a new format version.
    """
    cells: list[list[Box]] = [[] if is_filled(box) else [box] for box in boxes]
    stack, count = [[(box, n) for n, box in enumerate(boxes) if is_filled(box)]], 0
    while stack:
        part = stack.pop()
        if len(distinct := {box for box, _ in part}) < 2:
            for box, number in part:
                cells[number].append(box)
            count += len(part)
            at_most(count, MAX_RUNS, "The number of cells where boxes overlap", "use fewer boxes")
            continue
        lowers, uppers = (zip(*corners, strict=True) for corners in zip(*distinct, strict=True))
        inner = [sorted({*low, *high})[1:-1] for low, high in zip(lowers, uppers, strict=True)]
        dim = max(range(len(inner)), key=lambda dim: len(inner[dim]))
        cut = inner[dim][len(inner[dim]) // 2]
        below, above = [], []
        for (lower, upper), number in part:
            if lower[dim] < cut:
                below.append(((lower, _with(upper, dim, min(upper[dim], cut))), number))
            if upper[dim] > cut:
                above.append(((_with(lower, dim, max(lower[dim], cut)), upper), number))
        stack += below, above
    return list(map(sorted, cells))


def _with(corner: tuple[int, ...], dim: int, index: int) -> tuple[int, ...]:
    return (*corner[:dim], index, *corner[dim + 1 :])


@collector_paused()
def read_boxes(shape: tuple[int, ...], boxes: object, strict: bool) -> dict[int, tuple[Box, ...]]:
    """Validate a caller's {rank: boxes} against a shape, and return it sorted by rank."""
    if not isinstance(boxes, Mapping):
        raise ShardplanError(
            f"The boxes {brief(boxes)} are not a mapping; write {{rank: [(lower, upper), ...]}}."
        )
    read = {}
    for key, listed in boxes.items():
        rank = whole_number(key, "A rank among the boxes")
        held = read_corners(rank, listed)
        for box in held:
            check_fits(box, shape, f"Rank {rank}'s box")
        filled = list(filter(is_filled, held))
        if strict and len(set(filled)) < len(filled):
            twice = max(filled, key=filled.count)
            raise ShardplanError(f"Rank {rank} lists the box {_region(twice)} twice; list it once.")
        if held:
            read[rank] = held
    if not read:
        raise ShardplanError(
            f"The boxes {brief(boxes)} list no box for any rank; list at least one."
        )
    check_rank_numbers(list(read))
    at_most(sum(map(len, read.values())), MAX_RUNS, "The number of boxes", "merge some")
    return dict(sorted(read.items()))


def read_corners(rank: int, listed: Any) -> tuple[Box, ...]:
    """Convert a rank's list of boxes, or a single nvmath Box, to (lower, upper) tuples."""
    is_nvmath_box = hasattr(listed, "lower") and hasattr(listed, "upper")
    try:
        corners = [(list(low), list(high)) for low, high in ([listed] if is_nvmath_box else listed)]
    except (TypeError, ValueError):
        raise ShardplanError(
            f"Rank {rank} has {brief(listed)}, which is not a list of boxes; "
            "write [(lower, upper)], each corner with one index per dim."
        ) from None
    what = f"Rank {rank}'s corner"
    return tuple((whole_numbers(low, what), whole_numbers(high, what)) for low, high in corners)


def check_fits(box: Box, shape: tuple[int, ...], what: str) -> None:
    lower, upper = box
    if not len(lower) == len(upper) == len(shape) or not all(
        low <= high <= extent for low, high, extent in zip(lower, upper, shape, strict=True)
    ):
        raise ShardplanError(
            f"{what} from {lower} to {upper} does not fit shape {shape}; "
            "give each corner one index per dim, with lower <= upper <= shape."
        )


@collector_paused()
def table_of_boxes(
    shape: tuple[int, ...], boxes: Mapping[int, tuple[Box, ...]], strict: bool
) -> ShardTable:
    """Build the shard table of a layout that is given as boxes.

    If `strict`, raise unless the boxes cover the tensor and any two are identical or disjoint.
    """
    ranks = [rank for rank, held in boxes.items() for _ in held]
    flat = [box for held in boxes.values() for box in held]
    table = _table(len(shape), ranks, flat)
    corners = ints(flat).reshape(len(flat), 2, len(shape))
    unique = table.live[firsts(table.region_id[table.live])]

    same_key = np.zeros_like(unique)
    _, overlaps = overlap_totals(table, unique, same_key, table, unique, same_key)
    if not strict and (overlaps > 1).any():
        return table_of_pieces(ranks, [[[run] for run in zip(*box, strict=True)] for box in flat])
    if not strict:
        return replace(table, may_repeat=True)
    if (overlaps > 1).any():
        row = unique[np.argmax(overlaps > 1)]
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


def pieces_of(runs: Sequence[Runs]) -> list[tuple[Box, tuple[int, ...]]]:
    """Return the boxes of a local tensor that joins these runs, each with its offsets in it."""
    count = math.prod(map(len, runs))
    at_most(count, MAX_RUNS, "The number of boxes", "use coarser strides")
    offsets = (list(accumulate((b - a for a, b in own), initial=0))[:-1] for own in runs)
    return [
        ((tuple(low for low, _ in chosen), tuple(high for _, high in chosen)), at)
        for chosen, at in zip(product(*runs), product(*offsets), strict=True)
    ]


def table_of_pieces(ranks: Sequence[int], shards: Sequence[Sequence[Runs]]) -> ShardTable:
    """Build the shard table of local tensors that overlap, with a row for each cell of each.

    Each local tensor is given by its rank, and by its runs on each dim.
    """
    filled = [[own or [(0, 0)] for own in runs] for runs in shards]
    pieces = [(n, *piece) for n, runs in enumerate(filled) for piece in pieces_of(runs)]
    by_piece = cells_of([box for _, box, _ in pieces])
    cells = [cell for of_piece in by_piece for cell in of_piece]
    of_cell = [piece for piece, own in zip(pieces, by_piece, strict=True) for _ in own]
    shard = ints([number for number, _, _ in of_cell])
    origins = ints([at for _, _, at in of_cell]) - ints([lower for _, (lower, _), _ in of_cell])
    offsets = origins + ints([lower for lower, _ in cells])
    shapes = ints([[sum(b - a for a, b in own) for own in runs] for runs in filled])
    table = _table(shapes.shape[1], ints(ranks)[shard].tolist(), cells)
    return replace(table, cells=Cells(shard, offsets, shapes), may_repeat=True)


def _find_gap(shape: tuple[int, ...], corners: Ints) -> Box:
    """Find a box that no rank holds.

    On each dim in turn, it narrows the search to the first slab that the boxes do not fill.
    """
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


def table_of_subarray(table: ShardTable, box: Box) -> ShardTable:
    """Restrict a shard table to a box, with indices counted from the box's lower corner."""
    partitions = (
        Partition(_cut(indices, low, high) for indices in partition.sets)
        for partition, low, high in zip(table.partitions, *box, strict=True)
    )
    return replace(table, partitions=tuple(partitions))


def local_slices(region: Region, box: Box) -> tuple[slice, ...]:
    """Return the slices of a shard that lie inside a box.

    A shard stores its indices in ascending order, so one slice for each dim is enough.
    """
    ends = zip(region, *box, strict=True)
    return tuple(
        slice(_count_below(indices, low), _count_below(indices, high))
        for indices, low, high in ends
    )


def _count_below(indices: IndexSet, index: int) -> int:
    return size_of(within(indices, interval(0, index)))


def _cut(indices: IndexSet, low: int, high: int) -> IndexSet:
    skipped = _count_below(indices, low)
    return tuple(
        MappedRange(whole._replace(start=whole.start - low), at._replace(start=at.start - skipped))
        for whole, at in within(indices, interval(low, high))
    )
