"""The examples in the docs run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = [
    pytest.param(block, id=page.name)
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


@pytest.mark.parametrize("block", BLOCKS)
def test_python_blocks(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(block, {})


def test_the_example_program():
    torchrun = "-m torch.distributed.run --nproc-per-node 4 --standalone --local-addr 127.0.0.1"
    command = [sys.executable, *torchrun.split(), ROOT / "examples" / "reshard.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    out = subprocess.check_output(command, env=environment, text=True, timeout=200)
    assert out == "Moved 3,145,728 bytes; the floor is 3,145,728.\n"
