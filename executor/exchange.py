"""Lowers any step to messages between pairs of ranks."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.dtypes import DType, Reduction
from ..ir.steps import LARGE_PIECE_BYTES
from .arena import Temporary
from .folding import fold
from .frames import Frame
from .joining import joined
from .pieces import Deal, Deals, Piece, pieces_of, view_of
from .program import Copies, Fill, Instruction, Message, Phase, View

# NCCL has hung on 24,000 operations in one batch, and not on 8,000.
_PEERS_PER_BATCH, _MESSAGES_PER_PEER = 256, 8


class Hop(NamedTuple):
    """One round of one transfer. Hops that share their staging share their messages."""

    deals: Deals
    held: Frame
    wanted: Frame
    op: Reduction | None
    blank: float | None
    """What gaps in the output hold, or None if an earlier round has seen to them."""
    staging: Temporary
    work: Temporary

    def pieces(self, deal: Deal) -> list[Piece]:
        held, wanted = self.held.region(deal.held_row), self.wanted.region(deal.wanted_row)
        return pieces_of(held, wanted, self.staging.dtype.size)

    def source(self, deal: Deal, piece: Piece) -> View:
        return view_of(self.held.shards[deal.held_row], piece.held)

    def place(self, deal: Deal, piece: Piece) -> View:
        return view_of(self.wanted.shards[deal.wanted_row], piece.wanted)


class _Result(NamedTuple):
    """A piece of the output, with a slot in `terms` for each of its summands."""

    hop: Hop
    place: View
    terms: list[View]
    factors: list[float]
    all_at_home: bool


class _Arrival(NamedTuple):
    """A term on its way here. If `direct`, it may land where its result goes."""

    result: _Result
    term: int
    direct: bool


class _Parcel(NamedTuple):
    """A piece to send. If it `narrows`, packing casts it."""

    view: View
    narrows: bool


class _Work:
    """Local work on pieces, none of which depends on another."""

    def __init__(self) -> None:
        self.copies: list[tuple[View, View]] = []
        self.folds: list[Instruction] = []

    def instructions(self) -> tuple[Instruction, ...]:
        copies = [Copies(*zip(*joined(self.copies), strict=True))] if self.copies else []
        return (*copies, *self.folds)


def exchange(hops: Sequence[Hop], rank: int, ranks: int) -> Phase:
    return _Exchange(hops, rank).phase(ranks)


class _Exchange:
    def __init__(self, hops: Sequence[Hop], rank: int) -> None:
        self.hops, self.rank = hops, rank
        self.packing, self.during, self.after = _Work(), _Work(), _Work()
        self.messages: list[Message] = []
        self.staging = {hop.staging.memory: hop.staging for hop in hops}

    def phase(self, ranks: int) -> Phase:
        self._receive()
        self._send()
        fills = [fill for hop in self.hops for fill in _fill_gaps(hop)]
        return Phase(
            before=(*fills, *self.packing.instructions()),
            batches=_in_batches(self.messages, self.rank, ranks),
            during=self.during.instructions(),
            after=self.after.instructions(),
        )

    def _send(self) -> None:
        by_peer: dict[tuple[int, int], list[_Parcel]] = defaultdict(list)
        for hop in self.hops:
            narrows = hop.held.dtype != hop.staging.dtype
            for deal in hop.deals.outgoing:
                for piece in hop.pieces(deal):
                    parcel = _Parcel(hop.source(deal, piece), narrows)
                    by_peer[deal.peer, hop.staging.memory].append(parcel)

        packed: dict[tuple[int, tuple[_Parcel, ...]], View] = {}
        for (peer, memory), parcels in sorted(by_peer.items()):
            staging = self.staging[memory]
            for bundle in _bundles([parcel.view for parcel in parcels], staging.dtype):
                parts = tuple(parcels[n] for n in bundle)
                if (memory, parts) not in packed:
                    packed[memory, parts] = self._pack(parts, staging)
                self.messages.append(Message(peer, packed[memory, parts], sends=True))

    def _pack(self, parcels: Sequence[_Parcel], staging: Temporary) -> View:
        """One message, straight from the input if it lies there in one piece."""
        views = [parcel.view for parcel in parcels]
        flat = None if any(parcel.narrows for parcel in parcels) else _in_one_stretch(views)
        if flat is None:
            flat, slots = _stage(views, staging)
            self.packing.copies += zip(slots, views, strict=True)
        return flat

    def _receive(self) -> None:
        by_peer: dict[tuple[int, int], list[_Arrival]] = defaultdict(list)
        results = [
            result
            for hop in self.hops
            for _, alike in itertools.groupby(hop.deals.incoming, lambda d: (d.wanted_row, d.tile))
            for result in self._results(hop, list(alike), by_peer)
        ]
        for (peer, memory), arrivals in sorted(by_peer.items()):
            staging = self.staging[memory]
            for bundle in _bundles([arrival.result.place for arrival in arrivals], staging.dtype):
                self._land(peer, [arrivals[n] for n in bundle], staging)
        for hop, place, terms, factors, all_at_home in results:
            work, wire = self.during if all_at_home else self.after, hop.staging.dtype
            if factors != [1]:
                narrow, casts = hop.work.dtype != wire, hop.wanted.dtype != wire
                work.folds += fold(
                    place, terms, factors, hop.op, hop.work, narrow=narrow, casts=casts
                )
            elif terms[0] != place:
                work.copies.append((place, terms[0]))

    def _results(
        self, hop: Hop, deals: Sequence[Deal], by_peer: dict[tuple[int, int], list[_Arrival]]
    ) -> Iterator[_Result]:
        """What the summands of one tile give one need. Terms from peers are added to `by_peer`."""
        factors = [deal.factor for deal in deals]
        peers = [deal.peer for deal in deals]
        # The first combination reads two terms before it overwrites the result.
        early = peers[: 2 if len(set(factors)) == 1 else 1]
        casts = hop.wanted.dtype != hop.staging.dtype
        direct = next((peer for peer in early if peer != self.rank and not casts), None)
        for piece in hop.pieces(deals[0]):
            place = hop.place(deals[0], piece)
            result = _Result(hop, place, [place] * len(deals), factors, peers == [self.rank])
            for term, (deal, peer) in enumerate(zip(deals, peers, strict=True)):
                if peer == self.rank:
                    result.terms[term] = hop.source(deal, piece)
                else:
                    by_peer[peer, hop.staging.memory].append(_Arrival(result, term, peer == direct))
            yield result

    def _land(self, peer: int, arrivals: Sequence[_Arrival], staging: Temporary) -> None:
        """Receive one message, straight into the output if it fits there."""
        slots = [arrival.result.place for arrival in arrivals]
        flat = _in_one_stretch(slots) if all(arrival.direct for arrival in arrivals) else None
        if flat is None:
            flat, slots = _stage(slots, staging)
        self.messages.append(Message(peer, flat, sends=False))
        for arrival, slot in zip(arrivals, slots, strict=True):
            arrival.result.terms[arrival.term] = slot


def _in_batches(
    messages: Sequence[Message], rank: int, ranks: int
) -> tuple[tuple[Message, ...], ...]:
    """Both ends put a message in the same batch, and all ranks post batches in one order."""
    posted: Counter[tuple[int, bool]] = Counter()
    placed = []
    for message in messages:
        peer, _, sends = message
        # At each distance, every rank has a different peer.
        distance, turn = (peer - rank) * (1 if sends else -1) % ranks, posted[peer, sends]
        posted[peer, sends] += 1
        batch = turn // _MESSAGES_PER_PEER, distance // _PEERS_PER_BATCH
        placed.append((batch, sends, turn, distance, message))
    batches = itertools.groupby(sorted(placed), lambda entry: entry[0])
    return tuple(tuple(entry[-1] for entry in batch) for _, batch in batches)


def _fill_gaps(hop: Hop) -> list[Fill]:
    """A pending target holds the identity wherever nothing goes into it."""
    if hop.blank is None:
        return []
    covered: dict[int, int] = defaultdict(int)
    for deal in {(deal.wanted_row, deal.tile): deal for deal in hop.deals.incoming}.values():
        covered[deal.wanted_row] += deal.elements
    return [
        Fill(shard, hop.blank)
        for row, shard in hop.wanted.shards.items()
        if shard.size and covered[row] < hop.wanted.table.size[row]
    ]


def _stage(parts: Sequence[View], staging: Temporary) -> tuple[View, list[View]]:
    slots = [staging.take(part.shape) for part in parts]
    return slots[0].reshaped((sum(part.size for part in parts),)), slots


def _bundles(views: Sequence[View], dtype: DType) -> list[list[int]]:
    """Which pieces share a message. This depends on sizes alone, so both ends agree."""
    large = [view.size * dtype.size >= LARGE_PIECE_BYTES for view in views]
    small = [number for number, alone in enumerate(large) if not alone]
    return [[number] for number, alone in enumerate(large) if alone] + [small] * bool(small)


def _in_one_stretch(views: Sequence[View]) -> View | None:
    """The flat view that these make up, if they follow each other in memory."""
    first, size = views[0], 0
    for view in views:
        if not view.is_contiguous or view[:2] != (first.memory, first.offset + size):
            return None
        size += view.size
    return first.reshaped((size,))
