"""The routes that DTensor's own planners pick, as our plans."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ...executor.arrays.torch import torch_dtype
from ...ir.layout.layout import nesting_of, placements_of
from ...ir.layout.mesh import same_grid
from ...ir.layout.notation import parse
from ...ir.nodes import node_of
from ...ir.plan import Plan
from ...planner import Problem, plan_by_axis
from ..private.dtensor import DTensorSpec, make_spec, offline_mesh, transforms
from .specs import in_torch, meta_of, word_for


def dtensor_plans(problem: Problem) -> dict[str, Plan | None]:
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
        except (AssertionError, NotImplementedError, RuntimeError, ValueError):
            return None
    return plan_by_axis(problem, ((axis, parse(word_for(p))[0].placement) for axis, p in found))


@contextmanager
def specs_of(problem: Problem) -> Iterator[list[DTensorSpec]]:
    """Yield the source's and the target's spec, or nothing. No process group is needed."""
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
        yield [make_spec(device_mesh, own, meta, nesting_of(end)) for own, end in pairs]
