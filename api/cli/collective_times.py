"""Times NCCL's collectives on live ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..executor.lowering.program import Collective
from ..executor.transports.transport import Transport
from ..ir.kinds import Kind
from ..ir.routing import Groups
from ..planner import TIMED_KINDS, Timing
from .world import World, slowest_seconds

_FIRST_BYTES = 2**14
_ELEMENT_BYTES = 4
_MOST_QUEUED = 20
_LONG_ENOUGH = 0.02

Nodes = Sequence[Sequence[int]]
"""The ranks of each node."""


def time_collectives(world: World, nodes: Nodes, most_bytes: int) -> list[Timing]:
    """Time each kind on several sizes and groups. Every rank calls this, and gets the same."""
    whole, timings = world.group.transport.on(world.device), []
    buffers = [
        whole.library.empty((most_bytes // _ELEMENT_BYTES,), "float32", whole.device)
        for _ in range(2)
    ]
    for buffer in buffers:
        whole.library.fill(buffer, 0)
    for (spanned, ranks_per_node, sharing), groups in _groupings(nodes).items():
        transport = world.with_groups([groups]).transport.on(world.device)
        own = next((group for group in groups if transport.rank in group), None)
        for kind in TIMED_KINDS:
            ranks = spanned * ranks_per_node
            count = max(_FIRST_BYTES // _ELEMENT_BYTES // ranks, 4) * ranks
            while count * _ELEMENT_BYTES <= most_bytes:
                seconds = _queued_seconds(world, _call(transport, kind, own, buffers, count))
                size = count * _ELEMENT_BYTES
                timings.append(Timing(kind, size, spanned, ranks_per_node, seconds, sharing))
                if seconds > 5 * _LONG_ENOUGH:
                    break
                count *= 4
    return timings


def _groupings(nodes: Nodes) -> dict[tuple[int, int, int], Groups]:
    """Return groups to run at once, by their nodes, their ranks on each, and groups on a node."""
    widest, narrowest = max(map(len, nodes)), min(map(len, nodes))
    found: dict[tuple[int, int, int], list[Sequence[int]]] = {}
    if widest > 1:
        for size in (2, widest):
            found[1, size, 1] = [node[:size] for node in nodes if len(node) >= size]
    if len(nodes) > 1:
        for spanned in (2, len(nodes)):
            found[spanned, 1, narrowest] = list(zip(*nodes[:spanned], strict=False))
        found[len(nodes), narrowest, 1] = [[rank for node in nodes for rank in node[:narrowest]]]
    return {
        placement: tuple(tuple(sorted(group)) for group in groups)
        for placement, groups in found.items()
    }


def _call(
    transport: Transport, kind: Kind, own: Sequence[int] | None, buffers: Sequence[Any], count: int
) -> Callable[[], object]:
    """Return a function that makes one call on `count` elements, or none on an idle rank."""
    if own is None:
        return lambda: None
    group = [tuple(members) for members in transport.capabilities.groups].index(tuple(own))
    share = count // len(own)
    source = buffers[0][: share if kind == "all_gather" else count]
    target = buffers[1][: share if kind == "reduce_scatter" else count]
    call = Collective(kind, group, None, None, "sum" if "reduce" in kind else None)
    if kind == "all_to_all":
        call = call._replace(source_counts=(share,) * len(own), target_counts=(share,) * len(own))
    return lambda: transport.collective(call, source, target)()


def _queued_seconds(world: World, call: Callable[[], object]) -> float:
    """Time a call as nccl-tests does: on a GPU, several are queued before the host waits."""

    def repeat(times: int) -> None:
        for _ in range(times):
            call()

    alone = slowest_seconds(world, call, 1)
    queued = min(max(round(_LONG_ENOUGH / alone), 1), _MOST_QUEUED)
    return slowest_seconds(world, partial(repeat, queued), 3) / queued
