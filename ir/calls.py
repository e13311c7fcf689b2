"""Decides whether a step is one collective or messages, and on which process groups it runs.

The executor follows this rule, and the cost model predicts from it.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from .caches import cached
from .chunks import Chunks, is_aligned
from .dtypes import DTYPES, DType
from .geometry.columns import Flags, Ints, distinct, equal, ints, largest, total
from .geometry.dim_overlap import dim_overlap
from .geometry.shard_table import ShardTable
from .kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from .layout.layout import Layout, shard_table
from .layout.mesh import Mesh, groups_by_axis
from .plan import Plan
from .routing import Groups, Routing
from .steps import Staging, routing_between
from .topology import Topology


class Cover(NamedTuple):
    """Disjoint process groups, chosen so that each of a step's groups lies inside one of them."""

    number: Ints
    """Each rank's process group, or -1 if it is in none of them."""
    exact: bool
    """Whether they equal the step's groups, with no extra ranks."""


class ProcessGroups:
    """The process groups that a plan may use, by number. Number 0 is the world.

    `labels[axis, rank]` is the number of the rank's group along a mesh axis, or -1, and `sizes` has
    each group's size. A group is usable only if all its ranks are among the `participants`.
    """

    def __init__(self, labels: Ints, sizes: Ints, participants: Ints) -> None:
        self.sizes = sizes
        present = np.zeros(labels.shape, bool)
        present[:, participants[participants < labels.shape[1]]] = True
        whole = np.bincount(labels[present & (labels >= 0)], minlength=len(sizes)) == sizes
        self._labels = np.where(whole[labels] & present, labels, -1)

    @classmethod
    def listed(
        cls, groups: Sequence[Sequence[int]], axes: Iterable[range], participants: Sequence[int]
    ) -> "ProcessGroups":
        """Build from lists of ranks. Each range in `axes` numbers a set of disjoint groups."""
        sizes, rows = ints(list(map(len, groups))), []
        ranks = max(len(groups[0]), max(participants) + 1)
        for axis in axes:
            members = np.fromiter(chain.from_iterable(groups[n] for n in axis), np.int64)
            rows.append(np.full(ranks, -1))
            rows[-1][members[members < ranks]] = np.repeat(axis, sizes[axis])[members < ranks]
        return cls(np.array(rows), sizes, ints(participants))

    @classmethod
    def of_meshes(
        cls, meshes: Iterable[Mesh], participants: Ints, world_size: int
    ) -> "ProcessGroups":
        """Build the world group, and the groups along each axis of the meshes."""
        rows, sizes = [np.zeros(int(participants[-1]) + 1, np.int64)], [world_size]
        for mesh in meshes:
            grid = ints(mesh.ranks).reshape(mesh.shape)
            for axis, size in enumerate(mesh.shape):
                if size > 1:
                    lines = grid.swapaxes(axis, -1).reshape(-1, size)
                    rows.append(np.full(len(rows[0]), -1))
                    rows[-1][lines] = len(sizes) + np.arange(len(lines))[:, None]
                    sizes += [size] * len(lines)
        return cls(np.array(rows), ints(sizes), participants)

    @cached_property
    def usable(self) -> frozenset[int]:
        """The numbers of the groups whose members all take part."""
        return frozenset(self._labels[self._labels >= 0].tolist())

    def smallest(self, ranks: Sequence[int] | Ints) -> int | None:
        """Return the number of the smallest group that contains these ranks, or None."""
        (number,) = self._smallest(ints(ranks), np.zeros(len(ranks), np.int64), 1).tolist()
        return None if number < 0 else int(number)

    @cached(64)
    def covering(self, groups: Groups) -> Cover | None:
        """Return the smallest process groups that contain a step's groups, or None."""
        count, members = len(groups), np.fromiter(chain.from_iterable(groups), np.int64)
        group = np.arange(count).repeat(list(map(len, groups)))
        numbers = self._smallest(members, group, count)
        if numbers.min() < 0:
            return None
        exact = bool((self.sizes[numbers] == np.bincount(group)).all())
        inside = self._inside(numbers)
        if inside.sum(axis=0).max() > 1:
            if (whole := self.smallest(members)) is None:
                return None
            inside, exact = self._inside(ints([whole])), False
        return Cover(np.where(inside, self._labels, -1).max(axis=0), exact)

    def _inside(self, numbers: Ints) -> Flags:
        """Return, for each axis and rank, whether the rank's group is among `numbers`."""
        chosen = np.zeros(len(self.sizes) + 1, bool)  # the last entry is for -1
        chosen[numbers] = True
        return chosen[self._labels]

    def _smallest(self, members: Ints, group: Ints, count: int) -> Ints:
        """Return the smallest process group around each of `count` sets of ranks, or -1.

        `members` lists the ranks, and `group` says which set each is in.
        """
        any_member = np.empty(count, np.int64)
        any_member[group] = members
        holding = self._labels[:, any_member]
        axes, strays = np.nonzero(self._labels[:, members] != holding[:, group])
        holding[axes, group[strays]] = -1
        # On a tie, prefer a mesh's group to the world: the user may have configured it.
        order = np.where(holding >= 0, 2 * self.sizes[holding] + (holding == 0), np.inf)
        smallest: Ints = holding[order.argmin(axis=0), np.arange(count)]
        return smallest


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
    if staging == "minimal":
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

    @cached_property
    def has_equal_pieces(self) -> bool:
        """Whether, in an all_to_all, every rank has a piece of one size for each in its group."""
        source, target, groups = self.routing.source, self.routing.target, self.routing.groups
        if not equal(target.size[target.live], largest(target.size)):
            return False
        # No piece is larger than this, so if one from each member fills a shard, all are equal.
        piece = math.prod(m.longest for m in map(dim_overlap, source.partitions, target.partitions))
        shard = piece * len(groups[0])
        if largest(target.size) != shard or any(len(group) != len(groups[0]) for group in groups):
            return False
        return all(side.has_one_shard_each(shard) for side in (self.held, self.wanted))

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

    def has_one_shard_each(self, size: int) -> bool:
        """Tell whether every member of a group has just one shard, of this size and not private."""
        is_plain = equal(self.counts, 1) and not self.has_private_copies
        return is_plain and equal(self.size[self._is_member], size)

    @cached_property
    def is_even(self) -> bool:
        """Whether the members of each group have equally many elements."""
        group, size = self._routing.group_of[self._is_member], self.size[self._is_member]
        of_any_member = np.empty(len(self._routing.groups), np.int64)
        of_any_member[group] = size
        return bool((size == of_any_member[group]).all())


def assumed_groups(ends: Iterable[Layout], topology: Topology) -> ProcessGroups:
    """Return the world group, and a group for each axis of these layouts' meshes."""
    ends = list(dict.fromkeys(ends))
    participants = distinct(*(shard_table(end).rank for end in ends))
    world_size = max(int(participants[-1]) + 1, (topology.nccl and topology.nccl.world_size) or 0)
    meshes = dict.fromkeys(end.mesh for end in ends if end.mesh)
    return ProcessGroups.of_meshes(meshes, participants, world_size)


def ends_of(plan: Plan) -> list[Layout]:
    """Return the source and target layouts of all of a plan's tensors."""
    return [end.layout for tensor in plan.tensors for end in (tensor.source, tensor.target)]


def calls_on_nccl(plan: Plan) -> list[StepCall]:
    """Return the NCCL call for each step's first move, given the groups of `assumed_groups`."""
    groups, calls = assumed_groups(ends_of(plan), plan.topology), []
    known: dict[Hashable, StepCall] = {}
    for step in plan.steps:
        move = step.moves[0]
        ends = [(buffer.layout, buffer.dtype) for buffer in (move.input, move.output)]
        signature = (*ends, move.slices, step.kind, step.staging, step.groups)
        if step.groups and signature not in known:
            routing = routing_between(step, move.input, move.output, plan.is_adjoint)
            shards = MoveShards(
                routing, DTYPES[move.input.dtype], DTYPES[move.output.dtype], plan.is_adjoint
            )
            misfit = partial(shards.misfit, step.kind, move.slices)
            known[signature] = call_for(
                step.kind, step.staging, groups, groups.covering(step.groups), misfit
            )
        calls.append(known.get(signature, StepCall(None)))
    return calls


def mesh_axes(plan: Plan) -> list[Groups]:
    """List the groups of ranks along each axis of the meshes of a plan's sources and targets."""
    meshes = dict.fromkeys(end.mesh for end in ends_of(plan))
    axes = (axis for mesh in meshes if mesh for axis in groups_by_axis(mesh.shape, mesh.ranks))
    return [axis for axis in dict.fromkeys(axes) if len(axis[0]) > 1]
