"""Prices the routes that DTensor's planners pick, and tells when one is as good as our plan."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ...executor.arrays.torch import torch_dtype
from ...ir.calls import StepCall, calls_on_nccl
from ...ir.dtypes import DType
from ...ir.layout.layout import Layout, nesting_of, pieces_along, placements_of
from ...ir.layout.mesh import same_grid
from ...ir.layout.notation.placements import parse
from ...ir.layout.placements import Partial, Placement, Replicate, Split, Strided
from ...ir.plan import Plan
from ...ir.topology import node_of
from ...planner import Problem, plan_by_axis
from ..private.dtensor import DTensorSpec, Route, make_spec, offline_mesh, route_between, transforms
from .specs import in_torch, meta_of, word_for
from .submesh import Ends

_NO_ROUTE = AssertionError, NotImplementedError, RuntimeError, ValueError
# How many times our bytes DTensor must send before a plan with more calls is worth its host time.
_WORTH_MORE_CALLS = 1.25


def dtensor_plans(problem: Problem) -> dict[str, Plan | None]:
    """Return the route of each of DTensor's two planners as a plan, by its label in reports."""
    return {
        "DTensor, default": dtensor_plan(problem, min_cost=False),
        "DTensor, min-cost": dtensor_plan(problem, min_cost=True),
    }


def dtensor_plan(problem: Problem, min_cost: bool) -> Plan | None:
    """Plan DTensor's route, or return None where it cannot state the problem or finds none."""
    with specs_of(problem) as specs:
        if not specs:
            return None
        try:
            found = transforms(specs[0], specs[1], min_cost)
        except _NO_ROUTE:
            return None
    return _plan_of_route(problem, found)


def _plan_of_route(problem: Problem, route: Route, device_type: str | None = None) -> Plan | None:
    """Convert DTensor's route to a plan. Without a device type, every collective is available."""
    changes: list[tuple[int, Placement]] = []
    for axis, *placements in route:
        before, after = (parse(word_for(placement))[0].placement for placement in placements)
        if gathers_for_all_to_all(before, after, device_type):
            changes.append((axis, Replicate()))
        changes.append((axis, after))
    return plan_by_axis(problem, changes)


@contextmanager
def specs_of(problem: Problem) -> Iterator[list[DTensorSpec]]:
    """Yield a problem's two specs, or an empty list if DTensor has none. It needs no group."""
    ends, mesh = (problem.source, problem.target), problem.source.mesh
    placements = [[p for p in map(in_torch, placements_of(end)) if p is not None] for end in ends]
    if (
        not mesh
        or not same_grid(mesh, ends[1].mesh)
        or min(map(len, placements)) < len(mesh.shape)
        or problem.dtype.kind == "bytes"
    ):
        yield []
        return
    meta = meta_of(problem.source, torch_dtype(problem.dtype.name))
    node = node_of(problem.nodes, int(problem.ranks[-1]) + 1)[problem.ranks]
    with offline_mesh(mesh.shape, int(np.bincount(node).max())) as device_mesh:
        pairs = zip(placements, ends, strict=True)
        yield [make_spec(device_mesh, placed, meta, nesting_of(end)) for placed, end in pairs]


def dtensor_is_right(ends: Ends, axes: list[int], dtype: DType) -> bool:
    """Tell whether DTensor supports a move along these axes, and is known to get it right."""
    mesh = ends[0].mesh
    assert mesh is not None
    for axis, (before, after) in enumerate(zip(*map(placements_of, ends), strict=True)):
        # DTensor can make only a replica partial, and does it by dividing, even for integers.
        if axis in axes and isinstance(after, Partial):
            is_exact = dtype.divisible or after.op in ("max", "min")
            if before != Replicate() or after.op == "product" or not is_exact:
                return False
    # DTensor assumes that a group's ranks are in the order of their coordinates.
    grid = np.reshape(mesh.ranks, mesh.shape)
    if any((np.diff(grid, axis=axis) < 0).any() for axis in axes):
        return False
    if any(isinstance(p, Strided) for end in ends for p in placements_of(end)):
        return False  # DTensor may mistake such a stride for a nested split
    return all(map(nests_in_mesh_order, ends)) or all(map(_divides_evenly, ends))


def nests_in_mesh_order(layout: Layout) -> bool:
    """Tell whether the axes that split each dim are nested in the order of the mesh's axes."""
    return all(list(axes) == sorted(axes) for axes in nesting_of(layout))


def smallest_even_shape(layout: Layout) -> list[int]:
    """Return the smallest shape that a layout's placements split into equal shards."""
    assert layout.mesh is not None
    return [pieces_along(layout.mesh, placements_of(layout), axes) for axes in nesting_of(layout)]


def _divides_evenly(layout: Layout) -> bool:
    pairs = zip(layout.shape, smallest_even_shape(layout), strict=True)
    return all(extent % least == 0 for extent, least in pairs)


def gathers_for_all_to_all(before: Placement, after: Placement, device_type: str | None) -> bool:
    """Tell whether DTensor would all-gather in place of an all-to-all, as it does on the CPU."""
    return device_type == "cpu" and isinstance(before, Split) and isinstance(after, Split)


def beats_dtensor(
    ours: Plan, our_bytes: int, problem: Problem, specs: Sequence[DTensorSpec]
) -> bool:
    """Tell whether our plan is clearly faster than DTensor's route for the whole mesh's problem.

    The cost model ignores host time. So a plan that makes more calls than DTensor, or sends
    point-to-point messages, must also save many bytes.
    """
    try:
        route, calls = route_between(*specs)
    except _NO_ROUTE:
        return True
    theirs = _plan_of_route(problem, route, specs[0].mesh.device_type)
    limit, nccl = problem.memory_limit, problem.topology.nccl
    assert nccl is not None
    if theirs is None or (limit is not None and theirs.cost.scratch_bytes > limit):
        return True
    sending = [bool(step.groups) for step in theirs.steps]
    if calls == 1 < sum(sending) and all(sending):
        return False  # DTensor merges its collectives into one, on a flattened mesh
    made = [call for call in calls_on_nccl(ours) if call != StepCall(None)]
    rounds = max((step.rounds for step in ours.steps), default=1)
    is_as_simple = len(made) * rounds <= calls and all(call.collective for call in made)
    saves_bytes = our_bytes * _WORTH_MORE_CALLS <= theirs.cost.total_bytes
    if ours.cost.seconds * (1 + nccl.error) < theirs.cost.seconds:
        return saves_bytes or is_as_simple
    return saves_bytes and is_as_simple and ours.cost.seconds <= theirs.cost.seconds
