"""Wrapped modules, optimizers and plain values as ends."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.optim.lr_scheduler import ExponentialLR

import shardplan as sp

from entry_points import by_load, by_pull, by_transfer, once, repeatedly
from workers import device_mesh, subgroup

CPU = torch.device("cpu")
BATCH = torch.arange(15.0).view(3, 5).cos()


def new(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 7), nn.Linear(7, 7))
    model[3].weight = model[2].weight
    # A child may have the name that DDP gives the model.
    model[0].module = nn.Conv1d(2, 3, 2)
    return model.eval()


def checkpointed_and_compiled(model, group):
    model[0] = torch.compile(checkpoint_wrapper(model[0]), backend="eager")
    return torch.compile(fully_shard(model, mesh=device_mesh((3,))), backend="eager")


def ddp(model, group):
    return torch.compile(
        nn.parallel.DistributedDataParallel(model, process_group=group), disable=True
    )


def fsdp2(model, group):
    return fully_shard(model, mesh=device_mesh((3,)))


def fsdp1(model, group, **options):
    return FullyShardedDataParallel(model, group, device_id=CPU, **options)


def fsdp1_that_stays_gathered(model, group):
    strategy = ShardingStrategy.SHARD_GRAD_OP
    return fsdp1(model, group, use_orig_params=True, sharding_strategy=strategy)


def fsdp1_nested(model, group):
    policy, precision = ModuleWrapPolicy([nn.BatchNorm1d]), MixedPrecision(torch.float64)
    return fsdp1(
        model, group, auto_wrap_policy=policy, use_orig_params=True, mixed_precision=precision
    )


def a_wrapped_module(rank, wrap):
    group, _ = subgroup(0, 1, 2), device_mesh((3,))
    if rank >= 3:
        return
    trainer, engine = wrap(new(), group), wrap(new(1), group)
    for way in (by_transfer, by_pull, by_load):
        for seed in (2, 3):
            once(way, new(seed).state_dict(), trainer, group)
            if wrap is not checkpointed_and_compiled:
                # With no backward pass, the parameters stay gathered.
                found = trainer(BATCH).float()
                torch.testing.assert_close(found, new(seed)(BATCH))
    once(by_pull, trainer, engine, group)
    once(by_transfer, engine, plain := new(1), group)
    torch.testing.assert_close(plain.state_dict(), new(3).state_dict(), rtol=0, atol=0)


@pytest.mark.oldest_torch
@pytest.mark.parametrize(
    "wrap", [checkpointed_and_compiled, ddp, fsdp2, fsdp1, fsdp1_that_stays_gathered, fsdp1_nested]
)
def test_a_wrapped_module_is_either_end_under_its_own_names(workers, wrap):
    workers.run(a_wrapped_module, wrap)


def job(model, kind=torch.optim.AdamW, **options):
    first, *others = model.parameters()
    optimizer = kind([{"params": [first], "lr": 0.3}, {"params": others}], lr=0.1, **options)
    return {"model": model, "optim": optimizer, "schedule": ExponentialLR(optimizer, 0.9), "n": 0}


def train(state, steps):
    for _ in range(steps):
        weight = state["model"].weight
        state["model"](BATCH.to(weight.device)).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()
        state["schedule"].step()
        state["n"] += 1
    return state


def linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(5, 7)


def a_job_is_resized(rank):
    """From 4 ranks to 3 others, whose model is on the meta device and has never stepped."""
    old = torch.distributed.DeviceMesh("cpu", range(4))
    other = torch.distributed.DeviceMesh("cpu", range(5, 8))
    src = dst = None
    if rank < 4:
        src = train(job(fully_shard(linear(), mesh=old), betas=(0.8, 0.9)), 3)
    if rank >= 5:
        dst = job(fully_shard(nn.Linear(5, 7, device="meta"), mesh=other))
    sp.Transfer(src, dst).run()
    if dst:
        expected = train(job(linear(), betas=(0.8, 0.9)), 5)
        assert train(dst, 2)["n"] == 5
        torch.testing.assert_close(dst["model"].weight.full_tensor(), expected["model"].weight)
        assert isinstance(dst["optim"].state[dst["model"].bias]["exp_avg"], DTensor)


def values_that_differ_between_ranks(rank):
    state = {"w": torch.ones(2), "cursor": [0] * 500}
    transfer = sp.Transfer(state, deepcopy(state))
    state["cursor"][257] = rank
    with pytest.raises(sp.ShardplanError, match=r"different values.*'cursor'"):
        transfer.run()


@pytest.mark.parametrize("scenario", [a_job_is_resized, values_that_differ_between_ranks])
def test_on_every_rank(workers, scenario):
    workers.run(scenario)


def steps_stay_on_the_host(place):
    src = {"w": torch.ones(3, device=place.kind), "step": torch.tensor(3.0), "lr": 0.5}
    dst = {"step": torch.tensor(0.0), "lr": None, "w": torch.zeros(3, device=place.kind)}
    sp.Transfer(src if place.rank == 0 else None, dst, place.group).run()
    assert (dst["w"].tolist(), dst["step"].item(), dst["lr"]) == ([1] * 3, 3, 0.5)
    assert dst["step"].is_cpu


def test_scalars_on_the_host_beside_tensors_on_a_device(any_device_ranks):
    any_device_ranks.run(steps_stay_on_the_host)


@repeatedly
@pytest.mark.parametrize(
    "options", [{}, {"kind": torch.optim.SGD, "momentum": 0.9}, {"kind": torch.optim.Adafactor}]
)
def test_training_goes_on_as_if_it_had_not_moved(way, options):
    src, dst = train(job(linear(), **options), 1), job(linear(1), **options)
    with way(src, dst) as run:
        assert not dst["optim"].state
        for _ in range(2):
            train(src, 1)
            run()
    assert dst["n"] == 3
    assert torch.equal(train(dst, 2)["model"].weight, train(src, 2)["model"].weight)


class Average:
    def __init__(self, value):
        self.weights = [torch.full((2,), value), torch.full((3,), value)]

    def state_dict(self):
        return {"weights": [weight.clone() for weight in self.weights], "rules": [None, None]}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def test_a_state_dict_may_have_lists():
    dst = sp.Transfer({"ema": Average(1.0)}, {"ema": Average(0.0)}).run()
    assert torch.cat(dst["ema"].weights).tolist() == [1] * 5


def test_an_optimizer_with_state_elsewhere_is_refused():
    class Wrapping(torch.optim.SGD):
        def state_dict(self):
            return {}

    with pytest.raises(sp.ShardplanError, match="Wrapping in src keeps its state"):
        sp.Transfer(Wrapping(linear().parameters()), {})


def test_the_names_are_those_of_torchs_checkpoints():
    src = train(job(linear()), 2)
    expected = get_optimizer_state_dict(src["model"], src["optim"])
    found = get_optimizer_state_dict(*list(train(job(linear(1)), 1).values())[:2])
    sp.Transfer(src, {"optim": found}, strict=False).run()
    torch.testing.assert_close(found["state"], expected["state"])
    assert found["param_groups"] == expected["param_groups"]


def test_a_bare_dtype_leaves_the_optimizer_alone():
    src, dst = train(job(linear()), 1), job(linear())
    once(by_pull, src, dst, dtype=torch.bfloat16)
    assert torch.equal(dst["model"].weight, src["model"].weight.bfloat16().float())
    torch.testing.assert_close(dst["optim"].state_dict(), src["optim"].state_dict(), rtol=0, atol=0)


def test_another_kind_of_optimizer_is_refused_and_left_as_it_was():
    dst = job(linear(), torch.optim.SGD)
    with pytest.raises(sp.ShardplanError, match="momentum"):
        sp.Transfer(train(job(linear()), 1), dst)
    assert not dst["optim"].state and "betas" not in dst["optim"].param_groups[0]


@repeatedly
def test_plain_values_keep_their_types(way):
    values = {"a": (0.9, 0.99), "b": None, "c": "é", "d": [1, float("inf")], "e": np.float64(2)}
    src, dst = {"in": values, "w": np.ones(1)}, {"in": dict.fromkeys(values, 0), "w": np.zeros(1)}
    with way(src, dst) as run:
        run()
        assert dst["in"] == values
        values["c"] *= 1000
        with pytest.raises(sp.ShardplanError, match=r"'in\.c'.*outgrown"):
            run()


@pytest.mark.parametrize(
    ("dst", "message"),
    [
        (lambda: {"lr": 0.0}, "a plain value in a copy"),
        ({"lr": torch.zeros(())}, "a tensor at only one end"),
        ({"lr": 0.0, "a": {"b": 1}, "a.b": 2}, "two values named 'a.b'"),
        ({"lr": object()}, "is not a tensor"),
    ],
)
def test_what_cannot_take_a_plain_value(dst, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.Transfer({"lr": 0.5}, dst)


@repeatedly
def test_a_function_with_no_required_argument_lists_a_destination(way):
    src, dst = linear(), linear(1)
    with way(src, dst.state_dict) as run:
        dst.weight.data = torch.zeros(7, 5)
        run()
    assert torch.equal(dst.weight, src.weight)
