import gc
import shlex
import sys

import pytest

from shardplan.cli import main

from workers import POOLS

pytest_plugins = ["tiers", "backends"]

# These pools gather the meshes of many tests, and are quick to start again.
RESTARTED, MOST_THREADS = ("workers", "nccl_path_workers"), 50


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="rewrite the snapshots")


def pytest_configure(config):
    # The tests on GPUs run without xdist.
    config.addinivalue_line("markers", "xdist_group(name): the pool of ranks that a test uses")


def group_of(item):
    """The name of the pool that a test uses, or an empty string."""
    if marker := item.get_closest_marker("xdist_group"):
        return marker.args[0] if marker.args else marker.kwargs["name"]
    names = [*item.fixturenames]
    if hasattr(item, "callspec"):
        names.append(str(item.callspec.params.get("pool")))
    return next((name for name in names if name.endswith("workers")), "")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """Run the tests of each pool together and in one process, so that it starts only once."""
    for item in items:
        if not item.get_closest_marker("xdist_group") and (group := group_of(item)):
            item.add_marker(pytest.mark.xdist_group(group))
    yield
    items.sort(key=group_of)


def pytest_runtest_teardown(item, nextitem):
    """Each gloo group has a thread that polls, so stop idle pools and those with many groups."""
    group = group_of(item)
    is_last = nextitem is None or group_of(nextitem) != group
    for pool in POOLS:
        if is_last or (group in RESTARTED and pool.count_threads() > MOST_THREADS):
            pool.close()


def pytest_collection_finish():
    gc.freeze()  # or every collection would walk all of torch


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
