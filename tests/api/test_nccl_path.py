"""NCCL's path without a GPU: on gloo under another name, and on torch's fake backend."""

from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp
from shardplan.executor.runtime.communicator import member_of
from shardplan.executor.runtime.handshake import all_gather

from backend_calls import recording
from cases import plan_of, problem_of
from workers import Workers, device_mesh, pooled


def a_group_that_is_flattened_later(rank):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("x", "y", "z"))
    x = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Shard(0), Partial(), Partial()])
    made = []
    for _ in range(2):
        sp.redistribute(x, placements="S(0),R,R")
        with recording() as calls:
            result = sp.redistribute(x, placements="S(0),R,R")
        assert result.to_local().item() == (10 if rank < 4 else 26)
        made.append([(call.name, len(call.group)) for call in calls])
        mesh["y", "z"]._flatten()
    assert made == [[("all_reduce", 2)] * 2, [("all_reduce", 4)]]


def a_permuted_mesh(rank):
    mesh, full = DeviceMesh("cpu", [[3, 0, 6, 1], [7, 2, 5, 4]]), torch.arange(32.0).view(4, 8)
    row, column = mesh.get_coordinate()
    x = DTensor.from_local(full.chunk(2)[row].chunk(4, 1)[column], mesh, [Shard(0), Shard(1)])
    sp.redistribute(x, placements="S(0),R")
    with recording() as calls:
        assert torch.equal(sp.redistribute(x, placements="S(0),R").to_local(), full.chunk(2)[row])
    assert [call.name for call in calls] == ["all_gather"]


def an_axis_with_a_fake_group_is_not_used(rank):
    overrides = {"y": "fake"}
    mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("x", "y"), backend_override=overrides)
    plan = plan_of(problem_of([1], [2, 4], "R,P", "R,R"))
    assert sp.execute(plan, torch.tensor([1.0 + rank % 4]), group=mesh).item() == 10


def a_check_among_a_submesh_gathers_along_its_axes(rank):
    mesh = device_mesh((2, 2, 2))["a", "c"]
    ranks = mesh.mesh.flatten().tolist()
    plan = sp.plan(*(sp.Layout((4,), sp.Mesh((2, 2), ranks=ranks), p) for p in ("R,P", "R,R")))
    local = torch.ones(3 if rank == ranks[2] else 4)
    with recording() as calls, pytest.raises(sp.ShardplanError, match=f"Rank {ranks[2]}'s input"):
        sp.execute(plan, local, group=mesh, check=True)
    assert [(call.name, len(call.group)) for call in calls] == [("all_gather", 2)] * 2


def a_transfer_with_names_of_its_own_on_each_slice(rank):
    mesh = device_mesh((2, 4))
    expert = DTensor.from_local(torch.ones(2), mesh["b"], [Shard(0)])
    shared = DTensor.from_local(torch.tensor([1.0 + rank // 4]), mesh, [Shard(0), Replicate()])
    whole = DTensor.from_local(torch.zeros(2), mesh, [Replicate()] * 2)
    own = f"expert{rank // 4}"
    transfer = sp.Transfer({own: expert, "wq": shared}, {own: expert.clone(), "wq": whole})
    with recording() as calls:
        transfer.run()
    assert whole.to_local().tolist() == [1, 2]
    moves = [(call.name, len(call.group)) for call in calls if len(call.group) < 8]
    assert moves == [("all_gather", 2)]  # the others are the check before the run


def a_plan_that_numbers_a_slice_from_0_is_refused(rank):
    mesh, plan = device_mesh((2, 4))["b"], plan_of(problem_of([4], [4], "S(0)", "R"))
    if rank >= 4:
        with pytest.raises(sp.ShardplanError, match="ranks are global"):
            sp.execute(plan, torch.ones(1), group=mesh)


def long_reports_travel_by_collectives(rank):
    with recording() as calls:
        found = all_gather(str, "x" * 1000 * (rank % 3), range(8), member_of(None))
    assert found == ["x" * 1000 * (other % 3) for other in range(8)]
    assert [call.name for call in calls] == ["all_gather", "all_reduce"]


@pytest.mark.parametrize(
    "scenario",
    [
        a_group_that_is_flattened_later,
        a_permuted_mesh,
        an_axis_with_a_fake_group_is_not_used,
        a_check_among_a_submesh_gathers_along_its_axes,
        a_transfer_with_names_of_its_own_on_each_slice,
        a_plan_that_numbers_a_slice_from_0_is_refused,
        long_reports_travel_by_collectives,
    ],
)
def test_on_every_rank(nccl_path_workers, scenario):
    assert nccl_path_workers.run(scenario) == [None] * 8


class WorldWithoutHost(Workers):
    """A world that, like NCCL's, serves no CPU tensors."""

    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.Backend.register_backend("gpu", dist.ProcessGroupGloo, devices=["xpu"])
        dist.init_process_group("gpu", rendezvous, timeout, 4, rank)


def on_a_mesh_of_gloo_groups(rank):
    overrides = {"x": "gloo", "y": "gloo"}
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"), backend_override=overrides)
    x = DTensor.from_local(torch.tensor([1.0 + rank]), mesh, [Shard(0), Partial()])
    return sp.redistribute(x, placements="S(0),R").to_local().item()


def test_a_cpu_mesh_needs_no_cpu_backend_in_the_world():
    with WorldWithoutHost() as pool:
        assert pool.run(on_a_mesh_of_gloo_groups) == [3, 3, 7, 7]


def groups_of_the_messages(rank):
    x = DTensor.from_local(torch.ones(1), device_mesh((2, 4)), [Replicate(), Shard(0)])
    sizes, send = set(), dist.ProcessGroup.send

    def noting(group, *arguments):
        sizes.add(group.size())
        return send(group, *arguments)

    with patch.object(dist.ProcessGroup, "send", noting):
        sp.redistribute(x, placements="R,R")
    return sizes


def test_gloo_stays_on_the_world_and_so_keeps_its_timeout(workers):
    assert workers.run(groups_of_the_messages) == [{8}] * 8


class OneOf512(Workers):
    world = 1

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.init_process_group("fake", store=FakeStore(), rank=300, world_size=512)


@pytest.fixture(scope="module")
def fake_workers():
    yield from pooled(OneOf512())


def calls_of_one_rank(_, src, dst, shape):
    mesh = device_mesh((8, 8, 8), flattened=("a", "b"))
    plan = plan_of(problem_of(shape, [8, 8, 8], src, dst, "bfloat16"), objective="bytes")
    local = torch.zeros(plan.tensors[0].source.layout.local_shape(300), dtype=torch.bfloat16)
    with recording() as calls:
        sp.execute(plan, local, group=mesh)
    assert len([call for call in calls if call.buffers[0][0] > 1]) == len(plan.steps)
    return [(call.name, len(call.group)) for call in calls]


@pytest.mark.oldest_torch
@pytest.mark.parametrize(
    ("src", "dst", "calls"),
    [
        ("R,S(0),S(1)", "R,S(0),R", [("all_gather", 8)]),
        ("S(2),R,S(1)", "R,R,S(1)", [("all_gather", 8)]),
        ("S(0),S(0),S(1)", "R,R,S(1)", [("all_gather", 8)] * 2),
        ("S(0),P,S(1)", "S(0),S(2),S(1)", [("reduce_scatter", 8)]),
        ("P(avg),S(0),S(1)", "R,S(0),S(1)", [("all_reduce", 8)]),
        (
            "P,P,P",
            "R,R,R",
            [("reduce_scatter", 8)] * 2 + [("all_reduce", 8)] + [("all_gather", 8)] * 2,
        ),
        ("S(0),R,S(1)", "S(0),R,S(2)", [("all_to_all", 8)]),
        ("S(0),S(1),S(2)", "S(1),S(0),S(2)", [("all_to_all", 64)]),
        ("S(0),S(1),S(2)", "S(2),S(0),S(1)", [("all_to_all", 512)]),
        # Messages, on the axis's own group, which a collective sets up first.
        ("S(0),P(max),S(1)", "S(0),S(2),S(1)", [("batch_isend_irecv", 8)]),
    ],
)
def test_one_rank_of_512_makes_one_call_for_a_step(fake_workers, src, dst, calls):
    (made,) = fake_workers.run(calls_of_one_rank, src, dst, [512, 16, 16])
    assert made in (calls, [("all_reduce", 8), *calls] if "max" in src else calls)


def calls_along_a_wide_axis(_, grid, src, dst, topology):
    mesh, others = device_mesh(grid), [Replicate()] * (len(grid) - 1)
    rows = 8192 // grid[0] if src.is_shard() else 8192
    local = torch.empty(rows, 1024, dtype=torch.bfloat16)
    x = DTensor.from_local(local, mesh, [src, *others])
    with recording() as calls:
        sp.redistribute(x, mesh, [dst, *others], topology=topology and sp.Topology.preset(topology))
    return [(call.name, len(call.group)) for call in calls]


@pytest.mark.parametrize("topology", [None, "h100"])
@pytest.mark.parametrize("grid", [(512,), (64, 8), (16, 32)])
@pytest.mark.parametrize(
    ("src", "dst", "name"),
    [
        (Shard(0), Replicate(), "all_gather"),
        (Shard(0), Shard(1), "all_to_all"),
        (Partial(), Shard(0), "reduce_scatter"),
        (Partial("avg"), Replicate(), "all_reduce"),
    ],
)
def test_redistribute_does_not_split_a_wide_axis(fake_workers, grid, src, dst, name, topology):
    calls = fake_workers.run(calls_along_a_wide_axis, grid, src, dst, topology)
    assert calls == [[(name, grid[0])]]


def bytes_from_a_strided_shard(_):
    x = DTensor.from_local(
        torch.empty(4, 64), device_mesh((512,)), [_StridedShard(0, split_factor=2)]
    )
    with recording() as calls:
        sp.redistribute(x, placements="S(0)")
    return max(elements for call in calls for elements, *_ in call.buffers)


def test_plain_collectives_never_mean_a_detour_through_a_replica(fake_workers):
    assert fake_workers.run(bytes_from_a_strided_shard) <= [4 * 64 * 4]
