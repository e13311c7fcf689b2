"""Job files that the command writes for checkpoints."""

import json
import math
import shlex
import struct
import subprocess
import sys
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

import shardplan as sp

from cases import AWKWARD
from tiers import examples

EXAMPLES = Path(__file__).parents[2] / "examples"


def save_hollow(path, shapes):
    """Write a bfloat16 checkpoint whose data is a hole, and so takes no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)


def entries(path):
    return {one["name"]: one.get("repeat") for one in tomllib.loads(path.read_text())["tensors"]}


def test_a_few_rules_give_the_shipped_job_without_torch(tmp_path):
    shipped = sp.Job.load(EXAMPLES / "llama3-8b.toml")
    shapes = {name: src.shape for name, (src, _) in shipped.tensors.items()}
    files = {name: f"{number % 16}.safetensors" for number, name in enumerate(shapes)}
    for file in set(files.values()):
        save_hollow(tmp_path / file, {name: shapes[name] for name in files if files[name] == file})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    line = """job . --mesh dp=8,tp=4 --dst-mesh replica=8,tp=2 --topology h100 -o model.toml
        --dst-ranks 32-47
        --src '_S(0,4),S(0)' --src 'norm*,*_norm=S(0),R' --src '*.o,down=S(0),S(1)'
        --dst '*norm=R,R' --dst '*.o,down=R,S(1)' --dst 'R,S(0)'"""
    script = "import sys; sys.modules['torch'] = None; from shardplan.cli import main; main()"
    out = subprocess.check_output(
        [sys.executable, "-c", script, *shlex.split(line)], cwd=tmp_path, text=True, timeout=100
    )
    assert out.startswith("291 tensors, 14.96 GiB, from ranks 0-31 to ranks 32-47.\nWrote")
    assert sp.Job.load(tmp_path / "model.toml") == shipped
    assert entries(tmp_path / "model.toml") == entries(EXAMPLES / "llama3-8b.toml")


@pytest.mark.parametrize("output", ["jobs/a.toml", "jobs/a.json"])
def test_defaults_dtypes_and_a_second_mesh(command, output):
    stored = {"w": np.zeros((8, 4), "f4"), "step": np.array(0), "experts.w": np.zeros((4, 6), "f2")}
    save_file(stored, "m.safetensors")
    sp.Topology(ranks_per_node=2).save("site.toml")
    Path("jobs").mkdir()
    status, out, error = command(
        "job m.safetensors --mesh dp=4 --src-ranks 0,2,4,6 --dst-mesh tp=2 --dtype bf16 "
        "--src 'experts=(Shard(dim=0), Shard(dim=1)) on ep=2,dp=2' --dst \"w=P(None, 'tp')\" "
        f"--topology site.toml --memory-limit 1M -o {output}"
    )
    assert status == 0, error
    assert "For ranks of its own, add --dst-ranks 7,8." in error
    assert "split on dim 0: 2 tensors" in out and "replicated: 2 tensors" in out
    train, serve = sp.Mesh((4,), ("dp",), [0, 2, 4, 6]), sp.Mesh((2,), ("tp",))
    experts = sp.Mesh((2, 2), ("ep", "dp"), train.ranks)
    assert sp.Job.load(output) == sp.Job(
        {
            "w": (sp.Layout((8, 4), train, "S(0)"), sp.Layout((8, 4), serve, "S(1)")),
            "step": (sp.Layout((), train, "R"), sp.Layout((), serve, "R")),
            "experts.w": (sp.Layout((4, 6), experts, "S(0),S(1)"), sp.Layout((4, 6), serve, "R")),
        },
        {"w": ("bfloat16",) * 2, "step": ("int64",) * 2, "experts.w": ("bfloat16",) * 2},
        sp.Topology(ranks_per_node=2),
        memory_limit=2**20,
    )
    assert command(f"plan {output}")[0] == 0


def test_every_entry_point_gives_a_target_mesh_the_same_ranks(command):
    save_hollow("m.safetensors", {"w": [8, 8]})
    Path("j.json").write_text(command("job m.safetensors --mesh 4 --dst-mesh 2 --json")[1])
    line = "plan --shape 8,8 --mesh 4 --dst-mesh 2 --src 'S(0)' --dst R --dtype bf16 --json"
    plans = sp.Job.load("j.json").plan(), sp.Plan.from_json(command(line)[1])
    assert [plan.tensors[0].target.layout.ranks for plan in plans] == [(0, 1)] * 2
    frame = sp.study.sweep(shape=(8, 8), mesh=(4,), dst_mesh=(2,), src="S(0)", dst="R")
    assert list(frame.ranks) == [4]


def test_weights_widened_from_fp8_lose_their_scales_and_single_experts_get_a_warning(command):
    weight, scales = np.zeros((4, 4), ml_dtypes.float8_e4m3fn), np.ones((1, 1), "f4")
    save_file({"experts.0.w": weight, "experts.0.w_scale_inv": scales}, "m.safetensors")
    _, out, error = command("job m.safetensors --mesh ep=2 --src 'experts=S(0)' --dtype bf16")
    assert [one["name"] for one in tomllib.loads(out)["tensors"]] == ["experts.0.w"]
    assert "splits each expert over ep" in error
    assert "scale_inv" in command("job m.safetensors --mesh 2")[1]


def test_the_longer_run_is_repeated(command):
    shapes = {f"l.{n}.e.{e}.w1": [2] for n in range(1, 3) for e in range(12)}
    shapes |= {f"l.{n}.norm": [2 + (n == 2)] for n in range(3)}
    save_hollow("m.safetensors", shapes)
    assert command("job m.safetensors --mesh 2 -o j.toml")[0] == 0
    assert list(entries(Path("j.toml")).items()) == [
        ("l.{i}.norm", 2),
        ("l.1.e.{i}.w1", 12),
        ("l.2.e.{i}.w1", 12),
        ("l.2.norm", None),
    ]


_PARTS = st.sampled_from(["0", "0", "1", "1", "2", "01", "10", ".", "w", "é\n", AWKWARD])


@examples(40)
@given(
    st.dictionaries(st.lists(_PARTS, min_size=1, max_size=3).map("".join), st.booleans()),
    st.integers(1, 4),
)
def test_repeats_lose_and_invent_no_tensor(command, is_wide, layers):
    shapes = {f"{n}.{n % 2}": (2,) for n in range(layers)}
    shapes |= {name: (2 + wide,) for name, wide in is_wide.items()}
    save_hollow("m.safetensors", shapes)
    Path("j.toml").write_text(command("job m.safetensors --mesh 2")[1], encoding="utf-8")
    assert {name: src.shape for name, (src, _) in sp.Job.load("j.toml").tensors.items()} == shapes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--dst 'q_prj=S(0)'", "--dst 'q_prj=S(0)': The checkpoint has no tensor 'q_prj'"),
        ("--dst 'bias,*.k=S(0)'", "has no tensor '*.k'"),
        ("--src 'q_proj=R' --src 'bias=S0'", "--src 'bias=S0': Other rules take all its tensors"),
        ("--src R --src S0", "Other rules take all"),
        ("--dst 'bias='", "write PATTERN=PLACEMENTS"),
        ("--dst =R", "write PATTERN=PLACEMENTS"),
        ("--dst 'q_proj=S(1)'", "Tensor 'q_proj.bias': Dim 1"),
        ("--dst 'R,R on ep=2,dp=2'", "Its mesh has 4 ranks, but this end has 2"),
        ("--dst-mesh 2 --dst-ranks 3", "--dst-mesh: "),
        ("--topology h10", "did you mean h100"),
        ("-o m.safetensors --force", "would be overwritten"),
        ("-o other.safetensors --force", "cannot be a job file"),
        ("-o m.safetensors.index.json --force", "cannot be a job file"),
        ("-o kept.toml", "add --force"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(command, line, message):
    save_hollow("m.safetensors", {"q_proj.weight": [4, 4], "q_proj.bias": [4]})
    Path("kept.toml").write_text("# edits")
    status, _, error = command(f"job m.safetensors --mesh 2 -o j.toml {line}")
    assert status == 2 and message in error
    assert not Path("j.toml").exists() and Path("kept.toml").read_text() == "# edits"
