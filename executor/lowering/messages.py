"""Emits steps as point-to-point messages, which can carry any step."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby

from ...ir.protocol import LARGE_PIECE_BYTES
from .emitter import Emitter
from .program import Batch, Message, View

# NCCL has hung on 24,000 operations in one batch, and not on 8,000.
_PEERS_PER_BATCH, _MESSAGES_PER_PEER = 256, 8


def emit_messages(emitter: Emitter) -> list[Message]:
    """Emit a message for each large piece, and one packed message for each peer's small pieces."""
    messages, rank, size = [], emitter.rank, emitter.staging.dtype.size
    for peer, incoming in sorted(emitter.receives.items()):
        if peer != rank:
            for numbers in _by_message([piece.result.target for piece in incoming], size):
                flat = emitter.receive_buffer([incoming[n] for n in numbers])
                messages.append(Message(peer, flat, sends=False))
    emitter.combine()
    packed = cache(emitter.packed)  # peers that get the same pieces share one copy
    for peer, outgoing in sorted(emitter.sends.items()):
        if peer != rank:
            for numbers in _by_message([piece.view for piece in outgoing], size):
                flat = packed(tuple(outgoing[n]._replace(factor=1) for n in numbers))
                messages.append(Message(peer, flat, sends=True))
    return messages


def _by_message(views: Sequence[View], element_bytes: int) -> list[list[int]]:
    """Group pieces by the message that carries them. Sizes alone decide, so both ends agree."""
    is_large = [view.size * element_bytes >= LARGE_PIECE_BYTES for view in views]
    large = [[number] for number, alone in enumerate(is_large) if alone]
    small = [number for number, alone in enumerate(is_large) if not alone]
    return [*large, small] if small else large


def in_batches(
    messages: Sequence[Message], group: int, rank: int, place: Mapping[int, int]
) -> list[Batch]:
    """Split messages into batches, so that a send and its receive are in matching batches.

    All ranks post their batches in the same order. `place` gives the index of each rank that may
    send messages on the group.
    """
    posted: Counter[tuple[int, bool]] = Counter()
    placed = []
    for message in messages:
        peer, _, sends = message
        # At each distance, every rank has a different peer.
        distance = (place[peer] - place[rank]) * (1 if sends else -1) % len(place)
        turn = posted[peer, sends]
        posted[peer, sends] += 1
        batch = turn // _MESSAGES_PER_PEER, distance // _PEERS_PER_BATCH
        placed.append((batch, sends, turn, distance, message))
    batches = groupby(sorted(placed), lambda entry: entry[0])
    return [Batch(group, tuple(entry[-1] for entry in batch)) for _, batch in batches]
