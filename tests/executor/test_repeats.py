"""Repeated runs reuse the views and calls of earlier ones, and still see the present values."""

import gc
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import shardplan as sp
from shardplan.executor import Communicator
from shardplan.executor.runtime.interpreter import _Binder
from shardplan.executor.transports.transport import Alone, Transport

from backend_calls import recording
from cases import plan_of, problem_of
from four import Four
from tiers import examples

FULL = np.arange(16 * 24, dtype="float32").reshape(16, 24)
AXES = {"S(0)": 0, "S(1)": 1}


def shard(text, rank, whole=FULL):
    return np.split(whole, 4, AXES[text])[rank] if text in AXES else whole


def counting_binds():
    return patch.object(_Binder, "phases", autospec=True, side_effect=_Binder.phases)


def turns(place, src, dst, dtypes, limit, steps):
    """Each step names an input and an output among a few, and may first replace them."""
    plan = plan_of(problem_of(FULL.shape, [4], src, dst, dtypes), memory_limit=limit)

    def new(number):
        held, wanted = shard(src, place.rank), shard(dst, place.rank).astype(dtypes[1])
        return place.give(held, number == 1), place.give(wanted, number == 2)

    arrays = [new(number) for number in range(3)]
    for step, (first, second, replaces, is_fresh, is_async) in enumerate(steps):
        if replaces:
            arrays[first] = new(first)
        local, out = arrays[first][0], None if is_fresh else arrays[second][1]
        local[...] = place.give(shard(src, place.rank, FULL + step))
        result = sp.execute(plan, local, out, place.group, is_async)
        due = shard(dst, place.rank, FULL + step) * (4 if src == "P" else 1)
        assert np.array_equal(place.take(result.wait() if is_async else result), due)


ONE_IN_FOUR = st.integers(0, 3).map(lambda number: number == 3)
STEPS = st.tuples(st.integers(0, 2), st.integers(0, 2), ONE_IN_FOUR, ONE_IN_FOUR, ONE_IN_FOUR)


@examples(20, quick=3)
@given(
    ends=st.sampled_from([("S(0)", "S(1)"), ("S(1)", "R"), ("P", "S(1)"), ("R", "S(0)")]),
    dtypes=st.sampled_from([("float32", "float32"), ("float32", "float64")]),
    limit=st.sampled_from([None, 1500]),
    steps=st.lists(STEPS, min_size=4, max_size=5),
)
def test_every_run_moves_the_present_values(ranks, ends, dtypes, limit, steps):
    ranks.run(turns, *ends, dtypes, limit, steps * 3)


def not_bound_again_or_kept_alive(place):
    plan = plan_of(problem_of(FULL.shape, [4], "S(0)", "S(1)"), objective="bytes")
    sp.clear_caches()
    local, out = (place.give(shard(text, place.rank)) for text in AXES)
    for _ in range(3):  # on a device, the first run's scratch may lie elsewhere than later ones'
        sp.execute(plan, local, out, place.group)
    with counting_binds() as binds:
        for _ in range(2):
            sp.execute(plan, local, out, place.group)
    # On a device, messages are bound at every run.
    has_messages = place.is_on_device and dist.get_backend(place.group) == "gloo"
    assert binds.call_count == 2 * has_messages
    memory = (one if place.kind == "numpy" else one.untyped_storage() for one in (local, out))
    alive = list(map(weakref.ref, memory))
    del local, out, binds, memory
    gc.collect()
    assert not any(one() is not None for one in alive)


def test_arrays_that_come_back_are_not_bound_again(ranks):
    ranks.run(not_bound_again_or_kept_alive)


def with_new_storage(place):
    """FSDP2 frees and allocates a tensor's storage, and offloading replaces its data."""
    plan = plan_of(problem_of(FULL.shape, [4], "S(0)", "R"), objective="bytes")
    local, out = place.give(shard("S(0)", place.rank)), place.give(0 * FULL)
    for step in range(6):
        if step == 3:
            out.data = torch.zeros_like(out)
        local[...] = place.give(shard("S(0)", place.rank, FULL + step))
        version = out._version
        sp.execute(plan, local, out, place.group)
        assert np.array_equal(place.take(out), FULL + step) and out._version > version
    if not place.is_on_device:
        out.untyped_storage().resize_(0)
        with pytest.raises(sp.ShardplanError, match="storage freed"):
            sp.execute(plan, local, out, place.group, check=True)


def test_a_tensor_whose_storage_has_changed_is_seen_anew(torch_ranks):
    torch_ranks.run(with_new_storage)


def test_a_smaller_storage_at_the_same_address_is_not_overrun():
    plan, group = plan_of(problem_of([8], [1], "R", "R")), Communicator(Alone(None))
    memory = np.zeros(8, "float32")
    local, out = torch.ones(8), torch.from_numpy(memory)
    for _ in range(3):
        sp.execute(plan, local, out, group)
    memory[:] = 0
    # As when storage is freed, and then allocated again with a wrong size.
    smaller = torch.from_numpy(memory[:7]).untyped_storage()
    with (
        patch.object(out, "untyped_storage", return_value=smaller),
        counting_binds() as binds,
        pytest.raises(sp.ShardplanError, match="storage"),
    ):
        sp.execute(plan, local, out, group)
    assert not memory.any() and not binds.called


@pytest.mark.parametrize("is_output", [False, True])
@pytest.mark.parametrize("cut", [slice(8, 16), slice(1, 16, 2)], ids=["offset", "strided"])
def test_a_view_must_end_within_its_storage(cut, is_output):
    plan, group = plan_of(problem_of([8], [1], "R", "R")), Communicator(Alone(None))
    fitting, short = torch.arange(16.0)[cut], torch.arange(16.0)[cut]
    short.untyped_storage().resize_(15 * 4)
    other = torch.full([8], -1.0)
    with pytest.raises(sp.ShardplanError, match="storage shrunk"):
        sp.execute(plan, *((other, short) if is_output else (short, other)), group)
    out = sp.execute(plan, *((other, fitting) if is_output else (fitting, other)), group)
    assert out.tolist() == ([-1] * 8 if is_output else list(range(16))[cut])


def without_unowned_storage(place):
    same_arrays = [(0, 0, False, False, False)] * 4
    with patch("shardplan.executor.arrays.torch.storage_at", None), counting_binds() as binds:
        turns(place, "S(0)", "S(1)", ("float32", "float32"), 1400, same_arrays)
    assert binds.call_count == 4


def test_a_torch_without_unowned_storage_binds_every_run(workers):
    Four(workers, "cpu").run(without_unowned_storage)


def uploads_from_a_pinned_slice(place):
    """Only a tensor that owns pinned memory makes the allocator wait for an upload from it."""
    plan = plan_of(problem_of(FULL.shape, [4], "R", "S(0)"))
    batch, out = torch.from_numpy(np.stack([FULL] * 2)), place.give(shard("S(0)", 0))
    with counting_binds() as binds:
        for _ in range(4):
            sp.execute(plan, batch[1], out, place.group, async_op=True).wait()
    assert binds.call_count == 4 and np.array_equal(place.take(out), shard("S(0)", place.rank))


def test_no_view_of_a_host_input_is_kept_on_a_device(device_ranks):
    device_ranks.run(uploads_from_a_pinned_slice)


def offloaded_in_flight(place):
    plan = plan_of(problem_of(FULL.shape, [4], "S(0)", "R"), objective="bytes")
    local, out = place.give(shard("S(0)", place.rank)), place.give(0 * FULL)
    for _ in range(3):
        sp.execute(plan, local, out, place.group)
    out.zero_()
    storage = weakref.ref(local.untyped_storage())
    if place.rank:
        dist.barrier(place.group)  # so that rank 0's run is in flight until it gets here
    handle = sp.execute(plan, local, out, place.group, async_op=True)
    if not place.rank:
        local.data = torch.zeros(0)
        is_alive = storage() is not None
        dist.barrier(place.group)
    assert np.array_equal(place.take(handle.wait()), FULL)
    assert place.rank or (is_alive and storage() is None)


def test_a_run_in_flight_keeps_storage_that_the_caller_has_replaced(workers):
    Four(workers, "cpu").run(offloaded_in_flight)


def test_a_loop_over_more_buffers_than_a_plan_remembers_still_finds_most():
    plan = plan_of(problem_of([4], [1], "R", "R", ("float32", "float64")))
    group = Communicator(Alone(None))
    pairs = [(np.full(4, n, "float32"), np.zeros(4)) for n in range(270)]
    for _ in range(8):
        with counting_binds() as binds:
            for local, out in pairs:
                assert sp.execute(plan, local, out, group).tolist() == local.tolist()
    assert 0 < binds.call_count < len(pairs) / 2


def test_views_of_only_a_few_large_arrays_on_the_host_are_kept():
    """More would fragment the heap of a loop that allocates its results."""
    plan = plan_of(problem_of([2**20], [1], "R", "R", ("float32", "float64")))
    group, local = Communicator(Alone(None)), np.ones(2**20, "float32")
    outs = np.zeros((5, 2**20))
    for _ in range(3):
        with counting_binds() as binds:
            for out in outs:
                sp.execute(plan, local, out, group)
    assert binds.call_count == 2 and outs.all()


class Interrupted(Transport):
    """Never ends its messages. Its third wait is interrupted."""

    name, rank, size, waits = "interrupted", 0, 4, 0

    def post(self, group, messages, tag=0):
        def wait():
            self.waits += 1
            if self.waits == 3:
                raise KeyboardInterrupt

        return wait


def test_memory_that_a_failed_run_has_left_to_the_backend_lives_as_long_as_the_group():
    group, out = Communicator(Interrupted(None)), 0 * FULL
    plan, local = plan_of(problem_of(FULL.shape, [4], "S(0)", "R")), shard("S(0)", 0)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(3):
            sp.execute(plan, local, out, group, check=False)
    alive = weakref.ref(out)
    del out
    gc.collect()
    assert alive() is not None
    del group
    gc.collect()
    assert alive() is None


def split_sizes(place, shape, limit, strided):
    """Whether the all-to-all has split sizes, though the ranks' strides differ."""
    whole = FULL[: shape[0], : shape[1]]
    plan = plan_of(problem_of(shape, [4], "S(0)", "S(1)"), memory_limit=limit)
    source, target = plan.tensors[0].source.layout, plan.tensors[0].target.layout
    held, wanted = (whole[end.local_slices(place.rank)] for end in (source, target))
    local, out = place.give(held, strided & 1), place.give(0 * wanted, place.rank & strided & 2)
    sp.execute(plan, local, out, place.group)
    assert np.array_equal(place.take(out), wanted)
    with recording() as calls:
        sp.execute(plan, local, out, place.group)
        back = sp.execute(plan.adjoint(), out, group=place.group, check=False)
    assert np.array_equal(place.take(back), held)
    assert dist.get_backend(place.group) != "gloo"
    return {bool(call.splits) for call in calls if call.name == "all_to_all"}


@pytest.mark.parametrize("strided", range(4))
@pytest.mark.parametrize(
    ("shape", "limit", "has_sizes"),
    [
        ((16, 24), None, False),
        ((4, 12), None, False),  # pieces of 12 bytes, which are padded
        ((16, 23), None, True),
        ((16, 24), 768, False),
        ((16, 24), 767, True),
    ],
)
def test_equal_pieces_need_no_split_sizes(nccl_path_workers, shape, limit, strided, has_sizes):
    ranks = Four(nccl_path_workers, "cpu")
    assert ranks.run(split_sizes, shape, limit, strided) == [{has_sizes}] * 4
