"""After a call fails on some ranks, or a peer is lost, every result is right or an error."""

import os
import random
import threading
import warnings
from contextlib import suppress
from datetime import timedelta
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import shardplan as sp
from shardplan.executor.arrays.torch import Torch

from cases import plan_of, problem_of
from tiers import full
from workers import Job

RANKS = 3
MESH = sp.Mesh((RANKS,))
ROWS, COLUMNS, WHOLE = (sp.Layout((6, 6), MESH, text) for text in ("S(0)", "S(1)", "R"))
FULL = torch.arange(36.0).view(6, 6)


def quick_group(seconds=2):
    return dist.new_group(list(range(RANKS)), timedelta(seconds=seconds))


def one_rank_skips_a_batch(rank, cause):
    group, plan, outcomes = quick_group(), sp.plan(ROWS, WHOLE), []
    for step in range(4 * (rank < RANKS)):
        local, fails = FULL.chunk(RANKS)[rank] + step, (rank, step) == (1, 1)
        error = MemoryError if fails and cause == "memory" else None
        try:
            with patch.object(Torch, "empty", side_effect=error, wraps=Torch().empty):
                got = sp.execute(plan, local[1:] if fails and not error else local, group=group)
            assert torch.equal(got, FULL + step)
            outcomes.append("right")
        except (sp.ShardplanError, MemoryError) as caught:
            outcomes.append(str(caught))
    dist.barrier()
    return outcomes


@pytest.mark.parametrize("pool", ["workers", "nccl_path_workers"])
@pytest.mark.parametrize("cause", ["shape", "memory"])
def test_a_batch_that_one_rank_skips_shifts_no_result(request, pool, cause):
    outcomes = request.getfixturevalue(pool).run(one_rank_skips_a_batch, cause)
    assert [own.count("right") for own in outcomes[:RANKS]] == [1] * RANKS
    assert "Rank 1 is out of step with ranks [0, 2]" in outcomes[1][2]


def all_ranks_skip_a_batch(rank):
    plan, results = plan_of(problem_of([6, 6], [RANKS], "S(0)", "R")), []
    for step in range(4 * (rank < RANKS)):
        local = np.split(FULL.numpy(), RANKS)[rank] + step
        with suppress(sp.ShardplanError):
            results.append(sp.execute(plan, local[step % 2 :], check=False)[0, 0])
    return results


@pytest.mark.parametrize("pool", ["workers", "nccl_path_workers", "mpi_workers"])
def test_a_batch_that_all_ranks_skip_does_no_harm(request, pool):
    assert request.getfixturevalue(pool).run(all_ranks_skip_a_batch)[:RANKS] == [[0, 2]] * RANKS


def one_rank_requires_grad(rank):
    if rank < RANKS:
        plan = plan_of(problem_of([6, 7], [RANKS], "S(0)", "R"))
        local = torch.ones(2, 7, requires_grad=rank == 1)
        with pytest.raises(sp.ShardplanError, match=r"grad on ranks \[1\] but not on \[0, 2\]"):
            sp.execute(plan, local, check=True)
        with pytest.raises(sp.ShardplanError, match="backward pass would hang"):
            sp.execute(plan, local)
        with pytest.raises(sp.ShardplanError, match="differ in replicated_loss"):
            sp.execute(plan, local.clone().requires_grad_(), check=True, replicated_loss=rank == 1)
        with torch.no_grad(), warnings.catch_warnings(action="error"):
            assert sp.execute(plan, local, check=True).sum() == 42


def test_a_check_finds_ranks_that_differ_in_requires_grad(workers):
    workers.run(one_rank_requires_grad)


def mixed_calls(rank, seed):
    """Return how many results were right, and how many calls raised. A wrong result fails."""
    group, rng, right, raised = quick_group(), random.Random(seed), 0, 0
    if rank < RANKS:
        plans = [sp.plan(ROWS, end, memory_limit=n) for end in (COLUMNS, WHOLE) for n in (None, 99)]
        weight, served = torch.nn.Parameter(torch.zeros(2, 6)), torch.zeros(2, 6, 2)
        transfer = sp.Transfer({"w": (weight, ROWS)}, {"w": (served[0], COLUMNS)}, group)
        for step in range(60):
            plan, full = rng.choice(plans), FULL + step
            action = rng.choice(["run", "run", "drop", "wait", "transfer", "new storage"])
            bad = rng.choices([(), range(RANKS), [rng.randrange(RANKS)]], [30, 3, 3])[0]
            # A lone fault with no check ends the group, so it comes late.
            check = rng.random() < 0.2 or (len(bad) == 1 and step < 45)
            local = full.chunk(RANKS)[rank][rank in bad :].clone()
            columns = full.chunk(RANKS, 1)[rank]
            due = full if plan.tensors[0].target.layout == WHOLE else columns
            try:
                if action in ("transfer", "new storage"):
                    weight.data, fresh, due = local, None, columns
                    if action == "new storage":
                        served.data = served.data.clone()
                        with pytest.raises(sp.ShardplanError, match=r"no longer uses|shape|step"):
                            transfer.run(check=True)
                    fresh = {"w": served[0]}
                    got = transfer.run(dst=fresh, check=check)["w"]
                elif action == "run":
                    got = sp.execute(plan, local, group=group, check=check)
                else:
                    handle = sp.execute(plan, local, group=group, async_op=True, check=check)
                    if action == "drop":
                        del handle
                        continue
                    got = handle.wait()
            except sp.ShardplanError:
                raised += 1
                continue
            assert torch.equal(got, due), (step, action)
            right += 1
    dist.barrier()
    return right, raised


@pytest.mark.parametrize("seed", [0, *map(full, range(1, 4))])
def test_any_mix_of_calls_gives_right_results_or_errors(workers, seed):
    for right, raised in workers.run(mixed_calls, seed)[:RANKS]:
        assert right >= 20 and raised


def a_receiver_dies(rank):
    """Rank 0 sends `a` and `b` to ranks 1 and 2, and rank 2 also owes rank 1 the tensor `c`."""

    def on(*ranks):
        return sp.Layout((64, 64), sp.Mesh([len(ranks)], ranks=ranks), "S(1)")

    ends = {"a": (on(0), on(1, 2)), "b": (on(0), on(1, 2)), "c": (on(2), on(1))}
    plan = sp.plan_many(ends, memory_limit="4KiB")
    local, out = (
        {
            n: torch.full(pair[side].local_shape(rank), 1.0 - side)
            for n, pair in ends.items()
            if rank in pair[side].ranks
        }
        for side in (0, 1)
    )
    sp.execute(plan, local)
    if rank == 2:
        threading.Timer(0.5, os._exit, [1]).start()
        return None
    with pytest.raises(sp.ShardplanError) as caught:
        sp.execute(plan, local, out)
    with pytest.raises(sp.ShardplanError, match="in the check") as in_a_check:
        sp.execute(plan, local, out, check=True)
    assert in_a_check.value.lost == (2,)
    written = sorted(name for name, shard in out.items() if shard.all())
    return str(caught.value), caught.value.lost, sorted(caught.value.complete), written


def test_a_dead_receiver_is_named_and_a_healthy_one_gets_all_that_it_can():
    with Job(RANKS) as doomed:
        sender, receiver, _ = doomed.run(a_receiver_dies)
    assert ": rank 2 (" in sender[0] and "Ranks [1] have all that it owed" in sender[0]
    assert receiver[1:] == ((2,), ["a", "b"], ["a", "b"])
    assert "['c'] may be partly written" in receiver[0]


def progress_without_the_caller(rank):
    plan = plan_of(problem_of([256, 256], [2], "S(0)", "S(1)"), memory_limit="8KiB")
    assert plan.steps[0].rounds >= 8
    if rank < 2:
        out = np.zeros((256, 128), "float32")
        handle = sp.execute(plan, np.ones((128, 256), "float32"), out, async_op=True)
        for thread in threading.enumerate():
            if thread.name == "shardplan":
                thread.join(30)
        assert out.all()
        handle.wait()


@pytest.mark.parametrize("pool", ["workers", "mpi_workers"])
def test_a_started_run_ends_without_a_wait(request, pool):
    request.getfixturevalue(pool).run(progress_without_the_caller)


def one_rank_fails_before_any_run(rank, how):
    group, plan, results = quick_group(), sp.plan(ROWS, WHOLE), []
    for step in range(3 * (rank < RANKS)):
        local, fails = FULL.chunk(RANKS)[rank] + step, (rank, step) == (1, 1)
        with suppress(RuntimeError, sp.ShardplanError), FlopCounterMode(display=False):
            arguments = (None, local) if how == "no plan" else (plan, local[1:])
            got = sp.execute(*(arguments if fails else (plan, local)), group=group)
            results.append(torch.equal(got, FULL + step))
    dist.barrier()
    return results


@pytest.mark.parametrize("how", ["no plan", "under a mode"])
def test_a_failure_before_any_run_shifts_no_result(workers, how):
    assert workers.run(one_rank_fails_before_any_run, how)[:RANKS] == [[True]] * RANKS
