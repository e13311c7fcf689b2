"""Strategies that move data inside nodes, so that all their NICs carry a share of it."""

import math
from collections.abc import Iterator

import numpy as np

from ...ir.layout.layout import Layout
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Balanced, Cyclic, Partial, Replicate, Shard
from ..cost.traffic import ELEMENTS, INTER
from .context import Context, Proposal
from .derived import dim_to_split
from .hierarchical import both_levels
from .specs import Spec

# A rank with this many times the mean of its node's traffic is worth relieving.
_LOPSIDED = 1.5


def striped(context: Context) -> Iterator[Proposal]:
    """Where a few ranks would use their NICs alone, spread the data over their nodes."""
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
    """Cut each node's data alike among its ranks, so that a rank sends only along its own rail."""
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
        sending.spread(sending.axes(Partial)),
        receiving.spread(receiving.axes(Replicate)),
    ):
        yield from ([sending, middle, receiving], [middle, receiving])


def _on_rails(spec: Spec, axes: list[int], dim: int, period: int) -> Spec:
    """Split every `period` indices of a dim over the local axes, cyclically if it recurs."""
    block, repeats = period, spec.extents()[dim] > period
    for axis in axes:
        block = -(-block // spec.mesh.shape[axis])
        spec = spec.placed(axis, Cyclic(dim, block) if repeats else Shard(dim))
    return spec


def _crosses_nodes(context: Context) -> bool:
    if context.direct is None or context.wanted.op or not context.problem.source.shape:
        return False
    return bool(context.direct.traffic[INTER].any())
