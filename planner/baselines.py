"""The routes that people take by hand, priced and verified as ours are."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..ir.layout.layout import Layout
from ..ir.layout.mesh import same_grid
from ..ir.layout.placements import Placement
from ..ir.plan import Plan
from ..ir.steps import Cost
from .assembly import assemble
from .candidate import candidate_of
from .passes import run_passes
from .problem import UNNAMED, Problem
from .search.by_axis import after_collective, axis_by_axis, by_way_of_a_replica
from .search.graph import Edges, Graph
from .search.specs import Spec


def plan_baselines(problem: Problem) -> dict[str, Plan | None]:
    """Plan each baseline, or give None for one that cannot join the two layouts."""
    graph = Graph(replace(problem, memory_limit=None))
    return {
        "direct exchange": _plan_through(graph, []),
        "one axis at a time": _plan_each_axis(graph),
        "through a replica": _plan_through(graph, by_way_of_a_replica(problem.source)),
    }


def plan_one_axis_at_a_time(problem: Problem) -> Plan | None:
    """Plan that baseline alone. Like the others, it knows no memory limit."""
    return _plan_each_axis(Graph(replace(problem, memory_limit=None)))


def plan_by_axis(problem: Problem, changes: Iterable[tuple[int, Placement]]) -> Plan | None:
    """Plan a given series of collectives, each of which gives one mesh axis a new placement."""
    specs = [Spec.of(problem.source)]
    for axis, placement in changes:
        specs += after_collective(specs[-1], axis, placement)
    return _plan_through(Graph(replace(problem, memory_limit=None)), specs[1:-1])


def plan_in_one_round(problem: Problem, edges: Edges) -> Plan:
    candidate = candidate_of({UNNAMED: problem}, {problem: (edges, "baseline")})
    return assemble(run_passes(candidate, ["collectives", "staging"]))


def _plan_each_axis(graph: Graph) -> Plan | None:
    source, target = graph.problem.source, graph.problem.target
    if not same_grid(source.mesh, target.mesh):
        return None
    return _plan_through(graph, axis_by_axis(source, target))


def _plan_through(graph: Graph, through: Sequence[Spec | Layout]) -> Plan | None:
    layouts = (one.layout() if isinstance(one, Spec) else one for one in through)
    edges = graph.route([layout for layout in layouts if layout])
    return plan_in_one_round(graph.problem, edges) if edges else None


def one_after_another(plans: Sequence[tuple[Plan, int]]) -> Cost:
    """Add up the cost of running each plan so many times. The busiest ranks' bytes add too."""
    added = ("seconds", "total_bytes", "inter_node_bytes", "busiest_rank_bytes")
    longest = max(plans, key=lambda entry: entry[0].cost.seconds * entry[1])[0].cost
    totals = {name: sum(getattr(p.cost, name) * count for p, count in plans) for name in added}
    scratch = max(plan.cost.scratch_bytes for plan, _ in plans)
    return longest.model_copy(update=totals | {"scratch_bytes": scratch})
