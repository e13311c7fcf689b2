"""Detects the notation of a layout, and extracts the shape, dtype and mesh that it states.

`placements.py` reads shardplan's and torch's placements, `jax.py` the shardings of JAX and XLA, and
`nvmath.py` nvmath's distributions.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...caches import cached
from ...dtypes import in_bits
from ...errors import ShardplanError, brief, warn
from ..mesh import Mesh
from ..mesh_notation import first_argument, keyword, parse_extents, parse_shape
from ..placements import Strided
from .jax import (
    XLA_START,
    PartitionSpec,
    Tiles,
    manual_error,
    mesh_shape_for,
    parse_partition_spec,
    parse_sharding,
    parse_type,
)
from .placements import parse

_TYPED = r"(?P<dtype>\w+)\[(?P<shape>[0-9, ]*)\]"
_SHORT_FORMS = (
    re.compile(rf"Spec\((?:{_TYPED}|unknown dtypeunknown shape)\((?P<placements>.*)\)\)"),
    re.compile(rf"(?:dt(?:\$\d+)?: ?)?{_TYPED}(?:\{{.*\}})? ?\| ?(?P<placements>.*?),?"),
)
_REPR = re.compile(r"(DTensorSpec|DTensor|NamedSharding|ShapeDtypeStruct)\(")
_EMPTY_P = re.compile(r"P ?\( ?\)")


class Pasted(NamedTuple):
    """Placements in any notation, with the shape, dtype and mesh that their text states."""

    placements: Any
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    mesh: str | None = None
    may_be_local: bool = False
    """Whether the shape may be that of one device's tile, as in a compiled HLO module."""
    may_be_sharded: bool = False
    """Whether the text is a JAX type with no sharding. Such types show only Explicit axes."""

    @property
    def is_jax(self) -> bool:
        return isinstance(self.placements, PartitionSpec | Tiles)

    @property
    def is_empty_p(self) -> bool:
        """Whether the text is P(), which is a partial sum in shardplan but replicated in JAX."""
        return isinstance(self.placements, str) and bool(_EMPTY_P.fullmatch(self.placements))

    def beside(self, other: "Pasted") -> "Pasted":
        """Resolve P() to replicated if the `other` layout of the move is in JAX's notation."""
        is_replicated = other.is_jax and self.is_empty_p
        return self._replace(placements=PartitionSpec()) if is_replicated else self

    def on(self, mesh: Mesh) -> "Pasted":
        """Resolve P() to replicated on a mesh of several axes, where one Partial cannot fit."""
        is_replicated = len(mesh.shape) > 1 and self.is_empty_p
        return self._replace(placements=PartitionSpec()) if is_replicated else self

    def with_shape(self, shape: Any) -> "Pasted":
        """Override the stated shape with `shape`, which may be text. None keeps the stated one."""
        if isinstance(shape, str):
            shape, dtype = parse_shape("The shape", shape)
            return self._replace(shape=shape, dtype=dtype or self.dtype, may_be_local=False)
        if shape is not None:
            return self._replace(shape=shape, may_be_local=False)
        if self.shape is None:
            raise ShardplanError(
                "The shape is missing; give it, as the placements do not state it."
            )
        if self.may_be_local:
            warn(
                f"The shape {self.shape} comes from HLO. A compiled module shows the shape of one "
                "device's tile; if this module is compiled, give the shape of the whole tensor."
            )
        return self

    def mesh_or(self, mesh: object) -> Mesh:
        """Return `mesh`, which may be text, as a Mesh. If it is None, return the stated mesh."""
        if mesh is None:
            is_tiled = isinstance(self.placements, Tiles)
            stated = mesh_shape_for([self.placements]) if is_tiled else self.mesh
            if stated is None:
                raise ShardplanError(
                    "The mesh is missing; give it, as the placements do not state it."
                )
            return Mesh(stated)
        if not isinstance(mesh, Mesh | str):
            raise ShardplanError(f"The mesh {brief(mesh)} is not a Mesh; use Mesh(shape).")
        return Mesh(mesh) if isinstance(mesh, str) else mesh

    def in_our_notation(self, mesh: Mesh, shape: Sequence[int]) -> tuple[Mesh, Any]:
        """Return (mesh, placements). A JAX or XLA sharding may need a rearranged mesh."""
        if self.may_be_sharded:
            warn(
                "This type is read as replicated, but jax.typeof shows only Explicit axes. "
                "If the mesh has others, paste the array's .sharding."
            )
        if isinstance(self.placements, PartitionSpec):
            return self.placements.tiles(mesh, len(shape)).on(mesh, shape)
        if isinstance(self.placements, Tiles):
            return self.placements.on(mesh, shape)
        return mesh, self.placements


def read_pasted(placements: object) -> Pasted:
    """Split placements, given as text or as objects, from the shape, dtype and mesh they state."""
    if isinstance(placements, Pasted):
        return placements
    if isinstance(placements, str):
        return _read(placements)
    if type(placements).__module__.startswith("jax"):
        return _read(re.sub(r"^P\(", "PartitionSpec(", repr(placements)))
    return Pasted(placements)


@cached(256)
def _read(text: str) -> Pasted:
    text = " ".join(text.split())
    if start := XLA_START.search(text):
        if text[: start.start()].rstrip().endswith("{"):
            raise ShardplanError(f"{brief(text)} has the shardings of a tuple; paste one of them.")
        typed = re.search(_TYPED, text[: start.start()])
        shape, dtype = parse_shape("The shape", typed[0]) if typed else (None, None)
        sharding = parse_sharding(first_argument(text[start.start() :]))
        return Pasted(sharding, shape, dtype, may_be_local="%" in text)
    if "sdy.sharding" in text:
        raise ShardplanError("Shardy's notation is not read; paste the array's .sharding.")
    if _REPR.match(text):
        return _from_repr(text)
    if short := _SHORT_FORMS[0].fullmatch(text) or _SHORT_FORMS[1].fullmatch(text):
        shape = parse_extents("The shape", short["shape"]) if short["dtype"] else None
        return Pasted(short["placements"], shape, in_bits(short["dtype"]))
    if found := parse_type(text):
        return Pasted(*found, may_be_sharded=not (found[0].unreduced or any(found[0].dims)))
    return Pasted(text if (spec := parse_partition_spec(text)) is None else spec)


def _from_repr(text: str) -> Pasted:
    """Parse the repr of a DTensorSpec, DTensor, NamedSharding or ShapeDtypeStruct."""
    if re.search(r"axis_types=[^)]*Manual", text):
        raise manual_error(text)
    placements: Any = keyword(text, "placements")
    if placements is not None:
        placements = _in_shard_order(placements, text)
    elif spec := keyword(text, "spec"):
        placements = parse_partition_spec(f"jax.{spec}")
    if placements is None:
        raise ShardplanError(f"{brief(text)} has no placements or spec; paste all of it.")
    shape, dtype = keyword(text, "shape"), keyword(text, "dtype")
    extents = parse_extents("The pasted shape", shape) if shape else None
    return Pasted(placements, extents, in_bits(dtype), keyword(text, "device_mesh|mesh"))


def _in_shard_order(placements: str, text: str) -> str:
    """Add nesting numbers from a DTensorSpec's shard_order, unless `_S` factors encode it."""
    written = [placement for placement, _ in parse(placements)]
    is_strided = any(isinstance(placement, Strided) for placement in written)
    if is_strided and keyword(text, "use_strided_shard_as_shard_order") != "False":
        return placements
    depths = {
        axis: f"[{depth}]"
        for axes in re.findall(r"mesh_dims=(\([0-9, ]*\))", text)
        for depth, axis in enumerate(parse_extents("The shard order", axes))
    }
    return ",".join(f"{p}{depths.get(axis, '')}" for axis, p in enumerate(written))
