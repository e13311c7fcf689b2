import gc
import shlex
import sys

import pytest
from hypothesis import HealthCheck, settings

from shardplan.cli import main

from four import MPIEXEC, Four, GpuWorkers, MpiWorkers
from workers import NcclPathWorkers, Workers

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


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
    parser.addoption("--rewrite", action="store_true", help="rewrite the snapshots")


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all of torch


def pytest_generate_tests(metafunc):
    names = list(ON_GPUS if metafunc.config.getoption("gpu") else RANKS)
    on_torch = [name for name in names if name in ("gloo", "nccl-path", "nccl")]
    fixtures = {"ranks": names, "backend": ["simulator", *names], "torch_ranks": on_torch}
    for fixture, choices in fixtures.items():
        if fixture in metafunc.fixturenames and metafunc.module.__name__ in (
            "test_conformance",
            "test_meshes",
        ):
            metafunc.parametrize(fixture, choices, indirect=True, scope="session")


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


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in an empty folder: its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def call(line):
        monkeypatch.setattr(sys, "argv", ["shardplan", *shlex.split(line)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def pooled(pool):
    yield pool
    pool.stop()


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
