"""Publishing, loading, quantising, compiling, graphs and the command, on device tensors.

Functions that take `place` run on each of four ranks, on the simulated device or on CUDA.
"""

import io
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, nullcontext, redirect_stdout
from datetime import timedelta
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Shard
from torch.utils.flop_counter import FlopCounterMode

import shardplan as sp
from shardplan.cli import launch, main, torch_world
from shardplan.executor.readers.nixl import Agent

import simulated
from engines import in_blocks
from four import at_place
from simulated.group import Group
from workers import TIMEOUT, Workers

SHAPE = (48, 40)
ROWS, COLUMNS, STRIPES, HALVES = "S(0),S(0)", "S(1),S(1)", "_S(0,2),S(0)", "S(1),R"
# Where each layout puts a rank's part of a tensor of that shape.
INDEX = {
    ROWS: lambda rank: slice(12 * rank, 12 * rank + 12),
    COLUMNS: lambda rank: (slice(None), slice(10 * rank, 10 * rank + 10)),
    STRIPES: lambda rank: INDEX[ROWS](rank // 2 + rank % 2 * 2),
    HALVES: lambda rank: (slice(None), slice(20 * (rank // 2), 20 * (rank // 2) + 20)),
    "R,R": lambda rank: ...,
}
SUMMANDS = "P,P"


def layout(text, shape=SHAPE):
    return sp.Layout(shape, sp.Mesh((2, 2)), text)


def whole(seed, dtype=torch.float32):
    """Whole numbers that bfloat16 holds exactly, also in a sum over the ranks."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-12, 13, SHAPE, generator=generator).to(dtype)


def part(place, full, text):
    """This rank's shard, on the host. Summands differ from rank to rank."""
    if text == SUMMANDS:
        return full * (2, -1, 3, -3)[place.rank]
    return full[INDEX[text](place.rank)].contiguous()


def shard(place, full, text):
    return part(place, full, text).to(place.kind)


def entry(place, full, text):
    return shard(place, full, text), layout(text, full.shape)


def check(place, found, full, text):
    due = part(place, full, text)
    assert (found.device.type, found.dtype) == (place.kind, due.dtype)
    torch.testing.assert_close(found.detach().cpu().double(), due.double(), rtol=0, atol=0)


def host_memory_for_nixl(place):
    """The simulated device's memory is the host's, and UCX must be told so."""
    if place.kind == "cuda":
        return nullcontext()
    return patch.object(Agent, "_kind", lambda agent, device: agent._nixl.DRAM_SEG)


def publish_and_pull(place, transport, copy):
    dtype = torch.bfloat16 if copy else torch.float32
    # Ranks that want the same half read it in shares, and pass them on over the job's own group.
    wanted = {"columns": COLUMNS, "halves": HALVES, "stripes": STRIPES}
    src = {name: entry(place, torch.zeros(SHAPE), ROWS) for name in wanted}
    dst = {name: entry(place, torch.zeros(SHAPE, dtype=dtype), to) for name, to in wanted.items()}
    options = {"transport": transport, "copy": copy, "dtype": dtype if copy else None}
    with (
        host_memory_for_nixl(place),
        sp.Publisher(src, "127.0.0.1:0", place.group, timeout=30, **options) as publisher,
        sp.Subscriber(dst, publisher.address, place.group, timeout=30) as subscriber,
    ):
        for version in (1, 2, 3):
            fulls = {name: whole(10 * version + number) for number, name in enumerate(src)}
            for name, (weight, _) in src.items():
                weight.copy_(shard(place, fulls[name], ROWS))
            assert publisher.publish() == version
            for weight, _ in src.values() if copy else ():
                weight.fill_(99)
            assert subscriber.pull() == version
            publisher.retract()
            for name, text in wanted.items():
                check(place, dst[name][0], fulls[name].to(dtype), text)


needs_nixl = [pytest.mark.full, pytest.mark.skipif(not find_spec("nixl"), reason="NIXL is missing")]


@pytest.mark.parametrize("copy", [True, False], ids=["snapshot", "live"])
@pytest.mark.parametrize("transport", ["tcp", pytest.param("nixl", marks=needs_nixl)])
def test_a_subscriber_pulls_each_version(any_device_ranks, transport, copy):
    any_device_ranks.run(publish_and_pull, transport, copy)


def load(place, path):
    wanted = {"0": (COLUMNS, torch.float32), "1": (STRIPES, torch.bfloat16)}
    dst = {n: entry(place, torch.zeros(SHAPE, dtype=own), to) for n, (to, own) in wanted.items()}
    rows = shard(place, torch.zeros(SHAPE), ROWS)
    dst["2"] = DTensor.from_local(rows, place.mesh, [Shard(0), Shard(0)])
    sp.load(path, dst, place.mesh)
    for name, (text, dtype) in wanted.items():
        check(place, dst[name][0], whole(int(name), dtype), text)
    check(place, rows, whole(2), ROWS)


def test_a_checkpoint_loads_into_any_layout(any_device_ranks, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({str(seed): whole(seed) for seed in range(3)}, path)
    any_device_ranks.run(load, path)


def quantise(place, is_published):
    """Both layouts cut through the blocks, and the last blocks are not whole."""
    block, fp8 = (32, 16), torch.float8_e4m3fn
    full = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    values, scales = in_blocks(full, block, fp8)
    src = {"w": entry(place, full, ROWS)}
    dst = {
        "w": entry(place, torch.zeros(SHAPE, dtype=fp8), COLUMNS),
        "w_scale_inv": entry(place, 0 * scales, "R,R"),
    }
    rules = {"w": sp.BlockScaled(fp8, block)}
    if is_published:
        with (
            sp.Publisher(src, "127.0.0.1:0", place.group, quantize=rules) as publisher,
            sp.Subscriber(dst, publisher.address, place.group) as subscriber,
        ):
            assert publisher.publish() == subscriber.pull() == 1
    else:
        sp.Transfer(src, dst, place.group, quantize=rules).run()
    check(place, dst["w_scale_inv"][0], scales, "R,R")
    check(place, dst["w"][0].view(torch.uint8), values.view(torch.uint8), COLUMNS)


@pytest.mark.parametrize("is_published", [False, True], ids=["transfer", "published"])
def test_block_fp8_has_the_bits_of_quantising_on_the_host(any_device_ranks, is_published):
    any_device_ranks.run(quantise, is_published)


def compiled_execute(place, compiler):
    mesh = place.mesh
    plan = sp.plan(layout(STRIPES), layout(COLUMNS))

    @torch.compile(backend=compiler, fullgraph=True)
    def moved(local):
        return sp.execute(plan, 2 * local, group=mesh) + 1

    for seed in (0, 1):
        local = shard(place, whole(seed), STRIPES).requires_grad_()
        result = moved(local)
        result.backward(shard(place, whole(seed + 2), COLUMNS))
        check(place, result, 2 * whole(seed) + 1, COLUMNS)
        check(place, local.grad, 2 * whole(seed + 2), STRIPES)


def compiled_redistribute(place, compiler):
    mesh, rows, columns = place.mesh, [Shard(0), Shard(0)], [Shard(1), Shard(1)]

    @torch.compile(backend=compiler, fullgraph=True)
    def moved(tensor):
        return sp.redistribute(2 * tensor, mesh, columns) + 1

    tensor = DTensor.from_local(shard(place, whole(0), ROWS), mesh, rows).requires_grad_()
    result = moved(tensor)
    result.backward(DTensor.from_local(shard(place, whole(1), COLUMNS), mesh, columns))
    check(place, result.to_local(), 2 * whole(0) + 1, COLUMNS)
    check(place, tensor.grad.to_local(), 2 * whole(1), ROWS)


def test_a_compiled_move_and_its_gradient(device_ranks):
    device_ranks.run(compiled_execute, "aot_eager")


@pytest.mark.full
def test_a_compiled_redistribute_and_its_gradient(device_ranks):
    device_ranks.run(compiled_redistribute, "aot_eager")


def with_inductor(place):
    from torch._inductor import config

    with config.patch(compile_threads=1):  # or each rank would start a pool of compilers
        compiled_execute(place, "inductor")


@pytest.mark.full
def test_a_move_between_kernels_of_inductor(device_ranks):
    if device_ranks.kind != "cuda":
        pytest.skip("inductor has no code generator for the simulated device")
    device_ranks.workers.run(at_place, "cuda", with_inductor, (), timeout=2 * TIMEOUT)


def replay(place, src, dst, move):
    """Capture `move` after one eager run. Each replay must then move what the input holds."""
    local = shard(place, whole(0, torch.bfloat16), src)
    move(local + 1)
    graph = place.module.CUDAGraph()
    # NCCL's watchdog thread may still be asking about the eager run's events.
    options = {"capture_error_mode": "thread_local"} if place.kind == "cuda" else {}
    with place.module.graph(graph, **options):
        result = 2 * move(-local)
    try:
        for seed in (1, 2, 3):
            local.copy_(shard(place, whole(seed, torch.bfloat16), src))
            graph.replay()
            # An eager run in between must share no scratch with the graph.
            eager = move(local)
            check(place, result, -2 * whole(seed, torch.bfloat16), dst)
            check(place, eager, whole(seed, torch.bfloat16), dst)
    finally:
        graph.reset()  # NCCL cannot end a communicator while a graph refers to it


def captured_execute(place, src, dst, how):
    limit = 600 if how == "in phases" else None
    plan = sp.plan(layout(src), layout(dst), "bfloat16", memory_limit=limit)
    out = shard(place, torch.zeros(SHAPE, dtype=torch.bfloat16), dst) if how == "out" else None

    def move(local):
        if how == "async":
            return sp.execute(plan, local, group=place.group, async_op=True).wait()
        return sp.execute(plan, local, out, place.group)

    replay(place, src, dst, move)


@pytest.mark.parametrize(
    ("src", "dst", "how"),
    [
        (STRIPES, COLUMNS, "plain"),
        (STRIPES, ROWS, "out"),
        (ROWS, COLUMNS, "async"),
        (ROWS, HALVES, "in phases"),
        (SUMMANDS, COLUMNS, "plain"),
    ],
)
def test_a_graph_replays_a_move_on_new_values(device_ranks, src, dst, how):
    device_ranks.run(captured_execute, src, dst, how)


def captured_redistribute(place):
    def move(local):
        tensor = DTensor.from_local(local, place.mesh, [Shard(0), Shard(0)])
        return sp.redistribute(tensor, placements=[Shard(1), Shard(1)]).to_local()

    replay(place, ROWS, COLUMNS, move)


def test_a_graph_replays_redistribute(device_ranks):
    device_ranks.run(captured_redistribute)


def async_result_and_a_graph(place):
    def move(local):
        tensor = DTensor.from_local(local, place.mesh, [Shard(0), Shard(0)])
        return sp.redistribute(tensor, placements=[Shard(1), Shard(1)], async_op=True)

    local = shard(place, whole(0), ROWS)
    before = move(local)
    check(place, before.to_local() + 0, whole(0), COLUMNS)
    graph = place.module.CUDAGraph()
    options = {"capture_error_mode": "thread_local"} if place.kind == "cuda" else {}
    with place.module.graph(graph, **options):
        inside = move(-local)
        difference = before.to_local() - inside.to_local()
    try:
        graph.replay()
        check(place, difference, 2 * whole(0), COLUMNS)
        check(place, inside.to_local() + 0, -whole(0), COLUMNS)
    finally:
        graph.reset()


def test_an_async_result_is_read_across_the_ends_of_a_capture(device_ranks):
    device_ranks.run(async_result_and_a_graph)


def upload_under_a_mode(place):
    plan = sp.plan(layout(ROWS), layout(COLUMNS))
    out = shard(place, torch.zeros(SHAPE), COLUMNS)
    with FlopCounterMode(display=False):
        sp.execute(plan, shard(place, whole(0), ROWS).cpu(), out, place.group)
    check(place, out, whole(0), COLUMNS)


def test_an_input_on_the_host_is_uploaded_under_a_dispatch_mode(device_ranks):
    device_ranks.run(upload_under_a_mode)


def test_a_graph_replays_a_move_that_sends_nothing(any_device_ranks):
    """It needs no NCCL, so it also runs where ranks cannot share a GPU."""
    any_device_ranks.run(captured_execute, "R,R", COLUMNS, "plain")


class Unjoined(Workers):
    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        """Each test makes its own process group."""


@pytest.fixture(scope="module")
def unjoined(device_ranks):
    """Runs `scenario(rank, kind, ...)` in four processes that have no group."""
    pool = Unjoined()
    yield lambda scenario, *arguments: pool.run(scenario, device_ranks.kind, *arguments)
    pool.stop()


class LazyGroup(Group):
    """As NCCL's, it has no communicator until its first collective."""

    supports_splitting = is_started = False

    def _is_initialized(self):
        return self.is_started or self.bound_device_id is not None

    def _collective(self, *call):
        self.is_started = True
        return super()._collective(*call)

    def _message(self, *call):
        assert self._is_initialized(), "NCCL hangs if a batch on only some ranks comes first"
        return super()._message(*call)


def prepare_backend(rank, kind):
    """Return the name of the backend, and the index of this rank's device."""
    if kind == "sim":
        simulated.install()
        dist.Backend.register_backend("lazy", LazyGroup, devices=[kind])
        return "lazy", 0
    if (gpus := torch.cuda.device_count()) < 4:
        # NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    return "nccl", rank % gpus


def start_lazily(rank, kind, rendezvous):
    backend, index = prepare_backend(rank, kind)
    torch.get_device_module(kind).set_device(index)
    dist.init_process_group(backend, rendezvous, timedelta(seconds=TIMEOUT), 4, rank)
    full = whole(0)
    pair = sp.plan(*(sp.Layout(SHAPE, sp.Mesh((2,)), text) for text in ("S(0)", "S(1)")))
    half = full.chunk(2)[rank].to(kind) if rank < 2 else None
    if rank < 2:
        with pytest.raises(sp.ShardplanError, match="pass device_id="):
            sp.execute(pair, half)
    # Ranks 0 and 3 keep their shards, but NCCL needs them to make its communicator.
    everyone = sp.plan(layout(STRIPES), layout(ROWS))
    result = sp.execute(everyone, full[INDEX[STRIPES](rank)].to(kind))
    assert torch.equal(result.cpu(), full[INDEX[ROWS](rank)])
    if rank < 2:
        assert torch.equal(sp.execute(pair, half).cpu(), full.chunk(2, 1)[rank])
    dist.all_reduce(ranks := torch.ones(1, device=kind))
    assert ranks.item() == 4
    assert kind == "cuda" or not simulated.take_faults()
    dist.destroy_process_group()


def test_a_group_made_without_a_device_connects_on_its_first_move(unjoined, tmp_path):
    unjoined(start_lazily, (tmp_path / "rendezvous").as_uri())


def run_line(mesh, src, dst):
    problem = ["--shape=256,256", "--dtype=bfloat16", "--mesh", mesh, "--src", src, "--dst", dst]
    return ["shardplan", "run", *problem, "--device=cuda", "--json"]


def remainder_by_a_tensor(tensor, number):
    """The simulated device cannot pass a Python number on to this operator."""
    return torch.remainder(tensor, torch.tensor(number))


def as_under_torchrun(rank, kind, port, line):
    backend, index = prepare_backend(rank, kind)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_RANK": str(index)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    sys.argv = line
    with ExitStack() as stack:
        if kind == "sim":
            stack.enter_context(patch.object(launch, "_backend", return_value=backend))
            stack.enter_context(patch.dict(torch_world._ACCELERATORS, {backend: kind}))
            stack.enter_context(patch.object(torch.Tensor, "__mod__", remainder_by_a_tensor))
            stack.enter_context(simulated.checked())
        printed = stack.enter_context(redirect_stdout(io.TextIOWrapper(io.BytesIO())))
        with pytest.raises(SystemExit) as stop:
            main()
    printed.seek(0)
    return stop.value.code, backend, printed.read()


@pytest.mark.parametrize(
    ("src", "dst", "copies"),
    [(STRIPES, "R,S(0)", 2), pytest.param("S(0),P", "S(0),S(1)", 1, marks=pytest.mark.full)],
)
def test_the_command_runs_on_the_device(unjoined, src, dst, copies):
    """Where it only moves values they are random bits, with NaNs of every kind among them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    statuses, backends, printed = zip(
        *unjoined(as_under_torchrun, port, run_line("2,2", src, dst)), strict=True
    )
    assert statuses == (0,) * 4, printed[0]
    outcome = json.loads(printed[0])
    assert outcome["backend"] == backends[0] and outcome["calls"]
    assert (outcome["checked_values"], outcome["wrong_values"]) == (copies * 256 * 256, 0)


def on_local_ranks(ranks):
    command = [sys.executable, "-m", *run_line(str(ranks), "_S(0,2)", "S(1)")]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * TIMEOUT)


@pytest.mark.full
def test_the_command_starts_a_rank_on_each_gpu(request):
    if request.config.getoption("device") != "cuda":
        pytest.skip("the command's own processes have no simulated device")
    ranks = min(torch.cuda.device_count(), 4)
    done = on_local_ranks(ranks)
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout.splitlines()[-1])  # NCCL may print its version first
    assert (outcome["ranks"], outcome["backend"]) == (ranks, "nccl")
    assert (outcome["checked_values"], outcome["wrong_values"]) == (256 * 256, 0)


@pytest.mark.full
def test_the_command_refuses_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = on_local_ranks(2)
    assert done.returncode and "needs a GPU for each local rank" in " ".join(done.stderr.split())
