"""Builds one rank's program, phase by phase."""

from collections.abc import Hashable, Sequence
from functools import cache
from itertools import pairwise

from ..ir.chunks import chunk_ranges
from ..ir.dtypes import DTYPES, DType
from ..ir.geometry.index_sets import StridedRange
from ..ir.layout.layout import shard_table
from ..ir.steps import Buffer, Step
from ..ir.timeline import Leg, by_phase
from .arena import Arena, Temporary
from .collectives import Natives, collective, posts_together, runs_natively
from .exchange import Hop, exchange
from .frames import Frame
from .legs import Dealings, dealings, handed_on
from .pieces import check_pieces
from .program import Phase, Program, Strides, View

AtWork = Sequence[tuple[Leg, int]]


class Builder:
    def __init__(
        self,
        ends: Sequence[Buffer],
        legs: Sequence[Leg],
        rank: int,
        strides: Sequence[Strides],
        natives: Natives,
        *,
        transposed: bool,
    ) -> None:
        """`strides` has an entry, in elements, for each shard that the rank has of `ends`."""
        self.legs, self.rank, self.natives, self.transposed = legs, rank, natives, transposed
        given = enumerate(strides)
        self.shards: dict[str, dict[int, View]] = {}
        for end in ends:
            table = shard_table(end.layout)
            self.shards[end.name] = {
                row: View(memory, 0, table.shape(row), steps)
                for row, (memory, steps) in zip(table.rows_of(rank), given, strict=False)
            }
        self.compact = handed_on(legs, ends)
        self.depth = {end.name: 0 for end in ends}
        for leg in legs:
            self.depth[leg.target.name] = self.depth[leg.source.name] + 1
        self.ranks = max(shard_table(end.layout).rank_bound for end in ends)
        self.arena = Arena(len(strides))
        self.phases: list[Phase] = []
        self._dealt: dict[Hashable, Dealings] = {}

    def build(self, allowance: int) -> Program:
        check_pieces(sum(sum(map(len, self._dealings(g).deals)) * g.rounds for g in self.legs))
        timeline = by_phase(self.legs)
        natives = {} if self.transposed else self._native_steps(timeline)
        timeline = [
            at_work
            for at_work in timeline
            if at_work[0][0].number not in natives or at_work[0][0] is natives[at_work[0][0].number]
        ]
        for at_work in timeline:
            leg = at_work[0][0]
            native = leg.step if leg.number in natives else None
            phase = self._collective(native) if native else self._exchange(at_work)
            steps = {leg.number: leg.step.kind for leg, _ in at_work if leg.step}
            alone = leg.step if len(at_work) == 1 and not self.transposed else None
            together = bool(alone and posts_together(alone, self.natives))
            self.phases.append(phase._replace(steps=tuple(steps.items()), together=together))
        independent = {
            number
            for number, (now, then) in enumerate(pairwise(timeline))
            if now[0][0].number not in natives
            and {leg.target.name for leg, _ in now}.isdisjoint(leg.source.name for leg, _ in then)
        }
        # The allowance assumes the worst strides. What these leave of it lets phases overlap.
        regions, size = self.arena.pack(independent)
        if independent and size > allowance:
            return Program(self.rank, tuple(self.phases), *self.arena.pack())
        phases = (p._replace(lingers=n in independent) for n, p in enumerate(self.phases))
        return Program(self.rank, tuple(phases), regions, size)

    def _native_steps(self, timeline: Sequence[AtWork]) -> dict[int, Leg]:
        """The first leg of each step that has its phases to itself and is the backend's own."""
        crowded = {leg.number for at_work in timeline if len(at_work) > 1 for leg, _ in at_work}
        return {
            leg.number: leg
            for leg in reversed(self.legs)
            if leg.step and leg.number not in crowded and runs_natively(leg.step, self.natives)
        }

    def _collective(self, step: Step) -> Phase:
        (move,) = step.moves
        room = self._temporary(DTYPES[move.output.dtype])
        held, wanted = (
            next(iter(self._frame(buffer, {}, room).shards.values()), None)
            for buffer in (move.input, move.output)
        )
        assert wanted is not None
        return collective(step, self.rank, held, wanted, self._temporary(room.dtype))

    def _exchange(self, at_work: AtWork) -> Phase:
        windows = [chunk_ranges(leg.slices, leg.source.layout.shape, turn) for leg, turn in at_work]
        legs = [leg for leg, _ in at_work]
        # Inputs come first, as a buffer that holds one round is about to get room for the next.
        held = [self._frame(leg.source, runs) for leg, runs in zip(legs, windows, strict=True)]
        # Outputs outlive the phase, so they go on the stack below all staging.
        room_for = cache(self._temporary)
        wanted = [
            self._frame(leg.target, runs, room_for(DTYPES[leg.target.dtype]))
            for leg, runs in zip(legs, windows, strict=True)
        ]
        dealt = list(map(self._dealings, legs))
        lanes = [(self.depth[leg.target.name], d.wire) for leg, d in zip(legs, dealt, strict=True)]
        staging = {lane: self._temporary(lane[1]) for lane in dict.fromkeys(lanes)}
        # A wider dtype goes on the low stack, whose alignment does not depend on the total.
        work = {
            dtype: self.arena.new(dtype.accumulator, len(self.phases), high=False)
            for dtype in dict.fromkeys(dtype for _, dtype in lanes)
        }
        parts = []
        for (_, turn), own, source, target, lane in zip(
            at_work, dealt, held, wanted, lanes, strict=True
        ):
            blank = own.blank if target.compact or turn == 0 else None
            parts.append(
                Hop(own.deals, source, target, own.op, blank, staging[lane], work[own.wire])
            )
        return exchange(parts, self.rank, self.ranks)

    def _dealings(self, leg: Leg) -> Dealings:
        """Tensors of one geometry deal alike."""
        ends = [(end.layout, end.dtype) for end in (leg.source, leg.target)]
        alike = (*ends, leg.step and (leg.step.groups, leg.step.replicas))
        if alike not in self._dealt:
            self._dealt[alike] = dealings(leg, self.rank, self.transposed)
        return self._dealt[alike]

    def _frame(
        self, buffer: Buffer, runs: dict[int, list[StridedRange]], room: Temporary | None = None
    ) -> Frame:
        """A buffer's frame for this phase. An output takes `room` if it has no memory yet."""
        compact = buffer.name in self.compact
        frame = Frame(shard_table(buffer.layout), DTYPES[buffer.dtype], runs, compact=compact)
        if room and (compact or buffer.name not in self.shards):
            rows = frame.table.rows_of(self.rank)
            self.shards[buffer.name] = {row: room.take(frame.shape(row)) for row in rows}
        frame.shards = self.shards[buffer.name]
        for view in frame.shards.values():
            self.arena.keep(view, len(self.phases))
        return frame

    def _temporary(self, dtype: DType) -> Temporary:
        return self.arena.new(dtype, len(self.phases), high=len(self.phases) % 2 == 0)
