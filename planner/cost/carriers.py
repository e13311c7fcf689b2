"""Which call carries each operation on NCCL, on which process groups, and how those lie."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import numpy as np

from ...ir.calls import MoveShards, StepCall, call_for
from ...ir.geometry.columns import Flags, Ints, firsts, key, label, largest
from ...ir.process_groups import Cover, ProcessGroups
from .memory import Operation
from .nccl import Span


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
            cover = self.groups.covering(routing)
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
