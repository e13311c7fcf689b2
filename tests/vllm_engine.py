"""Publishes models into real vLLM, in its own process and served. `make test-vllm` runs this."""

import copy
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import torch
import transformers

import shardplan as sp
from shardplan import vllm_plugin

os.environ.update(
    OMP_NUM_THREADS="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_CPU_KVCACHE_SPACE="1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
)
pytestmark = pytest.mark.timeout(1800)
SMALL = {"max_model_len": 320, "max_num_batched_tokens": 320, "max_num_seqs": 4}
UPDATED = {"weight_transfer_config": {"backend": "shardplan"}}
SIZES = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.1}
LLAMA = {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 64}
KINDS = {
    "qwen2": LLAMA,
    "qwen3_moe": LLAMA | {"moe_intermediate_size": 128, "num_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
}
# It is longer than a block of the prefix cache.
PROMPT = [n * 7 % 256 for n in range(260)]


def tiny(kind, seed):
    """Return a random model, whose biases and norms are random too."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **KINDS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model.bfloat16()


def check(model, answer):
    """Compare vLLM's tokens and log-probabilities with those of transformers."""
    tokens, logprobs = map(torch.tensor, answer)
    logits = copy.deepcopy(model).float()(torch.tensor([PROMPT + answer[0]])).logits
    due = logits[0, len(PROMPT) - 1 : -1].log_softmax(-1).gather(1, tokens[:, None])[:, 0]
    # Rounding can send a token to another expert. Wrong weights are off by 2 and more.
    assert (due - logprobs).abs().median() < 0.15


class InProcess:
    def __init__(self, folder, **options):
        from vllm import LLM

        self.llm = LLM(folder, skip_tokenizer_init=True, enforce_eager=True, **SMALL, **options)

    def answer(self):
        from vllm import SamplingParams

        greedy = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, logprobs=0)
        (result,) = self.llm.generate({"prompt_token_ids": PROMPT}, greedy, use_tqdm=False)
        tokens, logprobs = result.outputs[0].token_ids, result.outputs[0].logprobs
        return list(tokens), [own[n].logprob for n, own in zip(tokens, logprobs, strict=True)]

    def connect(self, publisher, **options):
        self.llm.init_weight_transfer_engine(
            {"init_info": {"address": publisher.address, **options}}
        )

    def version(self):
        return self.llm.get_weight_version()

    def close(self):
        self.llm.llm_engine.engine_core.shutdown()


class Served:
    def __init__(self, folder, tokenizes=False, **options):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.llm, flags = f"http://127.0.0.1:{port}", ["--skip-tokenizer-init"] * (not tokenizes)
        for name, value in (SMALL | options | {"host": "127.0.0.1", "port": port}).items():
            text = json.dumps(value) if isinstance(value, dict) else value
            flags.append(f"--{name.replace('_', '-')}={text}")
        command = [
            Path(sys.executable).with_name("vllm"),
            "serve",
            folder,
            "--enforce-eager",
            *flags,
        ]
        # The command looks for a package named vllm, and the CPU build has another name.
        self.metadata = tempfile.TemporaryDirectory()
        (info := Path(self.metadata.name, "vllm-0.32.0.dist-info")).mkdir()
        (info / "METADATA").write_text("Name: vllm\nVersion: 0.32.0+cpu\n")
        variables = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": self.metadata.name}
        self.process = subprocess.Popen(command, env=os.environ | variables)
        while self.process.poll() is None:
            with suppress(OSError), urlopen(f"{self.llm}/health"):
                return
            time.sleep(1)
        raise AssertionError("the server has ended")

    def post(self, route, **body):
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(self.llm + route, json.dumps(body).encode(), headers)) as answer:
            return json.load(answer)

    def answer(self):
        greedy = {"temperature": 0, "max_tokens": 9, "ignore_eos": True, "logprobs": 0}
        as_ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = self.post("/v1/completions", prompt=PROMPT, **greedy, **as_ids)["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def connect(self, publisher, **options):
        self.post(
            "/init_weight_transfer_engine", init_info={"address": publisher.address, **options}
        )

    def version(self):
        with urlopen(f"{self.llm}/weight_info") as answer:
            return json.load(answer)["weight_version"]

    def close(self):
        self.process.terminate()
        self.process.wait(120)


@contextmanager
def started(how, folder, **options):
    engine = how(str(folder), **options)
    try:
        yield engine
    finally:
        engine.close()


@pytest.mark.parametrize(
    ("how", "kind", "width"),
    [
        (InProcess, "qwen2", 2),
        (Served, "qwen2", 2),
        (InProcess, "qwen3_moe", 2),
        (Served, "qwen3_moe", 2),
        (InProcess, "gpt2", 1),
    ],
)
def test_vllm_answers_as_each_version_does(tmp_path, how, kind, width):
    model = tiny(kind, 0)
    model.save_pretrained(tmp_path)
    with started(how, tmp_path, tensor_parallel_size=width, **UPDATED) as engine:
        check(model, engine.answer())
        # The second trainer has another address, and a value head that vLLM does not know.
        for seed, delta in ((1, False), (3, True)):
            if delta:
                model.v_head = torch.nn.Linear(256, 1)
            with sp.Publisher(model, "127.0.0.1:0", delta=delta) as publisher:
                engine.connect(publisher, in_place=delta)
                assert vllm_plugin.update(engine.llm, timeout=0.1) is None
                for version in (seed, seed + 1):
                    model.load_state_dict(tiny(kind, version).state_dict(), strict=False)
                    assert publisher.publish(version) == vllm_plugin.update(engine.llm)
                    assert engine.version() == str(version) and publisher.wait(1, timeout=0)
                    check(model, answer := engine.answer())
                with pytest.raises(sp.ShardplanError, match="is gone"):
                    vllm_plugin.update(engine.llm, version=0)
                check(model, engine.answer())
        some = {
            n: own for n, own in model.state_dict().items() if "k_proj" not in n and "ln_f" not in n
        }
        with sp.Publisher(some, "127.0.0.1:0") as publisher:
            publisher.publish()
            with pytest.raises(HTTPError if how is Served else Exception, match=r"500|unwritten"):
                engine.connect(publisher)
        assert engine.answer()[0] == answer[0]


def test_a_layer_with_no_source_can_be_kept(tmp_path):
    model, other = tiny("qwen2", 0), tiny("qwen2", 1)
    model.save_pretrained(tmp_path)
    src = {name: own for name, own in other.state_dict().items() if ".mlp." not in name}
    with (
        started(InProcess, tmp_path, **UPDATED) as engine,
        sp.Publisher(src, "127.0.0.1:0") as publisher,
    ):
        publisher.publish()
        engine.connect(publisher, keep=["*.mlp.*"])
        with (
            patch.object(engine.llm, "reset_prefix_cache", return_value=False),
            pytest.raises(sp.ShardplanError, match="call update again"),
        ):
            vllm_plugin.update(engine.llm)
        assert vllm_plugin.update(engine.llm, timeout=0) == 1
        assert vllm_plugin.update(engine.llm, timeout=0) is None
        model.load_state_dict(src, strict=False)
        check(model, engine.answer())


def test_an_engine_starts_from_a_publisher_as_from_a_checkpoint(tmp_path):
    model = tiny("qwen3_moe", 0)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    with sp.Publisher(model, "127.0.0.1:0") as publisher:
        publisher.publish()
        options = {"model_loader_extra_config": {"address": publisher.address}, "dtype": "bfloat16"}
        with started(
            InProcess, tmp_path, tensor_parallel_size=2, load_format="shardplan", **options
        ) as engine:
            check(model, engine.answer())


def test_the_example_trains_a_real_model():
    name, script = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1] / "examples"
    with started(Served, name, tokenizes=True, load_format="dummy", **UPDATED) as engine:
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [sys.executable, *launch, "--nproc-per-node=2", script / "rl_loop.py", engine.llm]
        print(text := subprocess.check_output(command, text=True))
        assert "Version 2: " in text
        # With no newer version, vLLM's own route gives up, and the server goes on.
        with sp.Publisher(
            transformers.AutoModelForCausalLM.from_pretrained(name), "127.0.0.1:0"
        ) as idle:
            engine.connect(idle)
            engine.post("/start_weight_update")
            with pytest.raises(HTTPError, match="500"):
                engine.post("/update_weights", update_info={})
        assert engine.post("/v1/completions", prompt="Hi", max_tokens=1)["choices"]
