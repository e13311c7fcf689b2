"""Heat spreads over an uneven grid, with a halo exchange in place at every step.

mpiexec -n 4 python examples/stencil.py
"""

import numpy as np
from mpi4py import MPI

import shardplan as sp

SHAPE, STEPS = np.array([45, 38]), 20
comm = MPI.COMM_WORLD
grid = MPI.Compute_dims(comm.size, 2)
place = np.array(divmod(comm.rank, grid[1]))

# This rank's box, and the same with a halo of one cell wherever the grid goes on.
own = SHAPE * place // grid, SHAPE * (place + 1) // grid
with_halo = np.maximum(own[0] - 1, 0), np.minimum(own[1] + 1, SHAPE)
plan = sp.plan(*sp.layouts_from_boxes(own, with_halo, comm, strict=False), dtype=float)


def cut(array, box, origin=0):
    return array[tuple(map(slice, box[0] - origin, box[1] - origin))]


def relax(u):
    """One Jacobi step. The outermost cells are halos, or the grid's fixed edge."""
    u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


field = np.random.default_rng(0).random(SHAPE)
padded = np.zeros(with_halo[1] - with_halo[0])
interior = cut(padded, own, origin=with_halo[0])
interior[...] = cut(field, own)

for _ in range(STEPS):
    sp.execute(plan, interior, out=padded, group=comm)  # writes only the halo
    relax(padded)
    relax(field)

np.testing.assert_array_equal(interior, cut(field, own))
comm.Barrier()
if comm.rank == 0:
    print(f"Equal to one process after {STEPS} steps on {comm.size} ranks.")
