"""Orthogonalises each gradient of an FSDP2 model on one rank, as the Muon optimizer does.

Run with: torchrun --nproc-per-node 4 examples/muon.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardplan as sp

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(30, 30, bias=False) for _ in range(8)))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
updates = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}

mine = sp.owned(updates)
gather = sp.Transfer(updates, mine)
scatter = gather.reverse()

for _ in range(3):
    model.zero_grad()
    model(torch.randn(64, 30)).square().mean().backward()
    for name, weight in model.named_parameters():
        updates[name].copy_(weight.grad)
    gather.run()
    for matrix in mine.values():
        left, _, right = torch.linalg.svd(matrix)
        matrix.copy_(left @ right)
    scatter.run()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight -= 0.01 * updates[name]

for update in updates.values():
    whole = update.full_tensor()
    torch.testing.assert_close(whole @ whole.T, torch.eye(30))
if dist.get_rank() == 0:
    print(f"All {len(updates)} updates are orthogonal; rank 0 computed {len(mine)}.")
dist.destroy_process_group()
