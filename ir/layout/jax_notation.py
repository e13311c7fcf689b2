"""Reads JAX's PartitionSpec, and the types that it prints, such as f32[8@x,4]."""

import ast
import math
import re
from typing import NamedTuple

import numpy as np

from ..errors import ShardplanError, brief, suggest
from .mesh import Mesh
from .placements import PARTIAL_OPS
from .printed import parse_extents
from .tiles import Tiles

Axes = tuple[str, ...]

_CALL = re.compile(r"(?:\w+\.)*(PartitionSpec|P) ?\((.*)\)")
# Matches the arguments of shardplan's Partial, as in P(sum), P('max') or P(avg,weights=...).
_PARTIAL_ARGUMENTS = re.compile(
    rf""" ?(?:['"]?(?:{"|".join(PARTIAL_OPS)})\b(?![.-])|(?:reduce_op|op|weights) ?=|\)|$)"""
)
_TYPE = re.compile(r"(?:ShapedArray\()?(\w+)\[([^\[\]]*)\](?:\{([^{}]*)\})?\)?")
_DIM = re.compile(r"([^@,]+)(?:@(\([^()]*\)|[^,]+))?")


class PartitionSpec(NamedTuple):
    """JAX's PartitionSpec, as parsed from text.

    `dims` names the mesh axes that split each dim, outermost first. `unreduced` names the axes that
    hold partial sums, and None means every axis.
    """

    dims: tuple[Axes, ...] = ()
    unreduced: Axes | None = ()

    def tiles(self, mesh: Mesh, ndim: int) -> Tiles:
        """Convert the spec to a tile assignment of the mesh's devices."""
        if len(self.dims) > ndim:
            raise ShardplanError(
                f"The PartitionSpec has {len(self.dims)} entries, but the tensor has {ndim} "
                f"dim{'s' * (ndim != 1)}; give at most one for each."
            )
        dims = [_axis_numbers(axes, mesh) for axes in (*self.dims, *[()] * (ndim - len(self.dims)))]
        every = list(range(len(mesh.shape)))
        grid = [*dims, every if self.unreduced is None else _axis_numbers(self.unreduced, mesh)]
        used = [axis for axes in grid for axis in axes]
        for twice in (axis for axis in used if mesh.names and used.count(axis) > 1):
            raise ShardplanError(
                f"The PartitionSpec uses the axis {brief((mesh.names or ())[twice])} twice; "
                "use each at most once."
            )
        order = used + [axis for axis in every if axis not in used]
        devices = np.arange(len(mesh.ranks)).reshape(mesh.shape).transpose(order)
        counts = (math.prod(mesh.shape[axis] for axis in axes) for axes in grid)
        return Tiles(devices.reshape(*counts, -1))


def _axis_numbers(axes: Axes, mesh: Mesh) -> list[int]:
    names = mesh.names or ()
    for name in (name for name in axes if name not in names):
        remedy = f"use one of {brief(list(names))}" if names else "name its axes, like x=2,y=2"
        if len(mesh.shape) == 1:
            remedy += f", or for a partial placement one of {', '.join(PARTIAL_OPS)}"
        raise ShardplanError(
            f"The PartitionSpec names the axis {brief(name)}, which mesh {mesh.shape} lacks"
            f"{suggest(name, names)}; {remedy}."
        )
    return list(map(names.index, axes))


def parse_partition_spec(text: str) -> PartitionSpec | None:
    """Read P('x', None) or PartitionSpec(('x', 'y')). Return None for other text, and for P()."""
    call = _CALL.fullmatch(text)
    if not call or (call[1] == "P" and text.startswith("P") and _PARTIAL_ARGUMENTS.match(call[2])):
        return None
    try:
        node = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        node = None
    if not isinstance(node, ast.Call) or isinstance(node.func, ast.Call):
        if call[1] == "P" and not re.search("""['"]|None""", text):
            return None  # a list of shardplan's placements, such as P(x),S(0)
        raise _unreadable(text)
    options = {option.arg: _axes(option.value, text) for option in node.keywords}
    if options.keys() - {"unreduced", "reduced"}:
        raise _unreadable(text)
    dims = tuple(_axes(entry, text) for entry in node.args)
    return PartitionSpec(dims, options.get("unreduced", ()))


def _axes(node: ast.expr, text: str) -> Axes:
    """Return the axis names in one entry of a spec. They may be unquoted, as shells drop quotes."""
    match node:
        case ast.Constant(None):
            return ()
        case ast.Name("UNCONSTRAINED") | ast.Attribute(attr="UNCONSTRAINED"):
            raise ShardplanError(
                f"{brief(text)} leaves a dim for XLA to choose; paste the sharding that it chose."
            )
        case ast.Constant(str(name)) | ast.Name(name):
            return (name,)
        case ast.Tuple(parts) | ast.List(parts) | ast.Set(parts):
            return tuple(name for part in parts for name in _axes(part, text))
        case ast.Call(ast.Name("frozenset"), parts):
            return _axes(ast.Tuple(parts), text)
    raise _unreadable(text)


def _unreadable(text: str) -> ShardplanError:
    return ShardplanError(
        f"The PartitionSpec {brief(text)} cannot be read; give each dim an axis name, a tuple of "
        "them or None, like P('x', None)."
    )


def manual_error(text: str) -> ShardplanError:
    return ShardplanError(
        f"{brief(text)} has manual axes; paste a sharding from outside shard_map."
    )


def parse_type(text: str) -> tuple[PartitionSpec, tuple[int, ...], str] | None:
    """Parse what `jax.typeof` prints into (spec, shape, dtype). Return None for other text."""
    typed = _TYPE.fullmatch(text)
    if not typed or not re.fullmatch(
        r"(?:b?float|u?int|complex)\d\w*|bool|b?[fiuc]\d\w+|[iu]8", typed[1]
    ):
        return None
    if "V:" in (typed[3] or ""):
        raise manual_error(text)
    dims = _DIM.findall(typed[2])
    shape = parse_extents(f"The shape in {brief(text)}", ",".join(size for size, _ in dims))
    summed = re.search(r"U:(\([^()]*\)|[^,]+)", typed[3] or "")
    *names, unreduced = (
        tuple(re.findall(r"[^(), ]+", axes))
        for axes in (*(axes for _, axes in dims), summed[1] if summed else "")
    )
    return PartitionSpec(tuple(names), unreduced), shape, typed[1]
