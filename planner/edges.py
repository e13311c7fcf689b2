"""Edges of the search: the single steps that lead from one layout to another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..ir.dtypes import DType
from ..ir.kinds import Kind, fitting_kinds
from ..ir.layout import Layout, tiling_of
from ..ir.mesh import same_grid
from ..ir.overlap import dim_overlap
from ..ir.routing import Routing
from ..ir.steps import Cost
from ..ir.tables import Ints, components, key, label, places, shared_keys, total
from ..ir.topology import Topology
from .pricing import price
from .traffic import all_traffic

Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Edge:
    source: Layout
    target: Layout
    routing: Routing
    cost: Cost


def edges_between(
    source: Layout, target: Layout, dtype: DType, topology: Topology, *, first: bool, last: bool
) -> Iterator[Edge]:
    """One edge for each way of choosing among the source's replicas."""
    held, wanted = tiling_of(source), tiling_of(target)
    if held.op and wanted.op and held.op != wanted.op:
        return
    for groups in _groupings(source, target):
        routing = Routing(held, wanted, dtype, groups)
        yield Edge(source, target, routing, price(routing, dtype, topology, first=first, last=last))


def _groupings(source: Layout, target: Layout) -> Iterator[Groups]:
    """Each whole replica of the source on its own, as mesh-axis collectives do; then all ranks."""
    held = tiling_of(source)
    everyone = tuple(sorted({*source.ranks, *target.ranks}))
    replicas_suffice = same_grid(source.mesh, target.mesh) or (
        source.mesh is not None and not tiling_of(target).op and len(everyone) == len(source.ranks)
    )
    if replicas_suffice and (held.summand >= 0).all():
        replica = places(key(held.tile, held.summand))
        if replica.any():
            yield _grouped(held.rank, replica)
    yield (everyone,)


def name_collective(edge: Edge, dtype: DType) -> tuple[Kind, Groups]:
    """The smallest groups that carry the edge's traffic, and the most specific kind that fits."""
    routing = edge.routing
    held, wanted = routing.source, routing.target
    offers, needs = [routing.offer_channel], [routing.need_channel]
    for dim, cuts in enumerate(zip(held.cuts, wanted.cuts, strict=True)):
        held_island, wanted_island = dim_overlap(*cuts).islands
        offers.append(held_island[held.sets[routing.offer_row, dim]])
        needs.append(wanted_island[wanted.sets[routing.need_row, dim]])
    island = label(np.concatenate(shared_keys(offers, needs)))
    rank = np.concatenate([routing.offer_rank, routing.need_rank])

    receives = all_traffic(routing).received > 0
    is_need = np.arange(len(rank)) >= len(routing.offer_rank)
    busy = total(island, is_need & receives[rank], len(island))[island] > 0
    root = components(rank[busy], routing.ranks + island[busy], routing.ranks + len(island))
    members = np.unique(rank[busy])
    groups = tuple(group for group in _grouped(members, root[members]) if len(group) > 1)
    return fitting_kinds(Routing(held, wanted, dtype, groups))[0], groups


def _grouped(ranks: Ints, group_of: Ints) -> Groups:
    groups: dict[int, list[int]] = {}
    for rank, group in sorted(zip(ranks.tolist(), group_of.tolist(), strict=True)):
        groups.setdefault(group, []).append(rank)
    return tuple(map(tuple, groups.values()))
