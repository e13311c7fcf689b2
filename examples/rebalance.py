"""Evens out a point cloud after each rank has dropped some of its points.

Run with: torchrun --nproc-per-node 4 examples/rebalance.py
"""

import torch
import torch.distributed as dist

import shardplan as sp

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

line = torch.linspace(0, 1, 1000 * ranks)
cloud = torch.stack([line, (40 * line).sin(), (40 * line).cos()], dim=1)


def cropped(points):
    return points[points[:, 0] < 0.6]


points = cropped(cloud.chunk(ranks)[rank])
uneven = sp.layout_from_local(points, "S(0)")
plan = sp.plan(uneven, sp.Layout(uneven.shape, uneven.mesh, "B(0)"))
points = sp.execute(plan, points)

assert torch.equal(points, cropped(cloud).tensor_split(ranks)[rank])
if rank == 0:
    print(f"From {uneven} to {len(points)} points a rank.")
dist.destroy_process_group()
