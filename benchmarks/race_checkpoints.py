"""Loads a DCP folder of 1 GiB into other layouts, and saves a model, beside torch's own tools."""

import argparse
import shutil
import tempfile
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from race_load import model
from timing import on_local_ranks, race, say
from torch.distributed.device_mesh import DeviceMesh

import shardplan as sp


def row(label, runners, laps):
    ours, theirs = race(runners, laps, 1).values()
    say(f"| {label} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {theirs / ours:.2f} |")


def race_loads(folder, four, laps):
    targets = {
        "4 shards of rows, as saved": (four, "S(0)"),
        "3 shards of rows": (DeviceMesh("cpu", range(3)), "S(0)"),
        "tp=4": (four, None),
        "4 shards of columns": (four, "S(-1)"),
        "4 replicas": (four, "R"),
    }
    say("| DCP into | `sp.load`, ms | `dcp.load`, ms | Speed-up |\n|-|-:|-:|-:|")
    for label, (mesh, placements) in targets.items():
        dst = model(mesh, placements) if mesh.get_coordinate() else {}
        calls = partial(sp.load, folder, dst), partial(dcp.load, dst, checkpoint_id=folder)
        results = []
        for call in calls:
            shards = [tensor.to_local().zero_() for tensor in dst.values()]
            call()
            results = results or [shard.clone() for shard in shards]
            assert all(map(torch.equal, results, shards))
        row(label, {call: partial(nullcontext, call) for call in calls}, laps)


def race_saves(folder, sources, laps):
    @contextmanager
    def in_a_new_folder(save):
        """Each call gets a folder of its own. They are removed outside the timing."""
        paths = (folder / f"{number}" for number in range(2))
        yield lambda: save(str(next(paths)))
        dist.barrier()
        if not dist.get_rank():
            shutil.rmtree(folder)
        dist.barrier()

    def export(src, path):
        options = {"save_distributed": True, "enable_consolidation": True}
        dcp.save(src, storage_writer=dcp.HuggingFaceStorageWriter(path, **options))

    say("\n| Saving | `sp.save`, ms | torch, ms | Speed-up |\n|-|-:|-:|-:|")
    for label, src in sources.items():
        pairs = {
            "safetensors": (partial(sp.save, src=src), partial(export, src)),
            "DCP": (
                partial(sp.save, src=src, format="dcp"),
                lambda path, src=src: dcp.save(src, checkpoint_id=path),
            ),
        }
        for kind, saves in pairs.items():
            row(f"{label} as {kind}", {one: partial(in_a_new_folder, one) for one in saves}, laps)


def main(folder, laps):
    warnings.simplefilter("ignore")
    four = DeviceMesh("cpu", range(4))
    sources = {"Shards of rows": model(four, "S(0)"), "tp=4": model(four)}
    for tensor in sources["Shards of rows"].values():
        tensor.to_local().uniform_()
    sp.Transfer(*sources.values()).run()
    dcp.save(sources["Shards of rows"], checkpoint_id=folder / "dcp")
    race_loads(folder / "dcp", four, laps)
    race_saves(folder / "saves", sources, min(laps, 3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=5)
    with tempfile.TemporaryDirectory() as root:
        on_local_ranks(4, main, Path(root), parser.parse_args().laps)
