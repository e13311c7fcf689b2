"""The routes that people take by hand, priced and verified as ours are."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..ir.layout.layout import Layout
from ..ir.layout.mesh import same_grid
from ..ir.layout.placements import Partial, Placement, Strided
from ..ir.plan import Plan
from ..ir.steps import Cost
from .assembly import assemble
from .candidate import candidate_of
from .passes import run_passes
from .problem import UNNAMED, Problem
from .search.by_axis import after_collective, axis_by_axis, by_way_of_a_replica
from .search.edges import Edges
from .search.graph import Graph
from .search.specs import Spec


def plan_baselines(problem: Problem) -> dict[str, Plan | None]:
    """Plan each baseline, or give None for one that cannot join the two layouts."""
    graph = Graph(replace(problem, memory_limit=None))
    return {
        "direct exchange": _plan_through(graph, []),
        "one axis at a time": _plan_each_axis(graph),
        "through a replica": _plan_through(graph, _to_a_replica(problem)),
    }


def plan_by_axis(problem: Problem, changes: Iterable[tuple[int, Placement]]) -> Plan | None:
    """Plan a series of DTensor's collectives, each of which gives one mesh axis a new placement.

    DTensor pads uneven shards, and lets max and min lose NaN, so on NCCL every step is native.
    There the result is the plan of the padded tensor, with a sum for the operation.
    """
    specs = [Spec.of(problem.source)]
    for axis, placement in changes:
        specs += after_collective(specs[-1], axis, placement)
    problem, through = replace(problem, memory_limit=None), specs[1:-1]
    if problem.topology.nccl:
        first, *through, last = _as_native([specs[0], *through, Spec.of(problem.target)])
        if (source := first.layout()) and (target := last.layout()):
            problem = replace(problem, source=source, target=target)
        else:  # chosen sizes do not fit the padded shape
            through = specs[1:-1]
    return _plan_through(Graph(problem), through)


def _as_native(specs: Sequence[Spec]) -> list[Spec]:
    """Pad a route's tensor until every split is even, and make max and min a sum."""
    shape = list(specs[0].shape)
    for dim, extent in enumerate(shape):
        unit = math.lcm(*(_pieces(spec, dim) for spec in specs))
        shape[dim] = -(-extent // unit) * unit
    extremes = Partial("max"), Partial("min")
    return [
        spec._replace(
            shape=tuple(shape),
            placements=tuple(Partial() if p in extremes else p for p in spec.placements),
        )
        for spec in specs
    ]


def _pieces(spec: Spec, dim: int) -> int:
    """Count the equal pieces into which a dim must divide for its splits to be even."""
    splits = [(spec.mesh.shape[axis], spec.placements[axis]) for axis in spec.nesting[dim]]
    return math.prod(ranks * (p.factor if isinstance(p, Strided) else 1) for ranks, p in splits)


def plan_in_one_round(graph: Graph, edges: Edges) -> Plan:
    problem = graph.problem
    candidate = candidate_of({UNNAMED: problem}, {problem: (edges, "baseline")}, graph.model)
    return assemble(run_passes(candidate, ["collectives", "staging"]))


def _to_a_replica(problem: Problem) -> Sequence[Spec | Layout]:
    """List the layouts up to the whole tensor. On NCCL people gather it one axis at a time."""
    source, mesh = problem.source, problem.source.mesh
    if not (problem.topology.nccl and mesh):
        return by_way_of_a_replica(source)
    return axis_by_axis(source, Layout(source.shape, mesh, ["R"] * len(mesh.shape)))


def _plan_each_axis(graph: Graph) -> Plan | None:
    source, target = graph.problem.source, graph.problem.target
    if not same_grid(source.mesh, target.mesh):
        return None
    return _plan_through(graph, axis_by_axis(source, target))


def _plan_through(graph: Graph, through: Sequence[Spec | Layout]) -> Plan | None:
    layouts = (one.layout() if isinstance(one, Spec) else one for one in through)
    edges = graph.route([layout for layout in layouts if layout])
    return plan_in_one_round(graph, edges) if edges else None


def one_after_another(plans: Sequence[tuple[Plan, int]]) -> Cost:
    """Add up the cost of running each plan so many times. The busiest ranks' bytes add too."""
    added = ("seconds", "total_bytes", "inter_node_bytes", "busiest_rank_bytes")
    longest = max(plans, key=lambda entry: entry[0].cost.seconds * entry[1])[0].cost
    totals = {name: sum(getattr(p.cost, name) * count for p, count in plans) for name in added}
    held = ("scratch_bytes", "connection_bytes")
    most = {name: max(getattr(plan.cost, name) for plan, _ in plans) for name in held}
    return longest.model_copy(update=totals | most)
