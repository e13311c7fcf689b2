"""The planner's input, a Problem for each tensor, and the checks on the caller's arguments."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from ..ir.dtypes import DType, check_cast, dtypes_of, narrower, widens
from ..ir.errors import ShardplanError, about, brief
from ..ir.geometry.columns import Ints, distinct
from ..ir.layout.ends import pasted_dtypes
from ..ir.layout.layout import (
    Layout,
    check_dtype_fits,
    check_is_a_source,
    placements_of,
    shard_table,
    tiles,
)
from ..ir.limits import MAX_TENSORS, at_most, byte_count
from ..ir.plan import Objective, Plan
from ..ir.steps import Order
from ..ir.topology import NodeMap, Topology, node_map, node_of, topology_named
from .cost.lower_bound import Bound, lower_bound

_ONE_NODE = Topology()
UNNAMED = "tensor"
"""What a plan calls its tensor if the caller gave no name."""


@dataclass(frozen=True)
class Problem:
    """One tensor's source and target, with the options of its plan. `dtype` is the source's."""

    source: Layout
    target: Layout
    dtype: DType
    target_dtype: DType
    topology: Topology
    objective: Objective
    memory_limit: int | None
    order: Order = "C"

    def __post_init__(self) -> None:
        if self.source.shape != self.target.shape:
            raise ShardplanError(
                f"The source has shape {self.source.shape} and the target {self.target.shape}, but "
                "a redistribution keeps the shape; give both the shape of the whole tensor."
            )
        check_is_a_source(self.source)
        check_dtype_fits(self.source, self.dtype)
        for dtype in (self.dtype, self.target_dtype):
            check_dtype_fits(self.target, dtype)
        check_cast(self.dtype, self.target_dtype, bool(shard_table(self.target).op))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.ends, self.topology, self.objective, self.memory_limit, self.order))

    @cached_property
    def form(self) -> Hashable:
        """A key shared by problems so similar that one search can choose the route for all.

        They differ only in which ranks they use, and by less than a factor of two in each dim.
        """
        sizes = tuple(extent.bit_length() for extent in self.source.shape)
        ends = [(end.mesh and end.mesh.shape, str(end)) for end in (self.source, self.target)]
        overlap = len(self.source.ranks) + len(self.target.ranks) - len(self.ranks)
        return sizes, *ends, overlap, self.dtype, self.target_dtype, self.nodes

    @property
    def ends(self) -> tuple[Layout, Layout, DType, DType]:
        """The source and target layouts, and their dtypes."""
        return self.source, self.target, self.dtype, self.target_dtype

    def dtypes(self, source: Layout, target: Layout) -> tuple[DType, DType]:
        """Return the input and output dtypes of a reshard between two layouts on the route."""
        if self.dtype == self.target_dtype:
            return self.dtype, self.dtype
        return (
            self.dtype if source == self.source else self._dtype_at(source),
            self.target_dtype if target == self.target else self._dtype_at(target),
        )

    def _dtype_at(self, layout: Layout) -> DType:
        """Return the dtype of an intermediate buffer in this layout.

        A narrowing cast waits until values are reduced. A widening cast comes last, unless it lets
        a sum or product be formed in the wider dtype.
        """
        held, table, wanted = map(shard_table, (self.source, layout, self.target))
        if held.op in ("sum", "product") and widens(self.dtype, self.target_dtype):
            untouched = table.summands == held.summands and not wanted.op
            return self.dtype if untouched else self.target_dtype
        return self.dtype if table.op or wanted.op else narrower(self.dtype, self.target_dtype)

    @cached_property
    def ranks(self) -> Ints:
        """The sorted ranks of the source and the target."""
        return distinct(shard_table(self.source).rank, shard_table(self.target).rank)

    @cached_property
    def nodes(self) -> NodeMap | None:
        """The node map, or None if all the ranks share a node."""
        nodes = node_map(self.topology)
        node = node_of(nodes, int(self.ranks[-1]) + 1)[self.ranks]
        return nodes if (node != node[0]).any() else None

    @cached_property
    def goes_direct(self) -> bool:
        """Whether a single direct exchange is best whatever the sizes, so no search is needed.

        That holds inside a node where each element has one sender and one receiver, unless a second
        step could save many messages. On NCCL, even shards or a mesh's axes may have faster calls.
        """
        tables = shard_table(self.source), shard_table(self.target)
        elements = math.prod(self.source.shape)
        if not tiles(self.target):
            return False
        if self.nodes or any(t.op or t.size.sum() != elements or t.summand.any() for t in tables):
            return False
        if self.topology.nccl:
            in_a_row = all(len(placements_of(end)) <= 1 for end in (self.source, self.target))
            return in_a_row and any(map(has_given_sizes, (self.source, self.target)))
        saved = messages_saved(len(self.ranks) - 1) * self.topology.intra.overhead
        return saved <= self.least_step_seconds

    @cached_property
    def bound(self) -> Bound:
        """The lower bound on the time and bytes of any plan."""
        return lower_bound({self.ends: 1}, self.topology)

    @cached_property
    def least_step_seconds(self) -> float:
        """A lower bound on the time of a step that sends anything."""
        if self.topology.nccl:
            return self.topology.nccl.launch
        links = [self.topology.intra] + [self.topology.inter] * (self.nodes is not None)
        return min(link.latency + link.overhead for link in links)

    def weight(self, seconds: float, total_bytes: int) -> int:
        """Return an integer sort key: the objective's measure first, the other to break ties."""
        femtoseconds = round(seconds * 1e15)
        if self.objective == "time":
            return (femtoseconds << 80) + total_bytes
        return (total_bytes << 200) + femtoseconds


def has_given_sizes(layout: Layout) -> bool:
    """Tell whether a layout lists its shard sizes explicitly, as boxes or with `sizes=`."""
    return not layout.mesh or any(getattr(p, "sizes", None) for p in placements_of(layout))


def messages_saved(peers: int) -> float:
    """Estimate how many messages a rank saves by reaching `peers` in two steps and not one.

    On a square grid of ranks, each step goes only along one row or one column.
    """
    return peers - 2 * (math.sqrt(peers + 1) - 1)


def checked_options(
    topology: Topology | str | None, memory_limit: int | str | None
) -> tuple[Topology | None, int | None]:
    """Return the topology, loaded if it is a preset's or a file's name, and the limit in bytes."""
    if isinstance(topology, str):
        topology = topology_named(topology)
    if topology is not None and not isinstance(topology, Topology):
        raise ShardplanError(
            f"The topology {brief(topology)} is not a Topology; "
            "give one, or the name of a preset such as 'h100', or of a file."
        )
    return topology, None if memory_limit is None else byte_count(memory_limit, "The memory limit")


def _checked_ends(src: Layout, dst: Layout, dtype: object) -> tuple[Layout, Layout, DType, DType]:
    for name, layout in (("source", src), ("target", dst)):
        if not isinstance(layout, Layout):
            raise ShardplanError(
                f"The {name} {brief(layout)} is not a Layout; "
                "build one with Layout(shape, mesh, placements)."
            )
    return src, dst, *dtypes_of(dtype)


def _checked_settings(
    topology: Topology | str | None,
    objective: Objective,
    memory_limit: int | str | None,
    order: Order,
) -> tuple[Topology, Objective, int | None, Order]:
    if not isinstance(objective, str) or objective not in ("time", "bytes"):
        raise ShardplanError(f"The objective {brief(objective)} is unknown; use 'time' or 'bytes'.")
    topology, limit = checked_options(topology, memory_limit)
    if not isinstance(order, str) or order not in ("C", "F"):
        raise ShardplanError(f"The order {brief(order)} is unknown; use 'C', or 'F' for Fortran's.")
    return topology or _ONE_NODE, objective, limit, order


def checked_problem(
    src: Layout,
    dst: Layout,
    dtype: object,
    topology: Topology | str | None,
    objective: Objective,
    memory_limit: int | str | None,
    order: Order = "C",
) -> Problem:
    """Check the arguments of `plan`, and return them as a Problem."""
    ends = _checked_ends(src, dst, dtype)
    return Problem(*ends, *_checked_settings(topology, objective, memory_limit, order))


def checked_problems(
    tensors: Mapping[str, tuple[Layout, Layout]],
    dtype: object,
    topology: Topology | str | None,
    objective: Objective,
    memory_limit: int | str | None,
    order: Order = "C",
) -> dict[str, Problem]:
    """Check the arguments of `plan_many`. Tensors with equal layouts and dtypes share a Problem."""
    if not isinstance(tensors, Mapping) or not tensors:
        raise ShardplanError(
            f"The tensors are {brief(tensors)}; give at least one, as {{name: (source, target)}}."
        )
    at_most(len(tensors), MAX_TENSORS, "The number of tensors", "move them in several plans")
    settings = _checked_settings(topology, objective, memory_limit, order)
    problems, shared = {}, cache(Problem)
    # The arguments are kept with each entry, so that no other object can take over their ids.
    known: dict[tuple[int, int, int], tuple[Problem, object]] = {}
    by_name = dtype if isinstance(dtype, Mapping) else None
    for name, ends in tensors.items():
        try:
            if not isinstance(name, str):
                raise ShardplanError("Its name is not a string; convert it with str().")
            if not isinstance(ends, (tuple, list)) or len(ends) != 2:
                raise ShardplanError(f"{brief(ends)} is not a pair; give (source, target) layouts.")
            if by_name is not None and name not in by_name:
                raise ShardplanError("It has no entry in dtype; give each name one.")
            given = dtype if by_name is None else by_name[name]
            if (same := (id(ends[0]), id(ends[1]), id(given))) not in known:
                stated = pasted_dtypes(*ends) if given is None else given
                problem = shared(*_checked_ends(ends[0], ends[1], stated), *settings)
                known[same] = problem, (ends, given)
            problems[name] = known[same][0]
        except ShardplanError:
            with about(f"Tensor {brief(name)}"):  # too slow to enter for each
                raise
    return problems


def problems_of(plan: Plan) -> dict[str, Problem]:
    """Return the problems that a plan solves, by tensor."""
    tensors = {t.name: (t.source.layout, t.target.layout) for t in plan.tensors}
    dtypes = {t.name: (t.source.dtype, t.target.dtype) for t in plan.tensors}
    options = plan.topology, plan.objective, plan.memory_limit, plan.order
    return checked_problems(tensors, dtypes, *options)


def by_problem(tensors: Mapping[str, Problem]) -> dict[Problem, list[str]]:
    """Group the names of tensors that have the same layouts and dtypes."""
    groups: dict[Problem, list[str]] = defaultdict(list)
    for name, problem in tensors.items():
        groups[problem].append(name)
    return dict(groups)
