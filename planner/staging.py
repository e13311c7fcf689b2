"""Staged routes that are worth pricing on a mesh of any size, the likeliest first."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from ..ir.layout import Layout, tiling_of
from ..ir.limits import MAX_RANKS
from ..ir.mesh import Mesh, same_grid
from ..ir.owners import OwnerLayout
from ..ir.placements import Pending, Replicate, Shard, Split
from ..ir.relays import RelayLayout
from ..ir.runs import dim_to_split
from .drafts import Draft, factors_of
from .edges import Edge
from .problem import Problem
from .traffic import ELEMENTS, FAR, PIECES

# Rules are worked out rank by rank in Python, which is slow past this.
_MOST_RANKS_FOR_RULES = 1024
_MOST_KEPT_PIECES = 2**12
_WIDEST_AXIS = 8

Stop = Draft | Layout | None
Stops = Sequence[Stop]


class Staging:
    def __init__(self, problem: Problem, direct: Edge | None) -> None:
        self.problem, self.direct = problem, direct
        self.held, self.wanted = tiling_of(problem.source), tiling_of(problem.target)
        self.replicas = int(
            np.bincount(
                self.wanted.tile[self.wanted.live] * self.wanted.summands
                + self.wanted.summand[self.wanted.live]
            ).max(initial=0)
        )
        self._layouts: dict[Draft, Layout | None] = {}

    def routes(self) -> Iterator[list[Layout]]:
        for stops in self._stops():
            layouts = (self._layout(stop) if isinstance(stop, Draft) else stop for stop in stops)
            if found := list(dict.fromkeys(layout for layout in layouts if layout)):
                yield found

    def _layout(self, draft: Draft) -> Layout | None:
        if draft not in self._layouts:
            self._layouts[draft] = draft.layout()
        return self._layouts[draft]

    def _stops(self) -> Iterator[Stops]:
        if self.direct is None:
            yield from self._between_operations()
        elif self.problem.objective == "bytes" and self.held.op and not self.wanted.op:
            yield [self._owners]  # only these are sure to reach the floor
        if self.direct is not None and self.detours_can_help:
            yield from self._hierarchical()
            if self._messages_rule:
                yield from self._in_fewer_messages()
            yield from self._striped()
        elif self.direct and self.direct.load.sent.max() > self.direct.load.received.max():
            yield [self._owners]

    @property
    def detours_can_help(self) -> bool:
        """On one node, final values take extra bytes only to save messages."""
        return bool(self.held.op) or self.problem.nodes is not None or self._messages_rule

    @cached_property
    def _messages_rule(self) -> bool:
        """Whether two steps would save more in messages than the second adds in latency."""
        if self.direct is None:
            return False
        link = self.problem.topology.intra
        pieces = int(self.direct.load.traffic[:, PIECES].sum(axis=0).max())
        peers = min(len(self.problem.ranks) - 1, pieces)
        saved = peers - 2 * (math.sqrt(peers + 1) - 1)
        overhead = max(
            link.overhead, self.problem.topology.inter.overhead * bool(self.problem.nodes)
        )
        return saved * overhead > link.latency + link.overhead

    def _ends(self, widest: int = MAX_RANKS) -> tuple[Draft | None, Draft | None]:
        """The source and the target, with their mesh axes factored."""
        ends = self.problem.source, self.problem.target
        source, target = (Draft.of(end) if end.mesh else None for end in ends)
        nodes = self.problem.nodes
        if source and target and same_grid(source.mesh, target.mesh):
            factors = factors_of([source, target], nodes, widest)
            return source.factored(factors), target.factored(factors)
        source, target = (
            end and end.factored(factors_of([end], nodes, widest)) for end in (source, target)
        )
        return source, target

    def _in_two_levels(
        self, end: Draft | None, kind: type[Pending | Replicate]
    ) -> list[Draft | None]:
        """An end with its axes of one kind turned to splits: those inside a node, then all."""
        if end is None or not end.shape:
            return [None, None]
        local, axes = end.local_axes(self.problem.nodes), end.axes(kind)
        near = end.spread(axis for axis in axes if axis in local)
        everywhere = near.spread(axis for axis in axes if axis not in local)
        inside = near if near != end and self.problem.nodes is not None else None
        return [inside, everywhere if everywhere != end else None]

    @cached_property
    def _owners(self) -> Layout | None:
        problem = self.problem
        if self.wanted.op or self.replicas < 2:
            return None
        if not (self.held.op and problem.objective == "bytes"):
            kept = len(self.direct.load.routing.at_home[0]) if self.direct else 0
            if len(problem.ranks) > _MOST_RANKS_FOR_RULES and problem.target.mesh:
                return None
            if not self.held.op and kept * self.replicas > _MOST_KEPT_PIECES:
                return None
        return OwnerLayout(problem.source, problem.target)

    def _relays(self, on_mesh: Draft | None) -> Stop:
        """Each wanted element once on a node: by placements, or by rule if nodes cut across."""
        nodes, wanted = self.problem.nodes, self.wanted
        if nodes is None or wanted.op or self.direct is None:
            return on_mesh
        node = self.direct.load.routing.node[wanted.rank[wanted.live]]
        _, teams = np.unique(
            wanted.tile[wanted.live] * (node.max(initial=0) + 1) + node, return_counts=True
        )
        spanned = 1
        if on_mesh:
            spanned = len(tiling_of(self.problem.target).rank) // len(set(wanted.tile.tolist()))
            spanned //= math.prod(on_mesh.mesh.shape[axis] for axis in on_mesh.axes(Replicate))
        return (
            RelayLayout(self.problem.target, nodes)
            if teams.max(initial=0) > max(spanned, 1)
            else on_mesh
        )

    def _hierarchical(self) -> Iterator[Stops]:
        """Reduce inside nodes, cross between them once, and gather inside them."""
        source, target = self._ends()
        reduced_inside, reduced = self._in_two_levels(source, Pending)
        relays, spread = self._in_two_levels(target, Replicate)
        relays_or_rule = self._relays(relays)
        middles: list[Stop] = [spread, None] if self.held.op else [None, spread]
        load = self.direct.load if self.direct else None
        lopsided = load is not None and load.received.max() > 2 * load.received.mean()
        if self.problem.nodes is not None or self._messages_rule or lopsided:
            middles.append(reduced)
        middles.append(self._owners)
        for first, last in itertools.product((reduced_inside, None), (relays_or_rule, None)):
            for middle in middles:
                yield [first, middle, last]

    def _between_operations(self) -> Iterator[Stops]:
        """One operation is reduced in full before another becomes pending."""
        source, _ = self._ends()
        assert source is not None
        whole = source
        for axis, placement in enumerate(source.placements):
            whole = whole.placed(axis, Replicate()) if isinstance(placement, Pending) else whole
        reduced_inside, reduced = self._in_two_levels(source, Pending)
        yield from ([reduced or whole], [reduced, whole], [reduced_inside, reduced or whole])

    def _in_fewer_messages(self) -> Iterator[Stops]:
        """Change a few axes at a time, so that each rank talks to few others in each step."""
        source, target = self._ends(_WIDEST_AXIS)
        if target is None or self.wanted.op or not target.shape:
            return
        relays, spread = self._in_two_levels(target, Replicate)
        reduced = self._in_two_levels(source, Pending)[1]
        for goal, gathers in dict.fromkeys([(target, False), (spread or target, True)]):
            start = (
                source
                if source and same_grid(source.mesh, target.mesh)
                else self._like_source(goal)
            )
            tail = [goal, relays] if gathers and spread else []
            if gathers and not spread:
                continue
            for steps in _few_axes_at_a_time(start, goal):
                yield [*steps, *tail]
            if reduced and start is source and not gathers:
                yield [reduced, *next(_few_axes_at_a_time(reduced, goal), [])]

    def _like_source(self, target: Draft) -> Draft:
        """On the target's mesh, a layout whose shards are shaped much like the source's."""
        extents = [cuts.largest for cuts in self.held.cuts]
        draft = target
        for axis in target.axes(Split):
            draft = draft.placed(axis, Replicate())
        parts = [
            whole / max(extent, 1) for whole, extent in zip(target.shape, extents, strict=True)
        ]
        for axis in target.axes(Split):
            dim = parts.index(max(parts))
            draft, parts[dim] = draft.placed(axis, Shard(dim)), parts[dim] / target.mesh.shape[axis]
        return draft

    def _striped(self) -> Iterator[Stops]:
        """Where a few ranks would use their NICs alone, even the data out on either side."""
        assert self.direct is not None
        far = self.direct.load.traffic[FAR, ELEMENTS]
        if self.held.op or self.wanted.op or not self.problem.source.shape or not far.any():
            return
        evened: list[Stop] = []
        for end, way in zip((self.problem.source, self.problem.target), far, strict=True):
            ranks = sorted(end.ranks)
            lopsided = way.max() > 1.5 * way[ranks].mean()
            dim = dim_to_split(end.shape, len(ranks))
            evened.append(
                Layout(end.shape, Mesh([len(ranks)], ranks=ranks), f"B({dim})")
                if lopsided
                else None
            )
        yield from (evened, evened[:1], evened[1:])


def _few_axes_at_a_time(start: Draft, goal: Draft) -> Iterator[list[Draft]]:
    """Ways from one draft to another on its mesh, in two or three steps of even width."""
    sizes = start.mesh.shape
    changing = [
        a for a, size in enumerate(sizes) if size > 1 and start.placements[a] != goal.placements[a]
    ]
    for stages, order in itertools.product((2, 3), (changing[::-1], changing)):
        width = np.cumsum([math.log(sizes[axis]) for axis in order])
        if len(order) < stages:
            continue
        cuts = {
            int(np.abs(width[:-1] - width[-1] * n / stages).argmin()) + 1 for n in range(1, stages)
        }
        drafts = []
        for cut in sorted(cuts):
            draft = start
            for axis in sorted(order[:cut], key=lambda a: _depth(goal, a)):
                draft = draft.placed(axis, goal.placements[axis])
            drafts.append(draft)
        yield drafts


def _depth(draft: Draft, axis: int) -> int:
    return next((axes.index(axis) for axes in draft.nesting if axis in axes), 0)
