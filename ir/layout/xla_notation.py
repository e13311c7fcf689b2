"""Reads XLA's shardings, such as {devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}."""

import math
import re

import numpy as np

from ..errors import ShardplanError, brief
from ..geometry.columns import Ints
from ..limits import MAX_DIMS, MAX_RANKS, at_most
from .jax_notation import PartitionSpec
from .mesh import check_rank_numbers
from .tiles import Tiles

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
