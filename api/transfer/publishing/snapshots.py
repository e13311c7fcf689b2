"""Lays a rank's shards out in one block of memory, so that any job can work out their addresses."""

from collections.abc import Sequence

import numpy as np

from ...executor.lowering.reads import Read
from ...ir.dtypes import DTYPES
from ...ir.geometry.columns import Ints, in_order, ints, places, total
from ...ir.layout.layout import shard_table
from .messages import Endpoint, Offer

_ALIGNMENT = 64


class SnapshotFormat:
    """A block has the offer's tensors in their order, and within a tensor its shards.

    Tensors that are alike lie back to back, so small ones can be read together.
    """

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        counts = ints([len(alike.names) for alike in offer.tensors])
        self._kind = np.arange(len(counts)).repeat(counts)
        self._place = places(self._kind)
        tables = [shard_table(alike.layout) for alike in offer.tensors]
        widths = [DTYPES[alike.dtype].size for alike in offer.tensors]
        # A rank that lends its shards lists them one by one, so each counts as one unit.
        self._sizes = [
            np.ones_like(table.size) if offer.lends else table.size * width
            for table, width in zip(tables, widths, strict=True)
        ]
        self._tables = tables
        pairs = zip(tables, self._sizes, strict=True)
        self._each = np.array([total(table.rank, size, offer.ranks) for table, size in pairs])
        unit = 1 if offer.lends else _ALIGNMENT
        lengths = -(-self._each * counts[:, None] // unit) * unit
        self._starts = lengths.cumsum(axis=0) - lengths
        self.block_bytes: Ints = lengths.sum(axis=0)
        """The size of each rank's block."""

    def offsets(self, tensors: Ints, ranks: Ints, shards: Ints) -> Ints:
        """Return where each rank's shard lies, for each of some tensors that are alike."""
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
        if not self._offer.lends:
            return offsets + ints([endpoints[p].addresses[slot] for p in peers.tolist()])[:, None]
        rows = zip(peers.tolist(), offsets.tolist(), strict=True)
        return ints([[endpoints[peer].addresses[n] for n in own] for peer, own in rows])
