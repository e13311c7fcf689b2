"""What a rank copies around an NCCL call, as the emitters pack and unpack."""

from ...ir.geometry.columns import Ints, ints
from ...ir.kinds import Kind
from .memory import Operation, has_small_pieces
from .nccl import RING_KINDS


def copied_elements(operation: Operation, collective: Kind | None, shared: bool) -> Ints:
    """Count what each rank copies over all rounds. If `shared`, other tensors are in the call."""
    volume, last = operation.volume, operation.second_half or operation
    input_chunks = () if operation.input_pipelined else operation.chunks
    output_chunks = () if last.output_pipelined else operation.chunks
    kept = volume.routing.kept
    if collective is None:
        if shared and has_small_pieces(operation):
            return ints(kept + volume.sent + volume.received)
        own_chunks = () if operation.output_pipelined else operation.chunks
        return volume.copied_bytes(input_chunks, own_chunks) // volume.wire.size
    # A collective has one flat buffer on each side, which a chunk of a whole shard is not.
    move = operation.named_move
    casts = move.output_dtype != volume.wire
    if collective == "all_reduce":
        # It works in place, on a copy of the input.
        return move.held.size * (1 + (shared or casts or volume.scales or bool(output_chunks)))
    packs = shared or bool(input_chunks) or volume.packs(())
    unpacks = shared or bool(output_chunks) or casts or volume.scales or volume.unpacks(())
    if collective in RING_KINDS:
        packs = packs and collective != "all_gather"  # which copies its own part in any case
        return kept + move.held.size * packs + move.wanted.size * unpacks
    # Each peer's pieces are a part of their own, even where several want the same.
    packs = packs or bool((kept + volume.sent > volume.elements(volume.input)).any())
    unpacks = unpacks or volume.fan_in > 1
    return ints(kept + volume.sent * packs + volume.received * unpacks)
