"""Prices a phase as NCCL runs it: finds each operation's call, and adds the calls up."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...ir.calls import Cover, MoveShards, ProcessGroups, StepCall, call_for
from ...ir.chunks import count_chunks
from ...ir.geometry.columns import Flags, Floats, Ints, firsts, key, label, largest
from ...ir.kinds import Kind
from ...ir.topology import Topology
from .memory import Operation, Running, Share, add_up, copied_elements, shares_of
from .nccl import (
    RING_KINDS,
    CallSeconds,
    Exchange,
    Span,
    channels_per_peer,
    exchange_seconds,
    ring_seconds,
)
from .volume import INTER, INTRA, PIECES, SENT


class Carrier(NamedTuple):
    """The process groups on which a move runs, and which ranks and NICs it keeps busy."""

    identity: Hashable
    cover: Cover | None
    span: Span
    members: Flags
    """For each rank, whether the call keeps it busy."""
    sharers: Flags
    """For each rank, whether the call keeps its NIC busy."""
    on_node: int
    """The largest number of members on one node."""


class _Move(NamedTuple):
    """A move's process groups, and the span of the step's groups inside them."""

    carrier: Carrier
    reach: Span


class Carriers:
    """Finds the NCCL call and the process groups of each operation.

    `node` gives the node of every rank in the world, of which the plan uses the first `ranks`.
    """

    def __init__(self, groups: ProcessGroups, node: Ints, ranks: int, nics: int | None) -> None:
        self.groups, self._ranks, self._nics = groups, ranks, nics
        self._world, self.node = span_of(np.zeros_like(node), node), node[:ranks]
        self._moves: dict[MoveShards, _Move] = {}
        self._carriers: dict[Hashable, Carrier] = {}
        self._calls: dict[Hashable, StepCall] = {}

    def of(self, operation: Operation) -> Carrier:
        """Return the process groups on which an operation runs."""
        return self._move(operation).carrier

    def reach(self, operation: Operation) -> Span:
        """Return how a step's groups span nodes. They may be smaller than its process groups."""
        return self._move(operation).reach

    def call(self, operation: Operation) -> StepCall:
        """Return the call of an operation's step. Both halves of an all_reduce get the same."""
        move, kind = operation.move, operation.kind or "all_reduce"
        if move is None or kind == "local":
            return StepCall(None)
        if (signature := (move, kind, operation.chunks, operation.staging)) not in self._calls:
            cover = self.of(operation).cover
            misfit = partial(move.misfit, kind, operation.chunks)
            self._calls[signature] = call_for(kind, operation.staging, self.groups, cover, misfit)
        return self._calls[signature]

    def is_plain(self, operation: Operation) -> bool:
        """Tell whether an operation is local, or a native collective on exactly its groups."""
        collective, obstacle = self.call(operation)
        if collective is None:
            return obstacle is None
        cover = self.of(operation).cover
        return collective == (operation.kind or "all_reduce") and bool(cover and cover.exact)

    def _move(self, operation: Operation) -> _Move:
        move = operation.named_move
        if move not in self._moves:
            routing = move.routing
            group = np.where(routing.group_of < len(routing.groups), routing.group_of, -1)
            cover = self.groups.covering(routing.groups)
            identity = (group.tobytes(), None) if cover is None else cover.number.tobytes()
            if identity not in self._carriers:
                self._carriers[identity] = self._carrier(identity, cover, group)
            carrier = self._carriers[identity]._replace(cover=cover)
            is_exact = cover and cover.exact
            self._moves[move] = _Move(
                carrier, carrier.span if is_exact else span_of(group, self.node)
            )
        return self._moves[move]

    def _carrier(self, identity: Hashable, cover: Cover | None, group: Ints) -> Carrier:
        """Build the Carrier for a cover. With no cover, messages go over the world group."""
        number = group if cover is None else cover.number
        members = np.zeros(self._ranks, bool)
        members[: len(number)] = number >= 0
        on_node = np.bincount(self.node, members)
        nics, sharers = self._nics, members
        if nics and nics < self._world.most:
            sharers = on_node[self.node] > 0
        span = self._world if cover is None else span_of(number, self.node)
        return Carrier(identity, cover, span, members, sharers, int(on_node.max()))


def span_of(group: Ints, node: Ints) -> Span:
    """Measure how groups are spread over nodes, given each rank's group (or -1) and node."""
    members = np.flatnonzero(group >= 0)
    group = label(group[members])
    part = label(key(group, node[members]))
    on_node, of_group = np.bincount(part), group[firsts(part)]
    nodes = np.bincount(of_group)
    fewest = on_node[nodes[of_group] > 1].min(initial=largest(on_node))
    return Span(largest(np.bincount(group)), largest(nodes), int(fewest), largest(on_node))


class Calls:
    """Prices operations by the NCCL calls that they become."""

    def __init__(self, topology: Topology, carriers: Carriers, several_tensors: bool) -> None:
        self.topology, self.carriers, self._several = topology, carriers, several_tensors
        self._node, self._ranks = carriers.node, len(carriers.node)
        self._exchanges: dict[Hashable, Exchange] = {}

    def seconds(self, running: Running) -> Floats:
        """Return a phase's seconds, split into latency, messages, the two links, and copies.

        A rank launches its calls one after another. Calls on the same process group also run one
        after another, and the others run concurrently as far as the links allow.
        """
        calls, copied = [], np.zeros(self._ranks)
        for (collective, *_), parts in self._by_call(running).items():
            shared = self._several and sum(tensors for _, tensors in parts) > 1
            for operation, tensors in parts:
                size = copied_elements(operation, collective, shared) * operation.volume.wire.size
                copied[: len(size)] += size * (tensors / count_chunks(operation.chunks))
            if parts[0][0].volume.total_bytes or collective:
                carrier = self.carriers.of(parts[0][0])
                calls.append((carrier, self._call_seconds(collective, carrier, parts)))
        copies = copied.max() / self.topology.copy_bandwidth
        if not calls:
            return np.array([self.topology.intra.overhead * (copies > 0), 0, 0, 0, copies])
        latency, messages, intra, inter = calls[0][1] if len(calls) == 1 else self._together(calls)
        links = (intra, 0) if intra >= inter else (0, inter)
        return np.array([latency, messages, *links, copies])

    def inter_node_bytes(self, operation: Operation) -> int:
        """Count an operation's bytes that cross between nodes. A ring enters each node once."""
        collective, volume = self.carriers.call(operation).collective, operation.volume
        if collective not in RING_KINDS:
            return int(volume.bytes[INTER, SENT].sum())
        if operation.kind is None:
            return 0
        routing, buffer = operation.named_move.routing, _buffer_elements(operation)
        members = np.flatnonzero(routing.group_of < len(routing.groups))
        group = routing.group_of[members]
        ranks, nodes = (
            np.bincount(group),
            np.bincount(group[firsts(key(group, self._node[members]))]),
        )
        size = np.zeros(len(ranks))
        np.maximum.at(size, group, buffer[members])
        crossings: Floats = nodes - nodes / ranks
        if collective in ("broadcast", "reduce"):
            crossings = nodes - np.ones(len(nodes))
        elif collective == "all_reduce":
            crossings = np.where(nodes == 2, 2, 2 * crossings)
        return round(float((size * crossings * (nodes > 1)).sum()) * volume.wire.size)

    def connection_bytes(self, operations: Iterable[Operation]) -> int:
        """Bound what NCCL allocates on one GPU for sends and receives inside its node.

        Rings need none of it, and peers on other nodes share their buffers.
        """
        assert self.topology.nccl is not None
        needed: dict[Hashable, Ints] = defaultdict(lambda: np.zeros(self._ranks, np.int64))
        for operation in operations:
            collective = self.carriers.call(operation).collective
            if collective not in RING_KINDS and operation.volume.total_bytes:
                carrier = self.carriers.of(operation)
                peers = carrier.span.most - 1
                if collective is None:
                    peers = min(peers, int(operation.volume.traffic[INTRA, PIECES].max()))
                channels = carrier.members * peers * channels_per_peer(carrier.span, self.topology)
                needed[carrier.identity] = np.maximum(needed[carrier.identity], channels)
        return int(np.max(sum(needed.values()))) * self.topology.nccl.connection_bytes

    def _by_call(
        self, running: Running
    ) -> dict[tuple[Kind | None, Hashable], list[tuple[Operation, int]]]:
        """Group a phase's operations by the call that they share."""
        by_call = defaultdict(list)
        for number, (operation, tensors) in enumerate(running):
            collective = self.carriers.call(operation).collective
            if collective and operation.kind is None:
                continue  # the first half has made the whole all_reduce
            call: Hashable = number
            if self._several and operation.volume.total_bytes:
                carrier, volume = self.carriers.of(operation), operation.volume
                reduction = (
                    volume.routing.reduction(volume.adjoint) if collective in RING_KINDS else None
                )
                call = carrier.identity, volume.wire, reduction, operation.input_pipelined
            by_call[collective, call].append((operation, tensors))
        return by_call

    def _call_seconds(
        self, collective: Kind | None, carrier: Carrier, parts: Sequence[tuple[Operation, int]]
    ) -> CallSeconds:
        """Price one call, which carries these operations, each for a number of tensors."""
        if collective and collective in RING_KINDS:
            size = sum(
                largest(_buffer_elements(op)) * op.volume.wire.size * n / count_chunks(op.chunks)
                for op, n in parts
            )
            return ring_seconds(collective, size, carrier.span, carrier.on_node, self.topology)
        rounds, shares = shares_of(tuple(parts), self._several)
        if (
            signature := (shares, *(operation.move for operation, _ in parts))
        ) not in self._exchanges:
            self._exchanges[signature] = self._exchange(parts, shares)
        load = self._exchanges[signature]
        load = load._replace(
            intra_bytes=load.intra_bytes / rounds,
            inter_bytes=load.inter_bytes / rounds,
            node_bytes=load.node_bytes / rounds,
            posted=0 if collective else load.posted,
        )
        return exchange_seconds(load, carrier.span, collective == "all_to_all", self.topology)

    def _exchange(
        self, parts: Sequence[tuple[Operation, int]], shares: Sequence[Share]
    ) -> Exchange:
        """Return the bytes, peers and messages of the busiest rank in a call."""
        sent, messages, node = add_up(shares, self._node)
        peers, nodes, most = np.zeros_like(sent), 1, 1
        for operation, _ in parts:
            pieces, reach = operation.volume.peers, self.carriers.reach(operation)
            ranks = np.s_[..., : pieces.shape[-1]]
            peers[ranks] = np.maximum(peers[ranks], np.minimum(pieces, reach.ranks - 1))
            nodes, most = max(nodes, reach.nodes), max(most, reach.most)
        intra, inter = sent.max(axis=(1, 2)).tolist()
        # Of the ports with the most bytes, that with the fewest peers has the fewest channels.
        near, far = (
            int(peers[link][sent[link] == size].min()) for link, size in enumerate((intra, inter))
        )
        posted = messages.sum(axis=(0, 1)).max()
        return Exchange(intra, inter, node, min(near, most - 1), far, min(far, nodes - 1), posted)

    def _together(self, calls: Sequence[tuple[Carrier, CallSeconds]]) -> CallSeconds:
        """Combine the calls of a phase: add them up on each rank, and take the busiest rank."""
        latency, messages, intra, inter = np.zeros((4, self._ranks))
        in_turn: dict[Hashable, Floats] = defaultdict(lambda: np.zeros(2))
        for carrier, call in calls:
            latency += call.latency * carrier.members
            messages += call.messages * carrier.members
            intra += call.intra * carrier.members
            inter += call.inter * carrier.sharers
            in_turn[carrier.identity] += max(call.intra, call.inter), call.inter - call.intra
        for carrier, _ in calls:
            seconds, more_between_nodes = in_turn[carrier.identity]
            link = inter if more_between_nodes > 0 else intra
            np.maximum(link, seconds * carrier.members, out=link)
        return CallSeconds(latency.max(), messages.max(), intra.max(), inter.max())


def _buffer_elements(operation: Operation) -> Ints:
    """Count each rank's elements in the larger of a ring collective's input and output."""
    move = operation.named_move
    is_member = move.routing.group_of < len(move.routing.groups)
    elements: Ints = np.maximum(move.held.size, move.wanted.size) * is_member
    return elements
