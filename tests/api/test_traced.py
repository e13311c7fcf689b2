"""Moves under torch.compile, dispatch modes and activation checkpointing."""

import functools
import gc
import itertools
import tempfile
import weakref
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import fresh_cache
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._debug_mode import DebugMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardplan as sp
from shardplan.cli.trial import bytes_written
from shardplan.executor import listed

from cases import plan_of, problem_of
from dtensors import holds, made, mesh_of
from oracle import check_values
from strategies import options, problems, sides_of
from tiers import examples, full
from workers import Job, device_mesh, each, pooled, scattered_empty, to_numpy, to_torch

ROWS_THEN_COLUMNS, COLUMNS_THEN_ROWS = [Shard(0), Shard(1)], [Shard(1), Shard(0)]
CALLS = {"patch": lambda x, mesh, dst: x.redistribute(mesh, dst), "redistribute": sp.redistribute}


@pytest.fixture(scope="module")
def four_workers():
    """Each rank compiles on its own, so fewer are much quicker."""
    yield from pooled(Job(4, patience=4))


@pytest.fixture
def four(four_workers):
    return functools.partial(four_workers.run, timeout=280)


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        self.ops.append(function)
        return function(*args, **(kwargs or {}))

    def names(self, namespace):
        return [op.name().partition("::")[2] for op in self.ops if op.namespace == namespace]


def sent_by_all(call):
    """The bytes that the kernel counts for a warm call, over all ranks."""
    call()
    dist.barrier()
    before = bytes_written()
    call()
    sent = torch.tensor(bytes_written() - before)
    dist.all_reduce(sent)
    return sent.item()


def execute_watched(rank, saved, inputs, strided):
    plan = sp.Plan.from_json(saved)
    local = each(to_torch, inputs.get(rank))
    if strided:
        local = each(lambda t: scattered_empty(t.shape, t.dtype).copy_(t), local)
    with Watching() as seen:
        result = sp.execute(plan, local, group=device_mesh((2, 2, 2)))
    assert not [op for op in seen.ops if op._schema.is_mutable or op.namespace == "c10d"]
    addresses = [
        {t.untyped_storage().data_ptr() for t in listed(one) if t.numel()}
        for one in (local, result)
    ]
    assert addresses[0].isdisjoint(addresses[1])
    return each(to_numpy, result)


@examples(150)
@given(problem=problems(), chosen=options(), strided=st.booleans())
def test_any_plan_is_right_as_functional_collectives(workers, problem, chosen, strided):
    def move(inputs):
        results = workers.run(
            execute_watched, plan_of(problem, **chosen).to_json(), inputs, strided
        )
        return {rank: result for rank, result in enumerate(results) if result is not None}

    check_values(*sides_of(problem), problem["dtype"], move)


def compiled_transpose(rank, how):
    torch._dynamo.reset()
    mesh = mesh_of((2, 2))
    x, full = made(1, (512, 512), mesh, ROWS_THEN_COLUMNS)
    gradient, whole = made(2, (512, 512), mesh, COLUMNS_THEN_ROWS)
    call = CALLS[how]

    @torch.compile(backend="aot_eager", fullgraph=True)
    def moved(x):
        return call(x * 2, mesh, COLUMNS_THEN_ROWS) + 1

    with sp.patch_dtensor():
        y = moved(x.requires_grad_())
        assert y.placements == tuple(COLUMNS_THEN_ROWS) and holds(y, 2 * full + 1)
        y.backward(gradient)
        assert holds(x.grad, 2 * whole)
        floor = sp.plan(sp.Layout.of(x), sp.Layout.of(y)).floor.total_bytes
        assert floor <= sent_by_all(lambda: moved(x)) <= 1.05 * floor


@pytest.mark.parametrize("how", [full("patch"), "redistribute"])
def test_a_compiled_transpose_is_right_and_sends_the_floor(four, how):
    four(compiled_transpose, how)


def compiled_for_each_topology(rank):
    torch._dynamo.reset()
    mesh = mesh_of((2, 2))
    x, full = made(1, (8, 8), mesh, ROWS_THEN_COLUMNS)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def moved(x, topology):
        return sp.redistribute(x * 2, mesh, COLUMNS_THEN_ROWS, topology=topology)

    assert holds(moved(x, sp.Topology.preset("h100")), 2 * full)
    with pytest.raises(Exception, match="node map lists only 2 ranks"):
        moved(x, sp.Topology(nodes=[0, 1]))


@pytest.mark.oldest_torch
def test_a_compiled_move_is_planned_for_its_topology(four):
    four(compiled_for_each_topology)


def checkpointed_in_a_graph(rank, backend, memory_limit):
    """Ranks 0 and 3 keep their shards, so their calls carry no data for a compiler to follow."""
    torch._dynamo.reset()
    mesh = mesh_of((2, 2))
    x, full = made(1, (8, 8), mesh, ROWS_THEN_COLUMNS)

    def block(x):
        return x.sin().redistribute(mesh, COLUMNS_THEN_ROWS).square()

    @torch.compile(backend=backend, fullgraph=True)
    def moved(x):
        return checkpoint(block, x, use_reentrant=False)

    with sp.patch_dtensor(memory_limit=memory_limit):
        y = moved(x.requires_grad_())
        dist.all_reduce(count := torch.ones(1))
        y.to_local().sum().backward()
    assert count == 4
    torch.testing.assert_close(x.grad.full_tensor(), 2 * full.sin() * full.cos())


@pytest.mark.parametrize("memory_limit", [None, "1MiB"])
@pytest.mark.parametrize(
    "backend", [pytest.param("aot_eager", marks=pytest.mark.oldest_torch), full("inductor")]
)
def test_all_ranks_recompute_a_move_alike(four, backend, memory_limit):
    four(checkpointed_in_a_graph, backend, memory_limit)


def one_graph_for_many_shapes(rank, how):
    torch._dynamo.reset()
    mesh, counter, call = mesh_of((2, 2)), CompileCounterWithBackend("aot_eager"), CALLS[how]

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def moved(x):
        return call(call(x * 2, mesh, COLUMNS_THEN_ROWS), mesh, [Replicate(), Shard(0)])

    with sp.patch_dtensor():
        for shape in [(16, 24), (24, 32), (40, 16), (17, 19)]:
            x, full = made(1, shape, mesh, ROWS_THEN_COLUMNS)
            gradient, whole = made(2, shape, mesh, [Replicate(), Shard(0)])
            y = moved(x.requires_grad_())
            y.backward(gradient)
            assert holds(y, 2 * full) and holds(x.grad, 2 * whole)
            assert counter.frame_count == 1 or shape[0] % 2


@pytest.mark.parametrize("how", [full("patch"), full("redistribute")])
def test_dynamic_shapes(four, how):
    four(one_graph_for_many_shapes, how)


def compiled_execute(rank, backend):
    """Rank 6 only sends, and rank 7 only receives, so each graph has something to drop."""
    torch._dynamo.reset()
    full = torch.arange(48.0).view(8, 6)
    apart = plan_of(problem_of([8, 6], [2], "S(0)", "S(1)", dst_ranks=[7, 0]))
    apart = sp.plan(
        sp.Layout((8, 6), sp.Mesh((2,), ranks=[0, 6]), "S(0)"), apart.tensors[0].target.layout
    )
    summed, gathered = (plan_of(problem_of([8, 6], [8], src, "R")) for src in ("P", "S(0)"))

    @torch.compile(backend=backend, fullgraph=True)
    def moved(plan, local):
        return sp.execute(plan, local * 2)

    if rank in apart.participants:
        result = moved(apart, {0: full[:4], 6: full[4:], 7: torch.empty(0)}[rank])
        assert result is None if rank == 6 else torch.equal(result, 2 * full.chunk(2, 1)[rank == 0])
    assert torch.equal(moved(summed, full), 16 * full)
    row = full[rank : rank + 1].clone().requires_grad_()
    result = moved(gathered, row)
    result.backward(full)
    assert torch.equal(result, 2 * full) and torch.equal(row.grad, 16 * full[rank : rank + 1])

    ends = gathered.tensors[0].source.layout, gathered.tensors[0].target.layout
    many, out = sp.plan_many(dict.fromkeys("ab", ends)), torch.zeros(8, 6)

    @torch.compile(backend=backend, fullgraph=True)
    def two_calls(a, out):
        return sp.execute(many, {"b": a + 1, "a": a}), sp.execute(summed, a.expand(8, 6), out)

    named, _ = two_calls(row.detach(), out)
    assert torch.equal(named["a"], full) and torch.equal(named["b"], full + 1)
    assert torch.equal(out, full.sum(0).expand(8, 6))


@pytest.mark.full
def test_execute_compiles(workers):
    workers.run(compiled_execute, "aot_eager")


def with_inductor_and_its_cache(rank):
    mesh = mesh_of((2, 2))
    x, full = made(1, (256, 256), mesh, ROWS_THEN_COLUMNS)

    def moved(x):
        return x.redistribute(mesh, COLUMNS_THEN_ROWS)

    sent = []
    with tempfile.TemporaryDirectory() as folder, fresh_cache(dir=folder):
        for patched in (False, True, False):
            torch._dynamo.reset()
            with sp.patch_dtensor() if patched else torch.enable_grad():
                compiled = torch.compile(moved, fullgraph=True)
                assert holds(compiled(x), full)
                sent.append(sent_by_all(functools.partial(compiled, x)))
    assert sent[1] < 1.05 * 2**17 and min(sent[::2]) > 2**18, sent


@pytest.mark.full
def test_the_compile_cache_serves_no_graph_of_the_other_kind(four):
    four(with_inductor_and_its_cache)


def seen_by_modes(rank):
    mesh = mesh_of((2, 4))
    x, full = made(1, (16, 16), mesh, ROWS_THEN_COLUMNS)
    for call in CALLS.values():
        with sp.patch_dtensor():
            with CommDebugMode() as seen:
                assert holds(call(x, mesh, COLUMNS_THEN_ROWS), full)
            assert [op.__name__ for op in seen.get_comm_counts()] == ["all_to_all_single"]
            with DebugMode() as seen:
                call(x, mesh, COLUMNS_THEN_ROWS)
            assert "redistribute_input" in (text := seen.debug_string()) and "all_to_all" in text
            with Watching() as seen:
                call(x, mesh, COLUMNS_THEN_ROWS)
            assert not [op for op in seen.ops if op._schema.is_mutable]


def checkpointed_under_any_policy(rank):
    """Each policy keeps one kind of operation, and the last keeps all."""
    slices, shape = mesh_of((2, 2)), (8, 8)
    for mesh, call in itertools.product((mesh_of((2, 4)), slices), CALLS.values()):
        if mesh.get_coordinate() is None:
            continue
        x, full = made(1, shape, mesh, ROWS_THEN_COLUMNS)

        def block(x, mesh=mesh, call=call):
            return call(x.sin(), mesh, COLUMNS_THEN_ROWS).square()

        with sp.patch_dtensor():
            with Watching() as seen:
                block(x)
            shared = ["all_to_all_single", "wait_tensor", "execute", "cat", "view", "clone", ""]
            assert any(name in op.name() for op in seen.ops for name in shared[:3])
            for name in shared:

                def policy(context, op, *args, name=name, **kwargs):
                    keeps = name in op.name()
                    return (
                        CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE
                    )

                contexts = functools.partial(create_selective_checkpoint_contexts, policy)
                leaf = x.detach().requires_grad_()
                y = checkpoint(block, leaf, use_reentrant=False, context_fn=contexts)
                block(made(2, (64, 64), mesh, ROWS_THEN_COLUMNS)[0])  # which takes more scratch
                y.sum().backward()
                assert holds(leaf.grad, 2 * full.sin() * full.cos())


@pytest.mark.parametrize("scenario", [seen_by_modes, checkpointed_under_any_policy])
def test_dispatch_modes(workers, scenario):
    workers.run(scenario)


def mesh_of_a_graph(rank):
    plan = sp.plan(*(sp.Layout((4,), sp.Mesh((1,)), text) for text in ("S(0)", "R")), "float32")
    mesh, x = DeviceMesh("cpu", [0]), torch.ones(4)
    alive = weakref.ref(mesh)
    moved = torch.compile(
        lambda x, mesh: sp.execute(plan, x, group=mesh), backend="eager", fullgraph=True
    )
    for _ in range(2):
        assert moved(x, mesh).tolist() == [1] * 4
        sp.clear_caches()
        gc.collect()
    del moved, mesh
    torch.compiler.reset()
    for _ in range(2):  # the first collection frees the graph, and so releases the mesh
        gc.collect()
    assert alive() is None


def more_moves_than_records(rank):
    mesh = DeviceMesh("cpu", [0])
    with patch("shardplan.pytorch.dtensor.patching._MOST_RECORDS", 2), sp.patch_dtensor() as audit:
        for length in (1, 2, 3, 4, 1):
            DTensor.from_local(torch.ones(length), mesh, [Shard(0)]).full_tensor()
    assert sorted(record.calls for record in audit.records) == [1, 2]
    assert "Not listed: 2 calls" in audit.report()


@pytest.mark.oldest_torch
def test_a_graph_and_a_patch_keep_no_more_than_they_need():
    with Job(1) as alone:
        if torch.__version__ >= "2.13":  # on 2.11, a compiled call keeps its mesh alive
            alone.run(mesh_of_a_graph)
        alone.run(more_moves_than_records)
