"""Times a Llama's training step on 4 local ranks, with and without patch_dtensor.

The model runs under FSDP2, tensor and sequence parallelism, and selective checkpointing.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from race_dtensor import real_all_to_all
from timing import on_local_ranks, race, say
from torch._inductor.compile_fx import compile_fx
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, placement_types
from torch.distributed.tensor._redistribute import use_min_cost_redistribution_plan
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import shardplan as sp
from shardplan.cli.trial import bytes_written

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import weight_sync as llama

llama.LAYERS, llama.VOCAB = 4, 1024
BATCH, TOKENS = 2, 128
# What torchtitan's selective checkpointing keeps.
KEPT = [
    torch.ops.aten.mm.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
]


class GatheredNorm(torch.nn.Module):
    """A norm on a part of the sequence, and then one gather for all the projections after it."""

    def __init__(self, norm, mesh):
        super().__init__()
        self.norm = parallelize_module(norm, mesh, SequenceParallel())

    def forward(self, x):
        return self.norm(x).redistribute(placements=[Replicate()], async_op=True)


def parallel_llama(mesh, compiled):
    torch.manual_seed(0)
    model, tp = llama.Llama(), mesh["tp"]
    styles = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    styles |= {f"layers.*.{n}": RowwiseParallel(output_layouts=Shard(1)) for n in ("o", "down")}
    styles["embed"] = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
    styles["head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, tp, styles)
    model.norm = GatheredNorm(model.norm, tp)

    def inductor(graph, inputs):
        """Each model has a backend of its own, so that Dynamo gives it graphs of its own."""
        return compile_fx(graph, inputs)

    for number, block in enumerate(model.layers):
        block.attention_norm = GatheredNorm(block.attention_norm, tp)
        block.mlp_norm = GatheredNorm(block.mlp_norm, tp)
        contexts = partial(create_selective_checkpoint_contexts, KEPT)
        block = checkpoint_wrapper(block, context_fn=contexts, preserve_rng_state=False)
        if compiled:
            block = torch.compile(block, backend=inductor, fullgraph=True)
        model.layers[number] = fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


class Muon:
    """Orthogonalises each block's updates. A rank takes whole matrices, a quarter of each stack."""

    def __init__(self, model, mesh):
        self.mesh, self.alike = mesh, defaultdict(list)
        for weight in model.layers.parameters():
            if weight.ndim == 2:
                self.alike[weight.shape, weight.placements].append(weight)
        self.momenta = dict.fromkeys(self.alike, 0)
        in_stacks = {id(weight) for own in self.alike.values() for weight in own}
        self.rest = torch.optim.AdamW([w for w in model.parameters() if id(w) not in in_stacks])

    @torch.no_grad()
    def step(self):
        self.rest.step()
        for kind, weights in self.alike.items():
            gradients = torch.stack([weight.grad.to_local() for weight in weights])
            self.momenta[kind] = 0.95 * self.momenta[kind] + gradients
            home = list(map(one_dim_later, weights[0].placements))
            stack = DTensor.from_local(self.momenta[kind], self.mesh, home)
            whole = stack.redistribute(placements=[Shard(0), Shard(0)])
            updates = DTensor.from_local(orthogonal(whole.to_local()), self.mesh, whole.placements)
            updates = updates.redistribute(placements=home).to_local()
            for weight, update in zip(weights, updates, strict=True):
                weight.to_local().sub_(update, alpha=0.002)


def one_dim_later(shard):
    if isinstance(shard, placement_types._StridedShard):
        return placement_types._StridedShard(shard.dim + 1, split_factor=shard.split_factor)
    return Shard(shard.dim + 1)


def orthogonal(matrices):
    """Five Newton-Schulz iterations, with Muon's coefficients."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonal(matrices.mT).mT.contiguous()
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


class Trainer:
    def __init__(self, mesh, compiled, muon):
        self.model, self.losses = parallel_llama(mesh, compiled), []
        self.optimizer = (
            Muon(self.model, mesh) if muon else torch.optim.AdamW(self.model.parameters())
        )
        self.data = torch.Generator().manual_seed(mesh["dp"].get_local_rank())

    def step(self, planner=nullcontext):
        """`planner` wraps the optimizer alone, as DTensor's min-cost one fails on the embedding."""
        tokens = torch.randint(llama.VOCAB, (BATCH, TOKENS + 1), generator=self.data)
        loss = cross_entropy(self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        with planner():
            self.optimizer.step()
        self.model.zero_grad()
        self.losses.append(loss.item())


@contextmanager
def patched(call):
    with sp.patch_dtensor():
        yield call


def with_min_cost(step):
    return nullcontext(partial(step, partial(use_min_cost_redistribution_plan, True)))


def sent_by_all(runner):
    """The bytes that the kernel counts for a warm step, over all ranks."""
    with runner() as step:
        step()
        dist.barrier()
        before = bytes_written()
        step()
        dist.barrier()
        sent = torch.tensor(bytes_written() - before)
    dist.all_reduce(sent)
    return sent.item()


def race_step(title, mesh, laps, compiled=False, muon=False):
    ways = {"patched": patched, "default": nullcontext}
    if muon:
        ways["min-cost"] = with_min_cost
    trainers = {name: Trainer(mesh, compiled, muon) for name in ways}
    runners = {name: partial(way, trainers[name].step) for name, way in ways.items()}
    sent = {name: sent_by_all(runner) / 2**20 for name, runner in runners.items()}
    seconds = race(runners, laps)
    peer = min(ways.keys() - {"patched"}, key=seconds.get)
    losses = (torch.tensor(trainers[name].losses) for name in ("patched", peer))
    gap = torch.sub(*losses).abs().max()
    dist.all_reduce(gap, dist.ReduceOp.MAX)
    times = f"{seconds[peer] * 1e3:.0f} | {seconds['patched'] / seconds[peer]:.2f}"
    steps = len(trainers[peer].losses)
    say(f"| {title} | {times} | {sent[peer]:.2f} | {sent['patched']:.2f} | {gap:g} in {steps} |")


def main(laps, eager_only):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # nothing changes its output in place
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    header = "DTensor, ms | Patched / DTensor | MiB sent | Patched | Largest gap in loss, steps"
    say(f"| On {dist.get_backend()} | {header} |\n|-|-:|-:|-:|-:|-:|")
    race_step("AdamW, eager", mesh, laps)
    if not eager_only:
        race_step("AdamW, inductor", mesh, laps, compiled=True)
    placement_types.shard_dim_alltoall = real_all_to_all
    race_step("Muon, eager", mesh, laps // 2, muon=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=12)
    parser.add_argument("--backend", choices=["gloo", "other"], default="gloo")
    parser.add_argument("--eager-only", action="store_true")
    arguments = parser.parse_args()
    on_local_ranks(4, main, arguments.laps, arguments.eager_only, backend=arguments.backend)
