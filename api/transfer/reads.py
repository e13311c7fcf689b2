"""Fills a matched destination from a passive source, with reads that each rank makes by itself."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..executor import dtype_name, listed
from ..executor.lowering.reads import Pieces, Read, emit_reads, pieces_of
from ..executor.readers.reader import Reader, ReadRunner, device_among
from ..ir.caches import cached
from ..ir.dtypes import DTYPES
from ..ir.errors import ShardplanError, brief
from ..ir.geometry.columns import ints, largest, total
from ..ir.layout.boxes import Box, is_filled
from ..ir.layout.layout import Layout, Shape, placements_of, shard_table
from ..ir.layout.placements import Partial
from ..planner import checked_options, plan_reads
from ..shards import InBoxes, InLayout, check_shapes, device_of, shapes_of, views_of
from ..shards.views import with_split_dims
from .catalog import PassiveSource, TensorInfo
from .destinations import Prepared
from .entries import about_tensor, as_tensor, local_shards
from .match import Match
from .sharing import Sharing, Wants

_WIDEST_ELEMENT = 16
_MOST_ROTATIONS = 8


def checked_limit(memory_limit: int | str | None) -> int | None:
    """Return a caller's memory limit in bytes."""
    limit = checked_options(None, memory_limit)[1]
    if limit is not None and limit < 4 * _WIDEST_ELEMENT:
        raise ShardplanError("The memory limit leaves no room to read; raise it to a few MiB.")
    return limit


class Writes(NamedTuple):
    """The memory that one run fills, which has been checked but not yet touched."""

    views: dict[int, list[Tensor]]
    """The view of each box, by the reader's number for its tensor."""
    fills: list[tuple[Tensor, float]]
    """The shards of partial tensors that get the identity of their reduction."""
    prepared: Prepared


class Reads:
    """One rank's reads. A run calls `prepare`, `read` and then, on all ranks, `complete`.

    Ranks start at different replicas of the source, by their `turn`. If they `can_share`, what
    several ranks of a host want is read once and passed on.
    """

    def __init__(
        self,
        match: Match,
        source: PassiveSource,
        memory_limit: int | None,
        turn: int = 0,
        *,
        can_share: bool = True,
    ) -> None:
        self._match, self._numbers, peers = match, source.numbers, match.peers
        held = (
            (n, _identity_held(place.layout, place.rank)) for n, (place, _) in match.wanted.items()
        )
        self._identities = {name: identity for name, identity in held if identity is not None}
        self._places: object = None
        """Where the shards lay that were last checked."""
        boxes = {
            self._numbers[name]: [part.box for part in place.parts]
            for name, (place, _) in match.wanted.items()
            if name not in self._identities
        }
        neighbours = [r for r in peers.ranks if peers.hosts[r] == peers.hosts[peers.rank]]
        wants: dict[int, Wants] = {}
        if can_share and len(neighbours) > 1:
            wants = {rank: list(self._wants_of(rank)) for rank in neighbours}
            memory_limit = memory_limit and memory_limit // 2  # the rest is for passing data on
        self._sharing = Sharing(boxes, wants, peers.communicator, memory_limit, source.shares_from)
        tensors = {
            self._numbers[name]: (source.catalog[name], place.layout.shape)
            for name, (place, _) in match.wanted.items()
        }
        sizes = source.read_bytes(memory_limit), source.packs_below
        self._reading = ReadRunner(_lower(tensors, self._sharing.to_read, *sizes, turn))
        self.reads, self.total_bytes = self._reading.reads, self._reading.total_bytes
        shards = match.shards_in(match.prepared.entries).values()
        devices = (device_of(one) for own in shards for one in listed(own))
        self._device = next((device for device in devices if str(device) != "cpu"), "cpu")

    def _wants_of(self, rank: int) -> Iterator[tuple[Shape, Box, str, list[int]]]:
        in_catalog = [self._numbers[name] for name in self._match.source.catalog]
        for shards, shape, dtype, numbers in self._match.wishes_of(rank):
            boxes: Sequence[Box] = shards.boxes if isinstance(shards, InBoxes) else ()
            if isinstance(shards, InLayout) and _identity_held(shards.layout, rank) is None:
                boxes = shards.layout.local_boxes(rank)
            own = [in_catalog[number] for number in numbers]
            for box in filter(is_filled, dict.fromkeys(boxes)):
                yield shape, box, dtype or "", own

    def prepare(self, prepared: Prepared) -> Writes:
        """Check the destination as it is now, and return its memory."""
        shards, views, fills = {}, {}, []
        for name in self._match.wanted:
            local = listed(local_shards(prepared.entries[name], name, "dst"))
            what = f"Tensor {name!r} of dst"
            shards[name] = [as_tensor(one, what, is_written=True) for one in local]
        listing = (one for own in shards.values() for one in own)
        places = [
            (one.data_ptr(), one.shape, one.stride(), one.dtype, one.device) for one in listing
        ]
        if is_new := places != self._places:
            self._check(shards)
            self._reading.forget_the_destination()
        for name, own in shards.items():
            if name in self._identities:
                fills += [(shard, self._identities[name]) for shard in own]
            else:
                views[self._numbers[name]] = views_of(self._match.wanted[name].place.parts, own)
        if is_new:
            self._places, self._device = places, device_among(views)
        return Writes(views, fills, prepared)

    def _check(self, shards: Mapping[str, list[Tensor]]) -> None:
        for name, (place, dtype) in self._match.wanted.items():
            with about_tensor(name, "dst"):
                check_shapes(place.layout, place.shapes, shapes_of(shards[name]))
            if any(dtype_name(shard.dtype) != dtype or shard.is_meta for shard in shards[name]):
                raise ShardplanError(
                    f"Tensor {brief(name)} of dst is no longer {dtype} with memory; keep it so."
                )
        self._match.check_are_separate(shards)

    def read(
        self, reader: Reader, writes: Writes, on_progress: Callable[[], object] = lambda: None
    ) -> None:
        """Make this rank's reads."""
        if writes.prepared.before:
            writes.prepared.before()
        self._reading.run(reader, self._sharing.views_to_read(writes.views), on_progress)

    def fetch(self, reader: Reader, on_progress: Callable[[], object]) -> None:
        """Make this rank's reads into a copy in host memory, and leave the destination alone."""
        self._reading.fetch(reader, self._device, on_progress)

    def commit(self, writes: Writes) -> None:
        """Write what has been fetched. This takes the place of `read`."""
        if writes.prepared.before:
            writes.prepared.before()
        self._reading.commit(self._sharing.views_to_read(writes.views))

    def complete(
        self, writes: Writes, adjust: Callable[[str, Shape, Box, Tensor], None] | None = None
    ) -> None:
        """Pass on what other ranks of this host want too, and let the destination finish.

        In between, `adjust` gets each box of the match's `scaled` tensors, with its values.
        """
        self._sharing.pass_on(writes.views)
        with torch.inference_mode():
            for name in self._match.scaled & self._match.wanted.keys() if adjust else ():
                place, views = self._match.wanted[name].place, writes.views.get(self._numbers[name])
                for part, view in zip(place.parts, views or (), strict=False):
                    adjust(name, place.layout.shape, part.box, view)  # type: ignore[misc]
            for shard, identity in writes.fills:
                shard.fill_(identity)
        if writes.prepared.finish:
            writes.prepared.finish()


def _identity_held(layout: Layout, rank: int) -> float | None:
    """Return the 0 or 1 that a rank holds of a partial tensor, or None if it holds the values.

    Along an axis that is summed or multiplied, the first rank holds the values.
    """
    if shard_table(layout).op not in ("sum", "product") or layout.mesh is None:
        return None
    coordinates = np.unravel_index(layout.mesh.ranks.index(rank), layout.mesh.shape)
    for placement, coordinate in zip(placements_of(layout), coordinates, strict=True):
        if coordinate and isinstance(placement, Partial) and placement.op != "avg":
            return 0 if placement.op == "sum" else 1
    return None


def _lower(
    tensors: Mapping[int, tuple[TensorInfo, Shape]],
    wanted: Mapping[int, Sequence[Box]],
    most_bytes: int,
    packs_below: int,
    turn: int,
) -> list[Read]:
    """Return the reads that fill some boxes. Tensors with one layout and dtype are planned once."""
    groups = defaultdict(list)
    for number, boxes in wanted.items():
        groups[tensors[number], tuple(boxes)].append(number)
    reads: list[Read] = []
    for (((source, dtype, _, _), shape), boxes), numbers in groups.items():
        table = shard_table(source)
        replicas = largest(total(table.region_id, 1, len(table.rank)))
        rotations = min(replicas, len(numbers), _MOST_ROTATIONS)
        for first in range(rotations):
            pieces = _pieces(source, shape, boxes, dtype, turn % replicas)
            own = ints(sorted(numbers)[first::rotations])
            reads += emit_reads(pieces, own, DTYPES[dtype], most_bytes, packs_below)
            turn += replicas > 1
    return reads


@cached(64)
def _pieces(
    source: Layout, shape: Shape, boxes: tuple[Box, ...], dtype: str, rotation: int
) -> Pieces:
    """Plan one tensor for a reader that is not a rank of the source."""
    reader = shard_table(source).rank_bound
    split, views_of_rank = with_split_dims(source, shape)
    plan = plan_reads(
        split, Layout.from_boxes(shape, {reader: boxes}, strict=False), dtype, rotation
    )
    return pieces_of(plan, reader, lambda peer, shard: views_of_rank(peer)[shard])
