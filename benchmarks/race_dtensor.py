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


def bare_messages(plan, sends_first):
    """The limit: the plan's bytes between the same ranks, from flat buffers, with no copies."""
    rank, group, messages = dist.get_rank(), dist.group.WORLD, []
    for sender, receiver, _, size in sp.study.per_link(plan).itertuples(index=False):
        if rank in (sender, receiver):
            start, peer = (group.send, receiver) if rank == sender else (group.recv, sender)
            order = (rank == sender) != sends_first, (receiver - sender) % RANKS
            messages.append((order, start, [torch.ones(size, dtype=torch.uint8)], peer))
    messages.sort(key=lambda message: message[0])

    def call():
        for work in [start(flat, peer, 0) for _, start, flat, peer in messages]:
            work.wait()

    return call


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
    plan, out = sp.plan(src, dst, case["dtype"]), ours()
    runners["out"] = partial(nullcontext, lambda: sp.execute(plan, local, out))
    runners |= {first: partial(nullcontext, bare_messages(plan, first)) for first in (True, False)}
    seconds = race(runners, laps)
    dtensor, limit = (
        min(seconds["default"], seconds["min-cost"]),
        min(seconds[True], seconds[False]),
    )
    return seconds["shardplan"], dtensor, seconds["out"], limit


def main(laps, side, drop_in):
    placement_types.shard_dim_alltoall = real_all_to_all
    cases = json.loads(CASES.read_text())
    grids = sorted({tuple(case["src"]["mesh"]) for case in cases})
    meshes = {grid: init_device_mesh("cpu", grid) for grid in grids}
    size = (
        f"{(side or 2048) ** 2 * 4 / 2**20:g} MiB"
        if (side or 2048) >= 512
        else f"{side**2 / 256:g} KiB"
    )
    say(
        f"| {size} | Mesh | ms | DTensor, ms | Speed-up | `out=`, ms | Limit, ms | `out=` / limit |"
    )
    say("|-|-|-:|-:|-:|-:|-:|-:|")
    gains, bounds, excesses = [], [], []
    for case in cases:
        ours, theirs, in_place, limit = race_case(case, meshes, laps, side, drop_in)
        gains.append(theirs / ours)
        bounds.append(theirs / limit)
        excesses += [in_place / limit] * ("P" not in case["id"])
        mesh = "x".join(map(str, case["src"]["mesh"]))
        figures = ours * 1e3, theirs * 1e3, gains[-1], in_place * 1e3, limit * 1e3, in_place / limit
        say(f"| `{case['id']}` | {mesh} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")
    gain, bound, excess = map(statistics.geometric_mean, (gains, bounds, excesses))
    say(f"| Geometric mean | | | | **{gain:.2f}** | | | **{excess:.2f}** without `P` |")
    say(f"\nThe limit itself is {bound:.2f} times as fast as DTensor.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=10)
    parser.add_argument("--side", type=int, help="of the square tensor; 64 makes 16 KiB")
    parser.add_argument("--drop-in", action="store_true", help="race sp.redistribute, not execute")
    arguments = parser.parse_args()
    on_local_ranks(RANKS, main, arguments.laps, arguments.side, arguments.drop_in)
