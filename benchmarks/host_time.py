"""Times the host's work for the usual moves of training, as one rank of 256 on the fake backend."""

import argparse
import logging
import statistics
import time
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from race_dtensor import torch_placements
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardplan as sp

# The tensors are small, so that copies do not hide the cost of a call.
SMALL = (64, 64)
MOVES = [
    (SMALL, "tp", "S(1)", "R"),
    (SMALL, "tp", "P", "S(1)"),
    (SMALL, "tp", "P", "R"),
    (SMALL, "tp", "S(0)", "S(1)"),
    (SMALL, "tp", "R", "S(0)"),
    (SMALL, "dp,tp", "S(0),S(1)", "S(0),R"),
    (SMALL, "dp,tp", "S(0),P", "S(0),S(1)"),
    (SMALL, "dp,tp", "P,S(1)", "S(0),S(1)"),
    (SMALL, "dp,tp", "_S(0,8),S(0)", "R,S(0)"),
    (SMALL, "dp,tp", "S(0),S(0)", "R,R"),
    (SMALL, "pp,dp,tp", "R,S(0),P", "R,S(0),R"),
    ((), "dp,tp", "P,P", "R,R"),
]


def race_move(tensor, placements, topology, laps, calls=50):
    """Returns the median seconds of a call for DTensor, the patch and redistribute."""
    contestants = [
        (nullcontext, DTensor.redistribute),
        (partial(sp.patch_dtensor, topology=topology), DTensor.redistribute),
        (nullcontext, partial(sp.redistribute, topology=topology)),
    ]
    seconds, mesh = [[] for _ in contestants], tensor.device_mesh
    for _ in range(laps):
        for own, (context, redistribute) in zip(seconds, contestants, strict=True):
            with context():
                redistribute(tensor, mesh, placements)
                started = time.perf_counter()
                for _ in range(calls):
                    redistribute(tensor, mesh, placements)
                own.append((time.perf_counter() - started) / calls)
    return list(map(statistics.median, seconds))


def main(laps, topology):
    torch.set_num_threads(1)
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    dist.init_process_group("fake", store=FakeStore(), rank=77, world_size=256)
    whole = init_device_mesh("cpu", (4, 8, 8), mesh_dim_names=("pp", "dp", "tp"))
    print("| Move | Mesh | DTensor, µs | Patched / DTensor | `redistribute` / DTensor |")
    print("|-|-|-:|-:|-:|")
    rows = []
    for shape, names, source, target in MOVES:
        mesh, before = whole[tuple(names.split(","))], torch_placements(source)
        local = torch.zeros(sp.Layout(shape, sp.Mesh(mesh.shape), source).local_shape(0))
        tensor = DTensor.from_local(local, mesh, before).requires_grad_()
        theirs, *ours = race_move(tensor, torch_placements(target), topology, laps)
        rows.append([own / theirs for own in ours])
        move = f"`{source} -> {target}`{'' if shape else ', a scalar'}"
        print(f"| {move} | {names} | {theirs * 1e6:.0f} | {rows[-1][0]:.2f} | {rows[-1][1]:.2f} |")
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*rows, strict=True))
    print(f"| Geometric mean | | | {' | '.join(means)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=30)
    parser.add_argument("--topology", type=sp.Topology.preset, help="a preset, such as h100")
    arguments = parser.parse_args()
    main(arguments.laps, arguments.topology)
