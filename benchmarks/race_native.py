"""Races redistribute against DTensor on NCCL, or on the CPU on gloo under another name."""

import argparse
import json
import statistics
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from race_dtensor import CASES, RANKS, dtensor_runner, real_all_to_all, torch_placements
from timing import on_local_ranks, race, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, placement_types

import shardplan as sp


def race_case(case, mesh, side, laps):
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
    runners = {
        "shardplan": partial(nullcontext, ours),
        "default": partial(dtensor_runner, theirs, min_cost=False),
        "min-cost": partial(dtensor_runner, theirs, min_cost=True),
    }
    for name, runner in runners.items():
        with runner() as call:
            assert torch.equal(call(), ours()), f"{name} disagrees on {case['id']}"
    seconds = race(runners, laps)
    return min(seconds["default"], seconds["min-cost"]) / seconds["shardplan"]


def main(device, laps):
    if device == "cpu":
        placement_types.shard_dim_alltoall = real_all_to_all
    cases = json.loads(CASES.read_text())
    grids = sorted({tuple(case["src"]["mesh"]) for case in cases})
    meshes = {grid: init_device_mesh(device, grid) for grid in grids}
    sides = (128, 2048, 16384) if device == "cuda" else (128, 2048)
    sizes = [
        f"{side**2 / 2**19:g} MiB" if side > 512 else f"{side**2 / 512:g} KiB" for side in sides
    ]
    say(f"| Speed-up in bfloat16 | Mesh | {' | '.join(sizes)} |\n|-|-|{'-:|' * len(sides)}")
    rows = []
    for case in cases:
        mesh = meshes[tuple(case["src"]["mesh"])]
        rows.append([race_case(case, mesh, side, laps) for side in sides])
        gains = " | ".join(f"{gain:.2f}" for gain in rows[-1])
        say(f"| `{case['id']}` | {'x'.join(map(str, mesh.shape))} | {gains} |")
    means = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*rows, strict=True))
    say(f"| Geometric mean | | {' | '.join(means)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cpu")
    parser.add_argument("--laps", type=int, default=5)
    arguments = parser.parse_args()
    backend = "nccl" if arguments.device == "cuda" else "other"
    on_local_ranks(RANKS, main, arguments.device, arguments.laps, backend=backend)
