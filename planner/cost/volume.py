"""Counts what each rank sends, receives and copies in one reshard, without listing pairs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from ...ir.chunks import Chunks, largest_chunk
from ...ir.dtypes import DType
from ...ir.errors import LimitError
from ...ir.geometry.columns import (
    Ints,
    count_matches,
    distinct,
    equal,
    firsts,
    ints,
    key,
    largest,
    places,
    shared_keys,
    total,
)
from ...ir.geometry.dim_overlap import DimOverlap, dim_overlap
from ...ir.geometry.overlap import overlap_totals, overlapping_pairs
from ...ir.geometry.shard_table import ShardTable
from ...ir.limits import check_rank_bytes
from ...ir.routing import Routing
from ...ir.steps import Order, slowest_first, wire_dtype

# The axes of a traffic array, before the last, which is the rank.
INTRA, INTER = 0, 1
ELEMENTS, PIECES = 0, 1
SENT, RECEIVED = 0, 1
_ROWS_AT_ONCE = 2**15
# Among so few, the number of ranks bounds a rank's peers well enough.
_FEW_RANKS = 8
_MOST_PIECES_TO_LIST = 2**20


def traffic(routing: Routing) -> Ints:
    """Count the elements and pieces that each rank sends and receives, on each kind of link.

    The result is indexed by link, measure, direction and rank, with the constants above. First,
    every destination is counted as if it read round-robin from its whole group, which can be summed
    dim by dim. The few that read from their rank or node are then listed, and the counts corrected.
    """
    flow = np.zeros((2, 2, 2, routing.ranks), np.int64)
    anywhere = flow[INTER if routing.spans_nodes else INTRA]
    dsts, (charged_to, elements), (senders, sent) = _served_nearby(routing)
    _add_served_anywhere(anywhere, routing)
    _add_pairs(anywhere, routing, charged_to, dsts, -elements)
    if routing.spans_nodes:
        inside = routing.node[routing.src_rank[senders]] == routing.node[routing.dst_rank[dsts]]
        for link, chosen in ((INTRA, inside & (sent > 0)), (INTER, ~inside)):
            _add_pairs(flow[link], routing, senders[chosen], dsts[chosen], sent[chosen])
    return flow


def traffic_between(routing: Routing, side_of: Ints, sides: int) -> Ints:
    """Return a matrix of the elements sent between sets of ranks, such as nodes.

    `side_of` gives each rank's set, as a number below `sides`.
    """
    matrix, receiving = np.zeros((sides, sides), np.int64), side_of[routing.dst_rank]
    for srcs, src_keys, dst_keys in _by_replica_count(routing):
        sending = side_of[routing.src_rank[srcs]]
        senders = distinct(sending)
        for some in np.array_split(
            senders, -(-len(senders) * len(receiving) // _ROWS_AT_ONCE) or 1
        ):
            side, dst = some.repeat(len(receiving)), np.tile(np.arange(len(receiving)), len(some))
            chosen = np.isin(sending, some)
            elements, _ = overlap_totals(
                *(routing.target, routing.dst_row[dst], dst_keys[dst] * sides + side),
                *(
                    routing.source,
                    routing.src_row[srcs[chosen]],
                    (src_keys * sides + sending)[chosen],
                ),
            )
            np.add.at(matrix, (side, receiving[dst]), elements)
    dsts, *ways = _served_nearby(routing)
    for sign, (srcs, elements) in zip((-1, 1), ways, strict=True):
        np.add.at(matrix, (side_of[routing.src_rank[srcs]], receiving[dsts]), sign * elements)
    return matrix


def _count_peers(routing: Routing) -> Ints:
    """Count each rank's peers by link, direction and rank, by listing every piece."""
    srcs = routing.first_replica[routing.sender_counts > 0]
    found, dsts, _ = overlapping_pairs(
        *(routing.source, routing.src_row[srcs], routing.src_key[srcs]),
        *(routing.target, routing.dst_row, routing.dst_key),
    )
    replica_sets, receivers = routing.src_replica_set[srcs[found]], routing.dst_rank[dsts]
    owned = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(replica_sets * routing.ranks + receivers, owned) == 0
    pairs = np.array([routing.src_rank[routing.sender(replica_sets, dsts)], receivers])[:, lacks]
    pairs = pairs[:, firsts(key(*pairs))]
    link = np.where(routing.node[pairs[0]] == routing.node[pairs[1]], INTRA, INTER)
    counts = np.zeros((2, 2, routing.ranks), np.int64)
    for direction in (SENT, RECEIVED):
        np.add.at(counts[:, direction], (link, pairs[direction]), 1)
    return counts


def _served_nearby(routing: Routing) -> tuple[Ints, tuple[Ints, Ints], tuple[Ints, Ints]]:
    """List the reads that stay on the destination's rank or node.

    Returns the destinations, the (senders, elements) that round-robin counted for them, and the
    (senders, elements) that are really sent.
    """
    if not routing.spans_nodes:
        srcs, dsts, elements = routing.local_overlaps
        sent = routing.sender_counts[routing.src_replica_set[srcs]] > 0
        srcs, dsts, elements = srcs[sent], dsts[sent], elements[sent]
        charged = routing.sender_anywhere(routing.src_replica_set[srcs], dsts)
        return dsts, (charged, elements), (srcs, np.zeros(len(srcs), np.int64))
    replica_sets, dsts, elements = _on_the_same_node(routing)
    owned = routing.src_replica_set * routing.ranks + routing.src_rank
    lacks = count_matches(replica_sets * routing.ranks + routing.dst_rank[dsts], owned) == 0
    charged, senders = (
        routing.sender_anywhere(replica_sets, dsts),
        routing.sender(replica_sets, dsts),
    )
    return dsts, (charged, elements), (senders, elements * lacks)


def _by_replica_count(routing: Routing) -> Iterator[tuple[Ints, Ints, Ints]]:
    """Group the senders by their number of replicas.

    Yields each group with keys for it and for the destinations. A destination reads the senders
    whose key equals its key.
    """
    if not routing.has_replicas:
        yield routing.senders, routing.src_key[routing.senders], routing.dst_key
        return
    replica_sets = routing.src_replica_set[routing.senders]
    replica, replicas = places(replica_sets), routing.sender_counts[replica_sets]
    for count in distinct(replicas).tolist():
        srcs = routing.senders[replicas == count]
        src_keys, dst_keys = routing.src_key[srcs], routing.dst_key
        if count > 1:
            src_keys = src_keys * count + replica[replicas == count]
            dst_keys = dst_keys * count + routing.dst_turn % count
        yield srcs, src_keys, dst_keys


def _add_served_anywhere(flow: Ints, routing: Routing) -> None:
    """Add the traffic to `flow` as if no destination preferred replicas on its rank or node."""
    for measure, amounts in enumerate(routing.available):
        np.add.at(flow[measure, RECEIVED], routing.dst_rank, amounts)
    for srcs, src_keys, dst_keys in _by_replica_count(routing):
        totals = overlap_totals(
            *(routing.source, routing.src_row[srcs], src_keys),
            *(routing.target, routing.dst_row, dst_keys),
        )
        for measure, amounts in enumerate(totals):
            np.add.at(flow[measure, SENT], routing.src_rank[srcs], amounts)


def _on_the_same_node(routing: Routing) -> tuple[Ints, Ints, Ints]:
    """List each replica set and destination that overlap and share a node, with the elements."""
    src_node = routing.node[routing.src_rank]
    srcs = firsts(key(routing.src_replica_set, src_node))
    srcs = srcs[routing.sender_counts[routing.src_replica_set[srcs]] > 0]
    src_keys, dst_keys = shared_keys(
        [routing.src_key[srcs], src_node[srcs]], [routing.dst_key, routing.node[routing.dst_rank]]
    )
    left, dsts, elements = overlapping_pairs(
        routing.source, routing.src_row[srcs], src_keys, routing.target, routing.dst_row, dst_keys
    )
    return routing.src_replica_set[srcs[left]], dsts, elements


def _add_pairs(flow: Ints, routing: Routing, srcs: Ints, dsts: Ints, elements: Ints) -> None:
    """Add the elements and pieces of some pairs of shards. Negative elements take a piece away."""
    pieces = np.sign(elements)
    for direction, ranks in ((SENT, routing.src_rank[srcs]), (RECEIVED, routing.dst_rank[dsts])):
        np.add.at(flow[ELEMENTS, direction], ranks, elements)
        np.add.at(flow[PIECES, direction], ranks, pieces)


class Volume:
    """The elements and bytes that each rank sends, receives and copies in one reshard.

    `wire` is the dtype in which data is sent. An `adjoint` uses its routing in reverse.
    """

    def __init__(
        self,
        routing: Routing,
        input_dtype: DType,
        output_dtype: DType,
        adjoint: bool = False,
        order: Order = "C",
    ) -> None:
        self.routing, self.adjoint, self.order = routing, adjoint, order
        self.input_dtype, self.output_dtype = input_dtype, output_dtype
        self.wire = wire_dtype(routing, input_dtype, output_dtype, adjoint)
        self.input, self.output = routing.source, routing.target
        self.traffic = traffic(routing)
        if adjoint:
            self.input, self.output = self.output, self.input
            self.traffic = self.traffic[:, :, ::-1]
        self.sent, self.received = self.traffic[INTRA, ELEMENTS] + self.traffic[INTER, ELEMENTS]
        self.busiest_bytes = max(largest(self.sent), largest(self.received)) * self.wire.size
        check_rank_bytes(self.busiest_bytes)
        self.total_bytes = int(self.sent.sum()) * self.wire.size
        self.scales = not equal(routing.src_factor, 1)

    @cached_property
    def bytes(self) -> Ints:
        """The bytes by link, direction and rank."""
        return self.traffic[:, ELEMENTS] * self.wire.size

    @property
    def has_cells(self) -> bool:
        """Whether shards are cut into cells, as halos are, so that a peer gets many pieces."""
        return bool(self.input.cells or self.output.cells)

    @cached_property
    def peers(self) -> Ints:
        """An upper bound on each rank's peers, by link, direction and rank."""
        routing, pieces = self.routing, self.traffic[:, PIECES]
        can_list = pieces[:, SENT].sum() <= _MOST_PIECES_TO_LIST
        if self.has_cells and routing.ranks > _FEW_RANKS and can_list:
            with suppress(LimitError):
                return _count_peers(routing)[:, :: -1 if self.adjoint else 1]
        return pieces

    @property
    def fan_in(self) -> int:
        """The most values that are combined into one output element."""
        return self.routing.fan_out if self.adjoint else self.routing.fan_in

    @property
    def fan_out(self) -> int:
        """The most output elements that one input element goes into."""
        return self.routing.fan_in if self.adjoint else self.routing.fan_out

    @property
    def is_identity(self) -> bool:
        """Whether every rank already holds exactly what it should, so nothing need be done."""
        return not self.total_bytes and self.routing.is_identity

    def elements(self, table: ShardTable, chunks: Chunks = ()) -> Ints:
        """Count each rank's elements of the input or the output, or bound them for one chunk."""
        size = largest_chunk(table, chunks) if chunks else table.size
        return total(table.rank, size, self.routing.ranks)

    @cached_property
    def packings(self) -> int:
        """The most times that an element is packed. Peers that want the same data share a copy."""
        ranks = self.routing.dst_rank, self.routing.src_rank
        one_shard_each = all(largest(np.bincount(side)) <= 1 for side in ranks)
        return 1 if one_shard_each and not self.adjoint else self.fan_out

    @cached_property
    def packs_both_sides(self) -> bool:
        """Whether even contiguous tensors must be both packed and unpacked."""
        return not any(side.is_contiguous(()) for side in self._cuts)

    @cached_property
    def _cuts(self) -> tuple["_Cuts", "_Cuts"]:
        """How the pieces cut the shards of the input, and those of the output."""
        source, target = self.routing.source, self.routing.target
        matrices = list(map(dim_overlap, source.partitions, target.partitions))
        held = _Cuts(source, target, matrices, [matrix.splits_a for matrix in matrices], self.order)
        wanted = _Cuts(
            target, source, matrices, [matrix.splits_b for matrix in matrices], self.order
        )
        return (wanted, held) if self.adjoint else (held, wanted)

    @cached_property
    def _packed(self) -> Ints:
        """The elements that each rank copies into send buffers, if packing is needed."""
        return ints(np.minimum(self.sent, self.elements(self.input) * self.packings))

    def packs(self, chunks: Chunks) -> bool:
        """Tell whether pieces must be copied out of a contiguous input before they travel."""
        return self.input_dtype != self.wire or not self._cuts[0].is_contiguous(chunks)

    def unpacks(self, chunks: Chunks) -> bool:
        """Tell whether pieces must be received into scratch, even for a contiguous output."""
        return not self._cuts[1].is_contiguous(chunks)

    def copied_bytes(self, input_chunks: Chunks, output_chunks: Chunks) -> Ints:
        """Count the bytes that each rank copies: what it keeps, packs, unpacks and sums.

        The arguments say how the input and the output are chunked. Pass () for a pipelined buffer.
        """
        copied = self.routing.kept
        if self.packs(input_chunks):
            copied = copied + self._packed
        computes = self.scales or self.fan_in > 1 or self.output_dtype != self.wire
        if computes or self.unpacks(output_chunks):
            copied = copied + self.received
        if self.output.op is not None and self.input.summands < self.output.summands:
            copied = np.maximum(copied, self.elements(self.output))  # gaps are filled
        return copied * self.wire.size


class _Cuts:
    """Describes how the layout `other` cuts `shards` into pieces, to tell if those are contiguous.

    `splits` says, for each dim, whether any shard is cut along it.
    """

    def __init__(
        self,
        shards: ShardTable,
        other: ShardTable,
        matrices: list[DimOverlap],
        splits: list[bool],
        order: Order,
    ) -> None:
        self._matrices = matrices
        dims = slowest_first(len(matrices), order)
        wide = (place for place, dim in enumerate(dims) if shards.partitions[dim].largest > 1)
        self._inner = dims[next(wide, len(dims)) + 1 :]
        """The dims that vary faster in memory than the leading one."""
        self._scattered = any(
            split and (dim in self._inner or other.partitions[dim].is_strided)
            for dim, split in enumerate(splits)
        )

    def is_contiguous(self, chunks: Chunks) -> bool:
        """Tell whether each piece of each chunk is contiguous in a contiguous shard."""
        return not self._scattered and all(
            cut.dim not in self._inner and self._matrices[cut.dim].longest <= cut.period
            for cut in chunks
        )
