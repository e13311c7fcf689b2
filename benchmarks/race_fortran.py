"""Races transposes of Fortran arrays against the same memory in C order, and against Alltoallw.

Run it under mpiexec.
"""

import argparse
import logging
from functools import partial

import numpy as np
from mpi4py import MPI
from race_mpi import SHAPES, comm, local_slices, race, subarrays

import shardplan as sp


def planned(shape, before, after, order):
    ends = (sp.Layout(shape, sp.Mesh((comm.size,)), f"B({dim})") for dim in (before, after))
    return sp.plan(*ends, "complex128", order=order)


def race_case(shape, before, after, laps):
    held, wanted = (
        np.asfortranarray(np.ravel_multi_index(np.ogrid[tuple(slices)], shape) * (1 + 2j))
        for slices in (local_slices(shape, [comm.size], [dim]) for dim in (before, after))
    )
    out = np.zeros_like(wanted)
    sides = (
        subarrays(array, dim, comm.size, MPI.ORDER_FORTRAN)
        for array, dim in ((held, after), (out, before))
    )
    calls = [
        partial(sp.execute, planned(shape, before, after, "F"), held, out, comm),
        partial(sp.execute, planned(shape[::-1], 2 - before, 2 - after, "C"), held.T, out.T, comm),
        partial(sp.execute, planned(shape, before, after, "C"), held, out, comm),
        partial(comm.Alltoallw, *sides),
    ]
    for call in calls:
        out[...] = 0
        call()
        assert np.array_equal(out, wanted)
    return race(calls, laps)


def main(laps):
    logging.getLogger("shardplan").setLevel(logging.ERROR)  # one column ignores its advice
    lines = [
        f"| {comm.size} ranks | Transpose | F, ms | C, ms | F on a C plan, ms | Alltoallw, ms "
        "| F over C | Speed-up |",
        "|-|-|-:|-:|-:|-:|-:|-:|",
    ]
    for shape in SHAPES:
        for before, after in ((2, 1), (1, 0)):
            fortran, c, *_, peer = seconds = race_case(shape, before, after, laps)
            times = " | ".join(f"{one * 1e3:.0f}" for one in seconds)
            lines.append(
                f"| {'x'.join(map(str, shape))} | `B({before}) -> B({after})` | {times} "
                f"| {fortran / c:.2f} | {peer / fortran:.2f} |"
            )
    if comm.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=7)
    main(parser.parse_args().laps)
