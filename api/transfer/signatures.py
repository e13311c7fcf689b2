"""Finds the whole shape and the dtype of each tensor that a conversion is to be called with."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..executor import agreed
from ..ir.errors import ShardplanError, about
from ..ir.layout.layout import Shape
from ..shards import LocalShards, describe_shards, shard_metadata
from ..shards.joining import whole_shape
from .entries import Entry, Side, about_tensor, stated_shape
from .peers import Peers


class Sketch(NamedTuple):
    """What one rank knows of a tensor: its shape, or else only where its own shards lie."""

    shape: Shape | None
    shards: LocalShards | None
    dtype: str | None


Sketches = dict[str, Sketch] | None


def sketches_of(entries: Mapping[str, Entry], side: Side, rank: int) -> dict[str, Sketch]:
    sketches = {}
    for name, entry in entries.items():
        with about_tensor(name, side):
            own = describe_shards(entry.where, local := entry.local(), rank)
            shape, dtype = stated_shape(entry, own), shard_metadata(local, "Its shard").dtype
        sketches[name] = Sketch(shape, own if shape is None else None, dtype)
    return sketches


def gather_signatures(
    peers: Peers, describe: Callable[[], Sketches], side: Side
) -> dict[str, tuple[Shape, str]] | None:
    """Join the sketches of the ranks that convert an end. Returns None if no rank does."""
    kind: Any = Sketches
    reports = peers.gather(kind, describe).distinct()
    if all(report is None for report, _ in reports):
        return None
    listing: dict[str, list[tuple[Sketch, list[int]]]] = defaultdict(list)
    for report, ranks in reports:
        for name, sketch in (report or {}).items():
            listing[name].append((sketch, ranks))
    signatures = {}
    for name, sketches in listing.items():
        with about(f"Tensor {{}} of {side}", name):
            shape = agreed({ranks[0]: one.shape for one, ranks in sketches}, "shape")
            if shape is None:
                own = {r: one.shards for one, ranks in sketches for r in ranks if one.shards}
                shape = whole_shape(own, peers.size, "shards")
            if shape is None:
                raise ShardplanError("No rank holds any of it; pass its shards.")
            dtypes = (one.dtype for one, _ in sketches if one.dtype)
        signatures[name] = shape, next(dtypes, "float32")
    return signatures


def check_traced_alike(peers: Peers, trace: Callable[[], tuple[str, str] | None]) -> None:
    """Have all ranks trace, and raise if some give the same names to other elements.

    `trace` returns the fingerprint of a rank's index map, or None if it has none.
    """
    kind: Any = tuple[str, str] | None
    first: dict[str, tuple[str, int]] = {}
    for found, (rank, *_) in peers.gather(kind, trace).distinct():
        if found and (other := first.setdefault(found[0], (found[1], rank)))[0] != found[1]:
            raise ShardplanError(
                f"The conversion arranges elements otherwise on rank {rank} than on rank "
                f"{other[1]}; have it depend on neither the rank nor chance."
            )
