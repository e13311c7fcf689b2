"""Races pencil transposes against a hand-written Alltoallw. Run it under mpiexec."""

import argparse
import math
import statistics
import time

import numpy as np
from mpi4py import MPI

import shardplan as sp

comm = MPI.COMM_WORLD
SHAPES = [(256, 256, 256), (255, 250, 243)]


def share(extent, parts, index):
    size, larger = divmod(extent, parts)
    return index * size + min(index, larger), size + (index < larger)


def local_slices(shape, grid, dims):
    slices = [slice(0, extent) for extent in shape]
    for dim, parts, index in zip(dims, grid, np.unravel_index(comm.rank, grid), strict=True):
        start, size = share(shape[dim], parts, int(index))
        slices[dim] = slice(start, start + size)
    return slices


def subarrays(array, dim, parts, order=MPI.ORDER_C):
    """A datatype for each peer's part of an array, made once, as mpi4py-fft does."""
    types = []
    for index in range(parts):
        starts, sizes = [0] * array.ndim, list(array.shape)
        starts[dim], sizes[dim] = share(array.shape[dim], parts, index)
        part = MPI.C_DOUBLE_COMPLEX.Create_subarray(array.shape, sizes, starts, order)
        types.append(part.Commit())
    return [array, ([1] * parts, [0] * parts), types]


def race(calls, laps):
    """Each call's median seconds. They take turns, and the slowest rank counts."""
    seconds = np.zeros((len(calls), laps))
    for lap in range(laps):
        for number, call in enumerate(calls):
            comm.Barrier()
            started = time.perf_counter()
            call()
            seconds[number, lap] = time.perf_counter() - started
    comm.Allreduce(MPI.IN_PLACE, seconds, MPI.MAX)
    return np.median(seconds, axis=1)


def race_case(shape, grid, before, after, laps):
    """One axis of the process grid goes from splitting one dim to splitting another."""
    (axis,) = (n for n in range(len(grid)) if before[n] != after[n])
    held, wanted = (
        np.ravel_multi_index(np.ogrid[tuple(local_slices(shape, grid, dims))], shape) * (1 + 2j)
        for dims in (before, after)
    )
    out = np.zeros_like(wanted)
    line = comm.Create_cart(grid).Sub([n == axis for n in range(len(grid))])
    sides = subarrays(held, after[axis], line.size), subarrays(out, before[axis], line.size)
    src, dst = (
        sp.Layout(shape, sp.Mesh(grid), [f"B({d})" for d in dims]) for dims in (before, after)
    )
    plan = sp.plan(src, dst, "complex128")
    calls = [lambda: sp.execute(plan, held, out, comm), lambda: line.Alltoallw(*sides)]
    for call in calls:
        out[...] = 0
        call()
        assert np.array_equal(out, wanted)
    return f"`{src} -> {dst}`", *race(calls, laps)


def main(laps):
    ways = [((comm.size,), (a,), (b,)) for a, b in ((0, 1), (1, 2))]
    if math.prod(grid := MPI.Compute_dims(comm.size, 2)) > max(grid):
        ways += [(grid, (0, 1), (0, 2)), (grid, (0, 2), (1, 2))]
    lines = [
        f"| {comm.size} ranks | Transpose | shardplan, ms | Alltoallw, ms | Speed-up |",
        "|-|-|-:|-:|-:|",
    ]
    ratios = []
    for shape in SHAPES:
        for way in ways:
            name, ours, theirs = race_case(shape, *way, laps)
            ratios.append(theirs / ours)
            figures = f"{ours * 1e3:.0f} | {theirs * 1e3:.0f} | {ratios[-1]:.2f}"
            lines.append(f"| {'x'.join(map(str, shape))} | {name} | {figures} |")
    lines.append(f"| Geometric mean | | | | **{statistics.geometric_mean(ratios):.2f}** |")
    if comm.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=11)
    main(parser.parse_args().laps)
