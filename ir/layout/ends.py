"""Reads the source and the target of a move together, as each may state what the other lacks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .layout import Layout, pasted_of
from .mesh import Mesh, same_grid
from .pasted import Pasted, read_pasted
from .tiles import Tiles, mesh_shape_for


class End(NamedTuple):
    """A source or a target as it was given. `ranks` replace those of its mesh."""

    placements: Any
    mesh: Mesh | str | None = None
    ranks: Sequence[int] | None = None


def read_ends(shape: Any, src: End, dst: End) -> tuple[Layout, Layout]:
    """Build both layouts. What is given counts first, then an end's own text, then the other's."""
    source, target = read_pasted(src.placements), read_pasted(dst.placements)
    if shape is None:
        source = source._replace(shape=target.shape) if source.shape is None else source
        target = target._replace(shape=source.shape) if target.shape is None else target
    held, wanted = _meshes(src, source, dst, target)
    source, target = source.on(held), target.on(wanted)
    return Layout(shape, held, source.beside(target)), Layout(shape, wanted, target.beside(source))


def _meshes(src: End, source: Pasted, dst: End, target: Pasted) -> tuple[Mesh, Mesh]:
    tiles = [end.placements for end in (source, target) if isinstance(end.placements, Tiles)]
    shared = mesh_shape_for(tiles) if len({own.bound for own in tiles}) == 1 else None
    theirs = _first(dst.mesh, target.mesh if target.mesh != source.mesh else None)
    own = _first(src.mesh, source.mesh)
    held = _mesh(source, own, _first(theirs, shared), src.ranks)
    wanted = _mesh(target, theirs, held, dst.ranks)
    # Most reprs print no ranks, so those that were given for the source count for both.
    is_pasted = dst.mesh is None and dst.ranks is None and theirs and "[" not in theirs
    is_given = src.mesh is not None or src.ranks is not None
    if is_pasted and is_given and same_grid(wanted, Mesh(held.shape)):
        wanted = Mesh(wanted.shape, wanted.names, held.ranks)
    return held, wanted


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _mesh(end: Pasted, own: Any, borrowed: Any, ranks: Sequence[int] | None) -> Mesh:
    mesh = _first(own, borrowed)
    if isinstance(mesh, str | tuple):
        mesh = Mesh(mesh, ranks=None if own is None else ranks)
    is_tiled = isinstance(end.placements, Tiles)
    if own is None and mesh and is_tiled:
        too_few = end.placements.bound > len(mesh.ranks)
        mesh = None if too_few or (ranks and len(ranks) != len(mesh.ranks)) else mesh
    found = end.mesh_or(mesh)
    return found if ranks is None else Mesh(found.shape, found.names, ranks)


def as_a_pair(src: Any, dst: Any) -> tuple[Any, Any]:
    """Return two layouts that were built apart, with P() replicated if the other is JAX's."""
    source, target = pasted_of(src), pasted_of(dst)
    if target.is_jax and source.is_empty_p:
        return Layout(src.shape, src.mesh, source.beside(target)), dst
    if source.is_jax and target.is_empty_p:
        return src, Layout(dst.shape, dst.mesh, target.beside(source))
    return src, dst


def pasted_dtypes(src: Any, dst: Any) -> tuple[str, str]:
    """Return each end's pasted dtype, or else the other's, or else float32."""
    before, after = pasted_of(src).dtype, pasted_of(dst).dtype
    return before or after or "float32", after or before or "float32"
