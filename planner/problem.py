"""What the planner is asked."""

from dataclasses import dataclass
from functools import cached_property

from ..ir.dtypes import DType, check_cast, check_partial, dtype_of, narrower
from ..ir.errors import ShardplanError, brief
from ..ir.geometry.columns import Ints, distinct
from ..ir.layout.layout import Layout, pending_ops, shard_table
from ..ir.nodes import NodeMap, node_of
from ..ir.plan import Objective
from ..ir.sizes import byte_count
from ..ir.steps import Floor
from ..ir.topology import Topology, node_map
from .floor import floor

_ONE_NODE = Topology()


@dataclass(frozen=True)
class Problem:
    source: Layout
    target: Layout
    dtype: DType
    topology: Topology
    objective: Objective
    memory_limit: int | None
    target_dtype: DType

    @property
    def ends(self) -> tuple[Layout, Layout, DType, DType]:
        return self.source, self.target, self.dtype, self.target_dtype

    def dtypes(self, source: Layout, target: Layout) -> tuple[DType, DType]:
        """Those at the ends of an edge. Values narrow once they are final, and widen last."""

        def between(layout: Layout) -> DType:
            pending = shard_table(layout).op or shard_table(self.target).op
            return self.dtype if pending else narrower(self.dtype, self.target_dtype)

        if self.dtype == self.target_dtype:
            return self.dtype, self.dtype
        return (
            self.dtype if source == self.source else between(source),
            self.target_dtype if target == self.target else between(target),
        )

    @cached_property
    def ranks(self) -> Ints:
        return distinct(shard_table(self.source).rank, shard_table(self.target).rank)

    @cached_property
    def nodes(self) -> NodeMap | None:
        """None if all the ranks share a node."""
        nodes = node_map(self.topology)
        node = node_of(nodes, int(self.ranks[-1]) + 1)[self.ranks]
        return nodes if (node != node[0]).any() else None

    @cached_property
    def floor(self) -> Floor:
        return floor({self.ends: 1}, self.topology)

    @cached_property
    def step_seconds(self) -> float:
        """The least that a step takes if it sends anything."""
        links = [self.topology.intra] + [self.topology.inter] * (self.nodes is not None)
        return min(link.latency + link.overhead for link in links)

    def weight(self, seconds: float, total_bytes: int) -> int:
        """An exact number that orders by the objective, and ties by the other measure."""
        femtoseconds = round(seconds * 1e15)
        if self.objective == "time":
            return (femtoseconds << 80) + total_bytes
        return (total_bytes << 200) + femtoseconds


def checked_options(
    topology: Topology | None, memory_limit: int | str | None
) -> tuple[Topology | None, int | None]:
    if topology is not None and not isinstance(topology, Topology):
        raise ShardplanError(
            f"The topology {brief(topology)} is no Topology; "
            "use Topology(), Topology.preset() or Topology.load()."
        )
    return topology, None if memory_limit is None else byte_count(memory_limit, "The memory limit")


def checked_dtype(dtype: object, *layouts: Layout) -> DType:
    element = dtype_of(dtype)
    for layout in layouts:
        for op in pending_ops(layout):
            check_partial(element, op)
    return element


def pose(
    src: Layout,
    dst: Layout,
    dtype: object,
    topology: Topology | None,
    objective: Objective,
    memory_limit: int | str | None,
) -> Problem:
    """Check a caller's arguments."""
    for name, layout in (("source", src), ("target", dst)):
        if not isinstance(layout, Layout):
            raise ShardplanError(
                f"The {name} {brief(layout)} is no Layout; "
                "build one with Layout(shape, mesh, placements)."
            )
    if src.shape != dst.shape:
        raise ShardplanError(
            f"The source has shape {src.shape} and the target {dst.shape}, but a redistribution "
            "keeps the shape; give both the shape of the whole tensor."
        )
    if not isinstance(objective, str) or objective not in ("time", "bytes"):
        raise ShardplanError(f"The objective {brief(objective)} is unknown; use 'time' or 'bytes'.")
    topology, limit = checked_options(topology, memory_limit)
    if isinstance(dtype, tuple | list) and len(dtype) == 2:
        before, after = checked_dtype(dtype[0], src, dst), checked_dtype(dtype[1], dst)
        check_cast(before, after, bool(shard_table(dst).op))
    else:
        before = after = checked_dtype(dtype, src, dst)
    return Problem(src, dst, before, topology or _ONE_NODE, objective, limit, after)
