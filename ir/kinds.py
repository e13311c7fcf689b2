"""The kinds of step, such as all_gather, and the test of which kinds describe a routing."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from .caches import cached
from .geometry.columns import Flags, equal, key, label, total
from .geometry.shard_table import ShardTable
from .routing import Routing

Kind = Literal[
    "local",
    "permute",
    "broadcast",
    "scatter",
    "gather",
    "all_gather",
    "all_to_all",
    "reduce",
    "reduce_scatter",
    "all_reduce",
    "exchange",
]

REGULAR_KINDS: frozenset[Kind] = frozenset(
    {"all_gather", "all_reduce", "broadcast", "gather", "reduce", "reduce_scatter", "scatter"}
)
"""The kinds that can run as the backend's collective of the same name."""
IRREGULAR_KINDS: frozenset[Kind] = frozenset(
    {"all_to_all", "exchange", "gather", "permute", "scatter"}
)
"""The kinds that can run as one all_to_all with uneven splits."""
ADJOINT_KINDS: dict[Kind, Kind] = {
    "all_gather": "reduce_scatter",
    "reduce_scatter": "all_gather",
    "broadcast": "reduce",
    "reduce": "broadcast",
    "scatter": "gather",
    "gather": "scatter",
}
"""The kind that a step becomes in the backward pass. A kind that is not listed stays the same."""

MEANING: dict[Kind, str] = {
    "local": "no rank is in a group",
    "permute": "whole shards change places",
    "broadcast": "one rank holds the data and every receiver wants all of it",
    "scatter": "one rank holds the data and each element goes to one rank",
    "gather": "each element is on one rank and one rank wants them all",
    "all_gather": "each element is on one rank and every rank wants them all",
    "all_to_all": "each element is on one rank and goes to one rank",
    "reduce": "each summand is on one rank and one rank wants the whole result",
    "reduce_scatter": "each summand is on one rank and each result goes to one rank",
    "all_reduce": "each rank holds a summand of its own and wants the whole result",
    "exchange": "ranks are in groups",
}
"""What each kind requires of a group, in the words of the verifier's errors."""


class _Side:
    """Counts the elements of a step's input or output in each group, without private copies."""

    def __init__(self, routing: Routing, table: ShardTable) -> None:
        groups, group_of = len(routing.groups), routing.group_of
        rows = table.live[table.can_send[table.live]]
        rows = rows[group_of[table.rank[rows]] < groups]
        rank, size = table.rank[rows], table.size[rows]
        group = group_of[rank]

        self.by_rank = total(rank, size, routing.ranks)
        self.ranks = np.bincount(group_of[self.by_rank.nonzero()], minlength=groups)
        self.distinct = self.distinct_summands = self.elements = total(group, size, groups)
        if not table.is_disjoint:
            once = table.first_of_each_region(rows, group)
            self.distinct = self.distinct_summands = total(group[once], size[once], groups)
        if table.op:
            once = table.first_of_each_value(rows, group)
            self.distinct_summands = total(group[once], size[once], groups)
        self.disjoint: Flags = self.elements == self.distinct
        self.replicated: Flags = self.elements == self.distinct * self.ranks


@cached(16)
def fitting_kinds(routing: Routing) -> Sequence[Kind]:
    """Return the kinds that describe every group of a routing, most specific first."""
    if not routing.groups:
        return ["local"]
    held, wanted = _Side(routing, routing.source), _Side(routing, routing.target)
    group_of = routing.group_of
    members = np.bincount(group_of)[: len(routing.groups)]
    same_elements = held.distinct == wanted.distinct
    to_one = same_elements & (wanted.ranks == 1)
    to_each = same_elements & wanted.replicated
    to_all = to_each & (wanted.ranks == members)
    to_just_one = same_elements & wanted.disjoint

    conditions: dict[Kind, Flags]
    if routing.reduction():
        terms = held.ranks
        summands = held.replicated & (held.elements == held.distinct_summands)
        conditions = {
            "reduce": summands & to_one,
            "reduce_scatter": summands & to_just_one,
            "all_reduce": summands & to_all & (held.ranks == members),
        }
    else:
        terms = np.ones_like(members)
        conditions = {
            "permute": _shards_change_places(routing, held, wanted),
            "broadcast": (held.ranks == 1) & to_each,
            "scatter": (held.ranks == 1) & to_just_one,
            "gather": held.disjoint & to_one,
            "all_gather": held.disjoint & to_all,
            "all_to_all": held.disjoint & to_just_one,
        }
    # Only an exchange can fill gaps with the identity.
    dst_group = group_of[routing.dst_rank]
    grouped = dst_group < len(routing.groups)
    full = routing.target.size[routing.dst_row][grouped] * terms[dst_group[grouped]]
    if not equal(routing.available[0][grouped], full):
        return ["exchange"]
    fitting = (kind for kind, holds in conditions.items() if np.count_nonzero(holds) == holds.size)
    return [*fitting, "exchange"]


def _shards_change_places(routing: Routing, held: _Side, wanted: _Side) -> Flags:
    """Tell whether the step is a permutation: every target shard is one whole source shard."""
    grouped = routing.group_of[routing.dst_rank] < len(routing.groups)
    if not equal(routing.available[1][grouped], 1):
        return np.array(False)
    size = label(np.concatenate([held.by_rank, wanted.by_rank]))
    before, after = key(np.concatenate([routing.group_of] * 2), size).reshape(2, -1)
    return np.array(equal(np.sort(before), np.sort(after)))
