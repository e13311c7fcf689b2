"""Whether a step is one collective or messages. Emitters follow this, and so do NCCL's prices."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .chunks import Chunks, is_aligned
from .dtypes import DType
from .geometry.columns import total
from .geometry.shard_table import ShardTable
from .kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from .process_groups import Cover, ProcessGroups
from .routing import Routing
from .steps import Staging

REDUCING_KINDS: frozenset[Kind] = frozenset({"reduce", "reduce_scatter", "all_reduce"})
NO_GROUP = "only some ranks of its process group take part"
OTHER_GROUPS = "its groups are not process groups"

# The dtypes that every backend can reduce. A bool travels as a byte, a complex as two floats.
_REDUCED_NATIVELY = frozenset(
    {"bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
)
# An all_to_all is a send and a receive for each member, and NCCL has hung on 24,000 of those.
WIDEST_ALL_TO_ALL = 2048
# The collectives whose input is split among the members, and those whose output is.
_SPLIT_INPUT, _SPLIT_OUTPUT = ("all_gather", "gather"), ("reduce_scatter", "scatter")


class StepCall(NamedTuple):
    """How a step runs: as a collective, as point-to-point messages, or locally."""

    collective: Kind | None
    """The collective that the step calls in each round, or None."""
    obstacle: str | None = None
    """Why the step must use messages. A local step has neither this nor a collective."""


def call_for(
    kind: Kind,
    staging: Staging,
    groups: ProcessGroups,
    cover: Cover | None,
    misfit: Callable[[], str | None],
    takes_offsets: bool = False,
) -> StepCall:
    """Decide how a step runs: as the collective of its kind, as an all_to_all, or as messages.

    `cover` has the process groups that contain the step's groups. `misfit()` returns the reason why
    the shards do not suit the collective of that kind, or None if they do. `takes_offsets` means
    that the backend's collectives accept uneven counts and offsets, as MPI's do.
    """
    if cover is None:
        return StepCall(None, NO_GROUP)
    if staging != "full":
        return StepCall(None, "the memory limit leaves no room for a collective's buffer")
    obstacle = misfit() if cover.exact and kind in REGULAR_KINDS else OTHER_GROUPS
    if obstacle is None:
        return StepCall(kind)
    if kind not in IRREGULAR_KINDS:
        return StepCall(None, obstacle)
    if (
        not takes_offsets
        and groups.sizes[cover.number[cover.number >= 0]].max() > WIDEST_ALL_TO_ALL
    ):
        return StepCall(None, f"its process group has over {WIDEST_ALL_TO_ALL:,} ranks")
    return StepCall("all_to_all")


class MoveShards:
    """The shards that a step's ranks hold before a move (`held`) and after it (`wanted`)."""

    def __init__(
        self, routing: Routing, input_dtype: DType, output_dtype: DType, adjoint: bool = False
    ) -> None:
        self.routing, self.adjoint = routing, adjoint
        self.input_dtype, self.output_dtype = input_dtype, output_dtype

    @cached_property
    def held(self) -> "_Shards":
        return _Shards(self.routing, self.routing.target if self.adjoint else self.routing.source)

    @cached_property
    def wanted(self) -> "_Shards":
        return _Shards(self.routing, self.routing.source if self.adjoint else self.routing.target)

    def misfit(self, kind: Kind, chunks: Chunks, takes_offsets: bool = False) -> str | None:
        """Return the reason why the move cannot run as the collective `kind`, or None if it can."""
        held, wanted = self.held, self.wanted
        if takes_offsets and kind in IRREGULAR_KINDS:
            return "an all_to_all does the same"
        if held.has_private_copies or wanted.has_private_copies:
            return "some ranks already hold what the collective would send them"
        split = held if kind in _SPLIT_INPUT else wanted if kind in _SPLIT_OUTPUT else None
        if split and not takes_offsets:
            aligned = all(is_aligned(cut, (held.table, wanted.table)) for cut in chunks)
            if not (split.is_even and aligned):
                return "uneven shards would need padding"
        if any(side.counts.max() > 1 for side in (held, wanted) if side is not split):
            return "a rank has several shards"
        if kind in REDUCING_KINDS and not held.counts.all():
            return "a rank of the group has no summand"
        if not (held.counts + wanted.counts).all():
            return "a rank of the group has no part in it"
        return self._unfit_reduction() if kind in REDUCING_KINDS else None

    def _unfit_reduction(self) -> str | None:
        """Return the reason why the backend's reduction would give a wrong result, or None."""
        op, dtype = self.routing.reduction(self.adjoint), self.input_dtype
        if op in ("max", "min") and dtype.kind == "float":
            return f"the backend's {op} would lose NaN"
        if dtype.name not in _REDUCED_NATIVELY and not (dtype.kind == "complex" and op == "sum"):
            return f"the backend has no {op} of {dtype.name}"
        if self.output_dtype.size > dtype.size:
            return "the backend would sum in the narrower dtype"
        return None


class _Shards:
    """Counts the shards and elements that each rank has in a move's input or output."""

    def __init__(self, routing: Routing, table: ShardTable) -> None:
        self.table, self._routing = table, routing
        self._is_member = routing.group_of < len(routing.groups)
        ranks = table.rank[table.live]
        self.size = total(ranks, table.size[table.live], routing.ranks)
        self.counts = np.bincount(ranks, minlength=routing.ranks)[self._is_member]
        self.has_private_copies = bool(self._is_member[table.rank[~table.can_send]].any())

    @cached_property
    def is_even(self) -> bool:
        """Whether the members of each group have equally many elements."""
        group, size = self._routing.group_of[self._is_member], self.size[self._is_member]
        of_any_member = np.empty(len(self._routing.groups), np.int64)
        of_any_member[group] = size
        return bool((size == of_any_member[group]).all())
