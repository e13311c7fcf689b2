"""Estimates the steps between the plain layouts of one mesh, with the cost model's formulas.

The estimates need only axis sizes, so thousands of ranks take no longer than a few. For a
collective along one axis on even shards, the estimate equals the cost model's price.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ...ir.calls import WIDEST_ALL_TO_ALL
from ...ir.dtypes import narrower
from ...ir.geometry.columns import Ints
from ...ir.kinds import Kind
from ...ir.layout.layout import Nesting
from ...ir.layout.placements import Partial, Shard
from ..cost.calls import span_of
from ..cost.model import Load, phase_seconds
from ..cost.nccl import RING_KINDS, Exchange, Span, exchange_seconds, ring_seconds
from ..problem import Problem
from .specs import Spec, nodes_on


class State(NamedTuple):
    """A plain layout, as a node of the search. Axes that it does not list are replicated."""

    nesting: Nesting
    """The axes that split each dim, outermost first."""
    partial: tuple[int, ...]
    """The axes that must still be reduced."""

    def split(self, axis: int, dim: int) -> "State":
        nesting = (*self.nesting[:dim], (*self.nesting[dim], axis), *self.nesting[dim + 1 :])
        return State(nesting, self.reduced(axis).partial)

    def reduced(self, axis: int) -> "State":
        return State(self.nesting, tuple([other for other in self.partial if other != axis]))

    def gathered(self, dim: int) -> "State":
        nesting = (*self.nesting[:dim], self.nesting[dim][:-1], *self.nesting[dim + 1 :])
        return State(nesting, self.partial)


class _Shards(NamedTuple):
    """The shape of a state's shards."""

    places: dict[int, tuple[int, int]]
    """For each axis that splits, its dim and the number of parts that the axes outside it make."""
    parts: list[int]
    """The number of parts into which each dim is split."""
    elements: float
    """The size of the largest shard."""
    leading: int
    """The first dim on which a shard has several indices."""


class StepEstimate(NamedTuple):
    seconds: float
    is_collective: bool
    """Whether the step is local, or one collective on just the ranks that need it."""


class MeshPrices:
    """Estimates the steps between layouts on the mesh of `source` and `target`."""

    def __init__(self, problem: Problem, source: Spec, target: Spec) -> None:
        mesh, stays_partial = source.mesh, bool(target.axes(Partial))
        self.topology, self.shape, self.sizes = problem.topology, problem.source.shape, mesh.shape
        reduced = problem.dtype if stays_partial else narrower(problem.dtype, problem.target_dtype)
        self._partial_bytes, self._reduced_bytes = problem.dtype.size, reduced.size
        node = nodes_on(mesh, problem.nodes)
        self.spans = {a: _span_along(node, a) for a, size in enumerate(mesh.shape) if size > 1}
        self._whole = span_of(np.zeros(node.size, np.int64), node.ravel())
        self.has_equal_nodes = all(s.fewest == s.most for s in (self._whole, *self.spans.values()))
        nccl = self.topology.nccl
        self._margin = 1 + nccl.error if nccl else 1
        world_size = max(int(problem.ranks[-1]) + 1, (nccl and nccl.world_size) or 0)
        self._is_world = world_size == node.size
        nodes = world_size * self._whole.nodes // node.size
        self._world = self._whole._replace(ranks=world_size, nodes=nodes)
        # For a split with explicit sizes, by axis and dim: its largest share over the mean.
        self._skews = {
            (axis, p.dim): max(p.sizes) * len(p.sizes) / sum(p.sizes)
            for end in (source, target)
            for axis, p in enumerate(end.placements)
            if isinstance(p, Shard) and p.sizes and any(p.sizes)
        }
        self.shards, self.estimate = cache(self._shards_of), cache(self._estimate)

    def with_margin(self, start: State, stop: State) -> float:
        """Estimate a step's seconds, plus the model's error on NCCL if it is no collective."""
        seconds, is_collective = self.estimate(start, stop)
        return seconds if is_collective else seconds * self._margin

    def collective_seconds(self, start: State, stop: State) -> float:
        """Estimate a step that is local or one collective. Any other step takes forever."""
        if self.kind(start, stop) == "exchange":
            return math.inf
        seconds, is_collective = self.estimate(start, stop)
        return seconds if is_collective else math.inf

    def call_seconds(self, kind: Kind, axis: int, elements: float) -> float:
        """Estimate a collective along one axis, without copies. `elements` is its larger buffer."""
        size, span = elements * self._reduced_bytes, self.spans[axis]
        if self.topology.nccl and kind in RING_KINDS:
            return ring_seconds(kind, size, span, self._whole.most, self.topology).total
        load, _ = self._load({axis: span.ranks}, size)
        if self.topology.nccl:
            return exchange_seconds(load, span, True, self.topology).total
        return self._message_seconds(load)

    def least_bytes(self, start: State, stop: State) -> int:
        """Return a lower bound on the bytes that all ranks together send in a step."""
        elements, ranks = math.prod(self.shape), self._whole.ranks
        held, wanted = (elements * ranks // math.prod(self.shards(s).parts) for s in (start, stop))
        summands = math.prod(self.sizes[a] for a in start.partial if a not in stop.partial)
        return (wanted * summands - min(held, wanted)) * self._reduced_bytes

    def _shards_of(self, state: State) -> _Shards:
        places, parts = {}, []
        for dim, axes in enumerate(state.nesting):
            parts.append(1)
            for axis in axes:
                places[axis] = dim, parts[-1]
                parts[-1] *= self.sizes[axis]
        extents = [-(-extent // n) for extent, n in zip(self.shape, parts, strict=True)]
        leading = next((dim for dim, extent in enumerate(extents) if extent > 1), len(extents))
        skew = math.prod(self._skews.get((axis, dim), 1) for axis, (dim, _) in places.items())
        return _Shards(places, parts, math.prod(extents) * skew, leading)

    def kind(self, start: State, stop: State) -> Kind:
        return self._kind_and_senders(start, stop)[0]

    def _kind_and_senders(self, start: State, stop: State) -> tuple[Kind, dict[int, float]]:
        """Return a step's kind, and how many ranks a rank reads from along each axis."""
        held, wanted, sizes = self.shards(start), self.shards(stop), self.sizes
        reads: dict[int, float] = {a: sizes[a] for a in start.partial if a not in stop.partial}
        reduced = len(reads)
        for axis, place in held.places.items():
            if wanted.places.get(axis) != place:
                inner = place[1] * sizes[axis] / wanted.parts[place[0]]
                reads[axis] = min(max(inner, 1), sizes[axis])
        if not reads:
            return "local", reads
        split = sum(axis in wanted.places for axis in reads)
        slices = len(wanted.places) - split > len(held.places) - (len(reads) - reduced)
        if slices or reduced not in (0, len(reads)) or split not in (0, len(reads)):
            return "exchange", reads
        if reduced:
            return "reduce_scatter" if split else "all_reduce", reads
        if any(count != sizes[axis] for axis, count in reads.items()):
            return "exchange", reads
        return "all_to_all" if split else "all_gather", reads

    def _estimate(self, start: State, stop: State) -> StepEstimate:
        held, wanted, topology = self.shards(start), self.shards(stop), self.topology
        size = self._partial_bytes if start.partial else self._reduced_bytes
        before, after = held.elements * size, wanted.elements * size
        kind, reads = self._kind_and_senders(start, stop)
        if start == stop:
            return StepEstimate(0, True)
        if kind == "local":
            return StepEstimate(topology.intra.overhead + after / topology.copy_bandwidth, True)
        cuts = list(enumerate(zip(held.parts, wanted.parts, strict=True)))
        packs = any(dim > held.leading and new > old for dim, (old, new) in cuts)
        unpacks = any(dim > wanted.leading and old > new for dim, (old, new) in cuts)
        span = self.spans[next(iter(reads))] if len(reads) == 1 else None
        if len(reads) == len(self.spans) and self._is_world:
            span = self._whole
        # A ring needs equal shards on each dim that changes.
        is_even = all(self.shape[dim] % max(pair) == 0 for dim, pair in cuts if pair[0] != pair[1])
        if topology.nccl and kind in RING_KINDS and span and is_even:
            call = ring_seconds(kind, max(before, after), span, self._whole.most, topology)
            copied: float = min(before, after) + before * packs + after * unpacks
            return StepEstimate(call.total + copied / topology.copy_bandwidth, True)

        summands = math.prod(self.sizes[axis] for axis in reads if axis in start.partial)
        load, kept = self._load(reads, after * summands)
        received = after * summands - kept
        if topology.nccl:
            # An all_to_all packs a piece once for each peer that wants it.
            packed = received * (packs or any(axis not in wanted.places for axis in reads))
            seconds = self._nccl_seconds(kind, load, span, self._crowding(start, stop))
            is_collective = kind == "all_to_all" and bool(span and span.ranks <= WIDEST_ALL_TO_ALL)
        else:
            packed = min(received, before) * packs
            seconds, is_collective = self._message_seconds(load), kind != "exchange"
        copied = kept + packed + received * (unpacks or summands > 1)
        return StepEstimate(seconds + copied / topology.copy_bandwidth, is_collective)

    def _crowding(self, start: State, stop: State) -> float:
        """Return how many times its share a rank sends, if ranks read only from their replica."""
        held = self.shards(start)
        return math.prod(
            min(max(held.parts[dim] / outer, 1), self.sizes[axis])
            for axis, (dim, outer) in self.shards(stop).places.items()
            if axis not in held.places and axis not in start.partial
        )

    def _load(self, reads: dict[int, float], size: float) -> tuple[Exchange, float]:
        """Return the traffic of a rank that needs `size` bytes, and the bytes that it has."""
        peers = math.prod(reads.values())
        near: float = math.prod(min(n, self.spans[axis].most) for axis, n in reads.items())
        # A rank that reads from part of an axis is, at worst, not in that part itself.
        missed = [axis for axis, count in reads.items() if count < self.sizes[axis]]
        on_own_node = all(self.spans[axis].nodes == 1 for axis in missed)
        far, nodes = (peers - near, peers / near - 1) if on_own_node else (peers, peers / near)
        piece, near = size / peers, near - (not missed)
        crossing = piece * far
        counts = round(near), round(far), round(nodes)
        load = Exchange(piece * near, crossing, crossing * self._whole.most, *counts)
        return load, piece * (not missed)

    def _message_seconds(self, load: Exchange) -> float:
        sizes = load.intra_bytes, load.inter_bytes, load.node_bytes
        return sum(phase_seconds(Load(*sizes, load.intra_peers, load.inter_peers), self.topology))

    def _nccl_seconds(
        self, kind: Kind, load: Exchange, span: Span | None, crowding: float
    ) -> float:
        """Estimate an exchange on the world, or on the groups of `span` if that is faster."""

        def seconds(load: Exchange, span: Span, all_take_part: bool) -> float:
            is_one_call = (
                all_take_part and kind not in RING_KINDS and span.ranks <= WIDEST_ALL_TO_ALL
            )
            if not is_one_call:
                load = load._replace(posted=2 * (load.intra_peers + load.inter_peers))
            return exchange_seconds(load, span, is_one_call, self.topology).total

        if span is None:
            return seconds(load, self._world, self._is_world)
        crowded = load._replace(
            intra_bytes=load.intra_bytes * crowding,
            inter_bytes=load.inter_bytes * crowding,
            node_bytes=load.node_bytes * crowding,
        )
        on_world = seconds(load, self._world, self._is_world) if crowding > 1 else math.inf
        return min(on_world, seconds(crowded, span, True))


def _span_along(node: Ints, axis: int) -> Span:
    """Describe how the groups along one mesh axis lie over the nodes."""
    lines = node.swapaxes(axis, -1).reshape(-1, node.shape[axis])
    return span_of(np.arange(len(lines)).repeat(lines.shape[1]), lines.ravel())
