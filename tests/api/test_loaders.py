"""Loaders as destinations, checkpoints as sources, and block-scaled quantisation."""

import json
import logging
import math
import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardplan as sp

from engines import SHAPES, Engine, in_blocks, weights
from workers import device_mesh

HALVES = sp.Mesh((2,))


def rows_of(full, rank, mesh=HALVES):
    """A source in which each rank of a mesh has some rows."""
    ends = {name: sp.Layout(whole.shape, mesh, "B(0)") for name, whole in full.items()}
    parts = {name: whole.tensor_split(len(mesh.ranks)) for name, whole in full.items()}
    return {name: (parts[name][rank], end) for name, end in ends.items() if rank in mesh.ranks}


def same_state(engine, other):
    torch.testing.assert_close(engine.state_dict(), other.state_dict(), rtol=0, atol=0)


def loaded(place, width, full):
    engine = Engine(place, width)
    engine.load_weights(full.items())
    return engine


def into_a_loader(rank):
    full, place = weights(0), rank - 2
    engine = Engine(place, 4) if 0 <= place < 4 else None
    src = rows_of(full, rank)
    transfer = sp.Transfer(src, engine and engine.load_weights, strict=False)
    assert "Sent whole, as its loader does more than copy: norm" in transfer.report()
    assert transfer.report().count("Sent whole") == 2
    if engine:
        same_state(engine, Engine(place, 4))
    transfer.run()
    if engine:
        same_state(engine, loaded(place, 4, full))
        engine.to(torch.float64).to(torch.bfloat16)  # which gives it new storage
    transfer.start(rows_of(weights(1), rank)).wait()
    if engine:
        same_state(engine, loaded(place, 4, weights(1)))
    return transfer.plan.cost.total_bytes, engine.bytes_taken() if engine else 0


@pytest.mark.parametrize("pool", ["workers", "nccl_path_workers"])
def test_a_loader_gets_what_whole_tensors_would_give_it(request, pool):
    sent, taken = zip(*request.getfixturevalue(pool).run(into_a_loader), strict=True)
    assert sent[0] == sum(taken)


def sources_that_nobody_wants(rank):
    src = rows_of(weights(0), rank)
    with pytest.raises(sp.ShardplanError, match=r"'rotary' is in the source .* strict=False"):
        sp.Transfer(src, Engine(rank, 8).load_weights)
    whole = sp.Layout(SHAPES["norm"], sp.Mesh((8,)), "R")
    dst = {"norm": (torch.zeros(SHAPES["norm"]), whole)}
    assert torch.equal(sp.Transfer(src, dst, strict=False).run()["norm"][0], weights(0)["norm"])
    with pytest.raises(sp.ShardplanError, match="'other' is in dst but not in the source"):
        sp.Transfer(src, dst | {"other": (torch.zeros(SHAPES["norm"]), whole)}, strict=False)


def test_strict(workers):
    workers.run(sources_that_nobody_wants)


@pytest.fixture
def checkpoint(tmp_path):
    full = weights(0)
    files = {name: f"part{n % 2}.safetensors" for n, name in enumerate(full)}
    for file in set(files.values()):
        save_file({name: full[name] for name in full if files[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


def loads(rank, path):
    full, engine = weights(0), Engine(rank, 8)
    sp.load(path, engine.load_weights, strict=False, memory_limit=512)
    same_state(engine, loaded(rank, 8, full))
    mesh, placements = device_mesh((2, 4)), [Replicate(), Shard(0)]
    dst = {n: distribute_tensor(torch.zeros(s), mesh, placements) for n, s in SHAPES.items()}
    strided = sp.Layout(SHAPES["q"], sp.Mesh((4, 2)), "C(0,3),Z(1)")
    dst["q"] = torch.zeros(strided.local_shape(rank)).numpy(), strided
    assert sp.load(path, dst) is dst
    assert all(torch.equal(dst[name].full_tensor(), full[name]) for name in full if name != "q")
    rows = [row for row in range(SHAPES["q"][0]) if row // 3 % 4 == rank // 2]
    quarters = full["q"][rows].chunk(4, 1)
    due = torch.cat([quarters[rank % 2], quarters[3 - rank % 2]], 1)
    assert dst["q"][0].tolist() == due.tolist()


def test_a_checkpoint_loads_into_any_destination(workers, checkpoint):
    workers.run(loads, checkpoint)


def refuses(rank, path, fault):
    engine, dst = Engine(rank, 8), None
    if fault == "shape" and rank == 5:
        dst = nn.Module()
        dst.norm = nn.Parameter(torch.zeros(3))
    with pytest.raises(sp.ShardplanError) as caught:
        sp.load(path, dst or engine.load_weights, strict=fault == "unwanted")
    same_state(engine, Engine(rank, 8))
    return str(caught.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "part1.safetensors' is not a whole safetensors file"),
        ("truncated", "part1.safetensors' is not a whole safetensors file"),
        ("shape", "On rank 5: Tensor 'norm' of dst: It has shape (3,), but its source (16,)"),
        ("model", "The loader refuses 'q' of shape (2, 2)"),
        ("unwanted", "'rotary' is in the source but in no rank's dst"),
    ],
)
def test_a_bad_checkpoint_raises_everywhere_before_any_write(workers, checkpoint, fault, message):
    file = checkpoint / "part1.safetensors"
    if fault == "missing":
        file.unlink()
    elif fault == "truncated":
        file.write_bytes(file.read_bytes()[:-1])
    elif fault == "model":
        save_file(
            weights(0) | {"q": torch.ones(2, 2)}, checkpoint := checkpoint / "one.safetensors"
        )
    (error,) = set(workers.run(refuses, checkpoint, fault))
    assert message in error


def random_view(tensor, rng):
    """Apply a few operations that a loader might."""
    for _ in range(rng.randrange(5)):
        dim = rng.randrange(tensor.ndim)
        size = tensor.shape[dim]
        start, factor = rng.randrange(size), rng.choice([f for f in (1, 2, 3) if size % f == 0])
        tensor = rng.choice(
            [
                lambda t, d=dim, a=start, n=size: t.narrow(d, a, rng.randint(1, n - a)),
                lambda t, d=dim, f=factor: t.chunk(f, d)[-1],
                lambda t, d=dim, f=factor: t.unflatten(d, (f, -1)),
                lambda t, d=dim: t.transpose(d, 0),
                lambda t: t.reshape(-1),
                lambda t: t[::2],
                lambda t: t.contiguous(),
                lambda t: t.to(torch.bfloat16),
            ]
        )(tensor)
    return tensor


def test_any_chain_of_views_is_traced(tmp_path, caplog):
    full = {str(seed): torch.randn(6, 4, 6) for seed in range(150)}
    save_file(full, path := tmp_path / "model.safetensors")
    due = {name: random_view(whole, random.Random(name)).bfloat16() for name, whole in full.items()}
    engine = {name: torch.zeros(own.shape, dtype=own.dtype) for name, own in due.items()}

    def loader(pairs):
        for name, whole in pairs:
            engine[name].copy_(random_view(whole, random.Random(name)))

    with caplog.at_level(logging.INFO, "shardplan"):
        sp.load(path, loader)
    torch.testing.assert_close(engine, due, rtol=0, atol=0)
    assert "whole" not in caplog.text
    assert f"Loaded {sum(4 * own.numel() for own in due.values())} bytes" in caplog.text


def concatenates(engine, pairs):
    seen = dict(pairs)
    engine.w.data.copy_(torch.cat([seen["a"], seen["b"]]))


def replaces_data(engine, pairs):
    engine.w.data = torch.cat(list(dict(pairs).values()))


def replaces_the_parameter(engine, pairs):
    for name, whole in pairs:
        setattr(engine, "w" if name == "a" else "v", nn.Parameter(whole))


def rounds_twice(engine, pairs):
    for name, whole in pairs:
        engine.w.data.chunk(2)[name == "b"].copy_(whole.half().float())


def derives_a_buffer(engine, pairs):
    for name, whole in pairs:
        engine.w.data.chunk(2)[name == "b"].copy_(whole)
    engine.v.data.copy_(engine.w.data.T)


def zeroes_first(engine, pairs):
    for name, whole in pairs:
        half = engine.w.data.chunk(2)[name == "b"]
        half.zero_()
        half[:, :3].copy_(whole[:, 1:])
        half[0, 0].fill_(7)


def looks_at_values(engine, pairs):
    for name, whole in pairs:
        engine.w.data.chunk(2)[name == "b"].copy_(whole).mul_(whole.abs().max().item())


def zeroes_all_first(engine, pairs):
    engine.w.data.zero_()
    for name, whole in pairs:
        (engine.w if name == "a" else engine.v).data[:2].copy_(whole if name == "a" else whole + 1)


def overwrites_a_computed_weight(engine, pairs):
    for name, whole in pairs:
        engine.w.data[:2].copy_(whole * 2 if name == "a" else whole)


def keeps_a_weight_for_its_scale(engine, pairs):
    for name, whole in pairs:
        if name == "a":
            weight = whole
        else:
            engine.w.data[:2].copy_(weight / whole[0, 0].item())


@torch.inference_mode()
def derives_in_inference_mode(engine, pairs):
    for name, whole in pairs:
        engine.w.data.chunk(2)[name == "b"].copy_(whole)
    engine.v = nn.Parameter(engine.w.t().contiguous(), requires_grad=False)


def derives_from_a_list(engine, pairs):
    for name, whole in pairs:
        engine.w.data.chunk(2)[name == "b"].copy_(whole)
    engine.v.data.fill_(engine.w.tolist()[0][0])


def fills_between_copies(engine, pairs):
    for name, whole in pairs:
        own = (engine.w if name == "a" else engine.v).data
        own[:2].copy_(whole) if name == "a" else own[3:].fill_(5)
        own.zero_()
        own[1:3].copy_(whole)


def uses_threads(engine, pairs):
    with ThreadPoolExecutor(1) as pool:
        copies = [pool.submit(engine.w.data.chunk(2)[n == "b"].copy_, own) for n, own in pairs]
    for copy in copies:
        copy.result()


def is_a_generator(engine, pairs):
    for name, whole in pairs:
        yield engine.w.data.chunk(2)[name == "b"].copy_(whole if name == "a" else -whole)


@pytest.mark.parametrize(
    "method",
    [
        concatenates,
        replaces_data,
        replaces_the_parameter,
        rounds_twice,
        derives_a_buffer,
        zeroes_first,
        looks_at_values,
        zeroes_all_first,
        overwrites_a_computed_weight,
        keeps_a_weight_for_its_scale,
        derives_in_inference_mode,
        derives_from_a_list,
        fills_between_copies,
        uses_threads,
        is_a_generator,
    ],
)
def test_an_odd_loader_gives_what_it_would_with_whole_tensors(tmp_path, method):
    full = {"a": torch.randn(2, 4), "b": torch.randn(2, 4)}
    save_file(full, path := tmp_path / "model.safetensors")
    ours, theirs = (type("Odd", (nn.Module,), {"load": method})() for _ in range(2))
    for engine in (ours, theirs):
        engine.w, engine.v = nn.Parameter(torch.ones(4, 4)), nn.Parameter(torch.ones(4, 4))
    sp.Transfer(full, ours.load, keep="*")
    same_state(ours, theirs)
    sp.load(path, ours.load, keep="*")
    list(theirs.load(full.items()) or ())
    same_state(ours, theirs)


def test_a_loader_is_traced_again_while_its_old_storage_lives():
    trainer, engine = (nn.Linear(2, 2, bias=False) for _ in range(2))

    def loader(pairs):
        for _, whole in pairs:
            engine.weight.data.copy_(whole)

    publisher = sp.Publisher(trainer, "127.0.0.1:0")
    with publisher, sp.Subscriber(loader, publisher.address) as subscriber:
        old = engine.weight.detach().zero_()
        engine.double().float()
        assert publisher.publish() == subscriber.pull()
    assert torch.equal(engine.weight, trainer.weight) and not old.any()


def test_a_weight_is_never_taken_without_its_scales(tmp_path):
    stored = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    save_file(stored, path := tmp_path / "model.safetensors")
    with pytest.raises(sp.ShardplanError, match="as float32 without 'weight_scale'"):
        sp.load(path, nn.Linear(2, 2, bias=False), strict=False)


def test_mistakes_with_a_checkpoint_are_named(tmp_path):
    save_file({"weight": torch.ones(3, 2)}, path := tmp_path / "model-00001-of-00002.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(bytes(4096))
    own = torch.zeros(2, 2)
    for where, dst, message in [
        (tmp_path, nn.Linear(2, 3, bias=False), "only 1 of the files model-N-of-00002"),
        (path, {"weight": torch.empty(3, 2, device="meta")}, "It has no memory"),
        (path, lambda pairs: None, r"No rank's dst takes any of \['weight'\]"),
        (path, lambda pairs: [own.copy_(whole + 1) for _, whole in pairs], "refuses 'weight'"),
    ]:
        with pytest.raises(sp.ShardplanError, match=message):
            sp.load(where, dst, strict=False)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_few_columns_load_within_the_limit(tmp_path):
    whole, own = torch.arange(2**24, dtype=torch.int32).view(4096, 4096), torch.ones(4096, 64).int()
    save_file({"w": whole}, path := tmp_path / "model.safetensors")

    def kibibytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    for _ in range(2):  # the first time loads code
        Path("/proc/self/clear_refs").write_text("5")
        before = kibibytes("VmRSS")
        sp.load(path, {"w": (own, ((0, 64), (4096, 128)))}, memory_limit="16MiB")
    assert kibibytes("VmHWM") - before < 16 * 1024 and torch.equal(own, whole[:, 64:128])


def into_padded_shards(rank):
    whole = torch.arange(20.0).view(5, 4)
    src = rows_of({"filled": whole, "padded": whole}, rank)
    own = {name: torch.full((2, 4), 7, dtype=torch.bfloat16) for name in ("filled", "padded")}

    def loader(pairs):
        for name, full in pairs:
            rows = full[2 * rank :][:2]
            if name == "padded" and len(rows) == 1:
                rows = nn.functional.pad(rows, (0, 0, 0, 1))
            own[name][: len(rows)].copy_(rows)
            own[name][len(rows) :].zero_()

    sp.Transfer(src, loader).run()
    due = nn.functional.pad(whole, (0, 0, 0, 11)).chunk(8)[rank].bfloat16()
    assert all(torch.equal(shard, due) for shard in own.values())


def between_tied_state_dicts(rank):
    ends = [
        distribute_tensor(torch.arange(24.0).view(3, 8) * scale, device_mesh((8,)), [Shard(dim)])
        for scale, dim in ((1, 0), (0, 1))
    ]
    transfer = sp.Transfer(*({"embed": own.detach(), "head": own.detach()} for own in ends))
    transfer.run()
    assert len(transfer.plan.tensors) == 1
    assert ends[1].to_local().flatten().tolist() == [rank, rank + 8, rank + 16]


@pytest.mark.parametrize("case", [into_padded_shards, between_tied_state_dicts])
def test_transfers(workers, case):
    workers.run(case)


def quantised(rank, block, dtype):
    shapes = {"a.weight": (300, 260), "stack.weight": (3, 130, 140), "norm.weight": (16,)}
    full = {n: torch.randn(s, generator=torch.manual_seed(0)).bfloat16() for n, s in shapes.items()}
    full["a.weight"][128:256, :128] = 0
    src = rows_of(full, rank, sp.Mesh((7,)))
    src["stack.weight"] = None, sp.Layout(shapes["stack.weight"], sp.Mesh((3,)), "C(2,50)")
    if rank < 3:
        src["stack.weight"] = full["stack.weight"].split(50, 2)[rank], src["stack.weight"][1]
    due = {"norm.weight": full["norm.weight"]}
    for name in ("a.weight", "stack.weight"):
        due[name], due[f"{name}_scale_inv"] = in_blocks(full[name], block, dtype)
    last = sp.Mesh([1], ranks=[7])
    dst = {n: (torch.zeros_like(own), sp.Layout(own.shape, last, "R")) for n, own in due.items()}
    quantize = {"*.weight": sp.BlockScaled(dtype, block)}
    transfer = sp.Transfer(src, dst if rank == 7 else None, quantize=quantize)
    transfer.run()
    for name, own in due.items() if rank == 7 else ():
        assert torch.equal(dst[name][0].float(), own.float()), name
    return transfer.plan.cost.total_bytes / (2 * sum(map(math.prod, shapes.values())))


@pytest.mark.parametrize(
    ("block", "dtype"), [((128, 128), torch.float8_e4m3fn), ((1, 96), torch.int8)]
)
def test_block_scales_are_those_of_the_whole_tensor(workers, block, dtype):
    assert workers.run(quantised, block, dtype)[0] <= 0.55


def test_bad_rules_are_refused():
    for arguments in [("bfloat16",), ("fp8", ()), ("fp8", (0, 128))]:
        with pytest.raises(sp.ShardplanError, match=r"cannot quantise|at least 1"):
            sp.BlockScaled(*arguments)
