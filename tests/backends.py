"""The backends that the shared suites run on, each with its pool of ranks.

A test that asks for a fixture named `*workers` joins that pool's xdist group. The fixtures
`ranks`, `torch_ranks` and `backend` get their pools indirectly, so `choice` names the group.
"""

import pytest

from four import MPIEXEC, Four, GpuWorkers, MpiWorkers
from workers import NcclPathWorkers, Workers, pooled

# The pool of ranks, and the kind of array, for each backend.
RANKS = {
    "gloo": ("workers", "cpu"),
    "gloo-numpy": ("workers", "numpy"),
    "nccl-path": ("nccl_path_workers", "cpu"),
    "mpi": ("mpi_workers", "numpy"),
    "mpi-tensors": ("mpi_workers", "cpu"),
}
ON_GPUS = {"nccl": ("gpu_workers", "cuda"), "gloo-cuda": ("workers", "cuda")}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the suites for all backends on CUDA")


def choice(name):
    if name == "simulator":
        return name
    pool, _ = (RANKS | ON_GPUS)[name]
    return pytest.param(name, marks=pytest.mark.xdist_group(pool))


def pytest_generate_tests(metafunc):
    names = list(ON_GPUS if metafunc.config.getoption("gpu") else RANKS)
    on_torch = [name for name in names if name in ("gloo", "nccl-path", "nccl")]
    fixtures = {"ranks": names, "backend": ["simulator", *names], "torch_ranks": on_torch}
    for fixture, choices in fixtures.items():
        if fixture in metafunc.fixturenames and metafunc.module.__name__ in (
            "test_conformance",
            "test_meshes",
        ):
            metafunc.parametrize(fixture, [*map(choice, choices)], indirect=True, scope="session")


def four_for(request):
    pool, kind = (RANKS | ON_GPUS)[request.param]
    return Four(request.getfixturevalue(pool), kind)


@pytest.fixture(scope="session")
def ranks(request):
    return four_for(request)


@pytest.fixture(scope="session")
def torch_ranks(request):
    return four_for(request)


@pytest.fixture(scope="session")
def backend(request):
    """None for the simulator."""
    return None if request.param == "simulator" else four_for(request)


@pytest.fixture(scope="session")
def workers():
    yield from pooled(Workers())


@pytest.fixture(scope="session")
def nccl_path_workers():
    yield from pooled(NcclPathWorkers())


@pytest.fixture(scope="session")
def mpi_workers():
    assert MPIEXEC, "mpiexec is missing; run 'make dev'"
    yield from pooled(MpiWorkers())


@pytest.fixture(scope="session")
def gpu_workers():
    yield from pooled(GpuWorkers())
