"""From a pair of layouts to a verified plan."""

from dataclasses import replace
from functools import lru_cache

from ..ir.dtypes import check_pending, dtype_of
from ..ir.errors import ShardplanError, brief, whole_number
from ..ir.layout import Layout, pending_ops
from ..ir.plan import Objective, Plan, Tensor
from ..ir.steps import Buffer, Move, Step
from ..ir.tables import total
from ..ir.topology import Topology
from ..ir.verify import verify
from .edges import Edge, name_collective
from .floor import floor
from .passes import PASSES
from .pricing import in_sequence
from .search import Problem, shortest_path
from .traffic import kept

CACHED_PLANS = 1024
_TENSOR = "tensor"
_ONE_NODE = Topology()


def plan(
    src: Layout,
    dst: Layout,
    dtype: object = "float32",
    topology: Topology | None = None,
    objective: Objective = "time",
    memory_limit: int | None = None,
) -> Plan:
    """The cheapest verified plan that takes a tensor from layout `src` to layout `dst`.

    `objective` is "time" or "bytes". `topology=None` is one node. Only routes whose scratch stays
    within `memory_limit` bytes on every rank are considered.
    """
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
    if not isinstance(topology, Topology | None):
        raise ShardplanError(
            f"The topology {brief(topology)} is no Topology; build one, or pass None."
        )
    if memory_limit is not None:
        memory_limit = whole_number(memory_limit, "The memory limit in bytes")
    element = dtype_of(dtype)
    for op in pending_ops(src) + pending_ops(dst):
        check_pending(element, op)
    return solve(Problem(src, dst, element, topology or _ONE_NODE, objective, memory_limit))


@lru_cache(maxsize=CACHED_PLANS)
def solve(problem: Problem) -> Plan:
    path = shortest_path(problem)
    if path is None:
        raise ShardplanError(
            f"No route keeps scratch within {problem.memory_limit:,} bytes a rank; "
            f"raise memory_limit to {_least_scratch(problem):,}."
        )

    def buffer(name: str, layout: Layout) -> Buffer:
        return Buffer(name=name, layout=layout, dtype=problem.dtype.name)

    buffers = [
        buffer("source", problem.source),
        *(buffer(f"stage{number}", edge.source) for number, edge in enumerate(path[1:], 1)),
        buffer("target", problem.target),
    ]
    steps = []
    if len(path) > 1 or not _changes_nothing(path[0]):
        steps = [_step(problem, edge, *buffers[n : n + 2]) for n, edge in enumerate(path)]
    for rewrite in PASSES:
        steps = rewrite(steps)
    result = Plan(
        format_version=1,
        tensors=(Tensor(name=_TENSOR, source=buffers[0], target=buffers[-1]),),
        steps=tuple(steps),
        topology=problem.topology,
        objective=problem.objective,
        cost=in_sequence([step.cost for step in steps]),
        floor=floor(problem.source, problem.target, problem.dtype, problem.topology),
    )
    verify(result)
    return result


def _step(problem: Problem, edge: Edge, source: Buffer, target: Buffer) -> Step:
    kind, groups = name_collective(edge, problem.dtype)
    op = edge.routing.source.op if edge.routing.reduces else None
    move = Move(tensor=_TENSOR, input=source, output=target, reduce=op)
    return Step(kind=kind, groups=groups, moves=(move,), cost=edge.cost)


def _changes_nothing(edge: Edge) -> bool:
    routing = edge.routing
    if edge.cost.total_bytes or (routing.offer_factor != 1).any():
        return False
    return all(
        (total(side.rank[side.live], side.size[side.live], routing.ranks) == kept(routing)).all()
        for side in (routing.source, routing.target)
    )


def _least_scratch(problem: Problem) -> int:
    """Tighten the limit until no route is left."""
    least = None
    while path := shortest_path(
        replace(problem, memory_limit=None if least is None else least - 1)
    ):
        least = max(edge.cost.scratch_bytes for edge in path)
    assert least is not None
    return least
