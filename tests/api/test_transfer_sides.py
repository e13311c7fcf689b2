"""Transfer on modules, functions and fresh tensors, and on groups that join two jobs."""

import gc
import tempfile
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardplan as sp

from workers import Workers, device_mesh, pooled

FULL = torch.arange(16 * 8.0).view(16, 8)
COLUMNS = sp.Layout(FULL.shape, sp.Mesh((8,)), "S(1)")
ROWS = sp.Layout(FULL.shape, sp.Mesh((8,)), "S(0)")


def trainer():
    model = nn.Linear(8, 16, bias=False)
    model.weight.data.copy_(FULL)
    return fully_shard(model, mesh=device_mesh((8,)))


def after_an_offload(rank):
    for listing in (lambda m: m, lambda m: m.state_dict, nn.Module.state_dict):
        model, served = trainer(), torch.zeros(16, 1)
        transfer = sp.Transfer(src := listing(model), {"weight": (served, COLUMNS)})
        model.to(torch.float64).to(torch.float32)
        with torch.no_grad():
            model.weight += 1
        transfer.run(model.state_dict() if isinstance(src, dict) else None)
        assert torch.equal(served, FULL[:, rank, None] + 1)


def into_a_module_with_tied_weights_and_buffers(rank):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 16))
        model[1].weight = model[0].weight
        model.register_buffer("steps", torch.tensor(seed))
        return model

    source, target = fully_shard(build(1), mesh=device_mesh((8,))), build(2)
    transfer = sp.Transfer(source, target)
    target[1].bias = nn.Parameter(torch.zeros(16))
    assert transfer.run() is target
    torch.testing.assert_close(target.state_dict(), build(1).state_dict())
    target[1].weight = nn.Parameter(torch.zeros(16, 8))
    with pytest.raises(sp.ShardplanError, match="Other weights of dst are tied"):
        transfer.run(dst=target)


def a_buffer_that_grows(rank):
    source, target = nn.Module(), nn.Module()
    for module in (source, target):
        module.register_buffer("seen", torch.zeros(0))
    transfer = sp.Transfer(source, target)
    source.seen.resize_(3)
    with pytest.raises(sp.ShardplanError, match=r"has shape \(3,\), but had None"):
        transfer.run()


def a_function_keeps_no_storage_alive(rank):
    model = trainer()
    transfer = sp.Transfer(model.state_dict, {"weight": (torch.zeros(16, 1), COLUMNS)})
    transfer.run()
    old = weakref.ref(model.weight.to_local().untyped_storage())
    model.to(torch.float64)
    gc.collect()
    assert old() is None


def fresh_tensors_must_fit(rank):
    source, served = DTensor.from_local(FULL.chunk(8)[rank], device_mesh((8,)), [Shard(0)]), {}
    transfer = sp.Transfer({"w": source}, {"w": (torch.zeros(16, 1), COLUMNS)})
    for fresh, message in [
        ({"src": {}}, "'w' is missing from src"),
        ({"src": {"w": source, "x": source}}, "'x' is new in src"),
        ({"src": {"w": source.redistribute(placements=[Shard(1)])}}, "planned for"),
        ({"dst": {"w": (torch.zeros(2, 8), ROWS)}}, "planned for"),
        ({"dst": {"w": torch.zeros(16, 2)}}, r"has shape \(16, 2\)"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            transfer.run(**fresh)
    served["w"] = torch.zeros(16, 1)
    assert transfer.start(dst=served).wait() is served
    assert torch.equal(served["w"], FULL[:, rank, None])


def stale_views(rank):
    for side in ("src", "dst"):
        fused = nn.Parameter(torch.zeros(4, 8), requires_grad=False)
        ends = {"src": torch.ones(2, 8), "dst": torch.ones(2, 8)} | {side: fused[2:]}
        transfer = sp.Transfer(*({"w": (shard, ROWS)} for shard in ends.values()))
        fused.data = fused.data.clone()
        with pytest.raises(sp.ShardplanError, match=f"'w' of {side} is on storage that its"):
            transfer.run()
        with pytest.raises(sp.ShardplanError, match="no longer uses"):
            sp.Transfer(*({"w": (shard, ROWS)} for shard in ends.values()))


def caught_unsharded(rank):
    model, dst = trainer(), {"weight": (torch.zeros(16, 1), COLUMNS)}
    transfer = sp.Transfer(model, dst)
    model(torch.ones(1, 8))
    with pytest.raises(sp.ShardplanError, match=r"call reshard\(\)"):
        sp.Transfer(model.named_parameters(), dst)
    assert torch.equal(transfer.run()["weight"][0], FULL[:, rank, None])


def shards_in_a_plain_module(rank):
    torch.manual_seed(rank)
    with pytest.raises(sp.ShardplanError, match="Ranks 0 and 1 hold different values"):
        sp.Transfer(nn.Linear(8, 2), nn.Linear(8, 2))


def an_unscaled_cast(rank):
    with pytest.raises(sp.ShardplanError, match="'w' of dst: It is int8 and its source float32"):
        sp.Transfer({"w": (torch.ones(2, 8), ROWS)}, {"w": (torch.ones(2, 8).char(), ROWS)})


@pytest.mark.parametrize(
    "scenario",
    [
        after_an_offload,
        into_a_module_with_tied_weights_and_buffers,
        a_buffer_that_grows,
        a_function_keeps_no_storage_alive,
        fresh_tensors_must_fit,
        stale_views,
        pytest.param(caught_unsharded, marks=pytest.mark.oldest_torch),
        shards_in_a_plain_module,
        an_unscaled_cast,
    ],
)
def test_on_every_rank(workers, scenario):
    workers.run(scenario)


class TwoJobs(Workers):
    """Ranks 0 and 1 have one world, and ranks 2 and 3 another."""

    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
        dist.init_process_group("gloo", f"{rendezvous}{rank // 2}", timeout, 2, rank % 2)


@pytest.fixture(scope="module")
def two_job_workers():
    yield from pooled(TwoJobs())


def across_jobs(rank, folder, order, backend):
    store, place = dist.FileStore(f"{folder}/store", 4), order[rank]
    if backend:
        group, _ = c10d._new_process_group_helper(
            4, place, [], backend, store, group_name=folder, timeout=timedelta(seconds=30)
        )
        c10d._world.pg_group_ranks[group] = {n: n for n in range(4)}
    else:
        group, kind = dist.ProcessGroup(store, place, 4), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(kind)
        group._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, place, 4))
    trains, mesh = rank < 2, init_device_mesh("cpu", (2,))
    local = FULL.chunk(2)[rank] if trains else torch.zeros(16, 4)
    own = {"w": DTensor.from_local(local, mesh, [Shard(0 if trains else 1)])}
    sp.Transfer(own if trains else {}, {} if trains else own, group).run()
    assert trains or torch.equal(local, FULL.chunk(2, 1)[rank - 2])
    if place != rank % 2 or not backend:
        with pytest.raises(sp.ShardplanError, match="joins several jobs"):
            sp.Layout.of(own["w"], group)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (3, 0, 2, 1)])
@pytest.mark.parametrize("backend", ["gloo", "other", None])
def test_a_group_that_joins_two_jobs(two_job_workers, order, backend):
    with tempfile.TemporaryDirectory() as folder:
        two_job_workers.run(across_jobs, folder, order, backend)
