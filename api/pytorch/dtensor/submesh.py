"""Narrows a move on one mesh to the axes that change, so that other ranks need not call."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...ir.layout.layout import Layout, Shape, layout_on, nesting_of, placements_of
from ...ir.layout.mesh import Mesh
from ...ir.layout.placements import Replicate

Ends = tuple[Layout, Layout]


def changing_axes(source: Layout, target: Layout) -> list[int]:
    """List the axes of several ranks whose placement changes, or that nest inside such an axis."""
    sizes, before, after = _mesh(source).shape, placements_of(source), placements_of(target)
    changing = {axis for axis, size in enumerate(sizes) if size > 1 and before[axis] != after[axis]}
    for nestings in zip(nesting_of(source), nesting_of(target), strict=True):
        old, new = ([axis for axis in axes if sizes[axis] > 1] for axes in nestings)
        pairs = enumerate(zip(old, new, strict=False))
        alike = next((n for n, (a, b) in pairs if a != b or a in changing), min(len(old), len(new)))
        changing.update(old[alike:], new[alike:])
    return sorted(changing)


def within_slice(ends: Ends, axes: Sequence[int], rank: int) -> Ends:
    """Return the move of the ranks that differ from `rank` only along these axes."""
    mesh = _mesh(ends[0])
    if len(axes) == len(mesh.shape):
        return ends
    place = np.unravel_index(mesh.ranks.index(rank), mesh.shape)
    index = tuple(slice(None) if axis in axes else at for axis, at in enumerate(place))
    ranks = np.reshape(mesh.ranks, mesh.shape)[index]
    part = Mesh(ranks.shape, ranks=ranks.ravel().tolist())
    shape = _blocks(ends[0], axes).local_shape(rank)
    assert isinstance(shape, tuple)

    def narrowed(end: Layout) -> Layout:
        nesting = tuple(tuple(axes.index(a) for a in own if a in axes) for own in nesting_of(end))
        return layout_on(shape, part, [placements_of(end)[axis] for axis in axes], nesting)

    return narrowed(ends[0]), narrowed(ends[1])


def unlike_slices(source: Layout, axes: Sequence[int]) -> dict[int, int]:
    """Return one rank for each shape that the slices along these axes hold, with their number."""
    mesh, blocks = _mesh(source), _blocks(source, axes)
    index = tuple(0 if axis in axes else slice(None) for axis in range(len(mesh.shape)))
    first: dict[Shape, int] = {}
    counts: Counter[int] = Counter()
    for rank in np.reshape(mesh.ranks, mesh.shape)[index].ravel().tolist():
        shape = blocks.local_shape(rank)
        assert isinstance(shape, tuple)
        counts[first.setdefault(shape, rank)] += 1
    return counts


def _blocks(layout: Layout, axes: Sequence[int]) -> Layout:
    """Return the layout in which a rank has all that its slice along these axes has."""
    placements = [Replicate() if a in axes else p for a, p in enumerate(placements_of(layout))]
    nesting = tuple(tuple(a for a in own if a not in axes) for own in nesting_of(layout))
    return layout_on(layout.shape, _mesh(layout), placements, nesting)


def _mesh(layout: Layout) -> Mesh:
    assert layout.mesh is not None
    return layout.mesh
