"""Lowers any step to messages between pairs of ranks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.dtypes import DType
from ..ir.routing import Routing
from ..ir.tables import ints
from .arena import Temporary
from .folding import fold
from .pieces import FEW_PIECES, LARGE_BYTES, incoming, outgoing, pieces_of, view_of
from .program import Copy, Fill, Instruction, Message, Phase, View

# NCCL has hung on 24,000 operations in one batch, and not on 8,000.
_PEERS_PER_BATCH = 512


class Hop(NamedTuple):
    """One tensor's part in a phase. `held` and `wanted` map the rank's rows to its shards."""

    routing: Routing
    held: dict[int, View]
    wanted: dict[int, View]
    dtype: DType
    target_dtype: DType
    staging: Temporary
    work: Temporary


class _Name(NamedTuple):
    """One summand of one piece."""

    hop: int
    need: int
    offer: int
    piece: int


class _Arrival(NamedTuple):
    """A piece on its way here. If `direct`, it may land in `place`, where its result goes."""

    name: _Name
    place: View
    direct: bool


def exchange(hops: Sequence[Hop], rank: int, turn: int, rounds: int) -> Phase:
    """One round of a step. Hops of one dtype share their staging, and so their messages."""
    return _Exchange(hops, rank, turn, rounds).phase()


class _Exchange:
    def __init__(self, hops: Sequence[Hop], rank: int, turn: int, rounds: int) -> None:
        self.hops, self.rank, self.share = hops, rank, (turn, rounds)
        self.before: list[Instruction] = []
        self.during: list[Instruction] = []
        self.after: list[Instruction] = []
        self.messages: list[Message] = []
        self.staging = {hop.dtype: hop.staging for hop in hops}

    def phase(self) -> Phase:
        self._receive()
        self._send()
        ranks = max(hop.routing.ranks for hop in self.hops)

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
        by_peer: dict[tuple[int, DType], list[View]] = defaultdict(list)
        for hop in self.hops:
            routing = hop.routing
            for deal in outgoing(routing, self.rank):
                shard = hop.held[int(routing.offer_row[deal.offer])]
                for piece in pieces_of(routing, deal, hop.dtype.size):
                    if (view := view_of(shard, piece.held, *self.share)).size:
                        by_peer[int(routing.need_rank[deal.need]), hop.dtype].append(view)

        packed: dict[tuple[View, ...], View] = {}
        for (peer, dtype), views in sorted(by_peer.items()):
            for bundle in _bundles(views, dtype):
                parts = tuple(views[bundle])
                if parts not in packed:
                    packed[parts] = _in_one_stretch(parts) or self._pack(parts, dtype)
                self.messages.append(Message(peer, packed[parts], sends=True))

    def _pack(self, parts: Sequence[View], dtype: DType) -> View:
        flat, slots = self._stage(parts, dtype)
        self.before += map(Copy, slots, parts)
        return flat

    def _stage(self, parts: Sequence[View], dtype: DType) -> tuple[View, list[View]]:
        slots = [self.staging[dtype].take(part.shape) for part in parts]
        return slots[0].reshaped((sum(part.size for part in parts),)), slots

    def _receive(self) -> None:
        by_peer: dict[tuple[int, DType], list[_Arrival]] = defaultdict(list)
        found: dict[_Name, View] = {}
        results: list[tuple[Hop, View, list[_Name], list[float]]] = []
        for number, hop in enumerate(self.hops):
            routing = hop.routing
            if self.share[0] == 0:
                self._fill_gaps(hop)
            for _, alike in itertools.groupby(incoming(routing, self.rank), lambda d: d[:2]):
                deals = list(alike)
                factors = [float(routing.offer_factor[deal.offer]) for deal in deals]
                shard = hop.wanted[int(routing.need_row[deals[0].need])]
                pieces = pieces_of(routing, deals[0], hop.dtype.size)
                places = [view_of(shard, piece.wanted, *self.share) for piece in pieces]
                moving = [index for index, place in enumerate(places) if place.size]
                # The first combination reads two terms before it overwrites the result.
                early = deals[: 2 if len(set(factors)) == 1 else 1]
                direct = next((d for d in early if routing.offer_rank[d.offer] != self.rank), None)
                for deal, index in itertools.product(deals, moving):
                    name = _Name(number, deal.need, deal.offer, index)
                    peer = int(routing.offer_rank[deal.offer])
                    if peer == self.rank:
                        own = hop.held[int(routing.offer_row[deal.offer])]
                        found[name] = view_of(own, pieces[index].held, *self.share)
                    else:
                        arrival = _Arrival(name, places[index], deal == direct)
                        by_peer[peer, hop.dtype].append(arrival)
                for index in moving:
                    names = [_Name(number, deal.need, deal.offer, index) for deal in deals]
                    results.append((hop, places[index], names, factors))

        at_home = set(found)
        for (peer, dtype), arrivals in sorted(by_peer.items()):
            for bundle in _bundles([arrival.place for arrival in arrivals], dtype):
                found.update(self._land(peer, arrivals[bundle], dtype))
        for hop, place, names, factors in results:
            terms = [found[name] for name in names]
            narrow = hop.dtype.accumulator != hop.dtype
            work = fold(place, terms, factors, hop.routing.source.op, hop.work, narrow=narrow)
            (self.during if at_home.issuperset(names) else self.after).extend(work)

    def _land(
        self, peer: int, arrivals: Sequence[_Arrival], dtype: DType
    ) -> Iterator[tuple[_Name, View]]:
        """Receive one message, straight into the output if it fits there."""
        slots = [arrival.place for arrival in arrivals]
        flat = _in_one_stretch(slots) if all(arrival.direct for arrival in arrivals) else None
        if flat is None:
            flat, slots = self._stage(slots, dtype)
        self.messages.append(Message(peer, flat, sends=False))
        return zip((arrival.name for arrival in arrivals), slots, strict=True)

    def _fill_gaps(self, hop: Hop) -> None:
        """A pending target holds the identity wherever nothing goes into it."""
        routing, target = hop.routing, hop.routing.target
        if target.op is None and (target.summand >= 0).all():
            return
        covered: dict[int, int] = defaultdict(int)
        for deal in {deal[:2]: deal for deal in incoming(routing, self.rank)}.values():
            elements = routing.shared(ints([deal.offer]), ints([deal.need]))
            covered[int(routing.need_row[deal.need])] += int(elements[0])
        for row, shard in hop.wanted.items():
            if covered[row] < shard.size:
                self.before.append(Fill(shard, hop.target_dtype.identity(target.op or "sum")))


def _bundles(views: Sequence[View], dtype: DType) -> list[slice]:
    """Which pieces share a message. This depends on sizes alone, so both ends agree."""
    if len(views) <= FEW_PIECES and all(view.size * dtype.size >= LARGE_BYTES for view in views):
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
