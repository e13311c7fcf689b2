"""The emitter of an irregular exchange as one all_to_all with uneven splits."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

from ...ir.protocol import ALIGNMENT
from .capabilities import Capabilities
from .emitter import (
    Emitter,
    Incoming,
    Outgoing,
    as_flat,
    in_the_input,
    in_the_output,
    incoming_size,
)
from .memory_plan import Temporary, round_up
from .program import Collective, View


def emit_all_to_all(
    emitter: Emitter, group: int, capabilities: Capabilities, *, least_scratch: bool
) -> Collective:
    """Emit one all_to_all for these pieces. Every member calls it, even with nothing to send.

    A rank's own part goes through the call where that lets one strided copy pack or unpack
    everything. If `least_scratch`, it does so only where that takes no more scratch.
    """
    members, rank = capabilities.groups[group], emitter.rank
    splits = _SplitFormat(emitter.staging, capabilities)
    outgoing = [emitter.sends[member] for member in members]
    incoming = [emitter.receives[member] for member in members]

    own = members.index(rank)
    sizes = [sum(piece.view.size for piece in pieces) for pieces in outgoing]
    kept = sizes[own]
    sent, received = sum(sizes) - kept, sum(map(incoming_size, incoming)) - kept
    packs = splits.in_place(outgoing, in_the_input) is None
    unpacks = splits.in_place(incoming, in_the_output) is None
    # Staging the own part too must stay within the plan's scratch, which counts all that is sent
    # and received as staged. A side that is used in place leaves its share to the own part.
    if packs and unpacks:
        own_travels = kept <= sent and not least_scratch
    else:
        own_travels = kept <= received if packs else kept <= sent or not unpacks
    is_in_place = any(result.target == result.terms[term] for result, term, _ in incoming[own])
    own_travels = own_travels and not (capabilities.takes_offsets or is_in_place)
    if not own_travels:
        outgoing[own], incoming[own], sizes[own] = [], [], 0

    source = splits.in_place(outgoing, in_the_input)
    if source is None:
        source = splits.staged(sizes)
        for pieces, part in zip(outgoing, source.parts(), strict=True):
            emitter.pack(pieces, part)
    target = splits.in_place(incoming, in_the_output)
    target = target or splits.staged(list(map(incoming_size, incoming)))
    for arriving, part in zip(incoming, target.parts(), strict=True):
        emitter.land(arriving, part)
    emitter.combine(own_travels)
    return Collective(
        "all_to_all",
        group,
        source.flat,
        target.flat,
        target_counts=target.counts,
        target_offsets=target.offsets,
        source_counts=source.counts,
        source_offsets=source.offsets,
    )


class _Splits(NamedTuple):
    """One side of the call: a flat view, and each member's count and offset in it."""

    flat: View
    counts: tuple[int, ...]
    offsets: tuple[int, ...]

    def parts(self) -> Iterator[View]:
        for count, offset in zip(self.counts, self.offsets, strict=True):
            yield self.flat.reshaped((count,), offset)


Pieces = TypeVar("Pieces", list[Outgoing], list[Incoming])


class _SplitFormat:
    """Lays splits out as a backend takes them: anywhere in one memory, or in order and padded."""

    def __init__(self, staging: Temporary, capabilities: Capabilities) -> None:
        self.staging, self.takes_offsets = staging, capabilities.takes_offsets
        self.most_bytes = capabilities.most_bytes
        self.unit = 1 if self.takes_offsets else max(ALIGNMENT // staging.dtype.size, 1)

    def staged(self, sizes: Sequence[int]) -> _Splits:
        counts = tuple(round_up(size, self.unit) for size in sizes)
        *offsets, size = accumulate(counts, initial=0)
        return _Splits(self.staging.take((size,)), counts, tuple(offsets))

    def in_place(
        self, by_member: Sequence[Pieces], locate: Callable[[Pieces], View | None]
    ) -> _Splits | None:
        """Return the splits where the pieces lie in the caller's memory, if they can be used so."""
        found = {}
        for number, pieces in enumerate(by_member):
            if pieces:
                part = locate(pieces)
                if part is None or part.size % self.unit:
                    return None
                found[number] = part
        parts = list(found.values())
        if len({part.memory for part in parts}) != 1 or not (self.takes_offsets or as_flat(parts)):
            return None
        first = min(parts, key=lambda part: part.offset)
        size = max(part.offset + part.size for part in parts) - first.offset
        if self.most_bytes and size * self.staging.dtype.size > self.most_bytes:
            return None
        absent = first.reshaped((0,))
        every = [found.get(number, absent) for number in range(len(by_member))]
        offsets = tuple(part.offset - first.offset for part in every)
        return _Splits(first.reshaped((size,)), tuple(part.size for part in every), offsets)
