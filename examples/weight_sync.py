"""Syncs a Llama from FSDP2 over tensor parallelism into fused bf16 inference buffers.

torchrun --nproc-per-node 4 examples/weight_sync.py    # inference on the trainers' ranks
torchrun --nproc-per-node 8 examples/weight_sync.py    # inference on ranks 4 to 7
"""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import pad, scaled_dot_product_attention, silu

import shardplan as sp

DIM, HEAD, HEADS, KV_HEADS, FFN, LAYERS = 256, 32, 8, 2, 704, 2
VOCAB, PADDED_VOCAB = 1003, 1024
TP = 4  # of inference. Two ranks share each KV head.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(DIM), nn.RMSNorm(DIM)
        self.q, self.o = (nn.Linear(DIM, DIM, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(DIM, KV_HEADS * HEAD, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(DIM, FFN, bias=False) for _ in range(2))
        self.down = nn.Linear(FFN, DIM, bias=False)

    def forward(self, x):
        h = self.attention_norm(x)
        q, k, v = (f(h).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.RMSNorm(DIM), nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens):
        return self.head(self.norm(self.layers(self.embed(tokens))))


def shard_for_training(model, mesh):
    styles = {f"layers.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    styles |= {f"layers.*.{name}": RowwiseParallel() for name in ("o", "down")}
    styles["embed"] = RowwiseParallel(input_layouts=Replicate())
    styles["head"] = ColwiseParallel(output_layouts=Replicate())
    parallelize_module(model, mesh["tp"], styles)
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    return model


def as_served(weights, t):
    """The buffers of inference rank `t`, cut from whole weights."""
    buffers = {"norm": weights["norm.weight"]}
    for name in ("embed", "head"):
        buffers[name] = pad(weights[f"{name}.weight"], (0, 0, 0, PADDED_VOCAB - VOCAB)).chunk(TP)[t]
    for n in range(LAYERS):
        w = {
            name.split(".")[2]: w for name, w in weights.items() if name.startswith(f"layers.{n}.")
        }
        kv = [w[name].chunk(KV_HEADS)[t * KV_HEADS // TP] for name in ("k", "v")]
        buffers[f"{n}.qkv"] = torch.cat([w["q"].chunk(TP)[t], *kv])
        buffers[f"{n}.gate_up"] = torch.cat([w[name].chunk(TP)[t] for name in ("gate", "up")])
        buffers |= {f"{n}.{name}": w[name].chunk(TP, 1)[t] for name in ("o", "down")}
        buffers |= {f"{n}.{name}": w[name] for name in ("attention_norm", "mlp_norm")}
    return {name: weight.detach().bfloat16() for name, weight in buffers.items()}


def destinations(buffers, ranks, t):
    """For each of the trainers' names: a view of a buffer, and the layout that it is a shard of."""
    row, by_kv_head = sp.Mesh((TP,), ranks=ranks), sp.Mesh((KV_HEADS, TP // KV_HEADS), ranks=ranks)
    norm = sp.Layout((DIM,), row, "R")
    dst = {"norm": (buffers["norm"], norm)}

    slots = PADDED_VOCAB // TP
    words = [max(0, min(slots, VOCAB - slots * n)) for n in range(TP)]
    vocabulary = sp.Layout((VOCAB, DIM), row, f"S(0,sizes={words})")
    dst |= {name: (buffers[name][: words[t]], vocabulary) for name in ("embed", "head")}

    shared_heads = sp.Layout((KV_HEADS * HEAD, DIM), by_kv_head, "S(0),R")
    for n in range(LAYERS):
        q, k, v = buffers[f"{n}.qkv"].split([DIM // TP, HEAD, HEAD])
        gate, up = buffers[f"{n}.gate_up"].chunk(2)
        layer = {
            "q": (q, sp.Layout((DIM, DIM), row, "S(0)")),
            "k": (k, shared_heads),
            "v": (v, shared_heads),
            "o": (buffers[f"{n}.o"], sp.Layout((DIM, DIM), row, "S(1)")),
            "gate": (gate, sp.Layout((FFN, DIM), row, "S(0)")),
            "up": (up, sp.Layout((FFN, DIM), row, "S(0)")),
            "down": (buffers[f"{n}.down"], sp.Layout((DIM, FFN), row, "S(1)")),
            "attention_norm": (buffers[f"{n}.attention_norm"], norm),
            "mlp_norm": (buffers[f"{n}.mlp_norm"], norm),
        }
        dst |= {f"layers.{n}.{name}": pair for name, pair in layer.items()}
    return {f"{name}.weight": pair for name, pair in dst.items()}


def sync_and_check(servers):
    """Returns the transfer, after two syncs that match the unsharded weights bit for bit."""
    rank = dist.get_rank()
    mesh = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    whole = Llama()  # kept only to check against
    for weight in whole.parameters():
        nn.init.normal_(weight, std=0.02)

    src, dst, buffers, model = {}, {}, {}, None
    if rank < 4:
        model = shard_for_training(copy.deepcopy(whole), mesh)
        src = dict(model.named_parameters())
    if rank in servers:
        t = servers.index(rank)
        buffers = {k: torch.zeros_like(v) for k, v in as_served(whole.state_dict(), t).items()}
        dst = destinations(buffers, servers, t)

    transfer = sp.Transfer(src, dst, memory_limit="8MiB")
    for _ in range(2):
        if model:
            model(torch.arange(16).view(2, 8)).sum().backward()
        with torch.no_grad():  # an update whose result every rank can work out
            for weight in (*src.values(), *whole.parameters()):
                weight.mul_(-1.25)
        transfer.run()
        for name, due in as_served(whole.state_dict(), t).items() if buffers else ():
            assert torch.equal(buffers[name], due), name
    return transfer


if __name__ == "__main__":
    dist.init_process_group("gloo")
    plan = sync_and_check(list(range(dist.get_world_size()))[-TP:]).plan
    dist.barrier()
    if dist.get_rank() == 0:
        ratio = plan.cost.total_bytes / plan.floor.total_bytes
        print(f"Synced {len(plan.tensors)} tensors twice, bit for bit, at {ratio:.2f}x the floor.")
    dist.destroy_process_group()
