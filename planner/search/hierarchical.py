"""Strategies that reduce and gather in levels, so that little crosses the slow links.

For `P` to `R` on nodes of 8, the levels are: reduce-scatter inside each node, reduce-scatter
between nodes, all-gather between nodes, and all-gather inside each node.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...ir.geometry.columns import key, total_by_key
from ...ir.layout.layout import Layout, placements_of, shard_table, with_partial
from ...ir.layout.mesh import same_grid
from ...ir.layout.placements import Partial, Replicate, Shard, Split
from ...ir.topology import node_of
from .context import FEW_RANKS, Context, Proposal
from .specs import Spec, by_way_of_a_replica, cut_evenly, relays_of, replicated


class Levels(NamedTuple):
    """The intermediate layouts of a hierarchical reduce-scatter or all-gather.

    Each level splits the shards by more mesh axes. A level that would add no axis is None.
    """

    in_node: Spec | Layout | None = None
    """Split by the axes inside a node."""
    halfway: Spec | None = None
    """Also split by half of the other axes, if one step over all would have too many peers."""
    fully: Spec | None = None
    """Split by all the axes that are reduced or gathered."""


def hierarchical(context: Context) -> Iterator[Proposal]:
    """Propose routes that reduce or scatter first and gather last, level by level."""
    problem, direct = context.problem, context.direct
    if direct is None:
        return
    if problem.objective == "bytes" and context.held.op:
        yield [context.owners]  # the only route that is sure to reach the byte floor
    if context.is_message_bound:
        yield next(_by_levels(context, narrow=True))
    if context.detours_can_help:
        yield from _by_levels(context, narrow=False)
    elif direct.sent.max() > direct.received.max():
        # A few ranks hold what many want, so the receivers pass it on among themselves.
        yield [context.owners or gathering(context, context.ends()[1]).fully]
    if context.peers_matter and len(problem.ranks) <= FEW_RANKS and not context.wanted.op:
        yield by_way_of_a_replica(problem)  # which can win where only latency counts


def _by_levels(context: Context, narrow: bool) -> Iterator[Proposal]:
    """Yield routes that reduce-scatter level by level, and then all-gather level by level.

    They differ in the layout between the two halves, and in whether the first and the last step
    stay inside nodes.
    """
    assert context.direct is not None
    problem, received = context.problem, context.direct.received
    reduced, gathered = both_levels(context, narrow)
    middles = [gathered.fully, None]
    if not (context.held.op or gathered.halfway):
        middles.reverse()
    lopsided = received.max() > 2 * received.mean()
    narrows = problem.target_dtype.size < problem.dtype.size
    if problem.nodes or context.is_message_bound or lopsided or narrows:
        middles.append(reduced.fully)
    for first in dict.fromkeys([reduced.in_node, None]):
        for last in dict.fromkeys([gathered.in_node, None]):
            for middle in dict.fromkeys(middles):
                yield [first, reduced.halfway, middle, gathered.halfway, last]
            yield [first, context.owners, last]
    if problem.nodes and reduced.fully and gathered.fully:
        yield [reduced.in_node, reduced.fully, gathered.fully, gathered.in_node]


def change_of_operation(context: Context) -> Iterator[Proposal]:
    """Propose routes to a partial layout that no single exchange reaches.

    Another operation must be reduced first. A float16 average gets the value in every summand,
    as scaling it up for one summand would overflow.
    """
    if context.direct:
        return
    problem, (source, _), last = context.problem, context.ends(), None
    if problem.target_dtype.name == "float16" and context.wanted.denominator > 1:
        last = with_partial(problem.target, (Replicate(),) * len(placements_of(problem.target)))
        yield [last]
    if source is None or not context.held.op:
        yield [replicated(problem.source), last]
        return
    whole = source
    for axis, placement in enumerate(source.placements):
        if isinstance(placement, Partial):
            whole = whole.placed(axis, Replicate())
    in_node, _, fully = reducing(context, source, None)
    for route in ([fully or whole], [whole], [fully, whole], [in_node, fully or whole]):
        yield [*route, last]


def both_levels(context: Context, narrow: bool = False) -> tuple[Levels, Levels]:
    """Return the levels of reducing the source, and of gathering the target."""
    problem, (source, target) = context.problem, context.ends(narrow)
    reduced = reducing(context, source, target, narrow)
    gathered = gathering(context, target, narrow)
    if not context.wanted.op:
        if context.held.op and (relays := _relays(context, problem.source, source, reduced)):
            reduced = reduced._replace(in_node=relays)
        if relays := _relays(context, problem.target, target, gathered):
            gathered = gathered._replace(in_node=relays)
    return reduced, gathered


def reducing(
    context: Context, source: Spec | None, target: Spec | None, narrow: bool = False
) -> Levels:
    """Return the levels in which the source's partial axes are reduce-scattered."""
    if source is None or not source.shape:
        return Levels()
    same_mesh = target is not None and same_grid(source.mesh, target.mesh)
    goals = target.placements if target and same_mesh else [None] * len(source.placements)
    # Axes that are partial in the target are left alone until the last step.
    free = [axis for axis, goal in enumerate(goals) if not isinstance(goal, Partial)]
    axes = [axis for axis in source.axes(Partial) if axis in free]
    if not axes or (target and context.wanted.op and not same_mesh):
        return Levels()
    # Replicas share the work. Where possible, each reduces the part that its ranks will want.
    for axis in source.axes(Replicate):
        if isinstance(goal := goals[axis], Split):
            source = source.placed(axis, Shard(goal.dim))
        elif axis in free:
            source = source.split_further([axis])
    return _levels(context, source, axes, narrow)


def gathering(context: Context, target: Spec | None, narrow: bool = False) -> Levels:
    """Return the levels from which the target's replicated axes are all-gathered."""
    if target is None or not target.shape:
        return Levels()
    return _levels(context, target, target.axes(Replicate), narrow)


def _levels(context: Context, end: Spec, axes: list[int], narrow: bool) -> Levels:
    nodes = context.problem.nodes
    local = end.local_axes(nodes) if nodes else []
    intra = [axis for axis in axes if axis in local]
    inter = [axis for axis in axes if axis not in local]
    cuts = cut_evenly(end.mesh, inter[::-1], 2) if narrow else []
    middle = len(inter) - (cuts[0] if cuts else 0)
    in_node = end.split_further(intra)
    halfway = in_node.split_further(inter[middle:])
    fully = halfway.split_further(inter[:middle])
    return Levels(in_node if intra else None, halfway if cuts else None, fully if axes else None)


def _relays(context: Context, end: Layout, spec: Spec | None, levels: Levels) -> Layout | None:
    """Return the relay layout of `end`, if no mesh axis joins all its replicas inside a node."""
    nodes, table = context.problem.nodes, shard_table(end)
    if nodes is None or not end.shape:
        return None
    node = node_of(nodes, table.rank_bound)[table.rank[table.live]]
    together = total_by_key(key(table.region_id[table.live], node), 1).max(initial=0)
    spanned = 1
    if spec and levels.in_node:
        local = set(spec.local_axes(nodes)) - set(spec.axes(Split))
        spanned = math.prod(spec.mesh.shape[axis] for axis in local)
    return relays_of(end, nodes) if together > spanned else None
