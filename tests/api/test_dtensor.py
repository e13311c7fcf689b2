"""redistribute and patch_dtensor, against DTensor itself and against the full tensor."""

import copy
import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _api, distribute_tensor
from torch.distributed.tensor import parallel as tp
from torch.distributed.tensor.placement_types import _StridedShard

import shardplan as sp

from dtensors import holds, made, mesh_of, random, same
from tiers import full


def pairs_match(rank, grid, shape, every):
    mesh = mesh_of(grid)
    if mesh.get_coordinate() is None:
        return 0
    plain = [Replicate(), Shard(0), Shard(1)]
    layouts = list(itertools.product([*plain, Partial()], repeat=len(grid)))
    compared = 0
    for number, (src, dst) in enumerate(itertools.product(layouts, repeat=2)):
        if number % every or any(b.is_partial() and a != b for a, b in zip(src, dst, strict=True)):
            continue
        gradient, _ = made(2, shape, mesh, layouts[number * 7 % len(layouts)])
        outcomes = []
        for patch, call in [
            (nullcontext, DTensor.redistribute),
            (nullcontext, sp.redistribute),
            (sp.patch_dtensor, DTensor.redistribute),
        ]:
            x = made(1, shape, mesh, src)[0].requires_grad_()
            with patch():
                y = call(x, mesh, dst)
                outcomes.append((y, *torch.autograd.grad(y, x, gradient)))
        for outcome in outcomes[1:]:
            for ours, theirs in zip(outcome, outcomes[0], strict=True):
                same(ours, theirs)
        compared += 1
    return compared


@pytest.mark.full
@pytest.mark.parametrize("shape", [(12, 12), (7, 5)])
@pytest.mark.parametrize(("grid", "pairs"), [((4,), 13), ((2, 2), 169), ((2, 3), 169)])
def test_values_and_gradients_match_dtensor(workers, grid, pairs, shape):
    assert workers.run(pairs_match, grid, shape, 1, timeout=200)[0] == pairs


@pytest.mark.parametrize(
    ("grid", "shape", "every", "pairs"),
    [((4,), (7, 5), 1, 13), ((2, 2), (7, 6), 7, 23)],
)
def test_a_sample_of_pairs_matches_dtensor(workers, grid, shape, every, pairs):
    """Each axis makes each of the 13 changes of placement at least once."""
    assert workers.run(pairs_match, grid, shape, every)[0] == pairs


def beyond_dtensor(rank):
    four, grid, shape = mesh_of((4,)), mesh_of((2, 2)), (33, 7)
    apart, shuffled = mesh_of((3,), (5, 3, 6)), mesh_of((2, 2), (0, 2, 3, 1))
    fsdp = (_StridedShard(0, split_factor=2), Shard(0))
    for (mesh, src), (to_mesh, dst) in [
        ((four, [Shard(0)]), (grid, [Replicate(), Shard(1)])),
        ((grid, fsdp), (apart, [Shard(1)])),
        ((apart, [Partial()]), (shuffled, fsdp)),
        ((shuffled, [Shard(0), Shard(1)]), (shuffled, [Replicate(), Replicate()])),
        ((four, [_StridedShard(0, split_factor=3)]), (four, [_StridedShard(1, split_factor=2)])),
    ]:
        if mesh.get_coordinate() is None and to_mesh.get_coordinate() is None:
            continue
        x, full = made(1, shape, mesh, src)
        y = sp.redistribute(x.requires_grad_(), to_mesh, dst)
        assert (y.device_mesh, y.placements) == (to_mesh, tuple(dst)) and holds(y, full)
        gradient, whole = made(2, shape, to_mesh, [Partial()] * to_mesh.ndim)
        y.backward(gradient)
        assert x.grad.device_mesh == mesh and holds(x.grad, whole)
    if rank < 4:
        x, full = made(1, shape, grid, [Shard(0), Replicate()])
        pending = sp.redistribute(x, placements=[Partial("avg"), Partial()])
        assert holds(sp.redistribute(pending, grid, "R,S(1)"), full)
        assert sp.redistribute(x, grid, "S(0)[1],S(0)[0]").placements == fsdp
        assert sp.Layout.of(x) == sp.Layout(shape, sp.Mesh((2, 2)), "S(0),R")
        for placements in ("Z(0),R", "S(0,sizes=[30,3]),R"):
            with pytest.raises(sp.ShardplanError, match=r"cannot describe.*execute"):
                sp.redistribute(x, grid, placements)


def backward_from_local_tensors_on_other_ranks(rank):
    here, there = mesh_of((2,)), mesh_of((2,), (2, 3))
    for dim in (0, 1) * (rank < 4):
        x, full = made(1, (5, 4), here, [Shard(0)])
        y = sp.redistribute(x.requires_grad_(), there, [Shard(dim)])
        y.to_local().square().sum().backward()
        assert holds(x.grad, 2 * full)


def transposed_tensors(rank):
    mesh = mesh_of((4,))
    if rank >= 4:
        return
    x, full = made(1, (8, 6, 4), mesh, [Shard(0)])
    for dim in range(3):
        y = sp.redistribute(x.transpose(1, 2), mesh, [Shard(dim)])
        assert holds(y.reshape(8, 4, 6).contiguous(), full.transpose(1, 2))
        theirs = x.transpose(1, 2).redistribute(mesh, [Shard(dim)])
        assert y.stride() == theirs.stride()
        if y.to_local().numel():  # an empty shard's strides address nothing
            assert y.to_local().stride() == theirs.to_local().stride()
    a, _ = made(2, (8, 24), mesh, [Shard(0)])
    y = sp.redistribute(a.requires_grad_().view(8, 6, 4), mesh, [Replicate()])
    factor = x.transpose(1, 2).contiguous()
    (y.transpose(1, 2) * factor).backward(factor)
    assert holds(a.grad, full.reshape(8, 24) ** 2)


def partials_of_dtensors_own(rank):
    mesh = mesh_of((2, 2))
    if rank >= 4:
        return
    x, full = made(1, (8, 6), mesh, [Shard(0), Replicate()])
    assert holds(sp.redistribute(x.norm(), mesh, [Replicate()] * 2), full.norm())
    for op in ("sum", "avg", "max"):
        wanted = copy.copy(x._spec)
        wanted.placements = (Replicate(), Partial(op))
        wanted.shard_order = ()
        theirs = _api.redistribute_local_tensor(x.to_local(), x._spec, wanted)
        assert torch.equal(sp.redistribute(x, mesh, wanted.placements).to_local(), theirs)
    for options in ({"forward_dtype": "float16"}, {"topology": {}}):
        with pytest.raises(sp.ShardplanError):
            sp.redistribute(x, mesh, "R,R", **options)


def a_float16_average_does_not_overflow(rank):
    mesh = mesh_of((4,))
    if rank >= 4:
        return
    for before, local in ((Shard(0), [60000.0]), (Partial(), [15000.0] * 4)):
        local = torch.tensor(local, dtype=torch.float16, requires_grad=True)
        mean = sp.redistribute(DTensor.from_local(local, mesh, [before]), mesh, [Partial("avg")])
        whole = sp.redistribute(mean, mesh, [Replicate()]).to_local()
        assert whole.tolist() == [60000] * 4
        whole.backward(torch.ones_like(whole))
        assert (local.grad == 1).all()


def between_slices(rank):
    root = mesh_of((2, 2, 2), names=("pp", "dp", "tp"))
    stage = root.get_coordinate()[0]
    x, full = made(stage, (9, 6), root["tp"], [Shard(0)])
    y = sp.redistribute(x.requires_grad_(), root["dp", "tp"], [Shard(0), Shard(1)])
    assert holds(y, full) and holds(sp.redistribute(y, root["dp"], [Shard(1)]), full)
    (y * y).sum().backward()
    assert holds(x.grad, 2 * full)
    assert sp.Layout.of(x, root.get_group("tp")).ranks == (0, 1)

    full = random(3, (5, 6))
    dealt = sp.distribute(None if rank else full, root["tp"], [Shard(0)])
    chunks = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in range(8)])
    sharded = sp.redistribute(dealt, placements=chunks)
    assert torch.equal(sharded.local_tensor(), full[rank : rank + 1])
    assert holds(dealt, full) and holds(sp.redistribute(sharded, root["dp"], [Shard(1)]), full)
    ones = sp.redistribute(sharded_tensor.ones(chunks, 5, 6), root["tp"], [Replicate()])
    assert holds(ones, torch.ones(5, 6))


def options_and_double_backward(rank):
    mesh = mesh_of((4,))
    if rank >= 4:
        return
    x, full = made(1, (9, 6), mesh, [Shard(0)])
    y = sp.redistribute(x.requires_grad_(), mesh, [Shard(-1)], async_op=True)
    (first,) = torch.autograd.grad((y**3).sum(), x, create_graph=True)
    first.sum().backward()
    assert holds(y, full) and holds(first, 3 * full**2) and holds(x.grad, 6 * full)
    gradient = distribute_tensor(torch.full((9, 6), 1.001), mesh, [Replicate()]).half()
    outcomes = []
    for call in (sp.redistribute, DTensor.redistribute):
        y = call(x, mesh, [Replicate()], forward_dtype=torch.half, backward_dtype=torch.bfloat16)
        outcomes.append((y, *torch.autograd.grad(y, x, gradient)))
    for ours, theirs in zip(*outcomes, strict=True):
        same(ours, theirs)
    # A rank that never looks at its result must not hold the others up.
    pending, total = made(3, (64, 64), mesh, [Partial()])
    summed = sp.redistribute(pending, mesh, "R", async_op=True, memory_limit="4KiB")
    assert rank or holds(summed, total)
    dist.barrier(mesh.get_group())


def dealt_from_one_rank(rank):
    mesh, full = mesh_of((2, 2)), random(1, (9, 5))
    x = sp.distribute(
        full.clone().requires_grad_() if rank == 6 else None, mesh, "S(0),S(1)", src=6
    )
    assert (
        (x.is_leaf and x.requires_grad and holds(x, full)) if rank in (0, 1, 2, 3, 6) else x is None
    )


def sharded_tensors(rank):
    mesh, full = mesh_of((2, 2)), random(1, (9, 6))
    boxes = [((0, 0), (4, 6), 5), ((4, 3), (5, 3), 1), ((4, 0), (5, 3), 5)]
    shards = [sharding_spec.ShardMetadata(list(o), list(s), f"rank:{r}/cpu") for o, s, r in boxes]
    by_rows = sharding_spec.ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in (7, 2, 7)])
    x = sharded_tensor.zeros(sharding_spec.EnumerableShardingSpec(shards), 9, 6)

    def views(tensor):
        for shard in tensor.local_shards():
            (i, j), (m, n) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
            yield shard.tensor, full[i : i + m, j : j + n]

    for local, expected in views(x):
        local.copy_(expected)
    assert sp.Layout.of(x).local_shape(5) == [(4, 6), (5, 3)]
    y = sp.redistribute(x, mesh, [Shard(1), Replicate()])
    assert holds(y, full)
    for source in (x, y):
        z = sp.redistribute(source, placements=by_rows)
        assert [torch.equal(*pair) for pair in views(z)] == [True] * {7: 2, 2: 1}.get(rank, 0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))
        self.up, self.down = nn.Linear(16, 36), nn.Linear(36, 16)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (f(h).unflatten(-1, (-1, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        h = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.norm2(x)).relu())


def train(model, mesh):
    by_sequence = {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}
    styles = {"0": tp.RowwiseParallel(input_layouts=Replicate(), **by_sequence[1])}
    styles["3"] = tp.ColwiseParallel(output_layouts=Replicate(), **by_sequence[0])
    for block in "12":
        styles |= {f"{block}.{n}": tp.SequenceParallel() for n in ("norm1", "norm2")}
        styles |= {
            f"{block}.{n}": tp.ColwiseParallel(**by_sequence[0]) for n in ("q", "k", "v", "up")
        }
        styles |= {f"{block}.{n}": tp.RowwiseParallel(**by_sequence[1]) for n in ("o", "down")}
    tp.parallelize_module(model, mesh["tp"], styles)
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh["dp"])
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    tokens = random(mesh.get_local_rank("dp"), (2, 9)).long() + 9
    for _ in range(4):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
        loss.backward()
        nn.utils.clip_grad_norm_([model[1].q.weight, model[1].up.weight], 0.1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, model[1].up.weight.full_tensor()


def a_transformer_trains_alike(rank):
    mesh = mesh_of((2, 2, 2), names=("pp", "dp", "tp"))["dp", "tp"]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 16), Block(), Block(), nn.Linear(16, 20))
    expected = train(copy.deepcopy(model), mesh)
    with sp.patch_dtensor() as patch:
        found = train(model, mesh)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert found[0][-1] < found[0][0]
    assert sum(record.calls for record in patch.records) > 100
    assert list(patch.left_to_dtensor) == ["a masked, norm, bitwise or mixed partial"]


def implicit_redistributions_are_recorded(rank):
    mesh, original = mesh_of((4,)), _api.redistribute_local_tensor
    if rank >= 4:
        return
    a, b = torch.arange(8.0), torch.arange(10.0, 22.0)
    with sp.patch_dtensor() as patch:
        left, right = (distribute_tensor(t, mesh, [Shard(0)]) for t in (a, b))
        product = left[:, None] * right[None]
        assert torch.equal(product.full_tensor(), torch.outer(a, b))
        if torch.__version__ >= "2.12":  # on 2.11, DTensor itself fails at this operator
            pairs = torch.cartesian_prod(left, right)
            assert torch.equal(pairs.full_tensor(), torch.cartesian_prod(a, b))
    assert len(patch.records) > 1 and _api.redistribute_local_tensor is original

    x, full = made(1, (16, 16), mesh, [_StridedShard(0, split_factor=2)])
    patch = sp.patch_dtensor()
    for _ in range(2):
        assert holds(x.redistribute(mesh, [Shard(0)]), full)
    patch.undo()
    assert torch.equal(left.full_tensor(), a)
    assert patch.records == [((16, 16), "float32", "_S(0,2)", "S(0)", 2, 2 * 768, 2 * 3072)]
    assert patch.report().split()[-6:] == ["total", "2", "1.5", "KiB", "6", "KiB"]


def compiled_code_is_right(rank):
    mesh = mesh_of((2,))
    if rank >= 2:
        return
    x, full = made(1, (8, 6), mesh, [Shard(0)])
    plan = sp.plan(sp.Layout.of(x), sp.Layout((8, 6), sp.Mesh((2,)), "R"))

    def theirs(x):
        return (x * 2).redistribute(mesh, [Shard(1)]) + 1

    def ours(x):
        return sp.redistribute(x * 2, mesh, [Shard(1)]) + 1, sp.execute(plan, x.to_local() * 3) + 1

    with sp.patch_dtensor() as patch:
        assert holds(torch.compile(theirs, backend="aot_eager", fullgraph=True)(x), 2 * full + 1)
    assert patch.records and not patch.left_to_dtensor
    y, z = torch.compile(ours, backend="aot_eager", fullgraph=True)(x.requires_grad_())
    assert holds(y, 2 * full + 1) and torch.equal(z, 3 * full + 1)
    (y.to_local().sum() + z.sum()).backward()
    assert holds(x.grad, torch.full((8, 6), 8.0))


@pytest.mark.parametrize(
    "scenario",
    [
        beyond_dtensor,
        backward_from_local_tensors_on_other_ranks,
        transposed_tensors,
        partials_of_dtensors_own,
        a_float16_average_does_not_overflow,
        between_slices,
        options_and_double_backward,
        dealt_from_one_rank,
        sharded_tensors,
        full(a_transformer_trains_alike),
        implicit_redistributions_are_recorded,
        pytest.param(compiled_code_is_right, marks=pytest.mark.oldest_torch),
    ],
)
def test_on_every_rank(workers, scenario):
    assert workers.run(scenario) == [None] * 8


@pytest.mark.parametrize(
    "scenario",
    [
        full(beyond_dtensor),
        between_slices,
        options_and_double_backward,
        sharded_tensors,
        full(a_transformer_trains_alike),
    ],
)
def test_on_nccls_path(nccl_path_workers, scenario):
    assert nccl_path_workers.run(scenario) == [None] * 8
