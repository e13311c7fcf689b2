"""A 3-D FFT of an uneven grid through pencils, on NumPy and MPI.

mpiexec -n 4 python examples/fft.py
"""

import sys

import numpy as np
from mpi4py import MPI

import shardplan as sp

SHAPE = (45, 38, 31)
comm = MPI.COMM_WORLD
mesh = sp.Mesh(MPI.Compute_dims(comm.size, 2))

# A pencil is whole along one dim. The plans are made once and serve every transform.
z_pencil, y_pencil, x_pencil = (
    sp.Layout(SHAPE, mesh, text) for text in ("B(0),B(1)", "B(0),B(2)", "B(1),B(2)")
)
to_y, to_x = sp.plan(z_pencil, y_pencil, complex), sp.plan(y_pencil, x_pencil, complex)


def fftn(local):
    local = sp.execute(to_y, np.fft.fft(local, axis=2), group=comm)
    local = sp.execute(to_x, np.fft.fft(local, axis=1), group=comm)
    return np.fft.fft(local, axis=0)


for seed in range(2):
    field = np.random.default_rng(seed).normal(size=SHAPE)
    result = fftn(field[z_pencil.local_slices(comm.rank)])
    expected = np.fft.fftn(field)[x_pencil.local_slices(comm.rank)]
    np.testing.assert_allclose(result, expected, atol=1e-9)
comm.Barrier()
if comm.rank == 0:
    print(f"Equal to numpy.fft.fftn on {comm.size} ranks; torch loaded: {'torch' in sys.modules}.")
