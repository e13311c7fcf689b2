"""Syncs stacked experts from 2 trainers into the per-expert loader of 2 servers.

The peer gathers each stack, broadcasts it whole, and converts it on the servers by views, which
saves it a copy and many small broadcasts.
"""

import argparse
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from timing import on_local_ranks, race, say
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardplan as sp

LAYERS, EXPERTS, DIM, FFN = 4, 32, 1024, 512
SHAPES = {"gate_up": (EXPERTS, 2 * FFN, DIM), "down": (EXPERTS, DIM, FFN)}


def to_checkpoint(stacks):
    named = {}
    for name, stack in stacks.items():
        layer, kind = name.split(".")
        for expert, weight in enumerate(stack):
            parts = zip(("gate", "up"), weight.chunk(2), strict=True) if kind == "gate_up" else ()
            named |= {f"{layer}.{expert}.{n}": w for n, w in parts or [(kind, weight)]}
    return named


class Engine(nn.Module):
    """Half of each expert, or half of the experts, fused and stacked as in vLLM."""

    def __init__(self, rank, splits_experts):
        super().__init__()
        self.rank, self.splits_experts = rank, splits_experts
        experts, width = (EXPERTS, FFN // 2) if splits_experts else (EXPERTS // 2, FFN)
        self.w13 = torch.zeros(LAYERS, experts, 2, width, DIM, dtype=torch.bfloat16)
        self.w2 = torch.zeros(LAYERS, experts, DIM, width, dtype=torch.bfloat16)

    def load_weights(self, pairs):
        for name, whole in pairs:
            layer, expert, kind = name.split(".")
            layer, expert = int(layer), int(expert)
            if self.splits_experts:
                whole = whole.chunk(2, int(kind == "down"))[self.rank]
            else:
                expert, owner = divmod(expert, 2)
                if owner != self.rank:
                    continue
            fused = self.w13[layer, expert, int(kind == "up")]
            (self.w2[layer, expert] if kind == "down" else fused).copy_(whole)


def race_one(stacks, engine, to_servers, laps):
    rank = dist.get_rank()
    src = sp.converted(stacks, to_checkpoint) if rank < 2 else None
    transfer = sp.Transfer(src, engine.load_weights if engine else None)
    buffers = {kind: torch.empty(shape, dtype=torch.bfloat16) for kind, shape in SHAPES.items()}

    def gather_and_broadcast():
        for name in (f"{layer}.{kind}" for layer in range(LAYERS) for kind in SHAPES):
            whole = stacks[name].full_tensor() if rank < 2 else buffers[name.split(".")[1]]
            if rank != 1:
                dist.broadcast(whole, 0, to_servers)
            if engine:
                engine.load_weights(to_checkpoint({name: whole}).items())

    results = []
    for call in (transfer.run, gather_and_broadcast):
        weights = [engine.w13.zero_(), engine.w2.zero_()] if engine else []
        call()
        results = results or [weight.clone() for weight in weights]
        assert all(map(torch.equal, results, weights))
    calls = {call: partial(nullcontext, call) for call in (transfer.run, gather_and_broadcast)}
    return race(calls, laps, 1).values()


def main(laps):
    rank, mesh, to_servers = dist.get_rank(), DeviceMesh("cpu", [0, 1]), dist.new_group([0, 2, 3])
    stacks = {
        f"{layer}.{kind}": distribute_tensor(torch.rand(shape).bfloat16(), mesh, [Shard(0)])
        for layer in range(LAYERS if rank < 2 else 0)
        for kind, shape in SHAPES.items()
    }
    say("| 384 tensors, 384 MiB | ms | Gather and broadcast, ms | Speed-up |\n|-|-:|-:|-:|")
    for label, splits_experts in (("Expert parallelism", False), ("Tensor parallelism", True)):
        engine = Engine(rank - 2, splits_experts) if rank >= 2 else None
        ours, theirs = race_one(stacks, engine, to_servers, laps)
        say(f"| {label} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {theirs / ours:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=7)
    on_local_ranks(4, main, parser.parse_args().laps)
