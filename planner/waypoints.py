"""Nodes of the search: the layouts that a route may pass through."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ..ir.errors import ShardplanError
from ..ir.layout import Layout, nesting_of, placements_of, spell, tiling_of
from ..ir.mesh import same_grid
from ..ir.placements import Pending, Placement, Replicate, Shard, Split
from ..ir.runs import dim_to_split

# Up to this many combinations of placements on a mesh, all are tried.
_ENUMERABLE = 64

Choice = tuple[Placement, ...]


def waypoints(source: Layout, target: Layout) -> list[Layout]:
    """Layouts on the source's mesh, then on the target's, that mix the two ends."""
    same = same_grid(source.mesh, target.mesh)
    source_op, target_op = tiling_of(source).op, tiling_of(target).op
    stays_pending = source_op is not None and source_op == target_op
    found: list[Layout] = []
    if source.mesh and (same or not target_op or (source_op and not stays_pending)):
        goals = placements_of(target) if same else [None] * len(source.mesh.shape)
        options = [
            _leaving(placement, goal, stays_pending, bool(target_op), len(source.shape))
            for placement, goal in zip(placements_of(source), goals, strict=True)
        ]
        found += _layouts(source, options, target if same else source)
    if target.mesh and not same and (stays_pending or not target_op):
        shards = [Shard(dim) for dim in range(len(target.shape))]
        options = [[p, *shards] if p == Replicate() else [p] for p in placements_of(target)]
        found += _layouts(target, options, target)
    return [layout for layout in dict.fromkeys(found) if layout not in (source, target)]


def _leaving(
    now: Placement, goal: Placement | None, stays_pending: bool, ends_pending: bool, ndim: int
) -> list[Placement]:
    """What one axis may be on the way: as it starts, as it ends, then any plain placement."""
    if isinstance(goal, Pending) and (stays_pending or not isinstance(now, Pending)):
        return [now]  # the last step alone decides which summand a value goes into
    if ends_pending and not isinstance(now, Pending):
        return [now]
    ends = [now] if goal is None or isinstance(goal, Pending) else [now, goal]
    return list(dict.fromkeys([*ends, *(Shard(dim) for dim in range(ndim)), Replicate()]))


def _layouts(base: Layout, options: Sequence[Sequence[Placement]], goal: Layout) -> list[Layout]:
    mesh = base.mesh
    assert mesh is not None
    if math.prod(map(len, options)) <= _ENUMERABLE:
        choices: Iterator[Choice] = itertools.product(*options)
    else:
        choices = _promising(base, options, goal)
    layouts = []
    for choice in dict.fromkeys(choices):
        for leader in dict.fromkeys((base, goal)):
            try:
                text = spell(choice, _nest(choice, leader), mesh)
                layouts.append(Layout(base.shape, mesh, text))
            except ShardplanError:  # chosen sizes fit only the nesting that they were written for
                continue
    return layouts


def _promising(
    base: Layout, options: Sequence[Sequence[Placement]], goal: Layout
) -> Iterator[Choice]:
    """On many axes: the first or the last few are as they end, or split where they end whole."""
    mesh = base.mesh
    assert mesh is not None
    start = placements_of(base)
    end = [
        g if g in allowed else allowed[0]
        for g, allowed in zip(placements_of(goal), options, strict=True)
    ]
    split = list(end)
    extents = list(tiling_of(goal).shape(0))
    for axis, allowed in enumerate(options):
        if extents and not isinstance(end[axis], Split) and Shard(0) in allowed:
            dim = dim_to_split(extents, mesh.shape[axis])
            split[axis], extents[dim] = Shard(dim), -(-extents[dim] // mesh.shape[axis])
    yield tuple(
        Replicate() if isinstance(p, Pending) and len(o) > 1 else p
        for p, o in zip(start, options, strict=True)
    )
    for a, b in ((start, split), (split, end), (start, end)):
        for cut in range(len(start) + 1):
            yield (*b[:cut], *a[cut:])
            yield (*a[:cut], *b[cut:])


def _nest(choice: Choice, leader: Layout) -> tuple[tuple[int, ...], ...]:
    """Axes placed as in `leader` keep its order, and the rest nest inside them."""
    nesting = []
    for dim, led in enumerate(nesting_of(leader)):
        outer = [axis for axis in led if choice[axis] == placements_of(leader)[axis]]
        splitting = (a for a, p in enumerate(choice) if isinstance(p, Split) and p.dim == dim)
        nesting.append((*outer, *(axis for axis in splitting if axis not in outer)))
    return tuple(nesting)
