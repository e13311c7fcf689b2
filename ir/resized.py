"""Plans that differ from an earlier one only in their sizes.

Where the edges of two layouts' shards lie in the same order as those of two others, stretching the
dims turns one problem into the other. The same pieces then go between the same ranks, in a step of
the same kind, and the earlier plan's proof holds for both.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .layout.layout import Layout, shard_table
from .plan import Plan

_MOST_SHARDS = 256


def order_of_edges(source: Layout, target: Layout) -> Hashable | None:
    """Return a key that two problems share if they differ only in their sizes.

    It is None for strided, partial or very many shards.
    """
    tables = shard_table(source), shard_table(target)
    parts: list[Hashable] = []
    totals: list[int] = []
    for table in tables:
        if (
            table.op
            or len(table.rank) > _MOST_SHARDS
            or any(p.is_strided for p in table.partitions)
        ):
            return None
        parts += table.rank.tobytes(), table.sets.tobytes(), table.summand.tobytes()
        by_rank = dict.fromkeys(ranks := table.rank.tolist(), 0)
        for rank, size in zip(ranks, table.size.tolist(), strict=True):
            by_rank[rank] += size
        totals += by_rank.values()
    for held, wanted in zip(tables[0].partitions, tables[1].partitions, strict=True):
        parts += len(held.edges), _places(held.edges + wanted.edges)
    # Some kinds of step ask that ranks have equally many elements.
    first: dict[int, int] = {}
    return *parts, tuple([first.setdefault(size, len(first)) for size in totals])


def _places(values: list[int]) -> tuple[int, ...]:
    place = {value: number for number, value in enumerate(sorted(set(values)))}
    return tuple(map(place.__getitem__, values))


class Resizing(NamedTuple):
    """A plan of one direct step, other layouts for its two ends, and how to plan those in full."""

    like: Plan
    source: Layout
    target: Layout
    in_full: Callable[[], Plan]


class _Resized(Plan):
    """A plan that can be run as it is. Reading anything of it turns it into a Plan in full."""

    def __getattribute__(self, name: str) -> Any:
        full = _get(self, "__pydantic_private__").in_full()
        for slot in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__"):
            object.__setattr__(self, slot, getattr(full, slot))
        object.__setattr__(self, "__class__", Plan)
        object.__setattr__(self, "__pydantic_private__", None)
        return getattr(self, name)

    def __copy__(self) -> Any:
        return self.model_copy()


_get = object.__getattribute__


def resized(resizing: Resizing) -> Plan:
    """Return a plan whose steps and costs are worked out only if they are read."""
    plan = object.__new__(_Resized)
    object.__setattr__(plan, "__pydantic_private__", resizing)
    return plan


def resizing_of(plan: Plan) -> Resizing | None:
    """Return what a plan was resized from, unless it has been read."""
    return _get(plan, "__pydantic_private__") if type(plan) is _Resized else None
