"""Job files."""

import json
import math
import tomllib
from pathlib import Path

import pytest

import shardplan as sp

EXAMPLES, SAVED = Path(__file__).parents[2] / "examples", Path(__file__).parents[1] / "saved"
TINY = (EXAMPLES / "tiny-llama.toml").read_text()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("mixtral-8x7b", 46_702_792_704),
    ],
)
def test_the_shipped_models_have_their_published_size(name, parameters):
    job = sp.Job.load(EXAMPLES / f"{name}.toml")
    assert sum(math.prod(src.shape) for src, _ in job.tensors.values()) == parameters


def test_llama_70b_plans_near_the_floor():
    plan = sp.Job.load(EXAMPLES / "llama3-70b.toml").plan()
    norms = 161 * 8192
    into_each = 2 * ((70_553_706_496 - norms) // 8 + norms)
    assert len(plan.tensors) == 723 and plan.cost.busiest_rank_bytes == into_each
    assert plan.cost.total_bytes == plan.floor.total_bytes == 128 * into_each
    assert 1 < plan.floor.seconds / (2 * 70_553_706_496 / (8 * 5e10)) < 1.01
    assert plan.cost.seconds <= 1.25 * plan.floor.seconds


@pytest.mark.parametrize("path", sorted(SAVED.glob("job-*")), ids=lambda path: path.name)
def test_saved_jobs_open_whole(path):
    train = sp.Mesh((2, 2), ("dp", "tp"))
    serve = sp.Mesh((3,), ranks=[4, 5, 7])
    weight = sp.Layout((33, 8), train, "_S(0,2),S(0)"), sp.Layout((33, 8), serve, "B(0)")
    step = sp.Layout((), train, "R,R"), sp.Layout((), serve, "R")
    assert sp.Job.load(path) == sp.Job(
        {"layers.0.w": weight, "layers.1.w": weight, "step": step},
        {
            "layers.0.w": ("float32", "bfloat16"),
            "layers.1.w": ("float32", "bfloat16"),
            "step": ("int64", "int64"),
        },
        sp.Topology(ranks_per_node=4, inter=sp.Link(1e10, 2e-5)),
        "bytes",
        2**20,
    )


def test_files_as_people_save_them(tmp_path):
    spaced = TINY.replace(" = ", "\t=  ").replace("),", ") , ").replace("4-5", " 4 - 5 ")
    as_json = json.dumps(tomllib.loads(TINY), indent=3)
    for name, text, encoding in [
        ("a.toml", spaced, "utf-8-sig"),
        ("b.JSON", as_json, "utf-8-sig"),
        ("c.json", as_json, "utf-16"),
    ]:
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
        assert sp.Job.load(tmp_path / name) == sp.Job.load(EXAMPLES / "tiny-llama.toml")


def test_a_topology_file_is_found_beside_the_job(tmp_path):
    sp.Topology(ranks_per_node=3).save(tmp_path / "site.toml")
    (tmp_path / "job.toml").write_text('topology = "site.toml"\n' + TINY)
    assert sp.Job.load(tmp_path / "job.toml").topology.ranks_per_node == 3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("memory_limit", "memory_limt", "unknown field 'memory_limt'"),
        ("repeat", "repeats", "unknown field 'tensors.1.repeats'"),
        ('mesh = "serve"', 'mesh = "serv"', "Tensor 'embed': The mesh 'serv' .*mean serve"),
        ("R,S(1)", "R,S(2)", r"Tensor 'layers.\{i\}.o': Dim 2"),
        ('"4-5"', '"4-6"', "Mesh 'serve': The rank list"),
        ('"bfloat16"', '"bfloat61"', "did you mean bfloat16"),
        ('"head"', '"embed"', "The name 'embed' is taken"),
        ("repeat = 4", "", "has no repeat"),
        ("repeat = 4", "repeat = 4000000000", "above the limit"),
        ("format_version = 1", "format_version = 2", "upgrade"),
        ("[meshes.train]", "[meshes.train", "not valid TOML"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    (tmp_path / "job.toml").write_text(TINY.replace(old, new))
    with pytest.raises(sp.ShardplanError, match=f"job.toml': .*{message}"):
        sp.Job.load(tmp_path / "job.toml")


def test_a_topology_can_be_named_as_in_the_command():
    job = sp.Job.load(EXAMPLES / "tiny-llama.toml")
    assert job.plan(topology="ethernet").topology == sp.Topology.preset("ethernet")
    with pytest.raises(sp.ShardplanError, match="neither a file nor a preset"):
        job.plan(topology="h1000")


def test_a_topology_is_taken_by_name_and_a_changed_file_is_read_again(tmp_path):
    ends = [sp.Layout((64, 64), sp.Mesh((4,)), text) for text in ("S(0)", "S(1)")]
    assert sp.plan(*ends, topology="h100").topology == sp.Topology.preset("h100")
    assert sp.plan_many({"w": ends}, topology="B200").topology == sp.Topology.preset("b200")
    for ranks in (1, 2):
        sp.Topology(ranks_per_node=ranks).save(path := str(tmp_path / "site.toml"))
        assert sp.plan(*ends, topology=path).topology.ranks_per_node == ranks
