"""A trainer under FSDP2 publishes its weights, and inference jobs of any width come and go.

Start each in its own terminal, in any order, and stop the trainer with Ctrl-C:

    torchrun --standalone --nproc-per-node 2 examples/publish.py train 127.0.0.1:29600
    torchrun --standalone --nproc-per-node 1 examples/publish.py serve 127.0.0.1:29600
    torchrun --standalone --nproc-per-node 2 examples/publish.py serve 127.0.0.1:29600
"""

import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardplan as sp

PROBE = torch.linspace(-1, 1, 64)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    # The trainer's answer to the probe travels with its weights, so that a server can check them.
    model.register_buffer("answer", torch.zeros(64))
    return model


def train(address, mesh):
    model = fully_shard(build(), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    with sp.Publisher(model, address) as publisher:
        while True:
            batch = torch.randn(8, 64)
            (model(batch) - batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                model.answer.copy_(model(PROBE))
            model.reshard()
            publisher.publish()
            time.sleep(0.3)


@torch.no_grad()
def serve(address, mesh):
    model = parallelize_module(build(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with sp.Subscriber(model, address, timeout=120) as subscriber:
        for _ in range(3):
            version = subscriber.pull()
            torch.testing.assert_close(model(PROBE[None])[0], model.answer)
            if dist.get_rank() == 0:
                print(
                    f"At version {version}, tp={mesh.size()} has the trainer's outputs.", flush=True
                )


if __name__ == "__main__":
    role, address = sys.argv[1:]
    dist.init_process_group("gloo")
    {"train": train, "serve": serve}[role](
        address, init_device_mesh("cpu", (dist.get_world_size(),))
    )
    dist.destroy_process_group()
