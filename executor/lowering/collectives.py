"""The emitter of a backend's own collectives: one call, with at most one copy on each side.

`selection` has already made sure that the step fits the collective. Where the input or the output
does not lie as the call needs it, it is staged. The smaller side then reuses its own slot of the
larger side's buffer, which every backend accepts as the call's in-place form.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from ...ir.kinds import Kind
from .emitter import (
    Emitter,
    Outgoing,
    as_flat,
    in_the_input,
    in_the_output,
    incoming_size,
    slots_in,
)
from .program import Collective, Instruction, View
from .reduce import scaled
from .selection import Call


def emit_collective(emitter: Emitter, call: Call, members: Sequence[int]) -> Collective | None:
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


def _gather(emitter: Emitter, call: Call, members: Sequence[int]) -> Buffers:
    """Emit a gather, or with no root an all_gather."""
    if call.root is not None and call.root != emitter.rank:
        return emitter.packed(emitter.sends[call.root]), None
    own = emitter.sends[emitter.rank]
    target = emitter.landing([piece for rank in members for piece in emitter.receives[rank]])
    source = in_the_input(own)
    if source is None:
        earlier = members[: members.index(emitter.rank)]
        skip = sum(incoming_size(emitter.receives[rank]) for rank in earlier)
        source = target.reshaped((incoming_size(emitter.receives[emitter.rank]),), skip)
        emitter.pack(own, source)
    emitter.combine(own_travels=True)
    return source, target


def _scatter(emitter: Emitter, call: Call, members: Sequence[int]) -> Buffers:
    assert call.root is not None
    incoming, source = emitter.receives[call.root], None
    target = in_the_output(incoming)
    if call.root == emitter.rank:
        source = emitter.packed([piece for rank in members for piece in emitter.sends[rank]])
        target = target or _own_slot(emitter, source, members)
    target = target or emitter.staging.take((incoming_size(incoming),))
    emitter.land(incoming, target)
    emitter.combine(own_travels=True)
    return source, target


def _broadcast(emitter: Emitter, call: Call, members: Sequence[int]) -> Buffers:
    assert call.root is not None
    if call.root == emitter.rank:
        flat = emitter.packed(emitter.sends[next(r for r in members if r != call.root)])
    else:
        flat = emitter.landing(emitter.receives[call.root])
    emitter.combine()
    return flat, flat


def _reduce(emitter: Emitter, call: Call, members: Sequence[int]) -> Buffers:
    """Emit a reduce, or with no root an all_reduce. Both overwrite what they are given."""
    summands = emitter.sends[emitter.rank if call.root is None else call.root]
    size = sum(piece.view.size for piece in summands)
    flat = _results_in_place(emitter) or emitter.staging.take((size,))
    _pack_summands(emitter, call, summands, flat)
    _unpack_sums(emitter, call, flat)
    return flat, flat


def _reduce_scatter(emitter: Emitter, call: Call, members: Sequence[int]) -> Buffers:
    summands = [piece for rank in members for piece in emitter.sends[rank]]
    source = None if call.scales_first else in_the_input(summands)
    if source is None:
        source = emitter.staging.take((sum(piece.view.size for piece in summands),))
        _pack_summands(emitter, call, summands, source)
    target = _results_in_place(emitter) or _own_slot(emitter, source, members)
    target = target or emitter.staging.take((source.size // len(members),))
    _unpack_sums(emitter, call, target)
    return source, target


_EMITTERS: dict[Kind | None, Callable[[Emitter, Call, Sequence[int]], Buffers]] = {
    "all_gather": _gather,
    "gather": _gather,
    "scatter": _scatter,
    "broadcast": _broadcast,
    "all_reduce": _reduce,
    "reduce": _reduce,
    "reduce_scatter": _reduce_scatter,
}


def _own_slot(emitter: Emitter, source: View, members: Sequence[int]) -> View | None:
    """Return this rank's part of an evenly split source, if that is staged and so writable."""
    if source.memory != emitter.staging.memory:
        return None
    size = source.size // len(members)
    return source.reshaped((size,), members.index(emitter.rank) * size)


def _results_in_place(emitter: Emitter) -> View | None:
    if any(result.round.output.dtype != emitter.staging.dtype for result in emitter.results):
        return None
    return as_flat([result.target for result in emitter.results])


def _pack_summands(emitter: Emitter, call: Call, pieces: Sequence[Outgoing], flat: View) -> None:
    emitter.pack(pieces, flat)
    if call.scales_first:
        emitter.work.before.then += _scaling(flat, [(p.factor, p.view.size) for p in pieces])


def _unpack_sums(emitter: Emitter, call: Call, flat: View) -> None:
    results = emitter.results
    if not call.scales_first:
        emitter.work.rescaling += _scaling(flat, [(r.factors[0], r.target.size) for r in results])
    targets = [result.target for result in results]
    pairs = zip(targets, slots_in(flat, targets), strict=True)
    emitter.work.after.copies += ((target, slot) for target, slot in pairs if target != slot)


def _scaling(flat: View, pieces: Sequence[tuple[float, int]]) -> Iterator[Instruction]:
    """Scale each (factor, size) piece of a flat view in place, neighbours of one factor at once."""
    offset = 0
    for factor, alike in groupby(pieces, lambda piece: piece[0]):
        part = flat.reshaped((sum(size for _, size in alike),), offset)
        offset += part.size
        if factor != 1:
            yield scaled(part, part, factor)
