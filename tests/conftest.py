import gc
import shlex
import sys

import pytest

from shardplan.cli import main

pytest_plugins = ["tiers", "backends"]


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="rewrite the snapshots")


def pytest_configure(config):
    # The tests on GPUs run without xdist.
    config.addinivalue_line("markers", "xdist_group(name): the pool of ranks that a test uses")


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
