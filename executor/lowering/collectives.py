"""Emits steps as the backend's collectives: one call, with at most one copy on each side.

`selection` has already made sure that the step fits the collective. An input or output that is not
laid out as the call needs is staged in scratch. In a regular collective the smaller side then
reuses this rank's slot of the larger side's buffer, which backends accept as the in-place form.
"""

from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import accumulate, groupby
from typing import NamedTuple

from ...ir.kinds import Kind
from ...ir.protocol import ALIGNMENT
from .emitter import (
    Emitter,
    Outgoing,
    as_flat,
    in_the_input,
    in_the_output,
    incoming_size,
    slots_in,
)
from .local_work import scaled
from .memory_plan import Temporary, round_up
from .program import Collective, Instruction, View
from .selection import BackendCall, Capabilities


def emit_collective(
    emitter: Emitter, call: BackendCall, members: Sequence[int]
) -> Collective | None:
    """Emit a regular collective among `members`, or None if this round has nothing for it."""
    if not emitter.results and not emitter.sends:
        return None
    source, target = _EMITTERS[call.kind](emitter, call, members)
    counts: tuple[int, ...] = ()
    if call.kind == "all_gather":
        counts = tuple(incoming_size(emitter.receives[member]) for member in members)
    root = 0 if call.root is None else members.index(call.root)
    assert call.kind is not None
    return Collective(call.kind, call.group, source, target, call.op, root, counts)


Buffers = tuple[View | None, View | None]
"""A call's flat source and target on this rank."""


def _gather(emitter: Emitter, call: BackendCall, members: Sequence[int]) -> Buffers:
    """Emit a gather, or an all_gather if the call has no root."""
    if call.root is not None and call.root != emitter.rank:
        return emitter.packed(emitter.sends[call.root]), None
    pieces = emitter.sends[emitter.rank]
    target = emitter.receive_buffer([piece for rank in members for piece in emitter.receives[rank]])
    source = in_the_input(pieces)
    if source is None:
        earlier = members[: members.index(emitter.rank)]
        skip = sum(incoming_size(emitter.receives[rank]) for rank in earlier)
        source = target.reshaped((incoming_size(emitter.receives[emitter.rank]),), skip)
        emitter.pack(pieces, source)
    emitter.combine(sends_to_self=True)
    return source, target


def _scatter(emitter: Emitter, call: BackendCall, members: Sequence[int]) -> Buffers:
    assert call.root is not None
    incoming, source = emitter.receives[call.root], None
    target = in_the_output(incoming)
    if call.root == emitter.rank:
        source = emitter.packed([piece for rank in members for piece in emitter.sends[rank]])
        if target is None or any(result.stays for result in emitter.results):
            target = _local_slot(emitter, source, members)
    target = target or emitter.staging.take((incoming_size(incoming),))
    emitter.receive_into(incoming, target)
    emitter.combine(sends_to_self=True)
    return source, target


def _broadcast(emitter: Emitter, call: BackendCall, members: Sequence[int]) -> Buffers:
    assert call.root is not None
    if call.root == emitter.rank:
        flat = emitter.packed(emitter.sends[next(r for r in members if r != call.root)])
    else:
        flat = emitter.receive_buffer(emitter.receives[call.root])
    emitter.combine()
    return flat, flat


def _reduce(emitter: Emitter, call: BackendCall, members: Sequence[int]) -> Buffers:
    """Emit a reduce, or an all_reduce if the call has no root. Both work in place."""
    summands = emitter.sends[emitter.rank if call.root is None else call.root]
    size = sum(piece.view.size for piece in summands)
    if flat := _summands_in_place(emitter, summands):
        emitter.work.overwrites.early.append(flat)
        pairs = zip(summands, emitter.results, strict=True)
        summands = [piece._replace(view=result.target) for piece, result in pairs]
    flat = flat or _results_in_place(emitter) or emitter.staging.take((size,))
    _pack_summands(emitter, call, summands, flat)
    _unpack_sums(emitter, call, flat)
    return flat, flat


def _reduce_scatter(emitter: Emitter, call: BackendCall, members: Sequence[int]) -> Buffers:
    summands = [piece for rank in members for piece in emitter.sends[rank]]
    source = None if call.scales_first else in_the_input(summands)
    if source is None:
        source = emitter.staging.take((sum(piece.view.size for piece in summands),))
        _pack_summands(emitter, call, summands, source)
    target = _results_in_place(emitter) or _local_slot(emitter, source, members)
    target = target or emitter.staging.take((source.size // len(members),))
    _unpack_sums(emitter, call, target)
    return source, target


_EMITTERS: dict[Kind | None, Callable[[Emitter, BackendCall, Sequence[int]], Buffers]] = {
    "all_gather": _gather,
    "gather": _gather,
    "scatter": _scatter,
    "broadcast": _broadcast,
    "all_reduce": _reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
}


def _local_slot(emitter: Emitter, source: View, members: Sequence[int]) -> View | None:
    """Return this rank's part of an evenly split source if the source is scratch, else None."""
    if source.memory != emitter.staging.memory:
        return None
    size = source.size // len(members)
    return source.reshaped((size,), members.index(emitter.rank) * size)


def _results_in_place(emitter: Emitter) -> View | None:
    """Return the output as one flat view, if a reduction may write straight to it."""
    return None if any(result.overwrites for result in emitter.results) else _flat_results(emitter)


def _summands_in_place(emitter: Emitter, summands: Sequence[Outgoing]) -> View | None:
    """Return the output as one flat view, if it is the very memory of this rank's summands."""
    shared, results = emitter.shared, emitter.results
    if not shared or len(summands) != len(results):
        return None
    pairs = zip(summands, results, strict=True)
    coincide = all(shared.coincide(piece.view, result.target) for piece, result in pairs)
    return _flat_results(emitter) if coincide else None


def _flat_results(emitter: Emitter) -> View | None:
    if any(result.round.output.dtype != emitter.staging.dtype for result in emitter.results):
        return None
    return as_flat([result.target for result in emitter.results])


def _pack_summands(
    emitter: Emitter, call: BackendCall, pieces: Sequence[Outgoing], flat: View
) -> None:
    emitter.pack(pieces, flat)
    if call.scales_first:
        emitter.work.before.then += _scaling(flat, [(p.factor, p.view.size) for p in pieces])


def _unpack_sums(emitter: Emitter, call: BackendCall, flat: View) -> None:
    results = emitter.results
    if not call.scales_first:
        emitter.work.rescaling += _scaling(flat, [(r.factors[0], r.target.size) for r in results])
    targets = [result.target for result in results]
    for result, slot in zip(results, slots_in(flat, targets), strict=True):
        emitter.write(result, slot, emitter.work.after)


def _scaling(flat: View, pieces: Sequence[tuple[float, int]]) -> Iterator[Instruction]:
    """Scale the (factor, size) pieces of a flat view in place. Equal neighbours are merged."""
    offset = 0
    for factor, neighbours in groupby(pieces, lambda piece: piece[0]):
        part = flat.reshaped((sum(size for _, size in neighbours),), offset)
        offset += part.size
        if factor != 1:
            yield scaled(part, part, factor)


def emit_all_to_all(
    emitter: Emitter, call: BackendCall, capabilities: Capabilities, *, least_scratch: bool
) -> Collective:
    """Emit an irregular exchange as one all_to_all. Members with nothing to send call it too.

    The data that a rank keeps also goes through the call, if that lets one strided copy pack or
    unpack everything. With `least_scratch`, it does so only if that takes no more scratch. In
    an even call it always does.
    """
    members, rank = capabilities.groups[call.group], emitter.rank
    splits = _SplitFormat(emitter.staging, capabilities)
    outgoing = [emitter.sends[member] for member in members]
    incoming = [emitter.receives[member] for member in members]

    place = members.index(rank)
    sizes = [sum(piece.view.size for piece in pieces) for pieces in outgoing]
    kept = sizes[place]
    sent, received = sum(sizes) - kept, sum(map(incoming_size, incoming)) - kept
    in_input, in_output = list(map(in_the_input, outgoing)), list(map(in_the_output, incoming))
    source, target = splits.in_place(outgoing, in_input), splits.in_place(incoming, in_output)
    packs, unpacks = source is None, target is None
    # The plan's scratch has room to stage all that is sent and received. The kept data can be
    # staged too if it fits in the room of a side that needs no staging.
    if packs and unpacks:
        sends_to_self = kept <= sent and not least_scratch
    else:
        sends_to_self = kept <= received if packs else kept <= sent or not unpacks
    is_in_place = any(result.target == result.terms[term] for result, term, _ in incoming[place])
    sends_to_self = sends_to_self and not (capabilities.takes_offsets or is_in_place)
    sends_to_self = sends_to_self or call.is_even
    if not sends_to_self:
        outgoing[place], incoming[place], sizes[place] = [], [], 0
        source, target = splits.in_place(outgoing, in_input), splits.in_place(incoming, in_output)

    if source is None:
        source = splits.staged(sizes)
        for pieces, part in zip(outgoing, source.parts(), strict=True):
            emitter.pack(pieces, part)
    target = target or splits.staged(list(map(incoming_size, incoming)))
    for arriving, part in zip(incoming, target.parts(), strict=True):
        emitter.receive_into(arriving, part)
    emitter.combine(sends_to_self)
    return Collective(
        "all_to_all",
        call.group,
        source.flat,
        target.flat,
        target_counts=target.counts,
        target_offsets=target.offsets,
        source_counts=source.counts,
        source_offsets=source.offsets,
        is_even=call.is_even,
    )


class _Splits(NamedTuple):
    """One side of an all_to_all: a flat view, and each member's count and offset in it."""

    flat: View
    counts: tuple[int, ...]
    offsets: tuple[int, ...]

    def parts(self) -> Iterator[View]:
        for count, offset in zip(self.counts, self.offsets, strict=True):
            yield self.flat.reshaped((count,), offset)


class _SplitFormat:
    """Lays out splits as the backend needs: at any offsets, or else consecutive and padded."""

    def __init__(self, staging: Temporary, capabilities: Capabilities) -> None:
        self.staging, self.takes_offsets = staging, capabilities.takes_offsets
        self.most_bytes = capabilities.most_bytes
        self.unit = 1 if self.takes_offsets else max(ALIGNMENT // staging.dtype.size, 1)

    def staged(self, sizes: Sequence[int]) -> _Splits:
        counts = tuple(round_up(size, self.unit) for size in sizes)
        *offsets, size = accumulate(counts, initial=0)
        return _Splits(self.staging.take((size,)), counts, tuple(offsets))

    def in_place(self, pieces: Sequence[Sized], flat: Sequence[View | None]) -> _Splits | None:
        """Return splits that point at the pieces where they are, or None if they need staging.

        Each member has some `pieces`, and a `flat` view of them unless they are scattered.
        """
        found = {}
        for number, part in enumerate(flat):
            if pieces[number]:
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
        every = [found.get(number, absent) for number in range(len(flat))]
        offsets = tuple(part.offset - first.offset for part in every)
        return _Splits(first.reshaped((size,)), tuple(part.size for part in every), offsets)
