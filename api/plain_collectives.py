"""Keeps a move on NCCL from giving up plain collectives for a route of messages."""

from functools import lru_cache

from .executor import Capabilities, calls_on_nccl
from .ir.layout.layout import Layout
from .ir.plan import Plan
from .ir.topology import Topology
from .ir.verify import verify_values
from .planner import plan, plan_one_axis_at_a_time, problems_of

# A collective is worth this many times the bytes of messages, which get few of NCCL's channels.
_BYTES_FOR_A_COLLECTIVE = 2


@lru_cache(maxsize=1024)
def plan_for_nccl(
    capabilities: Capabilities,
    source: Layout,
    target: Layout,
    dtype: object,
    topology: Topology | None = None,
    memory_limit: int | str | None = None,
) -> Plan:
    """Return the cheapest plan, unless one collective for each mesh axis would run better.

    The cost model prices a collective as messages, so it splits a wide axis in two to save some.
    Neither half is a process group.
    """
    cheapest = plan(source, target, dtype, topology, memory_limit=memory_limit)
    calls = _count_collectives(cheapest, capabilities)
    if calls is not None and calls <= 1:
        return cheapest
    (problem,) = problems_of(cheapest).values()
    plain = plan_one_axis_at_a_time(problem)
    if plain is None or (plain_calls := _count_collectives(plain, capabilities)) is None:
        return cheapest
    if problem.memory_limit is not None and plain.cost.scratch_bytes > problem.memory_limit:
        return cheapest
    if len(plain.steps) == 1:
        return plain
    sent, least = plain.cost.total_bytes, cheapest.cost.total_bytes
    if calls is None:
        return plain if sent <= least * _BYTES_FOR_A_COLLECTIVE else cheapest
    return plain if sent <= least and plain_calls < calls else cheapest


def _count_collectives(plan: Plan, capabilities: Capabilities) -> int | None:
    """Return the number of steps that are collectives, or None if any step is messages."""
    calls = calls_on_nccl(plan, verify_values(plan), capabilities.groups)
    if any(call.obstacle for call in calls):
        return None
    return sum(call.collective is not None for call in calls)
