"""Turns layouts into priced routes: edges between them, and the stages that become steps."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from ...ir.calls import MoveShards
from ...ir.chunks import Chunks
from ...ir.errors import LimitError
from ...ir.geometry.columns import distinct, key, label, largest, places
from ...ir.kinds import Kind
from ...ir.layout.layout import Layout, shard_table
from ...ir.layout.mesh import same_grid
from ...ir.routing import Groups, Routing, routing_of
from ...ir.steps import Staging
from ..cost.memory import Operation
from ..cost.model import CostModel, Estimate, Task
from ..cost.volume import INTER, Volume
from ..problem import Problem
from .naming import NamedStep, fused_all_reduce, grouped, named_step


class Edge:
    """A reshard between two layouts, with a fixed choice of the replicas that send."""

    def __init__(self, source: Layout, target: Layout, volume: Volume) -> None:
        self.source, self.target, self.volume = source, target, volume
        self._all_reduces: dict[Edge, NamedStep | None] = {}

    @cached_property
    def named(self) -> NamedStep:
        """The step that carries out this edge alone."""
        return named_step(self.volume)

    def all_reduce_with(self, following: "Edge") -> NamedStep | None:
        """Return the all_reduce of both edges, if this reduces and the next gathers the result."""
        groups = self.named.move.routing.groups
        if (
            following not in self._all_reduces
            and self.named.kind in ("reduce", "reduce_scatter")
            and following.named.kind in ("broadcast", "all_gather")
            and following.named.move.routing.groups == groups
        ):
            self._all_reduces[following] = fused_all_reduce(self.volume, following.volume, groups)
        return self._all_reduces.get(following)


Edges = tuple[Edge, ...]


def sending_edges(edges: Edges) -> int:
    """Count the edges that send any bytes."""
    return sum(edge.volume.total_bytes > 0 for edge in edges)


class Stage(NamedTuple):
    """The edges that become one step of the plan: a single edge, or two for an all_reduce."""

    edges: Edges
    kind: Kind
    move: MoveShards | None = None
    """None until `named_stages` has found the stage's kind and groups."""
    staging: Staging = "minimal"

    @property
    def groups(self) -> Groups:
        routing = self.move.routing if self.move else self.edges[0].volume.routing
        return tuple([group for group in routing.groups if len(group) > 1])


Stages = tuple[Stage, ...]


def stages_of(edges: Edges, model: CostModel) -> Stages:
    """Return a route's stages, in just enough detail to price them.

    On NCCL a price depends on the kind of collective. With messages it does not.
    """
    if model.topology.nccl:
        return with_staging(named_stages(edges), "full")
    sends = (any(len(group) > 1 for group in edge.volume.routing.groups) for edge in edges)
    pairs = zip(edges, sends, strict=True)
    return tuple(Stage((edge,), "exchange" if grouped else "local") for edge, grouped in pairs)


def named_stages(edges: Edges) -> Stages:
    """Give each edge its groups and most specific kind, and fuse pairs into an all_reduce."""
    stages: list[Stage] = []
    for edge in edges:
        before = stages[-1].edges if stages else ()
        if len(before) == 1 and (fused := before[0].all_reduce_with(edge)):
            stages[-1] = Stage((*before, edge), *fused)
        else:
            stages.append(Stage((edge,), *edge.named))
    return tuple(stages)


def with_staging(stages: Stages, staging: Staging) -> Stages:
    return tuple(stage._replace(staging=staging) for stage in stages)


def edges_of(stages: Stages) -> Edges:
    return tuple(edge for stage in stages for edge in stage.edges)


def operations_of(stages: Stages, chunks: Chunks) -> list[list[Operation]]:
    """Describe each stage for the cost model. The buffers between edges are pipelined."""
    by_stage = []
    for number, (edges, kind, move, staging) in enumerate(stages):
        reads, writes, second = number > 0, number < len(stages) - 1, None
        if len(edges) > 1:
            second = Operation(edges[1].volume, chunks, True, writes, staging, move=move)
        writes = writes or second is not None
        first = Operation(edges[0].volume, chunks, reads, writes, staging, kind, second, move)
        by_stage.append([first, second] if second else [first])
    return by_stage


def price_route(stages: Stages, chunks: Chunks, model: CostModel) -> Estimate:
    """Price one tensor on a route. Each edge starts one phase after the edge before it."""
    operations = chain.from_iterable(operations_of(stages, chunks))
    return model.price([Task(operation, phase) for phase, operation in enumerate(operations)])


class Graph:
    """Finds and caches the cheapest edge between any two layouts of a problem."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.model = CostModel(problem.topology, problem.ends[:2], problem.memory_limit)
        self._seconds: dict[Edge, float] = {}
        self.priced: dict[tuple[Layout, Layout], Edge | None] = {}

    def edge(self, source: Layout, target: Layout) -> Edge | None:
        """Return the cheapest edge, or None if no single reshard joins the two layouts."""
        if (source, target) not in self.priced:
            try:
                edges = list(self._edges(source, target))
            except LimitError:
                if (source, target) == (self.problem.source, self.problem.target):
                    raise
                edges = []  # a detour that is too intricate to price is no reason to give up
            if len(edges) > 1:
                edges.sort(key=self.weight)
            self.priced[source, target] = edges[0] if edges else None
        return self.priced[source, target]

    def route(self, through: Sequence[Layout], too_heavy: float = math.inf) -> Edges | None:
        """Return the edges from the source through these layouts to the target, without no-ops.

        Return None if an edge is missing, or if a single edge weighs `too_heavy` or more.
        """
        source, target = self.problem.source, self.problem.target
        if self.problem.dtype != self.problem.target_dtype:
            # The source's and the target's layout fix a dtype, so neither can be a stop on the way.
            through = [layout for layout in through if layout not in (source, target)]
        route: list[Edge] = []
        for layout in (*through, target):
            edge = self.edge(route[-1].target if route else source, layout)
            if edge is None or (too_heavy < math.inf and self.weight(edge) >= too_heavy):
                return None
            if not edge.volume.is_identity or shard_table(edge.source).op != shard_table(layout).op:
                route.append(edge)
        if route and route[-1].target == target:
            return tuple(route)
        # The last edge was a no-op, so the one before it goes straight to the target.
        layouts = [source, *(edge.target for edge in route[:-1]), target]
        edges = [self.edge(*pair) for pair in pairwise(layouts)]
        return None if None in edges else tuple(edge for edge in edges if edge)

    def weight(self, *edges: Edge) -> int:
        """Add up the edges' costs by the problem's objective, each in one round."""
        return sum(self.problem.weight(self.seconds(e), e.volume.total_bytes) for e in edges)

    def seconds(self, edge: Edge) -> float:
        """Return an edge's predicted time alone, in one round."""
        if edge not in self._seconds:
            self._seconds[edge] = price_route(
                stages_of((edge,), self.model), (), self.model
            ).seconds
        return self._seconds[edge]

    def _edges(self, source: Layout, target: Layout) -> Iterator[Edge]:
        """Yield an edge for each way of choosing among the source's replicas."""
        problem, held, wanted = self.problem, shard_table(source), shard_table(target)
        if held.op and wanted.op and held.op != wanted.op:
            return
        dtypes = problem.dtypes(source, target)
        for groups in _groupings(source, target):
            routing = routing_of(held, wanted, dtypes[0], groups, problem.nodes, 0)
            if dtypes[1].name == "float16" and wanted.denominator > 1 and _scales_up(routing):
                return  # ordinary values would overflow
            volume = Volume(routing, *dtypes, order=problem.order)
            yield Edge(source, target, volume)
            # On NCCL a replica's own group also has more channels than a larger one.
            is_local = problem.topology.nccl or not volume.traffic[INTER].any()
            if is_local and largest(volume.sent) <= largest(volume.received):
                return  # the receivers are the bottleneck, whichever replicas send


def _scales_up(routing: Routing) -> bool:
    """Tell whether a summand of the target may be larger than the values that it comes from."""
    source, rows, into = routing.source, routing.src_row, routing.src_summand
    once = source.first_of_each_value(rows, into)
    factors = routing.src_factor[once]
    gains = np.bincount(label(key(into, source.region_id[rows]))[once], factors)
    most = source.weights.sum() / source.denominator
    return bool((factors > 1).any() or (gains > most * (1 + 1e-9)).any())


def _groupings(source: Layout, target: Layout) -> Iterator[Groups]:
    """Yield the ways to group ranks: a group for each replica of the source, then one for all."""
    held, wanted = shard_table(source), shard_table(target)
    everyone = distinct(held.rank, wanted.rank)
    has_replicas = source.mesh and largest(held.value_id) + 1 < len(held.rank)
    # Towards a partial target, a replica can supply only the summands of its own ranks.
    serves = has_replicas and (not wanted.op or same_grid(source.mesh, target.mesh))
    if serves and len(everyone) == len(held.rank) and (held.summand >= 0).all():
        yield grouped(held.rank, places(held.value_id))
    yield (tuple(everyone.tolist()),)
