"""The examples in the docs run."""

import io
import os
import re
import runpy
import socket
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from tiers import full
from workers import Workers

ROOT = Path(__file__).parents[2]
BLOCKS = [
    pytest.param(block, id=page.name)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("block", BLOCKS)
def test_python_blocks(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block, {})


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("reshard", "Moved 3,145,728 bytes; the floor is 3,145,728."),
        ("sequence_to_heads", "Values and gradients match for lengths [3, 8, 13, 18]."),
        ("zigzag", "Values and gradients match; ranks score [520, 520, 520, 520] pairs."),
        ("weight_sync", "Synced 21 tensors twice, bit for bit, at 1.00x the floor."),
        ("experts", "Sent 4 experts; the rest stayed."),
        full("muon", "All 8 updates are orthogonal; rank 0 computed 2."),
        ("rebalance", "From S(0,sizes=[1000,1000,400,0]) to 600 points a rank."),
    ],
)
def test_examples(name, printed):
    """Forked ranks start far sooner than torchrun's, which another test covers."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with Unjoined() as ranks:
        assert "".join(ranks.run(as_under_torchrun, name, port)) == printed + "\n"


@pytest.mark.full
def test_the_audit_runs_in_one_process_and_leads_with_the_saving():
    script = ROOT / "examples" / "audit.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    first = next(row for row in done.stdout.splitlines() if row.startswith("audit.py:"))
    line = int(first.split()[0].partition(":")[2])
    assert script.read_text().splitlines()[line - 1].lstrip().startswith("rows = ")


class Unjoined(Workers):
    world = 4

    @staticmethod
    def join(rendezvous, rank, timeout):
        """Each example makes its own process group."""


def as_under_torchrun(rank, name, port):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "4"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    with redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    return printed.getvalue()
