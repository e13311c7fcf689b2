"""Staged routes that are worth pricing on a mesh of any size, the likeliest first."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

import numpy as np

from ..ir.geometry.columns import key, total_alike
from ..ir.geometry.index_sets import dim_to_split
from ..ir.layout.layout import Layout, shard_table
from ..ir.layout.mesh import Mesh, same_grid
from ..ir.layout.owners import OwnerLayout
from ..ir.layout.placements import Cyclic, Partial, Replicate, Shard, Split
from ..ir.layout.relays import RelayLayout
from ..ir.limits import MAX_RANKS
from ..ir.nodes import node_of
from .axiswise import best_by_axis, through_replica
from .drafts import Draft, cut_evenly, factors_of, few_axes_at_a_time
from .edges import Edge
from .problem import Problem
from .traffic import ELEMENTS, FAR, PIECES

# Owners are worked out piece by piece in Python, so on more ranks an even spread stands in.
_FEW_RANKS = 64
_MOST_KEPT_PIECES = 2**12
_WIDEST_AXIS = 8
_NEGLIGIBLE = 0.01

Stop = Draft | Layout | None
Stops = Sequence[Stop]


class Staging:
    def __init__(
        self, problem: Problem, direct: Edge | None, seconds_to_beat: Callable[[], float]
    ) -> None:
        self.problem, self.direct = problem, direct
        self.held, self.wanted = shard_table(problem.source), shard_table(problem.target)
        live = self.wanted.live
        self._wanted_tile = key(self.wanted.region_id[live], self.wanted.summand[live])
        self._layout = cache(Draft.layout)
        self.seconds_to_beat = seconds_to_beat

    def routes(self) -> Iterator[list[Layout]]:
        for stops in self._stops():
            layouts = (self._layout(stop) if isinstance(stop, Draft) else stop for stop in stops)
            if found := list(dict.fromkeys(layout for layout in layouts if layout)):
                yield found

    def _stops(self) -> Iterator[Stops]:
        if self.direct is None:
            yield from self._between_operations()
            return
        load = self.direct.load
        if self.problem.objective == "bytes" and self.held.op:
            yield [self._owners]  # only these are sure to reach the floor
        if not self.detours_can_help:
            if load.sent.max() > load.received.max():
                yield [self._owners or self._gathering(self._ends()[1])[-1]]
            return
        if self._messages_rule:
            yield from itertools.islice(self._hierarchical(narrow=True), 1)
        yield from self._hierarchical(narrow=False)
        if self.problem.nodes:
            yield from self._striped()
            yield from self._on_rails()
        if self._messages_rule or self.problem.nodes:
            yield from self._in_few_axes()
            yield from best_by_axis(self.problem, self.seconds_to_beat())
            if len(self.problem.ranks) <= _FEW_RANKS and not self.wanted.op:
                yield through_replica(self.problem.source)

    @property
    def detours_can_help(self) -> bool:
        """On one node, final values take extra bytes only to save messages."""
        return bool(self.held.op) or self.problem.nodes is not None or self._messages_rule

    @cached_property
    def _messages_rule(self) -> bool:
        """Whether two steps would save more in messages than the second adds in latency."""
        if self.direct is None:
            return False
        topology, ranks = self.problem.topology, len(self.problem.ranks)
        peers = min(ranks - 1, int(self.direct.load.traffic[:, PIECES].sum(axis=0).max()))
        overhead = max(topology.intra.overhead, topology.inter.overhead * bool(self.problem.nodes))
        saved = (peers - 2 * (math.sqrt(peers + 1) - 1)) * overhead
        return saved > max(self.problem.step_seconds, _NEGLIGIBLE * self.problem.floor.seconds)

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

    def _levels(self, end: Draft, axes: list[int], narrow: bool) -> list[Draft | None]:
        """An end with ever more of `axes` splitting it: those inside a node, maybe half, all."""
        local = end.local_axes(self.problem.nodes) if self.problem.nodes else []
        near, far = ([axis for axis in axes if (axis in local) == side] for side in (True, False))
        half = next(iter(cut_evenly(end.mesh, far[::-1], 2)), 0) if narrow else 0
        levels: list[Draft | None] = []
        for group in (near, far[len(far) - half :], far[: len(far) - half]):
            end = end.spread(group)
            levels.append(end if group else None)
        levels[-1] = end if axes else None
        return levels

    def _reducing(
        self, source: Draft | None, target: Draft | None, narrow: bool = False
    ) -> list[Draft | None]:
        if source is None or not source.shape:
            return [None] * 3
        same_mesh = target is not None and same_grid(source.mesh, target.mesh)
        wishes = target.placements if target and same_mesh else [None] * len(source.placements)
        # A sum that stays pending is not reduced, and the last step alone makes an axis pending.
        free = [axis for axis, wish in enumerate(wishes) if not isinstance(wish, Partial)]
        axes = [axis for axis in source.axes(Partial) if axis in free]
        if not axes or (target and self.wanted.op and not same_mesh):
            return [None] * 3
        # Replicas share the work, each on the part that its own ranks will want if it can.
        for axis in (axis for axis in source.axes(Replicate) if axis in free):
            wish = wishes[axis]
            source = (
                source.placed(axis, Shard(wish.dim))
                if isinstance(wish, Split)
                else source.spread([axis])
            )
        return self._levels(source, axes, narrow)

    def _gathering(self, target: Draft | None, narrow: bool = False) -> list[Draft | None]:
        if target is None or not target.shape:
            return [None] * 3
        return self._levels(target, target.axes(Replicate), narrow)

    @cached_property
    def _owners(self) -> Layout | None:
        problem, replicas = self.problem, int(total_alike(self._wanted_tile, 1).max(initial=0))
        if self.wanted.op or replicas < 2 or self.direct is None:
            return None
        if not (self.held.op and problem.objective == "bytes"):
            if len(problem.ranks) > _FEW_RANKS and problem.target.mesh:
                return None
            kept = len(self.direct.load.routing.local_overlaps[0])
            if not self.held.op and kept * replicas > _MOST_KEPT_PIECES:
                return None
        return OwnerLayout(problem.source, problem.target)

    def _relays(self, end: Layout, draft: Draft | None, on_mesh: Draft | None) -> Stop:
        """Each element of an end once on a node: by placements, or by rule if nodes cut across."""
        nodes, table = self.problem.nodes, shard_table(end)
        if nodes is None or not end.shape or (table.op and end is self.problem.target):
            return on_mesh
        node = node_of(nodes, table.rank_bound)[table.rank[table.live]]
        team = total_alike(key(table.region_id[table.live], node), 1).max(initial=0)
        spanned = 1
        if draft and on_mesh:
            local = set(draft.local_axes(nodes)) - set(draft.axes(Split))
            spanned = math.prod(draft.mesh.shape[axis] for axis in local)
        return RelayLayout(end, nodes) if team > spanned else on_mesh

    def _stages(self, narrow: bool = False) -> tuple[list[Stop], list[Stop]]:
        """The levels of reducing the source, and of gathering the target, the nodes' own first."""
        source, target = self._ends(_WIDEST_AXIS if narrow else MAX_RANKS)
        inside, *reduced = self._reducing(source, target, narrow)
        relays, *spread = self._gathering(target, narrow)
        first = (
            self._relays(self.problem.source, source, inside)
            if self.held.op and not self.wanted.op
            else inside
        )
        return [first, *reduced], [self._relays(self.problem.target, target, relays), *spread]

    def _hierarchical(self, narrow: bool) -> Iterator[Stops]:
        """Reduce inside nodes, cross between them once, and gather inside them."""
        assert self.direct is not None
        (inside, partly, reduced), (relays, gathered, spread) = self._stages(narrow)
        middles: list[Stop] = [spread, None] if self.held.op or gathered else [None, spread]
        received = self.direct.load.received
        lopsided = received.max() > 2 * received.mean()
        narrows = self.problem.target_dtype.size < self.problem.dtype.size
        if self.problem.nodes or self._messages_rule or lopsided or narrows:
            middles.append(reduced)
        for first, last in itertools.product(*map(dict.fromkeys, ((inside, None), (relays, None)))):
            for middle in dict.fromkeys(middles):
                yield [first, partly, middle, gathered, last]
            yield [first, self._owners, last]
        if self.problem.nodes and reduced and spread:
            yield [inside, reduced, spread, relays]

    def _between_operations(self) -> Iterator[Stops]:
        """One operation is reduced in full before another becomes pending."""
        source, _ = self._ends()
        assert source is not None
        whole = source
        for axis, placement in enumerate(source.placements):
            whole = whole.placed(axis, Replicate()) if isinstance(placement, Partial) else whole
        inside, _, reduced = self._reducing(source, None)
        yield from ([reduced or whole], [whole], [reduced, whole], [inside, reduced or whole])

    def _in_few_axes(self) -> Iterator[Stops]:
        """Change a few axes at a time, so that each rank talks to few others in each step."""
        source, target = self._ends(_WIDEST_AXIS if self._messages_rule else MAX_RANKS)
        if target is None or self.wanted.op or not target.shape:
            return
        relays, _, spread = self._gathering(target)
        reduced = self._reducing(source, target)[-1]
        for goal, tail in ((target, []), (spread, [spread, relays])):
            if goal is None:
                continue
            if source is None or not same_grid(source.mesh, target.mesh):
                yield from (
                    [*way, *tail] for way in few_axes_at_a_time(self._like_source(goal), goal)
                )
                continue
            yield from ([*way, *tail] for way in few_axes_at_a_time(source, goal))
            if reduced:
                yield [reduced, *next(few_axes_at_a_time(reduced, goal), []), *tail]

    def _like_source(self, target: Draft) -> Draft:
        """On the target's mesh, a layout whose shards are shaped much like the source's."""
        draft = target
        for axis in target.axes(Split):
            draft = draft.placed(axis, Replicate())
        parts = [
            n / max(c.largest, 1) for n, c in zip(target.shape, self.held.partitions, strict=True)
        ]
        for axis in target.axes(Split):
            dim = int(np.argmax(parts))
            draft, parts[dim] = draft.placed(axis, Shard(dim)), parts[dim] / target.mesh.shape[axis]
        return draft

    def _on_rails(self) -> Iterator[Stops]:
        """Cut each node's data alike among its ranks, so that all NICs carry the same load."""
        source, target = self._ends()
        if source is None or target is None or not source.shape or self.wanted.op:
            return
        local = [end.local_axes(self.problem.nodes) for end in (source, target)]
        ranks = math.prod(source.mesh.shape[axis] for axis in local[0])
        if not self.direct or not self.direct.load.traffic[FAR].any() or ranks < 2:
            return
        by_node = [source, target]
        for side, axes in enumerate(local):
            for axis in axes:
                by_node[side] = by_node[side].placed(axis, Replicate())
        extents = list(map(min, *(draft.extents() for draft in by_node)))
        uncut = [n if n == whole else 0 for n, whole in zip(extents, source.shape, strict=True)]
        dim = dim_to_split(uncut if max(uncut) >= ranks else extents, ranks)
        rails = []
        for draft, axes in zip(by_node, local, strict=True):
            block, held = extents[dim], draft.extents()[dim]
            for axis in axes:
                block = -(-block // draft.mesh.shape[axis])
                draft = draft.placed(
                    axis, Cyclic(dim, block) if held > extents[dim] else Shard(dim)
                )
            rails.append(draft)
        sending, receiving = rails
        yield from ([sending, receiving], [receiving], [sending])
        for middle in (
            sending.spread(sending.axes(Partial)),
            receiving.spread(receiving.axes(Replicate)),
        ):
            yield from ([sending, middle, receiving], [middle, receiving])

    def _striped(self) -> Iterator[Stops]:
        """Where a few ranks would use their NICs alone, spread the data over their nodes."""
        assert self.direct is not None
        problem, far = self.problem, self.direct.load.traffic[FAR, ELEMENTS]
        if self.wanted.op or not problem.source.shape or not far.any():
            return
        node = self.direct.load.routing.node
        evened: list[Stop] = []
        for way in far:
            ranks = problem.ranks[np.isin(node[problem.ranks], node[way > 0])]
            shape, mesh = problem.source.shape, Mesh([len(ranks)], ranks=ranks.tolist())
            lopsided = way.max() > 1.5 * way[ranks].mean()
            evened.append(
                Layout(shape, mesh, f"B({dim_to_split(shape, len(ranks))})") if lopsided else None
            )
        leaving, arriving = evened
        (inside, _, reduced), (relays, _, spread) = self._stages()
        if leaving:
            yield from (
                [leaving, arriving],
                [leaving],
                [leaving, spread, relays],
                [leaving, relays],
            )
        if arriving:
            yield from ([inside, arriving], [inside, reduced, arriving])
