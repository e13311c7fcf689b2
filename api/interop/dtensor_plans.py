"""The routes that DTensor's own planners pick, as our plans."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh, _mesh_resources
from torch.distributed.tensor import _redistribute, placement_types
from torch.distributed.tensor._collective_utils import MeshTopoInfo
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

from ..executor.backends.torch_arrays import torch_dtype
from ..executor.program import row_major
from ..ir.layout import Layout, nesting_of, placements_of
from ..ir.mesh import same_grid
from ..ir.nodes import node_of
from ..ir.notation import parse
from ..ir.placements import Pending, Placement, Replicate, Shard, Strided
from ..ir.plan import Plan
from ..planner.axiswise import collective
from ..planner.baselines import plan_through
from ..planner.drafts import Draft
from ..planner.edges import Graph
from ..planner.problem import Problem

PLANNERS = {"DTensor, default": False, "DTensor, min-cost": True}


def dtensor_plans(problem: Problem) -> dict[str, Plan | None]:
    """None where DTensor cannot state the problem, or finds no route."""
    graph = Graph(replace(problem, memory_limit=None))
    plans: dict[str, Plan | None] = dict.fromkeys(PLANNERS)
    with specs_of(problem) as specs:
        for name, min_cost in PLANNERS.items() if specs else ():
            try:
                found = transforms(specs, min_cost)
            except (AssertionError, NotImplementedError, RuntimeError, ValueError):
                continue
            drafts = [Draft.of(problem.source)]
            for transform in found:
                ((placement, _),) = parse([transform.src_dst_placements[1]])
                drafts += collective(drafts[-1], transform.mesh_dim, placement)
            plans[name] = plan_through(graph, drafts[1:-1])
    return plans


def transforms(specs: list[DTensorSpec], min_cost: bool) -> list[Any]:
    with _redistribute.use_min_cost_redistribution_plan(min_cost):
        return _redistribute._gen_transform_infos_non_cached(specs[0], specs[1])


@contextmanager
def specs_of(problem: Problem) -> Iterator[list[DTensorSpec]]:
    """The source's and the target's spec, or nothing. No process group is needed."""
    ends, mesh = (problem.source, problem.target), problem.source.mesh
    placements = [[_in_torch(p) for p in placements_of(end)] for end in ends]
    if not mesh or not same_grid(mesh, problem.target.mesh) or any(None in p for p in placements):
        yield []
        return
    ranks = torch.arange(math.prod(mesh.shape)).view(mesh.shape)
    device_mesh = DeviceMesh("cpu", ranks, _init_backend=False, _rank=0)
    device_mesh._coordinate_on_dim = (0,) * len(mesh.shape)
    shape = problem.source.shape
    meta = TensorMeta(torch.Size(shape), row_major(shape), torch_dtype(problem.dtype.name))
    node = node_of(problem.nodes, int(problem.ranks[-1]) + 1)[problem.ranks]
    # DTensor's cost model asks the machine how many devices share a host.
    with patch.object(_mesh_resources, "num_devices_per_host", lambda _: np.bincount(node).max()):
        MeshTopoInfo.build_from_mesh.cache_clear()
        try:
            yield [_spec(device_mesh, meta, *pair) for pair in zip(ends, placements, strict=True)]
        finally:
            MeshTopoInfo.build_from_mesh.cache_clear()
            _redistribute.clear_redistribute_planner_cache()


def _spec(mesh: DeviceMesh, meta: TensorMeta, layout: Layout, placements: list[Any]) -> DTensorSpec:
    order = tuple(ShardOrderEntry(d, axes) for d, axes in enumerate(nesting_of(layout)) if axes)
    return DTensorSpec(mesh, tuple(placements), meta, order, use_strided_shard_as_shard_order=False)


def _in_torch(placement: Placement) -> placement_types.Placement | None:
    match placement:
        case Replicate():
            return placement_types.Replicate()
        case Pending(op, None):
            return placement_types.Partial(op)
        case Shard(dim, None):
            return placement_types.Shard(dim)
        case Strided(dim, factor):
            return placement_types._StridedShard(dim, split_factor=factor)
    return None
