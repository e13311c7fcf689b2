"""Races shardplan against DTensor.redistribute on 4 local ranks over gloo."""

import argparse
import json
import re
import statistics
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from timing import on_local_ranks, race, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    _redistribute,
    placement_types,
)

import shardplan as sp

CASES = Path(__file__).parents[1] / "tests" / "cases" / "speed.json"
RANKS = 4


def real_all_to_all(local, gather_dim, shard_dim, mesh, mesh_dim):
    """What DTensor does on GPUs. On a CPU mesh it would gather everything and slice."""
    ranks = mesh.size(mesh_dim)
    send = local.unflatten(shard_dim, (ranks, -1)).movedim(shard_dim, 0).contiguous()
    received = torch.empty_like(send)
    dist.all_to_all_single(received, send, group=mesh.get_group(mesh_dim))
    return received.movedim(0, gather_dim).flatten(gather_dim, gather_dim + 1).contiguous()


def torch_placements(text):
    builders = {
        "R": Replicate,
        "P": Partial,
        "S": lambda dim: Shard(int(dim)),
        "_S": lambda dim, factor: placement_types._StridedShard(int(dim), split_factor=int(factor)),
    }
    words = re.findall(r"(_S|[RPS])(?:\(([^)]*)\))?", text)
    return [builders[name](*filter(None, arguments.split(","))) for name, arguments in words]


@contextmanager
def dtensor_runner(call, min_cost):
    with _redistribute.use_min_cost_redistribution_plan(min_cost):
        _redistribute._gen_transform_infos.cache_clear()
        yield call


def race_case(case, meshes, laps, side, drop_in):
    shape, grid = (side, side) if side else tuple(case["shape"]), tuple(case["src"]["mesh"])
    texts = [case[side]["placements"] for side in ("src", "dst")]
    src, dst = (sp.Layout(shape, sp.Mesh(grid), text) for text in texts)
    # Replicas get the same seed. Whole numbers make any order of summing exact.
    replicated = [axis for axis, p in enumerate(torch_placements(texts[0])) if p.is_replicate()]
    place = [0 if a in replicated else c for a, c in enumerate(meshes[grid].get_coordinate())]
    torch.manual_seed(sum(c * RANKS**axis for axis, c in enumerate(place)))
    local = torch.randint(2**20, src.local_shape(dist.get_rank())).to(getattr(torch, case["dtype"]))
    whole = torch.empty(shape, device="meta")
    before, after = map(torch_placements, texts)
    tensor = DTensor.from_local(
        local, meshes[grid], before, shape=whole.shape, stride=whole.stride()
    )

    def ours():
        if drop_in:
            return sp.redistribute(tensor, meshes[grid], after).to_local()
        return sp.execute(sp.plan(src, dst, case["dtype"]), local)

    def theirs():
        return tensor.redistribute(meshes[grid], after).to_local()

    runners = {
        "shardplan": partial(nullcontext, ours),
        "default": partial(dtensor_runner, theirs, min_cost=False),
        "min-cost": partial(dtensor_runner, theirs, min_cost=True),
    }
    for name, runner in runners.items():
        with runner() as call:
            assert torch.equal(call(), ours()), f"{name} disagrees on {case['id']}"
    return race(runners, laps)


def main(laps, side, drop_in):
    placement_types.shard_dim_alltoall = real_all_to_all
    cases = json.loads(CASES.read_text())
    grids = sorted({tuple(case["src"]["mesh"]) for case in cases})
    meshes = {grid: init_device_mesh("cpu", grid) for grid in grids}
    say(f"torch {torch.__version__}, {RANKS} ranks, gloo; median of {3 * laps} calls\n")
    say("| Case | Mesh | shardplan, ms | DTensor, ms | Speed-up |\n|-|-|-:|-:|-:|")
    ratios = []
    for case in cases:
        seconds = race_case(case, meshes, laps, side, drop_in)
        ours, theirs = seconds.pop("shardplan"), min(seconds.values())
        ratios.append(theirs / ours)
        mesh = "x".join(map(str, case["src"]["mesh"]))
        figures = f"{ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ratios[-1]:.2f}"
        say(f"| `{case['id']}` | {mesh} | {figures} |")
    say(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}.")
    say("DTensor has a real all-to-all and the faster of its two planners.")
    say("gloo's reduce_scatter moves twice the ideal bytes, which slows DTensor from P to S.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=10)
    parser.add_argument("--side", type=int, help="of the square tensor; 64 makes 16 KiB")
    parser.add_argument("--drop-in", action="store_true", help="race sp.redistribute, not execute")
    arguments = parser.parse_args()
    on_local_ranks(RANKS, main, arguments.laps, arguments.side, arguments.drop_in)
