"""Widened sums, unscaled casts, and memory limits on reversed arrays and in backward."""

import tracemalloc
import warnings
from functools import partial
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
import torch

import shardplan as sp
from shardplan.executor.runtime.interpreter import Pool
from shardplan.planner import adjoint_of

from cases import least_limit, plan_of, problem_of
from programs import programs

# Each sum is exact in the target, and overflows or rounds in the source.
SUMS = [
    (np.float16, "float32", [40000] * 4),
    (ml_dtypes.bfloat16, "float32", [256, 1, 0, 0]),
    (np.float32, "float64", [2**24, 1, 1, 1]),
    (np.float16, "float64", [2**15, 2**-14, 0, 2**15]),
    (np.int8, "int32", [100] * 4),
    (np.uint8, "float32", [200] * 4),
]
SLOW = sp.Topology(ranks_per_node=2, intra=sp.Link(1e5, 1e-6), inter=sp.Link(1e3, 1e-5))


@pytest.mark.parametrize(("held", "wide", "summands"), SUMS)
@pytest.mark.parametrize("topology", [None, SLOW, sp.Topology(ranks_per_node=2, nccl={})])
def test_a_widened_sum_is_wide_on_every_route(nccl_path_workers, held, wide, summands, topology):
    for size, mesh, src, dst in [
        (4, [4], "P", "R"),
        (2**18, [4], "P", "R"),
        (64, [2, 2], "P,P", "S(0),R"),
    ]:
        problem = problem_of([size], mesh, src, dst, (np.dtype(held).name, wide))
        plan = plan_of(problem, topology=topology)
        shards = {rank: np.full(size, value, held) for rank, value in enumerate(summands)}
        for run in (sp.simulate, nccl_path_workers.execute):
            assert {one for own in run(plan, shards).values() for one in np.unique(own)} == {
                sum(summands)
            }


def test_just_casts_that_need_a_scale_warn():
    plan = partial(sp.plan, *(sp.Layout((4,), sp.Mesh((2,)), text) for text in ("S(0)", "R")))
    for dtypes in [("float32", "int8"), ("bfloat16", "fp8"), ("bfloat16", "fp8")]:
        with pytest.warns(UserWarning, match="with no scale"):
            plan(dtypes)
    with warnings.catch_warnings(action="error"):
        for dtypes in [("float32", "bfloat16"), ("fp8", "bfloat16"), ("int32", "int8"), "int8"]:
            plan(dtypes)


def reversed_arrays(rank, src, dtypes):
    full = np.arange(1024 * 512, dtype="float32").reshape(1024, 512) % 251
    plan = plan_of(problem_of(full.shape, [2], src, "S(1)", dtypes), memory_limit="64KiB")
    if rank >= 2:
        return 0
    own = full if src == "P" else np.split(full, 2)[rank]
    local, out = own[::-1, ::-1].copy()[::-1, ::-1], np.zeros((1024, 256), dtypes[1])[::-1]
    for _ in range(2):  # the first run lowers the plan, and the second keeps its views
        sp.execute(plan, local, out)
    out[:] = 0
    tracemalloc.start()
    sp.execute(plan, local, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(out, np.split(full, 2, 1)[rank] * (2 if src == "P" else 1))
    return peak


@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
@pytest.mark.parametrize("src", ["S(0)", "P"])
@pytest.mark.parametrize("dtypes", [("float32", "float32"), ("float32", "float16")])
def test_negative_strides_are_not_copied(request, pool, src, dtypes):
    assert max(request.getfixturevalue(pool).run(reversed_arrays, src, dtypes)) < 2**17


def backward_within_the_limit(rank, limit):
    plan = plan_of(problem_of([256, 64], [4], "S(1)", "R", "bfloat16"), memory_limit=limit)
    if rank < 4:
        local = torch.ones(256, 16, dtype=torch.bfloat16, requires_grad=True)
        with patch.object(Pool, "take", autospec=True, side_effect=Pool.take) as take:
            sp.execute(plan, local).backward(torch.ones(64, 256, dtype=torch.bfloat16).T)
        assert (local.grad == 4).all() and take.call_count == 2
        assert max(call.args[1] for call in take.call_args_list) <= limit


def test_a_backward_pass_keeps_to_the_memory_limit(workers):
    workers.run(backward_within_the_limit, 8192)


def test_a_backward_pass_that_cannot_keep_to_the_limit_says_so():
    problem = problem_of([4], [4], "S(0)", "R", "bfloat16")
    with pytest.raises(sp.ShardplanError) as caught:
        plan_of(problem, memory_limit=1)
    with pytest.warns(UserWarning, match="backward pass may need"):
        adjoint_of(plan_of(problem, memory_limit=least_limit(caught.value)))


@pytest.mark.parametrize("count", [1, pytest.param(40, marks=pytest.mark.full)])
def test_the_advised_limit_can_be_run(count):
    mesh = sp.Mesh((8,))
    ends = tuple(sp.Layout((512, 512), mesh, text) for text in ("S(0)", "S(1)"))
    plan = partial(sp.plan_many, dict.fromkeys(map(str, range(count)), ends))
    with (
        patch("shardplan.planner.pipeline.MAX_PIECES", 2000),
        patch("shardplan.executor.lowering.transfers.MAX_PIECES", 2000),
    ):
        with pytest.raises(sp.ShardplanError) as caught:
            plan(memory_limit=1)
        limit = least_limit(caught.value)
        assert all(one.scratch_bytes <= limit for one in programs(plan(memory_limit=limit)))
