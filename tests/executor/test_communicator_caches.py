"""What a communicator keeps is bounded and can be dropped, and ranks still agree on checks."""

import gc
import weakref
from unittest.mock import patch

import torch
import torch.distributed as dist

import shardplan as sp
from shardplan.executor import handshake, member_of

FULL = torch.arange(64.0 * 64).view(64, 64)


def counting_checks():
    return patch("shardplan.executor.runtime.execute.handshake", wraps=handshake)


def rows_to_columns(ranks, size=64, **options):
    mesh = sp.Mesh((2,), ranks=ranks)
    return sp.plan(*(sp.Layout((size, size), mesh, text) for text in ("S(0)", "S(1)")), **options)


def clearing_on_one_rank(rank):
    group = dist.new_group([0, 1])
    if rank > 1:
        return None
    plan = rows_to_columns([0, 1], memory_limit="2KiB")
    rows, columns = FULL.chunk(2, 0)[rank], FULL.chunk(2, 1)[rank]
    communicator = member_of(group)
    assert plan.steps[0].rounds > 1
    with counting_checks() as checks:
        sp.execute(plan, rows, group=group)
        assert checks.call_count == 1
        checks.reset_mock()  # or its record of the call would keep the executable alive
        pools = communicator.world.pools.values()
        kept = [weakref.ref(block.memory) for pool in pools for block in pool.idle]
        assert kept
        kept.append(weakref.ref(communicator.executable(plan)))
        if rank == 0:
            sp.clear_caches()
            gc.collect()
            assert not any(alive() is not None for alive in kept)
            # Rank 1 starts only after the barrier, so this run is in flight when it is cleared.
            handle = sp.execute(plan, rows, group=group, async_op=True)
            sp.clear_caches()
            gc.collect()
        dist.barrier(group)
        if rank == 1:
            handle = sp.execute(plan, rows, group=group, async_op=True)
        assert torch.equal(handle.wait(), columns)
        assert torch.equal(sp.execute(plan, rows, group=group), columns)
    return checks.call_count


def test_one_rank_can_clear_its_caches_even_during_a_run(workers):
    assert workers.run(clearing_on_one_rank)[:2] == [0, 0]


def forgetting_checked_plans(rank):
    group, checked = dist.new_group([0, 1, 2]), []
    calls = [((0, 1), 2), *(((0, 2), size) for size in (2, 4, 6, 6, 2)), ((0, 1), 2)]
    with patch("shardplan.executor.runtime.communicator.CHECKED_PLANS_KEPT", 2):
        for ranks, size in calls:
            if rank in ranks:
                whole, place = FULL[:size, :size], ranks.index(rank)
                plan = rows_to_columns(ranks, size)
                with counting_checks() as checks:
                    result = sp.execute(plan, whole.chunk(2, 0)[place], group=group)
                assert torch.equal(result, whole.chunk(2, 1)[place])
                checked.append(checks.call_count)
    return checked


def test_ranks_in_different_plans_forget_the_same_checks(workers):
    with_rank_2 = [1, 1, 1, 0, 1]
    assert workers.run(forgetting_checked_plans)[:3] == [[1, *with_rank_2, 0], [1, 0], with_rank_2]
