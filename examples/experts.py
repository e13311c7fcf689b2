"""Rebalances the experts of a layer in place, giving the busiest one three replicas.

Run with: torchrun --nproc-per-node 4 examples/experts.py
"""

import torch
import torch.distributed as dist

import shardplan as sp

dist.init_process_group("gloo")
rank = dist.get_rank()

experts = torch.arange(6 * 64 * 32.0).view(6, 64, 32)
before = {0: [0, 1], 1: [2, 3], 2: [4, 5], 3: [0, 1]}
after = {0: [0, 1], 1: [2, 5], 2: [3, 5], 3: [5, 4]}

weights = experts[before[rank]]
plan = sp.plan(*(sp.Layout.from_indices(experts.shape, slots) for slots in (before, after)))
sp.execute(plan, weights, out=weights)

assert torch.equal(weights, experts[after[rank]])
if rank == 0:
    print(f"Sent {plan.cost.total_bytes // experts[0].nbytes} experts; the rest stayed.")
dist.destroy_process_group()
