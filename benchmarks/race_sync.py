"""Moves a whole model on 4 local ranks, beside full_tensor() and torch.distributed.checkpoint."""

import argparse
import tempfile
import warnings
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from memory import race_to_fill
from race_dtensor import real_all_to_all, torch_placements
from timing import on_local_ranks, race, say
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, placement_types

import shardplan as sp

DIM, KV, FFN, VOCAB, LAYERS = 768, 192, 2048, 8192, 12
LIMIT = "16MiB"
COLUMNS, ROWS, NORM = ("_S(0,2),S(0)", "S(0)"), ("S(0),S(1)", "S(1)"), ("S(0),R", "R")


def weights():
    yield from ((name, (VOCAB, DIM), COLUMNS) for name in ("embed", "head"))
    yield "norm", (DIM,), NORM
    for n in range(LAYERS):
        rows = {"q": DIM, "k": KV, "v": KV, "gate": FFN, "up": FFN}
        yield from ((f"{n}.{name}", (count, DIM), COLUMNS) for name, count in rows.items())
        yield from ((f"{n}.{name}", (DIM, k), ROWS) for name, k in (("o", DIM), ("down", FFN)))
        yield from ((f"{n}.{name}", (DIM,), NORM) for name in ("attention_norm", "mlp_norm"))


def distributed(shape, mesh, text, seed):
    """Replicas get the same values."""
    placements = torch_placements(text)
    place = [
        c * (not p.is_replicate()) for c, p in zip(mesh.get_coordinate(), placements, strict=True)
    ]
    torch.manual_seed(hash((seed, *place)) % 2**32)
    local = torch.rand(sp.Layout(shape, sp.Mesh(mesh.shape), text).local_shape(dist.get_rank()))
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def race_model(train, serve, folder, laps):
    src, dst = (
        {
            name: distributed(shape, mesh, pair[side], n)
            for n, (name, shape, pair) in enumerate(weights())
        }
        for side, mesh in enumerate((train, serve))
    )
    free, limited = (sp.Transfer(src, dst, memory_limit=limit) for limit in (None, LIMIT))

    def gather_and_slice():
        for name, tensor in src.items():
            whole, (placement,) = tensor.full_tensor(), dst[name].placements
            own = whole.chunk(4, placement.dim)[dist.get_rank()] if placement.is_shard() else whole
            dst[name].to_local().copy_(own)

    def through_a_checkpoint():
        dcp.save(src, storage_writer=dcp.FileSystemWriter(folder, sync_files=False))
        dcp.load(dst, checkpoint_id=folder)

    calls = {
        "`Transfer.run()`": free.run,
        f"`Transfer.run()` within {LIMIT}": limited.run,
        "`full_tensor()` and slice": gather_and_slice,
        "Checkpoint, saved without fsync, and loaded": through_a_checkpoint,
    }
    race_to_fill(dst, calls, laps)


def race_small_tensors(mesh, laps):
    src, dst = (
        {str(n): distributed((32, 32), mesh, text, n) for n in range(1000)}
        for text in ("S(0)", "S(1)")
    )
    transfer = sp.Transfer(src, dst)

    def one_by_one():
        return [tensor.redistribute(mesh, [Shard(1)]).to_local() for tensor in src.values()]

    transfer.run()
    assert all(map(torch.equal, one_by_one(), (tensor.to_local() for tensor in dst.values())))
    calls = {call: partial(nullcontext, call) for call in (transfer.run, one_by_one)}
    ours, theirs = race(calls, laps, 1).values()
    say("\n| 1,000 tensors of 4 KiB, `S(0)` to `S(1)` | ms | Times as long |\n|-|-:|-:|")
    say(f"| `Transfer.run()` | {ours * 1e3:.0f} | 1.00 |")
    say(f"| `DTensor.redistribute` on each | {theirs * 1e3:.0f} | {theirs / ours:.1f} |")


def main(folder, laps):
    warnings.simplefilter("ignore")
    placement_types.shard_dim_alltoall = real_all_to_all
    serve = init_device_mesh("cpu", (4,))
    race_model(init_device_mesh("cpu", (2, 2)), serve, folder, laps)
    race_small_tensors(serve, min(laps, 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=7)
    with tempfile.TemporaryDirectory() as checkpoint:
        on_local_ranks(4, main, checkpoint, parser.parse_args().laps)
