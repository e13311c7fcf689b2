"""The executor's interface on real ranks. Functions that take `rank` run on every worker."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardplan as sp
from shardplan.executor.runtime.communicator import Communicator
from shardplan.executor.transports.torch_distributed import TorchDistributed

from cases import plan_of, problem_of
from workers import subgroup

FULL = torch.arange(64 * 64, dtype=torch.float32).view(64, 64)


def plan_on_four(src, dst, **options):
    return plan_of(problem_of([64, 64], [4], src, dst), **options)


def several_at_once(rank):
    plans = [
        plan_on_four("P", "R", objective="bytes"),
        plan_on_four("S(0)", "S(1)", memory_limit=2000),
        plan_on_four("S(1)", "R"),
    ]
    if rank >= 4:
        assert [sp.execute(plan, None, async_op=True) for plan in plans] == [None] * 3
        return
    inputs = [FULL * rank, FULL.chunk(4)[rank], FULL.chunk(4, 1)[rank]]
    expected = [FULL * 6, FULL.chunk(4, 1)[rank], FULL]
    handles = [sp.execute(*pair, async_op=True) for pair in zip(plans, inputs, strict=True)]
    dropped = sp.execute(plans[0], inputs[0], async_op=True)
    if rank:
        dropped.wait()
    del dropped
    if rank != 2:
        handles[rank % 3].wait()
    assert torch.equal(sp.execute(plans[2], inputs[2]), FULL)
    for number in np.random.default_rng(rank).permutation(3):
        assert torch.equal(handles[number].wait(), expected[number])
        assert handles[number].wait() is handles[number].wait()


def on_a_subgroup(rank):
    members = (1, 4, 6, 7)
    group = subgroup(*members)
    local = FULL.chunk(4)[members.index(rank)] if rank in members else None
    result = sp.execute(plan_on_four("S(0)", "R"), local, group=group)
    assert torch.equal(result, FULL) if rank in members else result is None


def special_tensors(rank):
    if rank >= 4:
        return
    gather = plan_on_four("S(0)", "R")
    assert torch.equal(sp.execute(gather, torch.nn.Parameter(FULL.chunk(4)[rank])), FULL)
    assert torch.equal(sp.execute(gather, FULL[0].expand(16, 64)), FULL[0].expand(64, 64))
    with torch.inference_mode():
        handle = sp.execute(plan_on_four("S(1)", "R"), FULL.chunk(4, 1)[rank], async_op=True)
    assert torch.equal(handle.wait(), FULL)
    numbers = torch.complex(FULL, FULL + 1)
    plan = plan_of(problem_of([64, 64], [4], "S(0)", "R", "complex64"))
    assert torch.equal(sp.execute(plan, numbers.chunk(4)[rank].conj()), numbers.conj())
    copy = sp.execute(plan_on_four("R", "R"), FULL)
    assert torch.equal(copy, FULL) and copy.data_ptr() != FULL.data_ptr()


def bad_arguments(rank):
    plan, local = plan_on_four("S(0)", "S(1)"), FULL[:16].clone()
    for arguments, message in [
        ((FULL,), r"has shape \(64, 64\), but layout S\(0\).*\(16, 64\)"),
        ((local.double(),), "dtype float64, but the plan is for float32"),
        ((None,), "is None"),
        (([[1.0]],), "not a torch tensor"),
        ((local.to_sparse(),), "sparse"),
        ((local.to("meta"),), "is on meta"),
        ((local, local), r"out has shape \(16, 64\)"),
        ((local, torch.empty(16).expand(64, 16)), "share memory"),
        ((local, None, "world"), "no process group"),
    ] * (rank < 4):
        with pytest.raises(sp.ShardplanError, match=message):
            sp.execute(plan, *arguments)
    with pytest.raises(sp.ShardplanError, match="uses rank 15, but the process group has only 8"):
        sp.execute(plan_of(problem_of([16], [16], "S(0)", "R")), torch.ones(1))


def one_rank_disagrees(rank):
    if rank >= 4:
        return
    plan, local = plan_on_four("S(0)", "R"), FULL.chunk(4)[rank]
    with pytest.raises(sp.ShardplanError, match="Rank 2's input has shape"):
        sp.execute(plan, local[1:] if rank == 2 else local, check=True)
    with pytest.raises(sp.ShardplanError, match="is on meta"):
        sp.execute(plan, local.to("meta") if rank == 1 else local, check=True)
    with pytest.raises(sp.ShardplanError, match="Rank 3 runs a different plan"):
        sp.execute(plan_on_four("S(0)", "S(1)") if rank == 3 else plan, local, check=True)
    assert torch.equal(sp.execute(plan, local, check=True), FULL)


class LazyNccl(TorchDistributed):
    """gloo posing as an NCCL that sets a group up in its first call."""

    @staticmethod
    def backends_of(group):
        return {"cpu": "nccl"}

    def backend_object(self, group):
        # A lone send sets torch's flag on two ranks only, and must not split the group.
        return SimpleNamespace(_is_initialized=lambda: self.rank < 2)


def nccl_without_a_communicator(rank):
    transport = LazyNccl(group := dist.new_group())
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as warm_up:
        assert not transport.surely_connects(0, [0, 1])
        if rank >= 2:
            with pytest.raises(sp.ShardplanError, match="pass device_id="):
                transport.connect(0, [2, 3])
        for participants in (range(8), range(8), [2, 3]):
            transport.connect(0, participants)
        assert transport.surely_connects(0, [0, 1])
    assert warm_up.call_count == 1 and warm_up.call_args.kwargs["group"] is group


class ThroughTheHost(TorchDistributed):
    stages_through_host = True


def as_with_gpu_tensors_on_gloo(rank):
    group = Communicator(ThroughTheHost(dist.group.WORLD))
    result = sp.execute(plan_on_four("P", "S(1)"), FULL if rank < 4 else None, group=group)
    assert rank >= 4 or torch.equal(result, 4 * FULL.chunk(4, 1)[rank])


def later_phases_need_no_further_call(rank):
    """Rank 0 is in a barrier while the others wait for all of its rounds."""
    group, plan = subgroup(0, 1, 2, 3), plan_on_four("P", "R", memory_limit=4000)
    if rank < 4:
        assert plan.steps[0].rounds > 4
        handle = sp.execute(plan, FULL, group=group, async_op=True)
        if rank:
            handle.wait()
        dist.barrier(group)
        assert torch.equal(handle.wait(), 4 * FULL)


def beside_the_callers_own_messages(rank):
    plan = plan_of(problem_of([64, 64], [1], "R", "R", dst_ranks=[1]))
    if rank == 0:
        sp.execute(plan, FULL)
        dist.send(-FULL, 1)
    elif rank == 1:
        own = torch.empty_like(FULL)
        pending = dist.irecv(own, 0)
        assert torch.equal(sp.execute(plan, None), FULL)
        pending.wait()
        assert torch.equal(own, -FULL)


def on_two_groups_at_once(rank):
    groups, plan = (None, subgroup(0, 1, 2, 3)), plan_on_four("P", "R", objective="bytes")
    if rank < 4:
        handles = [sp.execute(plan, FULL, group=group, async_op=True) for group in groups]
        for handle in handles[:: 1 if rank % 2 else -1]:
            assert torch.equal(handle.wait(), 4 * FULL)


def views_of_one_buffer(rank):
    if rank:
        return
    halves = sp.Layout.from_boxes((2, 4), {0: [((0, 2), (2, 4)), ((0, 0), (2, 2))]})
    plan = sp.plan(sp.Layout((2, 4), sp.Mesh((1,)), "R"), halves)
    room = torch.arange(16.0).view(2, 8)
    sp.execute(plan, room[:, :4], out=[room[:, 4:6], room[:, 6:]])
    assert room[:, 4:].tolist() == [[2, 3, 0, 1], [10, 11, 8, 9]]
    with pytest.raises(sp.ShardplanError, match="another of its shards"):
        sp.execute(plan, room[:, :4], out=[room[:, 4:6], room[:, 5:7]])


def dtypes_that_numpy_lacks(rank):
    for dtype, width in (("complex32", torch.int32), ("float4_e2m1fn_x2", torch.uint8)) * (
        rank < 4
    ):
        bits, plan = FULL.to(width), plan_of(problem_of([64, 64], [4], "S(1)", "R", dtype))
        local = bits.view(getattr(torch, dtype)).chunk(4, 1)[rank]
        assert torch.equal(sp.execute(plan, local).view(width), bits)


@pytest.mark.parametrize(
    "scenario",
    [
        several_at_once,
        on_a_subgroup,
        special_tensors,
        bad_arguments,
        one_rank_disagrees,
        nccl_without_a_communicator,
        as_with_gpu_tensors_on_gloo,
        later_phases_need_no_further_call,
        beside_the_callers_own_messages,
        on_two_groups_at_once,
        views_of_one_buffer,
        dtypes_that_numpy_lacks,
    ],
)
def test_on_every_rank(workers, scenario):
    assert workers.run(scenario) == [None] * 8


def test_later_phases_need_no_further_call_on_nccls_path(nccl_path_workers):
    assert nccl_path_workers.run(later_phases_need_no_further_call) == [None] * 8


def test_without_a_process_group():
    with pytest.raises(sp.ShardplanError, match="init_process_group"):
        sp.execute(plan_on_four("R", "R"), FULL)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({1: np.zeros((3, 3), "float32")}, r"Rank 1's input has shape \(3, 3\)"),
        ({1: None}, "Rank 1's input is None"),
        ({1: FULL[:16]}, "not a NumPy array"),
        ({7: np.zeros(1)}, "rank 7, which is not in the source"),
    ],
)
def test_bad_input_to_the_simulator(change, message):
    shards = dict(enumerate(np.split(FULL.numpy(), 4)))
    with pytest.raises(sp.ShardplanError, match=message):
        sp.simulate(plan_on_four("S(0)", "R"), shards | change)
