"""Audits the moves of a 512-GPU job in one process, with no GPU and no memory for its tensors.

python examples/audit.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.functional import silu
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp

DIM, FFN, LAYERS, BATCH, TOKENS = 8192, 28672, 4, 64, 8192

# This process is rank 0 of 512, and its collectives return at once.
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=512)
mesh = init_device_mesh("cpu", (64, 8), mesh_dim_names=("dp", "tp"))


def sharded(shape, placements):
    local = sp.Layout(shape, sp.Mesh(mesh.shape), placements).local_shape(0)
    tensor = torch.empty(local, dtype=torch.bfloat16, device="meta")
    return DTensor.from_local(tensor, mesh, placements).requires_grad_()


ups = [sharded((DIM, FFN), [Shard(0), Shard(1)]) for _ in range(LAYERS)]
downs = [sharded((FFN, DIM), [Shard(1), Shard(0)]) for _ in range(LAYERS)]
x = sharded((BATCH, TOKENS, DIM), [Shard(0), Shard(1)])

with sp.patch_dtensor(observe=True, topology=sp.Topology.preset("h100")) as audit:
    for up, down in zip(ups, downs, strict=True):
        tokens = x.redistribute(placements=[Shard(0), Replicate()])
        hidden = silu(tokens @ up.redistribute(placements=[Replicate(), Shard(1)]))
        summands = hidden @ down.redistribute(placements=[Replicate(), Shard(0)])
        x = summands.redistribute(placements=[Shard(0), Shard(1)])
    x.sum().backward()
    # A checkpoint that keeps whole rows, a 512th on each rank.
    rows = [weight.detach().redistribute(placements=[Shard(0), Shard(0)]) for weight in downs]

print(audit.report())
dist.destroy_process_group()
