"""Describes a reshard to the cost model, and counts its traffic, copies and scratch memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir.calls import MoveShards
from ...ir.chunks import Chunks, count_chunks, is_aligned
from ...ir.geometry.columns import Floats, Ints, ints, total
from ...ir.geometry.dim_overlap import dim_overlap
from ...ir.kinds import IRREGULAR_KINDS, REGULAR_KINDS, Kind
from ...ir.protocol import ALIGNMENT, LARGE_PIECE_BYTES
from ...ir.steps import Staging
from .nccl import RING_KINDS
from .volume import INTER, PIECES, SENT, Volume


class Operation(NamedTuple):
    """A reshard with its chunks and staging, which is the unit that the cost model prices."""

    volume: Volume
    chunks: Chunks = ()
    input_pipelined: bool = False
    """Whether the input is scratch that holds a chunk at a time."""
    output_pipelined: bool = False
    staging: Staging = "minimal"
    kind: Kind | None = None
    """The step's kind, or None for the second half of a move with a via."""
    second_half: "Operation | None" = None
    move: MoveShards | None = None
    """The whole move's shards within the step's groups, or None until those are chosen."""

    @property
    def named_move(self) -> MoveShards:
        """The `move`, for callers that need the step's groups to have been chosen."""
        assert self.move is not None, "NCCL's prices need the step's groups"
        return self.move


Running = tuple[tuple[Operation, int], ...]
"""The operations of one phase, each with its number of tensors."""


def has_small_pieces(operation: Operation) -> bool:
    """Tell whether pieces are so small that several tensors' would share a message."""
    pieces = int(operation.volume.traffic[:, PIECES, SENT].sum()) * count_chunks(operation.chunks)
    return operation.volume.total_bytes < pieces * LARGE_PIECE_BYTES


class Share(NamedTuple):
    """What one operation adds to the traffic of a phase.

    Its bytes count `weight` times. If `packed`, its pieces share messages.
    """

    volume: Volume
    weight: float
    tensors: int
    packed: bool


def shares_of(running: Running, several_tensors: bool) -> tuple[int, tuple[Share, ...]]:
    """Return the first operation's number of rounds, and each operation's share over that many.

    The shares do not depend on the number of rounds, so all chunkings of a route reuse their sum.
    """
    rounds = count_chunks(running[0][0].chunks)
    shared = several_tensors and sum(tensors for _, tensors in running) > 1
    return rounds, tuple(
        Share(
            op.volume,
            n * rounds / count_chunks(op.chunks),
            n,
            (shared or op.volume.has_cells) and has_small_pieces(op),
        )
        for op, n in running
    )


def add_up(shares: Sequence[Share], node: Ints) -> tuple[Floats, Floats, float]:
    """Return the bytes and the messages by link, direction and rank, and the busiest node's bytes.

    A large piece is one message, and all the packed pieces for one peer make one more.
    """
    moved, large, small = np.zeros((3, 2, 2, len(node)))
    for volume, weight, tensors, packed in shares:
        ranks = np.s_[..., : volume.routing.ranks]
        moved[ranks] += volume.bytes * weight
        if packed:
            small[ranks] += volume.peers
        else:
            large[ranks] += volume.traffic[:, PIECES] * tensors
    by_node = max(np.bincount(node, way).max() for way in moved[INTER]) if moved[INTER].any() else 0
    return moved, large + np.minimum(small, len(node) - 1), by_node


def scratch_bytes(operation: Operation, several_tensors: bool) -> Ints:
    """Return an upper bound on each rank's scratch for one round, whatever the strides.

    With `several_tensors`, it allows for packing the pieces of different tensors together.
    """
    volume, chunks = operation.volume, operation.chunks
    held, wanted = (volume.elements(table, chunks) for table in (volume.input, volume.output))
    staged = _staged_elements(operation, held, wanted, several_tensors) * volume.wire.size
    scratch: Ints = staged + _accumulator_bytes(volume, wanted)
    scratch += held * (operation.input_pipelined * volume.input_dtype.size)
    scratch += wanted * (operation.output_pipelined * volume.output_dtype.size)
    if operation.staging != "minimal":
        # One all_reduce writes the step's output a phase before its second half would.
        if (last := operation.second_half) and last.output_pipelined:
            early = last.volume.elements(last.volume.output, chunks) * last.volume.output_dtype.size
            scratch[: len(early)] += early[: len(scratch)]
        if not _is_aligned(operation):
            scratch += _allocations(volume, staged) * ALIGNMENT * (scratch > 0)
    # Where dtypes differ, each allocation must start on a multiple of its element size.
    scratch += 2 * ALIGNMENT * (volume.input_dtype != volume.output_dtype)
    scratch += 2 * ALIGNMENT * several_tensors * (scratch > 0)
    return scratch


def _staged_elements(operation: Operation, held: Ints, wanted: Ints, several_tensors: bool) -> Ints:
    """Bound the elements in each rank's send and receive buffers, for one round."""
    volume, chunks = operation.volume, operation.chunks
    sent, received = volume.sent, volume.received
    aligned = [cut for cut in chunks if is_aligned(cut, (volume.input, volume.output))]
    for cut in aligned:
        sent, received = (n // cut.period * -(-cut.period // cut.parts) for n in (sent, received))
    received = np.minimum(received, wanted * volume.fan_in)

    # A shard in scratch is contiguous, so if peers get all of it, none needs packing.
    packs = not (
        operation.input_pipelined and len(aligned) == len(chunks) and _sends_whole_shards(volume)
    )
    copies = volume.fan_out if several_tensors else volume.packings * packs
    kind = None if operation.staging == "minimal" else operation.kind
    # One all_to_all takes a separate, padded copy for each peer.
    if kind in IRREGULAR_KINDS and (packs or volume.fan_out > 1 or not _is_aligned(operation)):
        copies = volume.fan_out
    staged: Ints = received + np.minimum(sent, held * copies)
    # Where both sides are packed anyway, a rank's local part joins the rest, to save two launches.
    # In an even exchange it always does.
    if kind == "all_to_all" and (operation.staging == "even" or volume.packs_both_sides):
        staged += 2 * np.minimum(np.minimum(volume.routing.kept, sent), held)
    # Any other collective works in one buffer, which also has the rank's local part.
    if kind in REGULAR_KINDS:
        staged = np.maximum(staged, np.maximum(held, wanted) * (sent + received > 0))
    return staged


def _sends_whole_shards(volume: Volume) -> bool:
    """Tell whether every piece is a rank's entire input shard, which needs no packing."""
    one_shard_each = np.bincount(volume.input.rank).max(initial=0) <= 1
    pairs = zip(volume.input.partitions, volume.output.partitions, strict=True)
    return bool(one_shard_each and volume.input_dtype == volume.wire) and not any(
        dim_overlap(a, b).splits_a or a.is_strided or b.is_strided for a, b in pairs
    )


def _accumulator_bytes(volume: Volume, wanted: Ints) -> Ints | int:
    """Return the scratch needed for sums that cannot be formed in the output itself."""
    wire, reduces = volume.wire, volume.fan_in > 1
    casts = volume.input_dtype != volume.output_dtype
    accumulator = wire.accumulator(volume.output_dtype)
    if (casts and (reduces or volume.scales)) or (reduces and accumulator != wire):
        return 2 * wanted * accumulator.size + ALIGNMENT
    if reduces and np.ptp(volume.routing.src_factor):
        return wanted * wire.size
    return 0


def _is_aligned(operation: Operation) -> bool:
    """Tell whether every piece and shard is a multiple of the alignment in size."""
    volume = operation.volume
    pairs = zip(volume.input.partitions, volume.output.partitions, strict=True)
    units = [math.gcd(a.granularity, b.granularity) for a, b in pairs]
    for cut in operation.chunks:
        shares = cut.period // cut.parts, -(-cut.period // cut.parts)
        units[cut.dim] = math.gcd(units[cut.dim], cut.period, *shares)
    return (
        math.prod(units) * min(volume.input_dtype.size, volume.output_dtype.size) % ALIGNMENT == 0
    )


def _allocations(volume: Volume, staged_bytes: Ints) -> Ints:
    """Bound the number of scratch allocations on each rank, each of which may need padding."""
    peers: Ints = volume.traffic[:, PIECES].sum(axis=(0, 1))
    shards = sum(total(t.rank, 1, len(peers)) for t in (volume.input, volume.output))
    return peers + staged_bytes // LARGE_PIECE_BYTES + shards + 2


def copied_elements(operation: Operation, collective: Kind | None, shared: bool) -> Ints:
    """Count the elements that each rank copies to pack and unpack, over all rounds.

    `collective` is the call that carries the operation, or None for messages. `shared` means that
    other tensors travel in the same call.
    """
    volume, last = operation.volume, operation.second_half or operation
    input_chunks = () if operation.input_pipelined else operation.chunks
    output_chunks = () if last.output_pipelined else operation.chunks
    kept = volume.routing.kept
    if collective is None:
        if shared and has_small_pieces(operation):
            return ints(kept + volume.sent + volume.received)
        written_chunks = () if operation.output_pipelined else operation.chunks
        return volume.copied_bytes(input_chunks, written_chunks) // volume.wire.size
    # A collective has one flat buffer on each side, which a chunk of a whole shard is not.
    move = operation.named_move
    casts = move.output_dtype != volume.wire
    if collective == "all_reduce":
        # It works in place, on a copy of the input.
        return move.held.size * (1 + (shared or casts or volume.scales or bool(output_chunks)))
    packs = shared or bool(input_chunks) or volume.packs(())
    unpacks = shared or bool(output_chunks) or casts or volume.scales or volume.unpacks(())
    if collective in RING_KINDS:
        packs = packs and collective != "all_gather"  # it copies the local shard in any case
        return kept + move.held.size * packs + move.wanted.size * unpacks
    # An all_to_all needs a separate copy for each peer, even where several want the same data.
    packs = packs or bool((kept + volume.sent > volume.elements(volume.input)).any())
    unpacks = unpacks or volume.fan_in > 1
    return ints(kept + volume.sent * packs + volume.received * unpacks)
