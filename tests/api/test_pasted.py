"""Layouts, shapes, dtypes and meshes as other tools print them, and as people type them."""

import importlib.metadata
import json
import math
import random
import re
import shlex
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import shardplan as sp
from shardplan import study

from tiers import examples

SPEC = (
    "DTensorSpec(mesh=DeviceMesh((dp=2, tp=2), 'cpu', stride=(2, 1)), placements=(Shard(dim=0), "
    "Partial(sum)), tensor_meta=TensorMeta(shape=torch.Size([12, 4]), stride=(4, 1), "
    "dtype=torch.bfloat16), shard_order=(ShardOrderEntry(tensor_dim=0, mesh_dims=(0,)),), "
    "use_strided_shard_as_shard_order=False)"
)
XY = sp.Mesh((2, 2), ("x", "y"))


def shards(layout):
    """Each rank's shard of the tensor that counts from 0."""
    whole = sp.Layout(layout.shape, sp.Mesh((1,)), "R")
    full = np.arange(math.prod(layout.shape)).reshape(layout.shape)
    moved = sp.simulate(sp.plan(whole, layout, "int64"), {0: full})
    return {rank: moved[rank].tolist() for rank in layout.ranks}


def ends(command, line):
    status, out, error = command(f"plan --json {line}")
    assert status == 0, error
    (tensor,) = sp.Plan.from_json(out).tensors
    return tensor.source, tensor.target, error


def test_shardings_that_jax_and_xla_print_give_their_own_slices():
    script = Path(__file__).parents[1] / "jax_shardings.py"
    for sample in json.loads(subprocess.check_output([sys.executable, script], timeout=120)):
        full = np.arange(math.prod(sample["shape"])).reshape(sample["shape"])
        expected = {
            int(device): full[tuple(slice(*ends) for ends in box)].tolist()
            for device, box in sample["boxes"].items()
        }
        for layout, texts in {sp.Layout(*texts): texts for texts in sample["texts"]}.items():
            assert shards(layout) == expected, texts


def printed_by_torch(rank, seed):
    """Random DTensors: how torch prints each, and this rank's shard."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.utils._debug_mode import DebugMode

    cube = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    meshes = [cube, cube["pp", "tp"], cube["dp"], init_device_mesh("cpu", (4, 2))]
    rng, samples = random.Random(seed), []
    for _ in range(16):
        mesh, shape = rng.choice(meshes), rng.choices([5, 8, 16, 19], k=2)
        placements = rng.choices([Shard(0), Shard(0), Shard(1), Replicate()], k=mesh.ndim)
        full = torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
        if mesh.ndim == 2 and shape[0] == 16:  # as FSDP2 lays a tensor-parallel weight
            inner = distribute_tensor(full, mesh, [Replicate(), Shard(0)], src_data_rank=None)
            local = inner.to_local().chunk(mesh.size(0))[mesh.get_local_rank(0)]
            x = DTensor.from_local(local, mesh, [_StridedShard(0, split_factor=2), Shard(0)])
        else:
            x = distribute_tensor(full, mesh, placements, src_data_rank=None)
        with DebugMode(record_ids=rng.random() < 0.5) as mode:
            x.neg()
        short = re.search(r"neg\S*\((dt.*?)\)(?: +->|$)", mode.debug_string(), re.M)[1]
        texts = [
            (None, None, repr(x._spec)),
            (None, repr(mesh), str(x._spec)),
            (None, repr(mesh), short),
            (repr(x.shape), repr(mesh), repr(x.placements)),
        ]
        samples.append((texts, 0 in mesh.mesh, x.to_local().tolist()))
    return samples


def test_dtensors_that_torch_prints_give_its_own_shards(workers):
    for by_rank in zip(*workers.run(printed_by_torch, 0), strict=True):
        expected = {rank: local for rank, (_, is_first, local) in enumerate(by_rank) if is_first}
        for texts in by_rank[0][0]:
            assert shards(sp.Layout(*texts)) == expected, texts


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("dp=4,tp=2", sp.Mesh((4, 2), ("dp", "tp"))),
        (" dp = 4  tp:2 ", sp.Mesh((4, 2), ("dp", "tp"))),
        ("{'x': 2, 'y': 2}", XY),
        ("x=2,y=2", XY),
        ("4x2", sp.Mesh((4, 2))),
        ("DM(4, 2)", sp.Mesh((4, 2))),
        ("DeviceMesh((pp=2), 'cuda', stride=(4,))", sp.Mesh((2,), ("pp",), [0, 4])),
        (
            "DeviceMesh((f=4), 'cpu', stride=((4, 1),), Mesh: [2, 3, 6, 7])",
            sp.Mesh((4,), ("f",), [2, 3, 6, 7]),
        ),
        ("DeviceMesh((a=2, b=1), 'cpu', stride=(1, ()))", sp.Mesh((2, 1), ("a", "b"))),
        ("DeviceMesh((1, 2, 1), 'cpu', stride=((), 4, ()))", sp.Mesh((1, 2, 1), None, [0, 4])),
        ("DeviceMesh((a=1), 'cpu', stride=((),))", sp.Mesh((1,), ("a",))),
        ("DeviceMesh('cuda', [[0, 1], [2, 3]], mesh_dim_names=('x', 'y'))", XY),
        ("Mesh(device_ids=array([[0, 1],\n [2, 3]]), axis_names=('x', 'y'))", XY),
        ("Mesh((2,), names=('a',), ranks=[5, 3])", sp.Mesh((2,), ("a",), [5, 3])),
    ],
)
def test_meshes(text, meant):
    assert sp.Mesh(text) == meant


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("s(0),r", "S(0),R"),
        ("S0,S1", "S(0),S(1)"),
        ("RS-1", "R,S(1)"),
        ("s1s0", "S(1),S(0)"),
        ("shard(dim=1), replicate()", "S(1),R"),
        ("P(y, None)", "R,S(0)"),
        ("P(('y', 'x'),)", "S(0)[1],S(0)[0]"),
        ("P()", "R,R"),
        ("P('x', unreduced={'y'})", "S(0),P"),
        ("float32[8@x,8]{U:y}", "S(0),P"),
        ("{devices=[2,1,2]<=[4] last_tile_dims={unreduced}}", "S(0),P"),
        ("P('max'),P(max)", "P(max),P(max)"),
        ("Spec(unknown dtypeunknown shape(S(0)R))", "S(0),R"),
        (SPEC.replace("Partial(sum)", "Shard(dim=0)").replace("(0,)", "(1, 0)"), "S(0)[1],S(0)[0]"),
    ],
)
def test_spellings(text, meant):
    assert sp.Layout((8, 8), XY, text) == sp.Layout((8, 8), XY, meant)


def test_a_type_with_no_sharding_warns():
    with pytest.warns(UserWarning, match="shows only Explicit axes"):
        assert sp.Layout(None, XY, "float32[8,8]") == sp.Layout((8, 8), XY, "R,R")


def test_printed_ranks_can_be_pasted(command):
    source, _, _ = ends(command, "--shape 8 --mesh 5 --src-ranks 1,4..10,0 --src S0 --dst R")
    assert source.layout.ranks == (1, 4, 7, 10, 0)


def test_uneven_tiles_are_rounded_up_once_as_in_xla():
    for text in ("P(('x', 'y'))", "{devices=[4]<=[4]}"):
        assert shards(sp.Layout((10,), XY, text)) == {
            0: [0, 1, 2],
            1: [3, 4, 5],
            2: [6, 7, 8],
            3: [9],
        }


def test_every_dtype_as_torch_and_numpy_print_it():
    layout = sp.Layout((4,), XY, "R,R")
    printed = {"pred": "bool", "s32": "int32", "<class 'jax.numpy.bfloat16'>": "bfloat16"}
    printed |= {repr(np.dtype("int16")): "int16", "dtype(bfloat16)": "bfloat16"}
    for dtype in torch._C._get_all_dtypes():
        if "bits" not in str(dtype):
            printed[dtype.abbr] = str(dtype).removeprefix("torch.")
    for text, name in printed.items():
        if text not in ("i8", "u8"):
            assert sp.plan(layout, layout, text).tensors[0].source.dtype == name


@pytest.mark.parametrize(("short", "name"), [("i8", "int8"), ("u8", "uint8")])
def test_i8_and_u8_are_read_only_where_numbers_count_bits(command, short, name):
    layout = sp.Layout((4,), XY, "R,R")
    for dtype in (short, ("int32", short), f"np.dtype('{short}')", ("int32", "float")):
        with pytest.raises(sp.ShardplanError, match="NumPy"):
            sp.plan(layout, layout, dtype)
    assert command(f"plan --shape 4 --mesh 2 --src S0 --dst R --dtype {short}")[0] == 2
    for text in ("Spec({}[4](S(0)))", "dt: {}[4]| S(0)", "{}[4@x]", "a = {}[4] {{replicated}}"):
        assert ends(command, f"--mesh x=2 --src '{text.format(short)}' --dst R")[0].dtype == name
    assert ends(command, f"--shape {short}[4] --mesh 2 --src S0 --dst R")[1].dtype == name


def test_a_spec_supplies_what_is_not_given(command):
    source, target, _ = ends(command, f"--src {shlex.quote(SPEC)} --dst RR")
    assert source.layout == sp.Layout((12, 4), sp.Mesh((2, 2), ("dp", "tp")), "S(0),P")
    assert (target.layout.mesh, target.dtype) == (source.layout.mesh, "bfloat16")
    line = f"--src RR --dst {shlex.quote(SPEC)} --shape 6x2 --dtype f16 --src-ranks 4-7"
    source, target, _ = ends(command, line)
    assert (target.layout.shape, target.dtype) == ((6, 2), "float16")
    assert source.layout.mesh == target.layout.mesh == sp.Mesh((2, 2), ("dp", "tp"), range(4, 8))

    src = sp.Layout(None, None, SPEC)
    dst = sp.Layout(src.shape, src.mesh, "RR")
    assert sp.plan(src, dst).tensors[0].target.dtype == "bfloat16"
    assert sp.plan_many({"w": (src, dst)}).tensors[0].target.dtype == "bfloat16"
    assert (
        sp.plan(sp.Layout(src.shape, src.mesh, "S(0),P"), dst).tensors[0].target.dtype == "float32"
    )


def test_two_shardings_share_a_mesh_where_they_can(command):
    first = "x.1 = bf16[8,8]{1,0} parameter(0), sharding={devices=[4,1]<=[4]}, metadata={a=b}"
    source, target, error = ends(command, f"--src '{first}' --dst '{{devices=[2,2]<=[2,2]T(1,0)}}'")
    assert source.layout == sp.Layout((8, 8), sp.Mesh((2, 2)), "S(0),S(0)") and not error
    assert target.layout == sp.Layout((8, 8), sp.Mesh((2, 2)), "S(1),S(0)")
    _, target, error = ends(command, f"--src '%{first}' --dst '{{maximal device=6}}'")
    assert target.layout.ranks == (6,) and "one device's tile" in error


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("--mesh 2,2 --src S0,R --dst 'P()'", "R,R"),
        ("--mesh x=4 --src \"P('x')\" --dst 'P()'", "R"),
        ("--src '{devices=[4]<=[4]}' --dst 'P()'", "R"),
        ("--mesh 4 --src S0 --dst 'PartitionSpec()'", "R"),
        ("--mesh x=4 --src \"P('x')\" --dst P", "P(sum)"),
        ("--mesh 4 --src S0 --dst 'Partial()'", "P(sum)"),
    ],
)
def test_empty_p(command, line, meant):
    _, target, error = ends(command, f"--shape 8 {line}")
    assert str(target.layout) == meant and not error


@pytest.mark.parametrize(("mesh", "text"), [("4", "P()"), ("4", "p( )"), ("2,2", "P(),R")])
def test_an_ambiguous_empty_p_is_refused(command, mesh, text):
    with pytest.raises(sp.ShardplanError, match=r"write P\(sum\) or R"):
        sp.Layout((8,), mesh, text)
    save_file({"w": np.zeros(8, "f4")}, "m.safetensors")
    for line in (f"plan --shape 8 --src '{text}'", "job m.safetensors -o j.toml"):
        status, _, error = command(f"{line} --mesh {mesh} --dst '{text}'")
        assert status == 2 and "write P(sum) or R" in error and not Path("j.toml").exists()


@pytest.mark.parametrize("placements", ["P()", ["P()"]])
def test_job_files_keep_the_meaning_of_ambiguous_spellings(command, placements):
    src = {"mesh": "x=2", "placements": placements, "dtype": "u8"}
    job = {"dtype": "i8", "tensors": [{"name": "w", "shape": [4], "src": src, "dst": "R"}]}
    Path("job.json").write_text(json.dumps(job))
    with pytest.warns(UserWarning, match="partial sum"):
        loaded = sp.Job.load("job.json")
    assert str(loaded.tensors["w"][0]) == "P(sum)" and loaded.dtype == {"w": ("uint8", "int8")}
    assert command("plan job.json")[0] == 0


def test_a_job_takes_pasted_text(tmp_path):
    (tmp_path / "job.toml").write_text(f"""
        memory_limit = "1G"
        meshes.serve = {{ shape = "tp=2", ranks = "4-5" }}
        meshes.line = "x=4"
        [[tensors]]
        name = "a"
        src = "{SPEC}"
        dst = {{ mesh = "serve", placements = "s1" }}
        [[tensors]]
        name = "b"
        shape = "torch.Size([8])"
        src = {{ mesh = "line", placements = "P()" }}
        dst = "P('x',)"
    """)
    train, line = sp.Mesh((2, 2), ("dp", "tp")), sp.Mesh((4,), ("x",))
    serve = sp.Mesh((2,), ("tp",), [4, 5])
    assert sp.Job.load(tmp_path / "job.toml") == sp.Job(
        {
            "a": (sp.Layout((12, 4), train, "S(0),P"), sp.Layout((12, 4), serve, "S(1)")),
            "b": (sp.Layout((8,), line, "R"), sp.Layout((8,), line, "S(0)")),
        },
        {"a": ("bfloat16", "bfloat16"), "b": ("float32", "float32")},
        memory_limit=2**30,
    )


@pytest.mark.parametrize(("text", "count"), [("1G", 2**30), ("512m", 2**29), ("1GB", 10**9)])
def test_sizes(text, count):
    layout = sp.Layout((4,), XY, "R,R")
    assert sp.plan(layout, layout, memory_limit=text).memory_limit == count


@pytest.mark.parametrize(
    ("mesh", "text", "message"),
    [
        ("2,2", "P('x')", "name its axes, like x=2,y=2"),
        ("data=4", "P('dta')", "did you mean data"),
        ("x=4", "P('x', 'x')", "uses the axis 'x' twice"),
        ("x=4", "P(None, None, 'x')", "has 3 entries"),
        ("x=4", "P(UNCONSTRAINED, 'x')", "for XLA to choose"),
        ("x=4", "P('x', 3)", "cannot be read"),
        ("4", "P(mean)", "one of sum, avg"),
        ("4", "{devices=[2,2]<=[8]}", "4 tiles and 8 devices"),
        ("4", "{devices=[2,4]<=[8]}", "uses device 7"),
        ("4", "{devices=[2,1]0,0}", "lists a device twice"),
        ("4", "{devices=[4]<=[4]}", "tiles 1 dims"),
        ("4", "{devices=[2,2]<=[2,2]T(0,2)}", "not a permutation"),
        ("4", "{manual}", "outside shard_map"),
        ("x=4", "float32[2,8]{V:x}", "outside shard_map"),
        (None, "NamedSharding(mesh=Mesh('x': 4, axis_types=(Manual,)), spec=P())", "shard_map"),
        ("4", "t = (f32[8], f32[8]) tuple(), sharding={{replicated}, {replicated}}", "of a tuple"),
        (None, "{replicated}", "mesh is missing"),
        ("dp=4,2", "R,R", "give every axis a name"),
        ("dp=2,dp=2", "R,R", "distinct"),
        ("DeviceMesh((f=4), 'cpu', stride=((4, 1),))", "R", "does not determine its ranks"),
    ],
)
def test_mistakes_are_named(mesh, text, message):
    with pytest.raises(sp.ShardplanError, match=message):
        sp.Layout((8, 8), mesh, text)


WHOLE = [
    SPEC,
    "NamedSharding(mesh=Mesh('x': 2, 'y': 2, axis_types=(Auto, Auto)), spec=P(('y', 'x'), None))",
    "{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dims={replicated}}",
    "{devices=[2,2]3,1,2,0}",
    "DTensor(device_mesh=DeviceMesh('cuda', [[0, 1], [2, 3]]), placements=(Shard(dim=0), R))",
]


@examples(300)
@given(
    st.sampled_from(WHOLE),
    st.integers(0, 200),
    st.integers(0, 6),
    st.text("09,()[]' -", max_size=2),
)
def test_damaged_text_raises_only_our_errors(text, place, length, instead):
    place %= len(text)
    with suppress(sp.ShardplanError), warnings.catch_warnings(action="ignore"):
        sp.Layout((8, 8), None, text[:place] + instead + text[place + length :])


def test_version(command):
    assert command("--version") == (0, f"shardplan {importlib.metadata.version('shardplan')}\n", "")


@pytest.mark.parametrize("name", ["x.png", "x.PDF", "x.yaml", "x.safetensors"])
def test_no_file_is_written_under_the_suffix_of_another_format(command, name):
    move, layout = "--shape 8 --mesh 2 --src S0 --dst R", sp.Layout((4,), XY, "R,R")
    Path(name).write_text("old")
    lines = [f"{verb} {move} -o" for verb in ("plan", "show", "run")]
    lines += [f"{verb} {move} -o new.svg --trace" for verb in ("plan", "show")]
    for line in (*lines, "calibrate --force -o"):
        status, _, error = command(f"{line} {name}")
        assert status == 2 and "end it in" in error
    plan = sp.plan(layout, layout)
    for save in (sp.Topology().save, partial(study.trace, plan), partial(study.draw, plan)):
        with pytest.raises(sp.ShardplanError, match="end it in"):
            save(name)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "old"}


def test_files_of_other_formats_are_told_what_to_do(command):
    move = "--shape 8 --mesh 2 --src S0 --dst R"
    Path("job.yaml").write_text("tensors:\n  - name: a\n")
    for line in ("plan job.yaml", f"plan {move} --topology job.yaml"):
        assert "is YAML, which shardplan does not read; write the same keys" in command(line)[2]
    Path("t.toml").write_text("intra = { bandwidth = true, latency = 0 }")
    status, _, error = command(f"plan {move} --topology t.toml")
    assert status == 2 and "'intra.bandwidth', which is true; write a number, in bytes" in error
    with pytest.raises(sp.ShardplanError, match="must be a number"):
        sp.Link(True, 0)


def test_any_warning_is_one_line(command):
    job = {
        "name": "w",
        "src": "Spec(f32[8](S(0)))",
        "dst": {"mesh": "x=2", "placements": "R", "dtype": "fp8"},
    }
    Path("job.json").write_text(json.dumps({"tensors": [job]}))
    assert re.fullmatch("Warning: Tensor 'w' is cast from float32.*\n", command("plan job.json")[2])
