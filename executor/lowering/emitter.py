"""What all emitters share: the pieces of a call by peer, packing them, and combining them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from ...ir.dtypes import DType
from .copies import copy_instructions
from .memory_plan import Temporary
from .pieces import Round
from .program import Instruction, View
from .reduce import reduce_terms
from .transfers import ShardPair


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
        """What must happen to the calls' results before anything in `after`."""


class Outgoing(NamedTuple):
    """A piece to send. If it `narrows`, packing casts it."""

    view: View
    narrows: bool
    factor: float


class Result(NamedTuple):
    """A piece of the output, with the view in which each summand (each term) will be found."""

    round: Round
    target: View
    terms: list[View]
    factors: list[float]


class Incoming(NamedTuple):
    """A term on its way here. If `direct`, it may be received where its result goes."""

    result: Result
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
    ) -> None:
        self.rank, self.work, self.staging, self.accumulators = rank, work, staging, accumulators
        self.sends: dict[int, list[Outgoing]] = defaultdict(list)
        self.receives: dict[int, list[Incoming]] = defaultdict(list)
        self.results: list[Result] = []
        for one in rounds:
            narrows = one.input.dtype != staging.dtype
            for pair in one.transfers.sends:
                for piece in one.pieces(pair):
                    self.sends[pair.peer].append(
                        Outgoing(one.source(pair, piece), narrows, pair.factor)
                    )
            for _, terms in groupby(one.transfers.receives, lambda p: (p.output_row, p.region)):
                self._add_results(one, list(terms), narrows)

    def _add_results(self, one: Round, pairs: Sequence[ShardPair], narrows: bool) -> None:
        """Add what the terms of one region give one output shard."""
        factors = [pair.factor for pair in pairs]
        peers = [pair.peer for pair in pairs]
        # The first combination reads two terms before it overwrites the result.
        early = peers[: 2 if len(set(factors)) == 1 else 1]
        direct = next((peer for peer in early if peer != self.rank), None)
        casts = one.output.dtype != self.staging.dtype
        for piece in one.pieces(pairs[0]):
            target = one.target(pairs[0], piece)
            result = Result(one, target, [target] * len(pairs), factors)
            self.results.append(result)
            for term, pair in enumerate(pairs):
                if pair.peer == self.rank:
                    result.terms[term] = own = one.source(pair, piece)
                    self.sends[self.rank].append(Outgoing(own, narrows, pair.factor))
                lands = len(pairs) == 1 or (pair.peer == direct and term == peers.index(direct))
                self.receives[pair.peer].append(Incoming(result, term, lands and not casts))

    def pack(self, pieces: Sequence[Outgoing], flat: View) -> None:
        """Copy pieces into a flat view, one after another."""
        views = [piece.view for piece in pieces]
        self.work.before.copies += zip(slots_in(flat, views), views, strict=True)

    def land(self, pieces: Sequence[Incoming], flat: View) -> None:
        """Note that pieces arrive in a flat view, one after another."""
        slots = slots_in(flat, [piece.result.target for piece in pieces])
        for piece, slot in zip(pieces, slots, strict=True):
            piece.result.terms[piece.term] = slot

    def packed(self, pieces: Sequence[Outgoing]) -> View:
        """Return pieces as one flat view, straight from the input if they lie there so."""
        flat = in_the_input(pieces)
        if flat is None:
            flat = self.staging.take((sum(piece.view.size for piece in pieces),))
            self.pack(pieces, flat)
        return flat

    def landing(self, pieces: Sequence[Incoming]) -> View:
        """Return a flat view to receive pieces in, straight in the output if they fit there."""
        flat = in_the_output(pieces) or self.staging.take((incoming_size(pieces),))
        self.land(pieces, flat)
        return flat

    def combine(self, own_travels: bool = False) -> None:
        """Turn each result's terms into its value, once every term has been given its view.

        What needs only this rank's own shards is done during the calls, unless that travels too.
        """
        wire = self.staging.dtype
        local = {id(own.result) for own in self.receives[self.rank] if not own_travels}
        for result in self.results:
            one, target, terms, factors = result
            work = self.work.during if len(terms) == 1 and id(result) in local else self.work.after
            if factors != [1]:
                accumulator = self.accumulators[wire.accumulator(one.output.dtype)]
                narrow, casts = accumulator.dtype != wire, one.output.dtype != wire
                work.then += reduce_terms(
                    target,
                    terms,
                    factors,
                    one.transfers.op,
                    accumulator,
                    narrow=narrow,
                    casts=casts,
                )
            elif terms[0] != target:
                work.copies.append((target, terms[0]))


def incoming_size(pieces: Iterable[Incoming]) -> int:
    return sum(piece.result.target.size for piece in pieces)


def slots_in(flat: View, parts: Iterable[View]) -> list[View]:
    """Cut a flat view into one of each part's shape. A part that lies there already is its own."""
    slots, offset = [], 0
    for part in parts:
        in_place = part[:2] == (flat.memory, flat.offset + offset) and part.is_contiguous
        slots.append(part if in_place else flat.reshaped(part.shape, offset))
        offset += part.size
    return slots


def in_the_input(pieces: Sequence[Outgoing]) -> View | None:
    """Return the flat view that pieces make up, if they can be sent from where they lie."""
    return None if any(p.narrows for p in pieces) else as_flat([p.view for p in pieces])


def in_the_output(pieces: Sequence[Incoming]) -> View | None:
    """Return the flat view that pieces make up, if they can be received where they belong."""
    return as_flat([p.result.target for p in pieces]) if all(p.direct for p in pieces) else None


def as_flat(views: Sequence[View]) -> View | None:
    """Return the flat view that these make up, if they follow each other in memory."""
    if not views:
        return None
    first, size = views[0], 0
    for view in views:
        if not view.is_contiguous or view[:2] != (first.memory, first.offset + size):
            return None
        size += view.size
    return first.reshaped((size,))
