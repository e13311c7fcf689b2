"""When each part of a plan runs, and how long each buffer lives. Both follow from its graph."""

from collections import defaultdict
from collections.abc import Hashable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from .plan import Plan, buffer_node, step_node
from .routing import Routing
from .steps import Buffer, Move, Step, Tensor, buffers_of, routing_between


class Reshard(NamedTuple):
    """One tensor going from one buffer to the next. Its round `r` runs in phase `start + r`.

    A move is one reshard, or two if it has a `via`.
    """

    step: Step | None
    """None where a tensor needs no step, and every rank copies its own shards."""
    number: int
    """The step's position in the plan, counting from 1."""
    move: Move
    input: Buffer
    output: Buffer
    start: int
    depth: int
    """How many reshards of this tensor come before it."""
    adjoint: bool

    @property
    def rounds(self) -> int:
        return self.step.rounds if self.step else 1

    @property
    def stop(self) -> int:
        """The phase after the last round."""
        return self.start + self.rounds

    def routing(self) -> Routing:
        return routing_between(self.step, self.input, self.output, self.adjoint)

    def signature(self) -> Hashable:
        """Return a key that reshards with the same routing and dtypes share."""
        ends = self.input.layout, self.input.dtype, self.output.layout, self.output.dtype
        return ends, self.step and (self.step.groups, self.step.replicas)


class Lifetime(NamedTuple):
    """The phases in which an intermediate buffer is first written and last read.

    A `pipelined` buffer holds only one chunk at a time, since the next phase consumes each chunk.
    """

    first: int
    last: int
    pipelined: bool


class Phase(NamedTuple):
    """The reshards that run concurrently. If `independent`, none needs the previous phase."""

    number: int
    reshards: list[Reshard]
    independent: bool


class Schedule:
    """Assigns a plan's steps to phases, and finds how long each intermediate buffer lives."""

    def __init__(self, plan: Plan) -> None:
        self.graph, self._adjoint = plan.graph(), plan.is_adjoint
        self._ends = {end.name for t in plan.tensors for end in (t.source, t.target)}
        self._writer: dict[str, Reshard] = {}
        # The verifier has shown that the steps are in a topological order.
        self._by_step = {
            step_node(number): self._reshards_of(step_node(number), number)
            for number in range(1, len(plan.steps) + 1)
        }
        self.reshards = [reshard for group in self._by_step.values() for reshard in group]
        """The reshards of all steps, in the plan's order."""
        first = min((reshard.start for reshard in self.reshards), default=0)
        self.copies = [
            self._copy(tensor, first)
            for tensor in plan.tensors
            if self.graph.has_edge(buffer_node(tensor.source), buffer_node(tensor.target))
        ]
        """A local copy for each tensor whose target no step writes."""

    def _reshards_of(self, node: str, number: int) -> list[Reshard]:
        """Return a step's reshards, starting at its `start` or else once its inputs are ready."""
        step = self.graph.nodes[node]["step"]
        start = step.start
        if start is None:
            edges: Any = self.graph.in_edges(node, data="moves")
            start = max(self.ready(move) for _, _, moves in edges for move in moves)
        reshards = []
        for move in step.moves:
            before = self._writer.get(move.input.name)
            depth = before.depth + 1 if before else 0
            for offset, ends in enumerate(pairwise(buffers_of(move))):
                reshards.append(
                    Reshard(
                        step, number, move, *ends, start + offset, depth + offset, self._adjoint
                    )
                )
                self._writer[ends[1].name] = reshards[-1]
        return reshards

    def _copy(self, tensor: Tensor, start: int) -> Reshard:
        move = Move(tensor=tensor.name, input=tensor.source, output=tensor.target)
        return Reshard(None, 0, move, move.input, move.output, start, 0, self._adjoint)

    def ready(self, move: Move) -> int:
        """Return the first phase in which a move can read its input.

        If the move that writes the input uses the same chunks, the two are pipelined one phase
        apart.
        """
        writer = self._writer.get(move.input.name)
        if writer is None:
            return 0
        return writer.start + 1 if writer.move.slices == move.slices else writer.stop

    @cached_property
    def lifetimes(self) -> dict[str, Lifetime]:
        """The lifetime of each buffer that is neither a source nor a target, by name."""
        lifetimes = {}
        for name, writer in self._writer.items():
            if name in self._ends:
                continue
            if name != writer.move.output.name:  # a via, which lies inside its step
                lifetimes[name] = Lifetime(writer.start, writer.stop, pipelined=True)
                continue
            edges: Any = self.graph.out_edges(buffer_node(writer.output), data="moves")
            # A step's first reshard has its start and its rounds.
            reads = [(self._by_step[node][0], move) for _, node, moves in edges for move in moves]
            last = max([writer.stop, *(reader.stop for reader, _ in reads)]) - 1
            pipelined = [(reader.start, move.slices) for reader, move in reads] == [
                (writer.start + 1, writer.move.slices)
            ]
            lifetimes[name] = Lifetime(writer.start, last, pipelined)
        return lifetimes

    @cached_property
    def phases(self) -> list[Phase]:
        """The phases in which anything runs, in order."""
        running: dict[int, list[Reshard]] = defaultdict(list)
        for reshard in (*self.reshards, *self.copies):
            for number in range(reshard.start, reshard.stop):
                running[number].append(reshard)
        phases: list[Phase] = []
        written: set[str] = set()
        for number, reshards in sorted(running.items()):
            independent = written.isdisjoint(reshard.input.name for reshard in reshards)
            phases.append(Phase(number, reshards, independent))
            written = {reshard.output.name for reshard in reshards}
        return phases
