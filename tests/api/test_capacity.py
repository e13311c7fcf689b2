"""From a model's config to the price of its weight sync."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import shardplan as sp
from shardplan.capacity.memory import GPU_MEMORY
from shardplan.capacity.parallelism import Parallelism
from shardplan.capacity.sync import Sync
from shardplan.capacity.weights import read_model
from shardplan.ir.topology import PRESETS

from tiers import full

EXAMPLES = Path(__file__).parents[2] / "examples"
DENSE = {
    "model_type": "llama",
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
MOE = DENSE | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 256}
MOE |= {"num_experts_per_tok": 2}
# A layer has q and o, k and v, three matrices of its MLP, and two norms.
MATRICES = 3 * (2 * 256 * 256 + 2 * 64 * 256 + 3 * 512 * 256)
NORMS, EMBEDDINGS = 7 * 256, 2 * 64 * 256


@pytest.fixture(autouse=True)
def configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(DENSE))
    Path("moe.json").write_text(json.dumps(MOE))
    Path("gpt2.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 1}))
    Path("new.json").write_text(
        json.dumps({"model_type": "new", "auto_map": {"AutoConfig": "a.B"}})
    )
    Path("bad.json").write_text(json.dumps(DENSE | {"hidden_size": "wide"}))


def job_of(config, train, serve, **options):
    Path("c.json").write_text(json.dumps(config))
    train, serve = map(Parallelism.parse, (train, serve))
    options = {"dst_ranks": range(train.gpus, train.gpus + serve.gpus)} | options
    return Sync(read_model("c.json"), train, serve, **options).job


def held(layout, rank):
    """The indices along each dim that a rank holds."""
    boxes = layout.local_boxes(rank)
    spans = ([range(low[dim], up[dim]) for low, up in boxes] for dim in range(len(layout.shape)))
    return [sorted(set().union(*ranges)) for ranges in spans]


def span(start, count):
    return list(range(start, start + count))


def test_tensor_parallelism_keeps_heads_whole_and_fsdp_splits_inside_it():
    tensors = job_of(DENSE, "tp=2,fsdp=2", "replicas=2,tp=4").tensors
    q, k, o = (tensors[f"model.layers.1.self_attn.{name}_proj.weight"] for name in "qko")
    for rank in range(4):
        fsdp, tp = divmod(rank, 2)
        assert held(q[0], rank) == [span(128 * tp + 64 * fsdp, 64), span(0, 256)]
        assert held(o[0], rank) == [span(128 * fsdp, 128), span(128 * tp, 128)]
    for rank in range(4, 12):
        tp = rank % 4
        assert held(q[1], rank)[0] == held(o[1], rank)[1] == span(64 * tp, 64)
        assert held(k[1], rank)[0] == span(32 * (tp // 2), 32)
        assert held(tensors["model.norm.weight"][1], rank) == [span(0, 256)]


def test_ep_deals_experts_out_and_tp_splits_gate_and_up_alike():
    tensors = job_of(MOE, "fsdp=4,ep=2", "ep=2,tp=2").tensors
    fused, down = (tensors[f"model.layers.0.mlp.experts.{n}_proj"] for n in ("gate_up", "down"))
    head = tensors["lm_head.weight"]
    for rank in range(8):
        fsdp, ep = divmod(rank, 2)
        assert held(down[0], rank) == [span(2 * ep, 2), span(64 * fsdp, 64), span(0, 256)]
        assert held(head[0], rank)[0] == span(8 * rank, 8)
    for rank in range(8, 12):
        ep, tp = divmod(rank - 8, 2)
        gate = span(128 * tp, 128)
        assert held(fused[1], rank)[:2] == [span(2 * ep, 2), gate + span(256 + 128 * tp, 128)]
        assert held(down[1], rank) == [span(2 * ep, 2), span(0, 256), gate]
        assert held(head[1], rank)[0] == span(32 * tp, 32)


def test_transposed_experts_with_biases_are_split_along_their_intermediate_size():
    config = DENSE | {"model_type": "gpt_oss", "num_local_experts": 4, "head_dim": 32}
    tensors = job_of(config | {"intermediate_size": 96}, "fsdp=2", "tp=2").tensors
    shapes = {
        name.rpartition(".")[2]: dst.local_shape(2)
        for name, (_, dst) in tensors.items()
        if ".0.mlp.experts" in name
    }
    assert shapes == {
        "gate_up_proj": (4, 256, 96),
        "gate_up_proj_bias": (4, 96),
        "down_proj": (4, 48, 256),
        "down_proj_bias": (4, 256),
    }


def test_pipeline_stages_and_a_tied_head():
    tied = DENSE | {"tie_word_embeddings": True}
    tensors = job_of(tied, "pp=3", "replicas=2,pp=2").tensors
    names = "model.embed_tokens", *(f"model.layers.{n}.mlp.up_proj" for n in range(3)), "lm_head"
    assert [[end.ranks for end in tensors[f"{name}.weight"]] for name in names] == [
        [(0,), (3, 5)],
        [(0,), (3, 5)],
        [(1,), (3, 5)],
        [(2,), (4, 6)],
        [(2,), (4, 6)],
    ]
    assert "lm_head.weight" not in job_of(tied, "pp=3", "tp=2").tensors


def test_block_fp8_sends_matrices_in_one_byte_with_their_scales():
    quantized = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    job = job_of(DENSE | {"quantization_config": quantized}, "fsdp=2", "tp=1")
    blocks = 3 * (2 * 4 + 2 * 2 + 3 * 8)
    assert job.plan().cost.total_bytes == MATRICES + 4 * blocks + 2 * (NORMS + EMBEDDINGS)
    assert job == job_of(DENSE, "fsdp=2", "tp=1", dtype="fp8")
    partly = quantized | {"modules_to_not_convert": ["self_attn"]}
    dtypes = job_of(DENSE | {"quantization_config": partly}, "fsdp=2", "tp=1").dtype
    assert {name.split(".")[3] for name, (_, to) in dtypes.items() if "float8" in to} == {"mlp"}
    wide = job_of(DENSE | {"quantization_config": quantized}, "fsdp=2", "tp=1", dtype="bf16")
    assert wide.plan().cost.total_bytes == 2 * (MATRICES + NORMS + EMBEDDINGS)
    scales = job_of(MOE, "fsdp=2", "tp=2", dtype="fp8").tensors[
        "model.layers.0.mlp.experts.gate_up_proj_scale_inv"
    ]
    assert held(scales[1], 3) == [span(0, 4), [1, 3], [0, 1]]


def test_the_summary_has_the_memory_and_changes_that_can_be_pasted(command):
    line = "plan model --train fsdp=8 --serve replicas=4,tp=2 --summary"
    summary = json.loads(command(line)[1])
    served = 2 * ((MATRICES + EMBEDDINGS) // 2 + NORMS)
    assert summary["parameters"] == MATRICES + NORMS + EMBEDDINGS
    assert summary["train"]["weight_bytes"] == 2 * summary["parameters"] // 8
    assert summary["serve"]["weight_bytes"] == served and summary["serve"]["fits"]
    assert summary["total_bytes"] == 8 * served and summary["changes"]
    for change in summary["changes"]:
        changed = json.loads(command(f"{line} {change['options']}")[1])
        assert changed["seconds"] == change["seconds"] < summary["seconds"]


def test_weights_that_do_not_fit_are_said_first_with_a_change_that_fits(command):
    Path("big.json").write_text(json.dumps(DENSE | {"vocab_size": 2**23}))
    line = "plan big.json --train fsdp=8 --serve replicas=2"
    out = command(f"{line} --gpu-memory 8GiB")[1]
    assert "do not fit" in " ".join(out.split("\n\n")[0].split())
    assert re.search(r"serve +replicas=2 +2 +8.003 GiB .* does not fit", out)
    assert re.search(r"gain most.*\n--serve replicas=1,\wp=2 .* fits", out)
    sp.Topology(ranks_per_node=8).save("site.toml")
    assert "--gpu-memory" in command(f"{line} --topology site.toml")[1]
    assert GPU_MEMORY.keys() == PRESETS.keys()


def test_a_pull_reads_once_for_each_host_what_its_ranks_share():
    Path("big.json").write_text(json.dumps(MOE | {"vocab_size": 2**22, "num_experts": 8}))
    frame = sp.study.sweep("big.json", train="fsdp=64", serve=["ep=8", "replicas=8"])
    whole = 2 * 2 * 2**22 * 256
    # One replica reads an eighth on each GPU and passes it on. Eight replicas each read it all.
    due = np.array([whole / 8 / 3e9 + whole * 7 / 8 / 3.68e11, whole / 3e9])
    assert list(frame.tcp_seconds) == pytest.approx(due, rel=0.05)
    assert frame.nixl_seconds[1] == pytest.approx(whole / 5e10, rel=0.1)


def test_a_server_on_the_trainers_gpu_still_reads_the_snapshot(command):
    summary = json.loads(command("plan model --train dp=1 --serve tp=1 --dst-ranks 0 --summary")[1])
    whole = 2 * (MATRICES + NORMS + EMBEDDINGS)
    assert summary["total_bytes"] == 0 and summary["serve"]["peak_bytes"] == 2 * whole
    assert summary["publishing"]["tcp"]["pull_seconds"] == pytest.approx(whole / 3e9, rel=0.1)


@pytest.mark.parametrize("options", ["--dtype fp8", full("--dtype fp16 --dst-ranks 0-7")])
def test_job_show_and_sweep_take_the_same_model(command, options):
    model = f"moe.json --train pp=2,fsdp=2,ep=2,tp=2 --serve ep=2,tp=4 {options}"
    assert command(f"job {model} -o j.toml")[0] == 0
    plan = sp.Plan.from_json(command(f"plan {model} --json")[1])
    written = sp.Job.load("j.toml")
    assert written.tensors == {t.name: (t.source.layout, t.target.layout) for t in plan.tensors}
    assert written.dtype == {t.name: (t.source.dtype, t.target.dtype) for t in plan.tensors}
    assert written.topology == plan.topology == sp.Topology.preset("h100")
    assert (
        "model.layers.0.mlp.experts.down_proj" in command(f"show {model} --tensor 0*down_proj")[1]
    )


def test_a_hub_name_fetches_only_the_config(command, monkeypatch):
    fetched = []

    def download(name, file):
        fetched.append((name, file))
        if name != "lab/tiny":
            raise OSError("404 Client Error")
        return f"model/{file}"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert "LlamaForCausalLM" in command("plan lab/tiny --train fsdp=2 --serve tp=2")[1]
    assert fetched == [("lab/tiny", "config.json")]
    assert "404 Client Error" in command("plan lab/other --train fsdp=2 --serve tp=2")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan model --train ep=2 --serve tp=2", "no routed experts"),
        ("plan moe.json --train ep=3 --serve tp=2", "ep=3 does not divide the 4 experts"),
        ("plan model --train fsdp=2 --serve tp=3", "8 attention heads; use one of 1, 2, 4, 8"),
        ("plan model --train pp=4 --serve tp=2", "more than the 3 layers"),
        ("plan gpt2.json --train fsdp=2 --serve tp=2", "no tensor-parallel plan"),
        ("plan gpt2.json --train pp=2 --serve tp=1", "no pipeline plan"),
        ("plan model --train fsp=2 --serve tp=2", "did you mean fsdp"),
        ("plan model --train fsdp=2 --serve tp=0", "--serve: 'tp=0' is not an axis"),
        ("plan model --train dp=2,replicas=2 --serve tp=2", "given twice"),
        ("plan model --train fsdp=2", "needs both"),
        ("plan --train fsdp=2 --serve tp=2", "need a model"),
        ("plan model --train fsdp=2 --serve tp=2 --mesh 2", "--mesh cannot apply"),
        ("plan model --train fsdp=2 --serve tp=2 --dst-ranks 0-2", "not 2 different ones"),
        ("plan model --train fsdp=2 --serve tp=2 --dtype int32", "use bf16 or fp8"),
        ("plan missing.json --train fsdp=2 --serve tp=2", "cannot be read"),
        ("plan new.json --train fsdp=2 --serve tp=2", "has no model 'new'"),
        ("plan bad.json --train fsdp=2 --serve tp=2", "cannot build this model"),
        ("plan moe.json", "model's config; say how it is split"),
        ("job moe.json --mesh 2", "model's config; say how it is split"),
        ("plan model", "is a folder"),
    ],
)
def test_mistakes_are_named(command, line, message):
    status, out, error = command(line)
    assert (status, out) == (2, "") and message in error


@pytest.mark.parametrize(
    ("name", "train", "parameters", "verdict"),
    [
        full("llama3-70b", "fsdp=256", "70.6", "16.43 GiB .* fits"),
        full("qwen3-235b-a22b", "fsdp=32,ep=8", "235", "fits"),
        full("deepseek-v3", "fsdp=32,ep=8", "671", "does not fit"),
    ],
)
def test_large_models_take_one_screen(command, name, train, parameters, verdict):
    config = EXAMPLES / f"{name}-config.json"
    out = command(f"plan {config} --train {train} --serve replicas=16,tp=8 --topology h100")[1]
    assert len(out.splitlines()) <= 40 and f" {parameters} billion parameters" in out
    assert re.search(f"serve +replicas=16,tp=8 +128 .*{verdict}", out)
    assert len(re.findall("^--", out.split("\n\n")[3], re.MULTILINE)) == 3


@pytest.mark.full
def test_the_guide_shows_what_its_command_prints(command, monkeypatch):
    monkeypatch.chdir(EXAMPLES.parent)
    guide = Path("docs/guides/price-a-cluster.md").read_text(encoding="utf-8")
    line, shown = re.search(
        r"```sh\nshardplan (.*?)```\s+```text\n(.*?)```", guide, re.DOTALL
    ).groups()
    assert command(line)[1].split() == shown.split()


def test_servers_start_on_a_node_of_their_own():
    job = job_of(DENSE, "fsdp=4", "tp=4", dst_ranks=None)
    assert job.tensors["lm_head.weight"][1].ranks == (8, 9, 10, 11)


def test_an_axis_of_one_rank_changes_nothing():
    assert job_of(MOE, "fsdp=2", "ep=4,fsdp=1") == job_of(MOE, "fsdp=2", "ep=4")


def test_only_sizes_of_tp_that_work_are_offered():
    config = DENSE | {"hidden_size": 224, "num_attention_heads": 28, "num_key_value_heads": 4}
    with pytest.raises(sp.ShardplanError, match=r"use one of 1, 2, 4\.$"):
        job_of(config, "fsdp=2", "tp=8")
    with pytest.raises(sp.ShardplanError, match="the size 301 of"):
        job_of(DENSE | {"intermediate_size": 301}, "fsdp=2", "tp=2")


def test_a_size_that_the_config_lacks_is_named():
    with warnings.catch_warnings(action="error", category=UserWarning):
        job_of(MOE, "fsdp=2", "tp=1")
    misspelt = {"n_experts" if key == "num_experts" else key: n for key, n in MOE.items()}
    with pytest.warns(UserWarning, match="experts=128"):
        job_of(misspelt, "fsdp=2", "tp=1")
