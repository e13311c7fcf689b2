"""Tells whether a move is ordinary: whether DTensor's own collectives are right, and the best."""

import numpy as np

from ...ir.assumed_groups import calls_on_nccl
from ...ir.calls import StepCall
from ...ir.dtypes import DType
from ...ir.layout.layout import Layout, nesting_of, pieces_along, placements_of
from ...ir.layout.notation import parse
from ...ir.layout.placements import Partial, Placement, Replicate, Split, Strided
from ...ir.plan import Plan
from ...planner import Problem, plan_by_axis
from ..private import dtensor as private
from .specs import word_for
from .submesh import Ends

_WORTH_MORE_CALLS = 1.25


def dtensor_is_right(ends: Ends, axes: list[int], dtype: DType) -> bool:
    """Tell whether DTensor can make a move along these axes, and surely gets the values right."""
    mesh = ends[0].mesh
    assert mesh is not None
    for axis, (before, after) in enumerate(zip(*map(placements_of, ends), strict=True)):
        # It makes only a replica partial, and then divides even integers.
        if axis in axes and isinstance(after, Partial):
            is_exact = dtype.divisible or after.op in ("max", "min")
            if before != Replicate() or after.op == "product" or not is_exact:
                return False
    # It takes a group's ranks to be in the order of their coordinates.
    grid = np.reshape(mesh.ranks, mesh.shape)
    if any((np.diff(grid, axis=axis) < 0).any() for axis in axes):
        return False
    if any(isinstance(p, Strided) for end in ends for p in placements_of(end)):
        return False  # strides that spell no nesting, which it may take for one
    return all(map(is_in_order, ends)) or all(map(is_even, ends))


def is_in_order(layout: Layout) -> bool:
    """Tell whether a layout nests its splits as its mesh orders them."""
    return all(list(axes) == sorted(axes) for axes in nesting_of(layout))


def least_even_shape(layout: Layout) -> list[int]:
    assert layout.mesh is not None
    return [pieces_along(layout.mesh, placements_of(layout), axes) for axes in nesting_of(layout)]


def is_even(layout: Layout) -> bool:
    pairs = zip(layout.shape, least_even_shape(layout), strict=True)
    return all(extent % least == 0 for extent, least in pairs)


def gathers_for_all_to_all(before: Placement, after: Placement, device_type: str) -> bool:
    """Tell whether DTensor would gather, as it has no all-to-all on the CPU."""
    return device_type == "cpu" and isinstance(before, Split) and isinstance(after, Split)


def beats_dtensor(
    ours: Plan, our_bytes: int, problem: Problem, specs: tuple[private.DTensorSpec, ...]
) -> bool:
    """Tell whether a plan is surely faster than DTensor's route for the whole problem.

    The model knows no host time, so more calls, or any messages, must also save many bytes.
    """
    try:
        steps, calls = private.route_between(*specs)
    except (AssertionError, NotImplementedError, RuntimeError, ValueError):
        return True
    changes: list[tuple[int, Placement]] = []
    for axis, *placements in steps:
        before, after = (parse(word_for(one))[0].placement for one in placements)
        if gathers_for_all_to_all(before, after, specs[0].mesh.device_type):
            changes.append((axis, Replicate()))
        changes.append((axis, after))
    theirs = plan_by_axis(problem, changes)
    limit, nccl = problem.memory_limit, problem.topology.nccl
    assert nccl is not None
    if theirs is None or (limit is not None and theirs.cost.scratch_bytes > limit):
        return True
    sending = [bool(step.groups) for step in theirs.steps]
    if calls == 1 < sum(sending) and all(sending):
        return False  # a flattened mesh has made its collectives one
    made = [call for call in calls_on_nccl(ours) if call != StepCall(None)]
    rounds = max((step.rounds for step in ours.steps), default=1)
    is_as_simple = len(made) * rounds <= calls and all(call.collective for call in made)
    saves_bytes = our_bytes * _WORTH_MORE_CALLS <= theirs.cost.total_bytes
    if ours.cost.seconds * (1 + nccl.error) < theirs.cost.seconds:
        return saves_bytes or is_as_simple
    return saves_bytes and is_as_simple and ours.cost.seconds <= theirs.cost.seconds
