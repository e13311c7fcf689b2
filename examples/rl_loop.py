"""A trainer under FSDP2 learns from vLLM's samples, and vLLM serves each version that it publishes.

Start the server, and then the trainer:

    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \
        --load-format dummy --weight-transfer-config '{"backend": "shardplan"}'
    torchrun --standalone --nproc-per-node 2 examples/rl_loop.py http://127.0.0.1:8000
"""

import json
import sys
from urllib.request import Request, urlopen

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardplan as sp
from shardplan import vllm_plugin

NAME, PROMPT, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", "My favourite animal is the", 3


def post(url, **body):
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urlopen(request) as answer:
        return json.load(answer)


def sample(server, prompt):
    """Return the tokens of some completions, and the log-probabilities that vLLM gave them."""
    options = {"n": 4, "max_tokens": 8, "ignore_eos": True, "seed": 0}
    wanted = {"logprobs": 0, "return_token_ids": True}
    choices = post(f"{server}/v1/completions", prompt=prompt, **options, **wanted)["choices"]
    tokens = [prompt + choice["token_ids"] for choice in choices]
    return tokens, [choice["logprobs"]["token_logprobs"] for choice in choices]


def log_probabilities(model, tokens, start):
    logits = model(tokens).logits[:, start - 1 : -1].float().log_softmax(-1)
    return logits.gather(-1, tokens[:, start:, None])[..., 0]


def main(server):
    is_first, tokenizer = dist.get_rank() == 0, AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer(PROMPT).input_ids
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    # The trainer computes with the same rounded weights that it publishes.
    fully_shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    with sp.Publisher(model, "127.0.0.1:0", dtype=torch.bfloat16, delta=True) as publisher:
        if is_first:
            post(f"{server}/init_weight_transfer_engine", init_info={"address": publisher.address})
        for step in range(STEPS):
            publisher.publish(version=step)
            if is_first:
                vllm_plugin.update(server, version=step)
            dist.broadcast_object_list(shared := [sample(server, prompt) if is_first else None])
            tokens, served = map(torch.tensor, shared[0])
            own = log_probabilities(model, tokens, len(prompt))
            gap = (own - served).abs().mean().item()
            assert gap < 0.15, f"vLLM's log-probabilities are off by {gap}"
            # The reward favours long words.
            rewards = torch.tensor([float(len(text)) for text in tokenizer.batch_decode(tokens)])
            (-(rewards - rewards.mean())[:, None] * own).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                moved = (log_probabilities(model, tokens, len(prompt)) - served).abs().mean()
            model.reshard()
            if is_first:
                print(f"Version {step}: vLLM is off by {gap:.3f}, and by {moved:.3f} after a step.")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1])
    dist.destroy_process_group()
