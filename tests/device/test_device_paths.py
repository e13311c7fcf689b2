"""Where a GPU differs from the host. Functions that take `place` run on each of four ranks."""

import gc
import json
import os
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

import shardplan as sp
from shardplan.executor import member_of
from shardplan.executor.arrays.dlpack import DLPack
from shardplan.executor.arrays.torch_kernels import copies_on_device

import simulated
from entry_points import REPEATED, once

MESH = sp.Mesh((4,))
FULL = torch.arange(64.0 * 48).view(64, 48)


def layout(text, shape=FULL.shape, mesh=MESH):
    return sp.Layout(tuple(shape), mesh, text)


@contextmanager
def no_host_sync(place):
    if place.kind == "sim":
        with simulated.counting() as counts:
            yield
        assert counts.host_syncs == 0
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def every_bit_pattern_arrives(place):
    bits = torch.arange(-(2**15), 2**15).short().view(256, 256)
    for dtype in (torch.bfloat16, torch.float16):
        for text, due in (("R", bits), ("S(1)", bits.chunk(4, 1)[place.rank])):
            own = bits.chunk(4)[place.rank].view(dtype)
            src = {name: (own.to(place.kind), layout("S(0)", bits.shape)) for name in "ab"}
            dst = {
                name: (
                    torch.zeros_like(due, device=place.kind).view(dtype),
                    layout(text, bits.shape),
                )
                for name in "ab"
            }
            for shard, _ in sp.Transfer(src, dst, place.group).run().values():
                assert torch.equal(shard.cpu().view(torch.int16), due)


def an_average_of_three_is_a_true_division(place):
    three = sp.Mesh((3,))
    for dtype in (torch.float32, torch.bfloat16):
        values = torch.arange(1.0, 65).to(dtype)  # their sums are exact in any order
        plan = sp.plan(layout("P(avg)", [64], three), layout("R", [64], three), dtype)
        if place.rank < 3:
            local = (values * (place.rank == 1)).to(place.kind)
            result = sp.execute(plan, local, group=place.group)
            assert torch.equal(result.cpu(), (values.double() / 3).to(dtype))


def scales_are_true_quotients(place):
    weight = torch.rand(64, 48, generator=torch.Generator().manual_seed(0))
    scales = torch.zeros(16, 12, device=place.kind)
    src = {"w": (weight.chunk(4)[place.rank].to(place.kind), layout("S(0)"))}
    quantized = torch.empty(64, 48, dtype=torch.float8_e4m3fn, device=place.kind)
    dst = {"w": (quantized, layout("R")), "w_scale_inv": (scales, layout("R", scales.shape))}
    sp.Transfer(src, dst, place.group, quantize={"w": sp.BlockScaled(block=(4, 4))}).run()
    assert torch.equal(scales.cpu(), weight.view(16, 4, 12, 4).amax((1, 3)) / 448)


def a_handle_lets_go_of_its_input(place):
    plan, local = sp.plan(layout("S(0)"), layout("S(1)")), FULL.chunk(4)[place.rank].to(place.kind)
    handle, held = sp.execute(plan, local, group=place.group, async_op=True), weakref.ref(local)
    del local
    result = handle.wait()
    gc.collect()
    assert held() is None
    assert torch.equal(result.cpu(), FULL.chunk(4, 1)[place.rank])


def sources_stay_on_the_host(place):
    """Strided, contiguous, replicated, partial and cast sources, beside one on the device."""
    rank, first = place.rank, sp.Mesh((1,))
    columns = FULL.chunk(4, 1)[rank]
    cases = {
        "packed": (FULL.chunk(4)[rank], layout("S(0)"), "S(1)", columns),
        "whole": (FULL.chunk(4)[rank], layout("S(0)"), "R", FULL),
        "kept": (columns, layout("S(1)"), "S(1)", columns),
        "summed": (FULL * rank, layout("P"), "S(1)", 6 * columns),
        "averaged": (FULL * rank, layout("P(avg)"), "R", 1.5 * FULL),
        "largest": (FULL * rank, layout("P(max)"), "R", 3 * FULL),
        "broadcast": (None if rank else FULL, layout("R", mesh=first), "R", FULL),
        "cast": (FULL.chunk(4)[rank], layout("S(0)"), "R", FULL.bfloat16()),
    }
    for names in (list(cases), *([name] for name in cases)):
        src, dst = {}, {}
        for name in names:
            held, where, text, due = cases[name]
            if held is not None:
                src[name] = held.clone(), where
            dst[name] = torch.zeros_like(due, device=place.kind), layout(text)
        if len(names) > 1:
            src["kept"] = columns.to(place.kind), layout("S(1)")
        transfer = sp.Transfer(src, dst, place.group)
        transfer.start().wait() if len(names) > 1 else transfer.run()
        for name in names:
            assert torch.equal(dst[name][0].cpu(), cases[name][-1]), name


def a_trainer_of_its_own_stays_on_the_host(place):
    trainers, engines = sp.Mesh((2,)), sp.Mesh((2,), ranks=[2, 3])
    src, dst = {}, {}
    if place.rank < 2:
        src["w"] = FULL.chunk(2)[place.rank], layout("S(0)", mesh=trainers)
    else:
        dst["w"] = torch.zeros(64, 24, device=place.kind), layout("S(1)", mesh=engines)
    sp.Transfer(src, dst, place.group, memory_limit=4096).run()
    assert place.rank < 2 or torch.equal(dst["w"][0].cpu(), FULL.chunk(2, 1)[place.rank - 2])


@pytest.mark.parametrize(
    "scenario",
    [
        every_bit_pattern_arrives,
        scales_are_true_quotients,
        an_average_of_three_is_a_true_division,
        a_handle_lets_go_of_its_input,
        sources_stay_on_the_host,
        a_trainer_of_its_own_stays_on_the_host,
    ],
)
def test_on_either_backend(any_device_ranks, scenario):
    assert any_device_ranks.run(scenario) == [None] * 4


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.seen.append(function)
        return function(*arguments, **(options or {}))


def many_runs_need_no_sync_under_a_mode(place):
    full = torch.arange(512.0 * 2).view(512, 2)
    plan = sp.plan(layout("C(0,1)", full.shape), layout("S(0)", full.shape))
    local = full[place.rank :: 4].to(place.kind)
    with Watching() as first:
        sp.execute(plan, local, group=place.group)
    with no_host_sync(place), Watching() as second:
        result = sp.execute(plan, local, group=place.group)
    assert torch.ops.aten.index_select.default in second.seen
    assert first.seen == second.seen, "selective checkpointing replays by position"
    assert torch.equal(result.cpu(), full.chunk(4)[place.rank])


def only_a_blocking_run_makes_blocking_collectives(place):
    plan, local = sp.plan(layout("S(0)"), layout("R")), FULL.chunk(4)[place.rank].to(place.kind)
    sp.execute(plan, local, group=place.group)
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with patch.object(dist, name, wraps=getattr(dist, name)) as gather:
        results = [
            sp.execute(plan, local, group=place.group),
            sp.execute(plan, local, group=place.group, async_op=True).wait(),
        ]
    assert [call.kwargs["async_op"] for call in gather.call_args_list] == [False, True]
    assert all(torch.equal(result.cpu(), FULL) for result in results)


def replicas_are_compared_in_one_sync(place):
    src = {name: FULL.to(place.kind) for name in "abc"}
    dst = {name: torch.zeros(FULL.shape, device=place.kind) for name in "abc"}
    transfer = sp.Transfer(src, dst, place.group)
    transfer.run()
    with simulated.counting() as counts:
        transfer.run()
    assert place.kind != "sim" or (counts.host_syncs, counts.backend_calls) == (
        1,
        {"all_reduce": 1},
    )
    src["b"].add_(place.rank == 2)
    with pytest.raises(sp.ShardplanError, match=r"Ranks 0 and 2 hold different values .* 'b'"):
        transfer.run()
    assert torch.equal(dst["b"].cpu(), FULL)


def an_offloaded_sum_goes_whole_into_a_loader(place):
    src, served = (
        {"w": (FULL * place.rank, layout("P"))},
        torch.zeros(FULL.shape, device=place.kind),
    )
    for way in REPEATED:
        served.zero_()
        once(way, src, lambda pairs: [served.copy_(w + 1) for _, w in pairs], place.group)
        assert torch.equal(served.cpu(), 6 * FULL + 1)


def a_default_device_changes_nothing(place, folder):
    path, wanted = f"{folder}/{place.rank}.safetensors", FULL.chunk(4, 1)[place.rank]
    save_file({"w": FULL}, path)
    src = {"w": (FULL.chunk(4)[place.rank].to(place.kind), layout("S(0)"))}
    loaded, pulled = ({"w": (wanted.to(place.kind) * 0, layout("S(1)"))} for _ in range(2))
    with torch.device(place.kind):
        with simulated.counting() as counts:
            sp.load(path, loaded, place.group)
        with (
            sp.Publisher(src, "127.0.0.1:0", place.group, transport="tcp") as publisher,
            sp.Subscriber(pulled, publisher.address, place.group) as subscriber,
        ):
            publisher.publish()
            subscriber.pull()
    assert counts.uploaded_bytes < FULL.nbytes / 2
    assert torch.equal(loaded["w"][0].cpu(), wanted) and torch.equal(pulled["w"][0].cpu(), wanted)


@pytest.mark.parametrize(
    "scenario",
    [
        many_runs_need_no_sync_under_a_mode,
        only_a_blocking_run_makes_blocking_collectives,
        replicas_are_compared_in_one_sync,
        an_offloaded_sum_goes_whole_into_a_loader,
    ],
)
def test_on_the_backend_of_the_device(device_ranks, scenario):
    assert device_ranks.run(scenario) == [None] * 4


def test_a_default_device_changes_nothing(device_ranks, tmp_path):
    assert device_ranks.run(a_default_device_changes_nothing, tmp_path) == [None] * 4


def checks_follow_the_tensors(place):
    """A new thread starts on device 0, and the tensors are on the last."""
    device = torch.device(place.kind, place.module.device_count() - 1)
    if place.kind == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
    with place.module.device(device):
        group = dist.new_group(list(range(4)))
        src = {"w": (FULL.chunk(4)[place.rank].to(device), layout("S(0)"))}
        dst = {"w": (torch.zeros(64, 48, device=device), layout("R"))}
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with (
        patch.object(dist, name, wraps=getattr(dist, name)) as gather,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(sp.Transfer, src, dst, group).result()
    assert {call.args[0].device for call in gather.call_args_list} == {device}
    dist.destroy_process_group(group)


def test_checks_follow_the_tensors_and_not_the_thread(device_ranks):
    assert device_ranks.run(checks_follow_the_tensors) == [None] * 4


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [
        (slice(8, 24), torch.int64),
        (slice(4, 24), torch.int32),
        (slice(8, 22), torch.int16),
        (slice(1, 17), torch.uint8),
        (slice(0, 32, 2), torch.uint8),
    ],
)
def test_a_strided_copy_takes_the_widest_integers_that_fit(columns, dtype):
    source = torch.arange(4 * 32, dtype=torch.uint8).view(4, 32)[:, columns]
    target, used = torch.zeros(source.shape, dtype=torch.uint8), []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if function is torch.ops.aten.copy_.default:
                used.append(arguments[0].dtype)
            return function(*arguments, **(options or {}))

    with patch.object(torch.Tensor, "is_cpu", False), Copies():
        (launch,) = copies_on_device([target], [source])
        launch()
    assert used == [dtype] and torch.equal(target, source)


def calls_on_open_mpi(rank, staging):
    """MPICH passes for an Open MPI that says on rank 0 that it reads GPU memory."""
    from mpi4py import MPI

    library = SimpleNamespace(MPIX_Query_cuda_support=lambda: int(rank == 0))
    comm, plan = MPI.COMM_WORLD.Dup(), sp.plan(layout("S(0)"), layout("R"))
    with (
        patch.object(MPI, "get_vendor", lambda: ("Open MPI", (5, 0, 0))),
        patch("ctypes.CDLL", lambda _: library),
        patch.dict(os.environ, SHARDPLAN_MPI_STAGING=staging),
    ):
        result = sp.execute(plan, FULL.chunk(4)[rank], group=comm)
    calls = set(member_of(comm).transport.calls) - {"Isend", "Irecv"}
    comm.Free()
    assert torch.equal(result, FULL)
    return calls


@pytest.mark.parametrize(("staging", "collectives"), [("0", set()), ("1", {"Iallgatherv"})])
def test_open_mpi_gets_no_collective_on_gpu_memory(mpi_workers, staging, collectives):
    assert mpi_workers.run(calls_on_open_mpi, staging) == [collectives] * 4


def test_a_result_is_exported_to_a_per_thread_stream_without_ordering():
    def from_dlpack(exported):  # as CuPy asks; torch would refuse the 2
        return torch.from_dlpack(exported.__dlpack__(stream=2))

    library = DLPack(from_dlpack, SimpleNamespace(cuda_stream=2))
    with patch.object(torch.cuda, "stream", nullcontext):
        assert torch.equal(library.for_the_caller(FULL), FULL)


def test_only_a_wanted_tensor_of_four_bits_is_refused(tmp_path):
    header = {
        "w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]},
        "packed": {"dtype": "F4", "shape": [4], "data_offsets": [2, 4]},
    }
    text, path = json.dumps(header).encode(), tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes([5, 6, 7, 8]))
    w = torch.zeros(2, dtype=torch.uint8)
    sp.load(path, {"w": (w, ((0,), (2,)))}, strict=False)
    assert w.tolist() == [5, 6]
    with pytest.raises(sp.ShardplanError, match=r"'packed' .* is F4"):
        sp.load(path, {"packed": (w, ((0,), (2,)))}, strict=False)
