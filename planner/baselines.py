"""The routes that a plan is compared with: hand-written ones, and those that lost the search."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..ir.errors import LimitError
from ..ir.geometry.columns import Floats
from ..ir.layout.layout import Layout, pieces_along
from ..ir.layout.mesh import same_grid
from ..ir.layout.placements import Partial, Placement
from ..ir.plan import Plan
from ..ir.steps import Cost
from .candidate import Candidate, assemble, candidate_of
from .cost.model import CostModel
from .cost.plans import PricedPlan
from .passes import collectives, run_passes, staging
from .passes.chunking import OverLimit
from .passes.many_tensors import balance_replicas
from .pipeline import PHASE_BYTES, Blocks, finished, without_turns
from .problem import UNNAMED, Problem, problems_of
from .routes import RouteSearch
from .search.edges import Edges, Graph
from .search.specs import Spec, after_collective, axis_by_axis, by_way_of_a_replica


def plan_baselines(problem: Problem) -> dict[str, Plan | None]:
    """Plan each baseline, or give None for one that cannot join the two layouts."""
    graph = Graph(replace(problem, memory_limit=None))
    return {
        "direct exchange": _plan_through(graph, []),
        "one axis at a time": _plan_each_axis(graph),
        "through a replica": _plan_through(graph, by_way_of_a_replica(problem)),
    }


def plan_by_axis(problem: Problem, changes: Iterable[tuple[int, Placement]]) -> Plan | None:
    """Plan a series of DTensor's collectives, each of which gives one mesh axis a new placement.

    On NCCL they are priced as `plan_natively` does.
    """
    specs = [Spec.of(problem.source)]
    for axis, placement in changes:
        specs += after_collective(specs[-1], axis, placement)
    return _plan_natively(problem, specs[1:-1])


def plan_natively(problem: Problem) -> Plan | None:
    """Plan the plain route as hand-written code runs it on NCCL, with only native collectives.

    Such code pads uneven shards, and accepts that NCCL's max and min lose NaN. So this plans the
    padded tensor, and prices max and min as a sum.
    """
    if not same_grid(problem.source.mesh, problem.target.mesh):
        return None
    return _plan_natively(problem, axis_by_axis(problem.source, problem.target))


def _plan_natively(problem: Problem, through: Sequence[Spec]) -> Plan | None:
    problem = replace(problem, memory_limit=None)
    if problem.topology.nccl:
        first, *padded, last = _as_native(
            [Spec.of(problem.source), *through, Spec.of(problem.target)]
        )
        # A split with explicit sizes does not fit the padded shape, and stays unpadded.
        if (source := first.layout()) and (target := last.layout()):
            problem, through = replace(problem, source=source, target=target), padded
    return _plan_through(Graph(problem), through)


def _as_native(specs: Sequence[Spec]) -> list[Spec]:
    """Pad a route's tensor until every split is even, and make max and min a sum."""
    shape = list(specs[0].shape)
    for dim, extent in enumerate(shape):
        unit = math.lcm(
            *(pieces_along(spec.mesh, spec.placements, spec.nesting[dim]) for spec in specs)
        )
        shape[dim] = -(-extent // unit) * unit
    extremes = Partial("max"), Partial("min")
    return [
        spec._replace(
            shape=tuple(shape),
            placements=tuple(Partial() if p in extremes else p for p in spec.placements),
        )
        for spec in specs
    ]


def plan_in_one_round(graph: Graph, edges: Edges) -> Plan:
    """Return the verified plan of a given route, without chunking."""
    problem = graph.problem
    candidate = candidate_of({UNNAMED: problem}, {problem: (edges, "baseline")}, graph.model)
    return assemble(run_passes(candidate, [collectives, staging]))


def _plan_each_axis(graph: Graph) -> Plan | None:
    source, target = graph.problem.source, graph.problem.target
    if not same_grid(source.mesh, target.mesh):
        return None
    return _plan_through(graph, axis_by_axis(source, target))


def _plan_through(graph: Graph, through: Sequence[Spec | Layout]) -> Plan | None:
    layouts = (stop.layout() if isinstance(stop, Spec) else stop for stop in through)
    edges = graph.route([layout for layout in layouts if layout])
    return plan_in_one_round(graph, edges) if edges else None


class BaselineCost(NamedTuple):
    """The cost of a baseline for all tensors. `parts` splits its time by cause."""

    steps: int
    cost: Cost
    parts: Floats


def price_baseline(plans: Sequence[tuple[Plan, int]]) -> BaselineCost:
    """Price a baseline, given as plans of one tensor, each with the number of tensors that take it.

    Code that syncs a model packs its tensors into buckets, so the price does not depend on how the
    weights are divided into tensors. Where one tensor after another is faster, that counts.
    """
    found = [_one_after_another(plans)]
    if sum(count for _, count in plans) > 1:
        with suppress(LimitError):
            found.append(_in_buckets(plans))
    return min(found, key=lambda baseline: baseline.cost.seconds)


def _one_after_another(plans: Sequence[tuple[Plan, int]]) -> BaselineCost:
    added = ("seconds", "total_bytes", "inter_node_bytes", "busiest_rank_bytes")
    longest = max(plans, key=lambda entry: entry[0].cost.seconds * entry[1])[0].cost
    totals = {name: sum(getattr(p.cost, name) * count for p, count in plans) for name in added}
    held = ("scratch_bytes", "connection_bytes")
    most = {name: max(getattr(plan.cost, name) for plan, _ in plans) for name in held}
    return BaselineCost(
        sum(len(plan.steps) * count for plan, count in plans),
        longest.model_copy(update=totals | most),
        np.sum([PricedPlan(plan).estimate.parts * count for plan, count in plans], axis=0),
    )


def _in_buckets(plans: Sequence[tuple[Plan, int]]) -> BaselineCost:
    """Keep each tensor's route, and let the planner's own passes fill the buckets."""
    tensors: dict[str, Problem] = {}
    routes = {}
    for number, (plan, count) in enumerate(plans):
        (problem,) = problems_of(plan).values()
        moves = [step.moves[0] for step in plan.steps]
        stops = [stop for move in moves for stop in (move.via, move.output.layout) if stop]
        edges = Graph(problem).route(stops[:-1])
        assert edges is not None
        routes[problem] = edges, "baseline"
        tensors |= {f"{number}.{index}": problem for index in range(count)}
    blocks = Blocks(tensors)
    first = _candidate_of_many(blocks.first, routes)
    block = without_turns(first, run_passes(first))
    whole = block if blocks.count == 1 else blocks.repeated(block)
    steps = sum(len(bucket.stages) for bucket in whole.buckets)
    return BaselineCost(steps, whole.estimate.cost, whole.estimate.parts)


def price_reads(tensors: Mapping[str, Problem]) -> Cost:
    """Price one direct exchange of all tensors, in which no rank waits for the end of a bucket.

    That is how ranks read from a source that runs no plan.
    """
    routes = {}
    for problem in dict.fromkeys(tensors.values()):
        edges = Graph(problem).route([])
        assert edges is not None
        routes[problem] = edges, "direct"
    return balance_replicas(_candidate_of_many(tensors, routes)).estimate.cost


def _candidate_of_many(
    tensors: Mapping[str, Problem], routes: Mapping[Problem, tuple[Edges, str]]
) -> Candidate:
    ends = (end for problem in routes for end in (problem.source, problem.target))
    model = CostModel(next(iter(routes)).topology, ends, None, several_tensors=True)
    return replace(candidate_of(tensors, routes, model), phase_bytes=PHASE_BYTES)


class Alternative(NamedTuple):
    """The cost of a candidate plan, with its route for one tensor or its bucket size for many."""

    cost: Cost
    through: tuple[Layout, ...] = ()
    phase_bytes: int | None = None
    all_direct: bool = False


def find_alternatives(plan: Plan) -> list[Alternative]:
    """List the candidates for a plan's problem, cheapest first, by searching again."""
    tensors, found = problems_of(plan), []
    problem = next(iter(tensors.values()))
    if len(tensors) > 1:
        for candidate in finished(tensors, named=True):
            direct = all(len(bucket.edges) == 1 for bucket in candidate.buckets)
            found.append(Alternative(candidate.estimate.cost, (), candidate.phase_bytes, direct))
    else:
        search = RouteSearch(problem)
        search.run()
        for edges, strategy in search.routes.items():
            candidate = candidate_of(tensors, {problem: (edges, strategy)}, search.graph.model)
            with suppress(OverLimit):
                candidate = run_passes(candidate)
            through = tuple(edge.target for edge in edges[:-1])
            found.append(Alternative(candidate.estimate.cost, through))
    return sorted(found, key=lambda a: problem.weight(a.cost.seconds, a.cost.total_bytes))
