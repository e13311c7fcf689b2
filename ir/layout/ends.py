"""Reads a source and a target layout together, so that each fills in what the other omits."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .layout import Layout, pasted_of
from .mesh import Mesh, same_grid
from .notation import Pasted, read_pasted
from .notation.jax import Tiles, mesh_shape_for


class End(NamedTuple):
    """A source or target as the user wrote it. `ranks`, if given, replace the mesh's ranks."""

    placements: object
    mesh: Mesh | str | None = None
    ranks: Sequence[int] | None = None


def read_ends(
    shape: Iterable[int] | str | None,
    src: End,
    dst: End,
    respell: Callable[[Pasted], Pasted] | None = None,
) -> tuple[Layout, Layout]:
    """Build the source and target layouts.

    A shape or mesh is taken from the arguments if given, else from the text of that layout's
    placements, else from the other layout. `respell` may rewrite the placements last.
    """
    source, target = read_pasted(src.placements), read_pasted(dst.placements)
    if shape is None:
        source = source._replace(shape=target.shape) if source.shape is None else source
        target = target._replace(shape=source.shape) if target.shape is None else target
    src_mesh, dst_mesh = _meshes(src, source, dst, target)
    source, target = source.on(src_mesh), target.on(dst_mesh)
    source, target = source.beside(target), target.beside(source)
    if respell:
        source, target = respell(source), respell(target)
    return Layout(shape, src_mesh, source), Layout(shape, dst_mesh, target)


def _meshes(src: End, source: Pasted, dst: End, target: Pasted) -> tuple[Mesh, Mesh]:
    """Choose the meshes of the source and the target. Two XLA shardings share one if they can."""
    tiles = [end.placements for end in (source, target) if isinstance(end.placements, Tiles)]
    shared = mesh_shape_for(tiles) if len({tiling.bound for tiling in tiles}) == 1 else None
    of_target = _first(dst.mesh, target.mesh if target.mesh != source.mesh else None)
    of_source = _first(src.mesh, source.mesh)
    src_mesh = _mesh(source, of_source, _first(of_target, shared), src.ranks)
    dst_mesh = _mesh(target, of_target, src_mesh, dst.ranks)
    # Most printed meshes omit their ranks, so a pasted target mesh takes the source's.
    is_pasted = dst.mesh is None and dst.ranks is None and of_target and "[" not in of_target
    is_given = src.mesh is not None or src.ranks is not None
    if is_pasted and is_given and same_grid(dst_mesh, Mesh(src_mesh.shape)):
        dst_mesh = Mesh(dst_mesh.shape, dst_mesh.names, src_mesh.ranks)
    return src_mesh, dst_mesh


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _mesh(end: Pasted, stated: Any, fallback: Any, ranks: Sequence[int] | None) -> Mesh:
    """Return the `stated` mesh, or else the other layout's (`fallback`) if it is large enough."""
    mesh = _first(stated, fallback)
    if isinstance(mesh, str | tuple):
        mesh = Mesh(mesh, ranks=None if stated is None else ranks)
    is_tiled = isinstance(end.placements, Tiles)
    if stated is None and mesh and is_tiled:
        too_few = end.placements.bound > len(mesh.ranks)
        mesh = None if too_few or (ranks and len(ranks) != len(mesh.ranks)) else mesh
    found = end.mesh_or(mesh)
    return found if ranks is None else Mesh(found.shape, found.names, ranks)


def pasted_dtypes(src: Any, dst: Any) -> tuple[str, str]:
    """Return the dtype that each layout's text states, or else the other's, or else float32."""
    before, after = pasted_of(src).dtype, pasted_of(dst).dtype
    return before or after or "float32", after or before or "float32"
