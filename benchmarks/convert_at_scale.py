"""Times one rank's tracing and planning for DeepSeek-V3, between stacked and separate experts.

The model is transformers' own, on torch's fake backend. Its memory is never touched.
"""

import logging
import multiprocessing
import resource
import time
from collections import defaultdict
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.core_model_loading import revert_weight_conversion

import shardplan as sp

RANKS, SERVERS = 256, 16
CASES = {"FSDP over 256": None, "32 groups of experts, FSDP over 8 in each": (32, 8)}


def servers_of(model):
    """Return a 16th of the rows of every tensor of the checkpoint."""
    dst, names = {}, defaultdict(list)
    for name, whole in revert_weight_conversion(model, model.state_dict()).items():
        names[whole.shape].append(name)
    for shape, own in names.items():
        layout = sp.Layout(shape, sp.Mesh((SERVERS,)), "S(0)")
        for first in range(0, len(own), 256):
            some = own[first : first + 256]
            block = torch.empty(len(some), *layout.local_shape(0), dtype=torch.bfloat16)
            dst |= {name: (shard, layout) for name, shard in zip(some, block, strict=True)}
    return dst


def shard(model, grid):
    mesh, placed = DeviceMesh("cpu", torch.arange(RANKS).view(grid or RANKS)), set()
    for name, stack in list(model.named_parameters()) if grid else ():
        if stack.ndim == 3:
            owner, _, key = name.rpartition(".")
            sharded = torch.nn.Parameter(distribute_tensor(stack, mesh, [Shard(0), Shard(1)]))
            setattr(model.get_submodule(owner), key, sharded)
            placed.add(sharded)
    fully_shard(model, mesh=DeviceMesh("cpu", range(RANKS)), ignored_params=placed)
    model.to_empty(device="cpu")


def plan(grid):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(DeepseekV3Config()).bfloat16()
    dst = servers_of(model)
    shard(model, grid)
    logger, records = logging.getLogger("shardplan"), BufferingHandler(100)
    logger.addHandler(records)
    logger.setLevel(logging.INFO)
    started = time.time()
    transfer = sp.Transfer(model, dst)
    planned = next(one.created for one in records.buffer if one.msg.startswith("Planned"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return len(transfer.plan.tensors), planned - started, time.time() - started, peak


if __name__ == "__main__":
    print("| Trainers | Tensors | Traced and planned, s | Also lowered, s | Peak, MiB |")
    print("|-|-:|-:|-:|-:|")
    for label, grid in CASES.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            count, planned, lowered, peak = pool.apply(plan, (grid,))
        print(f"| {label} | {count:,} | {planned:.1f} | {lowered:.1f} | {peak:.0f} |", flush=True)
