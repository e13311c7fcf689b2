"""Replicas that are not, copies of DTensors, and ranks that run different transfers."""

import random

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardplan as sp

from entry_points import REPEATED, by_load, by_transfer, once
from workers import device_mesh

FULL = torch.arange(16 * 24.0).view(16, 24)
GRID = sp.Mesh((2, 4))


def refused(match):
    return pytest.raises(sp.ShardplanError, match=match)


def sources(rank):
    """Each kind of source with replicas, and the rank's own memory in it."""
    mesh, rows = device_mesh((2, 4)), FULL.chunk(4)[rank % 4]
    local = [rows.clone() for _ in range(5)]
    box = (4 * (rank % 4), 0), (4 * (rank % 4) + 4, 24)
    plain, module, summand = FULL.clone(), nn.ParameterDict({"w": FULL.clone()}), FULL / 2
    yield {"w": plain}, plain
    yield module, module["w"].data
    yield {"w": (local[0], sp.Layout(FULL.shape, GRID, "R,S(0)"))}, local[0]
    yield {"w": (local[1], box)}, local[1]
    yield {"w": (local[2].numpy(), box)}, local[2]
    yield {"w": DTensor.from_local(local[3], mesh["b"], [Shard(0)])}, local[3]
    yield {"w": (summand, sp.Layout(FULL.shape, GRID, "P,R"))}, summand


def replicas_that_come_to_differ(rank, way):
    for src, memory in sources(rank):
        served = torch.zeros_like(FULL)
        is_numpy = isinstance(src, dict) and not torch.is_tensor(src["w"][0])
        with way(src, {"w": served.numpy() if is_numpy else served}) as run:
            run()
            assert torch.equal(served, FULL)
            memory.mul_(-1 if rank == 6 else 1)
            with refused(r"Ranks [24]?0? and 6 hold different values for the same part of 'w'"):
                run()
            assert torch.equal(served, FULL)
            memory.mul_(-1 if rank == 6 else 1)
            run()


def buffers_come_from_the_lowest_rank(rank, way):
    trainer = nn.BatchNorm1d(4)
    trainer.running_mean.fill_(rank + 1)
    for src in (trainer, trainer.state_dict, trainer.state_dict()):
        once(way, src, engine := nn.BatchNorm1d(4))
        assert engine.running_mean.tolist() == [1] * 4


def slices_of_a_sharded_dtensor(rank, way):
    fused = distribute_tensor(FULL.clone(), device_mesh((8,)), [Shard(0)], src_data_rank=None)
    whole = dict(zip("ab", torch.zeros(2, 8, 24), strict=True))
    halves = lambda: dict(zip("ab", fused.chunk(2), strict=True))  # noqa: E731
    for ends in ((halves(), whole), (whole, halves()))[way is by_load :]:
        with refused("gathered copy"):
            once(way, *ends)
    if way is not by_load:
        with way(halves, whole) as run:
            fused.add_(1)
            run()
        assert torch.equal(whole["b"], FULL[8:] + 1)
    once(way, dict.fromkeys("a", torch.ones(16, 12)), {"a": fused.chunk(2, 1)[0]})
    assert fused.full_tensor()[:, :12].eq(1).all()


def under_fsdp(rank, way):
    torch.manual_seed(0)
    whole = nn.Linear(4, 10)
    with torch.device("meta"):
        model = fully_shard(nn.Linear(4, 10), mesh=device_mesh((2, 4)))
    once(way, whole, model)
    torch.testing.assert_close(model(torch.ones(1, 4)), whole(torch.ones(1, 4)))
    with refused(r"call reshard\(\) first"):
        once(way, whole, dict(model.named_parameters()))
    model.reshard()
    if way is not by_load:
        with way(model.state_dict(), nn.Linear(4, 10)) as run:
            model(torch.ones(1, 4))
            run()
            model.double().float()
            with refused("no longer uses"):
                run()


@pytest.mark.parametrize(
    ("scenario", "way"),
    [
        *(
            (scenario, way)
            for way in REPEATED
            for scenario in (replicas_that_come_to_differ, buffers_come_from_the_lowest_rank)
        ),
        *(
            (scenario, way)
            for way in (*REPEATED, by_load)
            for scenario in (slices_of_a_sharded_dtensor, under_fsdp)
        ),
    ],
)
def test_on_every_rank(workers, scenario, way):
    workers.run(scenario, way)


def a_random_false_replica(rank, seed):
    rng, mesh = random.Random(seed), device_mesh((2, 4))
    shapes = [[rng.randint(1, 40) for _ in range(rng.randint(1, 3))] for _ in range(6)]
    values = {
        str(n): torch.rand(shape, generator=torch.manual_seed(n)) for n, shape in enumerate(shapes)
    }
    src = {
        name: distribute_tensor(
            whole.clone(),
            mesh,
            [Replicate(), rng.choice([Replicate(), Shard(0)])],
            src_data_rank=None,
        )
        for name, whole in values.items()
    }
    dst = {name: torch.zeros_like(whole) for name, whole in values.items()}
    victim, culprit = rng.choice(list(src)), rng.choice([0, 4])  # both always have elements
    with rng.choice(REPEATED)(src, dst) as run:
        run()
        torch.testing.assert_close(dst, values)
        half = src[victim].to_local().tensor_split(2, rng.randrange(src[victim].ndim))[0]
        half.add_(rank == culprit)
        with refused(f"the same part of '{victim}'"):
            run()


@pytest.mark.parametrize("seed", range(6))
def test_a_random_false_replica_is_named(workers, seed):
    workers.run(a_random_false_replica, seed)


def transfers_in_different_orders(rank):
    rows, served = sp.Layout((8,), sp.Mesh((8,)), "S(0)"), torch.zeros(2, 8)
    transfers = [
        sp.Transfer({"w": (torch.full((1,), n + 1.0), rows)}, {"w": served[n]}) for n in (0, 1)
    ]
    for transfer in transfers[:: -1 if rank == 3 else 1]:
        with refused("different Transfers"):
            transfer.run()
    assert not served.any()
    for transfer in transfers:
        transfer.run()
    assert served.tolist() == [[1] * 8, [2] * 8]


def two_quantising_runs_in_flight(rank):
    rows, quantize = sp.Layout((8, 4), sp.Mesh((8,)), "S(0)"), {"w": sp.BlockScaled("int8", (1, 4))}
    sources = [{"w": (torch.full((1, 4), value), rows)} for value in (127.0, -254.0)]
    targets = [{"w": torch.zeros(8, 4).char(), "w_scale_inv": torch.zeros(8, 1)} for _ in sources]
    transfer = sp.Transfer(sources[0], targets[0], quantize=quantize)
    for handle in list(map(transfer.start, sources, targets)):
        handle.wait()
    assert [(one["w"] * one["w_scale_inv"]).unique().tolist() for one in targets] == [[127], [-254]]


def empty_shards_are_not_tied(rank):
    first = sp.Layout((4,), sp.Mesh((8,)), "S(0,sizes=[4,0,0,0,0,0,0,0])")
    halves = torch.zeros(0 if rank else 8).tensor_split(2)
    dst = {name: (half, first) for name, half in zip("ab", halves, strict=True)}
    once(by_transfer, {"a": torch.ones(4), "b": -torch.ones(4)}, dst)
    assert rank or torch.cat(halves).tolist() == [1] * 4 + [-1] * 4


def buffers_with_a_layout(rank):
    trainer, engine = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    trainer.running_mean += rank + 1
    state = trainer.state_dict().items()
    src = {name: (one, sp.Layout(one.shape, GRID, "R,R")) for name, one in state}
    once(by_transfer, src, engine)
    assert engine.running_mean.tolist() == [1, 1]


def a_kept_tensor_that_fits_on_some_ranks(rank):
    rows = torch.zeros(3, 24)
    with refused("fits its source on rank 0 but not on all"):
        box = (3 * rank, 0), (3 * rank + 3, 24)
        once(by_transfer, {"w": FULL}, {"w": (rows, box)}, keep=["w"])
    assert not rows.any()


def one_rank_cannot_be_sampled(rank):
    src = {"a": torch.ones(2), "b": torch.ones(2).numpy() if rank == 5 else torch.ones(2)}
    with refused("On rank 5"):
        sp.Transfer(src, {name: torch.ones(2) for name in src})


def an_old_publisher_goes_late(rank):
    old, served = sp.Publisher({"w": FULL}, "127.0.0.1:0"), torch.zeros_like(FULL)
    if rank == 0:
        old.close()
    with sp.Publisher({"w": FULL}, old.address) as new:
        new.publish()
        del old
        torch.distributed.barrier()
        with sp.Subscriber({"w": served}, new.address) as subscriber:
            subscriber.pull()
    assert torch.equal(served, FULL)


@pytest.mark.parametrize(
    "scenario",
    [
        transfers_in_different_orders,
        two_quantising_runs_in_flight,
        empty_shards_are_not_tied,
        buffers_with_a_layout,
        a_kept_tensor_that_fits_on_some_ranks,
        one_rank_cannot_be_sampled,
        an_old_publisher_goes_late,
    ],
)
def test_transfers(workers, scenario):
    workers.run(scenario)
