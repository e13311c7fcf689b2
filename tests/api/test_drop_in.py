"""The patch and redistribute take what DTensor takes, and make no more calls."""

import copy
import itertools
import threading
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg
from torch.testing._internal.two_tensor import TwoTensor

import shardplan as sp

from backend_calls import recording
from dtensors import holds, made, mesh_of, random
from tiers import full
from workers import Workers, pooled

R, P, S0, S1 = Replicate(), Partial(), Shard(0), Shard(1)
WAYS = {
    "patch": (sp.patch_dtensor, DTensor.redistribute),
    "redistribute": (nullcontext, sp.redistribute),
}


class OneOf256(Workers):
    world = 1

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.init_process_group("fake", store=FakeStore(), rank=77, world_size=256)


@pytest.fixture(scope="module")
def fake_workers():
    yield from pooled(OneOf256())


def three_axes():
    return mesh_of((4, 8, 8), names=("pp", "dp", "tp"))


def empty(shape, mesh, placements, **options):
    return torch.distributed.tensor.empty(shape, device_mesh=mesh, placements=placements, **options)


def backend_calls(call):
    """The profiler sees a warm call's collectives without being a dispatch mode."""
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
        call()
    return Counter(event.name for event in seen.events() if event.name.startswith("c10d::"))


USUAL = [
    (("tp",), [S1], [R]),
    (("tp",), [P], [S1]),
    (("tp",), [P], [R]),
    (("tp",), [S0], [S1]),
    (("tp",), [R], [S0]),
    (("dp", "tp"), [S0, S1], [S0, R]),
    (("dp", "tp"), [S0, P], [S0, S1]),
    (("dp", "tp"), [S0, R], [R, R]),
    (("dp", "tp"), [P, S1], [S0, S1]),
    (("dp", "tp"), [_StridedShard(0, split_factor=8), S0], [R, S0]),
    (("dp", "tp"), [S0, S0], [R, R]),
    (("pp", "dp", "tp"), [R, S0, P], [R, S0, R]),
    (("pp", "dp", "tp"), [R, S0, S1], [R, R, R]),
]


def usual_moves(_, topology):
    topology = topology and sp.Topology.preset(topology)
    scalars = [(("dp", "tp"), [P, P], [R, R]), (("pp", "dp", "tp"), [R, P, P], [R, R, R])]
    cases = [*itertools.product([(2048, 1024), (2000, 1001)], USUAL), *(((), m) for m in scalars)]
    for shape, (names, src, dst) in cases:
        if isinstance(src[0], _StridedShard) and shape[0] % 64:
            continue  # where DTensor itself is not to be trusted
        mesh = three_axes()[names]
        x = empty(shape, mesh, src)
        theirs = backend_calls(lambda: x.redistribute(mesh, dst))  # noqa: B023
        with sp.patch_dtensor(topology=topology):
            patched = backend_calls(lambda: x.redistribute(mesh, dst))  # noqa: B023
        ours = backend_calls(lambda: sp.redistribute(x, mesh, dst, topology=topology))  # noqa: B023
        assert theirs.total() == sum(
            not p.is_replicate() and p != q for p, q in zip(src, dst, strict=True)
        )
        for calls in (patched, ours):
            assert calls.total() <= theirs.total(), (shape, src, dst, calls)
            assert not any("send" in name or "recv" in name for name in calls), (shape, src, dst)


@pytest.mark.parametrize("topology", [None, "h100"])
def test_usual_moves_make_no_more_collectives_than_dtensor(fake_workers, topology):
    fake_workers.run(usual_moves, topology)


def observed(_):
    mesh = three_axes()
    good, bad = empty((512, 512), mesh["tp"], [S0]), empty((4096, 4096), mesh, [R, S0, S1])

    def step():
        good.full_tensor()
        bad.redistribute(mesh, [R, S1, S0])

    theirs = backend_calls(step)
    with sp.patch_dtensor(observe=True) as patch:
        assert backend_calls(step) == theirs
    first, second = patch.records
    lines = [f"{__file__}:{step.__code__.co_firstlineno + n}" for n in (2, 1)]
    assert [first.line, second.line] == lines and first.calls == second.calls == 2
    assert first.seconds < first.dtensor_seconds and first.total_bytes < first.dtensor_bytes
    assert second.seconds == second.dtensor_seconds > 0
    assert second.total_bytes == second.dtensor_bytes == 2 * 7 * 512 * 512 * 4
    report = patch.report()
    assert report.index("4096x4096") < report.index("512x512") and "predicted" in report


def test_observing_changes_nothing_and_names_the_line(fake_workers):
    fake_workers.run(observed)


def without_data(_):
    mesh = three_axes()["dp", "tp"]
    for (context, call), dst in itertools.product(WAYS.values(), ([S0, R], [S1, S0])):
        for mode, device in ((FakeTensorMode, "cpu"), (nullcontext, "meta")):
            with mode(allow_non_fake_inputs=True) if device == "cpu" else mode():
                x = DTensor.from_local(torch.empty(8, 16, device=device), mesh, [S0, S1])
                theirs = x.redistribute(mesh, dst).to_local()
                with context():
                    ours = call(x, mesh, dst).to_local()
            assert (type(ours), ours.shape, ours.device) == (
                type(theirs),
                theirs.shape,
                theirs.device,
            )
    for device in ("cpu", "meta"):
        dealt = sp.distribute(torch.empty(64, 64, device=device), three_axes(), [R, S0, S1])
        assert dealt.to_local().shape == (8, 8) and dealt.device.type == device


def test_meta_and_fake_tensors(fake_workers):
    fake_workers.run(without_data)


class OneProcess(Workers):
    world = 1

    @staticmethod
    def join(rendezvous, rank, timeout):
        torch._C._distributed_c10d._set_thread_isolation_mode(True)
        _install_threaded_pg()


def on_threads(_):
    store, right = dist.HashStore(), []
    full = random(1, (9, 6))

    def as_rank(rank):
        dist.init_process_group("threaded", rank=rank, world_size=4, store=store)
        mesh, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (4,))
        x = distribute_tensor(full, mesh, [S0, S1], src_data_rank=None)
        for call, dst in itertools.product(
            (DTensor.redistribute, sp.redistribute), ([R, S1], [S1, S0])
        ):
            right.append(holds(call(x, mesh, dst), full))
        right.append(holds(sp.redistribute(x, line, [R]), full))
        right.append(holds(sp.distribute(full, mesh, [R, S0]), full))

    threads = [threading.Thread(target=as_rank, args=(rank,), daemon=True) for rank in range(4)]
    with sp.patch_dtensor():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(20)
    return right


def test_ranks_that_are_threads():
    with OneProcess() as pool:
        assert pool.run(on_threads) == [[True] * 24]


def one_group_moves_alone(rank):
    mesh = mesh_of((2, 2, 2))
    for (context, call), (src, dst) in itertools.product(
        WAYS.values(),
        [([R, S0, S1], [R, S0, R]), ([R, S0, P], [R, S0, S1]), ([R, R, P], [R, R, R])],
    ):
        x, full = made(1, (9, 7), mesh, src)
        if rank in (2, 3):
            with context(), recording() as calls:
                assert holds(call(x, mesh, dst), full)
            assert all(one.group == (2, 3) for one in calls)


def strides_and_aliasing_are_dtensors(rank):
    mesh = mesh_of((2, 1, 4))
    for src, dst in itertools.product(
        [(S0, S1, S1), (S1, R, S0), (R, R, R), (S0, R, R)], [(S0, R, S1), (R, S0, R)]
    ):
        x = made(1, (8, 12), mesh, src)[0]
        x = x.t().contiguous().t()
        theirs = x.redistribute(mesh, dst)
        for context, call in WAYS.values():
            with context():
                ours = call(x, mesh, dst)
            found = [
                (
                    y.stride(),
                    y.to_local().stride(),
                    y.to_local().data_ptr() == x.to_local().data_ptr(),
                )
                for y in (ours, theirs)
            ]
            assert found[0] == found[1], (src, dst, found)


def async_op_returns_early(rank):
    """If rank 0 came back only with its result, it would wait for the others, and they for it."""
    mesh = mesh_of((2, 4))
    for dst, kind in (([S0, R], AsyncCollectiveTensor), ([S1, S0], torch.Tensor)):
        x, full = made(1, (8, 8), mesh, [S0, S1] if kind is torch.Tensor else [S0, P])
        with sp.patch_dtensor():
            if rank:
                dist.recv(torch.zeros(1), 0)
            y = x.redistribute(mesh, dst, async_op=True)
            for other in range(1, 8) if not rank else ():
                dist.send(torch.zeros(1), other)
        assert isinstance(y.to_local(), kind) and holds(y, full)


def partials_that_are_only_kept(rank):
    mesh, kept = mesh_of((2, 2, 2)), Partial("bor")
    full = random(rank % 2, (6, 8)).int()
    local = full.chunk(2)[rank // 4].chunk(2, 1)[rank // 2 % 2]
    x = DTensor.from_local(local, mesh, [S0, S1, kept])
    for context, call in WAYS.values():
        with context():
            y = call(x, mesh, [S1, S0, kept])
        assert y.placements[2] == kept
        assert torch.equal(y.to_local(), full.chunk(2, 1)[rank // 4].chunk(2)[rank // 2 % 2])


class Doubled(torch.Tensor):
    """A wrapper that stores twice its values, so that its bytes are not its values."""

    def __new__(cls, values):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)
        wrapper.stored = values * 2
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        plain = torch.utils._pytree.tree_map_only(cls, lambda one: one.stored / 2, args)
        result = function(*plain, **(kwargs or {}))
        if function._schema.is_mutable and isinstance(args[0], cls):
            args[0].stored = result * 2
            return args[0]
        return cls(result) if function.is_view and isinstance(result, torch.Tensor) else result


def local_tensors_that_are_wrappers(rank):
    mesh, other, full = mesh_of((8,)), mesh_of((2, 4)), random(1, (16, 8))
    rows = full.chunk(8)[rank]
    pair = DTensor.from_local(TwoTensor(rows.clone(), -rows), mesh, [S0])
    for context, call in WAYS.values():
        with context():
            whole = call(pair, mesh, [R]).to_local()
        assert torch.equal(whole.a, full) and torch.equal(whole.b, -full)
    x = DTensor.from_local(Doubled(rows), mesh, [S0])
    assert holds(sp.redistribute(x, other, [S1, R]), full)
    assert holds(sp.distribute(None if rank else Doubled(full), mesh, [S1]), full)
    served = DTensor.from_local(Doubled(torch.zeros(16, 1)), mesh, [S1])
    assert isinstance(served._local_tensor, Doubled)
    transfer = sp.Transfer({"w": x}, {"w": served})
    for scale, run in enumerate([transfer.run, lambda: transfer.start().wait()], 2):
        x._local_tensor.stored = rows * 2 * scale
        run()
        assert torch.equal(served._local_tensor.stored, full[:, rank : rank + 1] * 2 * scale)


def slices_of_unflattened_and_flattened_meshes(rank):
    world = init_device_mesh("cpu", (8,), mesh_dim_names=("world",))
    dense = world._unflatten(0, (2, 2, 2), ("dp", "cp", "tp"))
    sparse = world._unflatten(0, (2, 4), ("edp", "ep"))
    meshes = [dense, dense["tp"], dense["dp", "cp"]._flatten("dp_cp"), sparse["ep"]]
    for mesh, other in itertools.pairwise([*meshes, world, meshes[1], meshes[3], dense]):
        x, full = made(1, (9, 6), mesh, [S0] * mesh.ndim)
        y = sp.redistribute(x.requires_grad_(), other, [S1] * other.ndim)
        y.square().sum().backward()
        assert holds(y, full) and holds(x.grad, 2 * full)
    for mesh in meshes:
        assert holds(sp.distribute(None if rank else full, mesh, [S0] * mesh.ndim), full)


def strided_and_reordered_shards_are_right(rank):
    """Whether DTensor or a plan makes the move."""
    mesh = mesh_of((2, 4))
    words = [R, S0, S1, *(_StridedShard(0, split_factor=factor) for factor in (2, 4))]
    layouts = list(itertools.product(words, repeat=2))
    for number, (src, dst) in enumerate(itertools.product([*layouts, (P, S0), (S0, P)], layouts)):
        if number % 11 == 0:
            x, full = made(1, (128, 4) if number % 2 else (37, 5), mesh, src)
            assert holds(sp.redistribute(x, mesh, dst), full), (src, dst)


@pytest.mark.parametrize("pool", ["workers", "nccl_path_workers"])
@pytest.mark.parametrize("scenario", [one_group_moves_alone, async_op_returns_early])
def test_who_waits_for_whom(request, pool, scenario):
    assert request.getfixturevalue(pool).run(scenario) == [None] * 8


@pytest.mark.parametrize("pool", ["workers", full("nccl_path_workers")])
@pytest.mark.parametrize(
    "scenario",
    [
        strides_and_aliasing_are_dtensors,
        partials_that_are_only_kept,
        local_tensors_that_are_wrappers,
        slices_of_unflattened_and_flattened_meshes,
        strided_and_reordered_shards_are_right,
    ],
)
def test_on_every_rank(request, pool, scenario):
    assert request.getfixturevalue(pool).run(scenario) == [None] * 8


def as_people_use_dtensor(rank):
    mesh = mesh_of((4, 2))
    rows = (5, 1, 0, 2)[rank // 2]
    ragged = DTensor.from_local(
        torch.ones(rows, 2), mesh, [Shard(0), Partial()], shape=(8, 2), stride=(2, 1)
    )
    x = DTensor.from_local(torch.full((2, 4), float(rank)), mesh, [Shard(0), Shard(1)])
    turned = x.redistribute(mesh, [Shard(1), Shard(0)]).to_local()
    with sp.patch_dtensor() as outer, sp.patch_dtensor(observe=True):
        summed = ragged.redistribute(mesh, [Shard(0), Replicate()])
        assert torch.equal(summed.to_local(), torch.full((rows, 2), 2.0))
        with CommDebugMode() as seen:
            x.redistribute(mesh, [Shard(1), Shard(0)])
        assert seen.get_total_counts() == 1 and outer.records
        early = x.redistribute(mesh, [Shard(1), Shard(0)], async_op=True)
        assert torch.equal(copy.deepcopy(early).to_local(), turned)
    from_a_generator = sp.redistribute(x.t(), mesh, (Shard(dim) for dim in (0, 1)))
    assert from_a_generator.stride() == x.t().stride()


def test_ragged_shards_nested_patches_and_copies_of_early_results(workers):
    workers.run(as_people_use_dtensor)
