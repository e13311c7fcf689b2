"""Deals whole tensors to the ranks of a group, for optimizers such as Muon and Shampoo."""

import hashlib
import math
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..compiling import never_compiled
from ..executor import listed
from ..executor.arrays.numpy import NUMPY
from ..ir.dtypes import dtype_of
from ..ir.errors import ShardplanError, brief
from ..ir.layout.layout import Shape, shard_table
from ..shards import device_of, maker_like
from ..types import Group, SourceLike
from .catalog import Catalog
from .peers import Peers
from .sources import JobSource

CostLike = Callable[[Shape], float] | Mapping[str, float] | None


class _Report(NamedTuple):
    """A hash of a rank's costs, and whether it holds NumPy's arrays, or None if it holds none."""

    costs: str
    is_numpy: bool | None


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

    shards = (shard for entry in source.named.entries.values() for shard in listed(entry.shards()))
    like = min(shards, key=lambda shard: str(device_of(shard)) == "cpu", default=None)

    def price_tensors() -> _Report:
        costs.update(_costs(catalog, cost))
        digest = hashlib.sha256(repr(costs).encode()).hexdigest()[:12]
        return _Report(digest, None if like is None else isinstance(like, np.ndarray))

    reports = peers.gather(_Report, price_tensors)
    reports.agreed(lambda report: report.costs, "hash of the costs")
    if like is None:
        like = _like_the_others({report.is_numpy for report in reports.values()}, peers)
    owner, mine = _owners(catalog, costs, peers), {}

    def allocate_tensors() -> None:
        empty = maker_like(like, peers.communicator)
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


def _like_the_others(are_numpy: set[bool | None], peers: Peers) -> Any:
    """Return an array of the kind that the other ranks hold, or None to leave it to the group."""
    if are_numpy == {None, True}:
        return np.empty(0)
    is_on_numpy = peers.communicator.transport.library is NUMPY
    torch = sys.modules.get("torch")
    return torch.empty(0, device="cpu") if torch and False in are_numpy and is_on_numpy else None
