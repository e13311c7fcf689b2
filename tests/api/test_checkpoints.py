"""`save`, `load` of other formats, `digest`, and the commands `convert` and `diff`.

Our files are read with safetensors and torch, and theirs are written by those.
"""

import hashlib
import json
import multiprocessing
import os
import pickle
import random
import resource
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import Phase, given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardplan as sp

from engines import in_blocks
from oracle import Side
from strategies import problems
from tiers import examples, full
from workers import PRELOADED, device_mesh, each, subgroup, to_numpy, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
FORMATS = ["safetensors", "dcp"]
both_formats = pytest.mark.parametrize("format", FORMATS)
FP8 = torch.float8_e4m3fn


def random_tensors(seed=0, **shapes):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def stored(folder):
    """A checkpoint's tensors and values, as safetensors or torch read them."""
    folder = Path(folder)
    if (folder / ".metadata").exists():
        dcp_to_torch_save(folder, file := folder.with_name(f"{folder.name}-{os.getpid()}.pt"))
        return torch.load(file)
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"].values() if index.exists() else None
    return {
        n: t for f in set(files or ["model.safetensors"]) for n, t in load_file(folder / f).items()
    }


def same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert to_numpy(found[name]).tobytes() == to_numpy(tensor).tobytes(), name


def like(tensors, dtype=None):
    return {n: torch.zeros(t.shape, dtype=dtype or t.dtype) for n, t in tensors.items()}


def saved_and_loaded(rank, problem, folder, format, limit):
    src, dst = (Side(problem["shape"], problem[side]) for side in ("src", "dst"))
    shards, whole = src.scatter(problem["dtype"])
    whole = to_torch(whole)
    held = {"w": (each(to_torch, shards[rank]), src.layout())} if rank in shards else {}
    sp.save(folder, held, format=format, memory_limit=limit, overwrite=True)
    same(found := stored(folder), {"w": whole.to(found["w"].dtype)})
    own = [to_torch(one.of(to_numpy(found["w"]))) for one in dst.shards if one.rank == rank]
    out = [torch.zeros_like(shard) for shard in own]
    if whole.numel():
        sp.load(folder, {"w": (out, dst.layout())} if own else {})
    same(dict(enumerate(out)), dict(enumerate(own)))
    return sp.digest(held), sp.digest(found), sp.digest(folder)


# Each run of a cyclic layout is a box, and so many boxes take most of a minute.
LARGE = problems(pending_target=False, least_bytes=2**18).filter(lambda one: "C(" not in str(one))


def is_exact(problem):
    return "avg" not in str(problem) and problem["dtype"] in (
        "float32",
        "int32",
        "bool",
        "float64",
        "int16",
        "uint8",
    )


@given(
    (problems(pending_target=False) | LARGE).filter(is_exact),
    st.sampled_from(FORMATS),
    st.sampled_from([None, "1MiB"]),
)
@examples(40, quick=6, phases=[Phase.generate])
def test_any_layout_is_saved_loaded_and_digested(workers, tmp_path, problem, format, limit):
    digests = workers.run(saved_and_loaded, problem, tmp_path / "out", format, limit)
    assert len({one["w"] for own in digests for one in own}) == 1


def spread(tensors, placement):
    mesh = device_mesh((8,))
    return {
        n: distribute_tensor(t, mesh, [placement], src_data_rank=None) for n, t in tensors.items()
    }


def bytes_in_files(rank, folder, format, holder):
    whole = random_tensors(a=(4096, 256), b=(999, 1000), c=(7,))
    src = {"rows": spread(whole, Shard(0)), "all": whole, "one": whole if rank == 3 else {}}[holder]
    written, real = [], os.pwrite
    with patch("os.pwrite", lambda *arguments: (written.append(real(*arguments)), written[-1])[1]):
        sp.save(folder, src, format=format, memory_limit="2MiB")
    same(stored(folder), whole)
    return sum(written) or os.path.getsize(f"{folder}/__{rank}_0.distcp")


@both_formats
@pytest.mark.parametrize("holder", ["rows", "all", "one"])
def test_ranks_write_each_byte_once_and_about_as_much(workers, tmp_path, format, holder):
    sizes = workers.run(bytes_in_files, tmp_path / "out", format, holder)
    assert sum(sizes) == pytest.approx(4 * (4096 * 256 + 999_000), rel=0.04)
    assert max(sizes) < 1.2 * sum(sizes) / 8


def rise_in_memory(rank, folder, format):
    def kibibytes(field):
        return int(Path("/proc/self/status").read_text().partition(field)[2].split()[1])

    group, layout = subgroup(0, 1), sp.Layout((8192, 2048), sp.Mesh([2]), "S(1)")
    if rank >= 2:
        return 0
    src = {"w": (torch.ones(8192, 1024), layout)}
    options = {"format": format, "quantize": {"w": sp.BlockScaled()}, "overwrite": True}
    sp.save(
        folder,
        {"w": (torch.ones(256, 128), sp.Layout((256, 256), layout.mesh, "S(1)"))},
        group,
        **options,
    )
    Path("/proc/self/clear_refs").write_text("5")
    before = kibibytes("VmRSS")
    sp.save(folder, src, group, memory_limit="16MiB", **options)
    return (kibibytes("VmHWM") - before) / 1024


@both_formats
def test_a_tensor_above_the_memory_limit(workers, tmp_path, format):
    assert max(workers.run(rise_in_memory, tmp_path / "out", format)) < 16


def quantized_and_widened(rank, folder, format):
    whole = random_tensors(w=(300, 520), stack=(3, 100, 64), norm=(8,))
    rules = {"w": sp.BlockScaled(block=(48, 100)), "stack": sp.BlockScaled("int8", (32, 16))}
    sp.save(folder, spread(whole, Shard(0)), format=format, quantize=rules, dtype="bf16")
    expected, wide = {"norm": whole["norm"].bfloat16()}, {"norm": whole["norm"].bfloat16()}
    for name, rule in rules.items():
        matrices = whole[name].view(-1, *whole[name].shape[-2:])
        parts = [in_blocks(one, rule.block, getattr(torch, rule.dtype)) for one in matrices]
        values, scales = (torch.stack(own).squeeze(0) for own in zip(*parts, strict=True))
        expected |= {name: values, f"{name}_scale_inv": scales}
        for dim, size in zip((-2, -1), rule.block, strict=True):
            scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
        wide[name] = (values.float() * scales).bfloat16()
    same(stored(folder), expected)
    found = sp.load(folder, spread(like(wide), Shard(-1)), memory_limit="64KiB")
    same({name: tensor.full_tensor() for name, tensor in found.items()}, wide)
    halves = {"even": torch.zeros(150, 520), "odd": torch.zeros(150, 520)}
    joined = sp.converted(halves, lambda t: {"w": torch.stack([*t.values()], 1).flatten(0, 1)})
    sp.load(folder, joined, strict=False)
    assert torch.equal(halves["odd"].bfloat16(), wide["w"][1::2])


@both_formats
def test_quantised_on_the_way_out_and_scaled_on_the_way_in(workers, tmp_path, format):
    workers.run(quantized_and_widened, tmp_path / "out", format)


def test_the_block_of_a_foreign_checkpoint(tmp_path):
    def loaded(rows, grid):
        scales = torch.arange(1.0, grid + 1).view(grid, 1)
        save_file(
            {"w": torch.ones(rows, 2).to(FP8), "w_scale_inv": scales}, tmp_path / "a.safetensors"
        )
        return sp.load(tmp_path, {"w": torch.zeros(rows, 2)})["w"][:, 0]

    assert torch.equal(loaded(576, 5), torch.arange(576) // 128 + 1.0)
    with pytest.raises(sp.ShardplanError, match="does not tell the size of a block"):
        loaded(96, 2)
    (tmp_path / "config.json").write_text(
        '{"quantization_config": {"weight_block_size": [64, 64]}}'
    )
    assert torch.equal(loaded(96, 2), torch.arange(96) // 64 + 1.0)


def job(mesh, steps, rate):
    torch.manual_seed(steps)
    model = fully_shard(nn.Linear(4, 6), mesh=mesh)
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=rate), "n": steps}
    return train(state, steps)


def train(state, steps):
    for _ in range(steps):
        state["model"](torch.arange(8.0).view(2, 4)).square().sum().backward()
        state["optim"].step()
        state["optim"].zero_grad()
    return state


def as_torch_has_it(state):
    return dict(
        zip(state, (*get_state_dict(state["model"], state["optim"]), state["n"]), strict=True)
    )


def a_job_resumes(rank, folder, writer):
    old, three, group = job(device_mesh((8,)), 3, 0.1), device_mesh((3,)), subgroup(0, 1, 2)
    if writer == "torch":
        dcp.save(as_torch_has_it(old), checkpoint_id=folder)
    else:
        sp.save(folder, old, format=writer)
    if writer == "dcp":
        theirs = as_torch_has_it(job(device_mesh((8,)), 1, 0.5))
        dcp.load(theirs, checkpoint_id=folder)
        assert sp.digest(theirs) == sp.digest(old)
        assert stored(folder)["optim"]["param_groups"][0]["params"] == ["weight", "bias"]
    expected = train(old, 1)["model"].weight.full_tensor()
    if rank < 3:
        new = sp.load(folder, job(three, 0, 0.5), group)
        assert new["n"] == 3
        torch.testing.assert_close(train(new, 1)["model"].weight.full_tensor(), expected)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("writer", ["torch", *FORMATS])
def test_a_job_resumes_on_other_ranks_with_a_fresh_optimizer(workers, tmp_path, writer):
    workers.run(a_job_resumes, tmp_path / "out", writer)


def test_an_optimizer_that_torch_saved_by_position(tmp_path):
    def new(steps):
        torch.manual_seed(steps)
        model = nn.Linear(4, 6)
        return train({"model": model, "optim": torch.optim.Adam(model.parameters())}, steps)

    dcp.save(old := new(2), checkpoint_id=tmp_path)
    resumed = sp.load(tmp_path, new(0))
    assert torch.equal(train(resumed, 1)["model"].weight, train(old, 1)["model"].weight)


def what_torch_writes(rank, folder, how):
    whole = random_tensors(rows=(5, 6), cube=(16, 3, 2), flat=(9,))
    src = spread(whole, Shard(0))
    options = {"checkpoint_id": folder, "use_collectives": how != "without collectives"}
    if how == "safetensors":
        options = {
            "storage_writer": dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
        }
    else:
        whole["turned"] = src["turned"] = whole["cube"].permute(2, 0, 1)
    dcp.save(src, **options)
    dist.barrier()
    found = sp.load(folder, spread(like(whole), Shard(-1)))
    same({name: tensor.full_tensor() for name, tensor in found.items()}, whole)
    flat = sp.converted(folder, lambda t: {"all": torch.cat([t[n].flatten() for n in whole])})
    same(sp.load(flat, like(expected := flat.convert(whole))), expected)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("how", ["as usual", "without collectives", "safetensors"])
def test_what_torch_writes_is_read(workers, tmp_path, how):
    workers.run(what_torch_writes, tmp_path / "out", how)


def bytes_read(rank, folder):
    whole = random_tensors(w=(2048, 1024))
    sp.save(folder, whole)
    dst, read, real = spread(like(whole), Replicate()), [], os.preadv
    with patch("os.preadv", lambda *arguments: (read.append(real(*arguments)), read[-1])[1]):
        sp.load(folder, dst)
    assert torch.equal(dst["w"].to_local(), whole["w"])
    return sum(read)


def test_what_ranks_of_a_host_share_is_read_once(workers, tmp_path):
    assert workers.run(bytes_read, tmp_path / "out") == [2**20] * 8


def a_path_for_each_rank(rank, folder):
    for number in range(2):
        sp.save(folder / str(number), version(number, 2**17))
    assert version_in(folder / str(rank % 2), 2**17) == rank % 2


def test_ranks_share_nothing_of_different_files(workers, tmp_path):
    workers.run(a_path_for_each_rank, tmp_path)


def refusals_on_all_ranks(rank, folder):
    with pytest.raises(sp.ShardplanError, match="hold different values"):
        sp.save(folder / "out", {"rng": torch.Generator().manual_seed(rank).get_state()})
    with pytest.raises(sp.ShardplanError, match="must share a file system"):
        sp.save(folder / f"host{rank // 4}", {"w": torch.ones(2)})
    with pytest.raises(sp.ShardplanError, match="hold different values"):
        sp.save(folder / "out", spread({"w": torch.full((2,), 1.0 * rank)}, Replicate()))
    with pytest.raises(sp.ShardplanError, match="on the meta device"):
        sp.save(folder / "out", nn.Linear(2, 2, device="meta"))
    with pytest.raises(sp.ShardplanError, match="disagree on the dtype"):
        sp.save(folder / "out", {"w": torch.ones(2)}, dtype="bf16" if rank else None)
    dist.barrier()
    assert not list(folder.iterdir())


def test_a_refused_save_leaves_nothing(workers, tmp_path):
    workers.run(refusals_on_all_ranks, tmp_path)


def on_a_device(place, folder, format):
    whole, mesh = random_tensors(w=(512, 256)), sp.Mesh([4])
    shard = whole["w"].chunk(4, 1)[place.rank].to(place.kind)
    src = {"w": (shard, sp.Layout((512, 256), mesh, "S(1)")), "lr": 0.5}
    sp.save(folder, src, place.group, format=format, dtype="bf16")
    dst = {"w": torch.zeros(512, 256, device=place.kind), "lr": 0}
    sp.load(folder, dst, place.group)
    assert torch.equal(dst["w"].cpu(), whole["w"].bfloat16().float()) and dst["lr"] == 0.5
    assert sp.digest(src, place.group, dtype="bf16") == sp.digest(folder, place.group)


@both_formats
def test_on_a_device(any_device_ranks, tmp_path, format):
    any_device_ranks.run(on_a_device, tmp_path / "out", format)


VERSIONS = {
    "one file": {},
    "shards": {"max_file_size": 100},
    "other shards": {"max_file_size": 200},
    "dcp": {"format": "dcp"},
}


def version(number, size=20):
    return {name: torch.full((size,), float(number)) for name in "abc"}


def version_in(folder, size=20):
    values = torch.cat(list(sp.load(folder, like(version(0, size))).values())).unique()
    assert len(values) == 1
    return int(values)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("new", VERSIONS)
@pytest.mark.parametrize("old", [None, *VERSIONS])
def test_a_save_may_stop_before_any_change_to_the_folder(tmp_path, old, new):
    """Stop at the first rename or removal, then at the second, and so on, with no clean-up."""
    is_done, steps = False, 0
    while not is_done:
        folder, left = tmp_path / str(steps), iter(range(steps := steps + 1))
        if old:
            sp.save(folder, version(1), **VERSIONS[old])
        folder.mkdir(exist_ok=True)
        (folder / "notes.txt").write_text("mine")

        def stopping(real, left=left):
            def call(*arguments, **options):
                if next(left, None) is None:
                    raise Killed
                return real(*arguments, **options)

            return call

        changes = {name: stopping(getattr(os, name)) for name in ("replace", "unlink", "rmdir")}
        try:
            with patch.multiple(os, **changes):
                sp.save(folder, version(2), overwrite=True, **VERSIONS[new])
            is_done = True
        except Killed:
            pass
        try:
            assert version_in(folder) in ((2,) if is_done else (1, 2))
            has_one = True
        except sp.ShardplanError:
            assert not (old or is_done)
            has_one = False
        sp.save(folder, version(3), overwrite=has_one, **VERSIONS[new])
        assert version_in(folder) == 3 and (folder / "notes.txt").read_text() == "mine"
        assert (
            len(os.listdir(folder))
            == {"one file": 2, "shards": 5, "other shards": 4, "dcp": 3}[new]
        )


def keep_saving(folder, first, saved):
    for number in range(first, first + 10**4):
        options = random.Random(number).choice(list(VERSIONS.values()))
        options = {key: one * 2**12 if type(one) is int else one for key, one in options.items()}
        sp.save(folder, version(number, 20 * 2**12), overwrite=True, **options)
        saved.value = number


@pytest.mark.parametrize("kills", [3, full(100)])
def test_saves_that_are_killed_lose_nothing(tmp_path, kills):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(PRELOADED)
    saved = context.RawValue("i", 0)
    for _ in range(kills):
        first = saved.value + 2
        process = context.Process(target=keep_saving, args=(tmp_path, first, saved))
        process.start()
        deadline = time.monotonic() + 60
        while saved.value < first and process.is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05))
        assert process.is_alive()
        process.kill()
        process.join()
        assert version_in(tmp_path, 20 * 2**12) in (saved.value, saved.value + 1)


def with_a_full_disk(rank, folder, format):
    sp.save(folder, version(1), format=format)
    before, limits = sorted(os.listdir(folder)), resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**12 if rank == 5 else limits[0], limits[1]))
    try:
        with pytest.raises(sp.ShardplanError, match=r"rank 5.*cannot be written \(File too large"):
            sp.save(folder, version(2, 2**18), format=format, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    dist.barrier()
    assert version_in(folder) == 1 and sorted(os.listdir(folder)) == before


@both_formats
def test_a_failed_write_keeps_the_old_checkpoint(workers, tmp_path, format):
    workers.run(with_a_full_disk, tmp_path / "out", format)


def test_nothing_is_replaced_unasked_and_other_files_never(tmp_path):
    sp.save(tmp_path, version(1), max_file_size=100)
    save_file(version(7), tmp_path / "adapter_model.safetensors")
    sp.save(tmp_path, tmp_path, overwrite=True)
    assert version_in(tmp_path) == 1
    with pytest.raises(sp.ShardplanError, match="has a checkpoint"):
        sp.save(tmp_path, version(2), format="dcp")
    sp.save(tmp_path, tmp_path, format="dcp", overwrite=True)
    sp.save(tmp_path / "alone.safetensors", version(3), max_file_size=1)
    assert [version_in(tmp_path / name) for name in ("", "alone.safetensors")] == [1, 3]
    assert version_in(tmp_path / "adapter_model.safetensors") == 7


@both_formats
def test_ties_empty_tensors_and_odd_dtypes(tmp_path, format):
    src = {"bool": torch.tensor([True]), "empty": torch.ones(0, 3), "scalar": torch.tensor(2.5)}
    src |= {"fp8": torch.ones(3).to(FP8), "long": torch.arange(3), "w": torch.rand(2000)}
    sp.save(tmp_path / "out", src := src | {"tied": src["w"]}, format=format)
    same(stored(tmp_path / "out"), src)
    same(sp.load(tmp_path / "out", like(src)), src)


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_runs_and_what_is_unwanted_may_be_odd(tmp_path):
    odd = {"object": RunsCode(tmp_path / "ran"), "bits": torch.zeros(2, dtype=torch.int16)}
    dcp.save(version(1) | odd, checkpoint_id=tmp_path)
    path = tmp_path / ".metadata"
    path.write_bytes(path.read_bytes().replace(b"int16", b"bits8"))
    assert sp.load(tmp_path, {"a": torch.zeros(20)}, strict=False)["a"][0] == 1
    for name, message in (("object", "code would have to be run"), ("bits", "is bits8")):
        with pytest.raises(sp.ShardplanError, match=message):
            sp.load(tmp_path, {name: torch.zeros(2)}, strict=False)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(odd["object"]))
    with pytest.raises(sp.ShardplanError, match=r"\.metadata.*it holds \w+\.mkdir"):
        version_in(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (".metadata", lambda data: data[:-40], r"\.metadata' cannot be read as DCP's metadata"),
        (".metadata", lambda data: b"text", r"\.metadata' cannot be read as DCP's metadata"),
        (".metadata", None, "its save did not finish"),
        ("__0_0.distcp", lambda data: data[:-40], r"__0_0\.distcp'.*ends too early"),
        (
            "__0_0.distcp",
            lambda data: data[:-1800] + bytes(1800),
            r"__0_0\.distcp'.*not a zip file",
        ),
        ("__0_0.distcp", None, r"__0_0\.distcp'.*No such file"),
    ],
)
def test_a_damaged_dcp_is_refused_before_anything_is_written(tmp_path, file, damage, message):
    dcp.save(version(1), checkpoint_id=tmp_path)
    path, dst = tmp_path / file, version(0)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(sp.ShardplanError, match=message):
        sp.load(tmp_path, dst)
    same(dst, version(0))


def by_the_docs(tensor):
    """The digest as docs/reference/checkpoints.md defines it, in Python's own integers."""
    data, width = to_numpy(tensor).tobytes(), min(tensor.element_size(), 8)
    words = [data[at : at + width] for at in range(0, len(data), width)]
    sums = []
    for a, b in (
        (0x9E3779B97F4A7C15, 0xD1342543DE82EF95),
        (0xC2B2AE3D27D4EB4F, 0xA0761D6478BD642F),
    ):
        total = 0
        for place, word in enumerate(words, 1):
            x = (place * a + int.from_bytes(word, "little", signed=True) * b) % 2**64
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
            total += x ^ x >> 31
        sums.append(total % 2**64)
    dtype, shape = str(tensor.dtype).removeprefix("torch."), ",".join(map(str, tensor.shape))
    return hashlib.sha256(f"{dtype} {shape} {sums[0]} {sums[1]}".encode()).hexdigest()[:32]


def test_a_digest_follows_its_definition_and_never_changes():
    w = random_tensors(w=(40, 1000))["w"]
    tensors = {"large": w.t(), "narrow": w[:2].bfloat16(), "complex": w[0].cdouble() * 1j}
    tensors |= {
        "bool": w[0] > 0,
        "scalar": w[0, 0],
        "empty": w[:0],
        "zero": torch.tensor([-0.0, 0]),
    }
    assert sp.digest(tensors) == {name: by_the_docs(tensor) for name, tensor in tensors.items()}
    assert sp.digest({"w": torch.arange(6).view(2, 3), "lr": 0.5}) == {
        "w": "4de61ccaaf49e2c091f3fe6d3b930a19",
        "lr": "dc8f994d54750376a542a795ddec9b06",
    }


def test_convert_casts_picks_and_goes_through_a_function(command, monkeypatch):
    tensors = random_tensors(a=(3, 4), b=(5,))
    dcp.save({"model": tensors, "step": 7, "other": torch.ones(1)}, checkpoint_id="saved")
    Path("rules_of_a_test.py").write_text(
        "def turn(t):\n    return t | {'model.a': t['model.a'].t()}\n"
    )
    monkeypatch.setattr(sys, "path", [*sys.path])
    line = "convert saved out --dtype bf16 --tensor 'model.*' --through rules_of_a_test:turn"
    assert command(line)[:2] == (0, "Wrote 2 tensors, 34 B, to out.\n")
    same(
        stored("out"), {"model.a": tensors["a"].t().bfloat16(), "model.b": tensors["b"].bfloat16()}
    )
    for bad, message in (
        (line, "has a checkpoint"),
        (f"{line}s --overwrite", "cannot be imported"),
    ):
        status, _, errors = command(bad)
        assert status == 2 and message in errors
    assert command("convert saved all")[0] == command("convert all back --format dcp")[0] == 0
    assert command("diff back back")[0] == 0
    assert command("diff saved back")[:2] == (0, "Differences in 0 of 4 names.\n")


def test_diff_names_each_kind_of_difference(command):
    w = torch.arange(4.0)
    first = {"gone": w, "shape": w, "dtype": w, "values": w, "nan": w / 0, "same": w / 0, "lr": 1}
    second = {"shape": w[:2], "dtype": w.half(), "values": w.clamp(1.5), "nan": w, "same": w / 0}
    sp.save("a", first, format="dcp")
    sp.save("b", second | {"lr": 2, "new": w})
    status, output, _ = command("diff a b")
    assert status == 1 and sorted(output.splitlines()) == [
        "Differences in 7 of 8 names.",
        "dtype: dtype float32 against float16, and equal values",
        "gone: only in a",
        "lr: plain value 1 against 2",
        "nan: 4 of 4 elements differ, by up to inf",
        "new: only in b",
        "shape: shape (4,) against (2,)",
        "values: 2 of 4 elements differ, by up to 1.5",
    ]
    found = {one["name"]: one for one in json.loads(command("diff a b --json")[1])["differences"]}
    assert (found["values"]["largest"], found["nan"]["largest"]) == (1.5, None)
