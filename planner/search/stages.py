"""A route's edges as the stages that become steps, and as the cost model sees them."""

from itertools import chain
from typing import NamedTuple

from ...ir.calls import MoveShards
from ...ir.chunks import Chunks
from ...ir.kinds import Kind
from ...ir.routing import Groups
from ...ir.steps import Staging
from ..cost.memory import Operation
from ..cost.model import CostModel, Estimate, Task
from .edges import Edges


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
