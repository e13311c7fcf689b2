"""Races mpi4py-fft's transposes and ScaLAPACK's pdgemr2d. Run it under mpiexec.

It needs both on one MPI, as in the conda environment that docs/internals/benchmarks.md describes.
"""

import argparse
import ctypes
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from mpi4py import MPI
from mpi4py_fft.pencil import Pencil, Subcomm
from race_mpi import comm, race

import shardplan as sp

SCALAPACK = ctypes.CDLL(Path(sys.prefix, "lib", "libscalapack.so"))
GRID = tuple(MPI.Compute_dims(comm.size, 2))
CUBES = [(32, 32, 32), (64, 64, 64), (128, 128, 128), (256, 256, 256), (255, 250, 243)]
# The side of the matrix, and the blocks before and after.
MATRICES = [
    (side, *blocks)
    for side in (1024, 4096)
    for blocks in ((32, 128), (64, 256), (1, 64), (36, 128), (63, 64))
]


def transposes(shape):
    """Yield the transposes of a parallel FFT, with the pencils that mpi4py-fft itself makes."""
    pencil = Pencil(Subcomm(comm, [0, 0, 1]), shape, axis=2)
    for axis in (1, 0):
        following = pencil.pencil(axis)
        if pencil.subcomm[axis].size > 1:
            boxes = [(p.substart, np.add(p.substart, p.subshape)) for p in (pencil, following)]
            held, wanted = (
                np.ravel_multi_index(np.ogrid[tuple(map(slice, *box))], shape) * (1 + 2j)
                for box in boxes
            )
            out, ends = np.zeros_like(wanted), sp.layouts_from_boxes(*boxes, comm)
            theirs = partial(pencil.transfer(following, complex).forward, held, out)
            name = f"{'x'.join(map(str, shape))}, axis {pencil.axis} to {axis}"
            yield name, partial(sp.plan, *ends, complex), held, out, wanted, theirs
        pencil = following


def blacs_grid():
    context = ctypes.c_int()
    SCALAPACK.Cblacs_get(-1, 0, ctypes.byref(context))
    SCALAPACK.Cblacs_gridinit(ctypes.byref(context), b"Row", *GRID)
    return context.value


def block_cyclic(context, side, before, after):
    def local(block):
        rows, columns = (
            np.flatnonzero(np.arange(side) // block % parts == index)
            for parts, index in zip(GRID, divmod(comm.rank, GRID[1]), strict=True)
        )
        return np.asfortranarray(rows[:, None] * float(side) + columns)

    def matrix(array, block):
        descriptor = (ctypes.c_int * 9)(1, context, side, side, block, block, 0, 0, len(array))
        return ctypes.c_void_p(array.ctypes.data), 1, 1, descriptor

    held, wanted = local(before), local(after)
    out = np.zeros_like(wanted)
    ends = [sp.Layout((side, side), sp.Mesh(GRID), f"C(0,{n}),C(1,{n})") for n in (before, after)]
    sides = *matrix(held, before), *matrix(out, after)
    theirs = partial(SCALAPACK.Cpdgemr2d, side, side, *sides, context)
    name = f"{side}x{side}, blocks of {before} to {after}"
    return name, partial(sp.plan, *ends, float, order="F"), held, out, wanted, theirs


def race_case(name, planned, held, out, wanted, theirs, *, laps):
    comm.Barrier()
    started = time.perf_counter()
    ours = partial(sp.execute, planned(), held, out, comm)
    ours()
    first = comm.allreduce(time.perf_counter() - started, MPI.MAX)
    for call in (ours, theirs):
        out[...] = 0
        call()
        assert np.array_equal(out, wanted)
    is_small = comm.allreduce(held.nbytes, MPI.MAX) < 2**23
    return name, first, *race([ours, theirs], laps * (9 if is_small else 1))


def main(laps):
    context = blacs_grid()
    cases = {
        "mpi4py-fft": (case for shape in CUBES for case in transposes(shape)),
        "`pdgemr2d`": (block_cyclic(context, *matrix) for matrix in MATRICES),
    }
    lines = [
        f"| {comm.size} ranks | Case | Plan and first run, ms | shardplan, ms | Peer, ms "
        "| Speed-up |",
        "|-|-|-:|-:|-:|-:|",
    ]
    ratios = []
    for peer, own in cases.items():
        for name, first, ours, theirs in (race_case(*case, laps=laps) for case in own):
            ratios.append(theirs / ours)
            times = (f"{float(f'{one * 1e3:.3g}'):g}" for one in (ours, theirs))
            figures = " | ".join([f"{first * 1e3:.0f}", *times])
            lines.append(f"| {peer} | {name} | {figures} | {ratios[-1]:.2f} |")
    lines.append(f"| Geometric mean | | | | | **{statistics.geometric_mean(ratios):.2f}** |")
    if comm.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=7)
    main(parser.parse_args().laps)
