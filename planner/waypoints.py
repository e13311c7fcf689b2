"""Every layout that a route may pass through, on a mesh small enough to list them."""

import itertools

from ..ir.layout.layout import Layout, shard_table
from ..ir.layout.mesh import same_grid
from ..ir.layout.owners import OwnerLayout
from ..ir.layout.placements import Replicate, Shard, Split
from ..ir.limits import MAX_RANKS
from .drafts import Draft, factors_of
from .problem import Problem

_MOST_AXES = 2
_MOST_DIMS = 3
_MOST_RANKS = 16


def waypoints(problem: Problem) -> list[Layout]:
    """Each axis is as it starts, as it ends, R or any S, in every nesting. Empty if too many."""
    source, target = problem.source, problem.target
    small = len(problem.ranks) <= _MOST_RANKS and len(source.shape) <= _MOST_DIMS
    if not small or not same_grid(source.mesh, target.mesh) or shard_table(target).op:
        return []
    ends = Draft.of(source), Draft.of(target)
    factors = factors_of(ends, problem.nodes, MAX_RANKS)
    if sum(map(len, factors)) <= _MOST_AXES:
        ends = ends[0].factored(factors), ends[1].factored(factors)
    if len(ends[0].placements) > _MOST_AXES:
        return []

    dims = range(len(source.shape))
    options = [
        dict.fromkeys([now, goal, *map(Shard, dims), Replicate()])
        for now, goal in zip(ends[0].placements, ends[1].placements, strict=True)
    ]
    layouts: list[Layout | None] = []
    for choice in itertools.product(*options):
        axes = [
            [a for a, p in enumerate(choice) if isinstance(p, Split) and p.dim == d] for d in dims
        ]
        for nesting in itertools.product(*map(itertools.permutations, axes)):
            layouts.append(ends[0]._replace(placements=choice, nesting=nesting).layout())
    layouts.append(OwnerLayout(source, target))
    return [one for one in dict.fromkeys(layouts) if one and one not in (source, target)]
