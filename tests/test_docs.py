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


@pytest.mark.parametrize(
    ("name", "printed"),
    [
        ("reshard", "Moved 3,145,728 bytes; the floor is 3,145,728."),
        ("sequence_to_heads", "Values and gradients match for lengths [3, 8, 13, 18]."),
        ("zigzag", "Values and gradients match; ranks score [520, 520, 520, 520] pairs."),
        ("weight_sync", "Synced 21 tensors twice, bit for bit, at 1.00x the floor."),
        ("rebalance", "From S(0,sizes=[1000,1000,400,0]) to 600 points a rank."),
    ],
)
def test_examples(name, printed):
    torchrun = "-m torch.distributed.run --nproc-per-node 4 --standalone --local-addr 127.0.0.1"
    command = [sys.executable, *torchrun.split(), ROOT / "examples" / f"{name}.py"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert (
        subprocess.check_output(command, env=environment, text=True, timeout=200) == printed + "\n"
    )
