"""Races sp.redistribute against PhysicsNeMo's ShardTensor.redistribute, on uneven shards."""

import argparse
import statistics
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from timing import on_local_ranks, race, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard

import shardplan as sp

SIDE, SIZES = 2048, [800, 200, 448, 600]
CASES = [
    (Shard(0), Shard(1)),
    (Shard(1), Shard(0)),
    (Shard(0), Replicate()),
    (Shard(1), Replicate()),
    (Partial(), Shard(0)),
]


def main(laps):
    from physicsnemo.domain_parallel import ShardTensor

    mesh, ratios = init_device_mesh("cpu", (4,)), []
    say("| Case | shardplan, ms | ShardTensor, ms | Speed-up |\n|-|-:|-:|-:|")
    for src, dst in CASES:
        torch.manual_seed(0)
        local = torch.randint(2**20, (SIDE, SIDE)).float()
        if src.is_shard():
            local = local.split(SIZES, src.dim)[dist.get_rank()].contiguous()
        tensor = ShardTensor.from_local(local, mesh, [src])

        def moved(call, tensor=tensor, dst=dst):
            return call(tensor, mesh, [dst]).to_local()

        calls = [partial(moved, call) for call in (sp.redistribute, ShardTensor.redistribute)]
        try:
            agree = torch.equal(calls[0](), calls[1]())
        except RuntimeError as error:
            say(f"| `{src} -> {dst}` | | fails on gloo: {str(error).splitlines()[0][:70]} | |")
            continue
        assert agree, f"the results differ for {src} -> {dst}"
        ours, theirs = race({call: partial(nullcontext, call) for call in calls}, laps).values()
        ratios.append(theirs / ours)
        say(f"| `{src} -> {dst}` | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {ratios[-1]:.2f} |")
    say(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=10)
    on_local_ranks(4, main, parser.parse_args().laps)
