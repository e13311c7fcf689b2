"""What a run may cost on a device, in host syncs, launches and backend calls."""

import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardplan as sp
from shardplan.ir.layout.layout import placements_of

import simulated
from tiers import full

EXAMPLES = Path(__file__).parents[2] / "examples"
# Large enough that `redistribute` does not leave its moves to DTensor.
FULL = torch.arange(1024 * 1024.0).view(1024, 1024)


@contextmanager
def counting_syncs(place):
    """On CUDA only the host syncs are counted, by the warnings that torch gives of them."""
    if place.kind == "sim":
        with simulated.counting() as counts:
            yield counts
        return
    counts = simulated.Counts()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
    counts.host_syncs = sum("called a synchronizing" in str(one.message) for one in caught)


def second_run(place, run, most_calls=None, most_syncs=0):
    run()
    with counting_syncs(place) as counts:
        result = run()
    assert counts.host_syncs <= most_syncs
    if place.kind == "sim" and most_calls:
        assert counts.backend_calls.total() <= most_calls
    return result


def a_sync_is_seen(place):
    x = torch.ones(1, device=place.kind)
    with counting_syncs(place) as counts:
        x.item()
    assert counts.host_syncs == 1


def a_strided_move(place):
    outer, inner = divmod(place.rank, 2)
    local = FULL.chunk(2)[inner].chunk(2)[outer].to(place.kind)
    ends = (sp.Layout(FULL.shape, sp.Mesh((2, 2)), text) for text in ("_S(0,2),S(0)", "R,S(1)"))
    execute = partial(sp.execute, sp.plan(*ends), local, group=place.mesh)
    x = DTensor.from_local(local, place.mesh, [_StridedShard(0, split_factor=2), Shard(0)])
    redistribute = partial(sp.redistribute, x, placements=[Replicate(), Shard(1)])
    for run in (
        execute,
        lambda: execute(async_op=True).wait(),
        lambda: redistribute().to_local(),
        lambda: redistribute(async_op=True).to_local() + 0,
    ):
        assert torch.equal(second_run(place, run, 1).cpu(), FULL.chunk(2, 1)[inner])


def a_pending_sum_and_its_gradient(place):
    outer, inner = divmod(place.rank, 2)
    local = (FULL.chunk(2)[outer] * (inner + 1)).to(place.kind).requires_grad_()
    weights = FULL.chunk(2, 1)[outer].chunk(2)[inner].to(place.kind)
    ends = (sp.Layout(FULL.shape, sp.Mesh((2, 2)), text) for text in ("S(0),P", "S(1),S(0)"))
    execute = partial(sp.execute, sp.plan(*ends), local, group=place.mesh)

    def redistribute():
        x = DTensor.from_local(local, place.mesh, [Shard(0), Partial()])
        return sp.redistribute(x, placements=[Shard(1), Shard(0)]).to_local()

    def with_gradient(move):
        result = move()
        return result, *torch.autograd.grad(result, local, weights)

    for move in (execute, redistribute):
        result, gradient = second_run(place, partial(with_gradient, move), 2)
        assert torch.equal(result, 3 * weights)
        assert torch.equal(gradient.cpu(), FULL.chunk(2)[outer])


def small_llama(width=128, layers=2):
    """Yield each tensor's name, its shape, and the dim that tensor parallelism splits."""
    yield from [("embed", (100, width), 0), ("norm", (width,), None), ("head", (100, width), 0)]
    hidden, keys = width * 7 // 2, width // 8
    for layer in range(layers):
        for name, shape, dim in [
            ("attention_norm", (width,), None),
            ("q", (width, width), 0),
            ("k", (keys, width), 0),
            ("v", (keys, width), 0),
            ("o", (width, width), 1),
            ("mlp_norm", (width,), None),
            ("gate", (hidden, width), 0),
            ("up", (hidden, width), 0),
            ("down", (width, hidden), 1),
        ]:
            yield f"{layer}.{name}", shape, dim


def a_whole_model(place):
    """From FSDP over four ranks in float32 to two replicas of tp=2 in bfloat16."""
    generator, src, dst, due = torch.Generator().manual_seed(0), {}, {}, {}
    for name, shape, dim in small_llama():
        whole = torch.randn(shape, generator=generator)
        due[name] = whole if dim is None else whole.chunk(2, dim)[place.rank % 2]
        own = whole.chunk(4)[place.rank].to(place.kind)
        src[name] = own, sp.Layout(shape, sp.Mesh((4,)), "S(0)")
        room = torch.zeros(due[name].shape, dtype=torch.bfloat16, device=place.kind)
        placements = [Replicate(), Replicate() if dim is None else Shard(dim)]
        dst[name] = DTensor.from_local(room, place.mesh, placements)
    transfer = sp.Transfer(src, dst, place.group)

    def step(run):
        torch._foreach_mul_([own for own, _ in src.values()], 2)
        run()

    for factor, run in [(4, transfer.run), (16, lambda: transfer.start().wait())]:
        second_run(place, partial(step, run), most_syncs=1)
        for name, tensor in dst.items():
            assert torch.equal(tensor.to_local().cpu(), (factor * due[name]).bfloat16())


@pytest.mark.parametrize(
    "scenario", [a_sync_is_seen, a_strided_move, a_pending_sum_and_its_gradient, a_whole_model]
)
def test_the_main_job_does_not_stall_the_host(device_ranks, scenario):
    assert device_ranks.run(scenario) == [None] * 4


def counts_on(rank, size, plan):
    """Count a plan's second run on one rank of a world that has no peers and no data."""

    def shards(side):
        ends = {tensor.name: getattr(tensor, side) for tensor in plan.tensors}
        own = {
            name: torch.empty(shape, dtype=getattr(torch, end.dtype), device="sim")
            for name, end in ends.items()
            if (shape := end.layout.local_shape(rank)) is not None
        }
        return (own if plan.named else next(iter(own.values()))) if own else None

    with simulated.as_one_rank(rank, size):
        run = partial(sp.execute, plan, shards("source"), shards("target"), check=False)
        run()
        with simulated.counting() as counts:
            run()
    return counts


def counts_of_a_move(_, mesh, src, dst):
    ends = (sp.Layout((8192, 8192), sp.Mesh(mesh), text) for text in (src, dst))
    plan = sp.plan(*ends, "bfloat16", sp.Topology.preset("h100"))
    return [counts_on(rank, 8, plan) for rank in range(8)]


@pytest.mark.parametrize(
    ("mesh", "src", "dst", "most_launches", "most_waits"),
    [
        ((8,), "S(0)", "S(1)", 1, 0),
        ((4, 2), "_S(0,2),S(0)", "S(0),S(0)", 0, 0),
        ((4, 2), "_S(0,2),S(0)", "R,S(1)", 7, 1),  # a local copy overlaps the call
    ],
)
def test_a_move_is_one_call_and_few_launches(
    lone_sim_workers, mesh, src, dst, most_launches, most_waits
):
    (ranks,) = lone_sim_workers.run(counts_of_a_move, mesh, src, dst)
    for counts in ranks:
        assert counts.backend_calls == {"all_to_all": 1}
        assert counts.launches <= most_launches
        assert counts.stream_waits <= most_waits
        assert (counts.host_syncs, counts.uploads) == (0, 0)


def counts_of_llama_70b(_, trainers, dtype):
    """Count on the first of 64 trainers, and on the first of the 8 ranks that they serve."""
    tensors, servers = {}, sp.Mesh((1, 8), ranks=range(64, 72))
    for name, (source, target) in sp.Job.load(EXAMPLES / "llama3-70b.toml").tensors.items():
        placements = placements_of(source) if len(trainers) == 2 else "S(0)"
        tensors[name] = (
            sp.Layout(source.shape, sp.Mesh(trainers), placements),
            sp.Layout(target.shape, servers, placements_of(target)),
        )
    plan = sp.plan_many(tensors, dtype, sp.Topology.preset("h100"))
    return [counts_on(rank, 72, plan) for rank in (0, 64)]


@pytest.mark.parametrize(
    ("trainers", "dtype", "most_on_a_trainer", "most_calls"),
    [
        full((8, 8), "bfloat16", 100, 82),
        full((64,), "bfloat16", 450, 82),
        ((64,), "float8_e4m3fn", 450, 36),
    ],
)
def test_llama_70b_to_tp_8(lone_sim_workers, trainers, dtype, most_on_a_trainer, most_calls):
    ((trainer, receiver),) = lone_sim_workers.run(counts_of_llama_70b, trainers, dtype, timeout=240)
    assert trainer.launches <= most_on_a_trainer
    assert receiver.launches <= 600
    for counts in (trainer, receiver):
        assert counts.backend_calls.keys() == {"all_to_all"}
        assert counts.backend_calls["all_to_all"] <= most_calls
        assert (counts.host_syncs, counts.uploads) == (0, 0)


def counts_of_publishing_llama_70b(_, options):
    """Count a second version of the float32 shards that one of 64 trainers has. It has no peers."""
    tensors = sp.Job.load(EXAMPLES / "llama3-70b.toml").tensors
    shapes = {name: (end.shape[0] // 64, *end.shape[1:]) for name, (end, _) in tensors.items()}
    with simulated.as_one_rank(0, 1):
        src = {name: torch.empty(shape, device="sim") for name, shape in shapes.items()}
        with sp.Publisher(src, "127.0.0.1:0", dtype="bfloat16", **options) as publisher:
            publisher.publish()
            with simulated.counting() as counts:
                publisher.publish()
    return counts


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "most_launches"), [({}, 100), ({"quantize": {"*.[qkvo]": sp.BlockScaled()}}, 500)]
)
def test_llama_70b_is_published_with_few_syncs(lone_sim_workers, options, most_launches):
    (counts,) = lone_sim_workers.run(counts_of_publishing_llama_70b, options, timeout=240)
    assert counts.host_syncs <= 10 and not counts.elements_cast_on_the_host
    assert counts.launches <= most_launches


def publishing_many_tensors(place, delta):
    rows, columns = (sp.Layout((64, 64), sp.Mesh((4,)), text) for text in ("S(0)", "S(1)"))
    wholes = {f"w{n}": FULL[n : n + 64, :64] for n in range(100)}
    src = {name: (own.chunk(4)[place.rank].to(place.kind), rows) for name, own in wholes.items()}
    room = partial(torch.zeros, 64, 16, dtype=torch.bfloat16, device=place.kind)
    dst = {name: (room(), columns) for name in wholes}
    with (
        sp.Publisher(src, "127.0.0.1:0", place.group, dtype="bfloat16", delta=delta) as publisher,
        sp.Subscriber(dst, publisher.address, place.group, transport="tcp") as subscriber,
    ):
        for factor in (2, 4, 8):
            torch._foreach_mul_([own for own, _ in src.values()], 2)
            with counting_syncs(place) as published:
                publisher.publish()
            with counting_syncs(place) as pulled:
                subscriber.pull()
            assert published.host_syncs <= 10 and pulled.host_syncs <= 10
            assert published.downloads <= 10 and pulled.uploads <= 10
            for name, own in wholes.items():
                due = (factor * own).bfloat16().chunk(4, 1)[place.rank]
                assert torch.equal(dst[name][0].cpu(), due)


@pytest.mark.parametrize("delta", [False, True])
def test_publishing_syncs_a_few_times(device_ranks, delta):
    device_ranks.run(publishing_many_tensors, delta)
