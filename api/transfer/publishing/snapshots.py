"""The copies of a publisher's tensors that subscribers read, and where each shard lies in them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...executor import Communicator
from ...executor.arrays.torch import TORCH, torch_dtype
from ...executor.lowering.reads import Read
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
from .messages import Endpoint, Offer, TensorGroup, Transport

_ALIGNMENT = 64


def make_offer(
    source: JobSource, ranks: int, transport: Transport, casts: CheckedCasts, *, is_zero_copy: bool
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
        ranks=ranks,
        transport=transport,
        is_zero_copy=is_zero_copy,
        tensors=tensors,
        ties=source.catalog.ties,
        is_as_saved=source.held.is_as_saved,
    )


class Snapshots:
    """The versions that one rank holds, each in a slot. Without a copy, they are live tensors."""

    def __init__(self, source: JobSource, offer: Offer, communicator: Communicator) -> None:
        self._source, self._offer, self._communicator = source, offer, communicator
        self._format = SnapshotFormat(offer)
        self._blocks: dict[int, Tensor] = {}
        self.slots: dict[int, dict[int, list[Tensor]]] = {}
        """The shards of each version, by their tensors' numbers."""
        travels = {name: group.layout for group in offer.tensors for name in group.names}
        self._names = list(travels)
        self._partial = {n: info for n, info in source.held.items() if shard_table(info.layout).op}
        ends = {name: (info.layout, travels[name]) for name, info in self._partial.items()}
        dtypes = {name: info.dtype for name, info in self._partial.items()}
        self._reduction = plan_many(ends, dtypes) if ends else None

    @torch.no_grad()
    def fill(self, slot: int, shards: dict[str, list[Tensor]]) -> None:
        """Put the source's shards in a slot, and wait for the device. All ranks call this."""
        if self._offer.is_zero_copy:
            self.slots[slot] = {number: shards[name] for number, name in enumerate(self._names)}
        else:
            if slot not in self.slots:
                self._allocate(slot)
            self._copy(shards, dict(zip(self._names, self.slots[slot].values(), strict=True)))
        devices = {shard.device for own in shards.values() for shard in own if not shard.is_cpu}
        for device in devices:
            torch.get_device_module(device).synchronize(device)

    def _copy(self, shards: dict[str, list[Tensor]], out: dict[str, list[Tensor]]) -> None:
        if self._reduction:
            summands = {name: shards[name][0] for name in self._partial if shards[name]}
            sums = reduced_among_ranks(self._reduction, summands, self._communicator)
            shards = shards | {name: [reduced] for name, reduced in sums.items()}
        if transform := self._source.transform:
            transform.run(shards, out)
        for name in shards.keys() - (transform.results if transform else ()):
            for target, shard in zip(out[name], shards[name], strict=True):
                target.copy_(shard)

    @torch.inference_mode(False)
    def _allocate(self, slot: int) -> None:
        """Take a slot's memory. gloo sends from the host, and NIXL serves any device."""
        rank, number = self._communicator.rank, 0
        device: Any = self._source.device if self._offer.transport == "nixl" else "cpu"
        block = TORCH.empty((int(self._format.block_bytes[rank]),), "uint8", device)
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
        self._blocks[slot], self.slots[slot] = block, views

    def memories(self, slot: int) -> list[Tensor]:
        """Return what an endpoint lists: the block of every slot, or else the live shards."""
        if self._offer.is_zero_copy:
            return [shard for own in self.slots[slot].values() for shard in own]
        return [self._blocks[number] for number in sorted(self._blocks)]

    def clear(self) -> None:
        self.slots.clear()
        self._blocks.clear()


class SnapshotFormat:
    """Lays a rank's shards out in one block of memory, so that any job can work out addresses.

    A block has the offer's tensors in their order, and within a tensor its shards. The tensors of
    a group lie back to back, so small ones can be read together.
    """

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        counts = ints([len(group.names) for group in offer.tensors])
        self._kind = np.arange(len(counts)).repeat(counts)
        self._place = places(self._kind)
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
        unit = 1 if offer.is_zero_copy else _ALIGNMENT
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

    def addresses(self, endpoints: Sequence[Endpoint], slot: int, read: Read) -> Ints:
        """Return the address of the shard of each piece and tensor of a read."""
        peers = read.pieces.peer
        offsets = self.offsets(read.tensors, peers, read.pieces.shard)
        if not self._offer.is_zero_copy:
            return offsets + ints([endpoints[p].addresses[slot] for p in peers.tolist()])[:, None]
        rows = zip(peers.tolist(), offsets.tolist(), strict=True)
        return ints([[endpoints[peer].addresses[n] for n in own] for peer, own in rows])
