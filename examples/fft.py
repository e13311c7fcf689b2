"""A 3-D FFT of an uneven grid through slabs and pencils, on NumPy and MPI.

mpiexec -n 4 python examples/fft.py
"""

import sys

import numpy as np
from mpi4py import MPI

import shardplan as sp

SHAPE = (45, 38, 31)
comm = MPI.COMM_WORLD
grid = MPI.Compute_dims(comm.size, 2)
row, column = divmod(comm.rank, grid[1])


def box(*splits):
    """This rank's (lower, upper), from the (index, parts) of its share of each dim."""
    return tuple(
        tuple(
            extent * (index + end) // parts
            for extent, (index, parts) in zip(SHAPE, splits, strict=True)
        )
        for end in (0, 1)
    )


def cut(array, corners):
    return array[tuple(map(slice, *corners))]


whole = (0, 1)
slab = box((comm.rank, comm.size), whole, whole)
y_pencil = box((row, grid[0]), whole, (column, grid[1]))
x_pencil = box(whole, (row, grid[0]), (column, grid[1]))

# Each rank names only its own boxes. The plans are made once and serve every transform.
to_y, to_x = (
    sp.plan(*sp.layouts_from_boxes(before, after, group=comm), dtype="complex128")
    for before, after in ((slab, y_pencil), (y_pencil, x_pencil))
)


def fftn(local):
    local = sp.execute(to_y, np.fft.fft(local, axis=2), group=comm)
    local = sp.execute(to_x, np.fft.fft(local, axis=1), group=comm)
    return np.fft.fft(local, axis=0)


for seed in range(2):
    field = np.random.default_rng(seed).normal(size=SHAPE)
    np.testing.assert_allclose(fftn(cut(field, slab)), cut(np.fft.fftn(field), x_pencil), atol=1e-9)
comm.Barrier()
if comm.rank == 0:
    print(f"Equal to numpy.fft.fftn on {comm.size} ranks; torch loaded: {'torch' in sys.modules}.")
