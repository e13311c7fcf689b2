"""The table of strategies. Each proposes routes, or nothing where it does not apply."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...ir.geometry.columns import largest
from ...ir.layout.layout import Layout
from ...ir.layout.mesh import Mesh, same_grid
from ...ir.layout.placements import Balanced, Cyclic, Partial, Replicate, Shard, Split
from ..cost.volume import ELEMENTS, INTER
from .context import Context, Proposal
from .hierarchical import both_levels, change_of_operation, gathering, hierarchical, reducing
from .specs import Spec, axis_by_axis, cut_evenly, dim_to_split

# An estimate counts as right if the cost model's price is within this factor of it.
_SLACK = 1.1
_EXCHANGE_SLACK = 1.5
# A rank with this many times the mean of its node's traffic is worth relieving.
_LOPSIDED = 1.5


class Strategy(NamedTuple):
    """A function that proposes routes, and how the search treats them."""

    propose: Callable[[Context], Iterator[Proposal]]
    leads: Callable[[Context], bool] = lambda _: False
    """Whether to run it before the strategies that do not lead, for this problem."""
    ends_search: Callable[[Context], bool] = lambda _: False
    """Whether the remaining strategies can be skipped. It is asked after this one has run."""
    is_default: bool = False
    """Whether, when it leads, its route wins ties and needs no margin for the model's error."""

    @property
    def name(self) -> str:
        """The name that a plan records."""
        return self.propose.__name__


def direct(context: Context) -> Iterator[Proposal]:
    """Propose a single exchange, with no intermediate layout."""
    yield []


def _direct_is_best(context: Context) -> bool:
    """Tell whether no detour can help: the messages stay in a node, and no sender is overloaded."""
    volume = context.direct
    if volume is None or context.detours_can_help or context.problem.topology.nccl:
        return False
    return largest(volume.sent) <= largest(volume.received)


def on_the_mesh(context: Context) -> Iterator[Proposal]:
    """Propose the shortest paths over the plain layouts of the mesh."""
    leads = _has_plain_ends_on_nccl(context)
    if not (leads or context.detours_can_help) or not (search := context.mesh_search):
        return
    if leads or (context.peers_matter and not search.is_small):
        # Chunking may yet speed up a route that looks a little slower than the best.
        if (route := search.with_an_exchange(context.seconds_to_beat * _SLACK)) is not None:
            yield route
        # An exchange's estimate can be too low, and with many axes few steps were tried.
        to_beat = context.seconds_to_beat * (1 - 1e-9)
        may_gain = to_beat > search.least_estimate or not search.tries_all_steps
        if may_gain and (route := search.with_collectives(to_beat)) is not None:
            yield route
    if leads and search.direct_estimate() < context.seconds_to_beat * _EXCHANGE_SLACK:
        yield []
    if search.is_small and not _estimates_held(context) and context.detours_can_help:
        yield from search.with_any_steps(context.graph, context.least_weight)


def plain_route(context: Context) -> Iterator[Proposal]:
    """Propose one collective for each mesh axis that changes, as hand-written code does."""
    problem = context.problem
    if not same_grid(problem.source.mesh, problem.target.mesh):
        return
    if _is_on_nccl(context) or context.peers_matter:
        route, search = axis_by_axis(problem.source, problem.target), context.mesh_search
        estimate = search.estimate(route) if search and _estimates_held(context) else 0
        if estimate < context.seconds_to_beat * _SLACK:
            yield route


def _is_on_nccl(context: Context) -> bool:
    return context.problem.topology.nccl is not None


def _has_plain_ends_on_nccl(context: Context) -> bool:
    search = context.mesh_search if _is_on_nccl(context) else None
    return search is not None and search.has_plain_ends


def _estimates_held(context: Context) -> bool:
    """Tell whether, on NCCL, the best route costs at most 10% more than the mesh search estimated.

    Other strategies could then save only latency, in groups that are not process groups.
    """
    best, problem = context.best, context.problem
    search = context.mesh_search if _has_plain_ends_on_nccl(context) else None
    if best is None or search is None or not search.has_even_ends:
        return False
    if problem.objective == "bytes" and best.total_bytes > problem.bound.total_bytes:
        return False
    return best.seconds <= search.least_estimate * _SLACK and best.bottleneck != "messages"


def few_axes_at_a_time(context: Context) -> Iterator[Proposal]:
    """Propose two or three steps that each change a few axes, so that a rank has few peers."""
    if not context.peers_matter:
        return
    source, target = context.ends(narrow=context.is_message_bound)
    if target is None or context.wanted.op or not target.shape:
        return
    in_node, _, spread = gathering(context, target)
    reduced = reducing(context, source, target).fully
    for goal, gathers in ((target, []), (spread, [spread, in_node])):
        if goal is None:
            continue
        same_mesh = source is not None and same_grid(source.mesh, target.mesh)
        start = source if source and same_mesh else _shaped_like_source(context, goal)
        for path in _even_paths(start, goal):
            yield [*path, *gathers]
        if same_mesh and reduced:
            yield [reduced, *next(_even_paths(reduced, goal), []), *gathers]


def _even_paths(start: Spec, goal: Spec) -> Iterator[list[Spec]]:
    """Yield the layouts between two on one mesh, for two or three steps of about equal width."""
    changing = [
        axis
        for axis, size in enumerate(start.mesh.shape)
        if size > 1 and start.placements[axis] != goal.placements[axis]
    ]
    depth = {axis: n for axes in goal.nesting for n, axis in enumerate(axes)}
    for steps, order in itertools.product((2, 3), (changing[::-1], changing)):
        path = []
        for cut in cut_evenly(start.mesh, order, steps):
            spec = start
            for axis in sorted(order[:cut], key=lambda axis: depth.get(axis, 0)):
                spec = spec.placed(axis, goal.placements[axis])
            path.append(spec)
        if path:
            yield path


def _shaped_like_source(context: Context, target: Spec) -> Spec:
    """Return a spec on the target's mesh whose shards are shaped much like the source's."""
    spec = target
    for axis in target.axes(Split):
        spec = spec.placed(axis, Replicate())
    pairs = zip(target.shape, context.held.partitions, strict=True)
    parts = [extent / max(partition.largest, 1) for extent, partition in pairs]
    for axis in target.axes(Split):
        dim = int(np.argmax(parts))
        spec = spec.placed(axis, Shard(dim))
        parts[dim] /= target.mesh.shape[axis]
    return spec


def striped(context: Context) -> Iterator[Proposal]:
    """Where a few ranks would carry a node's network traffic, spread it over all its NICs."""
    problem, direct = context.problem, context.direct
    if direct is None or not _crosses_nodes(context):
        return
    node, shape = direct.routing.node, problem.source.shape
    stripes: list[Layout | None] = []
    for elements in direct.traffic[INTER, ELEMENTS]:
        ranks = problem.ranks[np.isin(node[problem.ranks], node[elements > 0])]
        if elements.max() > _LOPSIDED * elements[ranks].mean():
            mesh = Mesh([len(ranks)], ranks=ranks.tolist())
            stripes.append(Layout(shape, mesh, [Balanced(dim_to_split(shape, len(ranks)))]))
        else:
            stripes.append(None)
    leaving, arriving = stripes
    reduced, gathered = both_levels(context)
    if leaving:
        yield [leaving, arriving]
        yield [leaving]
        yield [leaving, gathered.fully, gathered.in_node]
        yield [leaving, gathered.in_node]
    if arriving:
        yield [reduced.in_node, arriving]
        yield [reduced.in_node, reduced.fully, arriving]


def rail_aligned(context: Context) -> Iterator[Proposal]:
    """Split every node's data in the same way, so that each rank sends only along its rail.

    A rail is the ranks that have the same position in their nodes.
    """
    if not _crosses_nodes(context):
        return
    source, target = context.ends()
    if source is None or target is None:
        return
    local = [end.local_axes(context.problem.nodes) for end in (source, target)]
    rails = math.prod(source.mesh.shape[axis] for axis in local[0])
    if rails < 2:
        return
    # What a whole node holds, before and after. A dim that neither cuts is the best to split.
    by_node = [source, target]
    for side, axes in enumerate(local):
        for axis in axes:
            by_node[side] = by_node[side].placed(axis, Replicate())
    extents = list(map(min, *(spec.extents() for spec in by_node)))
    uncut = [n if n == whole else 0 for n, whole in zip(extents, source.shape, strict=True)]
    dim = dim_to_split(uncut if max(uncut) >= rails else extents, rails)
    sending, receiving = (
        _on_rails(spec, axes, dim, extents[dim]) for spec, axes in zip(by_node, local, strict=True)
    )
    yield from ([sending, receiving], [receiving], [sending])
    for middle in (
        sending.split_further(sending.axes(Partial)),
        receiving.split_further(receiving.axes(Replicate)),
    ):
        yield from ([sending, middle, receiving], [middle, receiving])


def _on_rails(spec: Spec, axes: list[int], dim: int, period: int) -> Spec:
    """Split each run of `period` indices of a dim over the axes inside a node."""
    block, repeats = period, spec.extents()[dim] > period
    for axis in axes:
        block = -(-block // spec.mesh.shape[axis])
        spec = spec.placed(axis, Cyclic(dim, block) if repeats else Shard(dim))
    return spec


def _crosses_nodes(context: Context) -> bool:
    if context.direct is None or context.wanted.op or not context.problem.source.shape:
        return False
    return bool(context.direct.traffic[INTER].any())


DIRECT = Strategy(direct, ends_search=_direct_is_best)
# The likeliest come first: a tie goes to the earlier one, and on many ranks only the first run.
STRATEGIES = (
    DIRECT,
    Strategy(change_of_operation),
    Strategy(hierarchical),
    Strategy(striped),
    Strategy(rail_aligned),
    Strategy(few_axes_at_a_time),
    Strategy(on_the_mesh, leads=_has_plain_ends_on_nccl),
    Strategy(plain_route, leads=_is_on_nccl, ends_search=_estimates_held, is_default=True),
)
