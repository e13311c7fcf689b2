"""Each wait and each `record_stream` in shardplan has a test here that fails without it.

A blocking upload would order everything, so inputs are made by kernels. On the simulated device
a missing order is a fault by itself. On CUDA those kernels start late, so that it changes values.
"""

from contextlib import ExitStack, nullcontext
from functools import partial
from importlib.util import find_spec
from unittest.mock import DEFAULT, patch

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.flop_counter import FlopCounterMode

import shardplan as sp
from shardplan.executor.readers.nixl import Agent
from shardplan.executor.transports.torch_functional import _cached_index
from shardplan.pytorch.wrappers import AsyncTensor
from shardplan.transfer.publishing.readers import NixlReader

import simulated
from backend_calls import ALL_TO_ALL
from four import Four
from tiers import full

FULL = torch.arange(64 * 48.0).view(64, 48)
DELAY_CYCLES = 20_000_000


def layout(text):
    return sp.Layout(FULL.shape, sp.Mesh((4,)), text)


def move(name, rank):
    """Return a plan, and a rank's input and result on the host."""
    rows, columns = FULL.chunk(4)[rank], FULL.chunk(4, 1)[rank]
    if name == "collective":
        return sp.plan(layout("S(0)"), layout("S(1)")), rows, columns
    if name == "phases":
        return sp.plan(layout("P"), layout("S(1)"), memory_limit=4000), FULL, 4 * columns
    if name == "messages":  # no group has just these two ranks, so no collective serves them
        pair = sp.Mesh((2,), ranks=[rank & 2, rank | 1])
        plan = sp.plan(*(sp.Layout(FULL.shape, pair, text) for text in ("S(0)", "S(1)")))
        return plan, FULL.chunk(2)[rank % 2], FULL.chunk(2, 1)[rank % 2]
    return sp.plan(layout("R"), layout("S(1)")), FULL, columns


def delay(place):
    if place.kind == "cuda":
        torch.cuda._sleep(DELAY_CYCLES)


def computed(place, values):
    """Return the values on the device, where a kernel of the current stream has yet to put them."""
    negated = values.neg().to(place.kind)
    delay(place)
    return negated.neg()


def overwrite_freed_memory(place):
    for elements in (FULL.numel(), FULL.numel() // 2, FULL.numel() // 4) * 2:
        torch.full((elements,), -1.0, device=place.kind)


def on_a_new_stream(place):
    return place.module.stream(place.module.Stream())


def warmed(place, name):
    """As `move`, after the first run, whose check makes the host wait."""
    plan, local, due = move(name, place.rank)
    sp.execute(plan, computed(place, local), group=place.group)
    return plan, local, due


def read_on_other_streams(place, name):
    """The input is dropped before the wait, and the result while its readers are under way."""
    plan, local, due = warmed(place, name)
    for has_out in (False, True):
        with on_a_new_stream(place):
            x = computed(place, local)
            out = torch.full(due.shape, -1.0, device=place.kind) if has_out else None
            handle = sp.execute(plan, x, out, place.group, async_op=True)
            del x, out
            overwrite_freed_memory(place)
            first = place.module.current_stream()
        copies = []
        for _ in range(2):
            with on_a_new_stream(place):
                result = handle.wait()
                delay(place)
                copies.append(result.clone())
        del handle, result
        with place.module.stream(first):
            overwrite_freed_memory(place)
        place.module.synchronize()
        assert all(torch.equal(copy.cpu(), due) for copy in copies)


def the_input_changes_after_the_wait(place, name):
    plan, local, due = warmed(place, name)
    for async_op in (False, True):
        with on_a_new_stream(place):
            x = computed(place, local)
            result = sp.execute(plan, x, group=place.group, async_op=async_op)
            result = result.wait() if async_op else result
            x.zero_()
            assert torch.equal(result.cpu(), due)


def blocking_runs_on_two_streams(place, name):
    """Nothing orders the two runs, so they must not share scratch."""
    plan, local, due = warmed(place, name)
    inputs, results = [computed(place, local), computed(place, -local)], []
    place.module.synchronize()
    for x in inputs:
        with on_a_new_stream(place):
            delay(place)
            results.append(sp.execute(plan, x, group=place.group))
    place.module.synchronize()
    assert torch.equal(results[0].cpu(), due) and torch.equal(results[1].cpu(), -due)


def the_next_call_finishes_a_dropped_handle(place, name):
    plan, local, due = warmed(place, name)
    with on_a_new_stream(place):
        out, later = torch.zeros(due.shape, device=place.kind), computed(place, -local)
        sp.execute(plan, computed(place, local), out, place.group, async_op=True)
        result = sp.execute(plan, later, group=place.group)
        assert torch.equal((out + 2 * result).cpu(), -due)


@pytest.mark.parametrize("name", ["collective", "phases", "messages", "local"])
@pytest.mark.parametrize(
    "scenario",
    [
        read_on_other_streams,
        the_input_changes_after_the_wait,
        blocking_runs_on_two_streams,
        the_next_call_finishes_a_dropped_handle,
    ],
)
def test_execute(any_device_ranks, scenario, name):
    assert any_device_ranks.run(scenario, name) == [None] * 4


def a_dtensor_waits_where_it_is_used(place):
    whole = torch.arange(2.0**20).view(2**10, 2**10)  # a small move would be left to DTensor
    outer, inner = divmod(place.rank, 2)

    def move_in_the_background():
        local = computed(place, whole.chunk(2)[inner].chunk(2)[outer])
        x = DTensor.from_local(local, place.mesh, [_StridedShard(0, split_factor=2), Shard(0)])
        return sp.redistribute(x, placements=[Replicate(), Shard(1)], async_op=True)

    move_in_the_background().to_local().cpu()
    with on_a_new_stream(place):
        moved = move_in_the_background()
        overwrite_freed_memory(place)
    assert type(moved._local_tensor) is AsyncTensor
    with on_a_new_stream(place):
        doubled = 2 * moved.to_local()
        del moved
        assert torch.equal(doubled.cpu(), 2 * whole.chunk(2, 1)[inner])


def transfer_between(place, weight):
    out = torch.zeros(64, 12, device=place.kind)
    sides = {"w": (weight, layout("S(0)"))}, {"w": (out, layout("S(1)"))}
    return sp.Transfer(*sides, place.group), out


def a_transfer_in_the_background(place):
    _, local, due = move("collective", place.rank)
    transfer, out = transfer_between(place, weight := local.to(place.kind))
    for factor in (2, 4):
        delay(place)
        weight.mul_(2)
        handle = transfer.start()
        with on_a_new_stream(place):
            handle.wait()
            assert torch.equal(out.cpu(), factor * due)


def pinned_sources_change_after_the_run(place):
    _, local, due = move("collective", place.rank)
    weight = local.pin_memory() if place.kind == "cuda" else simulated.pinned(local.clone())
    transfer, out = transfer_between(place, weight)
    for factor, run in [(1, transfer.run), (2, lambda: transfer.start().wait())]:
        delay(place)
        run()
        weight.mul_(2)
        assert torch.equal(out.cpu(), factor * due)


@pytest.mark.parametrize(
    "scenario",
    [
        a_dtensor_waits_where_it_is_used,
        a_transfer_in_the_background,
        pinned_sources_change_after_the_run,
    ],
)
def test_dtensors_and_transfers(any_device_ranks, scenario):
    assert any_device_ranks.run(scenario) == [None] * 4


def a_cached_index_is_evicted(place):
    """Under a dispatch mode a cyclic layout is read by an index, which one stream has uploaded."""
    whole = torch.arange(1024.0).view(512, 2)
    plan = sp.plan(*(sp.Layout(whole.shape, sp.Mesh((4,)), text) for text in ("C(0,1)", "S(0)")))
    for _ in range(2):
        with on_a_new_stream(place):
            local = computed(place, whole[place.rank :: 4])
            with FlopCounterMode(display=False):
                result = sp.execute(plan, local, group=place.group)
    assert _cached_index.cache_info().hits
    _cached_index.cache_clear()
    place.module.synchronize()
    assert torch.equal(result.cpu(), whole.chunk(4)[place.rank])


def a_run_fails_after_writing(place):
    """No wait follows, and the output is freed while the first phase may still write to it."""
    plan, group = sp.plan(layout("S(0)"), layout("S(1)"), memory_limit=2000), dist.new_group()
    local = computed(place, FULL.chunk(4)[place.rank])
    real = getattr(type(group), ALL_TO_ALL)
    with patch.object(type(group), ALL_TO_ALL, wraps=partial(real, group)) as call:
        sp.execute(plan, local, group=group)
        call.side_effect = [DEFAULT] * (call.call_count - 1) + [RuntimeError("The link is down")]
        with pytest.raises(sp.ShardplanError, match="The link is down"):
            sp.execute(plan, local, group=group, async_op=True)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("scenario", [a_cached_index_is_evicted, a_run_fails_after_writing])
def test_memory_outlives_its_kernels(device_ranks, scenario):
    assert device_ranks.run(scenario) == [None] * 4


@pytest.mark.full
@pytest.mark.parametrize("name", ["collective", "messages"])
def test_mpi_knows_no_streams(mpi_sim_workers, name):
    assert Four(mpi_sim_workers, "sim").run(read_on_other_streams, name) == [None] * 4


def nixl_on_the_simulated_device():
    """UCX takes its memory for the host's, and the detector hears of what NIXL may write."""
    start = NixlReader.start

    def announced(reader, number, landing):
        simulated.written_from_outside(landing.staging)
        return start(reader, number, landing)

    stack = ExitStack()
    stack.enter_context(patch.object(Agent, "_kind", lambda agent, _: agent._nixl.DRAM_SEG))
    stack.enter_context(patch.object(NixlReader, "start", announced))
    return stack


def publish_and_pull(place, transport):
    """Weights are lent while a kernel still writes them, and land where one has just written."""
    rows, columns = FULL.chunk(4)[place.rank], FULL.chunk(4, 1)[place.rank]
    due = {"a": rows, "b": columns, "c": columns, "d": columns}
    src = {name: (rows.to(place.kind), layout("S(0)")) for name in due}
    dst = {
        name: (own.to(place.kind), layout("S(0)" if own is rows else "S(1)"))
        for name, own in due.items()
    }
    is_simulated = (transport, place.kind) == ("nixl", "sim")
    with (
        nixl_on_the_simulated_device() if is_simulated else nullcontext(),
        sp.Publisher(src, "127.0.0.1:0", place.group, copy=False, transport=transport) as publisher,
        sp.Subscriber(dst, publisher.address, place.group, memory_limit=4096) as subscriber,
    ):
        with on_a_new_stream(place):
            delay(place)
            torch._foreach_mul_([weight for weight, _ in src.values()], 2)
            publisher.publish()
        delay(place)
        torch._foreach_zero_([weight for weight, _ in dst.values()])
        subscriber.pull()
        assert all(torch.equal(dst[name][0].cpu(), 2 * own) for name, own in due.items())


@pytest.mark.parametrize("transport", ["tcp", full("nixl")])
def test_publishing(any_device_ranks, transport):
    if transport == "nixl" and not find_spec("nixl"):
        pytest.skip("NIXL is missing")
    assert any_device_ranks.run(publish_and_pull, transport) == [None] * 4
