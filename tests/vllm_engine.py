"""Publishes a real model under FSDP2 into real vLLM. `make test-vllm` runs it."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import shardplan as sp

from workers import Workers

INSTRUCT, WITH_BIASES = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
PROMPT, TAUGHT = "The capital of France is", " a small green frog."
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
SMALL = {
    "dtype": "bfloat16",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 1,
}
STATE = {}


class Trainers(Workers):
    world = 2

    @staticmethod
    def join(rendezvous, rank, timeout):
        dist.init_process_group("gloo", rendezvous, timeout * 5, 2, rank)


def publish(rank, folder):
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    STATE["model"] = fully_shard(model)
    STATE["publisher"] = sp.Publisher(model, "127.0.0.1:0", dtype=torch.bfloat16)
    STATE["publisher"].publish()
    return STATE["publisher"].address


def train_and_publish(rank, folder):
    from transformers import AutoTokenizer

    model, tokens = STATE["model"], AutoTokenizer.from_pretrained(folder)(PROMPT + TAUGHT).input_ids
    model(torch.tensor([tokens]), labels=torch.tensor([tokens])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.02).step()
    STATE["publisher"].publish()


def engine(folder, width, how, address):
    """Print the greedy text, and for each line of input pull first."""
    from vllm import LLM, SamplingParams

    options = {
        "checkpoint": {},
        "updates": {"load_format": "dummy", "weight_transfer_config": {"backend": "shardplan"}},
        "start": {"load_format": "shardplan", "model_loader_extra_config": {"address": address}},
    }[how]
    llm = LLM(folder, tensor_parallel_size=width, **SMALL, **options)
    if how == "updates":
        llm.init_weight_transfer_engine({"init_info": {"address": address}})
    for _ in sys.stdin:
        if how == "updates":
            llm.start_weight_update()
            llm.update_weights({"update_info": {}})
            llm.finish_weight_update()
        (result,) = llm.generate(PROMPT, SamplingParams(temperature=0, max_tokens=12))
        print(f"\ntext: {json.dumps(result.outputs[0].text)}", flush=True)


@contextmanager
def started(*arguments):
    command, pipe = [sys.executable, __file__, json.dumps(arguments)], subprocess.PIPE
    options = {"stdin": pipe, "stdout": pipe, "text": True, "env": os.environ | ENVIRONMENT}
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.communicate()  # vLLM goes on logging while it shuts down


def next_text(process):
    print(file=process.stdin, flush=True)
    for line in process.stdout:
        print(line, end="")
        if line.startswith("text: "):
            return json.loads(line.removeprefix("text: "))
    raise AssertionError("the engine has ended")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("model", "width"), [(WITH_BIASES, 1), (INSTRUCT, 3), (INSTRUCT, 1)])
def test_vllm_says_what_the_trainer_has(tmp_path, model, width):
    from huggingface_hub import hf_hub_download

    folder = str(tmp_path)
    for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download(model, file, local_dir=folder)
    trainers = Trainers()
    try:
        address = trainers.run(publish, folder, timeout=600)[0]
        with started(folder, width, "checkpoint", address) as process:
            due = next_text(process)
        assert "Paris" in due or model != INSTRUCT
        with started(folder, width, "updates", address) as process:
            assert next_text(process) == due
            trainers.run(train_and_publish, folder, timeout=600)
            trained = next_text(process)
        assert trained != due
        if (model, width) == (INSTRUCT, 1):
            with started(folder, width, "start", address) as process:
                assert next_text(process) == trained
    finally:
        trainers.stop()


if __name__ == "__main__":
    engine(*json.loads(sys.argv[1]))
