"""Collectives on the groups of a DeviceMesh, on every torch backend and on GPUs.

Functions that take `place` run on each of four ranks. gloo itself gets messages, so calls are
counted only on other backends.
"""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _redistribute, debug

import shardplan as sp

from backend_calls import recording
from cases import plan_of, problem_of
from oracle import check_values
from strategies import sides_of
from workers import Job

FULL = torch.arange(8 * 4 * 6.0).view(8, 4, 6) % 13


def is_native(place):
    return dist.get_backend(place.group) != "gloo"


def one_call(place, name, axis, run, is_checked=False):
    """The result of `run`, whose second run must be just that collective along a mesh axis.

    If it `is_checked`, the calls of a check come first.
    """
    run()
    with recording() as calls:
        result = run()
    group = tuple(dist.get_process_group_ranks(place.mesh.get_group(axis)))
    made = [(call.name, call.group) for call in calls[-is_checked:]]
    assert made == [(name, group)] * is_native(place)
    return result


def along_one_axis(place, saved, inputs, name, axis):
    plan, local = sp.Plan.from_json(saved), place.give(inputs[place.rank])
    with recording() as first:
        sp.execute(plan, local, group=place.mesh, check=True)
    assert "batch_isend_irecv" not in [call.name for call in first]
    run = partial(sp.execute, plan, local, group=place.mesh)
    return place.take(one_call(place, name, axis, run))


@pytest.mark.parametrize(("axis", "other"), [(0, "R"), (1, "S(0)")])
@pytest.mark.parametrize(
    ("src", "dst", "name"),
    [
        ("P", "S(2)", "reduce_scatter"),
        ("P(avg)", "R", "all_reduce"),
        ("S(1)", "R", "all_gather"),
        ("S(1)", "S(2)", "all_to_all"),
    ],
)
@pytest.mark.parametrize("shape", [(4, 6, 8), (64, 128, 96)])
def test_a_usual_move_is_one_collective(torch_ranks, shape, src, dst, name, axis, other):
    texts = (f"{other},{word}" if axis else f"{word},{other}" for word in (src, dst))
    problem = problem_of(shape, [2, 2], *texts, "bfloat16")

    def move(inputs):
        saved = plan_of(problem).to_json()
        return dict(enumerate(torch_ranks.run(along_one_axis, saved, inputs, name, axis)))

    check_values(*sides_of(problem), "bfloat16", move)


def summands(place):
    """A DTensor that is partial along the second axis and sums to 3 * FULL."""
    local = FULL.chunk(2)[place.rank // 2] * (place.rank % 2 + 1)
    return DTensor.from_local(local.to(place.kind), place.mesh, [Shard(0), Partial()])


def own_part(place, full, dim):
    return full.chunk(2)[place.rank // 2].chunk(2, dim)[place.rank % 2].to(place.kind)


def redistribute_and_the_patch(place):
    x, goal = summands(place), [Shard(0), Shard(2)]
    found = one_call(place, "reduce_scatter", 1, lambda: sp.redistribute(x, placements=goal))
    with sp.patch_dtensor() as patch:
        move = partial(x.redistribute, placements=goal)
        # On gloo too the patch leaves this move to DTensor, whose calls differ there.
        patched = one_call(place, "reduce_scatter", 1, move) if is_native(place) else move()
    assert not patch.left_to_dtensor
    for result in (found, patched, sp.redistribute(x, placements=goal, async_op=True)):
        assert torch.equal(result.to_local(), own_part(place, 3 * FULL, 2))


def a_slice_of_the_mesh(place):
    local = FULL.chunk(2, 1)[place.rank // 2].to(place.kind) + place.rank % 2
    x = DTensor.from_local(local, place.mesh["a"], [Shard(1)])
    whole = one_call(place, "all_gather", 0, lambda: sp.redistribute(x, placements=[Replicate()]))
    assert torch.equal(whole.to_local().cpu(), FULL + place.rank % 2)


def gradients_are_collectives_too(place):
    plan = plan_of(problem_of(FULL.shape, [2, 2], "S(0),S(2)", "S(0),R"))
    local = own_part(place, FULL, 2).requires_grad_()
    result = sp.execute(plan, local, group=place.mesh)
    weights = FULL.chunk(2)[place.rank // 2].to(place.kind) * (place.rank % 2 + 1)
    backward = partial(torch.autograd.grad, result, local, weights, retain_graph=True)
    (gradient,) = one_call(place, "reduce_scatter", 1, backward)
    assert torch.equal(gradient, own_part(place, 3 * FULL, 2))


def a_transfer_of_dtensors(place):
    src = {name: summands(place) * factor for name, factor in zip("abc", (1, 2, 3), strict=True)}
    zeros = (0 * own_part(place, FULL, 1) for _ in src)
    dst = {
        n: DTensor.from_local(z, place.mesh, [Shard(0), Shard(1)])
        for n, z in zip(src, zeros, strict=True)
    }
    for group in (place.group, place.mesh):
        one_call(place, "reduce_scatter", 1, sp.Transfer(src, dst, group).run, is_checked=True)
        for factor, tensor in enumerate(dst.values(), 1):
            assert torch.equal(tensor.to_local(), own_part(place, 3 * factor * FULL, 1))
            tensor.to_local().zero_()


def an_irregular_exchange_on_a_subgroup(place):
    plan = plan_of(problem_of(FULL.shape, [2, 2], "S(0),S(1)", "S(1),S(0)"))
    run = partial(sp.execute, plan, own_part(place, FULL, 1), group=place.group)
    run()
    with recording() as calls:
        result = run()
    assert [call.name for call in calls] == ["all_to_all"] * is_native(place)
    assert torch.equal(result.cpu(), FULL.chunk(2, 1)[place.rank // 2].chunk(2)[place.rank % 2])


def sums_in_narrow_floats(place):
    def reduced(src, dtype):
        plan = plan_of(problem_of([64], [4], src, "R", dtype), objective="bytes")
        local = torch.full((64,), 40_000, dtype=torch.float16, device=place.kind)
        return sp.execute(plan, local, group=place.group).tolist()

    assert reduced("P(avg)", "float16") == [40_000] * 64
    assert reduced("P", ("float16", "float32")) == [160_000] * 64


@pytest.mark.parametrize(
    "scenario",
    [
        redistribute_and_the_patch,
        a_slice_of_the_mesh,
        gradients_are_collectives_too,
        a_transfer_of_dtensors,
        an_irregular_exchange_on_a_subgroup,
        sums_in_narrow_floats,
    ],
)
def test_on_every_rank(torch_ranks, scenario):
    assert torch_ranks.run(scenario) == [None] * 4


def drop_a_used_mesh(rank):
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    other = DeviceMesh("cpu", [[0], [1]])
    x = sp.distribute(torch.ones(4, 4), mesh, "R,S(0)").requires_grad_()
    sp.redistribute(x, mesh, "R,S(1)").to_local().sum().backward()
    sp.redistribute(x.detach(), other, "S(1),R")
    sp.redistribute(sp.distribute(torch.ones(4), mesh["tp"], "S(0)"), mesh["dp"], "R")
    with sp.patch_dtensor() as patch:
        x.detach().full_tensor()
    groups = {group for one in (mesh, other) for group in one.get_all_groups()} - {dist.group.WORLD}
    references = [weakref.ref(value) for value in (mesh, other, *groups)]
    dist.barrier()
    while groups:
        dist.destroy_process_group(groups.pop())
    del mesh, other, x
    # DTensor's caches hold meshes too.
    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert patch.records


@pytest.mark.skipif(torch.__version__ < "2.13", reason="DTensor itself keeps meshes alive there")
def test_no_cache_keeps_a_mesh_or_its_groups_alive():
    with Job(2) as ranks:
        ranks.run(drop_a_used_mesh)
