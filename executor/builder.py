"""Builds one rank's program, phase by phase."""

from collections.abc import Sequence

from ..ir.dtypes import DTYPES, DType
from ..ir.layout import tiling_of
from ..ir.runs import Run
from ..ir.slices import window
from ..ir.steps import Buffer, Step
from .arena import Arena, Temporary
from .collectives import Natives, collective, runs_natively
from .exchange import Hop, exchange
from .frames import Frame
from .pieces import deals_of
from .program import Phase, Program, Strides, View
from .stages import Pipeline, Transfer


class Builder:
    def __init__(self, ends: Sequence[Buffer], rank: int, strides: Sequence[Strides]) -> None:
        """`strides` has an entry, in elements, for each shard that the rank has of `ends`."""
        self.rank = rank
        given = enumerate(strides)
        self.shards: dict[str, dict[int, View]] = {}
        for end in ends:
            tiling = tiling_of(end.layout)
            self.shards[end.name] = {
                row: View(memory, 0, tiling.shape(row), steps)
                for row, (memory, steps) in zip(tiling.rows_of(rank), given, strict=False)
            }
        self.arena = Arena(len(strides))
        self.phases: list[Phase] = []

    def build(self, pipelines: Sequence[Pipeline], natives: Natives, allowance: int) -> Program:
        independent: set[int] = set()
        for pipeline in pipelines:
            if pipeline.steps and runs_natively(pipeline.steps[0], natives):
                self._add_collective(pipeline.steps[0])
            else:
                self._add_pipeline(pipeline)
            if len(pipeline.stages) == 1:
                independent.update(range(len(self.phases) - pipeline.rounds, len(self.phases) - 1))
        # The allowance assumes the worst strides. What these leave of it lets rounds overlap.
        regions, size = self.arena.pack(independent)
        if independent and size > allowance:
            return Program(tuple(self.phases), *self.arena.pack())
        phases = (p._replace(lingers=n in independent) for n, p in enumerate(self.phases))
        return Program(tuple(phases), regions, size)

    def _add_collective(self, step: Step) -> None:
        (move,) = step.moves
        held, wanted = (
            next(iter(self._frame(buffer).shards.values()), None)
            for buffer in (move.input, move.output)
        )
        assert wanted is not None
        staging = self._temporary(DTYPES[move.input.dtype])
        self.phases.append(collective(step, self.rank, held, wanted, staging))

    def _add_pipeline(self, pipeline: Pipeline) -> None:
        """In each phase, every stage works one round behind the stage before it."""
        stages, rank = pipeline.stages, self.rank
        deals = {t: deals_of(t.routing, rank, t.transposed) for stage in stages for t in stage}
        handed_on: dict[str, Frame] = {}
        for tick in range(pipeline.rounds + len(stages) - 1):
            active = [
                (depth, transfer)
                for depth, stage in enumerate(stages)
                for transfer in stage
                if 0 <= tick - depth < pipeline.rounds
            ]
            # Outputs outlive the phase, so they go on the stack below all staging.
            frames = [
                self._frames(transfer, tick - depth, handed_on, depth < len(stages) - 1)
                for depth, transfer in active
            ]
            handed_on = {t.target.name: f for (_, t), (_, f) in zip(active, frames, strict=True)}
            lanes = dict.fromkeys((depth, DTYPES[t.source.dtype]) for depth, t in active)
            staging = {lane: self._temporary(lane[1]) for lane in lanes}
            # A wider dtype goes on the low stack, whose alignment does not depend on the total.
            work = {
                dtype: self.arena.new(dtype.accumulator, len(self.phases), high=False)
                for dtype in dict.fromkeys(dtype for _, dtype in lanes)
            }
            hops = []
            for (depth, transfer), (held, wanted) in zip(active, frames, strict=True):
                dtype = DTYPES[transfer.source.dtype]
                blank = transfer.blank if wanted.compact or tick == depth else None
                rooms = staging[depth, dtype], work[dtype]
                hops.append(Hop(deals[transfer], held, wanted, transfer.op, blank, *rooms))
            self.phases.append(exchange(hops, rank))

    def _frames(
        self, transfer: Transfer, turn: int, handed_on: dict[str, Frame], hands_on: bool
    ) -> tuple[Frame, Frame]:
        runs = window(transfer.slices, transfer.source.layout.shape, turn)
        held = handed_on.get(transfer.source.name) or self._frame(transfer.source, runs)
        self._keep(held)
        return held, self._frame(transfer.target, runs, compact=hands_on)

    def _frame(
        self, buffer: Buffer, runs: dict[int, list[Run]] | None = None, *, compact: bool = False
    ) -> Frame:
        """A buffer's frame for this phase, with room made for it if it has none yet."""
        frame = Frame(tiling_of(buffer.layout), runs or {}, compact=compact)
        if compact or buffer.name not in self.shards:
            room = self._temporary(DTYPES[buffer.dtype])
            rows = frame.tiling.rows_of(self.rank)
            self.shards[buffer.name] = {row: room.take(frame.shape(row)) for row in rows}
        frame.shards = self.shards[buffer.name]
        self._keep(frame)
        return frame

    def _keep(self, frame: Frame) -> None:
        for view in frame.shards.values():
            self.arena.keep(view, len(self.phases))

    def _temporary(self, dtype: DType) -> Temporary:
        return self.arena.new(dtype, len(self.phases), high=len(self.phases) % 2 == 0)
