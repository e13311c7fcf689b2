"""Divides a source into slabs, which are ranges of elements, and brings each to one rank."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...executor.arrays.torch import TORCH
from ...ir.dtypes import DTYPES
from ...ir.geometry.strided_copies import source_boxes
from ...ir.layout.layout import shard_table
from ...shards.views import all_stored_boxes, viewed
from ..catalog import Catalog, Checkpoint, TensorInfo
from ..destinations import Destination, Prepared
from ..entries import Entry, Views
from ..peers import Peers
from ..sources import JobSource
from ..transfer import TransferOfParts
from .ranges import Buffer, FileRanges, copy_of_range, from_shards, in_steps, range_of

# A smaller write costs a parallel file system about as much as one of this size.
_LEAST_BYTES = 2**16
_ROUND_BYTES = 2**28
# A rank keeps what it holds until it has this much of an even share.
_MOST_OF_A_SHARE = 1.05


class Slab(NamedTuple):
    """A range of a tensor's elements, and the rank that takes it."""

    name: str
    start: int
    stop: int
    rank: int
    is_local: bool
    """Whether that rank can read it by itself."""


class _Range(NamedTuple):
    start: int
    stop: int
    ranks: Sequence[int]
    """The ranks that are best placed to take it."""
    is_held: bool


def divided(
    source: JobSource | Checkpoint, units: Mapping[str, int], ranks: Sequence[int], most_bytes: int
) -> list[Slab]:
    """Give all ranks about as many bytes, and leave slabs where they are as far as that allows.

    `units` names the tensors, each with a number of elements at whose multiples it may be cut.
    """
    catalog, is_stored = source.catalog, isinstance(source, Checkpoint)
    widths = {name: DTYPES[catalog[name].dtype].size for name in units}
    share = sum(math.prod(catalog[name].shape) * widths[name] for name in units) / len(ranks)
    if len(ranks) > 1:
        most_bytes = min(most_bytes, max(int(share) // 8, _LEAST_BYTES))
    load, ranges_of = dict.fromkeys(ranks, 0), cache(partial(_ranges, most_bytes, is_stored))
    slabs: list[Slab] = []
    left: list[tuple[str, _Range]] = []

    def give(name: str, one: _Range, rank: int) -> None:
        load[rank] += (one.stop - one.start) * widths[name]
        is_local = is_stored or (one.is_held and rank in one.ranks)
        slabs.append(Slab(name, one.start, one.stop, rank, is_local))

    for name, unit in units.items():
        for one in ranges_of(catalog[name], unit):
            rank = min(one.ranks, key=load.__getitem__, default=None)
            half = (one.stop - one.start) * widths[name] / 2
            if rank is not None and load[rank] + half <= share * _MOST_OF_A_SHARE:
                give(name, one, rank)
            else:
                left.append((name, one))
    for name, one in left:
        give(name, one, min(load, key=load.__getitem__))
    return slabs


def _ranges(most_bytes: int, is_stored: bool, info: TensorInfo, unit: int) -> list[_Range]:
    """Cut a tensor where its shards end, or if those are no long ranges, into even parts."""
    layout, size, width = info.layout, math.prod(info.shape), DTYPES[info.dtype].size
    holders: dict[tuple[int, int] | None, list[int]] = defaultdict(list)
    for rank, (box, _) in () if is_stored or not size else all_stored_boxes(layout)[0]:
        holders[range_of(box, layout.shape)].append(rank)
    spans = [span for span in holders if span and not span[0] % unit]
    most_parts, row = max(size * width // _LEAST_BYTES, 1), math.prod(info.shape[1:])
    if row * width <= most_bytes and not row % unit:  # whole rows are the fewest boxes
        unit = max(row, 1)
    if 0 < len(spans) == len(holders) <= most_parts and not shard_table(layout).op:
        parts = [_Range(*span, holders[span], True) for span in spans]
    else:
        ranks = sorted({rank for own in holders.values() for rank in own})
        count = max(min(len(ranks), most_parts), 1)
        edges = [min(-(-size // unit) * n // count * unit, size) for n in range(count + 1)]
        parts = [_Range(*span, ranks[n::count], False) for n, span in enumerate(pairwise(edges))]
    step = max(most_bytes // width // unit, 1) * unit
    return [
        _Range(*span, *part[2:]) for part in parts for span in in_steps(part.start, part.stop, step)
    ]


class _Staged(Destination):
    """The memory into which a rank receives the slabs of one round."""

    may_overlap = False

    def __init__(self, entries: Mapping[str, Entry]) -> None:
        self._prepared = Prepared(entries)

    def bind(self, catalog: Catalog, is_kept: Callable[[str], bool]) -> Prepared:
        return self._prepared

    def current(self, fresh: Any = None) -> Prepared:
        return self._prepared


@torch.no_grad()
def for_each_slab(
    source: JobSource | Checkpoint,
    slabs: Collection[Slab],
    take: Callable[[Slab, Tensor], None],
    peers: Peers,
    memory_limit: int | None,
) -> None:
    """Call `take` on each rank with its slabs and their values, which last until it returns.

    Half of the memory limit holds slabs from other ranks, and a quarter is the plans' scratch.
    """
    own = [slab for slab in slabs if slab.rank == peers.rank and slab.is_local]

    def take_local_slabs() -> None:
        if isinstance(source, Checkpoint):
            files = FileRanges(source, memory_limit and memory_limit // 4)
            for slab in own:
                take(slab, files.read(*slab[:3]))
            return
        shards, buffer = source.tensors(), Buffer(source.device)
        for slab in own:
            layout = source.catalog[slab.name].layout
            take(slab, from_shards(shards[slab.name], layout, peers.rank, slab[1:3], buffer))

    peers.together(take_local_slabs)
    if isinstance(source, JobSource):
        room = min(_ROUND_BYTES, (memory_limit or 2**62) // 2)
        for by_rank in _rounds(source.catalog, [one for one in slabs if not one.is_local], room):
            _take_a_round(source, by_rank[peers.rank], take, peers, memory_limit)


def _rounds(catalog: Catalog, slabs: list[Slab], room: int) -> Iterator[dict[int, list[Slab]]]:
    rounds: dict[int, dict[int, list[Slab]]] = defaultdict(lambda: defaultdict(list))
    filled: dict[int, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for slab in slabs:
        size = (slab.stop - slab.start) * DTYPES[catalog[slab.name].dtype].size
        number, used = filled[slab.rank]
        number, used = (number + 1, size) if used and used + size > room else (number, used + size)
        filled[slab.rank] = number, used
        rounds[number][slab.rank].append(slab)
    return (rounds[number] for number in sorted(rounds))


def _take_a_round(
    source: JobSource,
    slabs: list[Slab],
    take: Callable[[Slab, Tensor], None],
    peers: Peers,
    memory_limit: int | None,
) -> None:
    device, flats, entries = source.device, [], dict[str, Entry]()
    if str(device) == "cpu":  # the group may serve only GPUs
        device = peers.communicator.transport.for_checks().device
    for name, start, stop, _, _ in slabs:
        info = source.catalog[name]
        flats.append(TORCH.empty((stop - start,), info.dtype, device))
        entry = entries.setdefault(name, Views([], [], info.layout.shape))
        for box, view in source_boxes(copy_of_range(start, stop), info.layout.shape):
            entry.where.append(box)
            entry.value.append(viewed(flats[-1], view))
    TransferOfParts(source, _Staged(entries), peers, memory_limit and memory_limit // 4).run()

    def take_received_slabs() -> None:
        for slab, flat in zip(slabs, flats, strict=True):
            take(slab, flat)

    peers.together(take_received_slabs)
