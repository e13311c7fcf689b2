"""Deals whole tensors to the ranks of a group, for optimizers such as Muon and Shampoo."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from ..compiling import never_compiled
from ..executor import library_of, listed
from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Shape, shard_table
from ..types import Group, SourceLike
from .catalog import Catalog
from .peers import Peers
from .sources import JobSource

CostLike = Callable[[Shape], float] | Mapping[str, float] | None


@never_compiled
def owned(tensors: SourceLike, group: Group = None, cost: CostLike = None) -> dict[str, Any]:
    """Give each tensor one owner, and return {name: empty whole tensor} for those of this rank.

    `tensors` is anything that `Transfer` takes as `src`, and all ranks of `group` call this
    together. Shares are even in bytes, or else in `cost`: a function of a whole tensor's shape, or
    a mapping from names to numbers. A tied weight appears once, under its first name.
    """
    peers = Peers(group, tensors)
    source = JobSource(tensors, None, peers, "memory", is_reused=False)
    catalog, costs = source.catalog, dict[str, float]()

    def price_tensors() -> str:
        costs.update(_costs(catalog, cost))
        return hashlib.sha256(repr(costs).encode()).hexdigest()[:12]

    peers.gather(str, price_tensors).agreed(lambda digest: digest, "hash of the costs")
    owner, mine = _owners(catalog, costs, peers), {}

    def allocate_tensors() -> None:
        empty = _maker_of_tensors(source, peers)
        for name in (name for name in costs if owner[name] == peers.rank):
            mine[name] = empty(catalog[name].shape, catalog[name].dtype)

    peers.together(allocate_tensors)
    return mine


def _costs(catalog: Catalog, cost: CostLike) -> dict[str, float]:
    """Return the cost of each tensor that needs an owner, in the catalog's order."""
    if not (cost is None or callable(cost) or isinstance(cost, Mapping)):
        raise ShardplanError(
            f"cost is {brief(cost)}; give a function of a shape, or {{name: number}}."
        )
    costs = {}
    for name, info in catalog.items():
        if info.is_value or name != catalog.names_of(name)[0]:
            continue
        if cost is None:
            number: object = math.prod(info.shape) * dtype_of(info.dtype).size
        else:
            number = cost.get(name) if isinstance(cost, Mapping) else cost(info.shape)
        if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
            raise ShardplanError(
                f"The cost of {brief(name)} is {brief(number)}; give each tensor a number that is "
                "finite and not negative."
            )
        costs[name] = float(number)
    return costs


def _owners(catalog: Catalog, costs: Mapping[str, float], peers: Peers) -> dict[str, int]:
    """Give each tensor, the costliest first, to the rank with the least load so far.

    A tie goes to a rank that holds part of the tensor. After that the hosts take turns, so that
    their network links are used evenly even by a few tensors.
    """
    seen, place = Counter[str | None](), {}
    for rank in peers.ranks:
        place[rank] = seen[peers.hosts[rank]]
        seen[peers.hosts[rank]] += 1
    ranks = np.array(sorted(peers.ranks, key=place.__getitem__))
    load, owner = np.zeros(len(ranks)), {}
    for name in sorted(costs, key=lambda name: -costs[name]):
        table, least = shard_table(catalog[name].layout), np.flatnonzero(load == load.min())
        chosen = least[np.isin(ranks[least], table.rank[table.live]).argmax()]
        load[chosen] += costs[name]
        owner[name] = int(ranks[chosen])
    return owner


def _maker_of_tensors(source: JobSource, peers: Peers) -> Callable[[Shape, str], Any]:
    """Return a function that allocates arrays of the kind that this rank holds, on its device."""
    held = (shard for entry in source.named.entries.values() for shard in listed(entry.shards()))
    if (like := next(held, None)) is None:
        transport = peers.communicator.transport.on(None)
        library, device = transport.library, transport.device
    else:
        library, device = library_of(like, "A shard"), source.device
    return lambda shape, dtype: library.for_the_caller(library.empty(shape, dtype, device))
