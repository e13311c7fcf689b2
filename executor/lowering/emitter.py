"""The work that all emitters share: listing a call's pieces by peer, packing and reducing them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from ...ir.dtypes import DType
from .in_place import Overwrites, SharedMemory
from .local_work import copy_instructions, reduce_terms
from .memory_plan import Temporary
from .program import Instruction, View
from .transfers import IndexedPiece, Piece, Round, ShardPair


class LocalWork:
    """Copies that may run in any order, and then instructions that may depend on them."""

    def __init__(self) -> None:
        self.copies: list[tuple[View, View]] = []
        self.then: list[Instruction] = []

    def instructions(self) -> tuple[Instruction, ...]:
        return (*copy_instructions(self.copies), *self.then)


class PhaseWork:
    """A phase's local work: before its calls, during them, and after them."""

    def __init__(self) -> None:
        self.before, self.during, self.after = LocalWork(), LocalWork(), LocalWork()
        self.rescaling: list[Instruction] = []
        """Instructions that scale the calls' results. They run before those in `after`."""
        self.overwrites = Overwrites([], [])


class Outgoing(NamedTuple):
    """A piece to send. `narrows` says that packing must cast it to the wire dtype."""

    view: View
    narrows: bool
    factor: float


class OutputPiece(NamedTuple):
    """A piece of the output, with the view and the factor of each of its summands (terms)."""

    round: Round
    target: View
    terms: list[View]
    factors: list[float]
    stays: bool = False
    """Whether an input already has the piece's values at its addresses."""
    overwrites: bool = False
    """Whether writing the piece changes an input, so that no call may receive into it."""
    spare_term: int | None = None
    """A received term in whose memory the terms can be combined."""


class Incoming(NamedTuple):
    """A term to receive. If `direct`, it may be received straight into the output."""

    result: OutputPiece
    term: int
    direct: bool


class Emitter:
    """Packs, receives and combines one rank's pieces of the rounds that share a call and a dtype.

    `sends` and `receives` list the pieces for each peer, this rank included, in an order that
    both ends share. `staging` is for packed pieces, and `accumulators` for wide sums.
    """

    def __init__(
        self,
        rounds: Sequence[Round],
        rank: int,
        work: PhaseWork,
        staging: Temporary,
        accumulators: Mapping[DType, Temporary],
        shared: SharedMemory | None,
        *,
        needs_own_pieces: bool,
    ) -> None:
        """List the pieces. Those that stay in place are left out, unless the call needs them."""
        self.shared = shared
        self.rank, self.work, self.staging, self.accumulators = rank, work, staging, accumulators
        self.sends: dict[int, list[Outgoing]] = defaultdict(list)
        self.receives: dict[int, list[Incoming]] = defaultdict(list)
        self.results: list[OutputPiece] = []
        for round_ in rounds:
            narrows = round_.input.dtype != staging.dtype
            for pair in round_.transfers.sends:
                for piece in round_.pieces(pair):
                    self.sends[pair.peer].append(
                        Outgoing(round_.source(pair, piece), narrows, pair.factor)
                    )
            receives = round_.transfers.receives
            if shared and not needs_own_pieces:
                receives = [pair for pair in receives if not _stays_whole(round_, pair, shared)]
            for _, terms in groupby(receives, lambda pair: (pair.output_row, pair.region)):
                self._add_results(round_, list(terms), narrows)

    def _add_results(self, round_: Round, pairs: Sequence[ShardPair], narrows: bool) -> None:
        """Add the output pieces that the summands of one input region give one output shard."""
        factors = [pair.factor for pair in pairs]
        peers = [pair.peer for pair in pairs]
        # The first combination reads two terms before it overwrites the result.
        early = peers[: 2 if len(set(factors)) == 1 else 1]
        direct = next((peer for peer in early if peer != self.rank), None)
        casts = round_.output.dtype != self.staging.dtype
        spare = None if direct is None or casts else peers.index(direct)
        shared, results = self.shared, []
        for piece in round_.pieces(pairs[0]):
            target, stays, overwrites = round_.target(pairs[0], piece), False, False
            if shared and shared.holds(target):
                stays = factors == [1] and _stays(round_, pairs[0], piece, target, shared)
                overwrites = not stays and shared.lands_on_an_input(target)
            terms = [target] * len(pairs)
            results.append(
                (piece, OutputPiece(round_, target, terms, factors, stays, overwrites, spare))
            )
        self.results += (result for _, result in results)
        # A peer sends all the pieces of one term before those of its next.
        for term, pair in enumerate(pairs):
            for piece, result in results:
                if pair.peer == self.rank:
                    own = result.target if result.stays else round_.source(pair, piece)
                    result.terms[term] = own
                    self.sends[self.rank].append(Outgoing(own, narrows, pair.factor))
                is_direct = (len(pairs) == 1 or term == spare) and not (casts or result.overwrites)
                self.receives[pair.peer].append(Incoming(result, term, is_direct))

    def pack(self, pieces: Sequence[Outgoing], flat: View) -> None:
        """Copy pieces into a flat view, one after another."""
        views = [piece.view for piece in pieces]
        pairs = zip(slots_in(flat, views), views, strict=True)
        self.work.before.copies += ((slot, view) for slot, view in pairs if slot != view)

    def receive_into(self, pieces: Sequence[Incoming], flat: View) -> None:
        """Record that these pieces will be received into a flat view, one after another."""
        slots = slots_in(flat, [piece.result.target for piece in pieces])
        for piece, slot in zip(pieces, slots, strict=True):
            piece.result.terms[piece.term] = slot

    def packed(self, pieces: Sequence[Outgoing]) -> View:
        """Return the pieces as a flat view: of the input if possible, or else of a packed copy."""
        flat = in_the_input(pieces)
        if flat is None:
            flat = self.staging.take((sum(piece.view.size for piece in pieces),))
            self.pack(pieces, flat)
        return flat

    def receive_buffer(self, pieces: Sequence[Incoming]) -> View:
        """Return a flat view to receive pieces in: of the output if possible, else of staging."""
        flat = in_the_output(pieces) or self.staging.take((incoming_size(pieces),))
        self.receive_into(pieces, flat)
        return flat

    def combine(self, sends_to_self: bool = False) -> None:
        """Emit the copies and reductions that write the output. Call it once all terms have views.

        Pieces that need only this rank's shards are copied while the calls are under way, unless
        `sends_to_self` says that they too go through the call.
        """
        wire = self.staging.dtype
        local = {id(piece.result) for piece in self.receives[self.rank] if not sends_to_self}
        for result in self.results:
            round_, target, terms, factors, _, overwrites, spare = result
            work = self.work.during if len(terms) == 1 and id(result) in local else self.work.after
            if factors == [1]:
                self.write(result, terms[0], work)
                continue
            if overwrites and spare is not None:
                target = terms[spare]
                self.write(result, target, work)
            elif overwrites:
                self.work.overwrites.early.append(target)
            accumulator = self.accumulators[wire.accumulator(round_.output.dtype)]
            narrow, casts = accumulator.dtype != wire, round_.output.dtype != wire
            work.then += reduce_terms(
                target, terms, factors, round_.transfers.op, accumulator, narrow=narrow, casts=casts
            )

    def write(self, result: OutputPiece, source: View, work: LocalWork) -> None:
        """Copy a piece into the output as part of `work`, or last if it lands on an input."""
        if source != result.target and not result.stays:
            copies = self.work.overwrites.copies if result.overwrites else work.copies
            copies.append((result.target, source))


def _stays_whole(round_: Round, pair: ShardPair, shared: SharedMemory) -> bool:
    """Tell, without listing its pieces, whether all that a pair shares is in its place already."""
    transfers = round_.transfers
    if transfers.op or pair.factor != 1 or pair.output_row in transfers.unfilled:
        return False
    held = round_.input.origins.get(pair.input_row)
    wanted = held and round_.output.origins.get(pair.output_row)
    return bool(held and wanted and shared.coincide(held, wanted))


def _stays(
    round_: Round, pair: ShardPair, piece: Piece | IndexedPiece, target: View, shared: SharedMemory
) -> bool:
    """Tell whether one of this rank's replicas of a piece is already where the output wants it."""
    if pair.input_row not in round_.input.shards or pair.output_row in round_.transfers.unfilled:
        return False
    if shared.coincide(round_.source(pair, piece), target):
        return True
    rows = [] if round_.transfers.op else round_.input.replicas(pair.input_row)
    sources = (round_.source(pair._replace(input_row=row), piece) for row in rows)
    return any(shared.coincide(source, target) for source in sources)


def incoming_size(pieces: Iterable[Incoming]) -> int:
    return sum(piece.result.target.size for piece in pieces)


def slots_in(flat: View, parts: Iterable[View]) -> list[View]:
    """Split a flat view into consecutive views with the shapes of `parts`.

    A part that already occupies its slot is returned as it is, so that it is not copied.
    """
    slots, offset = [], 0
    for part in parts:
        in_place = part[:2] == (flat.memory, flat.offset + offset) and part.is_contiguous
        slots.append(part if in_place else flat.reshaped(part.shape, offset))
        offset += part.size
    return slots


def in_the_input(pieces: Sequence[Outgoing]) -> View | None:
    """Return the pieces as one flat view of the input, or None if they need packing."""
    return None if any(p.narrows for p in pieces) else as_flat([p.view for p in pieces])


def in_the_output(pieces: Sequence[Incoming]) -> View | None:
    """Return the pieces as one flat view of the output, or None if they need unpacking."""
    return as_flat([p.result.target for p in pieces]) if all(p.direct for p in pieces) else None


def as_flat(views: Sequence[View]) -> View | None:
    """Return these views as one flat view, or None unless they are contiguous and consecutive."""
    if not views:
        return None
    first, size = views[0], 0
    for view in views:
        if not view.is_contiguous or view[:2] != (first.memory, first.offset + size):
            return None
        size += view.size
    return first.reshaped((size,))
