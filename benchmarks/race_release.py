"""Races this checkout against a git revision, both loaded in the same ranks.

On its own it starts 4 gloo ranks. Under mpiexec it races pencil transposes.
"""

import argparse
import importlib
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np

import shardplan as sp

ROOT = Path(__file__).parents[1]


def unpack(revision, folder):
    """Lay a revision out as the package `released`. It imports itself only by relative names."""
    folders = ["api", "ir", "planner", "executor"]
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", revision, *folders])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    package = Path(folder, "api").rename(Path(folder, "released"))
    for name in folders[1:]:
        Path(folder, name).rename(package / name)


def both(folder):
    sys.path.append(folder)
    return sp, importlib.import_module("released")


def row(title, ratios):
    figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
    return f"| {title} | {' | '.join(f'{figure:.2f}' for figure in figures)} |"


HEADER = "| Speed-up over the revision | Geometric mean | Least | Most |\n|-|-:|-:|-:|"


def on_gloo(folder):
    import torch
    import torch.distributed as dist
    from race_dtensor import CASES, torch_placements
    from race_sync import distributed, weights
    from timing import race, say
    from torch.distributed.device_mesh import init_device_mesh

    packages, cases = both(folder), json.loads(CASES.read_text())
    meshes = {grid: init_device_mesh("cpu", grid) for grid in ((4,), (2, 2))}

    def speed_up(calls, laps):
        # Each goes first half of the time.
        runners = {n: partial(nullcontext, calls[side]) for n, side in enumerate((0, 1, 1, 0))}
        seconds = race(runners, laps)
        return (seconds[1] + seconds[2]) / (seconds[0] + seconds[3])

    def executing(package, case, side):
        mesh = package.Mesh(case["src"]["mesh"])
        src, dst = (
            package.Layout((side, side), mesh, case[e]["placements"]) for e in ("src", "dst")
        )
        local = torch.ones(src.local_shape(dist.get_rank()))
        return lambda: package.execute(package.plan(src, dst), local)

    def redistributing(package, case, side):
        mesh = meshes[tuple(case["src"]["mesh"])]
        tensor = distributed((side, side), mesh, case["src"]["placements"], 0)
        return partial(
            package.redistribute, tensor, mesh, torch_placements(case["dst"]["placements"])
        )

    say(HEADER)
    for title, make, side, laps in [
        ("`execute`, 16 KiB", executing, 64, 60),
        ("`redistribute`, 16 KiB", redistributing, 64, 60),
        ("`execute`, 16 MiB", executing, 2048, 6),
        ("`execute`, 64 MiB", executing, 4096, 2),
    ]:
        say(row(title, [speed_up([make(p, case, side) for p in packages], laps) for case in cases]))
    model = [
        {
            name: distributed(shape, mesh, pair[side], n)
            for n, (name, shape, pair) in enumerate(weights())
        }
        for side, mesh in enumerate((meshes[2, 2], meshes[4,]))
    ]
    small = [
        {str(n): distributed((32, 32), meshes[4,], p, n) for n in range(1000)}
        for p in ("S(0)", "S(1)")
    ]
    for title, sides, limits, laps in [
        ("a model", model, (None, "16MiB"), 8),
        ("1,000 small tensors", small, (None,), 30),
    ]:
        runs = ([p.Transfer(*sides, memory_limit=limit).run for p in packages] for limit in limits)
        say(row(f"`Transfer`, {title}", [speed_up(calls, laps) for calls in runs]))


def on_mpi(folder):
    from mpi4py import MPI

    comm, packages, ratios = MPI.COMM_WORLD, both(folder), []
    moves = [((comm.size,), "B(0)", "B(1)"), ((comm.size,), "B(1)", "B(2)")]
    if comm.size == 4:
        moves += [((2, 2), "B(0),B(1)", "B(0),B(2)"), ((2, 2), "B(0),B(2)", "B(1),B(2)")]
    for shape in [(256, 256, 256), (255, 250, 243)]:
        for grid, *pair in moves:
            ends = [[p.Layout(shape, p.Mesh(grid), text) for text in pair] for p in packages]
            plans = [p.plan(*own, "complex128") for p, own in zip(packages, ends, strict=True)]
            local, out = (np.ones(end.local_shape(comm.rank), complex) for end in ends[0])
            seconds = np.zeros((2, 16))
            for lap in range(16):
                for side in (0, 1) if lap % 2 else (1, 0):
                    comm.Barrier()
                    started = time.perf_counter()
                    packages[side].execute(plans[side], local, out, comm)
                    seconds[side, lap] = time.perf_counter() - started
            comm.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
            ours, theirs = np.median(seconds, axis=1)
            ratios.append(theirs / ours)
    if comm.rank == 0:
        print(HEADER, row(f"Pencils on {comm.size} MPI ranks", ratios), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("revision", nargs="?", default="391c218")
    with tempfile.TemporaryDirectory() as unpacked:
        unpack(parser.parse_args().revision, unpacked)
        if "PMI_RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
            on_mpi(unpacked)
        else:
            from timing import on_local_ranks

            on_local_ranks(4, on_gloo, unpacked)
