"""The owner layout: a rule that gives each element to one of the ranks that want it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ShardplanError
from ..geometry.columns import join
from ..geometry.index_sets import (
    common,
    dim_to_split,
    even_share,
    interval,
    packed,
    select,
    size_of,
)
from ..geometry.overlap import dim_overlap, overlap
from ..geometry.shard_table import Region, ShardTable
from ..limits import MAX_RUNS, at_most
from .layout import Layout, shard_table

Cell = tuple[int, ...]


class OwnerLayout(Layout):
    """Final values on their way from `source` to `target`, each element with a single owner.

    The owner wants the element. If the source is pending, it holds a summand too where any such
    rank does. Owners share evenly. If the source is final, ranks also keep to themselves what
    they already have and want, so nothing is sent to a rank that held it.
    """

    def __init__(self, source: Layout, target: Layout) -> None:
        if source.shape != target.shape or shard_table(target).op is not None:
            raise ShardplanError(
                f"No owner layout lies between {source!r} and {target!r}; "
                "it needs equal shapes and a target that is not pending."
            )
        self._shape = source.shape
        self.source, self.target = source, target
        self._identity = ("owners", source, target)

    @cached_property
    def _table(self) -> ShardTable:  # type: ignore[override]
        return _tile_owners(shard_table(self.source), shard_table(self.target))

    def __str__(self) -> str:
        return "owners"

    def __repr__(self) -> str:
        return f"OwnerLayout({self.source!r}, {self.target!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnerLayout, (self.source, self.target)


def _tile_owners(source: ShardTable, target: ShardTable) -> ShardTable:
    wanters: dict[int, list[int]] = defaultdict(list)
    for row in target.live.tolist():
        wanters[int(target.region_id[row])].append(row)

    have, want = join(source.rank[source.live], target.rank[target.live])
    have, want = source.live[have], target.live[want]
    meets = overlap(source, have, target, want) > 0
    holders: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for a, b in zip(have[meets].tolist(), want[meets].tolist(), strict=True):
        holders[int(target.region_id[b])][int(source.region_id[a])].append(a)

    rows: list[tuple[int, Region, bool]] = []

    def share_out(block: Region, owners: Sequence[int], keepers: Sequence[int] = ()) -> None:
        for owner, share in zip(owners, shares_of(block, len(owners)), strict=False):
            rows.append((owner, share, True))
            rows.extend((keeper, share, False) for keeper in keepers if keeper != owner)
        at_most(len(rows), MAX_RUNS, "The number of owned pieces", "use fewer ranks")

    for tile, tile_rows in wanters.items():
        wanted, ranks = target.region(tile_rows[0]), target.rank[tile_rows].tolist()
        held = list(holders[tile].values())
        for source_rows in held:
            block = tuple(map(common, source.region(source_rows[0]), wanted))
            holding = source.rank[source_rows].tolist()
            if source.op is None:
                share_out(block, ranks, holding)
            else:
                share_out(block, holding)
        for block in _not_held(source, [alike[0] for alike in held], target, tile_rows[0]):
            share_out(block, ranks)
    ranks, blocks, can_send = ([row[column] for row in rows] for column in range(3))
    return ShardTable.of_blocks(len(target.partitions), ranks, blocks, can_send)  # type: ignore[arg-type]


def shares_of(block: Region, parts: int) -> list[Region]:
    """Up to `parts` blocks, none empty, that make up `block`."""
    extents = [size_of(indices) for indices in block]
    if parts == 1 or not extents:
        return [block]
    dim = dim_to_split(extents, parts)
    shares = (
        select(block[dim], interval(*even_share(extents[dim], parts, index)))
        for index in range(min(parts, extents[dim]))
    )
    return [(*block[:dim], packed(s.whole for s in share), *block[dim + 1 :]) for share in shares]


def _not_held(
    source: ShardTable, held: list[int], target: ShardTable, row: int
) -> Iterator[Region]:
    """Blocks that make up a target shard less the tiles in the source's rows `held`."""
    wanted = target.region(row)
    if not held:
        yield wanted
        return
    if any(not dim_overlap(cuts, cuts).is_diagonal for cuts in source.partitions):
        # Boxes form no grid, so name the other tiles one by one.
        others = source.live[~np.isin(source.region_id[source.live], source.region_id[held])]
        others = others[overlap(source, others, target, np.full_like(others, row)) > 0]
        for other in dict(
            zip(source.region_id[others].tolist(), others.tolist(), strict=True)
        ).values():
            yield tuple(map(common, source.region(other), wanted))
        return

    def part(dim: int, sets: Sequence[int]) -> Region:
        runs = (span.whole for n in sets for span in source.partitions[dim].sets[n])
        return (common(packed(runs), wanted[dim]),)

    def outside(cells: frozenset[Cell], dim: int) -> Iterator[Region]:
        if dim == len(wanted):
            return
        tails: dict[int, set[Cell]] = defaultdict(set)
        for cell in cells:
            tails[cell[0]].add(cell[1:])
        matrix = dim_overlap(source.partitions[dim], target.partitions[dim])
        free = [n for n in matrix.a[matrix.b == target.sets[row, dim]].tolist() if n not in tails]
        if free:
            yield part(dim, free) + wanted[dim + 1 :]
        alike: dict[frozenset[Cell], list[int]] = defaultdict(list)
        for head in sorted(tails):
            alike[frozenset(tails[head])].append(head)
        for tail, heads in alike.items():
            yield from (part(dim, heads) + rest for rest in outside(tail, dim + 1))

    yield from outside(frozenset(map(tuple, source.sets[held].tolist())), 0)
