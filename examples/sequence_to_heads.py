"""Attention over a sequence of which every rank holds a different length, forward and backward.

Run with: torchrun --nproc-per-node 4 examples/sequence_to_heads.py
"""

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention as attention

import shardplan as sp

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
lengths = [3 + 5 * n for n in range(ranks)]

torch.manual_seed(0)
whole = torch.randn(3, 2 * ranks, sum(lengths), 16, requires_grad=True)  # qkv, heads, tokens, width
qkv = whole.detach().split(lengths, dim=2)[rank].requires_grad_()

# Each rank trades its tokens of all heads for all tokens of its heads, and back.
q, k, v = sp.collectives.all_to_all(qkv, split_dim=1, concat_dim=2)
result = sp.collectives.all_to_all(attention(q, k, v), split_dim=1, concat_dim=0, sizes=lengths)
result.square().sum().backward()

expected = attention(*whole)
expected.square().sum().backward()
torch.testing.assert_close(result, expected.split(lengths, dim=1)[rank])
torch.testing.assert_close(qkv.grad, whole.grad.split(lengths, dim=2)[rank])
if rank == 0:
    print(f"Values and gradients match for lengths {lengths}.")
dist.destroy_process_group()
