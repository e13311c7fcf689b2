"""Races a periodic halo exchange against hand-written Sendrecv. Run it under mpiexec."""

import argparse
import time

import numpy as np
from mpi4py import MPI

import shardplan as sp

comm = MPI.COMM_WORLD


def by_hand(padded, cart):
    """Exchange columns and then whole rows, which carry the corners along."""
    (up, down), (left, right) = cart.Shift(0, 1), cart.Shift(1, 1)
    sent, received = np.empty((2, len(padded) - 2))

    def exchange():
        for edge, ghost, to, source in ((1, -1, left, right), (-2, 0, right, left)):
            sent[:] = padded[1:-1, edge]
            cart.Sendrecv(sent, to, recvbuf=received, source=source)
            padded[1:-1, ghost] = received
        cart.Sendrecv(padded[1], up, recvbuf=padded[-1], source=down)
        cart.Sendrecv(padded[-2], down, recvbuf=padded[0], source=up)

    return exchange


def race_case(side, laps, calls=20):
    grid = MPI.Compute_dims(comm.size, 2)
    cart = comm.Create_cart(grid, periods=[True, True])
    field = np.arange(float(side**2)).reshape(side, side)
    height, width = side // grid[0], side // grid[1]
    top, first = cart.coords[0] * height, cart.coords[1] * width
    due = np.pad(field, 1, "wrap")[top : top + height + 2, first : first + width + 2]
    padded = np.empty(due.shape)
    interior = padded[1:-1, 1:-1]
    blocks = sp.Layout(field.shape, sp.Mesh(grid), "B(0),B(1)")
    plan = sp.plan(blocks, blocks.with_halo(1, periodic=True), float)
    contestants = lambda: sp.execute(plan, interior, padded, comm), by_hand(padded, cart)
    for call in contestants:
        padded[...], interior[...] = np.nan, due[1:-1, 1:-1]
        call()
        assert np.array_equal(padded, due)
    seconds = np.zeros((2, laps, calls))
    for lap in range(laps):
        for number, call in enumerate(contestants):
            comm.Barrier()
            call()
            for repeat in range(calls):
                started = time.perf_counter()
                call()
                seconds[number, lap, repeat] = time.perf_counter() - started
    medians = np.median(seconds, axis=(1, 2))
    comm.Allreduce(MPI.IN_PLACE, medians, MPI.MAX)
    return 1e6 * medians


def main(laps):
    lines = [f"| Periodic halo, {comm.size} ranks | shardplan, µs | `Sendrecv`, µs | Ratio |"]
    lines.append("|-|-:|-:|-:|")
    for side in (256, 2048):
        ours, theirs = race_case(side, laps)
        lines.append(f"| {side}x{side} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |")
    if comm.rank == 0:
        print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--laps", type=int, default=50)
    main(parser.parse_args().laps)
