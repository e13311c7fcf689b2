"""Races redistribute against DTensor on NCCL, on gloo under another name, or simulated."""

import argparse
import json
import statistics
import sys
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from race_dtensor import CASES, RANKS, dtensor_runner, real_all_to_all, torch_placements
from timing import on_local_ranks, race, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, placement_types

import shardplan as sp

if "sim" in sys.argv:  # also in each rank, which imports this file before it joins the group
    import simulated

    simulated.install()

BACKENDS = {"cuda": "nccl", "cpu": "other", "sim": "simccl"}
SIDES = {"cuda": (128, 2048, 16384), "cpu": (128, 2048), "sim": (128,)}


def race_case(case, mesh, side, laps):
    """The speed-up over the faster of DTensor's planners, or None if both raise."""
    before, after = (torch_placements(case[end]["placements"]) for end in ("src", "dst"))
    source = sp.Layout((side, side), sp.Mesh(mesh.shape), case["src"]["placements"])
    # Replicas get the same seed. Small whole numbers make any order of summing exact.
    place = [
        0 if p.is_replicate() else c for p, c in zip(before, mesh.get_coordinate(), strict=True)
    ]
    torch.manual_seed(sum(c * RANKS**axis for axis, c in enumerate(place)))
    local = torch.randint(32, source.local_shape(dist.get_rank())).to(
        mesh.device_type, torch.bfloat16
    )
    tensor = DTensor.from_local(
        local, mesh, before, shape=torch.Size(source.shape), stride=(side, 1)
    )

    def finished(redistribute):
        result = redistribute(tensor, mesh, after).to_local()
        torch.get_device_module(mesh.device_type).synchronize()
        return result

    ours, theirs = partial(finished, sp.redistribute), partial(finished, DTensor.redistribute)
    result, rivals = ours(), {}
    for name, min_cost in (("default", False), ("min-cost", True)):
        runner = partial(dtensor_runner, theirs, min_cost=min_cost)
        with runner() as call:
            try:
                due = call()
            except (ValueError, NotImplementedError):
                # torch 2.11 refuses some strided shards while it plans, so on all ranks alike.
                continue
        assert torch.equal(due, result), f"{name} disagrees on {case['id']}"
        rivals[name] = runner
    if not rivals:
        return None
    seconds = race({"shardplan": partial(nullcontext, ours), **rivals}, laps)
    return min(seconds[name] for name in rivals) / seconds["shardplan"]


def main(device, laps):
    if device != "cuda":
        placement_types.shard_dim_alltoall = real_all_to_all
    cases = json.loads(CASES.read_text())
    grids = sorted({tuple(case["src"]["mesh"]) for case in cases})
    meshes = {grid: init_device_mesh(device, grid) for grid in grids}
    if device == "sim":  # `race` compares the ranks' times on the device that the group names
        dist.group.WORLD.bound_device_id = torch.device("sim", 0)
    sides = SIDES[device]
    sizes = [
        f"{side**2 / 2**19:g} MiB" if side > 512 else f"{side**2 / 512:g} KiB" for side in sides
    ]
    say(f"| Speed-up in bfloat16 | Mesh | {' | '.join(sizes)} |\n|-|-|{'-:|' * len(sides)}")
    rows = []
    for case in cases:
        mesh = meshes[tuple(case["src"]["mesh"])]
        rows.append([race_case(case, mesh, side, laps) for side in sides])
        gains = " | ".join("DTensor cannot" if gain is None else f"{gain:.2f}" for gain in rows[-1])
        say(f"| `{case['id']}` | {'x'.join(map(str, mesh.shape))} | {gains} |")
    columns = (filter(None, column) for column in zip(*rows, strict=True))
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in columns)
    say(f"| Geometric mean | | {' | '.join(means)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=BACKENDS, default="cpu")
    parser.add_argument("--laps", type=int, default=5)
    arguments = parser.parse_args()
    backend = BACKENDS[arguments.device]
    on_local_ranks(RANKS, main, arguments.device, arguments.laps, backend=backend)
