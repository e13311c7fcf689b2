"""The backends that the shared suites run on, each with its pool of ranks.

A test that asks for a fixture named `*workers` joins that pool's xdist group. The fixtures
that give four ranks get their pools indirectly, so `choice` names the group.
"""

from importlib.util import find_spec

import pytest

from four import MPIEXEC, Four, GlooSimWorkers, GpuWorkers, LoneSimWorker, MpiWorkers, SimWorkers
from workers import NcclPathWorkers, Workers, pooled

# The pool of ranks, and the kind of array, for each backend.
ON_THE_HOST = {
    "gloo": ("workers", "cpu"),
    "gloo-numpy": ("workers", "numpy"),
    "nccl-path": ("nccl_path_workers", "cpu"),
    "mpi": ("mpi_workers", "numpy"),
    "mpi-tensors": ("mpi_workers", "cpu"),
}
# On each device, NCCL or its likeness comes first.
ON_DEVICES = {
    "sim": {"sim": ("sim_workers", "sim"), "gloo-sim": ("gloo_sim_workers", "sim")},
    "cuda": {"nccl": ("gpu_workers", "cuda"), "gloo-cuda": ("workers", "cuda")},
}
RANKS = ON_THE_HOST | ON_DEVICES["sim"] | ON_DEVICES["cuda"]


def pytest_addoption(parser):
    parser.addoption(
        "--device", choices=list(ON_DEVICES), help="run the shared suites on this device only"
    )


def choice(name):
    if name == "simulator":
        return name
    pool, _ = RANKS[name]
    return pytest.param(name, marks=pytest.mark.xdist_group(pool))


def pytest_generate_tests(metafunc):
    device = metafunc.config.getoption("device")
    on_device = list(ON_DEVICES[device or "sim"])
    names = on_device if device else [*ON_THE_HOST, *on_device]
    fixtures = {
        "ranks": names,
        "backend": names if device else ["simulator", *names],
        "torch_ranks": [name for name in names if name in ("gloo", "nccl-path", on_device[0])],
        "device_ranks": on_device[:1],
        "any_device_ranks": on_device,
    }
    shared = "test_conformance", "test_in_place", "test_meshes", "test_repeats"
    is_shared = metafunc.module.__name__ in shared
    for fixture, choices in fixtures.items():
        # Other modules have parameters of their own named `ranks` and `backend`.
        if fixture in metafunc.fixturenames and (is_shared or "device" in fixture):
            metafunc.parametrize(fixture, [*map(choice, choices)], indirect=True, scope="session")


def four_for(request):
    pool, kind = RANKS[request.param]
    return Four(request.getfixturevalue(pool), kind)


@pytest.fixture(scope="session")
def device_ranks(request):
    """Four ranks on the simulated device and its group, or on CUDA and NCCL."""
    return four_for(request)


@pytest.fixture(scope="session")
def any_device_ranks(request):
    """As `device_ranks`, and also on gloo with device tensors."""
    return four_for(request)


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


@pytest.fixture(scope="session")
def sim_workers():
    yield from pooled(SimWorkers())


@pytest.fixture(scope="session")
def gloo_sim_workers():
    yield from pooled(GlooSimWorkers())


@pytest.fixture(scope="session")
def lone_sim_workers():
    yield from pooled(LoneSimWorker())


@pytest.fixture(scope="session")
def mpi_sim_workers():
    """A pool of its own, as the device would stay in the ranks of `mpi_workers`."""
    if not (MPIEXEC and find_spec("mpi4py")):
        pytest.skip("MPI is missing")
    yield from pooled(MpiWorkers())
