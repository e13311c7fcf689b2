"""Ranks that make different calls get the right value or an error, and never each other's data."""

import sys
from contextlib import nullcontext
from datetime import timedelta
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.flop_counter import FlopCounterMode

import shardplan as sp
from shardplan import collectives

from dtensors import holds, made
from tiers import full
from workers import Job, device_mesh

RANKS = 4
FULL = np.arange(64, dtype="float32").reshape(4, 4, 4)


def plan_to(target, **options):
    ends = (sp.Layout(FULL.shape, sp.Mesh((RANKS,)), text) for text in ("S(0)", target))
    return sp.plan(*ends, **options)


def new_group():
    """A group that a test may leave out of step."""
    if dist.is_initialized():
        return dist.new_group(list(range(RANKS)), timedelta(seconds=2))
    return sys.modules["mpi4py.MPI"].COMM_WORLD.Dup()


def meet():
    if dist.is_initialized():
        dist.barrier()


def counted_if(condition):
    return FlopCounterMode(display=False) if condition else nullcontext()


def run_different_plans(rank, how):
    """The two plans have messages of the same sizes. On MPI, one round is a collective."""
    group = new_group()
    if rank < RANKS:
        limit = 64 if how == "rounds" else None
        plans, local = [plan_to(f"S({d})", memory_limit=limit) for d in (1, 2)], FULL[[rank]]
        outs = [np.empty((4, 1, 4), "float32"), np.empty((4, 4, 1), "float32")]
        for plan, out in zip(plans, outs, strict=True):
            sp.execute(plan, local, out, group)
        assert (outs[0] == FULL[:, [rank]]).all() and (outs[1] == FULL[:, :, [rank]]).all()
        with pytest.raises(sp.ShardplanError, match=r"out of step|lost a peer"):
            out = outs[rank % 2] if how == "repeated" else None
            result = sp.execute(plans[rank % 2], local, out, group, async_op=how == "async")
            result.wait() if how == "async" else None
    meet()


@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
@pytest.mark.parametrize("how", ["repeated", full("blocking"), full("async"), "rounds"])
def test_checked_plans_do_not_take_each_others_data(request, pool, how):
    request.getfixturevalue(pool).run(run_different_plans, how)


def run_backward_out_of_step(rank, how):
    group = new_group()
    if rank < RANKS:
        plan, x = plan_to("S(1)"), torch.tensor(FULL[[rank]], requires_grad=True)

        def move(local):
            if how == "collectives":
                return collectives.all_to_all(local, 1, 0, group=group)
            return sp.execute(plan, local, group=group)

        results = [move(x), move(x)]
        with pytest.raises(sp.ShardplanError, match=r"out of step|lost a peer"):
            if how != "no longer tracked":
                results[rank % 2].sum().backward()
            elif (result := move(x if rank % 2 else x.detach())).requires_grad:
                result.sum().backward()
            else:
                move(x.detach())
    meet()


@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
@pytest.mark.parametrize("how", ["no longer tracked", "another order", full("collectives")])
def test_a_gradient_goes_only_to_the_backward_pass_of_its_own_call(request, pool, how):
    request.getfixturevalue(pool).run(run_backward_out_of_step, how)


def differ_in_a_first_call(rank):
    square, line = device_mesh((2, 2)), device_mesh((4,))
    if rank < RANKS:
        x, whole = made(1, (12, 20), square, [Shard(0), Shard(1)])
        plan, local = plan_to("S(2,sizes=[2,0,1,1])"), torch.tensor(FULL[[rank]])
        for tensor, move in (
            (local, lambda tensor: sp.execute(plan, tensor)),
            (x, lambda tensor: sp.redistribute(tensor, line, [Shard(1)])),
        ):
            with pytest.raises(sp.ShardplanError, match=r"requires grad on ranks \[2\] but"):
                move(tensor.detach().requires_grad_(rank == 2))
            mode = counted_if(rank == 0)
            with pytest.raises(sp.ShardplanError, match=r"mode is active on ranks \[0\] but"), mode:
                move(tensor)
            moved = move(tensor)
        assert holds(moved, whole)


def test_a_first_call_refuses_ranks_that_differ_in_gradients_or_modes(workers):
    workers.run(differ_in_a_first_call)


ENDS = [
    [Shard(0), Shard(1)],
    [Shard(1), Shard(0)],
    [Replicate(), Replicate()],
    [_StridedShard(0, split_factor=2), Shard(0)],
    [Partial(), Shard(0)],
]


def trace_one_rank_under_the_patch(rank, how):
    mesh = device_mesh((2, 2))
    pairs = list(product(ENDS, ENDS[:3]))[: 3 if how == "compiled" else None]
    for (source, target), shape in product(pairs * (rank < RANKS), [(16, 8), (12, 7)]):
        x, whole = made(2, shape, mesh, source)

        def move(x, target=target):
            return x.redistribute(mesh, target) * 1

        if how == "compiled" and rank == 1:
            torch.compiler.reset()
            move = torch.compile(move, backend="aot_eager", fullgraph=True)
        with sp.patch_dtensor(), counted_if(how == "counted" and rank == 1):
            moved = move(x)
        assert holds(moved, whole), (source, target, shape)


@pytest.mark.parametrize("pool", ["workers", "nccl_path_workers"])
@pytest.mark.parametrize("how", ["counted", full("compiled")])
def test_the_patch_lets_one_rank_be_traced(request, pool, how):
    request.getfixturevalue(pool).run(trace_one_rank_under_the_patch, how, timeout=180)


def use_a_destroyed_world(rank, folder):
    mesh, rows = init_device_mesh("cpu", (2,)), torch.full((2, 2), float(rank))
    old = DTensor.from_local(rows, mesh, [Shard(0)])
    sharded = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 2)
    plan = sp.plan(sp.Layout.of(old), sp.Layout((4, 2), sp.Mesh((2,)), "R"))
    sp.redistribute(old, mesh, [Replicate()])
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", (folder / "again").as_uri(), timedelta(seconds=60), 2, 1 - rank)
    new_mesh = init_device_mesh("cpu", (2,))
    new = DTensor.from_local(torch.zeros(2, 2), new_mesh, [Shard(0)])
    for call in (
        lambda: sp.Layout.of(old),
        lambda: sp.Layout.of(sharded),
        lambda: sp.redistribute(old, mesh, [Replicate()]),
        lambda: sp.redistribute(old, new_mesh, [Shard(1)]),
        lambda: sp.distribute(rows, mesh, [Shard(0)]),
        lambda: sp.execute(plan, rows, group=mesh),
        lambda: sp.Transfer({"w": old}, {"w": new}),
        lambda: sp.Transfer({"w": new}, {"w": old}),
    ):
        with pytest.raises(sp.ShardplanError, match="was destroyed"):
            call()
    assert not sp.redistribute(new, new_mesh, [Replicate()]).to_local().any()


def test_tensors_and_meshes_of_a_destroyed_world_are_refused(tmp_path):
    with Job(2) as ranks:
        ranks.run(use_a_destroyed_world, tmp_path)
