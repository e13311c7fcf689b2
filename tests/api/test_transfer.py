"""Transfer on real ranks. Functions that take `rank` run on every worker."""

import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard

import shardplan as sp
from shardplan.cli.trial import bytes_written
from shardplan.executor.lowering.builder import Lowering

from workers import scattered_empty, subgroup

FULL = torch.arange(24 * 16, dtype=torch.float32).view(24, 16)
LOW, HIGH, ALL = sp.Mesh((4,)), sp.Mesh((4,), ranks=range(4, 8)), sp.Mesh((8,))


def layout(mesh, placements):
    return sp.Layout(FULL.shape, mesh, placements)


def the_example(rank, servers):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "weight_sync.py"))
    transfer = example["sync_and_check"](servers)
    dist.barrier()
    before = bytes_written()
    transfer.run()
    return bytes_written() - before, transfer.plan.floor.total_bytes


@pytest.mark.parametrize("servers", [[0, 1, 2, 3], [4, 5, 6, 7]])
def test_the_example_is_exact_and_sends_the_floor(workers, servers):
    sent, floors = zip(*workers.run(the_example, servers), strict=True)
    assert sum(sent) == pytest.approx(floors[0], rel=0.05)
    if servers[0] == 4:
        split = 2 * 1003 * 256 + 2 * (2 * 256 * 256 + 3 * 704 * 256)
        assert floors[0] == 2 * (split + 2 * (2 * 2 * 64 * 256) + 4 * (5 * 256))


def runs_plan_nothing_and_follow_new_storage(rank):
    src = {"w": (torch.nn.Parameter(FULL.chunk(8)[rank].clone()), layout(ALL, "S(0)"))}
    dst = {"w": (scattered_empty((24, 2), torch.float64), layout(ALL, "S(1)"))}
    transfer = sp.Transfer(src, dst)
    with (
        patch("shardplan.transfer.transfer.plan_many", side_effect=AssertionError),
        patch.object(Lowering, "program", side_effect=AssertionError),
    ):
        for factor in (2, 3):
            src["w"][0].data = factor * FULL.chunk(8)[rank]
            assert transfer.start().wait() is dst
            assert torch.equal(dst["w"][0], factor * FULL.chunk(8, 1)[rank].double())


def stacked_experts(rank):
    experts, src, dst = torch.arange(4 * 6 * 5.0).view(4, 6, 5), {}, {}
    if rank < 4:
        by_expert = sp.Layout(experts.shape, LOW, "S(0)")
        src = {"gate": (experts[rank, None], by_expert), "up": (-experts[rank, None], by_expert)}
        src[f"down{rank}"] = experts[rank], sp.Layout((6, 5), sp.Mesh([1], ranks=[rank]), "R")
    elif rank < 6:
        two = sp.Mesh((2,), ranks=[4, 5])
        gate_up, down = torch.zeros(4, 6, 5), torch.zeros(4, 3, 5)
        halves = sp.Layout(experts.shape, two, "S(1)")
        dst = {"gate": (gate_up[:, :3], halves), "up": (gate_up[:, 3:], halves)}
        dst |= {f"down{e}": (down[e], sp.Layout((6, 5), two, "S(0)")) for e in range(4)}
    sp.Transfer(src, dst, memory_limit=600).run()
    if dst:
        own = experts.chunk(2, 1)[rank - 4]
        assert torch.equal(gate_up, torch.cat([own, -own], 1)) and torch.equal(down, own)


def submeshes_that_differ_by_rank(rank):
    mesh = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
    pending = DTensor.from_local(FULL * (rank // 2), mesh["dp"], [Partial()])
    rows = DTensor.from_local(FULL.chunk(4)[rank // 2], mesh["dp"], [Shard(0)])
    dst = {name: DTensor.from_local(torch.zeros(24, 8), mesh["tp"], [Shard(1)]) for name in "ab"}
    transfer = sp.Transfer({"a": pending, "b": rows}, dst)
    transfer.run()
    own = FULL.chunk(2, 1)[rank % 2]
    assert torch.equal(dst["a"].to_local(), 6 * own) and torch.equal(dst["b"].to_local(), own)


def replicas_of_unlike_layouts(rank):
    """Sources lack one replica; two ranks want halves of the columns, three want cyclic rows."""
    src = {"w": (FULL, layout(sp.Mesh((3,)), "R"))} if rank < 2 else {}
    dst, due = {}, None
    if rank in (3, 4):
        due, where = FULL.chunk(2, 1)[rank - 3], layout(sp.Mesh((2,), ranks=[3, 4]), "S(1)")
    elif rank > 4:
        due, where = FULL[rank - 5 :: 3], layout(sp.Mesh((3,), ranks=[5, 6, 7]), "C(0)")
    if due is not None:
        dst = {"w": (torch.zeros_like(due), where)}
    transfer = sp.Transfer(src, dst)
    transfer.run()
    assert due is None or torch.equal(dst["w"][0], due)
    assert transfer.plan.cost.total_bytes == 2 * FULL.nbytes


def empty_shards_and_scalars(rank):
    mesh = DeviceMesh("cpu", range(8))
    short = torch.arange(5.0)
    src = {
        "short": DTensor.from_local(
            short[rank : rank + 1], mesh, [Shard(0)], shape=(5,), stride=(1,)
        ),
        "step": (torch.tensor(7), sp.Layout((), ALL, "R")),
        "none": (torch.empty(0, 3), sp.Layout((0, 3), ALL, "R")),
    }
    dst = {}
    if rank == 6:
        dst["short"] = torch.zeros(5), sp.Layout((5,), ALL, "S(0,sizes=[0,0,0,0,0,0,5,0])")
        dst["step"] = torch.tensor(0.0), sp.Layout((), sp.Mesh([1], ranks=[6]), "R")
        dst["none"] = torch.empty(0, 3), sp.Layout((0, 3), sp.Mesh([1], ranks=[6]), "R")
    sp.Transfer(src, dst).run()
    assert not dst or (torch.equal(dst["short"][0], short) and dst["step"][0] == 7)


def on_a_subgroup_and_into_a_sharded_tensor(rank):
    members = (1, 4, 6, 7)
    group, mesh = subgroup(*members), DeviceMesh("cpu", [4, 6])
    sharded = sharded_tensor.zeros(ChunkShardingSpec(1, ["rank:7/cpu", "rank:1/cpu"]), (24, 16))
    if rank in members:
        src = (
            {"w": DTensor.from_local(FULL.chunk(2)[rank == 6], mesh, [Shard(0)])}
            if rank in (4, 6)
            else {}
        )
        sp.Transfer(src, {"w": sharded}, group).run()
        for shard in sharded.local_shards():
            assert torch.equal(shard.tensor, FULL.chunk(2, 1)[rank == 1])


@pytest.mark.parametrize(
    "scenario",
    [
        runs_plan_nothing_and_follow_new_storage,
        stacked_experts,
        submeshes_that_differ_by_rank,
        replicas_of_unlike_layouts,
        empty_shards_and_scalars,
        on_a_subgroup_and_into_a_sharded_tensor,
    ],
)
def test_on_every_rank(workers, scenario):
    assert workers.run(scenario) == [None] * 8


def mistake(rank, which):
    src, dst, options = {}, {}, {}
    rooms = [torch.zeros(24, 16) for _ in range(2)]
    if rank < 4:
        src = {name: (FULL.chunk(4)[rank].clone(), layout(LOW, "S(0)")) for name in ("gate", "up")}
    else:
        dst = {"gate": (rooms[0], layout(HIGH, "R")), "up": (rooms[1], layout(HIGH, "R"))}
    if which == "only in src" and rank == 2:
        src["extra"] = FULL, layout(sp.Mesh([1], ranks=[2]), "R")
    elif which == "misspelt" and dst:
        dst["gates"] = dst.pop("gate")
    elif which == "shapes" and dst:
        dst["up"] = rooms[1][:20], sp.Layout((20, 16), HIGH, "R")
    elif (which, rank) in (("not held", 1), ("not taken", 5)):
        (src or dst).pop("up")
    elif which == "shard" and rank == 6:
        dst["up"] = rooms[1][1:], dst["up"][1]
    elif which == "dtype" and rank == 2:
        src["up"] = src["up"][0].double(), src["up"][1]
    elif which == "plain" and rank == 3:
        src["up"] = FULL
    elif which == "tied" and rank == 7:
        dst["up"] = dst["gate"]
    elif which == "limit" and rank == 7:
        options["memory_limit"] = "1GiB"
    with pytest.raises(sp.ShardplanError) as caught:
        sp.Transfer(src, dst, **options)
    assert not any(room.any() for room in rooms)
    return str(caught.value)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        ("only in src", "'extra' is in the source but in no rank's dst"),
        ("misspelt", "'gates' is in dst but not in the source (did you mean gate?)"),
        ("shapes", "Tensor 'up' of dst: It has shape (20, 16), but its source (24, 16)"),
        ("not held", "Tensor 'up': In the source: No rank holds [6:12, 0:16]"),
        ("not taken", "Tensor 'up' of dst: Rank 5 does not pass its shard"),
        ("shard", "On rank 6: Tensor 'up' of dst: Its shard has shape (23, 16)"),
        ("dtype", "disagree on the dtype in src"),
        ("plain", "Tensor 'up': Ranks disagree on the kind of source"),
        ("tied", "'gate' and 'up' are tied in dst, but not in the source"),
        ("limit", "disagree on the memory limit"),
    ],
)
def test_a_mistake_raises_the_same_error_everywhere(workers, which, message):
    (error,) = set(workers.run(mistake, which))
    assert message in error
