"""Rough prices of steps between the plain layouts of one mesh, by NCCL's formulas.

They come from axis sizes alone, so thousands of ranks cost no more than a few. On even shards, the
price of a collective along an axis is the one that the cost model gives.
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
from ...ir.layout.mesh import Mesh
from ..cost.carriers import span_of
from ..cost.nccl import RING_KINDS, Exchange, Span, exchange_seconds, ring_seconds
from ..problem import Problem
from .specs import nodes_on


class State(NamedTuple):
    """The axes that split each dim, outermost first, and those whose sum is yet to be reduced."""

    nesting: Nesting
    pending: tuple[int, ...]

    def split(self, axis: int, dim: int) -> "State":
        nesting = (*self.nesting[:dim], (*self.nesting[dim], axis), *self.nesting[dim + 1 :])
        return State(nesting, self.reduced(axis).pending)

    def reduced(self, axis: int) -> "State":
        return State(self.nesting, tuple([other for other in self.pending if other != axis]))

    def gathered(self, dim: int) -> "State":
        nesting = (*self.nesting[:dim], self.nesting[dim][:-1], *self.nesting[dim + 1 :])
        return State(nesting, self.pending)


class _Shards(NamedTuple):
    places: dict[int, tuple[int, int]]
    """For each axis that splits, its dim and the number of parts that the axes outside it make."""
    parts: list[int]
    elements: int
    leading: int
    """The first dim on which a shard has several indices."""


class RoughPrice(NamedTuple):
    seconds: float
    is_plain: bool
    """Whether the step is local, or one collective on just the ranks that need it."""


class MeshPrices:
    """Prices steps on the source's mesh. With `stays_partial`, values are never narrowed early."""

    def __init__(self, problem: Problem, mesh: Mesh, stays_partial: bool) -> None:
        assert problem.topology.nccl is not None
        self.topology, self.shape, self.sizes = problem.topology, problem.source.shape, mesh.shape
        reduced = problem.dtype if stays_partial else narrower(problem.dtype, problem.target_dtype)
        self._partial_bytes, self._reduced_bytes = problem.dtype.size, reduced.size
        node = nodes_on(mesh, problem.nodes)
        self.spans = {a: _span_along(node, a) for a, size in enumerate(mesh.shape) if size > 1}
        self._whole = span_of(np.zeros(node.size, np.int64), node.ravel())
        world_size = max(int(problem.ranks[-1]) + 1, problem.topology.nccl.world_size or 0)
        self._is_world = world_size == node.size
        nodes = world_size * self._whole.nodes // node.size
        self._world = self._whole._replace(ranks=world_size, nodes=nodes)
        self.shards, self.price = cache(self._shards_of), cache(self._price)

    def plain_seconds(self, start: State, stop: State) -> float | None:
        """Return the time of a step that is local or one collective, and None for any other."""
        if self.kind(start, stop)[0] == "exchange":
            return None
        seconds, is_plain = self.price(start, stop)
        return seconds if is_plain else None

    def call_seconds(self, kind: Kind, axis: int, elements: float) -> float:
        """Return the time of a collective along one axis, on its larger buffer, with no copies."""
        size, span = elements * self._reduced_bytes, self.spans[axis]
        if kind in RING_KINDS:
            return ring_seconds(kind, size, span, self._whole.most, self.topology).total
        load, _ = self._exchange({axis: span.ranks}, size)
        return exchange_seconds(load, span, True, self.topology).total

    def _shards_of(self, state: State) -> _Shards:
        places, parts = {}, []
        for dim, axes in enumerate(state.nesting):
            parts.append(1)
            for axis in axes:
                places[axis] = dim, parts[-1]
                parts[-1] *= self.sizes[axis]
        extents = [-(-extent // n) for extent, n in zip(self.shape, parts, strict=True)]
        leading = next((dim for dim, extent in enumerate(extents) if extent > 1), len(extents))
        return _Shards(places, parts, math.prod(extents), leading)

    def kind(self, start: State, stop: State) -> tuple[Kind, dict[int, float]]:
        """Name a step, and count the ranks that each reads from along each axis that it uses."""
        held, wanted, sizes = self.shards(start), self.shards(stop), self.sizes
        reads: dict[int, float] = {a: sizes[a] for a in start.pending if a not in stop.pending}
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

    def _price(self, start: State, stop: State) -> RoughPrice:
        held, wanted, topology = self.shards(start), self.shards(stop), self.topology
        size = self._partial_bytes if start.pending else self._reduced_bytes
        before, after = held.elements * size, wanted.elements * size
        kind, reads = self.kind(start, stop)
        if start == stop:
            return RoughPrice(0, True)
        if kind == "local":
            return RoughPrice(topology.intra.overhead + after / topology.copy_bandwidth, True)
        cuts = list(enumerate(zip(held.parts, wanted.parts, strict=True)))
        packs = any(dim > held.leading and new > old for dim, (old, new) in cuts)
        unpacks = any(dim > wanted.leading and old > new for dim, (old, new) in cuts)
        span = self.spans[next(iter(reads))] if len(reads) == 1 else None
        if len(reads) == len(self.spans) and self._is_world:
            span = self._whole
        # A ring needs equal shards. An all_reduce has no shards of its own.
        is_even = all(self.shape[dim] % max(pair) == 0 for dim, pair in cuts if pair[0] != pair[1])
        if kind in RING_KINDS and span and is_even:
            call = ring_seconds(kind, max(before, after), span, self._whole.most, topology)
            copied: float = min(before, after) + before * packs + after * unpacks
            return RoughPrice(call.total + copied / topology.copy_bandwidth, True)

        summands = math.prod(self.sizes[axis] for axis in reads if axis in start.pending)
        packs = packs or any(axis not in wanted.places for axis in reads)
        load, kept = self._exchange(reads, after * summands)
        copied = kept + (after * summands - kept) * (packs + (unpacks or summands > 1))
        # Within one replica of the source, a few ranks may hold all that the others want.
        crowding = math.prod(
            min(max(held.parts[dim] / outer, 1), self.sizes[axis])
            for axis, (dim, outer) in wanted.places.items()
            if axis not in held.places and axis not in start.pending
        )
        options = [(load, self._world, self._is_world)] if crowding > 1 or not span else []
        if span:
            crowded = load._replace(
                intra_bytes=load.intra_bytes * crowding,
                inter_bytes=load.inter_bytes * crowding,
                node_bytes=load.node_bytes * crowding,
            )
            options.append((crowded, span, True))
        seconds = min(self._exchange_seconds(kind, *option) for option in options)
        is_plain = kind == "all_to_all" and span is not None and span.ranks <= WIDEST_ALL_TO_ALL
        return RoughPrice(seconds + copied / topology.copy_bandwidth, is_plain)

    def _exchange(self, reads: dict[int, float], size: float) -> tuple[Exchange, float]:
        """Return the load of a rank that takes in `size` bytes, and how many of them it keeps."""
        peers = math.prod(reads.values())
        near: float = math.prod(min(count, self.spans[axis].most) for axis, count in reads.items())
        # A rank that reads from part of an axis is, at worst, not in that part itself.
        missed = [axis for axis, count in reads.items() if count < self.sizes[axis]]
        on_own_node = all(self.spans[axis].nodes == 1 for axis in missed)
        far, nodes = (peers - near, peers / near - 1) if on_own_node else (peers, peers / near)
        piece, near = size / peers, near - (not missed)
        crossing = piece * far
        counts = round(near), round(far), round(nodes)
        load = Exchange(piece * near, crossing, crossing * self._whole.most, *counts)
        return load, piece * (not missed)

    def _exchange_seconds(self, kind: Kind, load: Exchange, span: Span, all_call: bool) -> float:
        is_all_to_all = all_call and kind not in RING_KINDS and span.ranks <= WIDEST_ALL_TO_ALL
        if not is_all_to_all:
            load = load._replace(posted=2 * (load.intra_peers + load.inter_peers))
        return exchange_seconds(load, span, is_all_to_all, self.topology).total


def _span_along(node: Ints, axis: int) -> Span:
    lines = node.swapaxes(axis, -1).reshape(-1, node.shape[axis])
    return span_of(np.arange(len(lines)).repeat(lines.shape[1]), lines.ravel())
