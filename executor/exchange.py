"""Lowers any step to messages between pairs of ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.dtypes import DType, Reduction
from .arena import Temporary
from .folding import fold
from .frames import Frame
from .pieces import FEW_PIECES, LARGE_BYTES, Deal, Deals, Piece, pieces_of, view_of
from .program import Copy, Fill, Instruction, Message, Phase, View

# NCCL has hung on 24,000 operations in one batch, and not on 8,000.
_PEERS_PER_BATCH = 256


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
        held, wanted = self.held.block(deal.held_row), self.wanted.block(deal.wanted_row)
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


def exchange(hops: Sequence[Hop], rank: int) -> Phase:
    return _Exchange(hops, rank).phase()


class _Exchange:
    def __init__(self, hops: Sequence[Hop], rank: int) -> None:
        self.hops, self.rank = hops, rank
        self.before: list[Instruction] = []
        self.during: list[Instruction] = []
        self.after: list[Instruction] = []
        self.messages: list[Message] = []
        self.staging = {hop.staging.memory: hop.staging for hop in hops}

    def phase(self) -> Phase:
        for hop in self.hops:
            self.before += _fill_gaps(hop)
        self._receive()
        self._send()
        ranks = max(f.tiling.rank_bound for hop in self.hops for f in (hop.held, hop.wanted))

        def distance(message: Message) -> int:
            """Both ends agree on it, and at each distance every rank has a different peer."""
            return (message.peer - self.rank) * (1 if message.sends else -1) % ranks

        ordered = sorted(self.messages, key=distance)
        batches = itertools.groupby(ordered, lambda message: distance(message) // _PEERS_PER_BATCH)
        return Phase(
            before=tuple(self.before),
            batches=tuple(tuple(sorted(batch, key=lambda m: m.sends)) for _, batch in batches),
            during=tuple(self.during),
            after=tuple(self.after),
        )

    def _send(self) -> None:
        by_peer: dict[tuple[int, int], list[View]] = defaultdict(list)
        for hop in self.hops:
            for deal in hop.deals.outgoing:
                for piece in hop.pieces(deal):
                    by_peer[deal.peer, hop.staging.memory].append(hop.source(deal, piece))

        packed: dict[tuple[View, ...], View] = {}
        for (peer, memory), views in sorted(by_peer.items()):
            staging = self.staging[memory]
            for bundle in _bundles(views, staging.dtype):
                parts = tuple(views[bundle])
                if parts not in packed:
                    packed[parts] = _in_one_stretch(parts) or self._pack(parts, staging)
                self.messages.append(Message(peer, packed[parts], sends=True))

    def _pack(self, parts: Sequence[View], staging: Temporary) -> View:
        flat, slots = _stage(parts, staging)
        self.before += map(Copy, slots, parts)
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
                self._land(peer, arrivals[bundle], staging)
        for hop, place, terms, factors, all_at_home in results:
            narrow = hop.work.dtype != hop.staging.dtype
            work = fold(place, terms, factors, hop.op, hop.work, narrow=narrow)
            (self.during if all_at_home else self.after).extend(work)

    def _results(
        self, hop: Hop, deals: Sequence[Deal], by_peer: dict[tuple[int, int], list[_Arrival]]
    ) -> Iterator[_Result]:
        """What the summands of one tile give one need. Terms from peers are added to `by_peer`."""
        factors = [deal.factor for deal in deals]
        peers = [deal.peer for deal in deals]
        # The first combination reads two terms before it overwrites the result.
        early = peers[: 2 if len(set(factors)) == 1 else 1]
        direct = next((peer for peer in early if peer != self.rank), None)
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
        if shard.size and covered[row] < hop.wanted.tiling.size[row]
    ]


def _stage(parts: Sequence[View], staging: Temporary) -> tuple[View, list[View]]:
    slots = [staging.take(part.shape) for part in parts]
    return slots[0].reshaped((sum(part.size for part in parts),)), slots


def _bundles(views: Sequence[View], dtype: DType) -> list[slice]:
    """Which pieces share a message. This depends on sizes alone, so both ends agree."""
    if 1 < len(views) <= FEW_PIECES and all(
        view.size * dtype.size >= LARGE_BYTES for view in views
    ):
        return [slice(index, index + 1) for index in range(len(views))]
    return [slice(None)]


def _in_one_stretch(views: Sequence[View]) -> View | None:
    """The flat view that these make up, if they follow each other in memory."""
    first, size = views[0], 0
    for view in views:
        if not view.is_contiguous or view[:2] != (first.memory, first.offset + size):
            return None
        size += view.size
    return first.reshaped((size,))
