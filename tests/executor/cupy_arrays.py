"""CuPy's arrays on NCCL and on MPI. `make test-gpu` runs this where CuPy is installed."""

import numpy as np
import pytest

import shardplan as sp

from four import MPIEXEC, Four

cupy = pytest.importorskip("cupy")

SIDE, ADDITIONS = 2048, 200


def on_the_callers_stream(place, order, async_op):
    """The input is still being computed when the run begins, and the result is read at once."""
    whole = np.arange(float(SIDE * SIDE)).reshape(SIDE, SIDE)
    ends = [sp.Layout(whole.shape, sp.Mesh([4]), f"S({dim})") for dim in (0, 1)]
    rows, columns = (np.split(whole, 4, dim)[place.rank] for dim in (0, 1))
    plan, gpu = sp.plan(*ends, float, order=order), place.rank % cupy.cuda.runtime.getDeviceCount()
    with cupy.cuda.Device(gpu):
        for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
            with stream:
                for out in (None, cupy.zeros(columns.shape, order=order)):
                    local = cupy.asarray(rows, order=order)
                    for _ in range(ADDITIONS):
                        local += 1
                    result = sp.execute(plan, local, out, place.group, async_op)
                    result = result.wait() if async_op else result
                    assert type(result) is cupy.ndarray and (out is None or result is out)
                    assert np.array_equal((result - ADDITIONS).get(), columns)
        out = cupy.zeros(columns.shape, order=order)
        sides = {"u": (cupy.asarray(rows, order=order), ends[0])}, {"u": (out, ends[1])}
        sp.Transfer(*sides, place.group).run()
        assert np.array_equal(out.get(), columns)


@pytest.mark.parametrize("pool", ["gpu_workers", "mpi_workers"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("async_op", [False, True])
def test_cupy_arrays(request, pool, order, async_op):
    if pool == "mpi_workers":
        pytest.importorskip("mpi4py")
        if not MPIEXEC:
            pytest.skip("mpiexec is missing")
    Four(request.getfixturevalue(pool), "cuda").run(on_the_callers_stream, order, async_op)
