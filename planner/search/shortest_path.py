"""A lazy best-first search. It is written out, as networkx needs every edge's weight up front."""

import heapq
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol, TypeVar

Node = TypeVar("Node", bound=Hashable)


class LazyGraph(Protocol[Node]):
    """A graph whose edges are costly to weigh. No bound may be above the true weight."""

    def successors(self, node: Node) -> Iterable[Node]: ...

    def least_weight(self, start: Node, stop: Node) -> float:
        """Return a lower bound on an edge."""

    def weight(self, start: Node, stop: Node) -> float | None:
        """Return an edge's weight, or None if there is no such edge."""

    def least_remaining(self, node: Node) -> float:
        """Return a lower bound on any path from a node to the goal."""


def short_paths(
    graph: LazyGraph[Node], start: Node, goal: Node, to_beat: float
) -> Iterator[tuple[float, list[Node]]]:
    """Yield paths to the goal as they are met, each with its weight and without its start.

    If any path weighs less than `to_beat`, the shortest is among them. An edge is weighed only
    while its bounds say that a path through it could still win.
    """
    reached: dict[Node, tuple[float, list[Node]]] = {}
    order = itertools.count()
    # Entries are (bound, tie-break, from, to, whether the bound counts the edge between them).
    queue: list[tuple[float, int, Node, Node, bool]] = []

    def reach(node: Node, so_far: float, path: list[Node]) -> Iterator[tuple[float, list[Node]]]:
        nonlocal to_beat
        reached[node] = so_far, path
        if (last := graph.weight(node, goal)) is not None:
            to_beat = min(to_beat, so_far + last)
            yield so_far + last, [*path, goal]
        for after in graph.successors(node):
            bound = so_far + max(graph.least_remaining(node), graph.least_remaining(after))
            if after != goal:
                heapq.heappush(queue, (bound, next(order), node, after, False))

    yield from reach(start, 0, [])
    while queue and queue[0][0] < to_beat:
        _, tie, before, node, counts_edge = heapq.heappop(queue)
        so_far, path = reached[before]
        shortest = reached[node][0] if node in reached else math.inf
        if so_far >= shortest:
            continue
        if not counts_edge:
            if (least := so_far + graph.least_weight(before, node)) < shortest:
                heapq.heappush(
                    queue, (least + graph.least_remaining(node), tie, before, node, True)
                )
        elif (weight := graph.weight(before, node)) is not None:
            so_far += weight
            if so_far < shortest and so_far + graph.least_remaining(node) < to_beat:
                yield from reach(node, so_far, [*path, node])
