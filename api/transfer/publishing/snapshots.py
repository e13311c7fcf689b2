"""The copies of a publisher's tensors that subscribers read, and where each shard lies in them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...executor import Communicator, copy_all
from ...executor.arrays.torch import TORCH, torch_dtype
from ...executor.lowering.reads import Read
from ...executor.readers.nixl import shareable_memory
from ...executor.readers.reader import host_memory
from ...ir.dtypes import DTYPES
from ...ir.errors import ShardplanError, brief
from ...ir.geometry.columns import Ints, in_order, ints, places, total
from ...ir.layout.layout import placements_of, shard_table, with_partial
from ...ir.layout.placements import Replicate
from ...planner import plan_many
from ..casts import CheckedCasts, chosen_dtypes
from ..catalog import TensorInfo
from ..peers import reduced_among_ranks
from ..sources import JobSource
from .deltas import History
from .messages import Endpoint, Offer, Pinned, TensorGroup

ALIGNMENT = 64
# A GPU casts so many bytes at a time into a buffer, which is then downloaded at once.
_DOWNLOAD_BYTES = 2**26


def make_offer(
    source: JobSource, casts: CheckedCasts, *, is_zero_copy: bool, **fields: Any
) -> Offer:
    """Decide how each tensor travels. Floats are cast as told, and a partial tensor is reduced."""
    groups: dict[tuple[TensorInfo, str | None], list[str]] = defaultdict(list)
    computed = source.transform.results if source.transform else ()
    dtypes = chosen_dtypes(casts, source.held, source.buffers)
    for name, held in source.catalog.items():
        layout = held.layout
        if shard_table(layout).op:
            layout = with_partial(layout, (Replicate(),) * len(placements_of(layout)))
        travels = held._replace(
            layout=layout, dtype=held.dtype if name in computed else dtypes.get(name, held.dtype)
        )
        if is_zero_copy and (travels != held or name in computed):
            raise ShardplanError(
                f"Tensor {brief(name)} must be cast, quantised or reduced, which takes a "
                "snapshot; leave out copy=False."
            )
        is_narrowed = DTYPES[travels.dtype].size < DTYPES[held.dtype].size
        groups[travels, held.dtype if is_narrowed else None].append(name)
    tensors = tuple(
        TensorGroup(
            layout=layout,
            dtype=dtype,
            unsplit=unsplit,
            is_value=is_value,
            narrowed_from=narrowed_from,
            names=tuple(names),
            positions=tuple(source.catalog.numbers[name] for name in names),
        )
        for ((layout, dtype, unsplit, is_value), narrowed_from), names in groups.items()
    )
    return Offer(
        is_zero_copy=is_zero_copy,
        tensors=tensors,
        ties=source.catalog.ties,
        is_as_saved=source.held.is_as_saved,
        **fields,
    )


class Snapshots:
    """The versions that one rank holds, each in a slot. Without a copy, they are live tensors."""

    def __init__(self, source: JobSource, offer: Offer, communicator: Communicator) -> None:
        self._source, self._offer, self._communicator = source, offer, communicator
        self._format = SnapshotFormat(offer)
        self._blocks: dict[int, Tensor] = {}
        self.slots: dict[int, dict[int, list[Tensor]]] = {}
        """The shards of each version, by their tensors' numbers."""
        self.device = torch.device(source.device if offer.is_on_a_gpu else "cpu")
        self.history = History() if offer.has_deltas else None
        travels = {name: group.layout for group in offer.tensors for name in group.names}
        self._names = list(travels)
        self._partial = {n: info for n, info in source.held.items() if shard_table(info.layout).op}
        ends = {name: (info.layout, travels[name]) for name, info in self._partial.items()}
        dtypes = {name: info.dtype for name, info in self._partial.items()}
        self._reduction = plan_many(ends, dtypes) if ends else None

    @torch.no_grad()
    def fill(self, new: Pinned, last: Pinned | None, shards: dict[str, list[Tensor]]) -> None:
        """Put the source's shards in a slot, and wait for the device. All ranks call this."""
        if self._offer.is_zero_copy:
            self.slots[new.slot] = {number: shards[name] for number, name in enumerate(self._names)}
        else:
            if self.history:
                self.history.stamps()  # the last comparison may still be reading this slot
            if new.slot not in self.slots:
                self._allocate(new.slot)
            self._copy(shards, new.slot)
        synchronize({shard.device for own in shards.values() for shard in own})
        if self.history:
            self.history.add(
                new.serial, self.slots[last.slot] if last else None, self.slots[new.slot]
            )

    def _copy(self, shards: dict[str, list[Tensor]], slot: int) -> None:
        out = dict(zip(self._names, self.slots[slot].values(), strict=True))
        if self._reduction:
            summands = {name: shards[name][0] for name in self._partial if shards[name]}
            sums = reduced_among_ranks(self._reduction, summands, self._communicator)
            shards = shards | {name: [reduced] for name, reduced in sums.items()}
        if transform := self._source.transform:
            transform.run(shards, out)
        copied = (name for name in out if not (transform and name in transform.results))
        pairs = [
            pair
            for name in {id(out[name]): name for name in copied}.values()
            for pair in zip(out[name], shards[name], strict=True)
        ]
        for (is_download, _), run in groupby(
            pairs, lambda p: (p[0].is_cpu > p[1].is_cpu, p[1].device)
        ):
            own = [pair for pair in run if pair[0].numel()]
            if is_download:
                _download(own, self._blocks[slot])
            elif own:
                copy_all(TORCH, *map(list, zip(*own, strict=True)))

    @torch.inference_mode(False)
    def _allocate(self, slot: int) -> None:
        rank, number = self._communicator.rank, 0
        size = int(self._format.block_bytes[rank])
        if self._offer.is_on_a_gpu:
            block = shareable_memory(size, self.device)
        else:
            block = host_memory(size, self._source.device)
        views: dict[int, list[Tensor]] = {n: [] for n in range(len(self._names))}
        for group in self._offer.tensors:
            shapes, dtype = shard_table(group.layout).shapes_of(rank), torch_dtype(group.dtype)
            tensors = number + np.arange(len(group.names))
            number += len(tensors)
            offsets = self._format.offsets(
                tensors, np.full(len(shapes), rank), np.arange(len(shapes))
            )
            for shape, starts in zip(shapes, offsets, strict=True):
                for tensor, start in zip(tensors.tolist(), starts.tolist(), strict=True):
                    flat = block.narrow(0, start, math.prod(shape) * dtype.itemsize)
                    views[tensor].append(flat.view(dtype).view(shape))
        self._blocks[slot] = block
        self.slots[slot] = {n: views[first] for n, first in enumerate(self._format.stored_as)}

    def memories(self, slot: int) -> list[Tensor]:
        """Return what an endpoint lists: a slot's block, or else the live shards."""
        if self._offer.is_zero_copy:
            return [shard for own in self.slots[slot].values() for shard in own]
        return [self._blocks[slot]]

    def size(self, slot: int) -> int:
        return sum(memory.nbytes for memory in self.memories(slot))

    def clear(self) -> None:
        if self.history:
            self.history.close()
        self.slots.clear()
        self._blocks.clear()


def synchronize(devices: Iterable[torch.device]) -> None:
    for device in devices:
        if device.type != "cpu":
            torch.get_device_module(device).synchronize(device)


def pack(views: Sequence[Tensor], flat: Tensor) -> None:
    """Fill a flat tensor with some views, back to back."""
    parts = flat.split([view.numel() for view in views])
    targets = [part.view(view.shape) for part, view in zip(parts, views, strict=True)]
    copy_all(TORCH, targets, list(views))


def _download(pairs: Sequence[tuple[Tensor, Tensor]], block: Tensor) -> None:
    """Cast shards on their GPU, and copy them into a block. The host does not wait."""
    runs: list[list[tuple[Tensor, Tensor]]] = []
    first = stop = -1
    for target, shard in pairs:
        start = target.data_ptr()
        if start != stop or target.dtype != runs[-1][0][0].dtype or stop - first >= _DOWNLOAD_BYTES:
            runs.append([])
            first = start
        runs[-1].append((target, shard))
        stop = start + target.nbytes
    for run in runs:
        (target, shard), shards = run[0], [shard for _, shard in run]
        buffer = torch.empty(sum(map(torch.numel, shards)), dtype=target.dtype, device=shard.device)
        pack(shards, buffer)
        start = target.data_ptr() - block.data_ptr()
        block[start : start + buffer.nbytes].copy_(buffer.view(torch.uint8), non_blocking=True)


class SnapshotFormat:
    """Lays a rank's shards out in one block of memory, so that any job can work out addresses.

    A block has the offer's tensors in their order, and within a tensor its shards. The tensors of
    a group lie back to back, and a tied weight lies there once.
    """

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        counts = ints([len(group.names) for group in offer.tensors])
        self._kind = np.arange(len(counts)).repeat(counts)
        names = [name for group in offer.tensors for name in group.names]
        ties = {name: tie for tie in (() if offer.is_zero_copy else offer.ties) for name in tie}
        firsts: dict[object, int] = {}
        keys = zip(self._kind.tolist(), (ties.get(name, name) for name in names), strict=True)
        self.stored_as = [firsts.setdefault(key, number) for number, key in enumerate(keys)]
        """For each tensor, the first one that has the same memory."""
        stored = ints(list(firsts.values()))
        self._place = places(self._kind[stored])[stored.searchsorted(self.stored_as)]
        counts = total(self._kind[stored], 1, len(counts))
        tables = [shard_table(group.layout) for group in offer.tensors]
        widths = [DTYPES[group.dtype].size for group in offer.tensors]
        # Without a copy, an endpoint lists the shards one by one, so each counts as one unit.
        self._sizes = [
            np.ones_like(table.size) if offer.is_zero_copy else table.size * width
            for table, width in zip(tables, widths, strict=True)
        ]
        self._tables = tables
        pairs = zip(tables, self._sizes, strict=True)
        self._each = np.array([total(table.rank, size, offer.ranks) for table, size in pairs])
        unit = 1 if offer.is_zero_copy else ALIGNMENT
        lengths = -(-self._each * counts[:, None] // unit) * unit
        self._starts = lengths.cumsum(axis=0) - lengths
        self.block_bytes: Ints = lengths.sum(axis=0)
        """The size of each rank's block."""

    def offsets(self, tensors: Ints, ranks: Ints, shards: Ints) -> Ints:
        """Return where each rank's shard lies, for each of some tensors of one group."""
        kind = int(self._kind[tensors[0]])
        owner, size = self._tables[kind].rank, self._sizes[kind]
        order = in_order(owner)
        before, first = size[order].cumsum() - size[order], owner[order].searchsorted(ranks)
        start = self._starts[kind, ranks] + before[first + shards] - before[first]
        return ints(start[:, None] + self._each[kind, ranks][:, None] * self._place[tensors])

    def addresses(self, endpoints: Mapping[int, Endpoint], read: Read) -> Ints:
        """Return the address of the first element of each piece and tensor of a read."""
        peers, skipped = read.pieces.peer.tolist(), read.pieces.offset * read.dtype.size
        offsets = self.offsets(read.tensors, read.pieces.peer, read.pieces.shard)
        if self._offer.is_zero_copy:
            rows = zip(peers, offsets.tolist(), strict=True)
            shards = ints([[endpoints[peer].addresses[n] for n in own] for peer, own in rows])
        else:
            shards = offsets + ints([endpoints[peer].addresses[0] for peer in peers])[:, None]
        return shards + skipped[:, None]
