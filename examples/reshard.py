"""Moves a weight from FSDP over tensor parallelism to plain tensor parallelism.

Run with: torchrun --nproc-per-node 4 examples/reshard.py
"""

import torch
import torch.distributed as dist

import shardplan as sp

dist.init_process_group("gloo")
dp, tp = divmod(dist.get_rank(), 2)

mesh = sp.Mesh((2, 2), names=("dp", "tp"))
src = sp.Layout((1024, 512), mesh, "_S(0,2),S(0)")
dst = sp.Layout((1024, 512), mesh, "R,S(1)")
plan = sp.plan(src, dst, dtype=torch.float32)

weight = torch.arange(1024 * 512, dtype=torch.float32).view(1024, 512)
result = sp.execute(plan, weight.chunk(2)[tp].chunk(2)[dp])
assert torch.equal(result, weight.chunk(2, dim=1)[tp])

if dist.get_rank() == 0:
    print(f"Moved {plan.cost.total_bytes:,} bytes; the floor is {plan.floor.total_bytes:,}.")
dist.destroy_process_group()
