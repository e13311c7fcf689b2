"""The layouts that plans pass through between a source and a target: owners and relays.

How they divide a tensor is part of the plan format.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..caches import cached
from ..errors import ShardplanError
from ..geometry.columns import ints
from ..geometry.dim_overlap import dim_overlap
from ..geometry.index_sets import common, even_share, interval, packed, select, size_of
from ..geometry.overlap import overlap, overlapping_pairs
from ..geometry.shard_table import Region, ShardTable
from ..limits import MAX_RUNS, at_most
from ..topology import NodeMap, node_of
from .layout import Layout, shard_table

PerRegion = int | tuple[int, ...]
"""A number for each region of a layout, or a single number that applies to all regions."""


def compacted(numbers: Iterable[int]) -> PerRegion:
    """Return the numbers as a tuple, or as a single number if all are equal."""
    listed = tuple(numbers)
    return listed[0] if len(set(listed)) == 1 else listed


def expanded(numbers: PerRegion, regions: int, what: str) -> Sequence[int]:
    """Undo `compacted`: return a number for each region. `what` names the numbers in errors."""
    if isinstance(numbers, int):
        return [numbers] * regions
    if len(numbers) != regions:
        raise ShardplanError(
            f"A layout lists {len(numbers)} {what} for {regions} regions; plan the move again."
        )
    return numbers


def shares_of(region: Region, parts: int, dim: int) -> list[Region]:
    """Cut a region along `dim` into at most `parts` shares, none of them empty."""
    if parts == 1 or not region:
        return [region]
    if dim >= len(region):
        raise ShardplanError(
            f"A layout splits dim {dim} of {len(region)} dims; plan the move again."
        )
    extent, shares = size_of(region[dim]), []
    for index in range(min(parts, extent)):
        share = select(region[dim], interval(*even_share(extent, parts, index)))
        shares.append((*region[:dim], packed(run.whole for run in share), *region[dim + 1 :]))
    return shares


Cell = tuple[int, ...]
"""A region of a layout on a mesh, given as the number of its index set on each dim."""


class OwnerLayout(Layout):
    """An intermediate layout in which each element is reduced on a single rank, its owner.

    It is the midpoint of a reduce-scatter and all-gather from `source` to `target`.
    `shared_regions` lists the regions and their owners. Each region is split evenly among its
    owners, along its entry in `dims`.
    """

    def __init__(self, source: Layout, target: Layout, dims: PerRegion) -> None:
        if source.shape != target.shape or shard_table(target).op is not None:
            raise ShardplanError(
                f"No owner layout lies between {source!r} and {target!r}; "
                "it needs equal shapes and a target that is not partial."
            )
        self._shape = source.shape
        self.source, self.target, self.dims = source, target, dims
        self._identity = ("owners", source, target, dims)

    @cached_property
    def _table(self) -> ShardTable:  # type: ignore[override]
        shared = shared_regions(shard_table(self.source), shard_table(self.target))
        dims = expanded(self.dims, len(shared), "dims")
        ranks, regions, can_send = [], [], []
        for (region, owners, holders), dim in zip(shared, dims, strict=True):
            for owner, share in zip(owners, shares_of(region, len(owners), dim), strict=False):
                private = [rank for rank in holders if rank != owner]
                ranks += [owner, *private]
                regions += [share] * (1 + len(private))
                can_send += [True] + [False] * len(private)
            at_most(len(ranks), MAX_RUNS, "The number of owned pieces", "use fewer ranks")
        return ShardTable.of_regions(len(self._shape), ranks, regions, can_send)

    def __str__(self) -> str:
        return "owners"

    def __repr__(self) -> str:
        return f"OwnerLayout({self.source!r}, {self.target!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return OwnerLayout, (self.source, self.target, self.dims)


class SharedRegion(NamedTuple):
    """A region that `owners` split among them. `holders` also keep all of it, for local use."""

    region: Region
    owners: Sequence[int]
    holders: Sequence[int] = ()


@cached(2)  # called to choose the dims, and again to build the table
def shared_regions(source: ShardTable, target: ShardTable) -> list[SharedRegion]:
    """Divide the target into regions, and choose the ranks that will own each.

    Owners are ranks that hold the region in the target. For a partial source, those that already
    have a summand are preferred, which saves a transfer. For other sources, ranks keep a private
    copy of what they hold in both layouts, so nothing is sent to a rank that had it.
    """
    consumers: dict[int, list[int]] = defaultdict(list)
    for row in target.live.tolist():
        consumers[int(target.region_id[row])].append(row)

    # local[target region][source region] lists the overlapping source rows on ranks with both.
    held, wanted, _ = overlapping_pairs(
        *(source, source.read, source.rank[source.read]),
        *(target, target.live, target.rank[target.live]),
    )
    pairs = zip(source.read[held].tolist(), target.live[wanted].tolist(), strict=True)
    local: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for a, b in sorted(pairs):
        local[int(target.region_id[b])][int(source.region_id[a])].append(a)

    shared = []
    for region_id, rows in consumers.items():
        whole, ranks = target.region(rows[0]), target.rank[rows].tolist()
        for source_rows in local[region_id].values():
            region = tuple(map(common, source.region(source_rows[0]), whole))
            holders = source.rank[source_rows].tolist()
            if source.op:
                shared.append(SharedRegion(region, holders))
            else:
                shared.append(SharedRegion(region, ranks, list(dict.fromkeys(holders))))
        local_rows = [replicas[0] for replicas in local[region_id].values()]
        shared += (SharedRegion(r, ranks) for r in _remainder(source, local_rows, target, rows[0]))
        at_most(len(shared), MAX_RUNS, "The number of owned pieces", "use fewer ranks")
    return shared


def _remainder(
    source: ShardTable, held: list[int], target: ShardTable, row: int
) -> Iterator[Region]:
    """Yield regions that cover the target's `row`, except what the source rows `held` cover."""
    wanted = target.region(row)
    if not held:
        yield wanted
        return
    if any(not dim_overlap(sets, sets).is_diagonal for sets in source.partitions):
        # Arbitrary boxes do not form a grid, so list the other source regions one by one.
        others = source.live[~np.isin(source.region_id[source.live], source.region_id[held])]
        others = others[overlap(source, others, target, np.full_like(others, row)) > 0]
        by_region = dict(zip(source.region_id[others].tolist(), others.tolist(), strict=True))
        for other in by_region.values():
            yield tuple(map(common, source.region(other), wanted))
        return

    def part(dim: int, sets: Sequence[int]) -> Region:
        ranges = (run.whole for n in sets for run in source.partitions[dim].sets[n])
        return (common(packed(ranges), wanted[dim]),)

    def outside(cells: frozenset[Cell], dim: int) -> Iterator[Region]:
        """Yield the regions outside `cells`, over dims from `dim` on. Whole slabs come first."""
        if dim == len(wanted):
            return
        tails: dict[int, set[Cell]] = defaultdict(set)
        for cell in cells:
            tails[cell[0]].add(cell[1:])
        matrix = dim_overlap(source.partitions[dim], target.partitions[dim])
        free = [n for n in matrix.a[matrix.b == target.sets[row, dim]].tolist() if n not in tails]
        if free:
            yield part(dim, free) + wanted[dim + 1 :]
        heads_of: dict[frozenset[Cell], list[int]] = defaultdict(list)
        for head in sorted(tails):
            heads_of[frozenset(tails[head])].append(head)
        for tail, heads in heads_of.items():
            yield from (part(dim, heads) + rest for rest in outside(tail, dim + 1))

    yield from outside(frozenset(map(tuple, source.sets[held].tolist())), 0)


class RelayLayout(Layout):
    """An intermediate layout with one copy of each region of `base` on each node that has it.

    The copy is sharded over the node's ranks, so that they share the traffic between nodes. Each
    region that `rows_by_node` lists is cut into `parts` shares along its entry in `dims`, the same
    way on every node. If `base` is partial, each node holds the reduction of its ranks' summands.
    """

    def __init__(self, base: Layout, nodes: NodeMap, dims: PerRegion, parts: PerRegion) -> None:
        if shard_table(base).op and not base.shape:
            raise ShardplanError("A partial 0-d tensor has no relay layout; reduce it directly.")
        self._shape = base.shape
        self.base, self.nodes, self.dims, self.parts = base, nodes, dims, parts
        self._identity = ("relays", base, nodes, dims, parts)

    @cached_property
    def _table(self) -> ShardTable:  # type: ignore[override]
        base = shard_table(self.base)
        by_region = rows_by_node(base, self.nodes)
        dims = expanded(self.dims, len(by_region), "dims")
        counts = expanded(self.parts, len(by_region), "part counts")
        size = sum(parts * len(by_node) for parts, by_node in zip(counts, by_region, strict=True))
        at_most(size, MAX_RUNS, "The number of relayed pieces", "use fewer ranks")
        ranks, regions, summands = [], [], []
        for by_node, dim, parts in zip(by_region, dims, counts, strict=True):
            first = by_node[0][0]
            region = base.region(first)
            shares = shares_of(region, parts, dim) if base.size[first] else [region]
            for summand, rows in enumerate(by_node):
                holders = [rows[n * len(rows) // len(shares)] for n in range(len(shares))]
                # A rank with no share gets an empty row, which names the summand it adds to.
                idle = sorted(set(rows) - set(holders)) if base.op else []
                ranks += base.rank[holders + idle].tolist()
                regions += shares + [((),) * len(region)] * len(idle)
                summands += [summand] * (len(holders) + len(idle))
        table = ShardTable.of_regions(len(self._shape), ranks, regions, [True] * len(ranks))
        count = len(by_region[0]) if base.op else 1
        if count == 1:
            return table
        return replace(table, summand=ints(summands), op=base.op, weights=np.ones(count))

    def __str__(self) -> str:
        return "relays"

    def __repr__(self) -> str:
        return f"RelayLayout({self.base!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return RelayLayout, (self.base, self.nodes, self.dims, self.parts)


@cached(2)  # called to choose the dims, and again to build the table
def rows_by_node(base: ShardTable, nodes: NodeMap) -> list[list[list[int]]]:
    """Group a shard table's rows by region, and within each region by node."""
    node = node_of(nodes, base.rank_bound)[base.rank].tolist()
    rows_of: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in range(len(base.rank)) if base.op else base.live.tolist():
        rows_of[int(base.region_id[row])][node[row]].append(row)
    by_region = [list(by_node.values()) for by_node in rows_of.values()]
    most = max(map(len, by_region), default=0) if base.op else 0
    for by_node in by_region:
        # All regions need the same number of summands, so halve the largest group until they do.
        while len(by_node) < most:
            largest = max(by_node, key=len)
            by_node.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
    return by_region
