"""`owned` and `Transfer.reverse`. Functions that take `rank` run on each of eight workers."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as tp

import shardplan as sp

import strategies
from four import Four
from oracle import Side
from tiers import examples, full
from workers import device_mesh, each

FULL = torch.arange(48.0).view(8, 6)
ROWS = sp.Layout(FULL.shape, sp.Mesh((8,)), "S(0)")


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 20), nn.Linear(20, 12), nn.Linear(12, 7), nn.Linear(12, 7))
    model[3].weight = model[2].weight
    return model


def gather_and_return(rank, how):
    model, mesh = new_model(), device_mesh((8,) if how == "fsdp" else (4, 2))
    if "tp" in how:
        tp.parallelize_module(
            model, mesh["b"], {"0": tp.ColwiseParallel(), "1": tp.RowwiseParallel()}
        )
    if "sdp" in how:
        fully_shard(model, mesh=mesh["a"] if "tp" in how else mesh)
    matrices = {name: p for name, p in model.state_dict(keep_vars=True).items() if p.ndim == 2}
    mine, whole = sp.owned(matrices), new_model().state_dict()
    there = sp.Transfer(model, mine, strict=False)
    assert there.reverse() is there.reverse()
    for factor in (1, -2):
        there.run()
        for name, matrix in mine.items():
            assert torch.equal(matrix, factor * whole[name])
            matrix *= -2
        there.reverse().run()
    for name, value in model.state_dict().items():
        found = value.full_tensor() if hasattr(value, "full_tensor") else value
        assert torch.equal(found, whole[name] * (4 if value.ndim == 2 else 1))
    return list(mine)


@pytest.mark.parametrize("how", [full("fsdp"), "hsdp", full("tp"), "fsdp and tp"])
def test_matrices_go_to_one_owner_each_and_back(workers, how):
    shares = workers.run(gather_and_return, how)
    assert sorted(name for own in shares for name in own) == ["0.weight", "1.weight", "2.weight"]
    assert max(map(len, shares)) == 1


def there_and_back(rank, sides):
    ends, fulls = {}, {}
    for name, side in sides.items():
        shards, fulls[name] = side.scatter_numbers("float32")
        if rank in shards:
            ends[name] = each(np.array, shards[rank]), side.layout()
    mine = sp.owned(ends, cost=lambda shape: 1)
    there = sp.Transfer(ends, mine)
    there.run()
    for name, whole in mine.items():
        np.testing.assert_array_equal(whole, fulls[name])
        whole[...] = -whole
    there.reverse().run()
    return list(mine), {name: local for name, (local, _) in ends.items()}


PROBLEMS = strategies.problems(pending_source=False).filter(lambda one: 0 not in one["shape"])


@pytest.mark.full
@examples(5)
@given(st.lists(PROBLEMS, min_size=1, max_size=10))
def test_any_layouts_go_there_and_back(workers, problems):
    sides = {str(n): Side(one["shape"], one["src"]) for n, one in enumerate(problems)}
    shares, results = zip(*workers.run(there_and_back, sides), strict=True)
    assert sorted(name for own in shares for name in own) == sorted(sides)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    for name, side in sides.items():
        found = {rank: own[name] for rank, own in enumerate(results) if name in own}
        due = -side.scatter_numbers("float32")[1]
        np.testing.assert_array_equal(side.gather(found, "float32"), due)


def through_a_conversion(rank):
    held = FULL[rank : rank + 1].bfloat16()
    src = sp.converted({"w": (held, ROWS)}, lambda own: {"t": own["w"].T})
    mine = {name: whole.float() for name, whole in sp.owned(src).items()}
    there = sp.Transfer(src, mine)
    there.run()
    for matrix in mine.values():
        assert torch.equal(matrix, FULL.T)
        matrix.neg_()
    there.reverse().run()
    assert torch.equal(held, -FULL[rank : rank + 1])


@pytest.mark.full
def test_a_conversion_and_a_widening_cast_are_undone(workers):
    workers.run(through_a_conversion)


def refusals(rank):
    src, whole = {"w": (FULL[rank : rank + 1].clone(), ROWS)}, torch.zeros(8, 6)
    summands = {"w": (FULL.clone(), sp.Layout(FULL.shape, ROWS.mesh, "P"))}
    narrowed = sp.converted(src, lambda own: {"w": own["w"].half()})
    quantized = {"w": whole.to(torch.float8_e4m3fn), "w_scale_inv": torch.zeros(1, 1)}
    halo = ROWS.with_halo(1, periodic=True)

    def loader(weights):
        for _, tensor in weights:
            whole.copy_(tensor)

    for cause, transfer in {
        "narrows 'w' from float32 to bfloat16": sp.Transfer(src, {"w": whole.bfloat16()}),
        "narrows 'w' from float32 to float16": sp.Transfer(narrowed, {"w": whole.half()}),
        "quantises 'w'": sp.Transfer(src, quantized, quantize={"w": sp.BlockScaled()}),
        "is a loader": sp.Transfer(src, loader),
        "reduces 'w' with sum": sp.Transfer(summands, {"w": whole}),
        "only a part of 'w'": sp.Transfer(src, {"w": (whole[:2], ((0, 0), (2, 6)))}),
        "ghost cells": sp.Transfer(src, {"w": (torch.zeros(3, 8), halo)}),
    }.items():
        with pytest.raises(sp.ShardplanError, match=f"has no reverse, as .*{cause}"):
            transfer.reverse()
    for cause, cost in {
        "give a function": 3,
        "cost of 'w' is None": {},
        "cost of 'w' is -1": lambda shape: -1,
        "hash of the costs": {"w": rank},
    }.items():
        with pytest.raises(sp.ShardplanError, match=cause):
            sp.owned(src, cost=cost)
    dist.barrier()


def test_what_would_lose_something_is_refused_on_all_ranks(workers):
    workers.run(refusals)


def test_the_way_back_refuses_an_entry_that_has_been_replaced():
    for is_made_first in (False, True):
        src = {"w": torch.ones(2, 2), "step": 3}
        mine = sp.owned(src)
        there = sp.Transfer(src, mine, strict=False)
        there.run()
        if is_made_first:
            there.reverse().run()
        mine["w"] = 10 * mine["w"]
        with pytest.raises(sp.ShardplanError, match="'w' has been replaced"):
            there.reverse().run()


def test_fresh_tensors_are_not_kept_alive():
    transfer = sp.Transfer({"w": torch.ones(4)}, {"w": torch.zeros(4)})
    src, dst = torch.rand(4), torch.zeros(4)
    transfer.run({"w": src}, {"w": dst})
    storages = [weakref.ref(own.untyped_storage()) for own in (src, dst)]
    del src, dst
    gc.collect()
    assert [storage() for storage in storages] == [None, None]


def test_a_transfer_in_place_runs_again_once_it_has_been_reversed():
    x = torch.arange(4.0)
    before, after = (sp.Layout.from_indices((4,), {0: own}) for own in ([0, 1, 2, 3], [1, 2, 3, 0]))
    there = sp.Transfer(src := {"x": (x, before)}, {"x": (x, after)})
    for _ in range(2):
        there.run()
        assert x.tolist() == [1, 2, 3, 0]
        there.reverse().run()
        assert x.tolist() == [0, 1, 2, 3]
    there.run(src)
    with pytest.raises(sp.ShardplanError, match="overwritten its own source"):
        there.run()


def test_a_transfer_in_place_knows_that_a_fresh_source_has_overwritten_its_own():
    x, elsewhere = torch.arange(4.0), torch.zeros(4)
    before, after = (sp.Layout.from_indices((4,), {0: own}) for own in ([0, 1, 2, 3], [1, 2, 3, 0]))
    there, fresh = sp.Transfer({"x": (x, before)}, {"x": (x, after)}), {"x": (x + 4, before)}
    there.run(fresh, {"x": (elsewhere, after)})
    there.run(dst={"x": (elsewhere, after)})
    assert elsewhere.tolist() == [1, 2, 3, 0]
    there.run(fresh)
    with pytest.raises(sp.ShardplanError, match="overwritten its own source"):
        there.run()
    assert x.tolist() == [5, 6, 7, 4]


def kinds_owned(place):
    on_the_first = sp.Layout((2, 2), sp.Mesh((1,)), "R")
    held = {f"w{n}": (place.give(np.ones((2, 2))), on_the_first) for n in range(4)}
    return [type(whole) for whole in sp.owned({} if place.rank else held, place.group).values()]


@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
@pytest.mark.parametrize(("kind", "due"), [("numpy", np.ndarray), ("cpu", torch.Tensor)])
def test_a_rank_that_holds_nothing_owns_what_the_others_hold(request, pool, kind, due):
    assert Four(request.getfixturevalue(pool), kind).run(kinds_owned) == [[due]] * 4
