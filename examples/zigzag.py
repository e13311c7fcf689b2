"""Causal attention with tokens dealt in a zigzag, so that all ranks have the same work.

Run with: torchrun --nproc-per-node 4 examples/zigzag.py
"""

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as attention

import shardplan as sp

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh, tokens = sp.Mesh((ranks,)), 16 * ranks


def move(local, src, dst):
    shape = (tokens, *local.shape[1:])
    plan = sp.plan(sp.Layout(shape, mesh, src), sp.Layout(shape, mesh, dst), local.dtype)
    return sp.execute(plan, local)


torch.manual_seed(0)
whole = torch.randn(tokens, 32, requires_grad=True)
x = whole.detach().chunk(ranks)[rank].requires_grad_()

positions = torch.arange(tokens)
visible = move(positions, "R", "Z(0)")[:, None] >= positions
keys = move(x, "S(0)", "R")
result = move(attention(move(x, "S(0)", "Z(0)"), keys, keys, visible), "Z(0)", "S(0)")
result.square().sum().backward()

expected = attention(whole, whole, whole, is_causal=True)
expected.square().sum().backward()
torch.testing.assert_close(result, expected.chunk(ranks)[rank])
torch.testing.assert_close(x.grad, whole.grad.chunk(ranks)[rank])
work = sp.collectives.all_gather(visible.sum()[None])
if rank == 0:
    print(f"Values and gradients match; ranks score {work.tolist()} pairs.")
dist.destroy_process_group()
