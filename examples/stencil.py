"""Heat spreads over an uneven, periodic grid, with a halo exchange in place at every step.

mpiexec -n 4 python examples/stencil.py
"""

import numpy as np
from mpi4py import MPI

import shardplan as sp

SHAPE, STEPS = (45, 38), 20
comm = MPI.COMM_WORLD.Create_cart(MPI.Compute_dims(MPI.COMM_WORLD.size, 2))
blocks = sp.Layout(SHAPE, sp.Mesh(comm), "B(0),B(1)")
with_halo = blocks.with_halo(1, periodic=True)
plan = sp.plan(blocks, with_halo, dtype=float)


def relaxed(u):
    """One Jacobi step, for all but the outermost cells."""
    return (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4


field = np.random.default_rng(0).random(SHAPE)
padded = np.zeros(with_halo.local_shape(comm.rank))
interior = padded[with_halo.interior(comm.rank)]
interior[...] = field[blocks.local_slices(comm.rank)]

for _ in range(STEPS):
    sp.execute(plan, interior, out=padded, group=comm)  # writes only the halo
    interior[...] = relaxed(padded)
    field = relaxed(np.pad(field, 1, "wrap"))

np.testing.assert_array_equal(interior, field[blocks.local_slices(comm.rank)])
comm.Barrier()
if comm.rank == 0:
    print(f"Equal to one process after {STEPS} steps on {comm.size} ranks.")
