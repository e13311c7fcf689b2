"""Parses the shardings of JAX and XLA, and converts them to placements on a mesh."""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...dtypes import in_bits
from ...errors import ShardplanError, brief, suggest
from ...geometry.columns import Ints
from ...limits import MAX_DIMS, MAX_RANKS, at_most
from ..mesh import Mesh, check_rank_numbers
from ..mesh_notation import parse_extents
from ..placements import PARTIAL_OPS


class Tiles:
    """XLA's tile assignment: a grid of devices that says which tile of a tensor each holds.

    The grid has an axis for each tensor dim, then one for summands and one for replicas. Device `n`
    is the `n`-th rank of a mesh, and `bound` is the highest device plus one. Tile sizes are rounded
    up, so the last tiles may be smaller or empty.
    """

    def __init__(self, devices: Ints) -> None:
        self.devices, self.bound = devices, int(devices.max()) + 1

    def _coordinates(self) -> Ints:
        """Return each device's coordinates in the grid, as an array indexed by (axis, device)."""
        return np.array(np.unravel_index(self.devices.ravel().argsort(), self.devices.shape))

    def strides(self) -> set[int]:
        """Return the axis strides that a row-major mesh needs to express this assignment."""
        if self.bound != self.devices.size:
            return {1, self.bound}
        on_grid, strides = self._coordinates(), [1]
        while strides[-1] < self.bound:
            line = on_grid[:, :: strides[-1]] - on_grid[:, :1]
            is_straight = (line == line[:, 1:2] * np.arange(line.shape[1])).all(axis=0)
            strides.append(strides[-1] * int(is_straight.cumprod().sum()))
            if self.bound % strides[-1]:
                return {1, self.bound}
        return set(strides)

    def on(self, mesh: Mesh, shape: Sequence[int]) -> tuple[Mesh, str]:
        """Convert to (mesh, placements).

        The given mesh is kept if placements on its axes can express the tiles. Otherwise the result
        is a new mesh over the same ranks, shaped like the grid of tiles.
        """
        *counts, _, _ = self.devices.shape
        if counts and len(counts) != len(shape):
            raise ShardplanError(
                f"The sharding tiles {len(counts)} dims, but shape {tuple(shape)} has "
                f"{len(shape)}; give the shape of the whole tensor."
            )
        if self.bound > len(mesh.ranks):
            raise ShardplanError(
                f"The sharding uses device {self.bound - 1}, but mesh {mesh.shape} has only "
                f"{len(mesh.ranks)} ranks; give a larger mesh, or none."
            )
        if self.devices.size == len(mesh.ranks) and (found := self._along_axes(mesh, shape)):
            return mesh, found
        words = [*(f"S({dim})" for dim in range(len(counts))), "P", "R"]
        axes = [pair for pair in zip(self.devices.shape, words, strict=True) if pair[0] > 1]
        sizes, placements = zip(*axes or [(1, "R")], strict=True)
        ranks = np.array(mesh.ranks)[self.devices.ravel()].tolist()
        return Mesh(sizes, ranks=ranks), ",".join(placements)

    def _along_axes(self, mesh: Mesh, shape: Sequence[int]) -> str | None:
        """Return the placements on `mesh` that give these tiles, or None if there are none."""
        on_grid = self._coordinates()[:-1]  # replicas may be in any order
        rebuilt, on_mesh = np.zeros_like(on_grid), np.indices(mesh.shape)
        steps: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for axis, size in enumerate(mesh.shape):
            step = on_grid[:, math.prod(mesh.shape[axis + 1 :]) * (size > 1)]
            if step.any():
                dim = int(step.argmax())
                rebuilt[dim] += step[dim] * on_mesh[axis].ravel()
                steps[dim].append((int(step[dim]), axis))
        if not np.array_equal(rebuilt, on_grid):
            return None
        words = ["R"] * len(mesh.shape)
        for dim, axes in steps.items():
            is_sum = dim == len(on_grid) - 1
            if not is_sum and len(axes) > 1 and shape[dim] % self.devices.shape[dim]:
                return None  # XLA rounds tile sizes up once, but nested splits round at each axis
            for depth, (_, axis) in enumerate(sorted(axes, reverse=True)):
                words[axis] = "P" if is_sum else f"S({dim})[{depth}]"
        return ",".join(words)


def mesh_shape_for(assignments: Iterable[Tiles]) -> tuple[int, ...] | None:
    """Return a mesh shape on which all the assignments can be expressed, or None."""
    strides = sorted(set().union(*(tiles.strides() for tiles in assignments)), reverse=True)
    if not strides or any(outer % inner for outer, inner in pairwise(strides)):
        return None
    return tuple(outer // inner for outer, inner in pairwise(strides)) or (1,)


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
    return PartitionSpec(tuple(names), unreduced), shape, in_bits(typed[1])


XLA_START = re.compile(r"\{ ?(?:devices ?=|replicated|maximal|unreduced|manual|unknown)")
_LIST = r"[0-9]{1,9}(?:,[0-9]{1,9})*"
_TILED = re.compile(
    rf"devices=\[(?P<grid>{_LIST})\]"
    rf"(?:<=\[(?P<iota>{_LIST})\](?:T\((?P<order>{_LIST})\))?|(?P<listed>{_LIST}))"
    r"(?:(?P<replicate>last_tile_dim_replicate)|last_tile_dims=\{(?P<kinds>[a-z,]+)\})?"
)


def parse_sharding(text: str) -> Tiles | PartitionSpec:
    """Parse an XLA sharding, such as {devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}.

    {replicated} and {unreduced} list no devices, so they give a PartitionSpec, which needs a mesh.
    """
    tight = text.replace(" ", "")
    inner = re.sub("metadata=.*", "", tight[1:-1]) if tight.endswith("}") else ""

    def refuse(cause: str, remedy: str = "write it like {devices=[2,2]<=[4]}") -> ShardplanError:
        return ShardplanError(f"The sharding {brief(text)} {cause}; {remedy}.")

    if "manual" in inner or inner == "unknown":
        raise refuse("is manual or unknown", "paste a sharding from outside shard_map")
    if inner in ("replicated", "unreduced"):
        return PartitionSpec((), None if inner == "unreduced" else ())
    if single := re.fullmatch("maximaldevice=([0-9]{1,9})", inner):
        check_rank_numbers([int(single[1])])
        return Tiles(np.array([[int(single[1])]]))
    tiled = _TILED.fullmatch(inner)
    if not tiled:
        raise refuse("cannot be read")
    grid, iota, order, listed = (
        [int(number) for number in re.findall("[0-9]+", tiled[part] or "")]
        for part in ("grid", "iota", "order", "listed")
    )
    count = len(listed) or math.prod(iota)
    at_most(max(len(grid) - 2, len(iota)), MAX_DIMS, "The number of dims", "merge some")
    if count != math.prod(grid) or not count:
        raise refuse(f"has {math.prod(grid):,} tiles and {count:,} devices", "give one for each")
    at_most(count, MAX_RANKS, "The number of devices", "use fewer")
    if len(set(listed)) < len(listed):
        raise refuse("lists a device twice", "list each once")
    if order and sorted(order) != list(range(len(iota))):
        raise refuse("has a T(...) that is not a permutation of the dims before it")
    check_rank_numbers(listed)
    kinds = ["replicated"] if tiled["replicate"] else re.findall("[a-z]+", tiled["kinds"] or "")
    if len(kinds) > len(grid) or set(kinds) - {"replicated", "unreduced"}:
        raise refuse("has last tile dims that are neither replicated nor unreduced")
    devices = np.array(listed) if listed else np.arange(count).reshape(iota)
    if order:
        devices = devices.transpose(order)
    return Tiles(_with_last_axes(devices.reshape(grid), kinds))


def _with_last_axes(devices: Ints, kinds: list[str]) -> Ints:
    """Merge the axes after the tensor's dims into two: one of summands, then one of replicas."""
    ndim = devices.ndim - len(kinds)
    summed, copied = (
        [axis for axis, kind in enumerate(kinds, ndim) if kind == wanted]
        for wanted in ("unreduced", "replicated")
    )
    summands = math.prod(devices.shape[axis] for axis in summed)
    ordered = devices.transpose(*range(ndim), *summed, *copied)
    return ordered.reshape(*devices.shape[:ndim], summands, -1)
